"""Convolution patch by patch: stage the source, multiply, and store the sums through the epilogue."""

from graphconv.nodes.cpu.code.compiling import routine
from graphconv.nodes.cpu.code.language import (
    WORD_BYTES,
    Type,
    Value,
    Variable,
    Word,
    branches,
    constant,
    digits,
    dot,
    entry,
    least,
    load,
    loop,
    most,
    nest,
    pieces,
    select,
    set_entry,
    store,
    sum_of_lanes,
    when,
)
from graphconv.nodes.cpu.code.records import read
from graphconv.nodes.cpu.kernels.patch_work import Job, Phase, Work
from graphconv.nodes.cpu.layout import CACHE_LINE, FLOAT_BYTES, LANES
from graphconv.nodes.cpu.routines.products import (
    Product,
    Terms,
    multiply,
    panel_columns,
)
from graphconv.nodes.cpu.routines.raw_filters import fetching_next, stage_filters
from graphconv.nodes.cpu.routines.sliding import Lines, run_slider


@routine
def convolution(
    terms: Terms, dots: bool, packs: bool, /, own: Value, addresses: Value, start: Value, count: Value
) -> None:
    job = read(Job, own)
    together = LANES if dots else 2 if terms in (Terms.PAIRED, Terms.TWINNED) else 1
    term_bytes = FLOAT_BYTES * (1 + (terms is Terms.TWINNED))
    depth, term_step = job.sources.whole // together, job.channel_step * together

    def convolve(
        work: Work, patch: Value, phase: Phase, packed: Value | None = None, ahead: Word = 0, stages: Word = 0
    ) -> None:
        firsts, lengths = work.patch(patch)
        rows = work.list_offsets(lengths)
        stretch = most(phase.taps // most(phase.stretches, 1), 1) * depth
        before = (phase.first_piece * job.padded_columns + work.column * phase.taps) * depth * term_bytes
        for windows, sums, filters in work.each_matrix(work.staged(firsts, phase)):
            product = Product(
                windows, work.table, rows, phase.offsets, phase.stretches, stretch, term_step,
                b=filters + before if packed is None else packed, b_pitch=0, columns=work.padded_columns,
                c=sums, c_pitch=job.target_pitch, ahead=ahead,
            )  # fmt: skip
            if terms is Terms.STAGED:
                _raw_products(work, product, stages)
            elif dots:
                _dot_products(job, product._replace(b=filters + phase.first_piece * depth * CACHE_LINE))
            else:
                multiply(job.multiplier, product)
        work.move_target(firsts, lengths, phase)

    for unit in loop(start, start + count):
        if packs:
            block, part, phase = _unit(job, unit, job.parts)
            work = Work(job, addresses, block, False)
            if terms is Terms.STAGED:
                is_first = Variable(1)
                for patch in work.patches_of(part):
                    convolve(work, patch, phase, stages=is_first.value)
                    is_first.value = 0
                continue
            packed, next_block = work.pack(phase.taps * depth * FLOAT_BYTES)
            for patch in work.patches_of(part):
                convolve(work, patch, phase, packed, next_block - packed)
            continue
        block, patch, phase = _unit(job, unit, job.patches)
        convolve(Work(job, addresses, block, terms is Terms.LANEWISE and not dots), patch, phase)


@routine
def sliding_convolution(own: Value, addresses: Value, start: Value, count: Value) -> None:
    """It takes whole lines of a patch, and what lies beyond the target is not stored."""
    job = read(Job, own)
    width = job.axes[-1]
    for unit in loop(start, start + count):
        block, patch, phase = _unit(job, unit, job.patches)
        work = Work(job, addresses, block, True)
        firsts, lengths = work.patch(patch)
        lengths[3], corner, tile = width.patch, work.source_corner(firsts, phase), work.source_tile
        in_source, in_tile = (
            (corner[3], width.source_size, width.source_step),
            (0, width.staged, job.source_pitch),
        )
        for in_place in branches(job.in_place.differs(0)):
            if in_place:
                for offset in loop(0, work.padded_columns * FLOAT_BYTES, 4 * FLOAT_BYTES):
                    store(tile + offset, constant(Type("float", 4), 0))
            else:
                work.staged(firsts, phase)
            first, size, step = in_source if in_place else in_tile
            lines = Lines(
                work.table, _list_rows(work, corner, lengths, phase, in_place), phase.stretches, width.patch,
                first, size, step,
                zeros=tile, weights=entry(addresses, job.held) + work.column * phase.taps * FLOAT_BYTES,
                columns=work.padded_columns, sums=work.target_tile, pitch=job.target_pitch,
            )  # fmt: skip
            run_slider(job.slider, lines)
        work.move_target(firsts, lengths, phase)


def _unit(job: Job, unit: Value, places: Value) -> tuple[Value, Value, Phase]:
    """Its block, its patch or part among so many `places`, and its phase."""
    blocks, blocks_lead = job.matrices.blocks * job.columns.blocks, job.blocks_lead > 0
    slow, fast, index = digits(unit, [0, select(blocks_lead, places, blocks), job.phase_count])
    return select(blocks_lead, slow, fast), select(blocks_lead, fast, slow), read(Phase, job.phases, index)


def _list_rows(work: Work, corner: list[Value], lengths: list[Value], phase: Phase, in_place: bool) -> Value:
    """Fills the table for the slider, and counts the lines."""
    job, axes, listed = work.job, work.job.axes[:3], Variable(0)
    for line in nest(lengths[:3]):
        for row in loop(0, phase.stretches):
            address = (
                work.source_tile + dot(line, [axis.point_step for axis in axes]) + entry(phase.offsets, row)
            )
            if in_place:
                within = 0, entry(job.filter_rows, 2 * row), entry(job.filter_rows, 2 * row + 1)
                place = [
                    corner[index] + line[index] * axis.stride + within[index]
                    for index, axis in enumerate(axes)
                ]
                address = entry(work.addresses, job.source) + work.column * FLOAT_BYTES
                address += dot(place, [axis.source_step for axis in axes])
                for own, axis in zip(place, axes, strict=True):
                    address = select((own >= 0) & (own < axis.source_size), address, 0)
            set_entry(work.table, listed.value, address)
            listed.value += 1
    return lengths[0] * lengths[1] * lengths[2]


def _raw_products(work: Work, product: Product, stages: Value) -> None:
    """Each tile of the filters is one run of the sums."""
    job, raw = work.job, work.job.raw
    tile = Variable(work.source_tile + job.packing.block_offset)
    for panel, width in pieces(work.padded_columns, panel_columns()):
        column = work.column + panel
        for source, terms in pieces(raw.all_sources, raw.sources):
            with when(stages > 0):
                columns = least(work.columns - panel, width)
                stage_filters(raw, work.addresses, tile.value, column, columns, source)
            staged = fetching_next(raw, work.addresses, column, width, source)
            run = product._replace(
                tap_offsets=product.tap_offsets + source * WORD_BYTES, taps=terms, depth=1, b=tile.value,
                b_pitch=raw.source_pitch, columns=width, c=product.c + panel * job.itemsize, adds=source,
                staged=staged._replace(line_count=staged.line_count * stages),
            )  # fmt: skip
            multiply(job.multiplier, run)
            tile.value += job.packing.keeps_tiles * raw.tile_bytes


def _dot_products(job: Job, product: Product) -> None:
    """Each target in turn is a lanewise product, whose vector lies after the point's sums."""
    for target in loop(0, job.columns.whole):
        lanes = product.c + CACHE_LINE
        multiply(
            job.multiplier, product._replace(b=product.b + target * job.matrix_bytes, columns=LANES, c=lanes)
        )
        for offset in loop(0, product.rows * product.c_pitch, product.c_pitch):
            store(
                product.c + offset + target * FLOAT_BYTES,
                sum_of_lanes(load(lanes + offset, Type("float", LANES))),
            )
