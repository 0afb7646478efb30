"""Implicit GEMM on Hopper, whose copy engine gathers the windows."""

import math
from dataclasses import dataclass

from graphconv.core.devices import Device
from graphconv.core.dtypes import DType
from graphconv.core.phases import group_channels
from graphconv.core.problems import ConvProblem, Direction
from graphconv.core.sizes import round_up
from graphconv.nodes.base import Memory, Span
from graphconv.nodes.gemm.operand_pack import CHUNK
from graphconv.nodes.hopper import cost
from graphconv.nodes.hopper.config import GemmTile
from graphconv.nodes.hopper.convolution import HopperConvolution
from graphconv.nodes.hopper.gemm import Gather, GemmStack, StackShape
from graphconv.nodes.hopper.phases import Phases
from graphconv.nodes.hopper.planar_rows import copied_points
from graphconv.nodes.hopper.sectors import Runs, as_one_row
from graphconv.nodes.launch.launches import Launch


def phases_of(problem: ConvProblem) -> Phases | None:
    return Phases.of(problem) if problem.direction is Direction.BACKWARD_DATA else None


def gather_of(problem: ConvProblem, *, has_halo: bool = False) -> Gather:
    if phases := phases_of(problem):
        ones, overshoots = (1,) * problem.rank, any(phases.late_phases)
        return Gather(phases.most_taps, ones, phases.window_padding, problem.dilation, overshoots, has_halo)
    return Gather(problem.filter_shape, problem.stride, problem.padding, problem.dilation, has_halo=has_halo)


def stack_shape(
    problem: ConvProblem, dtype: DType, *, split_operands: bool, has_halo: bool, reads_planes: bool
) -> StackShape:
    phases, (gathered, produced) = phases_of(problem), group_channels(problem)
    gather = gather_of(problem, has_halo=has_halo)
    *outer, width = phases.points if phases else problem.y.shape[2:]
    return StackShape(
        gemms=problem.groups,
        rows=problem.y.shape[0] * math.prod(outer) * (width + gather.halo),
        columns=produced,
        taps=math.prod(problem.filter_shape),
        tap_terms=round_up(gathered, CHUNK),
        halves=2 if split_operands else 1,
        term_bytes=dtype.itemsize,
        phases=phases.count if phases else 1,
        stage_taps=gather.taps[-1] / gather.copies,
        halo=gather.halo,
        gathered_axes=gather.axes,
        copied_points=copied_points(problem.x) if reads_planes else 0,
    )


def runs_of(problem: ConvProblem, *, has_halo: bool) -> Runs:
    """The GEMM's rows run on through all the points, and those of a halo."""
    y, halo = problem.result, gather_of(problem, has_halo=has_halo).halo
    if phases_of(problem):
        stride = problem.stride[-1]
        return Runs(max(y.shape[-1], 1), interleaved=stride if stride > 1 else 0)
    flat = None if halo else as_one_row(y)
    return Runs.of(flat or y, math.prod(y.shape[2:]), halo)


@dataclass(frozen=True, eq=False, kw_only=True)
class HopperImplicitGemm(HopperConvolution):
    """`problem` is a forward convolution, or a strided data gradient with its filters' channels swapped.

    With `scratch`, blocks share the tiles of the last wave.
    """

    tile: GemmTile
    has_halo: bool = False
    reads_planes: bool = False

    @property
    def stack(self) -> GemmStack:
        problem, left = self.problem, self.left.packed
        shape = stack_shape(
            problem,
            left.spec.dtype,
            split_operands=self.split_operands,
            has_halo=self.has_halo,
            reads_planes=self.reads_planes,
        )
        gather = gather_of(problem, has_halo=self.has_halo)
        return GemmStack(
            shape,
            left,
            self.right.packed,
            gather,
            self.destination,
            phases=phases_of(problem),
            scratch=self.scratch,
        )

    @property
    def runs(self) -> Runs:
        return runs_of(self.problem, has_halo=self.has_halo)

    @property
    def blocks(self) -> int:
        return self.stack.shape.shares(self.tile, self.processors).blocks

    def seconds(self, units: int, device: Device) -> float:
        stored = cost.stored_bytes(self.destination, device)
        on_chip = cost.gemm_seconds(self.stack.shape, self.tile, stored, device)
        return cost.with_traffic(self, units, on_chip, device)

    def run_reference(self, memory: Memory, span: Span) -> None:
        from graphconv.nodes.hopper.reference import implicit_gemm

        implicit_gemm(self, memory, span)

    def cuda_launch(self, span: Span) -> Launch:
        return self.stack.launch(self.tile, self.processors)
