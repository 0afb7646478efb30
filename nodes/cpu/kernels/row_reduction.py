"""Reductions. A row, or a vector of rows that lie side by side, passes through every stage while in cache.

Sums are kept in float64. A vector has as many lanes on every processor, so all add in the same order.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphconv.core.dtypes import DType
from graphconv.ir.expressions import Expression
from graphconv.ir.reducers import Reducer
from graphconv.nodes.cpu.code.compiling import routine
from graphconv.nodes.cpu.code.elements import Access, Spacing, converted
from graphconv.nodes.cpu.code.language import (
    Type,
    Value,
    Variable,
    Word,
    as_value,
    constant,
    entry,
    first_lanes,
    halves,
    lane_numbers,
    least,
    loop,
    prefetch,
    select,
    sum_of_lanes,
    vectors,
    while_,
)
from graphconv.nodes.cpu.code.printer import numbers_of, printer
from graphconv.nodes.cpu.code.records import Call, read
from graphconv.nodes.cpu.layout import LANES
from graphconv.nodes.pointwise.elementwise import Axis
from graphconv.nodes.reductions.row_reduction import RowReduction

_FLOATS = Type("float", LANES)
_AHEAD_BYTES = 4096  # the hardware's own prefetching stops at the end of each page


class _Nest(NamedTuple):
    """Axes with the fastest first."""

    axes: Word
    sizes: Word
    steps: Word  # for each axis, of each tensor


class _Job(NamedTuple):
    buffers: Word  # the operands, and then y
    outer: _Nest
    inner: _Nest
    length: Word
    numbers: Word  # a table for each expression


class _Form(NamedTuple):
    """What is compiled in."""

    accesses: tuple[Access, ...]
    reducers: tuple[Reducer, ...]
    expressions: tuple[Expression, ...]  # each stage's, and then the result's
    side_by_side: bool
    writes_rows: bool


def call(node: RowReduction) -> Call:
    rows, tensors = node.rows, (*node.operands, node.y)

    def steps(axis: Axis) -> tuple[int, ...]:
        return tuple(
            step * each.spec.dtype.itemsize for step, each in zip(axis.strides[1:], tensors, strict=True)
        )

    outer, inner = (
        _Nest(len(axes), [axis.size for axis in axes], list(map(steps, axes)))
        for axes in (rows.outer, rows.inner)
    )
    expressions = *(stage.expression for stage in node.stages), node.expression
    form = _Form(
        tuple(
            Access.of(each.spec.dtype, step) for each, step in zip(tensors, steps(rows.fastest), strict=True)
        ),
        tuple(stage.reducer for stage in node.stages),
        tuple(each.structure for each in expressions),
        rows.side_by_side,
        node.writes_rows,
    )
    job = _Job(list(tensors), outer, inner, rows.length, list(map(numbers_of, expressions)))
    return Call(_reduce(form), job, grain=LANES if rows.side_by_side else 1)


class _Sum:
    def __init__(self, divisor: Word) -> None:
        self._divisor, self._total = divisor, Variable(constant(_FLOATS.of("double"), 0))

    def take(self, values: Value, places: Value, exists: Value | None) -> None:
        self._total.value += (values if exists is None else select(exists, values, 0)).cast("fpext", "double")

    def result(self, *, joins_lanes: bool) -> Value:
        total = sum_of_lanes(self._total.value) if joins_lanes else self._total.value
        return as_value((total / self._divisor).cast("fptrunc", "float"), _FLOATS)


class _Extreme:
    """The first NaN wins, and else the first of the largest."""

    def __init__(self, reducer: Reducer) -> None:
        self._sign = -1 if reducer in (Reducer.AMIN, Reducer.ARGMIN) else 1
        self._finds_index = reducer.finds_index
        self._best, self._place = (
            Variable(constant(_FLOATS, -math.inf)),
            Variable(constant(_FLOATS.of("i32"), 0)),
        )

    def take(self, values: Value, places: Value, exists: Value | None) -> None:
        values = values * self._sign
        wins = _beats(values, self._best.value)
        wins = wins if exists is None else wins & exists
        self._best.value = select(wins, values, self._best.value)
        self._place.value = select(wins, places, self._place.value)

    def result(self, *, joins_lanes: bool) -> Value:
        best, place = self._best.value, self._place.value
        while joins_lanes and best.type.lanes > 1:
            (one, other), (own, others) = halves(best), halves(place)
            wins = _beats(one, other) | (_beats(other, one) ^ 1) & (own < others)
            best, place = select(wins, one, other), select(wins, own, others)
        found = place if self._finds_index else best * self._sign
        return as_value(found.lane(0) if joins_lanes else found, _FLOATS)


def _beats(values: Value, best: Value) -> Value:
    return (values > best) | values.differs(values) & best.equals(best)


def _moved(corners: Sequence[Value], nest: _Nest, index: Value, first_axis: int) -> list[Value]:
    """Each tensor's address at a place in the nest, which counts from that axis on."""
    rest, addresses = Variable(index), [Variable(corner) for corner in corners]
    for axis in loop(first_axis, nest.axes):
        rest.value, place = divmod(rest.value, entry(nest.sizes, axis))
        for tensor, address in enumerate(addresses):
            address.value += place * entry(nest.steps, axis * len(corners) + tensor)
    return [address.value for address in addresses]


@routine
def _reduce(form: _Form, /, own: Value, addresses: Value, start: Value, count: Value) -> None:
    job, tensors = read(_Job, own), range(len(form.accesses))
    bases = [entry(addresses, entry(job.buffers, index)) for index in tensors]
    across, along = ([entry(nest.steps, index) for index in tensors] for nest in (job.outer, job.inner))
    steps = [
        access.step(step)
        for access, step in zip(form.accesses, across if form.side_by_side else along, strict=True)
    ]
    printers = [
        printer(each, entry(job.numbers, index), LANES) for index, each in enumerate(form.expressions)
    ]
    line_length = entry(job.inner.sizes, 0)
    height = entry(job.outer.sizes, 0)

    def walk(corners: list[Value], rows: Value | None) -> Iterator[tuple[list[Value], Value, Value | None]]:
        """Each vector's addresses, its places in the rows, and its count."""
        for line in loop(0, job.length // line_length):
            starts = _moved(corners, job.inner, line, 1)
            places = (
                ((each, rows) for each in loop(0, line_length))
                if form.side_by_side
                else vectors(line_length, LANES)
            )
            for place, some in places:
                numbers = lane_numbers([0] * LANES if form.side_by_side else range(LANES)) + place.cast(
                    "trunc", "i32"
                )
                yield [each + place * step for each, step in zip(starts, along, strict=True)], numbers, some

    def evaluated(totals: list[Value], at: list[Value], some: Value | None) -> Value:
        used = form.expressions[len(totals)].used_operands
        operands = [
            access.read(at[index], steps[index], LANES, some) if index in used else constant(_FLOATS, 0)
            for index, access in enumerate(form.accesses[:-1])
        ]
        return printers[len(totals)]([*operands, *totals])

    def write(address: Value, values: Value, some: Value | None) -> None:
        result = form.accesses[-1]
        source = DType.FLOAT32 if values.type.is_float else DType.INT32
        result.store(address, steps[-1], converted(values, source, result.dtype), some)

    def fetched(address: Value, place: Value, row: Value) -> Value:
        """Rows that lie side by side fetch the next plane, and if it is dense do so from end to end."""
        if not form.side_by_side:
            return address + _AHEAD_BYTES
        in_order = row * steps[0] * (line_length - 1) + place * (LANES * steps[0] - along[0])
        ahead = line_length * along[0] + select(along[0].equals(height * steps[0]), in_order, 0)
        return address + select(job.outer.axes > 1, ahead, 0)

    def reduce(corners: list[Value], rows: Value | None, row: Value) -> None:
        totals: list[Value] = []
        for reducer in form.reducers:
            divisor = job.length.cast("sitofp", "double") if reducer is Reducer.MEAN else 1
            found = _Sum(divisor) if reducer in (Reducer.SUM, Reducer.MEAN) else _Extreme(reducer)
            for at, places, some in walk(corners, rows):
                if not totals and form.accesses[0].spacing is Spacing.DENSE:
                    prefetch(fetched(at[0], places.lane(0).cast("zext", "i64"), row))
                exists = None if some is None or form.side_by_side else first_lanes(some, LANES)
                found.take(evaluated(totals, at, some), places, exists)
            totals.append(found.result(joins_lanes=not form.side_by_side))
        if form.writes_rows:
            for at, _, some in walk(corners, rows):
                write(at[-1], evaluated(totals, at, some), some)
        else:
            some = rows if form.side_by_side else as_value(1)
            write(corners[-1], evaluated(totals, corners, some), some)

    done, end = Variable(start), start + count
    with while_(lambda: done.value < end):
        corners, rows = (
            _moved(bases, job.outer, done.value, 0),
            least(height - done.value % height, end - done.value),
        )
        for row, some in (
            vectors(rows, LANES) if form.side_by_side else ((each, None) for each in loop(0, rows))
        ):
            reduce(
                [corner + row * step for corner, step in zip(corners, across, strict=True)],
                some,
                done.value % height + row,
            )
        done.value += rows
