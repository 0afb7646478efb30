"""Robust least squares on the logarithm of each node's time, and of each candidate's beside its rivals'."""

import math
from collections.abc import Callable, Collection, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from benchmarks.calibrate.constants import constants_of, with_constants
from benchmarks.calibrate.samples import Contest, Sample, shares_of
from graphconv.core.devices import Device

Vector = NDArray[np.float64]

# Errors in log time beyond this count linearly, so that a disturbed measurement cannot drag the fit.
_USUAL_ERROR = 0.1
# Moving a constant by a factor costs as much as missing every node's time by this power of the factor.
_PULL = 0.015
_MOST_FACTOR = 20.0
_LONG_SECONDS = 1e-4
# How much the candidates' order counts beside the nodes' times, and how steeply a candidate's part in it
# falls with its time over the fastest one's.
_ORDER_WEIGHT, _RIVALRY = 2.0, 2.0
_SHARES = ("idleness", "dot_efficiency", "fp32_speed")  # which cannot pass 1
_MOST_EVALUATIONS = 25
_NUDGE = 1e-4
_HELD_OUT_EVERY = 4


def split(contests: Sequence[Contest]) -> tuple[list[Contest], list[Contest]]:
    """The problems to fit on, and those held out to judge the fit."""
    fitted = [contest for number, contest in enumerate(contests, 1) if number % _HELD_OUT_EVERY]
    return fitted, list(contests[_HELD_OUT_EVERY - 1 :: _HELD_OUT_EVERY])


def log_errors(samples: Sequence[Sample], device: Device) -> Vector:
    """For each node, the logarithm of its predicted time over its measured one."""
    predicted = [seconds for sample in samples for seconds in sample.predicted_node_seconds(device)]
    return np.log(np.divide(predicted, [seconds for sample in samples for seconds in sample.node_seconds]))


def fit(contests: Sequence[Contest], device: Device, kept: Collection[str] = ()) -> Device:
    """Each constant is scaled by a factor. It stays as it is if it is zero, or if no time depends on it.

    So do the constants and the sections that are `kept`.
    """
    constants = constants_of(device)
    if unknown := set(kept) - {*constants, *map(_section, constants)}:
        raise ValueError(f"{device} has no constant or section {min(unknown)!r} to keep")
    samples = [sample for contest in contests for sample in contest]
    start = {
        name: value for name, value in constants.items() if value and {name, _section(name)}.isdisjoint(kept)
    }

    def device_at(log_factors: Vector) -> Device:
        values = zip(start.items(), log_factors.tolist(), strict=True)
        return with_constants(device, {name: value * math.exp(log) for (name, value), log in values})

    weights = np.array([each if device.is_gpu else 1.0 for sample in samples for each in _weights(sample)])
    weights /= np.linalg.norm(weights)
    owners = np.repeat(np.arange(len(samples)), [len(sample.node_seconds) for sample in samples])
    measured = np.concatenate([sample.node_seconds for sample in samples])
    order_errors, parts = _order_errors(contests), _Parts(samples, device)

    def residuals_of(predicted: Vector, log_factors: Vector) -> Vector:
        errors, order = _softened(np.log(predicted / measured)), order_errors(_sums(owners, predicted))
        return np.concatenate([weights * errors, _ORDER_WEIGHT * order, _PULL * log_factors])

    def residuals(log_factors: Vector) -> Vector:
        return residuals_of(parts.seconds(device_at(log_factors)), log_factors)

    def jacobian(log_factors: Vector) -> Vector:
        predicted = parts.seconds(device_at(log_factors))
        moved = [
            residuals_of(parts.revised(predicted, name, device_at(nudged)), nudged)
            for name, nudged in zip(start, log_factors + _NUDGE * np.eye(len(start)), strict=True)
        ]
        return np.transpose(moved - residuals_of(predicted, log_factors)) / _NUDGE

    # A bound at the start itself would leave the solver no room for its first step.
    highest = [
        max(1 / value, 1.001) if name.endswith(_SHARES) else _MOST_FACTOR for name, value in start.items()
    ]
    bounds = -math.log(_MOST_FACTOR), np.log(highest)
    solution = least_squares(
        residuals, np.zeros(len(start)), jacobian, bounds=bounds, ftol=1e-3, max_nfev=_MOST_EVALUATIONS
    )
    return device_at(solution.x)


class _Parts:
    """The samples' steps. Each depends on few sections of the constants, which saves most predictions."""

    def __init__(self, samples: Sequence[Sample], device: Device) -> None:
        self._steps = [step for sample in samples for step in sample.steps]
        self._owners = np.repeat(np.arange(len(self._steps)), [len(step.nodes) for step in self._steps])
        constants, usual = constants_of(device), self.seconds(device)
        self._dependants = {}
        for section in {_section(name) for name in constants}:
            scaled = {name: 1.5 * value for name, value in constants.items() if _section(name) == section}
            changed = self.seconds(with_constants(device, scaled)) != usual
            self._dependants[section] = np.unique(self._owners[changed])

    def seconds(self, device: Device) -> Vector:
        """Of each node."""
        return np.array([seconds for step in self._steps for seconds in shares_of(step, device)])

    def revised(self, seconds: Vector, constant: str, device: Device) -> Vector:
        """The same, from the `seconds` of a device that differs in that constant alone."""
        steps, seconds = self._dependants[_section(constant)], seconds.copy()
        seconds[np.isin(self._owners, steps)] = [
            each for index in steps for each in shares_of(self._steps[index], device)
        ]
        return seconds


def _section(constant: str) -> str:
    return constant.partition(".")[0]


def _order_errors(contests: Sequence[Contest]) -> Callable[[Vector], Vector]:
    """From predicted times. An error that a problem's fast candidates share changes no choice."""
    problems = np.repeat(np.arange(len(contests)), list(map(len, contests)))
    measured = np.array([sample.seconds for contest in contests for sample in contest])
    fastest = np.array([min(sample.seconds for sample in contest) for contest in contests])
    weights = (fastest[problems] / measured) ** _RIVALRY
    weights /= np.linalg.norm(weights)

    def of(predicted: Vector) -> Vector:
        errors = np.log(predicted / measured)
        shared = _sums(problems, errors * weights**2) / _sums(problems, weights**2)
        return np.asarray(weights * _softened(errors - shared[problems]))

    return of


def _sums(owners: NDArray[np.int_], values: Vector) -> Vector:
    return np.bincount(owners, values).astype(np.float64)


def _softened(errors: Vector) -> Vector:
    """SciPy's own robust losses would also weaken the pull towards the current values."""
    return np.asarray(errors * np.sqrt(2 / (1 + np.hypot(1, errors / _USUAL_ERROR))))


def _weights(sample: Sample) -> Vector:
    """On a GPU, a short node's time is mostly the timer's noise. So is all of a short candidate's."""
    whole = sum(sample.node_seconds)
    return np.sqrt(np.divide(sample.node_seconds, whole) * math.sqrt(min(whole / _LONG_SECONDS, 1)))
