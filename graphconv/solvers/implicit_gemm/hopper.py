"""Implicit GEMM with Hopper's wgmma, for the forward pass and for the data gradient."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from graphconv.core.devices import Device
from graphconv.core.dtypes import ROUNDING_ERROR, DType
from graphconv.core.phases import group_channels, most_taps
from graphconv.core.problems import ConvProblem, Direction
from graphconv.core.sizes import round_up
from graphconv.nodes.base import Step
from graphconv.nodes.gemm.operand_pack import CHUNK
from graphconv.nodes.hopper.config import BLOCK_COLUMNS, MOST_STAGE_TERMS, GemmTile, not_hopper
from graphconv.nodes.hopper.cost import plain_bytes
from graphconv.nodes.hopper.gemm import StackShape
from graphconv.nodes.hopper.implicit_gemm import (
    HopperImplicitGemm,
    gather_of,
    phases_of,
    runs_of,
    stack_shape,
)
from graphconv.nodes.launch.launches import INDEX_LIMIT
from graphconv.numerics.summation import SPLIT_ERROR, promoted_errors, tensor_core_errors
from graphconv.solvers.base import ConvBuffers, Variant
from graphconv.solvers.cost.hopper_tiles import WholeVariant, gemm_tiles, line_lengths
from graphconv.solvers.operands.data_gradient import as_forward, in_direction_of
from graphconv.solvers.operands.packing import FORMS, OperandForm, prepare_operand
from graphconv.solvers.operands.rearranging import swapped_filters
from graphconv.solvers.operands.split_reduction import split_writer

_HALO_FORMS = (OperandForm.FP16, OperandForm.BF16)
# With more, the halo is larger than any tile, and there is little left to share.
_LONGEST_HALO = 256


def wgmma_error(problem: ConvProblem, form: OperandForm, terms: int, device: Device) -> float:
    """Of one block's sum of that many terms."""
    rounding = ROUNDING_ERROR[problem.result.dtype]
    if form is OperandForm.SPLIT:
        return math.hypot(SPLIT_ERROR, *promoted_errors(terms, MOST_STAGE_TERMS, device), rounding)
    # TF32 has fp16's digits, and its sums are truncated twice as often.
    operands = [ROUNDING_ERROR[DType.FLOAT16]] * 2 if problem.sources[0].dtype is DType.FLOAT32 else []
    return math.hypot(*operands, *tensor_core_errors(terms * form.dtype.itemsize // 2, device), rounding)


@dataclass(frozen=True)
class HopperVariant(WholeVariant[GemmTile]):
    problem: ConvProblem
    device: Device
    form: OperandForm
    has_halo: bool = False  # one copy of x serves all the taps along the width

    @property
    def name(self) -> str:
        return f"implicit_gemm_{self.form}_{'halo' if self.has_halo else 'wgmma'}"

    @property
    def family(self) -> object:
        return super().family, self.form, self.has_halo

    @property
    def shape(self) -> StackShape:
        is_split = self.form is OperandForm.SPLIT
        return stack_shape(self.problem, self.form.dtype, split_operands=is_split, has_halo=self.has_halo)

    @property
    def ends_in_zeros(self) -> bool:
        return self.shape.gemms == self.shape.halves == 1

    @property
    def tiles(self) -> Sequence[GemmTile]:
        runs = runs_of(self.problem, has_halo=self.has_halo)
        stored = plain_bytes(self.problem.result, runs, self.device)
        return gemm_tiles(self.shape, stored, self.device, ends_in_zeros=self.ends_in_zeros)

    @property
    def rounds_operands(self) -> bool:
        return self.problem.sources[0].dtype is DType.FLOAT32

    @property
    def error(self) -> float:
        terms = most_taps(self.problem) * group_channels(self.problem)[0]
        return wgmma_error(self.problem, self.form, terms, self.device)

    def lower(self, conv: ConvBuffers, in_flight: int) -> list[Step]:
        form, device, groups = self.form, self.device, self.problem.groups
        role, w, steps = self.problem.direction.roles[0], conv.w, []
        if self.problem.direction is Direction.BACKWARD_DATA:
            w, swap = swapped_filters(conv, device, mirrored=False, channels_last=True)
            steps.append(swap)
        right, right_steps = prepare_operand(conv, "w", w, form, device, groups=1, one_scale=False)
        grid = gather_of(self.problem).grid(conv.source.spec)
        left, left_steps = prepare_operand(
            conv, role, conv.source, form, device, groups=groups, one_scale=False, map_grid=grid
        )
        gemm = HopperImplicitGemm(
            operation=conv.operation,
            problem=self.problem,
            left=left,
            right=right,
            split_operands=form is OperandForm.SPLIT,
            writer=split_writer(conv, 1)[0],
            tile=self.tile,
            processors=device.processors,
            has_halo=self.has_halo,
        )
        return [*steps, *right_steps, *left_steps, Step.whole(gemm)]


def hopper_forms(problem: ConvProblem) -> tuple[OperandForm, ...]:
    dtype = problem.sources[0].dtype
    reads_in_place = dtype is DType.FLOAT32 and group_channels(problem)[0] % CHUNK == 0
    return (*FORMS[dtype], *[OperandForm.TF32] * reads_in_place)


def hopper_variants(problem: ConvProblem, device: Device) -> Iterator[Variant]:
    """What these leave, the `mma.sync` kernel takes."""
    if not_hopper(device) or problem.direction is Direction.BACKWARD_WEIGHTS or problem.is_integer:
        return
    told = as_forward(problem) if set(problem.stride) == {1} else problem
    source, phases = told.sources[0], phases_of(told)
    if source.size == 0 or (phases and not phases.suit_kernel) or not gather_of(told).suits_copy_engine:
        return
    for form in hopper_forms(told):
        variant = HopperVariant(told, device, form)
        shape = variant.shape
        # The copy engine's coordinates have 32 bits.
        longest = max(
            max(shape.gemms, shape.taps) * shape.halves * shape.tap_terms,
            shape.gemms * shape.phases * round_up(shape.columns, BLOCK_COLUMNS[-1]),
        )
        if longest <= INDEX_LIMIT and line_lengths(shape.tap_bytes, ends_in_zeros=variant.ends_in_zeros):
            for each in (variant, *_with_halo(variant)):
                yield each if phases else in_direction_of(problem, device, each)


def _with_halo(plain: HopperVariant) -> Iterator[HopperVariant]:
    gather, variant = gather_of(plain.problem, has_halo=True), replace(plain, has_halo=True)
    shares_rows = gather.taps[-1] > 1 == gather.stride[-1] and plain.form in _HALO_FORMS
    fits = gather.suits_copy_engine and gather.halo <= _LONGEST_HALO and variant.shape.rows <= INDEX_LIMIT
    if shares_rows and fits and variant.tiles:
        yield variant
