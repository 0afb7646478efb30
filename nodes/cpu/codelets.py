"""Straight-line code for each one-axis Winograd matrix, generated from its exact entries.

One routine holds every matrix and picks one by number, so no tile size needs a compile of its own.
Zeros cost nothing, and the points ±p share their even and odd sums, which halves the work.
"""

import functools
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

from numba import types

from graphconv.nodes.cpu.compiling import primitive, routine
from graphconv.nodes.cpu.conversions import constant_like
from graphconv.nodes.cpu.layout import VECTOR_BYTES
from graphconv.nodes.cpu.vectors import (
    INTEGER,
    emit_addresses,
    emit_load,
    emit_multiply_add,
    emit_store,
    emit_switch,
)
from graphconv.winograd.matrices import Matrix, Transform, transform

LARGEST_TRANSFORM = 8

_Line = Sequence[Fraction]


@functools.cache
def _matrix_numbers() -> dict[Matrix, int]:
    shapes = [(1, 1)] + [
        (outputs, size + 1 - outputs)
        for size in range(3, LARGEST_TRANSFORM + 1)
        for outputs in range(2, size)
    ]
    matrices = (
        getattr(transform(*shape), role) for role in ("input", "filter", "output") for shape in shapes
    )
    return {matrix: number for number, matrix in enumerate(dict.fromkeys(matrices))}


def codelet_number(role: str, axis: Transform) -> int:
    return _matrix_numbers()[getattr(axis, role)]


def _mirrored_pairs(lines: Sequence[_Line]) -> Iterator[tuple[int, int]]:
    """Neighbouring rows, or columns, that differ only in some of their signs."""
    index = 0
    while index + 1 < len(lines):
        pairs = [(a, b) for a, b in zip(lines[index], lines[index + 1], strict=True) if a or b]
        if all(abs(a) == abs(b) for a, b in pairs) and {a == b for a, b in pairs} == {True, False}:
            yield index, index + 1
            index += 1
        index += 1


def _emit_sum(builder: Any, weights: _Line, values: Sequence[Any]) -> Any:
    # A weight of one needs no multiplication, so it makes the best start.
    terms = sorted(
        ((weight, value) for weight, value in zip(weights, values, strict=True) if weight),
        key=lambda term: term[0] != 1,
    )
    (weight, total), *rest = terms
    if weight != 1:
        total = builder.fmul(total, constant_like(total, float(weight)))
    for weight, value in rest:
        total = emit_multiply_add(builder, value, constant_like(value, float(weight)), total)
    return total


def _emit_product(builder: Any, matrix: Matrix, values: list[Any]) -> list[Any]:
    rows = [list(row) for row in matrix]
    results = {}
    for first, second in _mirrored_pairs(rows):
        pairs = list(zip(rows[first], rows[second], strict=True))
        even = _emit_sum(builder, [(a + b) / 2 for a, b in pairs], values)
        odd = _emit_sum(builder, [(a - b) / 2 for a, b in pairs], values)
        results[first], results[second] = builder.fadd(even, odd), builder.fsub(even, odd)
    if not results:
        for first, second in _mirrored_pairs(list(zip(*matrix, strict=True))):
            left, right = values[first], values[second]
            values[first], values[second] = builder.fadd(left, right), builder.fsub(left, right)
            for row in rows:
                row[first], row[second] = (row[first] + row[second]) / 2, (row[first] - row[second]) / 2
    return [
        results[index] if index in results else _emit_sum(builder, row, values)
        for index, row in enumerate(rows)
    ]


@primitive(types.void, *[INTEGER] * 6)
def _apply_to_vector(
    builder: Any, number: Any, source: Any, source_step: Any, target: Any, target_step: Any, offset: Any
) -> None:
    sources = emit_addresses(builder, builder.add(source, offset), source_step, LARGEST_TRANSFORM)
    targets = emit_addresses(builder, builder.add(target, offset), target_step, LARGEST_TRANSFORM)

    def case(matrix: Matrix) -> None:
        values = [emit_load(builder, address) for address in sources[: len(matrix[0])]]
        for address, result in zip(targets, _emit_product(builder, matrix, values), strict=False):
            emit_store(builder, address, result)

    emit_switch(builder, number, [functools.partial(case, matrix) for matrix in _matrix_numbers()])


@routine(*[INTEGER] * 9)
def apply_matrix(
    number: int,
    source: int,
    source_step: int,
    target: int,
    target_step: int,
    vectors: int,
    lines: int,
    source_line_step: int,
    target_line_step: int,
) -> None:
    """target[row] = Σ matrix[row, column] · source[column], each a run of `vectors`, on each of `lines`.

    All of a vector's sources are read before its targets are written, so the two may be the same.
    """
    for line in range(lines):
        source_line, target_line = source + line * source_line_step, target + line * target_line_step
        for vector in range(vectors):
            _apply_to_vector(
                number, source_line, source_step, target_line, target_step, vector * VECTOR_BYTES
            )
