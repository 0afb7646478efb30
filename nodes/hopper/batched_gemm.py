"""Winograd's batched GEMM on our own Hopper kernel."""

from dataclasses import dataclass
from typing import NamedTuple

from graphconv.core.devices import Device
from graphconv.core.dtypes import DType
from graphconv.core.tensors import Shape, TensorSpec
from graphconv.nodes.base import Buffer, Memory, Span
from graphconv.nodes.gemm.batched_gemm import BatchedGemm
from graphconv.nodes.hopper import cost
from graphconv.nodes.hopper.config import GemmTile
from graphconv.nodes.hopper.gemm import Gather, GemmStack, StackShape
from graphconv.nodes.hopper.launch import Destination
from graphconv.nodes.launch.launches import Launch
from graphconv.nodes.launch.result_writer import ResultWriter
from graphconv.numerics.winograd.tiling import AxisTiling


class Fold(NamedTuple):
    """A leading axis that the GEMM sums over: V holds each plane once, and each tap reads it shifted."""

    samples: int
    axis: AxisTiling

    @property
    def gather(self) -> Gather:
        """Over (plane, tile of a plane)."""
        axis = self.axis
        after = axis.output_size + (axis.pieces - 1) * axis.dilation - axis.input_size - axis.pad_before
        return Gather((axis.pieces, 1), (1, 1), ((axis.pad_before, after), (0, 0)), (axis.dilation, 1))


@dataclass(frozen=True, eq=False, kw_only=True)
class HopperBatchedGemm(BatchedGemm):
    """Split operands hold each half once. With a fold, a span must be all the rows."""

    halves: int
    fold: Fold | None
    tile: GemmTile
    processors: int

    @property
    def flops(self) -> int:
        return super().flops // self.halves * (2 * self.halves - 1)

    @property
    def bytes_moved(self) -> int:
        per_slice = self.v.spec.nbytes + self.m.spec.nbytes
        return per_slice * self.rows // self.m.spec.shape[2] + self.u.spec.nbytes

    def shape(self, rows: int) -> StackShape:
        row_length = self.v.spec.shape[3]
        taps = self.depth // row_length
        return StackShape(self.matrices, rows, self.columns, taps, row_length // self.halves, self.halves)

    def seconds(self, units: int, device: Device) -> float:
        on_chip = cost.gemm_seconds(self.shape(units), self.tile, self.m.spec.dtype.itemsize, device)
        return cost.with_traffic(self, units, on_chip, device)

    def run_reference(self, memory: Memory, span: Span) -> None:
        from graphconv.nodes.hopper.reference import batched_gemm

        batched_gemm(self, memory, span)

    def cuda_launch(self, span: Span) -> Launch:
        v_rows, m_rows, fold = self.v.spec.shape[2], self.m.spec.shape[2], self.fold
        v_space: Shape
        m_space: Shape
        if fold is None:
            samples, v_space, m_space = 1, (v_rows,), (m_rows,)
        else:
            samples, plane = fold.samples, v_rows // fold.samples // fold.axis.input_size
            v_space, m_space = (fold.axis.input_size, plane), (fold.axis.output_size, plane)
        writer = ResultWriter(_as_images(self.m, samples, m_space))
        stack = GemmStack(
            self.shape(span.length),
            _as_images(self.v, self.matrices * samples, v_space),
            self.u,
            fold.gather if fold else Gather.none(1),
            Destination(writer, self.columns, self.tile, factor=self.factor),
            gemm_stride=m_rows * self.columns,
        )
        return stack.launch(self.tile, self.processors)


def _as_images(stack: Buffer, samples: int, space: Shape) -> Buffer:
    shape = (samples, stack.spec.shape[3], *space)
    return stack.view(shape, TensorSpec.activations(shape, DType.FLOAT16, channels_last=True).strides)
