"""Maps from a few rows of values to a few others: Winograd's transforms, above all.

A transform is straight-line code from its matrices' exact entries, so zeros cost nothing.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from graphconv.core.dtypes import DType
from graphconv.nodes.cpu.code import compiling
from graphconv.nodes.cpu.code.compiling import routine
from graphconv.nodes.cpu.code.elements import rounded, stored_type
from graphconv.nodes.cpu.code.language import (
    Type,
    Value,
    Variable,
    Word,
    call,
    dot,
    load,
    loop,
    multiply_add,
    nest,
    prefetch,
    shuffle,
    stack,
    store,
)
from graphconv.nodes.cpu.code.records import read
from graphconv.nodes.cpu.layout import FLOAT64, FLOAT_BYTES, LANES, itemsize
from graphconv.numerics.winograd.domains import Domain
from graphconv.numerics.winograd.factoring import Factors, factors
from graphconv.numerics.winograd.matrices import Transform

_NARROWEST = 4


class _Transform(NamedTuple):
    function: Word
    source_steps: tuple[Word, Word, Word]
    target_steps: tuple[Word, Word, Word]
    source_ahead: Word
    target_ahead: Word


class _Sum(NamedTuple):
    function: Word
    parts: Word
    part_step: Word


def transformer(
    axes: Sequence[Transform],
    role: str,
    source_steps: Sequence[int],
    target_steps: Sequence[int],
    lanes: int = LANES,
    ahead: tuple[int, int] = (0, 0),
    domain: Domain = Domain.FP32,
) -> list[tuple[Word, ...]]:
    """The matrices of `role` along three axes, with steps in bytes. Rows are whole multiples of `lanes`.

    It prefetches what lies `ahead` of its source and of its target: there are too many rows for the
    hardware to follow.
    """
    kept = [index for index, axis in enumerate(axes) if axis.size > 1]
    lanes = min(lanes, compiling.target.lanes)
    function = _transform(tuple(axes[index] for index in kept), role, lanes, tuple(map(bool, ahead)), domain)
    steps = ((*(own[index] for index in kept), 0, 0, 0)[:3] for own in (source_steps, target_steps))
    return [(function, *steps, *ahead)]


def adder(totals: str, parts: int, part_step: int) -> list[tuple[Word, ...]]:
    """Adds up rows of float64 or int32, in order. It gives float32 or int32."""
    return [_Sum(_add_parts(totals), parts, part_step)]


def pairer(row_step: int) -> list[tuple[Word, ...]]:
    """Makes one row of pairs from two rows of float32 that hold bfloat16 values."""
    return [_Sum(_pair(), 2, row_step)]


def twinner(row_step: int) -> list[tuple[Word, ...]]:
    """Interleaves two rows of float32."""
    return [_Sum(_twin(), 2, row_step)]


def apply(linear_map: Value, source: Value, target: Value, values: Word) -> None:
    """In native code, for any of these."""
    call(load(linear_map), linear_map, source, target, values)


@routine
def _transform(
    axes: tuple[Transform, ...],
    role: str,
    lanes: int,
    prefetches: tuple[bool, bool],
    domain: Domain,
    /,
    own: Value,
    source: Value,
    target: Value,
    values: Value,
) -> None:
    """One axis after another, the last first. Between two, the vectors lie on the stack."""
    job, floats, matrices = (
        read(_Transform, own),
        Type("float", lanes),
        [factors(axis, role) for axis in axes],
    )
    shape, vector_bytes = [len(matrix.first[0]) for matrix in matrices], lanes * FLOAT_BYTES

    def taken(address: Value, axis: int) -> Value:
        value = load(address, floats)
        return _as_product(value, domain) if role == "output" and axis == len(axes) - 1 else value

    def put(address: Value, value: Value, axis: int) -> None:
        store(address, value if axis or role == "output" else _as_operand(value, domain))

    for offset in loop(0, values * FLOAT_BYTES, vector_bytes):
        if not axes:
            put(target + offset, taken(source + offset, -1), 0)
        old, old_steps = source + offset, list(job.source_steps[: len(axes)])
        for axis, matrix in reversed(list(enumerate(matrices))):
            columns, shape[axis] = shape[axis], len(matrix.second)
            new, new_steps = target + offset, list(job.target_steps[: len(axes)])
            if axis:
                new = stack(math.prod(shape) * vector_bytes)
                new_steps = [math.prod(shape[later + 1 :]) * vector_bytes for later in range(len(axes))]
            for others in nest([*shape[:axis], *shape[axis + 1 :]]):
                place = *others[:axis], 0, *others[axis:]
                first, result = old + dot(place, old_steps), new + dot(place, new_steps)
                line = [taken(first + index * old_steps[axis], axis) for index in range(columns)]
                for index in range(columns * (prefetches[0] and axis == len(axes) - 1)):
                    prefetch(first + job.source_ahead + index * old_steps[axis])
                for index, value in enumerate(_product(matrix, line)):
                    if prefetches[1] and not axis:
                        prefetch(result + job.target_ahead + index * new_steps[axis])
                    put(result + index * new_steps[axis], value, axis)
            old, old_steps = new, new_steps


def _as_operand(value: Value, domain: Domain) -> Value:
    if not domain.is_scaled:
        return value
    high = rounded(DType.FLOAT16, value)
    return high + rounded(DType.FLOAT16, value - high) if domain is Domain.SPLIT else high


def _as_product(value: Value, domain: Domain) -> Value:
    if domain.product_dtype is DType.FLOAT32:
        return value
    return rounded(domain.product_dtype, value * domain.gemm_factor) * (1 / domain.gemm_factor)


def _product(matrix: Factors, values: Sequence[Value]) -> list[Value]:
    middle = [_sum(row, values) for row in matrix.first]
    return [_sum([matrix.gain * weight for weight in row], middle) for row in matrix.second]


def _sum(weights: Sequence[Fraction], values: Sequence[Value]) -> Value:
    # A weight of one needs no multiplication, so it makes the best start.
    terms = [(float(weight), value) for weight, value in zip(weights, values, strict=True) if weight]
    (weight, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if weight == 1 else total * weight
    for weight, value in rest:
        total = multiply_add(value, weight, total)
    return total


@routine
def _add_parts(totals: str, /, own: Value, source: Value, target: Value, values: Value) -> None:
    job, vector = read(_Sum, own), Type(stored_type(totals).element, _NARROWEST)
    for index in loop(0, values, _NARROWEST):
        first = source + index * itemsize(totals)
        total = Variable(load(first, vector))
        for part in loop(1, job.parts):
            total.value += load(first + part * job.part_step, vector)
        result = total.value.cast("fptrunc", "float") if totals == FLOAT64 else total.value
        store(target + index * FLOAT_BYTES, result)


@routine
def _pair(own: Value, source: Value, target: Value, values: Value) -> None:
    job, bits = read(_Sum, own), Type("i32", _NARROWEST)
    for offset in loop(0, values * FLOAT_BYTES, _NARROWEST * FLOAT_BYTES):
        store(
            target + offset, load(source + offset, bits) >> 16 | load(source + job.part_step + offset, bits)
        )


@routine
def _twin(own: Value, source: Value, target: Value, values: Value) -> None:
    job, floats = read(_Sum, own), Type("float", _NARROWEST)
    lanes = [lane + row * _NARROWEST for lane in range(_NARROWEST) for row in (0, 1)]
    for offset in loop(0, values * FLOAT_BYTES, _NARROWEST * FLOAT_BYTES):
        first, second = (load(source + offset + each, floats) for each in (0, job.part_step))
        store(target + 2 * offset, shuffle(first, second, lanes))
