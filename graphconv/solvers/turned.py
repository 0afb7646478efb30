"""A large channels-first result may be quicker to store channels-last, and to turn in a pass of its own."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from graphconv.core.devices import Device
from graphconv.core.problems import ConvProblem, Direction
from graphconv.core.tensors import TensorSpec
from graphconv.nodes.base import Step
from graphconv.nodes.hopper.config import not_hopper
from graphconv.nodes.hopper.sectors import is_planar, sector_points
from graphconv.solvers.base import ConvBuffers, Solver, Variant
from graphconv.solvers.operands.rearranging import copy_step
from graphconv.solvers.retelling import Retold

SUFFIX = "turned"
# Below this, another launch takes longer than the slowest stores.
SMALLEST_RESULT_BYTES = 4 << 20


@dataclass(frozen=True)
class TurnedResult(Retold):
    device: Device

    @property
    def name(self) -> str:
        return f"{self.inner.name}_{SUFFIX}"

    def lower(self, conv: ConvBuffers, in_flight: int) -> list[Step]:
        problem = _with_channels_last_result(conv.problem)
        unturned = conv.new_buffer("unturned", problem.result)
        result: dict[str, Any] = {problem.direction.roles[2]: unturned}
        steps = self.inner.lower(replace(conv, problem=problem, **result), in_flight)
        return [*steps, copy_step(conv, "turn", unturned, conv.result, self.device)]


class OrTurned(Solver):
    """Another solver's variants, each also with its result turned. See nodes/hopper/sectors.py."""

    def __init__(self, solver: Solver) -> None:
        self.name, self._solver = solver.name, solver

    @property
    def suffixes(self) -> tuple[str, ...]:
        return self._solver.suffixes

    def refusal(self, problem: ConvProblem, device: Device) -> str | None:
        return self._solver.refusal(problem, device)

    def variants(self, problem: ConvProblem, device: Device) -> Iterator[Variant]:
        yield from self._solver.variants(problem, device)
        result = problem.result
        if not_hopper(device) or problem.direction is Direction.BACKWARD_WEIGHTS or problem.is_integer:
            return
        is_large = result.nbytes >= SMALLEST_RESULT_BYTES and result.shape[1] >= sector_points(result)
        if is_planar(result) and is_large:
            variants = self._solver.variants(_with_channels_last_result(problem), device)
            yield from (TurnedResult(each, device) for each in variants)


def _with_channels_last_result(problem: ConvProblem) -> ConvProblem:
    spec = TensorSpec.activations(problem.result.shape, problem.result.dtype, channels_last=True)
    return problem.with_result(spec)
