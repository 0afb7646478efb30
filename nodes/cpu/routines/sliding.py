"""A depthwise convolution's sums, a few points of a line at a time.

Each value that it loads serves all of those points whose windows hold it.
"""

from typing import NamedTuple

from graphconv.core.sizes import round_up
from graphconv.nodes.cpu.code import compiling
from graphconv.nodes.cpu.code.compiling import routine
from graphconv.nodes.cpu.code.language import (
    WORD_BYTES,
    Type,
    Value,
    Variable,
    Word,
    call,
    constant,
    entry,
    lane_numbers,
    least,
    load,
    loop,
    multiply_add,
    pieces,
    select,
    stack,
    store,
    table_of,
)
from graphconv.nodes.cpu.code.records import read
from graphconv.nodes.cpu.layout import FLOAT_BYTES
from graphconv.nodes.cpu.routines.products import panel_columns
from graphconv.numerics.summation import LONGEST_RUN

# Their sums and a row of 7 weights fit in 16 registers, and the usual widths are multiples of it.
MOST_POINTS = 7
_ADDRESSES = 8  # in the widest vector


class Window(NamedTuple):
    """Along the width."""

    taps: int
    stride: int
    is_mirrored: bool


class Lines(NamedTuple):
    """Of points, whose windows may leave the source. Steps and pitches count bytes."""

    rows: Word  # a table: for each line and each row of the filter, where the source's row starts, or 0
    lines: Word
    filter_rows: Word
    points: Word
    first: Word  # where the first window starts in a row
    size: Word  # of a row
    step: Word
    zeros: Word  # a panel of them, which stands for all that is outside
    weights: Word
    columns: Word
    sums: Word
    pitch: Word


def run_slider(slider: Value, lines: Lines) -> None:
    """In native code."""
    call(slider, table_of(lines))


@routine
def slide(window: Window, points: int, lanes: int, /, own: Value) -> None:
    job, floats = read(Lines, own), Type("float", min(lanes, compiling.target.lanes))
    span = (points - 1) * window.stride + window.taps
    places = lane_numbers(range(round_up(span, _ADDRESSES))).cast("sext", "i64")
    row_bytes = places.type.lanes * WORD_BYTES
    sources = stack(LONGEST_RUN // window.taps * row_bytes)
    offsets = places * job.step

    def list_sources(line: Value, start: Value, panel: Value) -> None:
        is_inside = (places + start >= 0) & (places + start < job.size)
        for row in loop(0, job.filter_rows):
            address = entry(job.rows, line * job.filter_rows + row)
            inside = offsets + (address + start * job.step + panel * FLOAT_BYTES)
            store(sources + row * row_bytes, select(is_inside & address.differs(0), inside, job.zeros))

    for panel, width in pieces(job.columns, panel_columns()):
        b_pitch, weights = (
            width * FLOAT_BYTES,
            job.weights + panel * job.filter_rows * window.taps * FLOAT_BYTES,
        )
        for line in loop(0, job.lines):
            for start in loop(0, job.points, points):
                first = least(start, job.points - points)  # the last points overlap those before
                list_sources(line, job.first + first * window.stride, panel)
                c = job.sums + (line * job.points + first) * job.pitch + panel * FLOAT_BYTES
                for offset in loop(0, b_pitch, floats.lanes * FLOAT_BYTES):
                    sums = [Variable(constant(floats, 0)) for _ in range(points)]
                    for row in loop(0, job.filter_rows):
                        b = weights + offset + row * window.taps * b_pitch
                        factors = [load(b + tap * b_pitch, floats) for tap in range(window.taps)]
                        for place in range(span):
                            value = load(entry(sources + row * row_bytes, place) + offset, floats)
                            for point, total in enumerate(sums):
                                if 0 <= (tap := place - point * window.stride) < window.taps:
                                    factor = factors[~tap if window.is_mirrored else tap]
                                    total.value = multiply_add(value, factor, total.value)
                    for point, total in enumerate(sums):
                        store(c + offset + point * job.pitch, total.value)
