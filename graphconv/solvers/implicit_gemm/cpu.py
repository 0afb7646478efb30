"""Implicit GEMM on the CPU: one matrix product for each patch of the convolution."""

from collections.abc import Iterator
from dataclasses import replace

from graphconv.core.devices import Device
from graphconv.core.phases import group_channels, most_taps
from graphconv.core.problems import ConvProblem, Direction
from graphconv.nodes.cpu.patching import Method
from graphconv.numerics.summation import LONGEST_RUN
from graphconv.solvers.base import Solver, Variant
from graphconv.solvers.cost.cpu_patches import PatchVariant


class CpuImplicitGemm(Solver):
    name = "implicit_gemm"

    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        if problem.direction is Direction.BACKWARD_WEIGHTS and problem.x.size == 0:
            return "has nothing to multiply in an empty batch"
        return None

    def variants(self, problem: ConvProblem, device: Device) -> Iterator[Variant]:
        method, (sources, targets), taps = Method(problem), group_channels(problem), most_taps(problem)
        in_phases = problem.direction is Direction.BACKWARD_DATA and max(problem.stride) > 1
        narrows = taps > 1 and targets < sources and max(problem.stride) == 1 and not method.sums_points
        terms = problem.y.size // problem.y.shape[1] if method.sums_points else taps * sources
        # One kernel serves both names, each for the problems on which programs may have come to ask for it.
        for form in ["col2im"] if in_phases else ["im2col", *["col2im"] * narrows]:
            yield PatchVariant(f"{self.name}_{form}", method, device)
            if terms > 2 * LONGEST_RUN and not problem.is_integer:
                yield PatchVariant(
                    f"{self.name}_{form}_short", replace(method, totals_in_float64=True), device
                )
        if problem.direction is Direction.FORWARD and problem.groups == 1:
            yield PatchVariant(f"{self.name}_im2col_raw", replace(method, packs=True), device)
