"""At stride 1, a data gradient is a forward convolution of dy with mirrored filters."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from graphconv.devices import Device
from graphconv.engines import Engine
from graphconv.nodes.base import Step
from graphconv.problems import ConvProblem, Direction
from graphconv.solvers.base import Site, Variant
from graphconv.solvers.rearranging import swapped_filters
from graphconv.tensors import TensorSpec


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
class DataGradient(Variant):
    forward: Variant
    device: Device

    @property
    def name(self) -> str:
        return self.forward.name

    @property
    def engine(self) -> Engine | None:
        return self.forward.engine

    @property
    def family(self) -> object:
        return self.forward.family

    @property
    def settings(self) -> Mapping[str, int]:
        return self.forward.settings

    def alternatives(self) -> Iterator[Variant]:
        return (replace(self, forward=other) for other in self.forward.alternatives())

    @property
    def error(self) -> float:
        return self.forward.error

    @property
    def units(self) -> int:
        return self.forward.units

    def lower(self, site: Site, in_flight: int) -> list[Step]:
        if site.result.spec.size == 0:
            return []
        filters, swap = swapped_filters(site, self.device, mirrored=True, channels_last=self.device.is_gpu)
        forward = replace(site, problem=as_forward(site.problem), x=site.y, w=filters, y=site.x)
        return [swap, *self.forward.lower(forward, in_flight)]
