"""Implicit GEMM on a GPU: any convolution as one tensor-core GEMM, with no im2col buffer."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace

from graphconv.core.devices import Device
from graphconv.core.dtypes import ROUNDING_ERROR, DType
from graphconv.core.engines import Engine
from graphconv.core.problems import ConvProblem, Direction
from graphconv.core.sizes import ceil_div
from graphconv.core.tensors import channels_last_order
from graphconv.nodes.base import Step
from graphconv.nodes.gemm import cost
from graphconv.nodes.gemm.config import STAGE_TERMS, GemmConfig
from graphconv.nodes.gemm.implicit_gemm import GemmShape, ImplicitGemm
from graphconv.nodes.launch import geometry
from graphconv.nodes.launch.launches import INDEX_LIMIT
from graphconv.numerics.summation import SPLIT_ERROR, SUM_ERROR, tensor_core_errors
from graphconv.solvers.base import ConvBuffers, Solver, Variant, unsupported_device
from graphconv.solvers.implicit_gemm.hopper import hopper_variants
from graphconv.solvers.implicit_gemm.hopper_weights import hopper_weights_variants
from graphconv.solvers.implicit_gemm.patch_weights import patch_weights_variants
from graphconv.solvers.implicit_gemm.resident import resident_variants
from graphconv.solvers.operands.packing import FORMS, OperandForm, counted_chunks, prepare_operand
from graphconv.solvers.operands.rearranging import swapped_filters
from graphconv.solvers.operands.split_reduction import MOST_TERMS_PER_SPLIT, split_writer

_TILES = (
    GemmConfig(128, 128, 64, 64),
    GemmConfig(128, 128, 64, 32),
    GemmConfig(128, 64, 64, 32),
    GemmConfig(128, 32, 32, 32),
    GemmConfig(128, 16, 32, 16),
    GemmConfig(64, 64, 32, 32),
)
# 256 products of int8 stay far below 2^24, up to which fp32 counts exactly.
_STAGES_PER_PROMOTION = 4
_WORTH_TIMING = 8


@dataclass(frozen=True)
class ImplicitGemmVariant(Variant):
    problem: ConvProblem
    device: Device
    form: OperandForm
    config: GemmConfig

    @property
    def name(self) -> str:
        return f"implicit_gemm_{self.form}_mma"

    @property
    def engine(self) -> Engine:
        return Engine.OWN

    @property
    def settings(self) -> Mapping[str, int]:
        return asdict(self.config)

    def alternatives(self) -> Iterator[Variant]:
        configs = ranked_configs(self.problem, self.device, self.form)[:_WORTH_TIMING]
        return (replace(self, config=config) for config in configs if config != self.config)

    def with_settings(self, settings: Mapping[str, int]) -> Variant | None:
        configs = _configs(self.problem, self.device, self.form)
        return next((replace(self, config=config) for config in configs if asdict(config) == settings), None)

    @property
    def rounds_operands(self) -> bool:
        return self.problem.sources[0].dtype is DType.FLOAT32

    @property
    def error(self) -> float:
        if self.form is OperandForm.INT8:
            return 0.0
        terms = min(GemmShape.of(self.problem).terms, MOST_TERMS_PER_SPLIT)
        # What the tensor cores add up at a time; split operands take three additions a term.
        run = self.config.stages_per_promotion * STAGE_TERMS or terms
        additions, run = (3 * run // 2, max(run // 2, 1)) if self.form is OperandForm.SPLIT else (run, run)
        roundings = [SPLIT_ERROR] if self.form is OperandForm.SPLIT else []
        if self.form is OperandForm.FP16 and self.problem.sources[0].dtype is DType.FLOAT32:
            roundings = [ROUNDING_ERROR[DType.FLOAT16]] * 2
        return math.hypot(
            *roundings,
            *tensor_core_errors(additions * min(terms / run, 1), self.device),
            SUM_ERROR * math.sqrt(terms / run + self.config.splits),
            ROUNDING_ERROR[self.problem.result.dtype],
        )

    @property
    def reads_gaps(self) -> bool:
        return True

    @property
    def units(self) -> int:
        """The partial results of a split sum."""
        return self.config.splits

    def lower(self, conv: ConvBuffers, in_flight: int) -> list[Step]:
        if conv.result.spec.size == 0:
            return []
        problem, device = self.problem, self.device
        shape = GemmShape.of(problem)
        config = replace(self.config, splits=max(in_flight, _fewest_splits(shape)))
        roles, steps = problem.direction.roles, []
        first, second = getattr(conv, roles[0]), getattr(conv, roles[1])
        if problem.direction is Direction.BACKWARD_DATA:
            second, swap = swapped_filters(conv, device, mirrored=False, channels_last=True)
            steps.append(swap)
        right_groups = problem.groups if shape.terms_apart else 1
        # The weight gradient sums over samples, so their scales could not be taken out again.
        right, right_steps = prepare_operand(
            conv, roles[1], second, self.form, device, groups=right_groups, one_scale=shape.terms_apart
        )
        left, left_steps = prepare_operand(
            conv, roles[0], first, self.form, device, groups=problem.groups, one_scale=shape.terms_apart
        )
        # A weight gradient is summed tap by tap, so each tap's channels are best stored together.
        order = channels_last_order(len(problem.w.shape)) if shape.terms_apart else None
        writer, total = split_writer(conv, config.splits, order)
        gemm = ImplicitGemm(
            operation=conv.operation,
            problem=problem,
            left=left,
            right=right,
            split_operands=self.form is OperandForm.SPLIT,
            writer=writer,
            config=config,
        )
        return [*steps, *right_steps, *left_steps, Step.whole(gemm), *total]


class GpuImplicitGemm(Solver):
    name = "implicit_gemm"

    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        if refusal := unsupported_device(device):
            return refusal
        shape = GemmShape.of(problem)
        if shape.terms == 0:
            return "has nothing to sum in an empty batch"
        form = FORMS[problem.sources[0].dtype][0]
        sources = [(problem.x, problem.groups), (problem.y, problem.groups), (problem.w, 1)]
        del sources["xyw".index(problem.direction.roles[2])]
        chunks = max(counted_chunks(spec, groups, form) for spec, groups in sources)
        counts = (
            chunks,
            shape.rows,
            shape.terms,
            shape.blocks(_TILES[-1]),
            2 * geometry.longest_reach(problem),
        )
        if max(counts) > INDEX_LIMIT:
            return f"counts its points, blocks and 16-byte chunks up to {INDEX_LIMIT:,}: split the input"
        return None

    def variants(self, problem: ConvProblem, device: Device) -> Iterator[Variant]:
        for form in FORMS[problem.sources[0].dtype]:
            yield ImplicitGemmVariant(problem, device, form, ranked_configs(problem, device, form)[0])
        yield from hopper_variants(problem, device)
        yield from resident_variants(problem, device)
        yield from hopper_weights_variants(problem, device)
        yield from patch_weights_variants(problem, device)


def ranked_configs(problem: ConvProblem, device: Device, form: OperandForm) -> list[GemmConfig]:
    """The valid configurations, from the one that the cost model expects to be the fastest."""
    shape, split_operands = GemmShape.of(problem), form is OperandForm.SPLIT

    def seconds(config: GemmConfig) -> float:
        finish = cost.split_sum_seconds(problem.result, config.splits, device)
        if shape.terms_apart and config.splits == 1:
            finish = cost.scattering_seconds(problem.result, shape.blocks(config), device)
        return cost.implicit_gemm_seconds(shape, config, device, split_operands=split_operands) + finish

    return sorted(_configs(problem, device, form), key=seconds)


def _configs(problem: ConvProblem, device: Device, form: OperandForm) -> Iterator[GemmConfig]:
    shape = GemmShape.of(problem)
    # Promotion is needed where neither operands nor result are rounded to 16 bits, which hides the drift.
    is_rounded = DType.FLOAT32 is problem.sources[0].dtype and form is OperandForm.FP16
    promotes = not is_rounded and problem.result.dtype not in (DType.FLOAT16, DType.BFLOAT16)
    fewest, most = _fewest_splits(shape), ceil_div(shape.terms, 4 * STAGE_TERMS)
    for tile in _TILES:
        config = replace(tile, stages_per_promotion=_STAGES_PER_PROMOTION if promotes else 0)
        if config.fault(device, terms_apart=shape.terms_apart) is not None:
            continue
        # Splitting pays by filling whole waves of blocks.
        wave = device.processors * config.resident_blocks(device, terms_apart=shape.terms_apart)
        filling = (int(waves * wave) // max(shape.blocks(config), 1) for waves in (0, 0.5, 1, 2, 3, 4))
        for splits in sorted({max(fewest, min(count, most)) for count in filling}):
            yield replace(config, splits=splits)


def _fewest_splits(shape: GemmShape) -> int:
    return ceil_div(shape.terms, MOST_TERMS_PER_SPLIT)
