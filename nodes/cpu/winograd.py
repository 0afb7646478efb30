"""The stages of Winograd on the CPU. The filters' transform is in filters.py.

V, M and a weight gradient's D are (positions, tiles, groups, pieces, channels), with the channels padded to
whole vectors. A transform stages a strip at a time: a few neighbouring tiles by a block of channels.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from graphconv.core.devices import Device
from graphconv.core.dtypes import DType
from graphconv.core.sizes import ceil_div, round_up
from graphconv.core.tensors import TensorSpec
from graphconv.nodes.base import Buffer, Node, present
from graphconv.nodes.cost import overlapped, thread_bandwidth
from graphconv.nodes.cpu import cost
from graphconv.nodes.cpu.filters import FilterForm
from graphconv.nodes.cpu.layout import FLOAT_BYTES, LANES, pitch_of
from graphconv.nodes.cpu.prologues import extended_prologue, prologue_seconds
from graphconv.nodes.fusion import (
    FusedExpression,
    GatheredMoments,
    NewBuffer,
    Prologue,
    Statistic,
    extended_epilogue,
    is_same_tensor,
)
from graphconv.numerics.winograd.domains import Domain
from graphconv.numerics.winograd.tiling import Tiling

if TYPE_CHECKING:
    from graphconv.nodes.cpu.code.records import Call

# A strip's most channels and bytes. The hardware prefetches only long runs of memory, which are whole
# points in channels-last and whole rows in channels-first.
_CHANNELS_LAST_STRIP = 128, 32 << 10
_CHANNELS_FIRST_STRIP = 16, 32 << 10
# With fewer, joining the parts takes longer than reading the result again.
_FEWEST_POINTS_PER_PART = 16


def held_spec(tiling: Tiling, rows: int, groups: int, pieces: int, channels: int) -> TensorSpec:
    padded = round_up(channels, LANES)
    pitch = pitch_of(groups * pieces * padded) // FLOAT_BYTES
    position_stride = (rows * pitch // LANES | 1) * LANES
    shape = tiling.positions, rows, groups, pieces, padded
    return TensorSpec(shape, DType.FLOAT32, (position_stride, pitch, pieces * padded, padded, 1))


def can_read_in_place(x: TensorSpec, held: TensorSpec) -> bool:
    """Whether only the tiles at x's borders need staging."""
    return x.dtype is DType.FLOAT32 and x.strides[1] == 1 and x.shape[1] == held.shape[2] * held.shape[-1]


class Strip(NamedTuple):
    tiles: int
    channels: int
    nbytes: int

    @classmethod
    def of(cls, tiling: Tiling, tensor: TensorSpec, held: TensorSpec, *, over_input: bool) -> "Strip":
        most_channels, most_bytes = _CHANNELS_LAST_STRIP if tensor.channels_last else _CHANNELS_FIRST_STRIP
        channels = round_up(ceil_div(held.shape[-1], ceil_div(held.shape[-1], most_channels)), LANES)
        *others, length = (
            axis.transform.size if over_input else axis.transform.outputs for axis in tiling.axes
        )
        last, column_bytes = tiling.axes[-1], math.prod(others) * channels * FLOAT_BYTES
        step = last.transform.outputs
        # Dilated tiles alternate along the axis, so neighbours share no points.
        is_single = last.dilation > 1 or (over_input and can_read_in_place(tensor, held))
        tiles = 1 if is_single else max(1, (most_bytes // column_bytes - length) // step + 1)
        tiles = min(ceil_div(last.tiles, ceil_div(last.tiles, tiles)), held.shape[1])
        return cls(tiles, channels, ((tiles - 1) * step + length) * column_bytes)


@dataclass(frozen=True, eq=False, kw_only=True)
class TileTransform(Node):
    """Units are tiles, and a span uses `held` from row 0.

    Or with `shares`, it holds all the tiles, and the units are (share of the channels, tile).
    """

    role: ClassVar[str]

    tiling: Tiling
    tensor: Buffer
    held: Buffer
    shares: int = 0
    domain: Domain = Domain.FP32  # whose roundings `held` gets
    fused: FusedExpression = field(default_factory=FusedExpression)
    moments: GatheredMoments | None = None  # of the result

    @functools.cached_property
    def strip(self) -> Strip:
        return Strip.of(self.tiling, self.tensor.spec, self.held.spec, over_input=self.role == "input")

    @property
    def channel_blocks(self) -> int:
        _, _, groups, _, channels = self.held.spec.shape
        return groups * ceil_div(channels, self.strip.channels)

    @property
    def absorbed(self) -> Sequence[str]:
        return [*self.fused.names, *[Statistic.MOMENTS] * (self.moments is not None)]

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return present(self.held if self.role == "output" else self.tensor, *self.fused.reads)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return present(self.tensor if self.role == "output" else self.held, *(self.moments or ()))

    @property
    def extent(self) -> int:
        return self.tiling.tiles * (self.shares or 1)

    @property
    def flops(self) -> int:
        transforms = self.tiling.tiles * self.held.spec.shape[3] * self.tensor.spec.shape[1]
        return transforms * self.tiling.transform_flops(self.role)

    @property
    def held_bytes(self) -> int:
        """What passes through, however few tiles it holds at a time."""
        return self.held.spec.nbytes // self.held.spec.shape[1] * self.tiling.tiles

    @property
    def bytes_moved(self) -> int:
        return self.tensor.spec.nbytes + self.held_bytes + self.fused.bytes_moved

    def seconds(self, units: int, device: Device) -> float:
        costs, strip, tiling, tensor = device.cpu_costs.values, self.strip, self.tiling, self.tensor.spec
        strips = tiling.tiles / strip.tiles * self.channel_blocks * self.held.spec.shape[3]
        lines = math.prod(
            a.transform.size if self.role == "input" else a.transform.outputs for a in tiling.axes[:-1]
        )
        points, is_dense = strip.nbytes / strip.channels / FLOAT_BYTES, cost.has_dense_channels(tensor)
        box = cost.box_seconds(
            device, lines=lines + 2, points=points, channels=strip.channels, is_dense=is_dense
        )
        vectors = self.held_bytes / FLOAT_BYTES / LANES
        arithmetic = vectors * costs.transform_seconds + self.flops * costs.transform_flop_seconds
        arithmetic *= 1 + self.domain.is_scaled  # rounding and scaling
        # The other of V and M is taken to be as large. What threads share comes from another's cache.
        working_set = (
            2 * self.held.spec.nbytes + bool(self.shares) * 2 * device.cpu_costs.caches.private_bytes
        )
        fetching = cost.fetch_seconds(device, self.held_bytes, working_set, self.held.copies)
        fetching += cost.fetch_seconds(device, tensor.nbytes, 2 * tensor.nbytes)
        return (strips * box + arithmetic + fetching) * units / self.extent

    def cpu_call(self) -> "Call":
        from graphconv.nodes.cpu.kernels.winograd import transform_call

        return transform_call(self)


class InputTransform(TileTransform):
    kind, role = "input_transform", "input"

    @property
    def staged_values(self) -> float:
        strip, tiling = self.strip, self.tiling
        points = strip.nbytes / strip.channels / FLOAT_BYTES * tiling.tiles / strip.tiles * tiling.pieces
        return points * self.tensor.spec.shape[1]

    def seconds(self, units: int, device: Device) -> float:
        applying = prologue_seconds(self.fused, self.staged_values, device) if self.fused else 0.0
        return super().seconds(units, device) + applying * units / self.extent

    def with_prologue(
        self, operand: Buffer, source: Buffer, prologue: Prologue, device: Device
    ) -> Node | str:
        fused = extended_prologue(self.tensor, self.fused, self.staged_values, operand, source, prologue)
        return fused if isinstance(fused, str) else replace(self, tensor=source, fused=fused)


class GradientInputTransform(TileTransform):
    kind, role = "input_transform", "gradient"


class OutputTransform(TileTransform):
    kind, role = "output_transform", "output"

    def with_epilogue(self, result: Buffer, epilogue: FusedExpression) -> Node | str:
        if self.moments:
            return "already uses its result as it is"
        extended = extended_epilogue(self.tensor, self.fused, result, epilogue)
        return extended if isinstance(extended, str) else replace(self, fused=extended)

    def with_statistic(
        self, result: Buffer, statistic: Statistic, new_buffer: NewBuffer, device: Device
    ) -> tuple[Node, Sequence[Buffer]] | str:
        """Each tile is a part, so the bits do not depend on the threads."""
        y, tiling = self.tensor.spec, self.tiling
        if statistic is not Statistic.MOMENTS or not is_same_tensor(self.tensor, result):
            return "gathers only the moments of its whole result"
        is_large = math.prod(axis.transform.outputs for axis in tiling.axes) >= _FEWEST_POINTS_PER_PART
        if not (is_large and y.strides[1] == 1) or any(axis.dilation > 1 for axis in tiling.axes):
            return "gathers moments only from large, undilated tiles of a channels-last result"
        shape = tiling.batch, tiling.tiles // tiling.batch, y.shape[1]
        moments = self.moments or GatheredMoments.new(new_buffer, shape, counts_shape=shape[:2])
        return replace(self, moments=moments), moments


@dataclass(frozen=True, eq=False, kw_only=True)
class TileProducts(Node):
    """M = V U for each position and group. For a weight gradient it is Vᵀ D, and `product` has `form`.

    Units are tiles, and a span uses V and M from row 0. Or with `columns`, they are blocks of so many
    columns of each matrix.
    """

    kind = "gemm"

    tiling: Tiling
    form: FilterForm
    v: Buffer
    factor: Buffer
    product: Buffer
    sums_tiles: bool = False
    columns: int = 0

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return present(self.v, self.factor)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return present(self.product)

    @property
    def matrices(self) -> int:
        return self.tiling.positions * self.form.matrices

    @property
    def extent(self) -> int:
        return (
            self.matrices * ceil_div(self.form.padded_columns, self.columns)
            if self.columns
            else self.tiling.tiles
        )

    @property
    def flops(self) -> int:
        form = self.form
        return 2 * self.matrices * self.tiling.tiles * form.pieces * form.sources * form.columns

    @property
    def bytes_moved(self) -> int:
        form = self.form
        row_bytes = (form.pieces * form.sources + form.columns) * FLOAT_BYTES
        return self.matrices * self.tiling.tiles * row_bytes + form.held_bytes

    def seconds(self, units: int, device: Device) -> float:
        form, tiles = self.form, self.tiling.tiles if self.columns else units
        share = units / self.extent if self.columns else 1.0
        shape = (
            (form.pieces * form.sources, 1, tiles) if self.sums_tiles else (tiles, form.pieces, form.sources)
        )
        arithmetic = self.matrices * cost.product_seconds(
            device, rows=shape[0], taps=shape[1], depth=shape[2], columns=form.padded_columns
        )
        held = self.matrices * tiles * (form.pieces * form.sources + form.padded_columns) * FLOAT_BYTES
        # A thread's first slice takes U from memory, as other layers have passed through the caches since.
        first = 1.0 if self.columns else min(1.0, device.processors * units / self.extent)
        filters = first * form.held_bytes / thread_bandwidth(device)
        filters += (1 - first) * cost.fetch_seconds(device, form.held_bytes, form.held_bytes + held)
        working_set = held + bool(self.columns) * 2 * device.cpu_costs.caches.private_bytes
        waiting = device.cpu_costs.caches.unhidden_share * cost.fetch_seconds(
            device, held, working_set, self.v.copies
        )
        return share * (overlapped(arithmetic, filters) + waiting)

    def cpu_call(self) -> "Call":
        from graphconv.nodes.cpu.kernels.winograd import products_call

        return products_call(self)
