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
from graphconv.nodes.gemm.implicit_gemm import Operand
from graphconv.nodes.gemm.operand_pack import CHUNK
from graphconv.nodes.hopper.config import BLOCK_COLUMNS, LINE_BYTES, MOST_STAGE_TERMS, GemmTile, not_hopper
from graphconv.nodes.hopper.cost import plain_bytes
from graphconv.nodes.hopper.gemm import StackShape
from graphconv.nodes.hopper.implicit_gemm import (
    HopperImplicitGemm,
    gather_of,
    phases_of,
    runs_of,
    stack_shape,
)
from graphconv.nodes.hopper.planar_rows import copied_points
from graphconv.nodes.launch.launches import INDEX_LIMIT
from graphconv.numerics.summation import SPLIT_ERROR, promoted_errors, tensor_core_errors
from graphconv.solvers.base import ConvBuffers, Variant
from graphconv.solvers.cost.hopper_tiles import WholeVariant, gemm_tiles, line_lengths, stream_k_tiles
from graphconv.solvers.operands.data_gradient import as_forward, in_direction_of
from graphconv.solvers.operands.packing import FORMS, OperandForm, prepare_operand
from graphconv.solvers.operands.rearranging import swapped_filters
from graphconv.solvers.operands.split_reduction import split_writer

_HALO_FORMS = (OperandForm.FP16, OperandForm.BF16)
# With more, the halo is larger than any tile, and there is little left to share.
_LONGEST_HALO = 256
# Of one sum, and for each multiprocessor.
_LEAST_STREAM_K_BYTES, _MOST_STREAM_K_RESULTS = 2048, 200_000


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
    reads_planes: bool = False  # a channels-first x, in place
    stream_k: bool = False  # blocks share the tiles of the last wave

    @property
    def name(self) -> str:
        kind = "halo" if self.has_halo else "planar" if self.reads_planes else "wgmma"
        return f"implicit_gemm_{self.form}_{kind}{'_streamk' * self.stream_k}"

    @property
    def family(self) -> object:
        return super().family, self.form, self.has_halo, self.reads_planes, self.stream_k

    @property
    def shape(self) -> StackShape:
        is_split = self.form is OperandForm.SPLIT
        return stack_shape(
            self.problem,
            self.form.dtype,
            split_operands=is_split,
            has_halo=self.has_halo,
            reads_planes=self.reads_planes,
        )

    @property
    def ends_in_zeros(self) -> bool:
        return self.shape.gemms == self.shape.halves == 1

    @property
    def tiles(self) -> Sequence[GemmTile]:
        runs = runs_of(self.problem, has_halo=self.has_halo)
        stored = plain_bytes(self.problem.result, runs, self.device)
        ranked = stream_k_tiles if self.stream_k else gemm_tiles
        return ranked(self.shape, stored, self.device, ends_in_zeros=self.ends_in_zeros)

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
        left, left_steps = (
            (Operand(conv.source), [])
            if self.reads_planes
            else prepare_operand(
                conv, role, conv.source, form, device, groups=groups, one_scale=False, map_grid=grid
            )
        )
        scratch = None
        if self.stream_k:
            scratch = conv.new_buffer("partials", self.shape.shares(self.tile, device.processors).scratch)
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
            reads_planes=self.reads_planes,
            scratch=scratch,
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
            for whole in (variant, *_with_halo(variant), *_reading_planes(variant)):
                for each in (whole, *_with_stream_k(whole)):
                    yield each if phases else in_direction_of(problem, device, each)


def _reading_planes(plain: HopperVariant) -> Iterator[HopperVariant]:
    problem = plain.problem
    is_pointwise = problem.direction is Direction.FORWARD and not gather_of(problem).has_windows
    if (
        is_pointwise
        and problem.groups == 1
        and plain.form.dtype is problem.x.dtype
        and copied_points(problem.x)
    ):
        yield replace(plain, reads_planes=True)


def _with_stream_k(whole: HopperVariant) -> Iterator[HopperVariant]:
    """Handing sums over pays only where they are long, and the last wave is one of few."""
    shape, variant = whole.shape, replace(whole, stream_k=True)
    is_long = shape.taps * shape.tap_bytes * shape.halves >= _LEAST_STREAM_K_BYTES * shape.phases
    if is_long and shape.results < _MOST_STREAM_K_RESULTS * whole.device.processors and variant.tiles:
        yield variant


def _with_halo(plain: HopperVariant) -> Iterator[HopperVariant]:
    gather, variant = gather_of(plain.problem, has_halo=True), replace(plain, has_halo=True)
    # With a stride it saves fewer copies, which outweighs its larger stages only where lines are short.
    pays = gather.stride[-1] == 1 or (gather.dilation[-1] == 1 and plain.shape.tap_bytes % LINE_BYTES[0] > 0)
    shares_rows = gather.copies < gather.taps[-1] and pays and plain.form in _HALO_FORMS
    fits = gather.suits_copy_engine and gather.halo <= _LONGEST_HALO and variant.shape.rows <= INDEX_LIMIT
    if shares_rows and fits and variant.tiles:
        yield variant
