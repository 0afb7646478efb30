"""The product of bfloat16 pairs on Intel's AMX, whose eight registers each hold 16 rows of 64 bytes.

A register takes a strip of A's rows that lie equally far apart. Four blocks of C stay in registers for the
whole sum: two strips by two runs of 16 columns, or four by one. The second loads less of B, and suits
strips of neighbouring lines, whose windows overlap in the nearest cache.
"""

import ctypes
import functools
import itertools

from graphconv.nodes.cpu.code import compiling
from graphconv.nodes.cpu.code.compiling import routine
from graphconv.nodes.cpu.code.language import (
    Type,
    Value,
    Variable,
    Word,
    as_value,
    cases,
    ceil_div,
    constant,
    entry,
    intrinsic,
    least,
    loop,
    pieces,
    pointer,
    prefetch,
    select,
    stack,
    store,
    while_,
)
from graphconv.nodes.cpu.code.records import read
from graphconv.nodes.cpu.layout import CACHE_LINE, FLOAT_BYTES, LANES
from graphconv.nodes.cpu.routines.products import Multiplier, Product, panel_widths

_A, _B = 4, 6  # the first of two registers each, after the four of C
# For each step of a sum. With few rows, B's next panel must come quickly.
_FEW_ROWS, _MOST_PREFETCHES, _USUAL_PREFETCHES = 256, 16, 4
ROUND_FLOPS = 4 * 4 * LANES**3
# In the record that gives the registers their shapes.
_SHAPES_BYTES, _ROW_BYTES_AT, _ROWS_AT = 64, 16, 48
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


def has_matrix_unit() -> bool:
    return compiling.target.has("amx-bf16") and "linux" in compiling.target.triple and _is_permitted()


@functools.cache
def _is_permitted() -> bool:
    """Linux ends a process that has not asked. The answer holds for all threads, and for forked children."""
    return not ctypes.CDLL(None).syscall(*map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA)))


def matrix_multiplier(columns: int, pairs: int, *, rows: int, lines_overlap: bool) -> Multiplier:
    """For a packed B, and a C of float32 that it overwrites. `pairs` at a time must divide the depth.

    `rows` are those of all the products that use B.
    """
    form = 4 if lines_overlap else 2, _MOST_PREFETCHES if rows <= _FEW_ROWS else _USUAL_PREFETCHES
    return Multiplier(*(_multiply_strips(width, pairs, *form) for width in panel_widths(columns)))


def _instruction(name: str, *operands: Word) -> None:
    """Numbers name registers."""
    intrinsic(f"x86.{name}", None, *(as_value(each, Type("i8")) for each in operands))


def _shape_registers(rows: Word, pairs: int, columns: int) -> None:
    record = stack(_SHAPES_BYTES)
    store(record, constant(Type("i8", _SHAPES_BYTES), 0))
    store(record, constant(Type("i8"), 1))  # the only palette
    for register, (height, words) in enumerate(
        [(rows, columns)] * 4 + [(rows, pairs)] * 2 + [(pairs, columns)] * 2
    ):
        store(record + _ROW_BYTES_AT + 2 * register, constant(Type("i16"), words * FLOAT_BYTES))
        store(record + _ROWS_AT + register, as_value(height).cast("trunc", "i8"))
    _instruction("ldtilecfg", pointer(record))


def _even_run(job: Product) -> tuple[Value, Value]:
    """The rows come in lines of one length and one step: those two."""
    first, length = entry(job.row_offsets, 0), Variable(1)
    step = entry(job.row_offsets, least(job.rows - 1, 1)) - first

    def goes_on() -> Value:
        offset = entry(job.row_offsets, least(length.value, job.rows - 1))
        is_even: Value = (length.value < job.rows) & offset.equals(first + length.value * step)
        return is_even

    with while_(goes_on):
        length.value += 1
    return length.value, step


@routine
def _multiply_strips(
    width: int, pairs: int, most_strips: int, prefetches: int, /, own: Value, column: Value
) -> None:
    """One panel."""
    job, b_pitch = read(Product, own), width * FLOAT_BYTES
    length, a_pitch = _even_run(job)
    in_a_line, lines = ceil_div(length, LANES), job.rows // length
    height, strips = ceil_div(length, in_a_line), lines * in_a_line
    _shape_registers(height, pairs, min(width, LANES))
    b, tap_bytes = job.b + column * FLOAT_BYTES * job.taps * job.depth, job.depth * b_pitch
    ahead = Variable(b + select(job.ahead.equals(0), job.taps * tap_bytes, job.ahead))
    passes = ceil_div(strips, 2) * ceil_div(width, 2 * LANES)
    ahead_step = least(ceil_div(pairs * b_pitch, passes * prefetches), CACHE_LINE)

    def multiply_block(rows: list[Value], offsets: list[Word]) -> None:
        starts = [job.a + entry(job.row_offsets, row) for row in rows]
        blocks = list(enumerate(itertools.product(range(len(rows)), range(len(offsets)))))
        for register, _ in blocks:
            _instruction("tilezero", register)
        # The taps are innermost, as neighbouring ones read nearly the same rows of A.
        for index in loop(0, job.depth, pairs):
            for tap in loop(0, job.taps):
                a = entry(job.tap_offsets, tap) + index * job.a_step
                factors = b + tap * tap_bytes + index * b_pitch
                for register, (i, j) in blocks:
                    if not i:
                        _instruction(
                            "tileloaddt164", _B + j, pointer(factors + offsets[j]), as_value(b_pitch)
                        )
                    if not j:
                        _instruction("tileloadd64", _A + i % 2, pointer(starts[i] + a), a_pitch)
                    _instruction("tdpbf16ps", register, _A + i % 2, _B + j)
                for _ in range(prefetches):
                    prefetch(ahead.value)
                    ahead.value += ahead_step
        for register, (i, j) in blocks:
            c = job.c + rows[i] * job.c_pitch + column * FLOAT_BYTES + offsets[j]
            _instruction("tilestored64", register, pointer(c), job.c_pitch)

    for strip, taken in pieces(strips, most_strips):
        for count in cases(taken, range(1, most_strips + 1)):
            # Strips count down the lines first. A line's last strip overlaps the one before.
            places = (divmod(strip + index, lines) for index in range(count))
            rows = [line * length + least(place * height, length - height) for place, line in places]
            if count > 2:
                for offset in loop(0, b_pitch, CACHE_LINE):
                    multiply_block(rows, [offset])
                continue
            for first in range(0, b_pitch, 2 * CACHE_LINE):
                multiply_block(rows, list(range(first, min(first + 2 * CACHE_LINE, b_pitch), CACHE_LINE)))
    _instruction("tilerelease")


@routine
def multiply_in_registers(rounds: Value) -> None:
    """For measuring the unit's ceiling. A round is `ROUND_FLOPS`."""
    _shape_registers(LANES, LANES, LANES)
    for _ in loop(0, rounds):
        for i, j in itertools.product(range(2), repeat=2):
            _instruction("tdpbf16ps", 2 * i + j, _A + i, _B + j)
    _instruction("tilerelease")
