"""Keeping a plan's error on its real data: a check before the first result, and a watch after it."""

import functools
import math
import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from graphconv.api.plans import Plan, options_of, replanned, started
from graphconv.core.errors import AccuracyWarning, LimitError, warn
from graphconv.core.layer_names import renamed
from graphconv.planning.selection.moves import Move
from graphconv.runtime.executor import Executor
from graphconv.tuning.data.judging import judge
from graphconv.tuning.data.samples import choices_at_risk, take_samples
from graphconv.tuning.data.watching import Watch

# Runs the caller's arrays through an executor of a plan.
PlanRun = Callable[[Plan, Executor], object]

# The calls from one reading of the watch to the next. A prime, so that it meets every phase of a cycle.
WATCH_PERIOD = 89
# A move changes the data of the layers after it, which are then checked again.
_MOST_ROUNDS = 4


def checked_plan(
    plan: Plan, run: PlanRun, layers: Collection[str] | None = None, names: Mapping[str, str] | None = None
) -> tuple[Plan, dict[str, float]]:
    """A plan that keeps its errors on the data that `run` brings, and each checked layer's headroom.

    `names` are for warnings, if the plan was first made for other layers.
    """
    headrooms: dict[str, float] = {}
    for _ in range(_MOST_ROUNDS):
        schedule, executor = started(plan)
        choices = [
            each for each in choices_at_risk(schedule) if layers is None or each.operation.name in layers
        ]
        if not choices:
            break
        verdicts = judge(
            take_samples(schedule, executor, choices, functools.partial(run, plan)), schedule.device
        )
        headrooms = {verdict.choice.operation.name: verdict.headroom for verdict in verdicts}
        moves = {verdict.choice.operation.name: verdict.move for verdict in verdicts if verdict.move}
        if not moves or (moved := _moved(plan, moves, names or {})) is None:
            break
        plan, layers = moved, None
    return plan, headrooms


class Guard:
    """Makes the calls of one layer or model. Its `plan` gives way to a safer one if the data needs that."""

    def __init__(self, plan: Plan, names: Mapping[str, str] | None = None) -> None:
        self.plan, self._names = plan, names or {}
        self._watch: Watch | None = None
        self._is_checked = self._awaits_reading = self._has_warned = False
        self._calls_to_wait = 0.0
        self._lock = threading.Lock()

    def is_due(self, calls: int = 1) -> bool:
        """Counts calls. If this one is due, `run` must make it. If not, the caller runs the plan as it is."""
        self._calls_to_wait -= calls
        return self._calls_to_wait < 0

    def run(self, run: PlanRun) -> None:
        """`run` may be called several times, and the last leaves the call's results."""
        with self._lock:
            if not self._is_checked:
                self._check(run, None)
            elif self._watch is None or self._calls_to_wait >= 0:  # another thread was first
                run(self.plan, started(self.plan)[1])
            elif not self._awaits_reading:
                run(self.plan, self._watch.executor)
                self._awaits_reading = True
            elif alarms := self._watch.alarms():
                self._check(run, alarms)
            else:
                if alarms is not None:
                    self._rest()
                run(self.plan, started(self.plan)[1])

    def _check(self, run: PlanRun, layers: Collection[str] | None) -> None:
        earlier = self.plan
        self.plan, headrooms = checked_plan(earlier, run, layers, self._names)
        schedule, executor = started(self.plan)
        if self.plan is not earlier or not self._is_checked:
            choices = choices_at_risk(schedule)
            self._watch = Watch(schedule, executor, choices) if choices else None
        run(self.plan, self._watch.executor if self._watch else executor)
        if self._watch:
            self._watch.allow(headrooms)
        is_late, self._is_checked = self._is_checked and self.plan is not earlier, True
        self._rest()
        if is_late and not self._has_warned:
            self._has_warned = True
            warn(_late_move(earlier, self.plan, self._names), AccuracyWarning)

    def _rest(self) -> None:
        self._awaits_reading, self._calls_to_wait = False, WATCH_PERIOD - 2 if self._watch else math.inf


def _moved(plan: Plan, moves: dict[str, Move], names: Mapping[str, str]) -> Plan | None:
    options = options_of(plan)
    try:
        moved = replanned(plan, replace(options, moves={**options.moves, **moves}))
    except LimitError as error:
        fault = f"no safer variant fits the limits on memory ({error})"
        warn(f"{_misses(moves, names)}, and {fault}", AccuracyWarning)
        return None
    if forced := {name: move for name, move in moves.items() if move.leaves_algorithm}:
        warn(
            f"{_misses(forced, names)}, and so does every other that algorithm= allows: "
            "it moved to one outside",
            AccuracyWarning,
        )
    return moved


def _late_move(earlier: Plan, later: Plan, names: Mapping[str, str]) -> str:
    known = options_of(earlier).moves
    moves = {name: move for name, move in options_of(later).moves.items() if move is not known.get(name)}
    return (
        f"the data has changed: {_misses(moves, names)}. It has moved to a safer variant, but the results "
        f"of about {WATCH_PERIOD} calls before this one may have that error"
    )


def _misses(moves: dict[str, Move], names: Mapping[str, str]) -> str:
    (name, move), *others = moves.items()
    error = f"{move.errors[move.left]:.1e} where {move.bound:.1e} is allowed"
    return f"{move.left} errs on the data of {renamed(name, names)!r} by {error}" + (
        f" ({len(others)} more layers miss)" if others else ""
    )
