"""Choosing a variant for each convolution, and recording why the others lost."""

import difflib
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from graphconv.core import algorithms
from graphconv.core.devices import Device
from graphconv.core.engines import Engine
from graphconv.core.errors import InvalidValueError, LimitError
from graphconv.core.sizes import format_bytes
from graphconv.ir.operations import Convolution
from graphconv.numerics.tolerance import SAFETY_FACTOR
from graphconv.planning.options import PlanOptions
from graphconv.planning.selection.estimates import Estimate, Offer, Task, estimate, estimate_at, offers
from graphconv.planning.selection.moves import Move
from graphconv.planning.selection.neighbourhood import Neighbourhood
from graphconv.planning.selection.precedents import nearest_precedent
from graphconv.planning.selection.ranking import cheapest_first, cost
from graphconv.planning.selection.tuned import TunedChoice, VariantId, problem_key
from graphconv.solvers import SOLVERS
from graphconv.solvers.base import Variant
from graphconv.solvers.variant_names import check_spelling

NOT_SAFE = "not known to be safe on the data"

# From this size on, a problem that no solver takes is a matter of memory.
_HUGE_BYTES = 32 << 30


class TooLargeError(LimitError):
    """No kernel can count a tensor's elements."""


@dataclass(frozen=True)
class Request:
    """A task, and the terms on which its variant is chosen."""

    task: Task
    algorithm: algorithms.Patterns
    tolerance: float
    constant_filter: bool
    budget: int | None  # workspace left beside the activations alive at this point
    gemm: Engine | None = None
    tuned: TunedChoice | None = field(default=None, compare=False)  # no estimate depends on it
    safe: frozenset[str] | None = None  # the only variants that may be taken, after a move
    move: Move | None = field(default=None, compare=False)
    precedent: VariantId | None = field(default=None, compare=False)

    @classmethod
    def of(
        cls,
        conv: Convolution,
        device: Device,
        options: PlanOptions,
        *,
        constant_filter: bool,
        budget: int | None,
        neighbourhood: Neighbourhood | None = None,
    ) -> "Request":
        task = Task(neighbourhood or Neighbourhood.of(conv), device)
        tolerance = conv.tolerance or options.tolerance or conv.problem.default_tolerance
        if conv.problem.is_integer:  # exact, whatever the graph's other convolutions are allowed
            tolerance = 0.0
        algorithm = conv.algorithm or options.algorithm
        request = cls(task, algorithm, tolerance, constant_filter, budget, options.gemm)
        if options.tuned:
            request = replace(request, tuned=options.tuned.get(request.key(options)))
        if options.precedents and options.workspace_limit is None and request.tuned is None:
            request = replace(request, precedent=nearest_precedent(options.precedents, conv, request))
        return request.after(move) if (move := options.moves.get(conv.name)) else request

    def after(self, move: Move) -> "Request":
        algorithm = algorithms.AUTO if move.leaves_algorithm else self.algorithm
        return replace(self, algorithm=algorithm, safe=move.safe, move=move, precedent=None)

    def key(self, options: PlanOptions) -> str:
        """Convolutions with the same key share a tuned choice."""
        terms = {
            "filter": "constant" if self.constant_filter else "input",
            "tolerance": self.tolerance,
            "algorithm": ",".join(sorted(set(self.algorithm))),
            "gemm": self.gemm,
            "workspace_limit": options.workspace_limit,
            "constant_limit": options.constant_limit,
        }
        given = (f"{name}={value}" for name, value in terms.items() if value is not None)
        return " ".join([problem_key(self.task.problem), *given])

    @property
    def offers(self) -> tuple[Offer, ...]:
        return offers(self.task.problem, self.task.device)

    @property
    def allowed(self) -> list[Variant]:
        return [offer.variant for offer in self.offers if offer.variant and self.objection(offer) is None]

    def objection(self, offer: Offer) -> str | None:
        """Why an offer cannot be taken, however fast it is."""
        objection = self._objection_whatever_the_engine(offer)
        if objection is None and self.forces_engine and offer.engine is not self.gemm:
            return "left out by gemm="
        return objection

    def objection_to(self, variant: Variant) -> str | None:
        return self.objection(Offer(variant.name, variant, variant.error))

    def _objection_whatever_the_engine(self, offer: Offer) -> str | None:
        if offer.error is None:
            return f"does not apply: {offer.refusal}"
        if not algorithms.selects(self.algorithm, offer.name):
            return "left out by algorithm="
        if not self.may_use(offer.engine):
            return f"only with gemm='{offer.engine}'"
        if SAFETY_FACTOR * offer.error > self.tolerance:
            return f"needs tolerance={_rounded_up(SAFETY_FACTOR * offer.error)}"
        if self.safe is not None and offer.name not in self.safe:
            return NOT_SAFE
        return None

    def may_use(self, engine: Engine | None) -> bool:
        return engine is not Engine.SKCUDA or self.gemm is engine

    @functools.cached_property
    def forces_engine(self) -> bool:
        """Whether some permitted variant has the engine that gemm= names."""
        return self.gemm is not None and any(
            offer.engine is self.gemm and self._objection_whatever_the_engine(offer) is None
            for offer in self.offers
        )

    def has_room_for(self, option: Estimate) -> bool:
        return self.budget is None or option.workspace_bytes <= self.budget

    @property
    def refusal(self) -> str | None:
        """Why no offer can be taken, or None if one can."""
        return (
            None if any(self.objection(offer) is None for offer in self.offers) else _why_nothing_fits(self)
        )

    def cost(self, option: Estimate) -> float:
        return cost(option, self.budget)


@dataclass(frozen=True)
class Choice:
    operation: Convolution
    request: Request
    estimate: Estimate
    is_loaded: bool = False  # a saved plan says so, whatever the cost model now thinks
    is_carried: bool = False  # over from a nearby shape, with no search
    partner: str | None = None  # the convolution that it was chosen together with, to share a transform

    @property
    def variant(self) -> str:
        return self.estimate.variant.name

    @property
    def error(self) -> float:
        return self.estimate.variant.error

    @property
    def tolerance(self) -> float:
        return self.request.tolerance

    @functools.cached_property
    def tuned(self) -> TunedChoice | None:
        """What tuning found, if this choice follows it."""
        return self.request.tuned if self.estimate == tuned_option(self.request) else None


def choose(conv: Convolution, request: Request) -> Choice:
    check_spelling(request.algorithm, f"{conv.kind} {conv.name!r}")
    if option := _carried_option(request):
        return Choice(conv, request, option, is_carried=True)
    problem = request.task.problem
    largest = max(tensor.nbytes for tensor in (problem.x, problem.w, problem.y))
    if largest >= _HUGE_BYTES and all(offer.variant is None for offer in request.offers):
        raise TooLargeError(
            f"{conv.kind} {conv.name!r}: a tensor of {format_bytes(largest)} is too large: "
            f"give a workspace_limit, so that it runs in tiles, or use a smaller batch or image "
            f"({_why_nothing_fits(request)})"
        )
    if (option := tuned_option(request) or _cheapest(request)) is None:
        raise InvalidValueError(f"{conv.kind} {conv.name!r}: {_why_nothing_fits(request)}")
    return Choice(conv, request, option)


@functools.lru_cache(maxsize=1024)
def _cheapest(request: Request) -> Estimate | None:
    return next(cheapest_first(request.task, request.allowed, request.constant_filter, request.budget), None)


def tuned_option(request: Request) -> Estimate | None:
    """The tuned choice as it was timed, if it still exists and keeps the tolerance and the budget."""
    tuned = request.tuned
    if tuned is None or not tuned.is_usable or (tuned.keeps_filters and not request.constant_filter):
        return None
    variant = _find_variant(request.task, tuned.variant)
    if variant is None or request.objection_to(variant) is not None:
        return None
    if tuned.in_flight is not None and not 0 < tuned.in_flight < variant.units:
        return None
    option = estimate_at(request.task, variant, tuned.keeps_filters, tuned.in_flight or variant.units)
    return option if request.has_room_for(option) else None


def _carried_option(request: Request) -> Estimate | None:
    """With the same settings where they suit this shape, as they decide which kernel is compiled."""
    if (wanted := request.precedent) is None:
        return None
    namesakes = (offer.variant for offer in request.offers if (offer.name, offer.engine) == wanted[:2])
    if (offered := next(namesakes, None)) is None:
        return None
    likely = itertools.chain([offered], offered.alternatives())
    variant = next((each for each in likely if VariantId.of(each) == wanted), offered)
    if request.objection_to(variant) is not None:
        return None
    return estimate(request.task, variant, request.constant_filter, request.budget)


@functools.lru_cache(maxsize=1024)
def _find_variant(task: Task, wanted: VariantId) -> Variant | None:
    for offer in offers(task.problem, task.device):
        if offer.variant is not None and (offer.name, offer.engine) == (wanted.name, wanted.engine):
            variant = offer.variant.with_settings(dict(wanted.settings))
            if variant is not None:
                return variant
    return None


def shrink_constants(choices: Sequence[Choice], saving: float) -> list[Choice]:
    """Keep `saving` bytes fewer, or as few as possible, giving up the least time for each byte."""
    shrunk = list(choices)
    trades = {index: trade for index, choice in enumerate(shrunk) if (trade := _best_trade(choice, saving))}
    while saving > 0 and trades:
        index = min(trades, key=lambda candidate: trades[candidate][0])
        _, option = trades.pop(index)
        saving -= shrunk[index].estimate.kept_bytes - option.kept_bytes
        shrunk[index] = replace(shrunk[index], estimate=option)
        if saving > 0 and (trade := _best_trade(shrunk[index], saving)):
            trades[index] = trade
    return shrunk


def _best_trade(choice: Choice, saving: float) -> tuple[float, Estimate] | None:
    """The option that saves constant bytes most cheaply, and its price. Those past `saving` earn nothing."""
    request, current = choice.request, choice.estimate
    if not request.constant_filter:
        return None
    trades = [
        (
            (request.cost(option) - request.cost(current))
            / min(current.kept_bytes - option.kept_bytes, saving),
            option,
        )
        for option in (*_options(request, True), *_options(request, False))
        if option.kept_bytes < current.kept_bytes
    ]
    return min(trades, key=lambda trade: trade[0], default=None)


@functools.lru_cache(maxsize=1024)
def _options(request: Request, keeps_filters: bool) -> tuple[Estimate, ...]:
    return tuple(
        estimate(request.task, variant, keeps_filters, request.budget) for variant in request.allowed
    )


def _why_nothing_fits(request: Request) -> str:
    errors: dict[str, float] = {}
    for offer in request.offers:
        if offer.error is not None and request.may_use(offer.engine):
            errors[offer.name] = min(offer.error, errors.get(offer.name, math.inf))
    if not errors:
        return "no solver applies: " + "; ".join(f"{offer.name} {offer.refusal}" for offer in request.offers)
    selected = [name for name in errors if algorithms.selects(request.algorithm, name)]
    fitting = [name for name in errors if SAFETY_FACTOR * errors[name] <= request.tolerance]
    named = set(map(_solver_of, request.algorithm))
    refusals = [
        f"{offer.name} {offer.refusal}" for offer in request.offers if offer.refusal and offer.name in named
    ]
    if refusals and not selected:
        return (
            f"algorithm={list(request.algorithm)} does not apply: {'; '.join(refusals)}. Use algorithm='auto'"
        )
    if not selected:
        (nearest,) = difflib.get_close_matches(request.algorithm[0], fitting or errors, n=1, cutoff=0)
        return (
            f"algorithm={list(request.algorithm)} selects none of the variants for this problem: "
            f"use 'auto', or a name such as {nearest}; plan.explain() lists them all"
        )
    best = min(selected, key=errors.__getitem__)
    alternative = f", or algorithm={min(fitting, key=errors.__getitem__)!r}" if fitting else ""
    return (
        f"no variant allowed keeps tolerance={request.tolerance:g}: the most accurate, {best}, has a "
        f"predicted error of {errors[best]:.2g}. "
        f"Use tolerance={_rounded_up(SAFETY_FACTOR * errors[best])}{alternative}"
    )


def _solver_of(pattern: str) -> str | None:
    """One solver's name may lead another's, so the longest counts."""
    return max(
        (solver.name for solver in SOLVERS if algorithms.matches(solver.name, pattern)), key=len, default=None
    )


def _rounded_up(tolerance: float) -> str:
    """Two digits, never below the value, so that the advice works when followed."""
    unit = 10.0 ** (math.floor(math.log10(tolerance)) - 1)
    return f"{(math.floor(tolerance / unit) + 1) * unit:.1e}"
