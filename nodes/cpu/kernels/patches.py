"""From a `PatchGemm` to its kernel and that kernel's job."""

import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from graphconv.core.dtypes import DType
from graphconv.nodes.cpu.code.language import (
    Word,
    dot,
)
from graphconv.nodes.cpu.code.records import Call
from graphconv.nodes.cpu.kernels.filters import mover
from graphconv.nodes.cpu.kernels.patch_convolution import convolution, sliding_convolution
from graphconv.nodes.cpu.kernels.patch_gradient import weight_gradient
from graphconv.nodes.cpu.kernels.patch_work import Axis, Channels, Job, Packing
from graphconv.nodes.cpu.layout import LANES, four_axes, itemsize
from graphconv.nodes.cpu.patches import PatchGemm
from graphconv.nodes.cpu.patching import Patching, phases_of, pieces_of
from graphconv.nodes.cpu.routines.boxes import Reach, activations, boxes
from graphconv.nodes.cpu.routines.matrix_unit import has_matrix_unit, matrix_multiplier
from graphconv.nodes.cpu.routines.products import (
    Multiplier,
    Terms,
    multiplier,
    multiplies_pairs,
)
from graphconv.nodes.cpu.routines.raw_filters import RawFilters, raw_filters
from graphconv.nodes.cpu.routines.sliding import MOST_POINTS, Window, slide
from graphconv.numerics.summation import LONGEST_RUN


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
    terms = Terms.STAGED if method.staged_terms else terms
    staged = DType.BFLOAT16 if terms is Terms.PAIRED else DType.FLOAT32
    steps, tile_dtype = _Steps.of(node, staged), DType.FLOAT32 if method.sums_points else method.totals
    products, slider = Multiplier(0, 0), 0
    if method.slides:
        window = Window(last.filter_size, last.stride, last.transposed)
        slider = slide(window, min(patching.patch[-1], MOST_POINTS), min(method.padded_columns, LANES))
    elif terms is Terms.PAIRED and method.matrix_pairs and has_matrix_unit():
        down = method.axes[-2]
        lines_overlap = down.most_taps > 1 and down.point_step == abs(down.source_step)
        products = matrix_multiplier(
            form.padded_columns,
            method.matrix_pairs,
            rows=math.prod(axis.points for axis in method.axes),
            lines_overlap=lines_overlap,
        )
    else:
        products = multiplier(patching.staged_columns or form.padded_columns, method.totals, terms)
    source_boxes: Word = 0
    in_place = method.reads_in_place or (method.slides_in_place and not node.prologue)
    if not in_place:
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
        Axis(axis.points, patch, count, axis.point_step, axis.phases, staging.length, axis.source_size, *own)
        for axis, patch, count, staging, *own in axes
    )
    matrices, sources, columns = map(Channels, whole, patching.block, patching.block_counts)
    job = Job(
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
        filter_rows=_filter_rows(patching) if method.slides else 0,
        axes=(sample, depth, height, width),
        matrices=matrices,
        sources=sources,
        columns=columns,
        padded_columns=method.padded_columns,
        phases=list(_phases(patching, steps)),
        phase_count=method.phases,
        patches=patching.patches,
        parts=patching.parts,
        blocks_lead=_blocks_lead(node),
        in_place=in_place,
        channel_step=steps.channel,
        source_bytes=patching.source_tile.size,
        target_bytes=patching.target_tile.size,
        source_pitch=patching.source_tile.pitch,
        target_pitch=patching.target_tile.pitch,
        matrix_step=patching.matrix_columns * itemsize(tile_dtype),
        matrix_bytes=form.matrix_bytes,
        stack_bytes=form.stack_bytes,
        itemsize=itemsize(method.totals),
        packing=_packing(node) if method.packs else Packing(),
        raw=raw_filters(node.factor, method.staged_terms, patching.staged_columns)
        if method.staged_terms
        else RawFilters(),
    )
    return Call(
        weight_gradient(terms)
        if method.sums_points
        else sliding_convolution()
        if method.slides
        else convolution(terms, method.dots, method.packs),
        job,
    )


def _blocks_lead(node: PatchGemm) -> bool:
    """Threads take runs of units, and so share out whichever operand is the larger.

    A depthwise layer on few points goes by channels, as the layer that wrote its source will have.
    """
    source = node.source.spec
    if node.patching.method.lanewise:
        return source.shape[1] ** 2 > source.size
    return node.factor.spec.nbytes > source.nbytes


def _packing(node: PatchGemm) -> Packing:
    patching, form = node.patching, node.patching.method.block_form
    block_bytes, tile_bytes = patching.packing_bytes
    tile = patching.scratch_bytes - tile_bytes
    if patching.method.staged_terms:
        return Packing(block_offset=tile - block_bytes, keeps_tiles=patching.keeps_filters)
    packer = mover(form, pieces_of(patching.method.axes), node.factor, False)
    return Packing(packer, tile - block_bytes, tile, form.counts[-1], node.factor.spec.byte_strides[1])


def _phases(patching: Patching, steps: _Steps) -> Iterator[tuple[Word, ...]]:
    """A `Phase` for each."""
    method, first_piece = patching.method, 0
    for place, origin, taps in phases_of(method.axes):
        offsets, width = [dot(ranks, steps.taps) for _, ranks in taps], method.axes[-1].filter_size
        if method.sums_points:
            offsets = [
                source * steps.channel + each for source in range(patching.block.sources) for each in offsets
            ]
        elif method.staged_terms:
            terms = np.add.outer(np.arange(method.whole.sources) * steps.channel, offsets)
            yield (
                place,
                origin,
                len(taps),
                terms.size,
                (terms if method.has_taps_inmost else terms.T).ravel(),
                0,
            )
            return
        elif method.slides:
            offsets = [min(offsets[first : first + width]) for first in range(0, len(taps), width)]
        elif len(taps) * method.whole.sources <= LONGEST_RUN:
            # Longer sums would get other runs, and other bits.
            offsets = _merged(offsets, method.whole.sources * steps.channel)
        yield place, origin, len(taps), len(offsets), offsets, first_piece
        first_piece += len(taps)


def _filter_rows(patching: Patching) -> list[tuple[int, int]]:
    """How far each lies into its window, in depth and height."""
    (phase,), (_, depth, height, width) = phases_of(patching.method.axes), patching.method.axes
    return [
        (ranks[1] * abs(depth.source_step), ranks[2] * abs(height.source_step))
        for _, ranks in phase.taps[:: width.filter_size]
    ]


def _merged(offsets: list[int], tap_bytes: int) -> list[int]:
    """Where a row of taps lies end to end it is one stretch, which spares a thin layer many short loops."""
    length = next(
        (index for index, offset in enumerate(offsets) if offset != offsets[0] + index * tap_bytes),
        len(offsets),
    )
    firsts = offsets[:: max(length, 1)]
    is_regular = offsets == [first + index * tap_bytes for first in firsts for index in range(length)]
    return firsts if is_regular else offsets
