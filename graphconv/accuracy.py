"""The accuracy contract: how error is measured, and when a prediction fits a tolerance."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphconv import reference
from graphconv.errors import InvalidTypeError, InvalidValueError
from graphconv.problems import ConvProblem

# A variant fits when this multiple of its predicted error is within the tolerance.
SAFETY_FACTOR = 1.15

# The norm of fewer results than this is too random to divide by.
FEW_RESULTS = 1000


@dataclass(frozen=True)
class MeasuredError:
    l2: float  # ‖y − ref‖₂ / ‖ref‖₂
    largest: float  # max |y − ref|, over the root mean square of ref


def parse_tolerance(tolerance: object, operation: str) -> float | None:
    if tolerance is None:
        return None
    if isinstance(tolerance, bool) or not isinstance(tolerance, numbers.Real):
        raise InvalidTypeError(f"{operation}: tolerance must be a number such as 1e-3, not {tolerance!r}")
    # An infinite tolerance would let plan.check pass results that are not finite.
    if not 0 < float(tolerance) < math.inf:
        raise InvalidValueError(f"{operation}: tolerance must be finite and above zero, not {tolerance}")
    return float(tolerance)


def measure_error(y: NDArray[Any], expected: reference.Float64, norm: float | None = None) -> MeasuredError:
    """A result that is not finite has infinite error, so no comparison lets it pass."""
    with np.errstate(invalid="ignore"):
        difference = np.abs(y.astype(np.float64) - expected)
    if not difference.any():
        return MeasuredError(0.0, 0.0)
    norm = float(np.linalg.norm(expected)) if norm is None else norm
    if not np.isfinite(difference).all() or norm == 0:
        return MeasuredError(math.inf, math.inf)
    return MeasuredError(
        l2=float(np.linalg.norm(difference)) / norm,
        largest=float(difference.max()) * math.sqrt(expected.size) / norm,
    )


def contract_norm(
    problem: ConvProblem, first: NDArray[Any], second: NDArray[Any], expected: reference.Float64
) -> float:
    """The denominator of the contract's error: ‖ref‖₂, or its expected value when results are few."""
    if expected.size >= FEW_RESULTS:
        return float(np.linalg.norm(expected))
    variances = reference.sums(problem, first.astype(np.float64) ** 2, second.astype(np.float64) ** 2)
    return math.sqrt(variances.sum())
