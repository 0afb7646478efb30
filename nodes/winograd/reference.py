"""The Winograd transforms in plain NumPy. See stage.py for the layouts of V, U and M."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphconv.core.sizes import ceil_div, round_up
from graphconv.core.tensors import Shape
from graphconv.nodes.base import Memory, Span
from graphconv.nodes.launch.guessed_scale import HEADROOM_BITS, probed
from graphconv.nodes.launch.launches import WARP
from graphconv.nodes.reference import (
    as_dense,
    exponent_for_peak,
    finite_peak,
    load,
    per_channel,
    rounded,
    settled_exponents,
    split_halves,
    store,
    take_or_zero,
    with_border,
    zero_padded,
)
from graphconv.nodes.winograd.output_transform import BLOCK_TILES
from graphconv.nodes.winograd.row_input import THREADS, run_tiles
from graphconv.numerics.convolution import Float64
from graphconv.numerics.winograd.domains import RANGE_BITS
from graphconv.numerics.winograd.tiling import Tiling

if TYPE_CHECKING:
    from graphconv.nodes.winograd.between import WinogradBetween
    from graphconv.nodes.winograd.filter_transform import WinogradFilter
    from graphconv.nodes.winograd.input_transform import WinogradInput
    from graphconv.nodes.winograd.output_transform import WinogradOutput
    from graphconv.nodes.winograd.range_scan import RangeScan
    from graphconv.nodes.winograd.row_input import RowInput, RowRepair
    from graphconv.nodes.winograd.weight_gradient import WinogradWeightGradient


class _Windows(NamedTuple):
    """Where some tiles lie in x or y. Each array is (tiles, points of a window)."""

    coordinates: tuple[NDArray[Any], ...]  # the sample, then each spatial axis
    inside: NDArray[np.bool_]

    @classmethod
    def of(cls, tiling: Tiling, span: Span, first_taps: Shape | None = None) -> _Windows:
        """Over x, for the piece of the filter that starts at `first_taps`. Without those, over y."""
        axes, over_x = tiling.axes, first_taps is not None
        counts = [axis.tiles for axis in axes]
        samples, in_sample = np.divmod(span.start + np.arange(span.length)[:, None], math.prod(counts))
        shape = [axis.transform.size if over_x else axis.transform.outputs for axis in axes]
        steps = np.indices(shape).reshape(len(axes), -1) + np.reshape(first_taps or 0, (-1, 1))
        coordinates, inside = [samples], samples < tiling.batch
        # Flat, as NumPy 2.4 unravels a column of more than 8,192 indices wrongly.
        tiles = np.array(np.unravel_index(in_sample[:, 0], counts))[..., None]
        for axis, tile, step in zip(axes, tiles, steps, strict=True):
            at = axis.first_output(tile) + step * axis.dilation - (axis.pad_before if over_x else 0)
            coordinates.append(at)
            inside = inside & (at >= 0) & (at < (axis.input_size if over_x else axis.output_size))
        return cls(np.broadcast_arrays(*coordinates), inside)

    @property
    def points(self) -> tuple[Any, ...]:
        """It picks (points inside, channels) from a tensor."""
        samples, *space = (at[self.inside] for at in self.coordinates)
        return samples, slice(None), *space

    def gather(self, tensor: Float64) -> Float64:
        """(tiles, points of a window, channels), with zeros outside the tensor."""
        tiles = np.zeros((*self.inside.shape, tensor.shape[1]))
        tiles[self.inside] = tensor[self.points]
        return tiles


def _matrix(tiling: Tiling, role: str) -> Float64:
    """All the axes' matrices as one, for a flattened tile."""
    matrix: NDArray[Any] = np.ones((1, 1))
    for axis in tiling.axes:
        matrix = np.kron(matrix, axis.transform.array(role))
    return matrix


def _piece_taps(tiling: Tiling) -> Iterator[list[range]]:
    """Each piece's taps of the filter, by axis. Pieces count from its end."""
    axes = list(zip(tiling.axes, tiling.piece_steps[-len(tiling.axes) :], strict=True))
    for piece in range(tiling.pieces):
        yield [axis.piece_taps((-1 - piece // step) % axis.pieces) for axis, step in axes]


def _first_taps(tiling: Tiling) -> Iterator[Shape]:
    return (tuple(taps.start for taps in piece) for piece in _piece_taps(tiling))


def _piece_indices(tiling: Tiling) -> Iterator[tuple[Any, ...]]:
    return ((..., *(slice(taps.start, taps.stop) for taps in piece)) for piece in _piece_taps(tiling))


def _piece_shape(tiling: Tiling) -> Shape:
    return tuple(axis.transform.taps for axis in tiling.axes)


def range_scan(node: RangeScan, memory: Memory, span: Span) -> None:
    samples, parts = node.peaks.spec.shape
    runs = np.concatenate([load(memory, run) for run in node.runs], axis=1)
    part_size = ceil_div(runs.shape[1] // node.vec_size, parts) * node.vec_size
    peaks = finite_peak(zero_padded(runs, (samples, parts * part_size)).reshape(-1, part_size), 1)
    store(memory, as_dense(node.peaks, peaks.shape), peaks[span.units], span.units)


def input_transform(node: WinogradInput, memory: Memory, span: Span) -> None:
    # The transposing kernel has no prologue.
    x = load(memory, node.x) if node.transposes else _apply_prologue(node, memory)
    tiles = _input_tiles(node, x, span)
    if node.sample_peaks is None:
        peaks = finite_peak(tiles, (1, 2, 3))
    else:
        peaks = load(memory, node.sample_peaks).max(axis=1)
        peaks = peaks[_Windows.of(node.tiling, span).coordinates[0][:, 0] * (len(peaks) > 1)]
    if (other := node.counterpart) is not None:
        rows, stride = other.steps(node.tiling)
        theirs = memory[other.exponents][np.arange(node.extent)[span.units] // rows * stride]
        tiles = np.ldexp(tiles, (memory[other.least][0] - theirs).reshape(-1, 1, 1, 1))
    _store_v(node, memory, tiles, peaks)


def row_input(node: RowInput, memory: Memory) -> None:
    x = _apply_prologue(node, memory)
    points = np.moveaxis(x, 1, -1)
    chunks = zero_padded(points, (*points.shape[:-1], round_up(x.shape[1], node.chunk)))
    space = (axis.input_size for axis in node.tiling.upright_axes)
    peaks = finite_peak(chunks.reshape(len(x), *space, -1, node.chunk), 5)
    probes = peaks.reshape(len(x), -1)[:, probed(peaks[0].size)]
    guesses = exponent_for_peak(probes.max(axis=1), HEADROOM_BITS)
    memory[node.guesses.exponents][...] = guesses
    store(memory, node.guesses.peaks, _block_peaks(node, peaks))
    _store_rows(node, memory, x, guesses)


def _block_peaks(node: RowInput, peaks: Float64) -> Float64:
    """From those of (sample, plane, row, column, chunk)."""
    grid, (_, height, width) = node.grid, node.tiling.upright_axes
    rounds, phase = np.divmod(np.arange(grid.plane_runs)[:, None], height.dilation)
    step = run_tiles(height.transform) * height.transform.outputs
    rows = (rounds * step + np.arange(step + height.transform.taps - 1)) * height.dilation + phase
    runs = take_or_zero(peaks, rows.ravel() - height.pad_before, 2)
    runs = runs.reshape(*peaks.shape[:2], *rows.shape, *peaks.shape[3:]).max(axis=3)
    runs = take_or_zero(runs, np.arange(width.tiles) - width.pad_before, 3)
    samples, parts = node.guesses.peaks.spec.shape
    cuts = grid.slow_places, grid.fast_places, grid.slow_chunks, grid.fast_chunks
    runs = runs.reshape(samples, -1, runs.shape[-1])
    runs = zero_padded(runs, (samples, math.prod(cuts[:2]), math.prod(cuts[2:])))
    runs = runs.reshape(samples, *cuts).swapaxes(2, 3).reshape(samples, -1)
    runs = zero_padded(runs, (samples, parts * node.block_runs))
    if grid.exchanges_runs:  # blocks take rounds in turn
        runs = runs.reshape(samples, -1, parts, THREADS).swapaxes(1, 2)
    return finite_peak(runs.reshape(samples, parts, -1), 2)


def row_repair(node: RowRepair, memory: Memory) -> None:
    assert node.tile_exponents is not None
    exponents, missed = settled_exponents(memory, node.guesses)
    memory[node.tile_exponents][...] = exponents
    if missed.any():
        _store_rows(replace(node, tile_exponents=None), memory, _apply_prologue(node, memory), exponents)


def _store_rows(node: RowInput, memory: Memory, x: Float64, exponents: NDArray[np.int32]) -> None:
    scaled = np.ldexp(x, per_channel(exponents, x.ndim - 1))
    _store_v(node, memory, _input_tiles(node, scaled, Span(0, node.tiling.tiles)), np.zeros(0))


def _apply_prologue(node: WinogradInput, memory: Memory) -> Float64:
    x = np.concatenate([load(memory, part) for part in node.ends.parts(node.x)], axis=2)
    x = rounded(node.prologue.fused.evaluate(memory, x), node.x.spec.dtype)
    for axis, factor in enumerate(node.prologue.factors, start=2):
        x = x.repeat(factor, axis)
    return with_border(x, node.border)


def _input_tiles(node: WinogradInput, x: Float64, span: Span) -> Float64:
    """(tiles, pieces, points of a window, channels)."""
    pieces = _first_taps(node.tiling) if node.role == "input" else [None]
    return np.stack([_Windows.of(node.tiling, span, first_taps).gather(x) for first_taps in pieces], axis=1)


def _store_v(node: WinogradInput, memory: Memory, tiles: Float64, peaks: Float64) -> None:
    rows, (positions, groups, _, row_length) = len(tiles), node.v.spec.shape
    if node.tile_exponents is not None:
        memory[node.tile_exponents][:rows] = exponents = exponent_for_peak(peaks)
        tiles = np.ldexp(tiles, exponents.reshape(-1, 1, 1, 1))
    v = (_matrix(node.tiling, node.role) @ tiles).reshape(rows, node.pieces, positions, groups, -1)
    v = zero_padded(v, (*v.shape[:-1], node.columns // groups)).transpose(2, 3, 0, 1, 4)
    low_part = 0 if node.role == "input" and not node.halves_once else 1
    parts = split_halves(v, node.domain.operand_dtype, node.parts, low_part)
    # Parts lie side by side in a row, or else one after another in each chunk of rows.
    chunks = [part.reshape(positions, groups, rows // (node.chunk_rows or 1), -1) for part in parts]
    stored = np.concatenate(chunks, axis=3).reshape(positions, groups, -1, row_length)
    store(memory, node.v, stored, np.s_[:, :, : stored.shape[2]])


def filter_transform(node: WinogradFilter, memory: Memory, span: Span) -> None:
    tiling, w = node.tiling, load(memory, node.w)
    positions, groups, padded_filters, row_length = node.u.spec.shape
    channels = row_length // (node.parts * tiling.pieces)
    # Merged groups lie on the diagonal of one of U's.
    own = w.reshape(groups, node.merged_groups, -1, *w.shape[1:])
    filters = np.zeros((groups, padded_filters, channels, *own.shape[4:]))
    height, width = own.shape[2:4]
    for at in range(node.merged_groups):
        filters[:, at * height : (at + 1) * height, at * width : (at + 1) * width] = own[:, at]

    shape = (*filters.shape[:3], *_piece_shape(tiling))
    pieces = np.concatenate([zero_padded(filters[index], shape) for index in _piece_indices(tiling)], axis=2)
    taps = pieces.reshape(node.extent, tiling.pieces * channels, -1)[span.units]
    if node.channel_exponents is not None and node.peaks is not None:
        exponent = exponent_for_peak(np.ldexp(load(memory, node.peaks).max(), node.sum_bits))
        memory[node.channel_exponents][...] = exponent
        taps = np.ldexp(taps, exponent)
    elif node.channel_exponents is not None:
        exponents = exponent_for_peak(finite_peak(taps, 2).sum(axis=1))
        memory[node.channel_exponents][span.units] = exponents
        taps = np.ldexp(taps, exponents.reshape(-1, 1, 1))
    u = (taps @ _matrix(tiling, "filter").T).transpose(2, 0, 1)
    group, row = np.divmod(np.arange(node.extent)[span.units], padded_filters)
    parts = split_halves(u, node.u.spec.dtype, node.parts)
    store(memory, node.u, np.concatenate(parts, axis=2), np.s_[:positions, group, row])


def output_transform(node: WinogradOutput, memory: Memory, span: Span) -> None:
    windows = _Windows.of(node.tiling, span)
    y = _finished(node, memory, windows)
    store(memory, node.y, y[windows.points], windows.points)
    if node.y.spec.channels_last:  # the transposing kernel gathers nothing
        _gather_moments(node, memory, windows, y)
        _gather_peaks(node, memory, windows, y)


def _finished(node: WinogradOutput, memory: Memory, windows: _Windows) -> Float64:
    """All of y, rounded. Only what lies inside the windows has any meaning."""
    tiling, y, rows = node.tiling, node.y.spec, np.arange(len(windows.inside))
    m = load(memory, node.m)[:, :, rows].transpose(2, 0, 1, 3)
    if node.tile_exponents is not None and node.channel_exponents is not None:
        if node.exponents_per_sample:
            rows = rows // (tiling.tiles // tiling.batch) * node.exponents_per_sample
        of_tiles = memory[node.tile_exponents][rows].reshape(-1, 1, 1, 1)
        m = np.ldexp(m, RANGE_BITS - of_tiles - memory[node.channel_exponents].reshape(m.shape[2:]))
    m = m[..., : y.shape[1] // m.shape[2]].reshape(len(rows), tiling.positions, -1)
    sums = np.zeros(y.shape)
    sums[windows.points] = (_matrix(tiling, "output") @ m)[windows.inside]
    return rounded(node.epilogue.evaluate(memory, sums), y.dtype)


def _gather_moments(node: WinogradOutput, memory: Memory, windows: _Windows, y: Float64) -> None:
    if node.moments is None:
        return
    samples, parts = node.tiling.batch, node.blocks_per_sample

    def by_part(tiles: NDArray[Any]) -> NDArray[Any]:
        """(N, parts, the points of a block's tiles, channels)."""
        tiles = tiles.reshape(samples, -1, *tiles.shape[1:])
        whole_blocks = zero_padded(tiles, (samples, parts * BLOCK_TILES, *tiles.shape[2:]))
        return whole_blocks.reshape(samples, parts, -1, tiles.shape[-1])

    values, inside = by_part(windows.gather(y)), by_part(windows.inside[..., None])
    store(memory, node.moments.means, values.mean(axis=2, where=inside))
    store(memory, node.moments.variances, values.var(axis=2, where=inside))
    store(memory, node.moments.counts, inside.sum(axis=(2, 3)))


def _gather_peaks(node: WinogradOutput, memory: Memory, windows: _Windows, y: Float64) -> None:
    """One for each tile and each warp's run of M's columns."""
    if node.peaks is None:
        return
    _, groups, tiles, columns = node.m.spec.shape
    of_channels = finite_peak(windows.gather(y), 1).reshape(tiles, groups, -1)
    of_columns = zero_padded(of_channels, (tiles, groups, columns)).reshape(tiles, -1)
    peaks = np.maximum.reduceat(of_columns, np.arange(0, groups * columns, WARP * node.vec_size), axis=1)
    store(memory, as_dense(node.peaks, peaks.shape), peaks)


def output_input_transform(node: WinogradBetween, memory: Memory, span: Span) -> None:
    """Each sample has one scale. The kernel has no prologue, and gathers nothing."""
    output, transform = node.output, node.input
    y = _finished(output, memory, _Windows.of(output.tiling, Span(0, output.extent)))
    if node.writes_y:
        store(memory, output.y, y)
    peaks = finite_peak(y.reshape(len(y), -1), 1).repeat(transform.extent // len(y))
    _store_v(transform, memory, _input_tiles(transform, y, Span(0, transform.extent)), peaks)


def weight_gradient(node: WinogradWeightGradient, memory: Memory, span: Span) -> None:
    tiling, m = node.tiling, load(memory, node.m)
    filters, channels = node.dw.spec.shape[:2]
    m = m.reshape(tiling.positions, -1, node.chunks, *m.shape[2:]).sum(axis=2)
    m = m[:, :, : filters // m.shape[1]].reshape(tiling.positions, filters, tiling.pieces, -1)[..., :channels]
    if node.input_exponents is not None and node.gradient_exponents is not None:
        m = np.ldexp(m, -memory[node.input_exponents][0] - memory[node.gradient_exponents][0])
    pieces = m.transpose(2, 1, 3, 0) @ _matrix(tiling, "filter_gradient").T
    dw = np.zeros(node.dw.spec.shape)
    for piece, index in zip(pieces, _piece_indices(tiling), strict=True):
        dw[index] = piece.reshape(filters, channels, *_piece_shape(tiling))[
            tuple(map(slice, dw[index].shape))
        ]
    store(memory, node.dw, dw[span.units], span.units)
