"""Implicit GEMM on Hopper with the whole filter in shared memory, for thin layers at stride 1."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from graphconv.core.devices import Device
from graphconv.core.dtypes import ROUNDING_ERROR, DType
from graphconv.core.problems import ConvProblem, Direction
from graphconv.nodes.base import Step
from graphconv.nodes.gemm.implicit_gemm import Operand
from graphconv.nodes.hopper.config import ResidentTile, not_hopper
from graphconv.nodes.hopper.resident import ResidentGemm
from graphconv.nodes.hopper.resident_grid import ResidentGrid
from graphconv.nodes.launch.launches import INDEX_LIMIT
from graphconv.numerics.summation import SPLIT_ERROR, tensor_core_errors
from graphconv.solvers.base import ConvBuffers, Variant
from graphconv.solvers.cost.hopper_tiles import WholeVariant, resident_grids
from graphconv.solvers.implicit_gemm.hopper import hopper_forms, wgmma_error
from graphconv.solvers.operands.data_gradient import as_forward, in_direction_of
from graphconv.solvers.operands.packing import OperandForm, prepare_operand
from graphconv.solvers.operands.split_reduction import split_writer


@dataclass(frozen=True)
class ResidentVariant(WholeVariant[ResidentTile]):
    problem: ConvProblem
    device: Device
    form: OperandForm

    @property
    def name(self) -> str:
        return f"implicit_gemm_{self.form}_resident"

    @property
    def family(self) -> object:
        return super().family, self.form

    @property
    def _grids(self) -> Mapping[ResidentTile, ResidentGrid]:
        halves = 2 if self.form is OperandForm.SPLIT else 1
        return resident_grids(self.problem, self.form.dtype.itemsize, halves, self.device)

    @property
    def tiles(self) -> Sequence[ResidentTile]:
        return list(self._grids)

    @property
    def rounds_operands(self) -> bool:
        return self.problem.x.dtype is DType.FLOAT32

    @property
    def error(self) -> float:
        problem = self.problem
        terms = problem.w.size // problem.w.shape[0]
        if self.form is not OperandForm.SPLIT:
            return wgmma_error(problem, self.form, terms, self.device)
        # Its sums are short, so all three products stay on the tensor cores.
        return math.hypot(
            SPLIT_ERROR, *tensor_core_errors(3 * terms, self.device), ROUNDING_ERROR[problem.y.dtype]
        )

    def lower(self, conv: ConvBuffers, in_flight: int) -> list[Step]:
        form, device, (samples, _, *space) = self.form, self.device, conv.x.spec.shape
        right, right_steps = prepare_operand(conv, "w", conv.w, form, device, groups=1, one_scale=False)
        grid = self._grids.get(self.tile)
        turns_patches = grid is not None and grid.turns_patches
        left, left_steps = (
            (Operand(conv.x), [])
            if turns_patches
            else prepare_operand(
                conv, "x", conv.x, form, device, groups=1, one_scale=False, map_grid=(samples, *space)
            )
        )
        gemm = ResidentGemm(
            operation=conv.operation,
            problem=self.problem,
            left=left,
            right=right,
            split_operands=form is OperandForm.SPLIT,
            writer=split_writer(conv, 1)[0],
            tile=self.tile,
            turns_patches=turns_patches,
            processors=device.processors,
        )
        return [*right_steps, *left_steps, Step.whole(gemm)]


def resident_variants(problem: ConvProblem, device: Device) -> Iterator[Variant]:
    if not_hopper(device) or problem.direction is Direction.BACKWARD_WEIGHTS or problem.is_integer:
        return
    if set(problem.stride) != {1} or problem.groups > 1:
        return
    forward = as_forward(problem)
    points = [tensor.size // tensor.shape[1] for tensor in (forward.x, forward.y)]
    # The copy engine's coordinates have 32 bits.
    if (
        min(points) == 0
        or max(*points, *(abs(pad) for pads in forward.padding for pad in pads)) > INDEX_LIMIT // 4
    ):
        return
    for form in hopper_forms(forward):
        if (variant := ResidentVariant(forward, device, form)).tiles:
            yield in_direction_of(problem, device, variant)
