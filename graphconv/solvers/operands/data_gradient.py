"""At stride 1, a data gradient is a forward convolution of dy with mirrored filters."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

from graphconv.core.devices import Device
from graphconv.core.engines import Engine
from graphconv.core.problems import ConvProblem, Direction
from graphconv.core.tensors import Shape, TensorSpec
from graphconv.nodes.base import Step
from graphconv.solvers.base import ConvBuffers, Kept, Variant
from graphconv.solvers.operands.rearranging import swapped_filters
from graphconv.solvers.retelling import Retold


def as_forward(problem: ConvProblem) -> ConvProblem:
    """Other directions are left as they are. Where the padding exceeds the filter, the result crops dy."""
    if problem.direction is not Direction.BACKWARD_DATA:
        return problem
    padding = tuple(
        ((taps - 1) * step - before, (taps - 1) * step - after)
        for taps, step, (before, after) in zip(
            problem.filter_shape, problem.dilation, problem.padding, strict=True
        )
    )
    w = TensorSpec.dense(
        (problem.x.shape[1], problem.group_out_channels, *problem.filter_shape), problem.w.dtype
    )
    return replace(problem, x=problem.y, w=w, y=problem.x, padding=padding, direction=Direction.FORWARD)


def in_direction_of(problem: ConvProblem, device: Device, variant: Variant) -> Variant:
    """A variant for `problem`, from one for `as_forward(problem)`."""
    return DataGradient(variant, device) if problem.direction is Direction.BACKWARD_DATA else variant


@dataclass(frozen=True)
class DataGradient(Retold):
    device: Device

    @property
    def preparation(self) -> Hashable:
        return self.inner.preparation

    @property
    def keepable_tile(self) -> Shape:
        """Only the library's GEMM reads U transposed."""
        return self.inner.keepable_tile if self.engine is Engine.CUBLASLT else ()

    @property
    def family(self) -> object:
        return self.inner.family

    def lower(self, conv: ConvBuffers, in_flight: int) -> list[Step]:
        if conv.result.spec.size == 0:
            return []
        filters, swap = swapped_filters(conv, self.device, mirrored=True, channels_last=self.device.is_gpu)
        forward = replace(conv, problem=as_forward(conv.problem), x=conv.y, w=filters, y=conv.x)
        if kept := conv.kept.get("w"):
            return self.inner.lower(replace(forward, kept={"w": _swapped(kept)}), in_flight)
        return [swap, *self.inner.lower(forward, in_flight)]


def _swapped(kept: Kept) -> Kept:
    """The mirrored transform of the filters is the plain one of the mirrored filters."""
    assert kept.form.mirrored
    u = kept.values.spec.permuted((0, 1, 3, 2))
    return Kept(kept.form._replace(mirrored=False), kept.values.view(u.shape, u.strides), kept.exponents)
