"""The CPU's implicit GEMM and direct convolution, in any direction."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from graphconv.core.devices import Device
from graphconv.core.dtypes import DType
from graphconv.core.sizes import ceil_div
from graphconv.nodes.base import Buffer, Node, Step, present
from graphconv.nodes.cost import busy_threads, overlapped, thread_bandwidth, waking_seconds
from graphconv.nodes.cpu import cost
from graphconv.nodes.cpu.layout import FLOAT_BYTES, LANES, WIDEST_PANEL
from graphconv.nodes.cpu.patching import Patching, Tile
from graphconv.nodes.cpu.prologues import extended_prologue, prologue_seconds
from graphconv.nodes.fusion import FusedExpression, Prologue, extended_epilogue

if TYPE_CHECKING:
    from graphconv.nodes.cpu.code.records import Call


@dataclass(frozen=True, eq=False, kw_only=True)
class PatchGemm(Node):
    """A unit is a block of channels in one phase of one patch, or in a part of the patches."""

    kind = "patch_gemm"

    patching: Patching
    source: Buffer
    factor: Buffer  # the packed filters, a view of w if it packs them, or dy for a weight gradient
    result: Buffer  # for a weight gradient, its parts' totals
    prologue: FusedExpression = field(default_factory=FusedExpression)
    epilogue: FusedExpression = field(default_factory=FusedExpression)

    @property
    def absorbed(self) -> Sequence[str]:
        return (*self.prologue.names, *self.epilogue.names)

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return present(self.source, self.factor, *self.prologue.reads, *self.epilogue.reads)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return present(self.result)

    @property
    def extent(self) -> int:
        return self.patching.units

    @property
    def flops(self) -> int:
        return self.patching.method.problem.direct_flops

    @property
    def uses_tensor_cores(self) -> bool:
        """A CPU's ceiling for them is that of its products of bfloat16 pairs."""
        return self.patching.method.filter_form().may_pair

    @property
    def bytes_moved(self) -> int:
        return (
            sum(each.spec.nbytes for each in (self.source, self.factor, self.result))
            + self.epilogue.bytes_moved
        )

    def with_epilogue(self, result: Buffer, epilogue: FusedExpression) -> Node | str:
        extended = extended_epilogue(self.result, self.epilogue, result, epilogue)
        return extended if isinstance(extended, str) else replace(self, epilogue=extended)

    @property
    def staged_values(self) -> int:
        patching, block, method = self.patching, self.patching.block, self.patching.method
        channels = block.sources * (block.columns if method.lanewise else block.matrices)
        return patching.source_tile.points * channels * patching.blocks * patching.patches * method.phases

    def with_prologue(
        self, operand: Buffer, source: Buffer, prologue: Prologue, device: Device
    ) -> Node | str:
        method = self.patching.method
        stages_floats = not (method.reads_in_place or method.sums_points or method.problem.is_integer)
        if not stages_floats or self.reads.count(operand.storage) > 1:
            return "takes a prologue only on a source of floats that it stages"
        fused = extended_prologue(self.source, self.prologue, self.staged_values, operand, source, prologue)
        return fused if isinstance(fused, str) else replace(self, source=source, prologue=fused)

    def seconds(self, units: int, device: Device) -> float:
        return units * (_unit_seconds(self.patching, device) + self._applying_seconds(device) / self.extent)

    def step_seconds(self, step: Step, device: Device) -> float:
        return (
            patching_seconds(self.patching, step.workers, device)
            + self._applying_seconds(device) / step.workers
        )

    def _applying_seconds(self, device: Device) -> float:
        if not self.prologue:
            return 0.0
        staging = self.patching.method.slides_in_place * self.staged_values / LANES
        return (
            prologue_seconds(self.prologue, self.staged_values, device)
            + staging * device.cpu_costs.values.vector_seconds
        )

    def cpu_call(self) -> "Call":
        from graphconv.nodes.cpu.kernels.patches import call

        return call(self)


class PatchDot(PatchGemm):
    """Its vectors may be narrow, or run across the groups."""

    kind = "patch_dot"


def patching_seconds(patching: Patching, workers: int, device: Device) -> float:
    busy, problem = busy_threads(device, workers), patching.method.problem
    # No two threads run equally fast, so the last to end is a part of a unit behind.
    # Filters packed in a step of their own would cost as much again, to cross between the cores.
    rounds = ceil_div(patching.units, workers) + (workers > 1) / (8 if patching.method.packs else 4)
    tensors = problem.x.nbytes + problem.y.nbytes
    # Filters come from memory, as a network's other layers have passed through the caches since.
    streaming = cost.fetch_seconds(busy, tensors, tensors) + problem.w.nbytes / thread_bandwidth(busy)
    working = overlapped(rounds * _unit_seconds(patching, busy), streaming / workers)
    if patching.method.packs:  # nothing has fetched a thread's first filters ahead
        staged = patching.method.staged_terms * WIDEST_PANEL * FLOAT_BYTES
        working += min(staged or math.inf, problem.w.nbytes / patching.blocks) / thread_bandwidth(busy)
    return working + waking_seconds(workers, device)


def _unit_seconds(patching: Patching, device: Device) -> float:
    method, block = patching.method, patching.block
    points = max(math.prod(axis.points for axis in method.axes) / max(patching.patches, 1), 1)
    columns = ceil_div(method.padded_columns, patching.block_counts[-1])
    staged = DType.BFLOAT16 if method.matrix_pairs and cost.has_matrix_unit(device) else DType.FLOAT32
    tap_bytes, source = method.taps * staged.itemsize, patching.source_tile_of(staged)
    filters = math.prod(block) * tap_bytes / method.phases
    again = 1 - 1 / max(patching.patches, 1)  # the first time, they come from memory
    fetching = again * cost.fetch_seconds(device, filters, math.prod(method.whole) * tap_bytes)
    if patching.block_counts[-1] > 1 and not method.lanewise:  # each block reads the source again
        read = source.size or points * block.matrices * block.sources * FLOAT_BYTES
        fetching += cost.fetch_seconds(device, read, read + filters + method.problem.w.nbytes)
    seconds = _product_seconds(patching, points, columns, device)
    # A matrix unit already takes all that the second-level cache can give, and hides no fetch.
    seconds = seconds + fetching if staged is DType.BFLOAT16 else overlapped(seconds, fetching)
    seconds += (
        _moving_seconds(patching, source, points, columns, device) + device.cpu_costs.threads.call_seconds
    )
    if method.sums_points or method.packs:
        seconds *= ceil_div(patching.patches, patching.parts)
    if method.staged_terms:
        seconds += method.problem.w.size * device.cpu_costs.values.transposing_seconds / patching.blocks
    elif method.packs:
        seconds += method.block_form.moving_seconds(device) / patching.blocks
    return seconds


def _product_seconds(patching: Patching, points: float, columns: int, device: Device) -> float:
    method, (matrices, depth, _), width = patching.method, patching.block, patching.patch[-1]
    rows, taps, lanewise = (
        math.ceil(points),
        method.taps / method.phases,
        method.lanewise and not method.slides,
    )
    if method.matrix_pairs and cost.has_matrix_unit(device):
        line = points if method.taps == 1 else width
        steps = taps * depth / (2 * method.matrix_pairs)
        return matrices * cost.matrix_seconds(
            device, lines=points / line, length=line, steps=steps, columns=columns
        )
    if method.sums_points:
        rows, taps, depth = depth * method.taps, points / width, width
    elif method.dots:
        matrices, depth, columns, lanewise = method.whole.columns, depth // LANES, LANES, True
    elif method.staged_terms:
        matrices = ceil_div(method.taps * depth, method.staged_terms)  # each run is a product
        taps, depth = (taps, depth) if matrices == 1 else (1, ceil_div(method.taps * depth, matrices))
    elif method.filter_form().has_twins:
        depth, columns = depth // 2, 2 * columns
    return matrices * cost.product_seconds(
        device, rows=rows, taps=taps, depth=depth, columns=columns, lanewise=lanewise
    )


def _moving_seconds(patching: Patching, source: Tile, points: float, columns: int, device: Device) -> float:
    """To stage the source's tile, and to store the target's."""
    method, block = patching.method, patching.block
    source_layers, target_layers = (
        (method.whole.sources, method.whole.matrices) if method.lanewise else (1, 1)
    )
    if method.slides_in_place:
        source = Tile(0, 0)
    staging = source_layers * cost.box_seconds(
        device,
        lines=source.points / patching.stagings[-1].length,
        points=source.points,
        channels=columns if method.lanewise else block.matrices * block.sources,
        is_dense=cost.has_dense_channels(method.problem.sources[0]) and source_layers == 1,
    )
    storing = target_layers * cost.box_seconds(
        device,
        lines=points / patching.patch[-1],
        points=points,
        channels=columns * block.matrices // target_layers,
        is_dense=cost.has_dense_channels(method.target) and target_layers == 1,
    )
    traffic = 2 * (source.size + patching.target_tile.size)
    if patching.block_counts[-1] > 1 and not method.sums_points:
        # The hardware prefetches short pieces of a large target's points badly.
        stored = points * columns * method.target.dtype.itemsize
        storing += cost.fetch_seconds(device, stored, method.target.nbytes) * 2 * WIDEST_PANEL / columns
    return staging + storing + cost.fetch_seconds(device, traffic, traffic)
