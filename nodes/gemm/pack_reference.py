"""Packing an operand, and repairing its scale, in plain NumPy."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from graphconv.core.sizes import round_up
from graphconv.nodes.base import Memory, Span
from graphconv.nodes.gemm.operand_pack import CHUNK, CHUNKS_PER_THREAD
from graphconv.nodes.launch.guessed_scale import HEADROOM_BITS, probed
from graphconv.nodes.reference import (
    as_dense,
    exponent_for_peak,
    finite_peak,
    load,
    settled_exponents,
    split_halves,
    store,
    take_or_zero,
    zero_padded,
)
from graphconv.numerics.convolution import Float64

if TYPE_CHECKING:
    from graphconv.nodes.gemm.operand_pack import OperandPack, OperandRepair, PackGrid
    from graphconv.nodes.gemm.tap_pack import TapPack


def pack(node: OperandPack, memory: Memory, span: Span) -> None:
    grid, values = node.grid, _by_point(node, memory)
    if node.guesses is not None:
        peaks = _chunk_peaks(grid, values)
        guesses = exponent_for_peak(peaks[:, probed(grid.scope_chunks)].max(axis=1), HEADROOM_BITS)
        memory[node.guesses.exponents][...] = guesses
        values = np.ldexp(values, guesses.reshape(-1, 1, 1, 1))
        # A scope's blocks take turns at its chunks.
        blocks = np.arange(grid.scope_chunks) // (CHUNKS_PER_THREAD * grid.threads) % grid.parts
        for block in range(grid.parts):
            store(memory, node.guesses.peaks, finite_peak(peaks[:, blocks == block], 1), np.s_[:, block])
    _store_packed(node, memory, values, slice(None))


def repair(node: OperandRepair, memory: Memory, span: Span) -> None:
    first_try = node.pack
    assert first_try.guesses is not None
    exponents, missed = settled_exponents(memory, first_try.guesses)
    memory[node.exponents][...] = exponents.repeat(first_try.grid.scope_samples)
    values = np.ldexp(_by_point(first_try, memory), exponents.reshape(-1, 1, 1, 1))
    _store_packed(first_try, memory, values, missed)


def _by_point(node: OperandPack, memory: Memory) -> Float64:
    """The source as (scopes, points, groups, a group's channels in whole chunks)."""
    grid = node.grid
    shape = (grid.scopes, grid.points, grid.groups)
    values = np.moveaxis(load(memory, node.source), 1, -1).reshape(*shape, grid.channels)
    return zero_padded(values, (*shape, round_up(grid.channels, CHUNK)))


def _store_packed(node: OperandPack, memory: Memory, values: Float64, scopes: Any) -> None:
    halves = np.concatenate(split_halves(values, node.packed.spec.dtype, 2 if node.split else 1), axis=3)
    store(memory, as_dense(node.packed, halves.shape), halves[scopes], scopes)


def _chunk_peaks(grid: PackGrid, values: Float64) -> Float64:
    """(scopes, chunks), in the order in which the kernel numbers those."""
    peaks = finite_peak(values.reshape(*values.shape[:2], grid.point_chunks, CHUNK), 3)
    points = round_up(grid.points, grid.fast_points)
    peaks = zero_padded(peaks, (grid.scopes, points, grid.slow_chunks * grid.fast_chunks))
    peaks = peaks.reshape(grid.scopes, -1, grid.fast_points, grid.slow_chunks, grid.fast_chunks)
    return peaks.swapaxes(2, 3).reshape(grid.scopes, -1)


def tap_pack(node: TapPack, memory: Memory) -> None:
    shape, taps = node.y.spec.shape, []
    for tap in np.ndindex(*node.window):
        values = load(memory, node.x)
        for axis, (shift, step, before) in enumerate(
            zip(tap, node.stride, node.padding, strict=True), start=2
        ):
            values = take_or_zero(values, np.arange(shape[axis]) * step + shift - before, axis)
        taps.append(values)
    store(memory, as_dense(node.y, channels_last=True), zero_padded(np.concatenate(taps, axis=1), shape))
