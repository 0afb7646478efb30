"""An expression over a block of rows and columns, between tensors of any types and strides.

It is all of an elementwise node, a convolution's epilogue and prologue, and every copy.
"""

from collections.abc import Sequence
from typing import NamedTuple

from graphconv.core.dtypes import DType
from graphconv.ir.expressions import IDENTITY, Expression
from graphconv.nodes.cpu.code import compiling
from graphconv.nodes.cpu.code.compiling import routine
from graphconv.nodes.cpu.code.elements import Access, Spacing, converted, spread
from graphconv.nodes.cpu.code.language import (
    Value,
    Word,
    as_value,
    branches,
    call,
    entry,
    least,
    load,
    loop,
    pieces,
    prefetch,
    select,
    shuffle,
    stack,
    table_of,
    vectors,
)
from graphconv.nodes.cpu.code.printer import length_of, numbers_of, printer
from graphconv.nodes.cpu.code.records import read, size_of
from graphconv.nodes.cpu.layout import CACHE_LINE, FLOAT_BYTES, LANES, itemsize

_SQUARE = 8
# A tensor that lies across the block is transposed on the stack, so many rows and columns at a time.
_TURNED_ROWS, _TURNED_COLUMNS = 64, LANES
_MOST_TURNED = 4
_PREFETCHED_ROWS = 32
_LONG_FORMULA = 20


class Lay(NamedTuple):
    """How a tensor lies in a block. Steps count bytes."""

    dtype: str
    row_step: int
    column_step: int

    @property
    def access(self) -> Access:
        return Access.of(self.dtype, self.column_step)

    @property
    def is_across(self) -> bool:
        """Whether it is dense from row to row and not along them, and float32 can hold its values."""
        is_held = self.dtype not in (DType.INT32, DType.INT64) and self.row_step == itemsize(self.dtype)
        return is_held and self.access.spacing is Spacing.SPREAD


class BlockMap(NamedTuple):
    function: Word
    steps: Word  # of the result, and then of each operand
    numbers: Word = 0
    parts: Word = 0  # the maps that it calls


class _Steps(NamedTuple):
    row: Word
    column: Word


_TURNED = Lay(DType.FLOAT32, _TURNED_COLUMNS * FLOAT_BYTES, FLOAT_BYTES)


def block_map(expression: Expression, result: Lay, *operands: Lay) -> BlockMap:
    tensors = result, *operands
    steps = [_Steps(*tensor[1:]) for tensor in tensors]
    across = [index for index, tensor in enumerate(tensors) if tensor.is_across][:_MOST_TURNED]
    if not expression and any(tensor.dtype in (DType.INT32, DType.INT64) for tensor in tensors):
        across = []
    if not across:
        return _plain_map(expression, tensors)
    if not expression and len(across) == 1 and tensors[1 - across[0]].access.spacing is Spacing.DENSE:
        return BlockMap(_transpose(result.dtype, operands[0].dtype, result.is_across), steps)
    inner = _plain_map(
        expression, [_TURNED if index in across else each for index, each in enumerate(tensors)]
    )
    turns = [
        block_map(IDENTITY, _TURNED, tensors[index]) if index else block_map(IDENTITY, result, _TURNED)
        for index in across
    ]
    return BlockMap(_turning(len(tensors), tuple(across)), steps, parts=[inner, *turns])


def run_map(block_map: Value, addresses: Value, rows: Word, columns: Word) -> None:
    """In native code. `addresses` is a table: the result's first element, and then each operand's."""
    call(load(block_map), block_map, addresses, rows, columns)


def _plain_map(expression: Expression, tensors: Sequence[Lay]) -> BlockMap:
    function = _map(expression.structure, tuple(tensor.access for tensor in tensors))
    return BlockMap(function, [_Steps(*tensor[1:]) for tensor in tensors], numbers_of(expression))


def _tensors(job: BlockMap, addresses: Value, count: int) -> list[tuple[Value, _Steps]]:
    return [(entry(addresses, index), read(_Steps, job.steps, index)) for index in range(count)]


@routine
def _map(
    expression: Expression,
    accesses: tuple[Access, ...],
    /,
    own: Value,
    addresses: Value,
    rows: Value,
    columns: Value,
) -> None:
    job, lanes = read(BlockMap, own), compiling.target.lanes
    tensors = _tensors(job, addresses, len(accesses))
    # A long formula waits for its own results, unless two vectors pass through it side by side.
    is_doubled = length_of(expression) > _LONG_FORMULA and all(
        each.spacing is not Spacing.SPREAD for each in accesses
    )
    printers = {
        width: printer(expression, job.numbers, width) for width in (lanes, *[2 * lanes] * is_doubled)
    }
    steps = [access.step(each.column) for access, (_, each) in zip(accesses, tensors, strict=True)]
    # An epilogue's result and further operands come from memory, and the next block tends to follow this one.
    aheads = {
        index: least(rows, _PREFETCHED_ROWS) * tensors[index][1].row
        for index, access in enumerate(accesses)
        if index != 1 and access.spacing is Spacing.DENSE
    }

    def move(starts: list[Value], column: Value, width: int, count: Value | None = None) -> None:
        (result, target, target_step), *operands = (
            (access, start + column * step, step)
            for access, start, step in zip(accesses, starts, steps, strict=True)
        )
        for index, ahead in aheads.items():
            for offset in range(0, width * itemsize(accesses[index].dtype), CACHE_LINE):
                prefetch(starts[index] + ahead + column * steps[index] + offset)
        if expression:
            values = [access.read(address, step, width, count) for access, address, step in operands]
            result.write(target, target_step, printers[width](values), count)
        else:
            source, address, step = operands[0]
            value = source.load(address, step, width, count)
            result.store(target, target_step, converted(value, source.dtype, result.dtype), count)

    for row in loop(0, rows):
        starts, done = [address + row * each.row for address, each in tensors], as_value(0)
        if is_doubled:
            done = columns - columns % (2 * lanes)
            for column in loop(0, done, 2 * lanes):
                move(starts, column, 2 * lanes)
        for column, count in vectors(columns - done, lanes):
            move(starts, done + column, lanes, count)


@routine
def _transpose(
    result: str,
    source: str,
    result_is_across: bool,
    /,
    own: Value,
    addresses: Value,
    rows: Value,
    columns: Value,
) -> None:
    """A copy, of which one side lies across the block. That side's lines are walked a few at a time."""
    (y, y_steps), (x, x_steps) = _tensors(read(BlockMap, own), addresses, 2)
    x_step, y_step = (x_steps.row, y_steps.column) if result_is_across else (x_steps.column, y_steps.row)

    def turn(row: Value, column: Value, size: int, counts: tuple[Value, Value] | None = None) -> None:
        lines, length = (None, None) if counts is None else counts if result_is_across else counts[::-1]
        sources = spread(x + row * x_steps.row + column * x_steps.column, x_step, size, lines)
        targets = spread(y + row * y_steps.row + column * y_steps.column, y_step, size, length)
        for each in sources if counts is None and not result_is_across else ():
            prefetch(each + 2 * CACHE_LINE)  # the hardware follows only a few lines at once
        square = _transposed([Access(source).read(each, 0, size, length) for each in sources])
        for address, line in reversed(list(zip(targets, square, strict=True))):
            Access(result).write(address, 0, line, lines)

    # Wide squares first, in a loop of their own, and then small ones for the two edges that those leave.
    size = compiling.target.lanes
    wide_rows, wide_columns = (each - each % size if size > _SQUARE else 0 for each in (rows, columns))
    for first_row, some_rows in pieces(wide_rows, _TURNED_ROWS) if size > _SQUARE else ():
        for column in loop(0, wide_columns, size):
            for row in loop(first_row, first_row + some_rows, size):
                turn(row, column, size)
    for edge in loop(0, 2):
        top, bottom = select(edge > 0, as_value(wide_rows), 0), select(edge > 0, rows, wide_rows)
        left = select(edge > 0, 0, as_value(wide_columns))
        for first_row, some_rows in pieces(bottom - top, _TURNED_ROWS):
            for column, width in pieces(columns - left, _SQUARE):
                for place, height in pieces(some_rows, _SQUARE):
                    for is_whole in branches((height + width).equals(2 * _SQUARE)):
                        turn(
                            top + first_row + place,
                            left + column,
                            _SQUARE,
                            None if is_whole else (height, width),
                        )


def _transposed(lines: list[Value]) -> list[Value]:
    """In rounds of shuffles that x86 has single instructions for. Two stay within fours of lanes."""
    size = len(lines)
    for distance in (1 << bit for bit in range(size.bit_length() - 1)):
        if distance == 1:
            lanes, shift = [lane // 4 * 4 + lane % 4 // 2 + lane % 2 * size for lane in range(size)], 2
        else:
            lanes, shift = (
                [lane + (size - distance) * bool(lane & distance) for lane in range(size)],
                distance,
            )
        lines = [
            shuffle(
                lines[index & ~distance],
                lines[index | distance],
                [lane + shift * bool(index & distance) for lane in lanes],
            )
            for index in range(size)
        ]
    return [lines[first + index] for first in range(0, size, 4) for index in (0, 2, 1, 3)]


@routine
def _turning(
    count: int, across: tuple[int, ...], /, own: Value, addresses: Value, rows: Value, columns: Value
) -> None:
    job = read(BlockMap, own)
    tensors = _tensors(job, addresses, count)
    turned = {index: stack(_TURNED_ROWS * _TURNED.row_step) for index in across}
    turns = {index: job.parts + part * size_of(BlockMap) for part, index in enumerate(across, start=1)}
    for column, width in pieces(columns, _TURNED_COLUMNS):
        for row, height in pieces(rows, _TURNED_ROWS):
            corners = [address + row * steps.row + column * steps.column for address, steps in tensors]
            for index in filter(None, across):
                run_map(turns[index], table_of([turned[index], corners[index]]), height, width)
            run_map(job.parts, table_of([turned.get(*each) for each in enumerate(corners)]), height, width)
            if 0 in across:
                run_map(turns[0], table_of([corners[0], turned[0]]), height, width)
