"""Tuning a whole plan: one search for each distinct convolution, then planning again with the winners."""

import collections
import contextlib
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from graphconv.core.errors import DeviceError, warn
from graphconv.ir.operations import Convolution, constant_values
from graphconv.planning.limits.budgets import live_activations
from graphconv.planning.options import PlanOptions
from graphconv.planning.planner import schedule_operations
from graphconv.planning.schedule import Schedule
from graphconv.planning.selection.choice import Choice, tuned_option
from graphconv.planning.selection.tuned import Trial, TunedChoice, VariantId
from graphconv.runtime.discovery import make_benchmarker
from graphconv.runtime.executor import random_array
from graphconv.runtime.progress import Show, progress_bar
from graphconv.tuning import store
from graphconv.tuning.activations import convolution_sources
from graphconv.tuning.layers import Layer
from graphconv.tuning.search import Budget, Search

SECONDS_PER_LAYER = 8.0

_Sources = Sequence[NDArray[Any]]


def tune(
    schedule: Schedule,
    options: PlanOptions,
    inputs: Mapping[str, NDArray[Any]],
    *,
    began: float,
    seconds: float | None,
    trials: int | None,
) -> tuple[Schedule, PlanOptions]:
    """The new schedule, and the options that give it. `seconds` count from `began`, for all layers."""
    tuning = _Tuning(schedule, options)
    if seconds is None:
        seconds = SECONDS_PER_LAYER * len(tuning.equals) if trials is None else math.inf
    budget = Budget(began + seconds, trials or math.inf)
    with progress_bar("Tuning", len(tuning.equals)) as show:
        tuning.walk(inputs, budget, show)
        while not tuning.is_settled:
            tuning.walk(inputs, budget, show)
    if left := [equals[0].operation.name for key, equals in tuning.equals.items() if key not in tuning.seen]:
        warn(
            f"tune: the time ran out before {len(left)} of {len(tuning.equals)} distinct convolutions, "
            f"from {left[0]!r} on: give more seconds="
        )
    options = replace(options, tuned=tuning.tuned)
    return schedule_operations(schedule.program, schedule.device, options), options


class _Tuning:
    def __init__(self, schedule: Schedule, options: PlanOptions) -> None:
        program, device, self._options = schedule.program, schedule.device, options
        self._untuned = schedule_operations(program, device, replace(options, tuned={}))
        self._choices = {choice.operation: choice for choice in self._untuned.choices}
        self._store = options.tuning_store
        self._stored = store.load(self._store, device)
        known = constant_values(program)
        self._activations = dict(zip(program.operations, live_activations(program, known), strict=True))
        self.equals: dict[str, list[Choice]] = {}
        for conv, choice in self._choices.items():
            # One of constants alone runs once, in the setup.
            if conv.result not in known and conv.problem.x.size and conv.problem.y.size:
                self.equals.setdefault(choice.request.key(options), []).append(choice)
        self._keys = {choice.operation: key for key, equals in self.equals.items() for choice in equals}
        self._rejected: dict[str, list[Trial]] = collections.defaultdict(list)
        self._checked: dict[str, set[Convolution]] = {}  # those on whose data the winner has passed
        self.tuned = dict(options.tuned)
        self.seen: set[str] = set()

    def walk(self, inputs: Mapping[str, NDArray[Any]], budget: Budget, show: Show) -> None:
        """Search for each layer not yet seen, and again for one whose winner fails on an equal's data."""
        for conv, sources in convolution_sources(self._untuned, inputs, self._choice_of):
            key = self._keys.get(conv)
            show(conv.name, len(self.seen))
            if key in self._checked:
                if not self._passes(conv, sources):
                    self._search(conv, sources, budget, show)
            elif key is not None and key not in self.seen and not self._is_out_of_time(budget):
                self._search(conv, sources, budget, show)
            if self.is_settled and (self._is_out_of_time(budget) or self.seen == self.equals.keys()):
                return

    @property
    def is_settled(self) -> bool:
        """Whether every winner is known to keep the tolerance on the data of all its equal layers."""
        return all(len(checked) == len(self.equals[key]) for key, checked in self._checked.items())

    def _is_out_of_time(self, budget: Budget) -> bool:
        return bool(self.seen) and time.monotonic() >= budget.deadline

    def _search(self, conv: Convolution, sources: _Sources, budget: Budget, show: Show) -> None:
        key, now = self._keys[conv], time.monotonic()
        self.seen.add(key)
        layer, done = self._layer(key), len(self.seen) - 1
        share = replace(budget, deadline=now + (budget.deadline - now) / (len(self.equals) - done))
        with contextlib.closing(make_benchmarker(self._untuned.device)) as benchmarker:
            search = Search(
                layer, benchmarker, _telling(conv, sources), lambda spent: show(conv.name, done + spent)
            )
            winner = search.run(share, self._rejected[key])
        guess = search.trials.pop(layer.starters[0])
        trials, where = (guess, *search.trials.values()), f"tune: {conv.kind} {conv.name!r}"
        if winner is None:
            if guess.error is None:
                raise DeviceError(
                    f"{where}: {guess.estimate.variant.name} {guess.fault}"
                ) from search.first_failure
            self._checked.pop(key, None)
            self.tuned.pop(key, None)
            warn(
                f"{where} is left untuned: no variant keeps tolerance={layer.request.tolerance:g} on this "
                f"data ({guess.estimate.variant.name} errs by {guess.error:.1e}). See plan.check"
            )
            return
        option = winner.estimate
        if guess.fault:
            warn(
                f"{where} takes {option.variant.name} instead of {guess.estimate.variant.name}: {guess.fault}"
            )
        assert winner.seconds is not None
        in_flight = option.in_flight if option.in_flight < option.variant.units else None
        self.tuned[key] = TunedChoice(
            VariantId.of(option.variant), in_flight, option.keeps_filters, winner.seconds, trials
        )
        self._rejected[key] = [trial for trial in trials if trial.fault]
        self._checked[key] = set()
        self._mark_checked(conv)

    def _passes(self, conv: Convolution, sources: _Sources) -> bool:
        key = self._keys[conv]
        if conv in self._checked[key]:
            return True
        layer = self._layer(key)
        option = tuned_option(replace(layer.request, tuned=self.tuned[key], budget=None))
        assert option is not None
        with contextlib.closing(make_benchmarker(self._untuned.device)) as benchmarker:
            trial = Search(layer, benchmarker, _telling(conv, sources)).accepts(option)
        if trial.fault:
            self._rejected[key].append(trial)
            return False
        self._mark_checked(conv)
        return True

    def _mark_checked(self, conv: Convolution) -> None:
        """A winner is stored as soon as it is sure, so that an interruption loses little."""
        key = self._keys[conv]
        self._checked[key].add(conv)
        if self._store is None or len(self._checked[key]) < len(self.equals[key]):
            return
        if not store.save(self._store, self._untuned.device, key, self.tuned[key]):
            self._store = None  # one warning is enough

    def _layer(self, key: str) -> Layer:
        """Equal layers share a choice, so it must fit the one with the least room, and suit the most."""
        equals = self.equals[key]
        alike = collections.Counter(choice.request.task for choice in equals)
        tightest = min(
            equals, key=lambda choice: (self._workspace_budget(choice) or 0, -alike[choice.request.task])
        )
        request = replace(tightest.request, budget=self._workspace_budget(tightest))
        constant_budget = None
        if (limit := self._options.constant_limit) is not None and request.constant_filter:
            growth = sum(
                self._choice_of(conv).estimate.kept_bytes - choice.estimate.kept_bytes
                for conv, choice in self._choices.items()
                if choice.request.constant_filter and self._keys.get(conv) != key
            )
            room = limit - self._untuned.persistent.size - growth
            constant_budget = (sum(choice.estimate.kept_bytes for choice in equals) + room) // len(equals)
        layer = Layer(request, constant_budget, ())
        # A residual can change the cost model's mind, so equal layers need not start out alike.
        guesses = layer.within_limits(dict.fromkeys(choice.estimate.variant for choice in equals))
        found = (choices.get(key) for choices in (self._options.tuned, self._stored))
        earlier = filter(None, (tuned_option(replace(request, tuned=tuned)) for tuned in found))
        starters = [
            tightest.estimate,
            *(option for option in guesses if option.variant != tightest.estimate.variant),
            *filter(layer.keeps_constant_budget, earlier),
        ]
        return replace(layer, starters=tuple(dict.fromkeys(starters)))

    def _workspace_budget(self, choice: Choice) -> int | None:
        limit = self._options.workspace_limit
        if limit is None or choice.request.budget is not None:
            return choice.request.budget
        return max(limit - self._activations[choice.operation], 0)

    def _choice_of(self, conv: Convolution) -> Choice:
        choice, key = self._choices[conv], self._keys.get(conv)
        if key not in self._checked:
            return choice
        option = tuned_option(replace(choice.request, tuned=self.tuned[key]))
        return choice if option is None else replace(choice, estimate=option)


def _telling(conv: Convolution, sources: _Sources) -> _Sources:
    """Zeros hide every error, and a GPU multiplies them faster, so random data stands in for them."""
    scales = 1.0, math.prod(conv.problem.sources[1].shape[1:]) ** -0.5
    return [
        source if source[(0,) * (source.ndim - 1)].any() or source.any() else random_array(spec, scale)
        for source, spec, scale in zip(sources, conv.problem.sources, scales, strict=True)
    ]
