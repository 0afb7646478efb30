"""The search for one convolution's fastest candidate that keeps the tolerance on the data at hand."""

import contextlib
import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from graphconv.core.errors import OutOfMemoryError
from graphconv.planning.selection.estimates import Estimate
from graphconv.planning.selection.tuned import Trial
from graphconv.runtime.benchmarker import Benchmarker, Runner
from graphconv.runtime.stopwatch import in_turns
from graphconv.tuning.layers import Layer
from graphconv.tuning.neighbours import Neighbours
from graphconv.tuning.sampling import SampledReference

_SAMPLES = 3
# One sample is enough of a candidate that takes this many times the leader's time.
_FAR_BEHIND = 1.5
# How many variants try their other settings at a time; and how far behind the leader one may be, if it is
# the best of its kind and if it is not.
_BEST_FEW = 3
_WITHIN_REACH = 1.3
_CLOSE = 1.08
_LATECOMERS = 8
_FINALISTS = 4
_FINAL_SECONDS = 0.6
# The most of the budget that is kept for compiling the finalists with their neighbours.
_COMPILING_SHARE = 0.25
_FEWEST_ROUNDS, _MOST_ROUNDS = 4, 16
# A challenger must take at most this share of a starter's time, in three rounds out of four.
_CLEAR_LEAD = 0.995


@dataclass(frozen=True)
class Budget:
    deadline: float  # on the clock of time.monotonic
    trials: float


class _FinalistFailed(Exception):
    """The final starts again without it."""


class Search:
    """`report` is told the share of the budget that is spent."""

    def __init__(
        self,
        layer: Layer,
        benchmarker: Benchmarker,
        sources: Sequence[NDArray[Any]],
        report: Callable[[float], None] = lambda share: None,
    ) -> None:
        self._layer, self._benchmarker, self._sources, self._report = layer, benchmarker, sources, report
        self._schedule = functools.cache(layer.schedule)
        self._neighbours = Neighbours.of(layer.request)
        self._began = time.monotonic()
        self._trial_seconds: list[float] = []
        self._budget = Budget(math.inf, math.inf)
        self.trials: dict[Estimate, Trial] = {}
        self.first_failure: Exception | None = None

    def accepts(self, option: Estimate) -> Trial:
        """Measure one candidate's error and nothing else."""
        self._load()
        return self._checked(Trial(option), self._benchmarker.mount(self._schedule(option)))

    def run(self, budget: Budget, rejected: Collection[Trial] = ()) -> Trial | None:
        """The winner, or None if no candidate keeps the tolerance. `rejected` failed on other data."""
        layer, self._budget = self._layer, budget
        self.trials = {trial.estimate: trial for trial in rejected}
        guess = layer.starters[0]
        self._compile_ahead(layer.starters)
        # The guess's alternatives keep the cores busy while the last variants compile.
        spare = layer.alternatives([guess])
        self._compile_ahead([*layer.starters, *layer.variants(guess), *spare])
        self._load()
        for option in layer.starters:
            self._try(option)
        if not self._ranking():
            # Whatever the budget: a plan that is out of tolerance is no use, however fast.
            self._compile_ahead(safest := layer.most_accurate())
            for option in safest:
                if not self._ranking():
                    self._try(option)
        if not self._ranking():
            return None

        variants = layer.variants(self._ranking()[0].estimate)
        self._compile_ahead([*variants, *spare])
        self._try_each(variants, Budget((time.monotonic() + budget.deadline) / 2, budget.trials / 2))
        while True:
            alternatives = layer.alternatives(self._best_few(variants))
            self._compile_ahead([*alternatives, *variants])
            # A few of the variants left join each batch, so that a late leader still gets its own turn.
            batch = self._untried([*alternatives, *self._untried(variants)[:_LATECOMERS]])
            if not batch or not self._try_each(batch, budget):
                break
        self._benchmarker.compile_ahead([])
        if self._neighbours is not None and len(self._finalists()) > 1:
            with contextlib.suppress(OutOfMemoryError):
                return self._final_with(self._neighbours)
            self._neighbours = None
            self._load()
        return self._final()

    def _load(self) -> None:
        first, second = self._sources
        self._benchmarker.load(self._schedule(self._layer.starters[0]), {"first": first, "second": second})
        self._reference = SampledReference(self._layer.request.task.problem, first, second)

    def _untried(self, options: Sequence[Estimate]) -> list[Estimate]:
        return [option for option in dict.fromkeys(options) if option not in self.trials]

    def _compile_ahead(self, options: Sequence[Estimate]) -> None:
        self._benchmarker.compile_ahead([self._schedule(option) for option in self._untried(options)])

    def _ranking(self) -> list[Trial]:
        """Those known to keep the tolerance, the fastest first."""
        passed = (trial for trial in self.trials.values() if trial.error is not None and not trial.fault)
        return sorted(passed, key=_seconds)

    def _best_few(self, variants: Sequence[Estimate]) -> list[Estimate]:
        """Of the variants as their solvers offer them, those with settings left to try.

        The best of each kind comes first, or near twins would take all the places. One that failed to run
        comes last: it may do with other settings.
        """
        lead = _seconds(self._ranking()[0])
        offered = dict.fromkeys([self._layer.starters[0], *variants])
        tried = sorted((self.trials[option] for option in offered if option in self.trials), key=_seconds)
        near = [trial for trial in tried if not trial.fault and _seconds(trial) <= _WITHIN_REACH * lead]
        close = [trial for trial in near if _seconds(trial) <= _CLOSE * lead]
        failed = [trial for trial in tried if trial.seconds is None and trial.error is None]
        options = dict.fromkeys(trial.estimate for trial in [*_best_of_each_kind(near), *close, *failed])
        unfinished = (option for option in options if self._untried(self._layer.alternatives([option])))
        return list(itertools.islice(unfinished, _BEST_FEW))

    def _try_each(self, options: Sequence[Estimate], budget: Budget) -> bool:
        """In order, but for those that the compiler keeps waiting. Whether the budget was enough."""
        waiting = self._untried(options)
        while waiting:
            allowance = budget.trials - len(self.trials)
            left = min(budget.deadline, self._last_start()) - time.monotonic()
            if allowance <= 0 or left <= 0:
                return False
            # Under a count, which candidates are tried must not depend on the compiler's luck.
            next_up = waiting[: math.ceil(min(allowance, len(waiting)))]
            ready = self._benchmarker.first_ready([self._schedule(option) for option in next_up], left)
            if ready is None:
                return False
            self._try(waiting.pop(ready))
        return True

    def _last_start(self) -> float:
        """The moment after which one more trial and the final would overrun the deadline."""
        rounds = _FEWEST_ROUNDS + 1
        final = rounds * sum(2 * _seconds(trial) for trial in self._finalists())
        whole = self._budget.deadline - self._began
        final = max(final, min(_FINAL_SECONDS, whole / 5))
        # The first trial also pays for starting the libraries, and waits for a whole compilation.
        if self._neighbours is not None:
            final += min(max(self._trial_seconds[:1], default=0.0), _COMPILING_SHARE * whole)
        return self._budget.deadline - final - max(self._trial_seconds[1:][-3:], default=0.0)

    def _try(self, option: Estimate) -> None:
        if option in self.trials:
            return
        began, ranking = time.monotonic(), self._ranking()
        try:
            runner = self._benchmarker.mount(self._schedule(option))
            trial = Trial(option, first := runner.seconds())
            if not ranking or _seconds(trial) < _FAR_BEHIND * _seconds(ranking[0]):
                trial = Trial(option, min(first, *(runner.seconds() for _ in range(_SAMPLES - 1))))
            seconds = _seconds(trial)
            # Fetching a result costs more than timing it, so only a possible finalist's is checked.
            is_near = not ranking or seconds < _WITHIN_REACH * _seconds(ranking[0])
            is_placed = len(ranking) < _FINALISTS or seconds < _seconds(ranking[_FINALISTS - 1])
            kin = (each for each in ranking if each.estimate.variant.family == option.variant.family)
            leads_its_kind = self._neighbours is not None and all(seconds < _seconds(each) for each in kin)
            if option in self._layer.starters or (is_near and (is_placed or leads_its_kind)):
                trial = self._checked(trial, runner)
        except Exception as error:  # compilers, drivers and libraries each have their own types
            trial = self._failed(option, error)
        self.trials[option] = trial
        now = time.monotonic()
        self._trial_seconds.append(now - began)
        time_share = (now - self._began) / max(self._budget.deadline - self._began, 1e-9)
        self._report(min(max(time_share, len(self.trials) / self._budget.trials), 1.0))

    def _checked(self, trial: Trial, runner: Runner) -> Trial:
        error, tolerance = self._reference.error(runner.result()), self._layer.request.tolerance
        fault = f"its error on the tuning data is {error:.1e}, over tolerance={tolerance:g}"
        return replace(trial, error=error, fault=None if error <= tolerance else fault)

    def _failed(self, option: Estimate, error: Exception) -> Trial:
        # A traceback would keep the candidate's device memory alive.
        self.first_failure = self.first_failure or error.with_traceback(None)
        summary = str(error).partition("\n")[0] or type(error).__name__
        return Trial(option, fault=f"failed to run: {summary}")

    def _finalists(self) -> list[Trial]:
        """The starters come first, in their order."""
        ranking = self._ranking()
        starters = [self.trials[option] for option in self._layer.starters if self.trials[option] in ranking]
        near = [trial for trial in ranking if _seconds(trial) < _WITHIN_REACH * _seconds(ranking[0])]
        # Kinds differ most in what they take over from neighbours, and so in how well that is predicted.
        kinds = _best_of_each_kind(near) if self._neighbours else []
        return list(dict.fromkeys([*starters, *near[:_FINALISTS], *kinds[:_FINALISTS]]))

    def _final_with(self, neighbours: Neighbours) -> Trial | None:
        schedules = {trial.estimate: neighbours.schedule(trial.estimate) for trial in self._finalists()}
        self._benchmarker.compile_ahead(list(schedules.values()))
        self._benchmarker.load(next(iter(schedules.values())), neighbours.arrays(self._sources))
        return self._final()

    def _final(self) -> Trial | None:
        """Time the finalists in turns, so that a clock that sags or a busy host slows them all alike."""
        runners: dict[Estimate, Runner] = {}
        finalists = [trial.estimate for trial in self._finalists()]
        # After a failure even a lone finalist runs again, as the failure may have taken the device with it.
        if len(finalists) < (1 if self.first_failure else 2):
            return self.trials[finalists[0]] if finalists else None
        neighbours, end = self._neighbours, 0.0

        def sample(option: Estimate) -> float:
            nonlocal end
            try:
                if option not in runners:
                    runners[option] = self._benchmarker.mount(
                        (neighbours.schedule if neighbours else self._schedule)(option)
                    )
                    end = min(time.monotonic() + _FINAL_SECONDS, self._budget.deadline)
                return runners[option].seconds()
            except Exception as error:
                if neighbours and isinstance(error, OutOfMemoryError):
                    raise
                self.trials[option] = self._failed(option, error)
            raise _FinalistFailed

        def is_enough(rounds: int) -> bool:
            return rounds >= _FEWEST_ROUNDS and time.monotonic() > end

        try:
            timed = in_turns(finalists, sample, _MOST_ROUNDS, alternate=True, is_enough=is_enough)
        except _FinalistFailed:
            runners.clear()
            return self._final()

        def retimed(option: Estimate, seconds: float) -> Trial:
            if neighbours is None:
                return replace(self.trials[option], seconds=seconds)
            with_all = max(seconds + neighbours.seconds_left_out(option), seconds / 2)
            return replace(self.trials[option], seconds_with_neighbours=with_all)

        samples = {}
        for option, own in zip(finalists, timed, strict=True):
            samples[option] = [_seconds(retimed(option, seconds)) for seconds in own]
            self.trials[option] = retimed(option, statistics.median(own))
        return self.trials[self._winner(finalists, samples)]

    def _winner(self, finalists: Sequence[Estimate], samples: dict[Estimate, list[float]]) -> Estimate:
        def leads(challenger: Estimate, starter: Estimate) -> bool:
            pairs = list(zip(samples[challenger], samples[starter], strict=True))
            return 4 * sum(ours <= _CLEAR_LEAD * theirs for ours, theirs in pairs) >= 3 * len(pairs)

        def median(option: Estimate) -> float:
            return statistics.median(samples[option])

        starters = [option for option in finalists if option in self._layer.starters]
        holder = min(starters or finalists, key=median)
        return min((option for option in finalists if leads(option, holder)), key=median, default=holder)


def _seconds(trial: Trial) -> float:
    return trial.graph_seconds


def _best_of_each_kind(ranking: Sequence[Trial]) -> list[Trial]:
    kinds: dict[object, Trial] = {}
    for trial in ranking:
        kinds.setdefault(trial.estimate.variant.family, trial)
    return list(kinds.values())
