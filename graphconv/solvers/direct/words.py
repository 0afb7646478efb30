"""Variants on the kernels for stems and for small groups, which read x as it lies."""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from graphconv.core.devices import Device
from graphconv.core.dtypes import ROUNDING_ERROR, DType
from graphconv.core.engines import Engine
from graphconv.core.problems import ConvProblem, Direction
from graphconv.core.tensors import TensorSpec
from graphconv.nodes.base import Step
from graphconv.nodes.direct.words import BlockTile, WordsNode
from graphconv.nodes.launch.geometry import longest_reach
from graphconv.nodes.launch.launches import INDEX_LIMIT
from graphconv.nodes.launch.result_writer import ResultWriter
from graphconv.numerics.summation import SPLIT_ERROR, tensor_core_errors
from graphconv.solvers.base import ConvBuffers, Variant
from graphconv.solvers.implicit_gemm.hopper import wgmma_error
from graphconv.solvers.operands.data_gradient import as_forward, in_direction_of
from graphconv.solvers.operands.packing import FORMS, OperandForm
from graphconv.solvers.operands.rearranging import copy_step

_FORMS = {**FORMS, DType.FLOAT32: (OperandForm.SPLIT, OperandForm.TF32), DType.INT8: ()}
_WORTH_TIMING = 8


@dataclass(frozen=True)
class WordsVariant(Variant):
    prefix: str
    kernel: type[WordsNode]
    problem: ConvProblem
    device: Device
    form: OperandForm  # whose split operands are TF32 halves
    tile: BlockTile

    @property
    def name(self) -> str:
        return f"{self.prefix}_{self.form}_mma"

    @property
    def engine(self) -> Engine:
        return Engine.OWN

    @property
    def family(self) -> object:
        return super().family, self.kernel, self.form

    @property
    def settings(self) -> Mapping[str, int]:
        return self.tile._asdict()

    def alternatives(self) -> Iterator[Variant]:
        ranked = _ranked_tiles(self.kernel, self.problem, self.device, self.form)[:_WORTH_TIMING]
        return (replace(self, tile=tile) for tile in ranked if tile != self.tile)

    def with_settings(self, settings: Mapping[str, int]) -> Variant | None:
        ranked = _ranked_tiles(self.kernel, self.problem, self.device, self.form)
        return next((replace(self, tile=tile) for tile in ranked if tile._asdict() == settings), None)

    @property
    def rounds_operands(self) -> bool:
        return self.problem.x.dtype is DType.FLOAT32

    @property
    def error(self) -> float:
        terms = self.kernel.summed_terms(self.problem)
        if self.form is not OperandForm.SPLIT:
            return wgmma_error(self.problem, self.form, terms, self.device)
        # Three products stay on the tensor cores, which truncate sums of TF32 twice as often.
        sums = tensor_core_errors(3 * 2 * terms, self.device)
        return math.hypot(SPLIT_ERROR, *sums, ROUNDING_ERROR[DType.FLOAT32])

    @property
    def reads_gaps(self) -> bool:
        return True

    @property
    def units(self) -> int:
        return 1

    def lower(self, conv: ConvBuffers, in_flight: int) -> list[Step]:
        w, steps = conv.w, []
        dense = TensorSpec.activations(w.spec.shape, w.spec.dtype, channels_last=True)
        if self.kernel.needs_channels_last_filters and not dense.lies_like(w.spec.strides):
            w = conv.new_buffer("filters", dense)
            steps.append(copy_step(conv, "filter", conv.w, w, self.device))
        node = self.kernel(
            operation=conv.operation,
            problem=conv.problem,  # its x has any gaps, which decide what loads are aligned
            first=conv.x,
            second=w,
            writer=ResultWriter(conv.y),
            tile=self.tile,
            is_split=self.form is OperandForm.SPLIT,
            device=self.device,
        )
        return [*steps, Step.whole(node)]


@functools.lru_cache(maxsize=256)
def _ranked_tiles(
    kernel: type[WordsNode], problem: ConvProblem, device: Device, form: OperandForm
) -> list[BlockTile]:
    return kernel.ranked_tiles(problem, device, is_split=form is OperandForm.SPLIT)


def words_variants(
    prefix: str, kernel: type[WordsNode], problem: ConvProblem, device: Device
) -> Iterator[Variant]:
    """Forward, or for a data gradient of stride 1. The caller has checked the groups and the dilation."""
    forward = as_forward(problem)
    if (
        forward.direction is Direction.FORWARD
        and forward.x.size
        and 2 * longest_reach(forward) <= INDEX_LIMIT
    ):
        for form in _FORMS[forward.x.dtype]:
            if tiles := _ranked_tiles(kernel, forward, device, form):
                variant = WordsVariant(prefix, kernel, forward, device, form, tiles[0])
                yield in_direction_of(problem, device, variant)
