"""What the Hopper convolutions can do besides storing their result: a second result, and a norm's moments."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

from graphconv.core.devices import Device
from graphconv.core.phases import group_channels
from graphconv.nodes.base import Buffer, Node, present
from graphconv.nodes.fusion import (
    FusedExpression,
    GatheredMoments,
    NewBuffer,
    SecondResult,
    Statistic,
    is_same_tensor,
    is_same_view,
    lies_like,
)
from graphconv.nodes.gemm.implicit_gemm import ImplicitGemmNode
from graphconv.nodes.hopper.config import WARPGROUP, Tile
from graphconv.nodes.hopper.launch import Destination
from graphconv.nodes.hopper.sectors import Runs, is_planar
from graphconv.nodes.launch.launches import WARP

# A part's three floats are cleared, written and read. With fewer points, reading the result again is cheaper.
FEWEST_POINTS_PER_PART = 18


@dataclass(frozen=True, eq=False, kw_only=True)
class HopperConvolution(ImplicitGemmNode):
    tile: Tile
    processors: int
    second: SecondResult | None = None
    moments: GatheredMoments | None = None

    @property
    @abstractmethod
    def blocks(self) -> int: ...

    @property
    @abstractmethod
    def runs(self) -> Runs: ...

    @property
    def destination(self) -> Destination:
        return Destination(
            self.writer,
            group_channels(self.problem)[1],
            self.tile,
            self.left.exponents,
            self.right.exponents,
            second=self.second,
            moments=self.moments,
            runs=self.runs if is_planar(self.problem.result) else None,
        )

    @property
    def absorbed(self) -> Sequence[str]:
        second = self.second.fused.names if self.second else ()
        return [*super().absorbed, *second, *[Statistic.MOMENTS] * (self.moments is not None)]

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return (*super().reads, *(self.second.fused.reads if self.second else ()))

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return present(self.writer.result, self.second.result if self.second else None, *(self.moments or ()))

    @property
    def bytes_moved(self) -> int:
        second = self.second.result.spec.nbytes if self.second else 0
        return super().bytes_moved + second + sum(each.storage.spec.nbytes for each in self.moments or ())

    def with_epilogue(self, result: Buffer, epilogue: FusedExpression) -> Node | str:
        if self.second or self.moments:
            return "already uses its result as it is"
        return super().with_epilogue(result, epilogue)

    def with_second_result(self, result: Buffer, second: SecondResult) -> Node | str:
        if self.second:
            return "writes no third result"
        if not (is_same_view(self.writer.result, result) and lies_like(result, second.result)):
            return "writes a second result only in the type and the layout of the first"
        if second.fused.point_operands:
            return "takes only operands with one value for each channel for a second result"
        return second.fused.excess or replace(self, second=second)

    def with_statistic(
        self, result: Buffer, statistic: Statistic, new_buffer: NewBuffer, device: Device
    ) -> tuple[Node, Sequence[Buffer]] | str:
        y = self.writer.result.spec
        if statistic is not Statistic.MOMENTS or y.dtype.itemsize > 2:
            return "gathers only the moments of a 16-bit result"
        whole = self.writer.result
        if result.spec.shape[0] == 1 < y.shape[0] and y.channels_last:  # a batch norm joins the samples
            whole = whole.view((1, y.shape[1], y.size // y.shape[1]), (0, 1, y.strides[-1]))
        if not is_same_tensor(whole, result):
            return "gathers moments only of its whole result"
        warps, shape = (
            self.tile.consumers * WARPGROUP // WARP,
            (result.spec.shape[0], self.blocks, y.shape[1]),
        )
        if y.size < FEWEST_POINTS_PER_PART * warps * math.prod(shape):
            return "gathers moments only where each sample is large"
        if self.moments and self.moments.means.spec.shape != shape:
            return "already gathers other moments"
        # Each warp has parts of its own, and the first one's end up as the whole block's.
        moments = self.moments or GatheredMoments._make(
            each.view(shape, each.spec.strides[1:])
            for each in GatheredMoments.new(new_buffer, (warps, *shape), counts_shape=(warps, *shape))
        )
        return replace(self, moments=moments), moments
