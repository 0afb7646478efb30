"""Convolution patch by patch: stage the source, multiply, and store the sums through the epilogue."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphconv.core.dtypes import DType
from graphconv.nodes.cpu.code.compiling import routine
from graphconv.nodes.cpu.code.language import (
    Type,
    Value,
    Variable,
    Word,
    branches,
    ceil_div,
    constant,
    digits,
    dot,
    entry,
    least,
    load,
    loop,
    most,
    nest,
    select,
    set_entry,
    store,
    sum_of_lanes,
    when,
)
from graphconv.nodes.cpu.code.records import Call, read
from graphconv.nodes.cpu.kernels.filters import move_filters, mover
from graphconv.nodes.cpu.layout import CACHE_LINE, FLOAT_BYTES, LANES, WIDEST_PANEL, four_axes, itemsize
from graphconv.nodes.cpu.patches import PatchGemm
from graphconv.nodes.cpu.patching import Patching, phases_of, pieces_of
from graphconv.nodes.cpu.routines.boxes import Reach, activations, boxes, move_box
from graphconv.nodes.cpu.routines.matrix_unit import has_matrix_unit, matrix_multiplier
from graphconv.nodes.cpu.routines.products import (
    Multiplier,
    Product,
    Terms,
    multiplier,
    multiplies_pairs,
    multiply,
)
from graphconv.nodes.cpu.routines.sliding import MOST_POINTS, Window, run_slider, slide
from graphconv.numerics.summation import LONGEST_RUN


class _Axis(NamedTuple):
    points: Word
    patch: Word
    patches: Word
    stride: Word  # in the source, from point to point
    spacing: Word  # in the target
    staged: Word  # the length of a run in the source's tile
    point_step: Word  # in bytes, where the product reads
    source_step: Word  # in bytes, in the source


class _Channels(NamedTuple):
    whole: Word
    block: Word
    blocks: Word

    def part(self, index: Word) -> tuple[Value, Value]:
        first = index * self.block
        return first, least(self.whole - first, self.block)


class _Phase(NamedTuple):
    place: tuple[Word, Word, Word, Word]
    origin: tuple[Word, Word, Word, Word]
    taps: Word
    stretches: Word  # into which those are merged
    offsets: Word  # of the stretches, or for a weight gradient of a block's rows: (source, tap)
    first_piece: Word


class _Packing(NamedTuple):
    mover: Word = 0
    block_offset: Word = 0  # in the scratch
    tile_offset: Word = 0
    units: Word = 0  # the mover's, for each panel
    column_bytes: Word = 0  # of w


class _Job(NamedTuple):
    source: Word
    held: Word  # the node's factor, or the parts' totals
    scratch: Word
    source_boxes: Word
    target_boxes: Word
    multiplier: Multiplier
    slider: Word  # or 0
    axes: tuple[_Axis, _Axis, _Axis, _Axis]
    matrices: _Channels
    sources: _Channels
    columns: _Channels
    padded_columns: Word
    phases: Word
    phase_count: Word
    patches: Word
    parts: Word
    blocks_lead: Word  # whether units count through all the patches for each block, and not the reverse
    in_place: Word
    channel_step: Word  # where the product reads, from source to source
    source_bytes: Word
    target_bytes: Word
    source_pitch: Word
    target_pitch: Word
    matrix_step: Word  # in the target's tile
    matrix_bytes: Word
    stack_bytes: Word
    itemsize: Word  # of the totals
    packing: _Packing


class _Steps(NamedTuple):
    """In bytes, where the product reads: in the source's tile, or in the source itself."""

    points: list[int]
    taps: list[int]
    channel: int

    @classmethod
    def of(cls, node: PatchGemm, staged: DType) -> "_Steps":
        patching, method, strides = node.patching, node.patching.method, node.source.spec.byte_strides
        if method.reads_in_place:
            units, channel = four_axes(strides, 0), strides[1]
            counts = [(axis.point_step, abs(axis.source_step)) for axis in method.axes]
        else:
            sizes = [staging.size for staging in patching.stagings]
            units = tuple(
                math.prod(sizes[axis + 1 :]) * patching.source_tile_of(staged).pitch for axis in range(4)
            )
            channel = staged.itemsize * (patching.block.columns if method.lanewise else 1)
            counts = [(staging.point_step, staging.tap_step) for staging in patching.stagings]
        points, taps = (list(map(operator.mul, each, units)) for each in zip(*counts, strict=True))
        return cls(points, taps, channel)


def call(node: PatchGemm) -> Call:
    patching, method = node.patching, node.patching.method
    form, whole, stagings, last = method.filter_form(), method.whole, patching.stagings, method.axes[-1]
    terms = Terms.PAIRED if form.may_pair and multiplies_pairs() else Terms.SINGLE
    terms = Terms.TWINNED if form.has_twins else terms
    terms = Terms.LANEWISE if method.lanewise or method.dots else terms
    staged = DType.BFLOAT16 if terms is Terms.PAIRED else DType.FLOAT32
    steps, tile_dtype = _Steps.of(node, staged), DType.FLOAT32 if method.sums_points else method.totals
    products, slider = Multiplier(0, 0), 0
    if method.slides:
        window = Window(last.filter_size, last.stride, last.transposed)
        slider = slide(window, min(patching.patch[-1], MOST_POINTS), min(method.padded_columns, LANES))
    elif terms is Terms.PAIRED and method.matrix_pairs and has_matrix_unit():
        products = matrix_multiplier(form.padded_columns, method.matrix_pairs)
    else:
        products = multiplier(form.padded_columns, method.totals, terms)
    source_boxes: Word = 0
    if not method.reads_in_place:
        reaches = [
            Reach(axis.source_size, *own[1:4]) for axis, own in zip(method.axes, stagings, strict=True)
        ]
        strides, pitch = (
            activations(whole.sources if method.lanewise else 1),
            patching.source_tile_of(staged).pitch,
        )
        source_boxes = boxes(
            node.source, strides, reaches, pitch, stores=False, fused=node.prologue, tile_dtype=staged
        )
    source_steps = four_axes(node.source.spec.byte_strides, 0)
    axes = zip(
        method.axes, patching.patch, patching.patch_counts, stagings, steps.points, source_steps, strict=True
    )
    sample, depth, height, width = (
        _Axis(axis.points, patch, count, axis.point_step, axis.phases, staging.length, *own)
        for axis, patch, count, staging, *own in axes
    )
    matrices, sources, columns = map(_Channels, whole, patching.block, patching.block_counts)
    job = _Job(
        source=node.source,
        held=node.result if method.sums_points else node.factor,
        scratch=node.scratch,
        source_boxes=source_boxes,
        target_boxes=boxes(
            node.factor if method.sums_points else node.result,
            activations(whole.matrices if method.lanewise else 1),
            [Reach(axis.target_size, axis.phases) for axis in method.axes],
            patching.target_tile.pitch,
            stores=not method.sums_points,
            fused=node.epilogue,
            tile_dtype=tile_dtype,
        ),
        multiplier=products,
        slider=slider,
        axes=(sample, depth, height, width),
        matrices=matrices,
        sources=sources,
        columns=columns,
        padded_columns=method.padded_columns,
        phases=list(_phases(patching, steps)),
        phase_count=method.phases,
        patches=patching.patches,
        parts=patching.parts,
        # Threads take runs of units, and so share out whichever operand is the larger.
        blocks_lead=node.factor.spec.nbytes > node.source.spec.nbytes,
        in_place=method.reads_in_place,
        channel_step=steps.channel,
        source_bytes=patching.source_tile.size,
        target_bytes=patching.target_tile.size,
        source_pitch=patching.source_tile.pitch,
        target_pitch=patching.target_tile.pitch,
        matrix_step=patching.matrix_columns * itemsize(tile_dtype),
        matrix_bytes=form.matrix_bytes,
        stack_bytes=form.stack_bytes,
        itemsize=itemsize(method.totals),
        packing=_packing(node) if method.packs else _Packing(),
    )
    return Call(
        _weight_gradient(terms) if method.sums_points else _convolve(terms, method.dots, method.packs), job
    )


def _packing(node: PatchGemm) -> _Packing:
    patching, form = node.patching, node.patching.method.block_form
    block_bytes, tile_bytes = patching.packing_bytes
    tile = patching.scratch_bytes - tile_bytes
    packer = mover(form, pieces_of(patching.method.axes), node.factor, False)
    return _Packing(packer, tile - block_bytes, tile, form.counts[-1], node.factor.spec.byte_strides[1])


def _phases(patching: Patching, steps: _Steps) -> Iterator[tuple[Word, ...]]:
    """A `_Phase` for each."""
    method, first_piece = patching.method, 0
    for place, origin, taps in phases_of(method.axes):
        offsets, width = [dot(ranks, steps.taps) for _, ranks in taps], method.axes[-1].filter_size
        if method.sums_points:
            offsets = [
                source * steps.channel + each for source in range(patching.block.sources) for each in offsets
            ]
        elif method.slides:
            offsets = [min(offsets[first : first + width]) for first in range(0, len(taps), width)]
        elif (
            len(taps) * method.whole.sources <= LONGEST_RUN
        ):  # longer sums would get other runs, and other bits
            offsets = _merged(offsets, method.whole.sources * steps.channel)
        yield place, origin, len(taps), len(offsets), offsets, first_piece
        first_piece += len(taps)


def _merged(offsets: list[int], tap_bytes: int) -> list[int]:
    """Where a row of taps lies end to end it is one stretch, which spares a thin layer many short loops."""
    length = next(
        (index for index, offset in enumerate(offsets) if offset != offsets[0] + index * tap_bytes),
        len(offsets),
    )
    firsts = offsets[:: max(length, 1)]
    is_regular = offsets == [first + index * tap_bytes for first in firsts for index in range(length)]
    return firsts if is_regular else offsets


class _Work:
    """One block of channels, and the steps that both kernels take for it on a patch."""

    def __init__(self, job: _Job, addresses: Value, block: Value, lanewise: bool) -> None:
        self.job, self.addresses, self.lanewise = job, addresses, lanewise
        channels = job.matrices, job.sources, job.columns
        (self.matrix, self.matrices), (self.source, self.sources), (self.column, self.columns) = map(
            _Channels.part, channels, digits(block, [each.blocks for each in channels])
        )
        self.padded_columns = least(job.padded_columns - self.column, job.columns.block)
        self.source_tile = entry(addresses, job.scratch)
        self.target_tile = self.source_tile + job.source_bytes
        self.table = self.target_tile + job.target_bytes

    def patch(self, index: Value) -> tuple[list[Value], list[Value]]:
        """Its first point, and its lengths."""
        axes = self.job.axes
        places = digits(index, [axis.patches for axis in axes])
        firsts = [place * axis.patch for place, axis in zip(places, axes, strict=True)]
        return firsts, [
            least(axis.points - first, axis.patch) for first, axis in zip(firsts, axes, strict=True)
        ]

    def patches_of(self, part: Value) -> Iterator[Value]:
        return loop(*(each * self.job.patches // self.job.parts for each in (part, part + 1)))

    def pack(self, packed_column_bytes: Value) -> tuple[Value, Value]:
        """It gives the packed block, and the next block's place in w."""
        packing = self.job.packing
        packed, tile = (self.source_tile + offset for offset in (packing.block_offset, packing.tile_offset))
        units = (
            ceil_div(columns, WIDEST_PANEL) * packing.units for columns in (self.column, self.padded_columns)
        )
        move_filters(packing.mover, self.addresses, packed - self.column * packed_column_bytes, tile, *units)
        return packed, entry(self.addresses, self.job.held) + (
            self.column + self.columns
        ) * packing.column_bytes

    def staged(self, firsts: Sequence[Value], phase: _Phase) -> Value:
        """Where the product finds the first point's window."""
        job, tile = self.job, self.source_tile
        corner = [
            first * axis.stride + low for first, axis, low in zip(firsts, job.axes, phase.origin, strict=True)
        ]
        box = corner, [axis.staged for axis in job.axes]
        if self.lanewise:
            for layer in loop(0, self.sources):
                layer_tile = tile + layer * job.channel_step
                move_box(
                    job.source_boxes,
                    self.addresses,
                    layer_tile,
                    *box,
                    self.column,
                    self.columns,
                    self.source + layer,
                )
            return tile
        channel = self.matrix * job.sources.whole + self.source
        with when(job.in_place.equals(0)):
            move_box(job.source_boxes, self.addresses, tile, *box, channel, self.matrices * self.sources)
        offset = dot(corner, [axis.source_step for axis in job.axes]) + channel * job.channel_step
        return select(job.in_place.equals(0), tile, entry(self.addresses, job.source) + offset)

    def move_target(self, firsts: Sequence[Value], lengths: Sequence[Value], phase: _Phase) -> None:
        job, tile = self.job, self.target_tile
        corner = [
            first * axis.spacing + own for first, axis, own in zip(firsts, job.axes, phase.place, strict=True)
        ]
        if self.lanewise:
            for layer in loop(0, self.matrices):
                own = tile + layer * job.matrix_step
                move_box(
                    job.target_boxes,
                    self.addresses,
                    own,
                    corner,
                    lengths,
                    self.column,
                    self.columns,
                    self.matrix + layer,
                )
        else:
            channel = self.matrix * job.columns.whole + self.column
            move_box(
                job.target_boxes, self.addresses, tile, corner, lengths, channel, self.matrices * self.columns
            )

    def list_offsets(self, lengths: Sequence[Value]) -> Value:
        """Fills the table for the points, or on three axes for the lines, and counts them."""
        count = Variable(0)
        for place in nest(lengths):
            set_entry(
                self.table, count.value, dot(place, [axis.point_step for axis in self.job.axes[: len(place)]])
            )
            count.value += 1
        listed: Value = count.value
        return listed

    def each_matrix(self, windows: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Its windows, its part of the target's tile, and its held form."""
        job = self.job
        for index in loop(0, self.matrices):
            own = windows if self.lanewise else windows + index * job.sources.whole * job.channel_step
            held = entry(self.addresses, job.held) + (self.matrix + index) * job.matrix_bytes
            yield own, self.target_tile + index * job.matrix_step, held


@routine
def _convolve(
    terms: Terms, dots: bool, packs: bool, /, own: Value, addresses: Value, start: Value, count: Value
) -> None:
    job = read(_Job, own)
    blocks, blocks_lead = job.matrices.blocks * job.columns.blocks, job.blocks_lead > 0
    together = LANES if dots else 2 if terms in (Terms.PAIRED, Terms.TWINNED) else 1
    term_bytes = FLOAT_BYTES * (1 + (terms is Terms.TWINNED))
    depth, term_step = job.sources.whole // together, job.channel_step * together

    def convolve(
        work: _Work, patch: Value, phase: _Phase, packed: Value | None = None, ahead: Word = 0
    ) -> None:
        firsts, lengths = work.patch(patch)
        # Sliding takes whole lines of a patch, and what lies beyond the target is not stored.
        lengths[3] = select(job.slider.differs(0), job.axes[3].patch, lengths[3])
        rows = work.list_offsets([*lengths[:3], select(job.slider.differs(0), 1, lengths[3])])
        stretch = most(phase.taps // most(phase.stretches, 1), 1) * depth
        before = (phase.first_piece * job.padded_columns + work.column * phase.taps) * depth * term_bytes
        for windows, sums, filters in work.each_matrix(work.staged(firsts, phase)):
            product = Product(
                windows, work.table, rows, phase.offsets, phase.stretches, stretch, term_step,
                b=filters + before if packed is None else packed, b_pitch=0, columns=work.padded_columns,
                c=sums, c_pitch=job.target_pitch, ahead=ahead,
            )  # fmt: skip
            if dots:
                _dot_products(job, product._replace(b=filters + phase.first_piece * depth * CACHE_LINE))
                continue
            for slides in branches(job.slider.differs(0)):
                if slides:
                    run_slider(job.slider, product._replace(depth=lengths[3], a_step=job.source_pitch))
                else:
                    multiply(job.multiplier, product)
        work.move_target(firsts, lengths, phase)

    for unit in loop(start, start + count):
        if packs:
            block, part = divmod(unit, job.parts)
            work, phase = _Work(job, addresses, block, False), read(_Phase, job.phases)
            packed, next_block = work.pack(phase.taps * depth * FLOAT_BYTES)
            for patch in work.patches_of(part):
                convolve(work, patch, phase, packed, next_block - packed)
            continue
        slow, fast, index = digits(unit, [0, select(blocks_lead, job.patches, blocks), job.phase_count])
        work = _Work(job, addresses, select(blocks_lead, slow, fast), terms is Terms.LANEWISE and not dots)
        convolve(work, select(blocks_lead, fast, slow), read(_Phase, job.phases, index))


def _dot_products(job: _Job, product: Product) -> None:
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


@routine
def _weight_gradient(terms: Terms, /, own: Value, addresses: Value, start: Value, count: Value) -> None:
    """The rows are (source, tap), and the terms are a patch's points, line by line."""
    job = read(_Job, own)
    phase, pitch = read(_Phase, job.phases), job.padded_columns * job.itemsize
    for unit in loop(start, start + count):
        part, block = divmod(unit, job.matrices.blocks * job.sources.blocks * job.columns.blocks)
        work = _Work(job, addresses, block, terms is Terms.LANEWISE)
        rows = work.sources * phase.taps
        before = part * job.stack_bytes + work.source * phase.taps * pitch + work.column * job.itemsize
        for _, _, totals in work.each_matrix(work.source_tile):
            for row in loop(0, rows):
                for offset in loop(0, work.padded_columns * job.itemsize, 16):
                    store(totals + before + row * pitch + offset, constant(Type("i32", 4), 0))
        for patch in work.patches_of(part):
            firsts, lengths = work.patch(patch)
            lines = work.list_offsets(lengths[:3])
            work.move_target(firsts, lengths, phase)
            for windows, gradients, totals in work.each_matrix(work.staged(firsts, phase)):
                product = Product(
                    windows, phase.offsets, rows, work.table, lines, lengths[3], job.axes[3].point_step,
                    b=gradients, b_pitch=job.target_pitch, columns=work.padded_columns,
                    c=totals + before, c_pitch=pitch, adds=1,
                )  # fmt: skip
                multiply(job.multiplier, product)
