"""What tuning found, as the plain data in which it reaches the planner."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from graphconv.core.problems import ConvProblem
from graphconv.core.tensors import TensorSpec

if TYPE_CHECKING:
    from graphconv.planning.selection.estimates import Estimate
    from graphconv.solvers.base import Variant


class VariantId(NamedTuple):
    name: str
    engine: str | None
    settings: tuple[tuple[str, int], ...]  # sorted

    @classmethod
    def of(cls, variant: Variant) -> VariantId:
        engine = None if variant.engine is None else variant.engine.value
        settings = sorted((name, int(value)) for name, value in variant.settings.items())
        return cls(variant.name, engine, tuple(settings))


@dataclass(frozen=True)
class Trial:
    """One candidate that the tuner ran."""

    estimate: Estimate
    seconds: float | None = None  # None if it did not run
    error: float | None = None  # measured only for those near the lead
    fault: str | None = None  # why it cannot be chosen
    seconds_with_neighbours: float | None = None  # measured only for finalists

    @property
    def graph_seconds(self) -> float:
        """What candidates are compared by: its time and its neighbours', measured or else predicted."""
        if self.seconds is None:
            return math.inf
        # A join with another convolution may save more than the steps beside it take.
        predicted = max(self.seconds + self.estimate.neighbours_seconds, self.seconds / 2)
        return self.seconds_with_neighbours or predicted


@dataclass(frozen=True)
class TunedChoice:
    variant: VariantId
    in_flight: int | None  # None where the work was not sliced
    keeps_filters: bool
    seconds: float
    # The cost model's choice comes first. A store does not keep them.
    trials: tuple[Trial, ...] = field(default=(), compare=False)
    # Of a stored choice: what it was timed with that has changed since, such as "other kernels".
    timed_with: str | None = None
    is_usable: bool = True  # not if that change gives its settings another meaning

    @property
    def is_from_store(self) -> bool:
        return not self.trials


def problem_key(problem: ConvProblem) -> str:
    """Stores hold this text, so a change to it loses what users have tuned."""

    def joined(numbers: tuple[int, ...]) -> str:
        return ",".join(map(str, numbers))

    def tensor(spec: TensorSpec) -> str:
        return f"{spec.dtype}[{joined(spec.shape)}]/[{joined(spec.strides)}]"

    padding = ",".join(f"{before}:{after}" for before, after in problem.padding)
    return (
        f"{problem.direction} x={tensor(problem.x)} w={tensor(problem.w)} y={tensor(problem.y)} "
        f"stride={joined(problem.stride)} padding={padding} dilation={joined(problem.dilation)} "
        f"groups={problem.groups}{f' repeats={joined(problem.repeats)}' if problem.repeats else ''}"
    )


def filter_of_key(key: str) -> str:
    """The part of a key that stays the same when the work is cut into pieces."""
    return key.partition(" w=")[2].partition(" ")[0]
