"""Cook-Toom matrices for F(m, r) in exact fractions: y = Aᵀ [(G w) ⊙ (Bᵀ x)]."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

Matrix = tuple[tuple[Fraction, ...], ...]

# The names of a transform's matrices, which say what each is applied to or gives.
ROLES = ("input", "filter", "output", "gradient", "filter_gradient")

# The positive interpolation points with the least error, by transform size m + r − 1.
# Each comes with its negative; infinity is always a point, and zero is one where the size is even.
_POSITIVE_POINTS = {
    3: ("1",),
    4: ("1",),
    5: ("3/8", "5/4"),
    6: ("2/3", "3/2"),
    7: ("2/7", "6/7", "7/4"),
    8: ("1/2", "1", "2"),
    9: ("1/4", "2/3", "9/8", "15/7"),
}


@dataclass(frozen=True, eq=False)
class Transform:
    """F(m, r) along one axis. No row of Bᵀ or G has an L1 norm above 1, so V and U never outgrow x and w."""

    input: Matrix  # Bᵀ, size × size
    filter: Matrix  # G, size × r
    output: Matrix  # Aᵀ, m × size
    original: "Transform | None" = None  # if this one is its mirror image

    @property
    def outputs(self) -> int:
        return len(self.output)

    @property
    def taps(self) -> int:
        return len(self.filter[0])

    @property
    def size(self) -> int:
        return len(self.input)

    # The weight gradient is F(r, m), with a tile of dy as its filter. The points are the same, and so is Bᵀ.

    @property
    def gradient(self) -> Matrix:
        """For a tile of dy: size × m."""
        return self._of_weights.filter

    @property
    def filter_gradient(self) -> Matrix:
        """From the summed products to dw: r × size."""
        return self._of_weights.output

    @property
    def _of_weights(self) -> "Transform":
        plain = transform(self.taps, self.outputs)
        return plain.mirrored if self.original else plain

    @functools.cached_property
    def mirrored(self) -> "Transform":
        """The same convolution, with its inputs, taps and outputs each counted from the other end."""
        return self.original or Transform(
            reversed_columns(self.input), reversed_columns(self.filter), self.output[::-1], self
        )

    @functools.cached_property
    def nonzeros(self) -> dict[str, int]:
        """Multiplications in one application of each matrix."""
        return {role: int(np.count_nonzero(self.array(role))) for role in ROLES}

    def array(self, role: str) -> NDArray[np.float64]:
        """The matrix of one of the ROLES, as floats."""
        return np.array(getattr(self, role), dtype=np.float64)


def interpolation_points(size: int) -> list[Fraction]:
    """The size − 1 finite points of a transform."""
    further = (Fraction(n) ** power for n in itertools.count(3) for power in (1, -1))
    positive = itertools.chain(map(Fraction, _POSITIVE_POINTS[min(size, max(_POSITIVE_POINTS))]), further)
    pairs = [sign * point for point in itertools.islice(positive, (size - 1) // 2) for sign in (1, -1)]
    return pairs if size % 2 else [Fraction(0), *pairs]


@functools.cache
def transform(outputs: int, taps: int) -> Transform:
    """F(outputs, taps). With one output or one tap nothing can be saved, and it is the direct sum."""
    size = outputs + taps - 1
    if taps == 1:
        return Transform(_identity(size), ((Fraction(1),),) * size, _identity(size))
    if outputs == 1:
        return Transform(_identity(size), _identity(size), ((Fraction(1),) * size,))
    return cook_toom(outputs, taps, interpolation_points(size))


def cook_toom(outputs: int, taps: int, points: Sequence[Fraction]) -> Transform:
    """F(outputs, taps) from its outputs + taps − 2 finite points, and infinity."""
    input_rows, filter_rows, output_columns = [], [], []
    for point in points:
        others = [other for other in points if other != point]
        weight = math.prod(point - other for other in others)
        input_rows.append([*_polynomial_with_roots(others), Fraction(0)])
        filter_rows.append([point**power / weight for power in range(taps)])
        output_columns.append([point**power for power in range(outputs)])
    # At infinity a polynomial's value is its leading coefficient.
    input_rows.append(_polynomial_with_roots(points))
    filter_rows.append(list(_identity(taps)[-1]))
    output_columns.append(list(_identity(outputs)[-1]))

    # One divisor for all of Bᵀ keeps its leading coefficients equal, so kernels can apply it with the scale.
    input_norms = [max(map(_norm_as_power_of_two, input_rows))] * len(input_rows)
    filter_norms = [_norm_as_power_of_two(row) for row in filter_rows]
    compensation = [1 / (b * g) for b, g in zip(input_norms, filter_norms, strict=True)]
    return Transform(
        input=_divide_rows(input_rows, input_norms),
        filter=_divide_rows(filter_rows, filter_norms),
        output=tuple(zip(*_divide_rows(output_columns, compensation), strict=True)),
    )


def reversed_columns(matrix: Matrix) -> Matrix:
    return tuple(row[::-1] for row in matrix)


def _identity(size: int) -> Matrix:
    return tuple(tuple(Fraction(row == column) for column in range(size)) for row in range(size))


def _polynomial_with_roots(roots: Iterable[Fraction]) -> list[Fraction]:
    """Coefficients of Π(x − root), the constant first."""
    coefficients = [Fraction(1)]
    for root in roots:
        padded = [Fraction(0), *coefficients, Fraction(0)]
        coefficients = [lower - root * same for lower, same in itertools.pairwise(padded)]
    return coefficients


def _norm_as_power_of_two(row: Sequence[Fraction]) -> Fraction:
    """The L1 norm, rounded up so that dividing by it rounds nothing."""
    return Fraction(2) ** math.ceil(math.log2(sum(map(abs, row))))


def _divide_rows(rows: Sequence[Sequence[Fraction]], divisors: Sequence[Fraction]) -> Matrix:
    return tuple(tuple(entry / divisor for entry in row) for row, divisor in zip(rows, divisors, strict=True))
