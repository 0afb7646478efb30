from collections.abc import Iterator

from graphconv.devices import Device
from graphconv.problems import ConvProblem
from graphconv.solvers.base import Solver, Variant


class CpuDirect(Solver):
    name = "direct"

    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        return "is not built"

    def variants(self, problem: ConvProblem, device: Device) -> Iterator[Variant]:
        return iter(())
