"""Robust least squares on the logarithm of each node's time, and of each candidate's beside its rivals'."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from benchmarks.calibrate.constants import constants_of, with_constants
from benchmarks.calibrate.samples import Contest, Sample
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
_HELD_OUT_EVERY = 4


def split(contests: Sequence[Contest]) -> tuple[list[Contest], list[Contest]]:
    """The problems to fit on, and those held out to judge the fit."""
    fitted = [contest for number, contest in enumerate(contests, 1) if number % _HELD_OUT_EVERY]
    return fitted, list(contests[_HELD_OUT_EVERY - 1 :: _HELD_OUT_EVERY])


def log_errors(samples: Sequence[Sample], device: Device) -> Vector:
    """For each node, the logarithm of its predicted time over its measured one."""
    predicted = [seconds for sample in samples for seconds in sample.predicted_node_seconds(device)]
    return np.log(np.divide(predicted, [seconds for sample in samples for seconds in sample.node_seconds]))


def fit(contests: Sequence[Contest], device: Device) -> Device:
    """Each constant is scaled by a factor. It stays as it is if it is zero, or if no time depends on it."""
    samples = [sample for contest in contests for sample in contest]
    start = {name: value for name, value in constants_of(device).items() if value}

    def device_at(log_factors: Vector) -> Device:
        values = zip(start.items(), log_factors.tolist(), strict=True)
        return with_constants(device, {name: value * math.exp(log) for (name, value), log in values})

    weights = np.array([each if device.is_gpu else 1.0 for sample in samples for each in _weights(sample)])
    weights /= np.linalg.norm(weights)
    owners = np.repeat(np.arange(len(samples)), [len(sample.node_seconds) for sample in samples])
    measured = np.concatenate([sample.node_seconds for sample in samples])
    order_errors = _order_errors(contests)

    def residuals(log_factors: Vector) -> Vector:
        errors = log_errors(samples, device_at(log_factors))
        order = order_errors(np.bincount(owners, measured * np.exp(errors)))
        return np.concatenate([weights * _softened(errors), _ORDER_WEIGHT * order, _PULL * log_factors])

    # A bound at the start itself would leave the solver no room for its first step.
    highest = [
        max(1 / value, 1.001) if name.endswith(_SHARES) else _MOST_FACTOR for name, value in start.items()
    ]
    bounds = -math.log(_MOST_FACTOR), np.log(highest)
    solution = least_squares(
        residuals, np.zeros(len(start)), bounds=bounds, ftol=1e-3, max_nfev=_MOST_EVALUATIONS
    )
    return device_at(solution.x)


def _order_errors(contests: Sequence[Contest]) -> Callable[[Vector], Vector]:
    """From predicted times. An error that a problem's fast candidates share changes no choice."""
    problems = np.repeat(np.arange(len(contests)), list(map(len, contests)))
    measured = np.array([sample.seconds for contest in contests for sample in contest])
    fastest = np.array([min(sample.seconds for sample in contest) for contest in contests])
    weights = (fastest[problems] / measured) ** _RIVALRY
    weights /= np.linalg.norm(weights)

    def of(predicted: Vector) -> Vector:
        errors = np.log(predicted / measured)
        shared = np.bincount(problems, errors * weights**2) / np.bincount(problems, weights**2)
        return weights * _softened(errors - shared[problems])

    return of


def _softened(errors: Vector) -> Vector:
    """SciPy's own robust losses would also weaken the pull towards the current values."""
    return errors * np.sqrt(2 / (1 + np.hypot(1, errors / _USUAL_ERROR)))


def _weights(sample: Sample) -> Vector:
    """On a GPU, a short node's time is mostly the timer's noise. So is all of a short candidate's."""
    whole = sum(sample.node_seconds)
    return np.sqrt(np.divide(sample.node_seconds, whole) * math.sqrt(min(whole / _LONG_SECONDS, 1)))
