"""A transform's matrix as two sparser ones, which take up to half the operations to apply.

The rows for the points p and −p are E + O and E − O, where E and O share no column. So E and O are
formed once, and each sum starts from a term that needs no multiplication wherever there is one.
"""

from fractions import Fraction
from typing import NamedTuple

from graphconv.numerics.winograd.matrices import Matrix, Transform, reversed_columns


class Factors(NamedTuple):
    """The matrix is gain · second · first."""

    gain: Fraction
    first: Matrix
    second: Matrix


def factors(transform: Transform, role: str) -> Factors:
    """Of the matrix that has `role`."""
    matrix: Matrix = getattr(transform, role)
    is_last = role in ("output", "filter_gradient")
    if transform.original:
        gain, first, second = factors(transform.original, role)
        return (
            Factors(gain, first, second[::-1]) if is_last else Factors(gain, reversed_columns(first), second)
        )
    if is_last:  # here it is the columns that belong to the points
        halves, butterflies = _split_pairs(_transposed(matrix))
        return Factors(Fraction(1), _transposed(butterflies), _transposed(halves))
    gain = _leading(matrix[0]) if role == "input" else Fraction(1)
    return Factors(gain, *_split_pairs(tuple(tuple(entry / gain for entry in row) for row in matrix)))


def _split_pairs(matrix: Matrix) -> tuple[Matrix, Matrix]:
    halves = [list(row) for row in matrix]
    butterflies = [[Fraction(row == column) for column in range(len(matrix))] for row in range(len(matrix))]
    for index in range(len(matrix) - 1):
        plus, minus = matrix[index : index + 2]
        even = [(a + b) / 2 for a, b in zip(plus, minus, strict=True)]
        odd = [(a - b) / 2 for a, b in zip(plus, minus, strict=True)]
        if any(even) and any(odd) and not any(e * o for e, o in zip(even, odd, strict=True)):
            even_factor, odd_factor = _leading(even), _leading(odd)
            halves[index : index + 2] = [e / even_factor for e in even], [o / odd_factor for o in odd]
            butterflies[index][index : index + 2] = even_factor, odd_factor
            butterflies[index + 1][index : index + 2] = even_factor, -odd_factor
    return tuple(map(tuple, halves)), tuple(map(tuple, butterflies))


def _leading(row: tuple[Fraction, ...] | list[Fraction]) -> Fraction:
    return next(entry for entry in reversed(row) if entry)


def _transposed(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))
