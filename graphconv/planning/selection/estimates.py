"""What each variant of a convolution would cost, found by lowering it on stand-in buffers."""

import functools
import itertools
from dataclasses import dataclass

from graphconv.core.devices import Device
from graphconv.core.engines import Engine
from graphconv.core.problems import ConvProblem
from graphconv.ir.operations import Convolution
from graphconv.nodes.base import Step
from graphconv.planning.lowering import hoist
from graphconv.planning.lowering.convolutions import lower_convolution
from graphconv.planning.selection.neighbourhood import Neighbourhood
from graphconv.planning.selection.savings import surroundings_of
from graphconv.solvers import SOLVERS
from graphconv.solvers.base import Variant

# Fusion may save more than a thin layer takes. What is left must still tell its variants apart.
_LEAST_SHARE = 0.01


@dataclass(frozen=True)
class Task:
    """All that a convolution's cost depends on. Equal layers make equal tasks and share their estimates."""

    neighbourhood: Neighbourhood
    device: Device

    @property
    def problem(self) -> ConvProblem:
        return self.neighbourhood.conv.problem


@dataclass(frozen=True)
class Estimate:
    variant: Variant
    in_flight: int
    keeps_filters: bool  # work on the weights alone runs once, and its results persist
    seconds: float
    workspace_bytes: int
    kept_bytes: int
    neighbours_seconds: float  # of the steps beside it, less what fusion saves


@dataclass(frozen=True)
class Offer:
    """A variant, or the name of a solver that does not apply."""

    name: str
    variant: Variant | None = None
    error: float | None = None
    refusal: str | None = None

    @property
    def engine(self) -> Engine | None:
        return None if self.variant is None else self.variant.engine


@functools.lru_cache(maxsize=256)
def offers(problem: ConvProblem, device: Device) -> tuple[Offer, ...]:
    found: list[Offer] = []
    for solver in SOLVERS:
        if (refusal := solver.refusal(problem, device)) is not None:
            found.append(Offer(solver.name, refusal=refusal))
        else:
            found += (
                Offer(variant.name, variant, variant.error) for variant in solver.variants(problem, device)
            )
    return tuple(found)


@functools.lru_cache(maxsize=256)
def _by_name(problem: ConvProblem, device: Device) -> dict[tuple[str, Engine | None], Variant | None]:
    return {(offer.name, offer.engine): offer.variant for offer in offers(problem, device)}


def estimate(task: Task, variant: Variant, keeps_filters: bool, budget: int | None) -> Estimate:
    """The variant in the largest slices that fit in `budget` bytes, or else in its smallest."""
    at = functools.partial(estimate_at, task, variant, keeps_filters)
    bytes_at = functools.partial(_workspace_at, task, variant, keeps_filters)
    whole = at(variant.units)
    if budget is None or whole.workspace_bytes <= budget:
        return whole
    if bytes_at(1) > budget:
        return at(1)
    # The bytes grow almost in proportion, so interpolating finds the edge. Halving in turn bounds the search.
    fits, misses = (1, bytes_at(1)), (variant.units, whole.workspace_bytes)
    for turn in itertools.count():
        (low, least), (high, most) = fits, misses
        if high - low == 1:
            break
        share = 0.5 if turn % 3 == 2 else (budget - least) / (most - least)
        middle = max(low + int((high - low) * share), low + 1)
        tried = middle, bytes_at(middle)
        fits, misses = (tried, misses) if tried[1] <= budget else (fits, tried)
    return at(fits[0])


def _lowered(
    task: Task, variant: Variant, keeps_filters: bool, in_flight: int
) -> tuple[list[Step], int, int]:
    """The steps of each run, the bytes of their workspace, and those that are kept."""
    surroundings = surroundings_of(task.neighbourhood, task.device)
    conv = surroundings.conv
    given = {surroundings.buffers[value] for value in (*conv.operands, conv.result)}
    second, result = surroundings.buffers[conv.second], surroundings.buffers[conv.result]
    lowered = lower_convolution(conv, variant, in_flight, surroundings.context(conv), keeps_filters)
    constants = {second} if keeps_filters else set()
    _, steps = hoist(lowered, constants, result)
    used = {buffer for step in steps for buffer in step.buffers}
    workspace, kept = used - constants - given, used & (constants | {second})
    return steps, sum(buffer.size for buffer in workspace), sum(buffer.size for buffer in kept)


@functools.lru_cache(maxsize=1 << 15)
def _workspace_at(task: Task, variant: Variant, keeps_filters: bool, in_flight: int) -> int:
    return _lowered(task, variant, keeps_filters, in_flight)[1]


@functools.lru_cache(maxsize=1 << 15)
def estimate_at(task: Task, variant: Variant, keeps_filters: bool, in_flight: int) -> Estimate:
    steps, workspace_bytes, kept_bytes = _lowered(task, variant, keeps_filters, in_flight)

    def namesake(neighbour: Convolution) -> Variant | None:
        """Variants are chosen one by one, so a neighbour is taken to choose alike."""
        return _by_name(neighbour.problem, task.device).get((variant.name, variant.engine))

    surroundings = surroundings_of(task.neighbourhood, task.device)
    saving = surroundings.saving(steps, namesake)
    own = sum(step.seconds(task.device) for step in steps)
    seconds = max(own - saving, _LEAST_SHARE * own)
    return Estimate(
        variant,
        in_flight,
        keeps_filters,
        seconds,
        workspace_bytes,
        kept_bytes,
        surroundings.seconds_beside - saving,
    )
