"""A convolution of an upsampled tensor, as a transposed convolution of the small one.

Neighbouring taps meet the same value, so their weights are summed first. After doubling both axes, a 3×3
filter then takes four products for each result instead of nine.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from graphconv.core.devices import Device
from graphconv.core.dtypes import ROUNDING_ERROR
from graphconv.core.problems import ConvProblem, Direction
from graphconv.core.sizes import ceil_div
from graphconv.core.tensors import TensorSpec
from graphconv.ir.axis_maps import Window
from graphconv.nodes.base import Step
from graphconv.nodes.cost import shared_step
from graphconv.nodes.pointwise.operand_copy import OperandCopy
from graphconv.nodes.pointwise.resample import Resample
from graphconv.numerics.summation import PAIR_ROUNDING
from graphconv.solvers.base import ConvBuffers, Solver, Variant, unsupported_device
from graphconv.solvers.operands.rearranging import swapped_filters
from graphconv.solvers.retelling import Retold


def as_transposed(problem: ConvProblem) -> ConvProblem:
    """Its y is the small tensor, its w the summed filters, and its x the result."""
    x, factors = problem.x, problem.repeats
    space, taps, padding = [], [], []
    for axis, factor in enumerate(factors):
        reach = (problem.filter_shape[axis] - 1) * problem.dilation[axis]
        before = reach - problem.padding[axis][0]
        space.append(ceil_div(x.shape[2 + axis], factor))
        taps.append(problem.filter_shape[axis] + factor - 1)
        padding.append((before, space[-1] * factor + reach - before - problem.y.shape[2 + axis]))
    small = TensorSpec.activations((*x.shape[:2], *space), x.dtype, channels_last=x.channels_last)
    w = TensorSpec.dense((x.shape[1], problem.group_out_channels, *taps), problem.w.dtype)
    return ConvProblem(
        problem.y,
        w,
        small,
        factors,
        tuple(padding),
        problem.dilation,
        problem.groups,
        Direction.BACKWARD_DATA,
    )


@dataclass(frozen=True)
class SubpixelVariant(Retold):
    problem: ConvProblem
    device: Device

    @property
    def name(self) -> str:
        return f"subpixel_{self.inner.name}"

    @property
    def error(self) -> float:
        """The sums of the weights are rounded to the weights' type."""
        return math.hypot(self.inner.error, PAIR_ROUNDING * ROUNDING_ERROR[self.problem.w.dtype])

    @property
    def rounds_operands(self) -> bool:
        return True

    @property
    def reads_gaps(self) -> bool:
        return True

    def lower(self, conv: ConvBuffers, in_flight: int) -> list[Step]:
        transposed, factors = as_transposed(self.problem), self.problem.repeats
        mirrored, swap = swapped_filters(conv, self.device, mirrored=True, channels_last=False)
        windows = (
            Window(taps, taps + factor - 1, factor, before=factor - 1, after=factor - 1, counts_padding=True)
            for taps, factor in zip(self.problem.filter_shape, factors, strict=True)
        )
        sums = Resample(
            operation=conv.operation,
            label="filter",
            x=mirrored,
            y=conv.new_buffer("summed_filters", transposed.w),
            axes=tuple(windows),
            factor=math.prod(factors),
        )
        small = OperandCopy.of(conv.operation, conv.x, conv.new_buffer("small", transposed.y), factors)
        # The inner variant may swap the filters too, and names its nodes after the operation.
        swap = replace(swap, nodes=(replace(swap.nodes[0], label="mirror"),))
        inner = replace(conv, problem=transposed, x=conv.y, w=sums.y, y=small.y)
        return [swap, Step.whole(sums), shared_step(small, self.device), *self.inner.lower(inner, in_flight)]


@dataclass(frozen=True)
class Subpixel(Solver):
    """`solvers` are those for the transposed convolution."""

    name = "subpixel"

    solvers: tuple[Solver, ...]

    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        if refusal := unsupported_device(device):
            return refusal
        if not problem.repeats or problem.direction is not Direction.FORWARD or problem.is_integer:
            return "needs an input that is upsampled to the nearest neighbour, by whole factors"
        if set(problem.stride) != {1}:
            return f"needs stride 1, not {problem.stride}"
        if any(factor > 1 < step for factor, step in zip(problem.repeats, problem.dilation, strict=True)):
            return "takes no dilation along an axis that is upsampled"
        if problem.x.size == 0:
            return "has nothing to save in an empty batch"
        transposed = as_transposed(problem)
        if min(map(min, transposed.padding)) < 0:
            return "needs padding that is narrower than the filter"
        refusals = [solver.refusal(transposed, device) for solver in self.solvers]
        return refusals[0] if all(refusals) else None

    def variants(self, problem: ConvProblem, device: Device) -> Iterator[Variant]:
        transposed = as_transposed(problem)
        for solver in self.solvers:
            if solver.refusal(transposed, device) is None:
                yield from (
                    SubpixelVariant(each, problem, device) for each in solver.variants(transposed, device)
                )
