"""The matrix product C = A B, with a block of C in registers. Every convolution's arithmetic ends here.

A's rows may lie anywhere, and their terms come in `taps` stretches of `depth`, so a convolution reads its
windows where they are. Each sum is taken in the same runs on every processor, whatever the blocks.
"""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from graphconv.core.dtypes import DType
from graphconv.nodes.cpu.code import compiling
from graphconv.nodes.cpu.code.compiling import routine
from graphconv.nodes.cpu.code.language import (
    DOUBLE,
    FLOAT,
    WORD_BYTES,
    Type,
    Value,
    Variable,
    Word,
    as_value,
    branches,
    call,
    cases,
    ceil_div,
    constant,
    emit,
    entry,
    intrinsic,
    least,
    load,
    loop,
    most,
    multiply_add,
    pieces,
    prefetch,
    select,
    shuffle,
    store,
    table_of,
    when,
    while_,
)
from graphconv.nodes.cpu.code.records import read
from graphconv.nodes.cpu.layout import CACHE_LINE, FLOAT64, FLOAT_BYTES, LANES, WIDEST_PANEL, itemsize
from graphconv.numerics.summation import LONGEST_RUN

# Each row's address takes a register.
_MOST_ROWS = 8
_PACE_BITS = 16  # of the fraction of a line that is fetched with each term


class Staged(NamedTuple):
    """For a B that has just been made in the cache, and is one run of one panel."""

    fetched: Word = 0  # where the next B will be made from
    lines: Word = 0  # a table with the offsets of its cache lines from there
    line_count: Word = 0
    resumed: Word = 0  # the sums of the run's earlier terms, or 0
    resumed_pitch: Word = 0


class Product(NamedTuple):
    """Steps and pitches count bytes. A term of A lies at a + row offset + tap offset + index · a_step."""

    a: Word
    row_offsets: Word
    rows: Word
    tap_offsets: Word
    taps: Word
    depth: Word
    a_step: Word
    b: Word
    b_pitch: Word  # 0 where B is packed in panels, each dense over (tap, index, column)
    columns: Word  # 4, 8 or a multiple of 16
    c: Word
    c_pitch: Word
    adds: Word = 0  # to what C holds
    ahead: Word = 0  # from B to what is fetched meanwhile, where that is not B's next run
    staged: Staged = Staged()


class Terms(Enum):
    """What A has for each term of a row."""

    SINGLE = auto()  # a float32
    STAGED = auto()  # likewise, but each term is a tap, and the product's `staged` counts
    LANEWISE = auto()  # a float32 for each column, as in a depthwise convolution
    PAIRED = auto()  # two bfloat16, and so has B
    TWINNED = auto()  # two float32, and so has B, which is narrow: each sum takes two lanes


class Multiplier(NamedTuple):
    """The functions for a whole panel, and for what is left over."""

    whole: Word
    last: Word


def panel_columns() -> int:
    """Of each panel of a packed B but the last."""
    return WIDEST_PANEL if compiling.target.lanes == LANES else LANES


def multiplies_pairs() -> bool:
    """Whether the processor takes two products of bfloat16 at once. It counts subnormal values as zeros."""
    return compiling.target.has("avx512bf16")


def multiplier(columns: int, totals: str = DType.FLOAT32, terms: Terms = Terms.SINGLE) -> Multiplier:
    """For B of so many columns, or any whole panels of it. Runs are summed in float32, and added up in C.

    C has the type `totals`.
    """
    return Multiplier(*(_multiply(width, totals, terms) for width in panel_widths(columns)))


def panel_widths(columns: int) -> tuple[int, int]:
    """Of the first panel, and of the last."""
    panel = panel_columns()
    return min(columns, panel), columns % panel or panel


def multiply(multiplier: Multiplier, product: Product) -> None:
    """In native code."""
    table = table_of([*product[:-1], *product.staged])
    for column, width in pieces(product.columns, panel_columns()):
        call(select(width < panel_columns(), multiplier.last, multiplier.whole), table, column)


class _Run(NamedTuple):
    """Some terms of one panel."""

    a: Value
    tap_offsets: Value
    taps: Value
    depth: Value
    b: Value
    c: Value
    adds: Value


@routine
def _multiply(width: int, totals: str, terms: Terms, /, own: Value, column: Value) -> None:
    """One panel."""
    job, longest = read(Product, own), LONGEST_RUN // (2 if terms in (Terms.PAIRED, Terms.TWINNED) else 1)
    run_taps, run_depth = (most(longest // job.depth, 1), ceil_div(job.depth, ceil_div(job.depth, longest)))
    width *= 1 + (terms is Terms.TWINNED)
    is_packed = job.b_pitch.equals(0)
    b_pitch = select(is_packed, width * FLOAT_BYTES, job.b_pitch)
    b = job.b + column * FLOAT_BYTES * select(is_packed, job.taps * job.depth, 1)
    for tap in loop(0, most(job.taps, 1), run_taps):
        for index, depth in pieces(job.depth, run_depth):
            run = _Run(
                a=job.a + index * job.a_step + column * (FLOAT_BYTES * (terms is Terms.LANEWISE)),
                tap_offsets=job.tap_offsets + tap * WORD_BYTES,
                taps=least(job.taps - tap, run_taps),
                depth=depth,
                b=b + (tap * job.depth + index) * b_pitch,
                c=job.c + column * itemsize(totals),
                adds=(job.adds | tap | index).differs(0),
            )
            _all_rows(job, run, b_pitch, width, totals, terms)


def _fetcher(
    job: Product, run: _Run, b_pitch: Value, blocks: Value, width: int, terms: Terms
) -> Callable[[], None]:
    """What it returns is for each term of each block of rows, and spreads the prefetches over all those."""
    if terms is Terms.STAGED:
        steps = most(blocks * job.taps, 1)
        place, pace = Variable(0), least((job.staged.line_count << _PACE_BITS) // steps, 1 << _PACE_BITS)

        def fetch_listed() -> None:
            prefetch(job.staged.fetched + entry(job.staged.lines, place.value >> _PACE_BITS))
            place.value += pace

        return fetch_listed
    if terms is Terms.LANEWISE or width < LANES:  # B is read slowly
        return lambda: None
    ahead = Variable(run.b + select(job.ahead.equals(0), run.taps * run.depth * b_pitch, job.ahead))
    step = least(ceil_div(width * FLOAT_BYTES, blocks), CACHE_LINE)

    def fetch_next() -> None:
        prefetch(ahead.value)
        ahead.value += step

    return fetch_next


def _all_rows(job: Product, run: _Run, b_pitch: Value, width: int, totals: str, terms: Terms) -> None:
    """B's run stays in a near cache while the rows pass by. Meanwhile the next run is fetched from afar."""
    floats = Type("float", min(width, compiling.target.lanes))
    vectors = width // floats.lanes
    most_rows = min((compiling.target.registers - vectors - 1) // vectors, _MOST_ROWS)
    fetch = _fetcher(job, run, b_pitch, ceil_div(job.rows, most_rows), width, terms)
    done = Variable(0)
    with while_(lambda: done.value < job.rows):
        row = done.value
        left = job.rows - row
        # The last two blocks share what is left, as one of few rows would wait for its own sums.
        taken = select(left >= 2 * most_rows, most_rows, select(left > most_rows, (left + 1) >> 1, left))
        for rows in cases(taken, range(1, most_rows + 1)):
            starts = [run.a + entry(job.row_offsets, row + index) for index in range(rows)]
            sums = [[Variable(constant(floats, 0)) for _ in range(vectors)] for _ in starts]
            if terms is Terms.STAGED:
                _resume(sums, job.staged, row)
            for offset, b in _each_term(job, run, b_pitch, terms):
                _add_products(sums, [start + offset for start in starts], b, terms)
                fetch()
            for adds in branches(run.adds):
                for index, own in enumerate(sums):
                    values = [each.value for each in own]
                    values = _twins_added(values) if terms is Terms.TWINNED else values
                    _store_row(run.c + (row + index) * job.c_pitch, values, totals, adds)
        done.value = row + taken


def _each_term(job: Product, run: _Run, b_pitch: Value, terms: Terms) -> Iterator[tuple[Value, Value]]:
    """Its offset in a row of A, and its row of B."""
    if terms is Terms.STAGED:
        b = Variable(run.b)
        for place in loop(run.tap_offsets, run.tap_offsets + run.taps * WORD_BYTES, WORD_BYTES):
            yield load(place), b.value
            b.value += b_pitch
        return
    tap_bytes = run.depth * b_pitch
    for tap in loop(0, run.taps):
        offset, first = Variable(entry(run.tap_offsets, tap)), run.b + tap * tap_bytes
        for row in loop(first, first + tap_bytes, b_pitch):
            yield offset.value, row
            offset.value += job.a_step


def _resume(sums: list[list[Variable]], staged: Staged, row: Value) -> None:
    floats = sums[0][0].value.type
    with when(staged.resumed.differs(0)):
        for index, own in enumerate(sums):
            first = staged.resumed + (row + index) * staged.resumed_pitch
            for place, total in enumerate(own):
                total.value = load(first + place * floats.lanes * FLOAT_BYTES, floats)


def _add_products(sums: list[list[Variable]], rows: list[Value], b: Value, terms: Terms) -> None:
    floats = sums[0][0].value.type
    offsets = [index * floats.lanes * FLOAT_BYTES for index in range(len(sums[0]))]
    factors = [load(b + offset, floats) for offset in offsets]
    for own, a in zip(sums, rows, strict=True):
        shared = as_value(load(a, FLOAT), floats)
        if terms is Terms.TWINNED:
            twins = as_value(load(a, DOUBLE), Type("double", floats.lanes // 2))
            shared = emit(floats, f"bitcast {twins} to {floats}")
        for total, factor, offset in zip(own, factors, offsets, strict=True):
            term = load(a + offset, floats) if terms is Terms.LANEWISE else shared
            total.value = (_add_pairs if terms is Terms.PAIRED else multiply_add)(term, factor, total.value)


def _add_pairs(left: Value, right: Value, addend: Value) -> Value:
    pairs = Type("bfloat", 2 * addend.type.lanes)
    operands = (emit(pairs, f"bitcast {each} to {pairs}") for each in (left, right))
    total: Value = intrinsic(
        f"x86.avx512bf16.dpbf16ps.{32 * addend.type.lanes}", addend.type, addend, *operands
    )
    return total


def _twins_added(sums: list[Value]) -> list[Value]:
    lanes = sums[0].type.lanes
    return [
        shuffle(each, each, range(0, lanes, 2)) + shuffle(each, each, range(1, lanes, 2)) for each in sums
    ]


def _store_row(address: Value, sums: list[Value], totals: str, adds: bool) -> None:
    for index, value in enumerate(sums):
        if totals != DType.FLOAT32:
            value = value.cast("fpext", "double") if totals == FLOAT64 else value.cast("fptosi", "i32")
        place = address + index * value.type.lanes * itemsize(totals)
        store(place, value + load(place, value.type) if adds else value)
