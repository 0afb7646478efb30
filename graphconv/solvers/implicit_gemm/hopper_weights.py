"""Implicit GEMM with Hopper's wgmma, for the weight gradient."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from graphconv.core.devices import Device
from graphconv.core.dtypes import DType
from graphconv.core.problems import ConvProblem, Direction
from graphconv.core.sizes import ceil_div
from graphconv.core.tensors import TensorSpec, channels_last_order
from graphconv.nodes.base import Step
from graphconv.nodes.gemm.cost import split_sum_seconds
from graphconv.nodes.hopper.config import LINE_BYTES, StageForm, WeightsTile, not_hopper
from graphconv.nodes.hopper.cost import weights_seconds
from graphconv.nodes.hopper.implicit_gemm import gather_of
from graphconv.nodes.hopper.weight_gradient import (
    PANEL,
    HopperWeightGradient,
    all_stages,
    useful_splits,
    weights_shape,
)
from graphconv.numerics.summation import SUM_ERROR
from graphconv.solvers.base import ConvBuffers, Variant
from graphconv.solvers.cost.hopper_tiles import BLOCK_ROWS, TiledVariant
from graphconv.solvers.implicit_gemm.hopper import wgmma_error
from graphconv.solvers.operands.packing import FORMS, OperandForm, prepare_operand
from graphconv.solvers.operands.split_reduction import MOST_TERMS_PER_SPLIT, split_writer

_WAVES = (0, 1, 2, 3, 4)


@dataclass(frozen=True)
class HopperWeightsVariant(TiledVariant[WeightsTile]):
    problem: ConvProblem
    device: Device
    form: OperandForm

    @property
    def name(self) -> str:
        return f"implicit_gemm_{self.form}_wgmma"

    @property
    def tiles(self) -> Sequence[WeightsTile]:
        return _tiles(self.problem, 2 if self.form is OperandForm.SPLIT else 1, self.device)

    @property
    def rounds_operands(self) -> bool:
        return self.problem.sources[0].dtype is DType.FLOAT32

    @property
    def error(self) -> float:
        terms = min(all_stages(self.problem) * PANEL, MOST_TERMS_PER_SPLIT)
        return math.hypot(
            wgmma_error(self.problem, self.form, terms, self.device), SUM_ERROR * math.sqrt(self.units)
        )

    @property
    def units(self) -> int:
        """The partial results of a split sum."""
        return self.tile.splits

    def lower(self, conv: ConvBuffers, in_flight: int) -> list[Step]:
        problem, form, device = self.problem, self.form, self.device
        # The sum runs over samples, so their scales could not be taken out again.
        dy, dy_steps = prepare_operand(conv, "y", conv.y, form, device, groups=problem.groups, one_scale=True)
        x, x_steps = prepare_operand(conv, "x", conv.x, form, device, groups=problem.groups, one_scale=True)
        splits = useful_splits(problem, max(in_flight, _fewest_splits(problem)))
        writer, total = split_writer(conv, splits, channels_last_order(len(problem.w.shape)))
        gemm = HopperWeightGradient(
            operation=conv.operation,
            problem=problem,
            left=dy,
            right=x,
            split_operands=form is OperandForm.SPLIT,
            writer=writer,
            tile=self.tile,
            processors=device.processors,
        )
        return [*dy_steps, *x_steps, Step.whole(gemm), *total]


def hopper_weights_variants(problem: ConvProblem, device: Device) -> Iterator[Variant]:
    if not_hopper(device) or problem.direction is not Direction.BACKWARD_WEIGHTS or problem.is_integer:
        return
    if problem.group_in_channels % PANEL or not gather_of(problem).suits_copy_engine or problem.x.size == 0:
        return
    if all_stages(problem) >= _fewest_splits(problem):
        yield from (HopperWeightsVariant(problem, device, form) for form in FORMS[problem.x.dtype])


def _fewest_splits(problem: ConvProblem) -> int:
    """The kernel writes channels-last, so for another order the sum of its parts must turn them."""
    channels_last = TensorSpec.activations(problem.w.shape, problem.w.dtype, channels_last=True)
    for_order = 1 if channels_last.lies_like(problem.w.strides) else 2
    return max(for_order, ceil_div(all_stages(problem) * PANEL, MOST_TERMS_PER_SPLIT))


@functools.lru_cache(maxsize=256)
def _tiles(problem: ConvProblem, halves: int, device: Device) -> list[WeightsTile]:
    def seconds(tile: WeightsTile) -> float:
        shape, result_bytes = weights_shape(problem, tile.splits, halves), problem.w.dtype.itemsize
        products = weights_seconds(shape, tile, 4 if tile.splits > 1 else result_bytes, device)
        return products + split_sum_seconds(problem.w, tile.splits, device)

    tiles = []
    for panels, rows, waves in itertools.product((1, 2, 3, 4), BLOCK_ROWS, _WAVES):
        whole = WeightsTile(panels * PANEL, max(LINE_BYTES), 1, rows, 1)
        # Splitting pays by filling whole waves of blocks.
        filling = waves * device.processors // weights_shape(problem, 1, halves).tiles(whole)
        if whole.is_valid(StageForm(halves)):
            tiles.append(replace(whole, splits=useful_splits(problem, max(filling, _fewest_splits(problem)))))
    return sorted(dict.fromkeys(tiles), key=seconds)
