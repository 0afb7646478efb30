"""A strided convolution whose windows do not overlap, such as a vision transformer's first layer.

One copy makes each window the channels of a point, and leaves a 1×1 convolution. It moves no more than x.
"""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace

from graphconv.core.devices import Device
from graphconv.core.problems import ConvProblem, Direction
from graphconv.core.tensors import Shape, TensorSpec
from graphconv.nodes.base import Buffer, Step
from graphconv.nodes.hopper.config import not_hopper
from graphconv.solvers.base import ConvBuffers, Solver, Variant, unsupported_device
from graphconv.solvers.implicit_gemm.hopper import hopper_variants
from graphconv.solvers.operands.rearranging import copy_step
from graphconv.solvers.retelling import Retold

# The copy is slow with fewer neighbouring values.
_SHORTEST_RUN = 8


def as_pointwise(problem: ConvProblem) -> ConvProblem:
    ones, y = (1,) * problem.rank, problem.y
    filters, terms = problem.w.shape[0], math.prod(problem.w.shape[1:])
    x = TensorSpec.activations((y.shape[0], terms, *y.shape[2:]), problem.x.dtype, channels_last=True)
    w = TensorSpec.activations((filters, terms, *ones), problem.w.dtype, channels_last=True)
    return ConvProblem(x, w, y, ones, ((0, 0),) * problem.rank, ones, 1, problem.direction)


@dataclass(frozen=True)
class WindowGemmVariant(Retold):
    problem: ConvProblem
    device: Device

    @property
    def name(self) -> str:
        return self.inner.name.replace("implicit_gemm", WindowGemm.name)

    def lower(self, conv: ConvBuffers, in_flight: int) -> list[Step]:
        problem, pointwise = self.problem, as_pointwise(self.problem)
        x, w = conv.new_buffer("x_windows", pointwise.x), conv.new_buffer("w_windows", pointwise.w)
        # A window's terms keep the order that they have in x, so that the copy moves runs.
        terms = TensorSpec.activations(problem.w.shape, w.spec.dtype, channels_last=conv.x.spec.channels_last)
        windows = _windows(conv.x, problem.w.shape[1:], x.spec.shape[2:], problem.stride)
        packed = x.view(windows.spec.shape, (x.spec.strides[0], *x.spec.strides[2:], *terms.strides[1:]))
        return [
            copy_step(conv, "w_windows", conv.w, w.view(terms.shape, terms.strides), self.device),
            copy_step(conv, "x_windows", windows, packed, self.device),
            *self.inner.lower(replace(conv, problem=pointwise, x=x, w=w), in_flight),
        ]


def _windows(x: Buffer, window: Shape, space: Shape, stride: Shape) -> Buffer:
    """As (sample, point..., channel, tap...)."""
    sample, channel, *steps = x.spec.strides
    return x.view(
        (x.spec.shape[0], *space, *window), (sample, *map(operator.mul, steps, stride), channel, *steps)
    )


class WindowGemm(Solver):
    name = "window_gemm"

    @property
    def suffixes(self) -> tuple[str, ...]:
        forms = "fp16", "bf16", "split", "tf32"
        return tuple(f"{form}_{kernel}" for form in forms for kernel in ("wgmma", "wgmma_streamk"))

    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        if refusal := unsupported_device(device) or not_hopper(device):
            return refusal
        if problem.direction is not Direction.FORWARD or problem.is_integer or problem.groups > 1:
            return "takes only the forward pass of floats, in one group"
        overlaps = any(map(operator.gt, problem.filter_shape, problem.stride))
        if overlaps or set(problem.dilation) != {1} or any(map(any, problem.padding)):
            return "needs windows that do not overlap, with no padding or dilation"
        x, taps = problem.x, problem.filter_shape[-1]
        if taps == 1 or taps * (x.shape[1] if x.channels_last else 1) < _SHORTEST_RUN:
            return f"needs several taps along the width, which cover {_SHORTEST_RUN} neighbouring values of x"
        return (
            None
            if any(self.variants(problem, device))
            else "leaves a layer that the Hopper GEMM does not take"
        )

    def variants(self, problem: ConvProblem, device: Device) -> Iterator[Variant]:
        return (
            WindowGemmVariant(each, problem, device)
            for each in hopper_variants(as_pointwise(problem), device)
        )
