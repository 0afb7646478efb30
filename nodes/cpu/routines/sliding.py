"""A depthwise convolution's sums, a few points of a line at a time.

Each value that it loads serves all of those points whose windows hold it.
"""

from typing import NamedTuple

from graphconv.nodes.cpu.code import compiling
from graphconv.nodes.cpu.code.compiling import routine
from graphconv.nodes.cpu.code.language import (
    Type,
    Value,
    Variable,
    call,
    constant,
    entry,
    least,
    load,
    loop,
    multiply_add,
    pieces,
    store,
    table_of,
)
from graphconv.nodes.cpu.code.records import read
from graphconv.nodes.cpu.layout import FLOAT_BYTES
from graphconv.nodes.cpu.routines.products import Product, panel_columns

# Their sums and a row of 7 weights fit in 16 registers, and the usual widths are multiples of it.
MOST_POINTS = 7


class Window(NamedTuple):
    """Along the width."""

    taps: int
    stride: int
    is_mirrored: bool


def run_slider(slider: Value, product: Product) -> None:
    """In native code. The product's rows are lines of `depth` points, and its taps are the filter's rows."""
    call(slider, table_of(product[:-1]))


@routine
def slide(window: Window, points: int, lanes: int, /, own: Value) -> None:
    job, floats = read(Product, own), Type("float", min(lanes, compiling.target.lanes))
    places = range((points - 1) * window.stride + window.taps)
    for panel, width in pieces(job.columns, panel_columns()):
        b_pitch, weights = width * FLOAT_BYTES, job.b + panel * job.taps * window.taps * FLOAT_BYTES
        for line in loop(0, job.rows):
            for start in loop(0, job.depth, points):
                first = least(start, job.depth - points)  # the last points overlap those before
                a = (
                    job.a
                    + entry(job.row_offsets, line)
                    + first * window.stride * job.a_step
                    + panel * FLOAT_BYTES
                )
                c = job.c + (line * job.depth + first) * job.c_pitch + panel * FLOAT_BYTES
                for offset in loop(0, b_pitch, floats.lanes * FLOAT_BYTES):
                    sums = [Variable(constant(floats, 0)) for _ in range(points)]
                    for row in loop(0, job.taps):
                        b = weights + offset + row * window.taps * b_pitch
                        factors = [load(b + tap * b_pitch, floats) for tap in range(window.taps)]
                        source = a + offset + entry(job.tap_offsets, row)
                        for place in places:
                            value = load(source + place * job.a_step, floats)
                            for point, total in enumerate(sums):
                                if 0 <= (tap := place - point * window.stride) < window.taps:
                                    factor = factors[~tap if window.is_mirrored else tap]
                                    total.value = multiply_add(value, factor, total.value)
                    for point, total in enumerate(sums):
                        store(c + offset + point * job.c_pitch, total.value)
