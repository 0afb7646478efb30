"""Which layers miss on the data that they got, and where they can move."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from graphconv.core import algorithms
from graphconv.core.devices import Device
from graphconv.core.dtypes import ROUNDING_ERROR
from graphconv.planning.selection.choice import Choice, Request
from graphconv.planning.selection.estimates import Estimate
from graphconv.planning.selection.moves import Move
from graphconv.planning.selection.ranking import cheapest_first
from graphconv.solvers.base import Variant
from graphconv.tuning.data.measuring import Yardstick, measure
from graphconv.tuning.data.samples import Sample

# A sample's error strays from the whole layer's by a few percent.
_SHARE_OF_BOUND = 0.96
# A slower variant is worth a trial only if the error that it adds is predicted to be this much smaller.
_WORTH_A_TRIAL = 0.75
# Where nothing keeps the tolerance, the most accurate variant stands for the direct convolution.
_AS_GOOD_AS_THE_BEST = 1.3


@dataclass(frozen=True)
class Verdict:
    choice: Choice
    headroom: float  # by what factor the error that its variant adds may grow
    move: Move | None = None


def judge(samples: Sequence[Sample], device: Device) -> list[Verdict]:
    yardsticks = list(map(Yardstick, samples))
    errors = measure([(each, each.sample.choice.estimate.variant) for each in yardsticks], device)
    verdicts, suspects = {}, []
    for yardstick, error in zip(yardsticks, errors, strict=True):
        if error is None or error > _bound(yardstick):
            suspects.append((yardstick, error))
        verdicts[yardstick] = Verdict(yardstick.sample.choice, _headroom(yardstick, error or 0.0))
    trials = [(each, variant) for each, _ in suspects for variant in _safer_variants(each.sample.choice)]
    found = measure(trials, device)
    for yardstick, error in suspects:
        tried = {
            variant.name: result
            for (owner, variant), result in zip(trials, found, strict=True)
            if owner is yardstick and result is not None
        }
        if error is not None and (move := _move(yardstick, error, tried)):
            verdicts[yardstick] = replace(verdicts[yardstick], move=move)
    return list(verdicts.values())


def _bound(yardstick: Yardstick) -> float:
    """No direct convolution errs by less than the rounding of its result."""
    promised = max(yardstick.sample.choice.tolerance, 2 * yardstick.rounding_error)
    return promised * (_SHARE_OF_BOUND + yardstick.noise)


def _headroom(yardstick: Yardstick, error: float) -> float:
    """Data that shows no error, such as zeros, leaves it to the prediction."""
    choice = yardstick.sample.choice
    rounding = ROUNDING_ERROR[choice.operation.problem.result.dtype]
    added = _added_error(error, yardstick.rounding_error) or _added_error(choice.error, rounding)
    return _added_error(_bound(yardstick), rounding) / added if added else math.inf


def _added_error(error: float, rounding: float) -> float:
    return math.sqrt(max(error**2 - rounding**2, 0.0))


def _safer_variants(choice: Choice) -> list[Variant]:
    """From the fastest on, each clearly more accurate than the last: within algorithm=, then of all."""
    request = replace(choice.request, safe=None, gemm=None)
    ladders = (_ladder(choice, each) for each in (request, replace(request, algorithm=algorithms.AUTO)))
    return list({option.variant.name: option.variant for ladder in ladders for option in ladder}.values())


def _ladder(choice: Choice, request: Request) -> list[Estimate]:
    rounding = ROUNDING_ERROR[request.task.problem.result.dtype]
    ladder, added, kinds = [], _added_error(choice.error, rounding), set[object]()

    def is_safer(variant: Variant) -> bool:
        # Variants that round no operand sum in different orders, which no prediction tells apart.
        is_new_order = not variant.rounds_operands and variant.family not in kinds
        is_closer = _added_error(variant.error, rounding) < _WORTH_A_TRIAL * added
        return variant.name != choice.variant and (is_closer or is_new_order)

    for option in cheapest_first(
        request.task, request.allowed, request.constant_filter, request.budget, is_safer
    ):
        ladder.append(option)
        added = min(added, _added_error(option.variant.error, rounding))
        kinds.add(option.variant.family)
    return ladder


def _move(yardstick: Yardstick, error: float, tried: dict[str, float]) -> Move | None:
    choice = yardstick.sample.choice
    bound = _bound(yardstick)
    if (best := min([error, *tried.values()])) > bound:
        bound = _AS_GOOD_AS_THE_BEST * best
    if error <= bound:
        return None
    safe = {name for name, result in tried.items() if result <= bound}
    allowed = {name for name in safe if algorithms.selects(choice.request.algorithm, name)}
    has_left = choice.request.move is not None and choice.request.move.leaves_algorithm
    errors = {**tried, choice.variant: error}
    return Move(choice.variant, bound, errors, frozenset(allowed or safe), has_left or not allowed)
