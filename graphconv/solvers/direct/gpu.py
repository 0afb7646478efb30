"""Direct convolution on a GPU. It takes every problem, and wins where a group has very few channels."""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from graphconv.core.devices import Device
from graphconv.core.dtypes import ROUNDING_ERROR, DType
from graphconv.core.problems import ConvProblem, Direction
from graphconv.core.sizes import ceil_div
from graphconv.core.tensors import TensorSpec
from graphconv.nodes.base import Buffer, Node, Step
from graphconv.nodes.direct import cost, direct
from graphconv.nodes.direct.depthwise import SlidingDepthwise
from graphconv.nodes.direct.sliding_grid import SlidingTile, sliding_grids
from graphconv.nodes.launch import geometry
from graphconv.nodes.launch.launches import INDEX_LIMIT, WARP
from graphconv.nodes.launch.result_writer import ResultWriter
from graphconv.numerics.summation import SUM_ERROR
from graphconv.solvers.base import ConvBuffers, Solver, Variant, unsupported_device
from graphconv.solvers.operands.rearranging import copy_step, split_groups
from graphconv.solvers.operands.split_reduction import split_writer
from graphconv.solvers.retelling import Retold

# A thread of the weight gradient takes enough points to be worth its partial result, and few enough for fp32.
_FEWEST_POINTS = 32
_MOST_POINTS = 1 << 14
_WORTH_TIMING = 12


@dataclass(frozen=True)
class DirectVariant(Variant):
    problem: ConvProblem
    device: Device

    @property
    def name(self) -> str:
        return "direct_int32" if self.problem.sources[0].dtype is DType.INT8 else "direct_fp32"

    @property
    def rounds_operands(self) -> bool:
        return False

    @property
    def error(self) -> float:
        problem = self.problem
        if problem.sources[0].dtype is DType.INT8:
            return 0.0
        if problem.direction is Direction.BACKWARD_WEIGHTS:
            terms = max(min(self._points, _MOST_POINTS), ceil_div(self._points, self.units)) + self.units // 8
        else:
            terms = geometry.most_taps(problem) * geometry.group_channels(problem)[0]
        return math.hypot(SUM_ERROR * math.sqrt(terms), ROUNDING_ERROR[problem.result.dtype])

    @property
    def units(self) -> int:
        """The weight gradient's partial results."""
        if self.problem.direction is not Direction.BACKWARD_WEIGHTS:
            return 1
        threads = direct.WeightThreads.of(self.problem)
        to_fill = self.device.processors * threads.resident_blocks * direct.THREADS // threads.per_partial
        return max(min(to_fill, self._points // _FEWEST_POINTS), self._fewest_splits)

    @property
    def _points(self) -> int:
        return self.problem.y.size // self.problem.y.shape[1]

    @property
    def _fewest_splits(self) -> int:
        return max(1, ceil_div(self._points, _MOST_POINTS))

    def lower(self, conv: ConvBuffers, in_flight: int) -> list[Step]:
        if self.problem.direction is Direction.BACKWARD_WEIGHTS:
            return self._weight_gradient(conv, max(in_flight, self._fewest_splits))
        if conv.result.spec.size == 0:
            return []
        weights, copy = _weights_by_tap(conv, self.device)
        writer, _ = split_writer(conv, 1)
        source = conv.x if self.problem.direction is Direction.FORWARD else conv.y
        return [copy, Step.whole(self._convolution(conv, source, weights, writer))]

    def _convolution(self, conv: ConvBuffers, source: Buffer, weights: Buffer, writer: ResultWriter) -> Node:
        return direct.DirectConv(
            operation=conv.operation, problem=self.problem, first=source, second=weights, writer=writer
        )

    def _weight_gradient(self, conv: ConvBuffers, splits: int) -> list[Step]:
        along_channels = direct.WeightThreads.of(self.problem).along_channels
        ways = 1 if along_channels else min(WARP, splits, max(self.problem.y.shape[-1] // 4, 1))
        writer, total = split_writer(
            conv,
            max(splits // ways, ceil_div(self._fewest_splits, ways)) * ways,
            order=(*range(2, 2 + self.problem.rank), 1, 0),
        )
        node = direct.DirectWeightGradient(
            operation=conv.operation,
            problem=self.problem,
            first=conv.x,
            second=conv.y,
            writer=writer,
            ways=ways,
        )
        return [Step.whole(node), *total]


@dataclass(frozen=True)
class Repacked(Retold):
    """On channels-last copies of x and y, which `problem` describes."""

    problem: ConvProblem
    device: Device

    @property
    def name(self) -> str:
        return f"{self.inner.name}_repacked"

    def lower(self, conv: ConvBuffers, in_flight: int) -> list[Step]:
        copies = {role: conv.new_buffer(role, getattr(self.problem, role)) for role in "xy"}
        steps = self.inner.lower(replace(conv, problem=self.problem, x=copies["x"], y=copies["y"]), in_flight)
        for role, copy in copies.items():
            if role == self.problem.direction.roles[2]:
                steps.append(copy_step(conv, role, copy, conv.result, self.device))
            else:
                steps.insert(0, copy_step(conv, role, getattr(conv, role), copy, self.device))
        return steps


@dataclass(frozen=True)
class SlidingVariant(DirectVariant):
    """Depthwise."""

    tile: SlidingTile

    @property
    def name(self) -> str:
        return f"{super().name}_sliding"

    @property
    def settings(self) -> Mapping[str, int]:
        return self.tile._asdict()

    def alternatives(self) -> Iterator[Variant]:
        ranked = _ranked_tiles(self.problem, self.device)[:_WORTH_TIMING]
        return (replace(self, tile=tile) for tile in ranked if tile != self.tile)

    def with_settings(self, settings: Mapping[str, int]) -> Variant | None:
        """Earlier releases stored the points alone. The rest is then the cost model's choice."""
        ranked = _ranked_tiles(self.problem, self.device)
        found = (tile for tile in ranked if settings and settings.items() <= tile._asdict().items())
        return next((replace(self, tile=tile) for tile in found), None)

    def _convolution(self, conv: ConvBuffers, source: Buffer, weights: Buffer, writer: ResultWriter) -> Node:
        return SlidingDepthwise(
            operation=conv.operation,
            problem=self.problem,
            first=source,
            second=weights,
            writer=writer,
            tile=self.tile,
        )


@functools.lru_cache(maxsize=256)
def _ranked_tiles(problem: ConvProblem, device: Device) -> list[SlidingTile]:
    moved = problem.x.nbytes + problem.y.nbytes
    ranked = sorted(sliding_grids(problem), key=lambda grid: cost.sliding_seconds(grid, moved, device))
    return [grid.tile for grid in ranked]


class GpuDirect(Solver):
    name = "direct"

    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        if problem.direction is Direction.BACKWARD_WEIGHTS:
            count = max(problem.y.size // problem.y.shape[1], 2 * problem.w.size)
        else:
            count = direct.threads_per_phase(problem) * math.prod(geometry.phases(problem))
        if max(count, problem.w.size, 2 * geometry.longest_reach(problem)) > INDEX_LIMIT:
            return f"counts its points, threads and weights up to {INDEX_LIMIT:,}: split the input"
        return unsupported_device(device)

    def variants(self, problem: ConvProblem, device: Device) -> Iterator[Variant]:
        yield DirectVariant(problem, device)
        if tiles := _ranked_tiles(problem, device):
            yield SlidingVariant(problem, device, tiles[0])
        if problem.x.size and problem.y.size and not problem.sources[0].channels_last:
            x, y = (
                TensorSpec.activations(t.shape, t.dtype, channels_last=True) for t in (problem.x, problem.y)
            )
            repacked = replace(problem, x=x, y=y)
            if problem.direction is Direction.BACKWARD_WEIGHTS:
                yield Repacked(DirectVariant(repacked, device), repacked, device)
            elif tiles := _ranked_tiles(repacked, device):
                yield Repacked(SlidingVariant(repacked, device, tiles[0]), repacked, device)


def _weights_by_tap(conv: ConvBuffers, device: Device) -> tuple[Buffer, Step]:
    """A copy whose memory order is (filter..., source channel, group, result channel)."""
    grouped = split_groups(conv.w, 0, conv.problem.groups).spec
    produced, gathered = (1, 2) if conv.problem.direction is Direction.FORWARD else (2, 1)
    order = (*range(3, len(grouped.shape)), gathered, 0, produced)
    weights = conv.new_buffer("filters", TensorSpec.dense(grouped.shape, grouped.dtype, order))
    return weights, copy_step(conv, "filter", conv.w.view(grouped.shape, grouped.strides), weights, device)
