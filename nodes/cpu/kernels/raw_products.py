"""Transforming a few sources of the filters, and multiplying by them at every position."""

import math
from typing import NamedTuple

import numpy as np

from graphconv.nodes.cpu.code.compiling import routine
from graphconv.nodes.cpu.code.language import (
    WORD_BYTES,
    Value,
    Word,
    entry,
    least,
    loop,
    pieces,
    select,
)
from graphconv.nodes.cpu.code.records import Call, read
from graphconv.nodes.cpu.layout import FLOAT_BYTES, WIDEST_PANEL
from graphconv.nodes.cpu.raw_products import STAGED_SOURCES, RawProducts, Scratch
from graphconv.nodes.cpu.routines.products import Multiplier, Product, Terms, multiplier, multiply
from graphconv.nodes.cpu.routines.raw_filters import RawFilters, fetching_next, raw_filters, stage_filters
from graphconv.nodes.cpu.routines.transforms import apply, transformer
from graphconv.numerics.summation import run_length


class _Held(NamedTuple):
    buffer: Word
    position_step: Word
    pitch: Word


class _Job(NamedTuple):
    raw: RawFilters
    transformer: Word
    multiplier: Multiplier
    v: _Held
    m: _Held
    scratch: Word
    sizes: Scratch
    positions: Word
    row_offsets: Word
    rows: Word
    term_offsets: Word
    run: Word
    columns: Word
    padded_columns: Word
    block_columns: Word


def call(node: RawProducts) -> Call:
    form, tiles = node.form, node.tiling.tiles
    raw, sizes = raw_filters(node.factor, STAGED_SOURCES, node.columns), Scratch.of(form, tiles, node.columns)
    later = [form.transforms[axis + 1 :] for axis in range(3)]
    tap_steps = [math.prod(each.taps for each in axes) * raw.tap_step for axes in later]
    position_steps = [math.prod(each.size for each in axes) * sizes.position for axes in later]
    v, m = (_Held(each, *each.spec.byte_strides[:2]) for each in (node.v, node.product))
    job = _Job(
        raw,
        transformer(form.transforms, "filter", tap_steps, position_steps),
        multiplier(form.padded_columns if node.columns == WIDEST_PANEL else node.columns, terms=Terms.STAGED),
        v, m, node.scratch, sizes, form.positions, np.arange(tiles) * v.pitch, tiles,
        np.arange(STAGED_SOURCES) * FLOAT_BYTES, run_length(1, form.sources),
        form.columns, form.padded_columns, node.columns,
    )  # fmt: skip
    return Call(_kernel(), job)


@routine
def _kernel(own: Value, addresses: Value, start: Value, count: Value) -> None:
    job = read(_Job, own)
    raw, tile = job.raw, entry(addresses, job.scratch)
    u, pitch = tile + job.sizes.tile, raw.columns * FLOAT_BYTES
    later_sums = u + job.positions * job.sizes.position
    end = least((start + count) * job.block_columns, job.padded_columns)
    for column in loop(start * job.block_columns, end, raw.columns):
        width = least(end - column, raw.columns)
        for run, length in pieces(raw.all_sources, job.run):
            for done, sources in pieces(length, raw.sources):
                source, is_first_run = run + done, run.equals(0)
                stage_filters(raw, addresses, tile, column, least(job.columns - column, width), source)
                for row in loop(0, sources):
                    apply(job.transformer, tile + row * raw.source_pitch, u + row * pitch, width)
                staged, ends_run = (
                    fetching_next(raw, addresses, column, width, source),
                    (done + sources).equals(length),
                )
                for position in loop(0, job.positions):
                    v, m = (
                        entry(addresses, each.buffer) + position * each.position_step
                        for each in (job.v, job.m)
                    )
                    m += column * FLOAT_BYTES
                    sums = select(is_first_run, m, later_sums + position * job.sizes.sums)
                    sums_pitch = select(is_first_run, job.m.pitch, pitch)
                    first, last = (
                        each * staged.line_count // job.positions for each in (position, position + 1)
                    )
                    share = staged._replace(
                        lines=staged.lines + first * WORD_BYTES, line_count=last - first,
                        resumed=select(done > 0, sums, 0), resumed_pitch=sums_pitch,
                    )  # fmt: skip
                    product = Product(
                        v + source * FLOAT_BYTES, job.row_offsets, job.rows, job.term_offsets, sources, 1, 0,
                        b=u + position * job.sizes.position, b_pitch=pitch, columns=width,
                        c=select(ends_run, m, sums), c_pitch=select(ends_run, job.m.pitch, sums_pitch),
                        adds=select(ends_run, run, 0), staged=share,
                    )  # fmt: skip
                    multiply(job.multiplier, product)
