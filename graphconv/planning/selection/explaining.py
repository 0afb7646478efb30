"""The rows of `plan.explain()`: every candidate for a convolution, and why it won or lost."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from graphconv.core.sizes import format_bytes
from graphconv.planning.selection.choice import NOT_SAFE, Choice
from graphconv.planning.selection.estimates import Estimate, estimate
from graphconv.planning.selection.tuned import Trial, TunedChoice, VariantId


@dataclass(frozen=True)
class Candidate:
    """A row of `plan.explain()`. The figures are None where a solver does not apply."""

    operation: str
    variant: str
    chosen: bool
    seconds: float | None
    error: float | None
    workspace_bytes: int | None
    constant_bytes: int | None
    reason: str
    engine: str | None = None
    settings: dict[str, int] = field(default_factory=dict, hash=False)
    measured_seconds: float | None = None  # by the tuner


def candidates(choice: Choice) -> list[Candidate]:
    """The winner, those that the tuner timed, those that could have run, and the rest; each lot by time."""
    ranked = sorted(
        _candidates(choice), key=lambda pair: (pair[0], pair[1].measured_seconds or pair[1].seconds or 0.0)
    )
    return [candidate for _, candidate in ranked]


def _candidates(choice: Choice) -> Iterator[tuple[int, Candidate]]:
    request, tuned = choice.request, choice.tuned
    winner = choice.estimate
    yield 0, _row(choice, winner, _why_it_won(choice), tuned.seconds if tuned else None)
    listed = {VariantId.of(winner.variant)}
    for trial in tuned.trials if tuned else ():
        if (identity := VariantId.of(trial.estimate.variant)) not in listed:
            listed.add(identity)
            row = _row(choice, trial.estimate, _why_it_lost_its_trial(choice, trial), trial.seconds)
            yield 2 if trial.fault else 1, row
    for offer in request.offers:
        objection = request.objection(offer)
        if objection == NOT_SAFE and request.move and offer.name in request.move.errors:
            error, bound = request.move.errors[offer.name], request.move.bound
            objection = f"errs by {error:.1e} on the data, where {bound:.1e} is allowed"
        if offer.variant is None:
            yield (
                5,
                Candidate(choice.operation.name, offer.name, False, None, None, None, None, str(objection)),
            )
        elif VariantId.of(offer.variant) not in listed:
            option = estimate(request.task, offer.variant, request.constant_filter, request.budget)
            yield 4 if objection else 3, _row(choice, option, objection or _why_it_lost(choice, option), None)


def _row(choice: Choice, option: Estimate, reason: str, measured_seconds: float | None) -> Candidate:
    variant = option.variant
    return Candidate(
        operation=choice.operation.name,
        variant=variant.name,
        chosen=option is choice.estimate,
        seconds=option.seconds,
        error=variant.error,
        workspace_bytes=option.workspace_bytes,
        constant_bytes=option.kept_bytes if choice.request.constant_filter else 0,
        reason=reason,
        engine=VariantId.of(variant).engine,
        settings=dict(variant.settings),
        measured_seconds=measured_seconds,
    )


def _why_it_won(choice: Choice) -> str:
    request, option, tuned = choice.request, choice.estimate, choice.tuned
    if choice.is_loaded:
        notes = ["as saved" if tuned is None else "as tuned and saved"]
    elif choice.is_carried:
        notes = ["carried over from a nearby shape"]
    elif choice.partner:
        notes = [f"the fastest together with {choice.partner}, with which it shares a transform"]
    elif tuned is None:
        notes = ["the fastest that fits"]
    elif tuned.is_from_store:
        notes = [
            "from the tuning store" + (f", but timed with {tuned.timed_with}" if tuned.timed_with else "")
        ]
    else:
        notes = ["tuned: none was clearly faster" if tuned.trials[1:] else "tuned: no other was tried"]
    if move := request.move:
        notes.append(
            f"moved from {move.left}, which errs by {move.errors[move.left]:.1e} on the data, "
            f"where this errs by {move.errors[choice.variant]:.1e}"
        )
    elif request.tuned is not None and tuned is None:
        notes.append(_why_not_followed(request.tuned))
    if request.gemm is not None and not request.forces_engine:
        notes.append(f"no permitted variant has gemm='{request.gemm}'")
    if option.in_flight < option.variant.units:
        notes.append("sliced for workspace_limit")
    if request.constant_filter and not option.keeps_filters:
        notes.append("filters transformed on each run for constant_limit")
    return "; ".join(notes)


def _why_not_followed(tuned: TunedChoice) -> str:
    subject = f"the tuned choice, {tuned.variant.name},"
    if not tuned.is_usable:
        return f"{subject} is for {tuned.timed_with}"
    history = f" was timed with {tuned.timed_with} and" if tuned.timed_with else ""
    return f"{subject}{history} no longer exists or fits"


def _why_it_lost_its_trial(choice: Choice, trial: Trial) -> str:
    assert choice.tuned is not None
    if trial.fault or trial.seconds is None:
        return str(trial.fault)
    ratio, scope = trial.seconds / choice.tuned.seconds, ""
    winners = (each for each in choice.tuned.trials if each.estimate.variant == choice.estimate.variant)
    if (winner := next(winners, None)) and winner.seconds_with_neighbours:
        if trial.seconds_with_neighbours is None:
            return f"measured alone: {ratio:.2f} times the time, and no finalist with its neighbours"
        ratio, scope = trial.seconds_with_neighbours / winner.seconds_with_neighbours, " with its neighbours"
    return f"measured: {ratio:.2f} times the time{scope}" + (", but not a clear lead" if ratio < 1 else "")


def _why_it_lost(choice: Choice, option: Estimate) -> str:
    if not choice.request.has_room_for(option):
        return f"needs {format_bytes(option.workspace_bytes)}, more than workspace_limit leaves"
    if choice.is_loaded and (choice.tuned is not None or option.seconds < choice.estimate.seconds):
        return "the saved choice comes first"
    if choice.is_carried and option.seconds < choice.estimate.seconds:
        return "the choice for a nearby shape comes first"
    if choice.partner and option.seconds < choice.estimate.seconds:
        return f"faster alone, but not together with {choice.partner}"
    if choice.tuned is not None:
        return "the stored choice comes first" if choice.tuned.is_from_store else "not timed"
    if option.seconds < choice.estimate.seconds:
        return "its filters do not fit constant_limit"
    slowdown = option.seconds / choice.estimate.seconds if choice.estimate.seconds else 1.0
    return f"slower: {slowdown:.2f} times the time"
