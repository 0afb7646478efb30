"""The Hopper kernels in plain NumPy."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from graphconv.core.dtypes import DType
from graphconv.core.phases import group_channels
from graphconv.core.problems import ConvProblem
from graphconv.core.sizes import ceil_div
from graphconv.core.tensors import Shape, TensorSpec
from graphconv.nodes.base import Memory, Span
from graphconv.nodes.gemm.implicit_gemm import Operand
from graphconv.nodes.gemm.reference import sums_of_halves, unpacked, unscaled, unswapped
from graphconv.nodes.hopper.fused_grid import TILE_INPUTS, TILE_OUTPUTS, upright
from graphconv.nodes.reference import (
    as_dense,
    load,
    point_numbers,
    rounded,
    store,
    take_or_zero,
    with_border,
    write_result,
)
from graphconv.numerics import convolution
from graphconv.numerics.convolution import Float64
from graphconv.numerics.winograd.mixing import butterfly, mixing

if TYPE_CHECKING:
    from graphconv.nodes.hopper.batched_gemm import HopperBatchedGemm
    from graphconv.nodes.hopper.convolution import HopperConvolution
    from graphconv.nodes.hopper.implicit_gemm import HopperImplicitGemm
    from graphconv.nodes.hopper.patch_gradient import GradientGrid, PatchWeightGradient
    from graphconv.nodes.hopper.patches import PatchConvolution
    from graphconv.nodes.hopper.resident import ResidentGemm
    from graphconv.nodes.hopper.weight_gradient import HopperWeightGradient
    from graphconv.nodes.hopper.winograd_fused import FusedWinograd
    from graphconv.nodes.hopper.winograd_rows import RowsWinograd


def batched_gemm(node: HopperBatchedGemm, memory: Memory, span: Span) -> None:
    v, u = load(memory, as_dense(node.v)), load(memory, as_dense(node.u))
    left, right = np.split(v, node.halves, axis=3), np.split(u, node.halves, axis=3)
    if node.fold is not None:
        left = [_with_folded_taps(node, half) for half in left]
    m = left[0] @ np.sum(right, axis=0).mT
    if node.halves == 2:
        m += left[1] @ right[0].mT
    rows = np.s_[:, :, : span.length]
    store(memory, as_dense(node.m), node.factor * m[rows], rows)


def _with_folded_taps(node: HopperBatchedGemm, v: Float64) -> Float64:
    """V with a row for each of M's, in which the planes that the taps read lie side by side."""
    assert node.fold is not None
    samples, axis = node.fold
    planes = v.reshape(*v.shape[:2], samples, axis.input_size, -1, v.shape[3])
    firsts = np.arange(axis.output_size) - axis.pad_before
    taps = [take_or_zero(planes, firsts + tap * axis.dilation, 3) for tap in range(axis.pieces)]
    return np.concatenate(taps, axis=5).reshape(*v.shape[:2], node.rows, -1)


def implicit_gemm(node: HopperImplicitGemm, memory: Memory, span: Span) -> None:
    problem, split = node.problem, node.split_operands
    gathered, _ = group_channels(problem)
    x = unpacked(memory, node.left, problem.groups, gathered, split=split, has_map=True)
    w = unswapped(problem, unpacked(memory, node.right, 1, gathered, split=split))
    _write_results(node, memory, sums_of_halves(problem, x, w))


def weight_gradient(node: HopperWeightGradient, memory: Memory, span: Span) -> None:
    problem, split = node.problem, node.split_operands
    dy = unpacked(memory, node.left, problem.groups, problem.group_out_channels, split=split)
    x = unpacked(memory, node.right, problem.groups, problem.group_in_channels, split=split)
    writer = replace(node.writer, result=as_dense(node.writer.result, channels_last=True))
    for part in range(writer.splits):
        own = np.where(point_numbers(problem.y) // node.shape.tap_terms == part, dy, 0.0)
        write_result(writer, memory, unscaled(node, memory, sums_of_halves(problem, x, own)), part)


def patch_gradient(node: PatchWeightGradient, memory: Memory, span: Span) -> None:
    """The parts of the sum take the tiles in turn."""
    problem, grid, splits = node.problem, node.grid, node.writer.splits
    dy, x = (
        unpacked(memory, operand, 1, tensor.shape[1], split=False, has_map=True).reshape(
            *tensor.shape[:2], *grid.map_grid(tensor)[1:]
        )
        for operand, tensor in ((node.left, problem.y), (node.right, problem.x))
    )
    padding, dilation = (
        grid.arranged((before for before, _ in problem.padding), 0),
        grid.arranged(problem.dilation, 1),
    )
    parts = np.zeros((splits, *problem.w.shape[:2], *grid.taps))
    for tap in np.ndindex(grid.taps):
        plane, row, column = (
            index * step - before for index, step, before in zip(tap, dilation, padding, strict=True)
        )
        products = _by_tile(grid, dy, (-plane, 0, 0)) @ _by_tile(grid, x, (0, row, column)).mT
        products = products.reshape(-1, *problem.w.shape[:2])
        np.add.at(parts[(..., *tap)], np.arange(grid.summed_tiles) % splits, products)
    for part, sums in enumerate(parts):
        write_result(node.writer, memory, unscaled(node, memory, sums.reshape(problem.w.shape)), part)


def _by_tile(grid: GradientGrid, values: Float64, shifts: Shape) -> Float64:
    """(tiles, groups, channels, a tile's points), from those that lie `shifts` further on."""
    cuts = list(zip(grid.sample_tiles, grid.tile.size, strict=True))
    for axis, ((count, size), shift) in enumerate(zip(cuts, shifts, strict=True), start=2):
        values = take_or_zero(values, np.arange(count * size) + shift, axis)
    tiles = values.reshape(*values.shape[:2], *itertools.chain(*cuts)).transpose(0, 2, 4, 6, 1, 3, 5, 7)
    return tiles.reshape(grid.summed_tiles, grid.problem.groups, -1, math.prod(grid.tile.size))


def fused_winograd(node: FusedWinograd, memory: Memory, span: Span) -> None:
    """F(2, 3) along H. Along D and W, each of the four positions is a direct convolution."""
    problem, (x,) = _input_of(node, memory)
    across = _across_rows(problem)
    x = x.reshape(*x.shape[:2], *upright(x.shape[2:], 1))
    above = upright((before for before, _ in problem.padding), 0)[1]
    tops = TILE_OUTPUTS * np.arange(across.y.shape[3]) - above
    d0, d1, d2, d3 = (take_or_zero(x, tops + row, 3) for row in range(TILE_INPUTS))
    v = (
        _rounded_in_range(sums, node.left.packed.spec.dtype) for sums in (d2 - d0, d2 + d1, d2 - d1, d3 - d1)
    )

    # A row of U is (tap along W, tap along D, padded channel), and its taps count from the filter's end.
    filters, channels, planes, _, width = across.w.shape
    u = load(memory, as_dense(node.right.packed)).reshape(TILE_INPUTS, filters, width, 1, planes, -1)
    u = u[:, :, ::-1, :, ::-1, :channels].transpose(0, 1, 5, 4, 3, 2)

    m0, m1, m2, m3 = (convolution.sums(across, *operands) for operands in zip(v, u, strict=True))
    tiles = np.stack([m0 + 2 * (m1 + m2), m3 + 2 * (m1 - m2)], axis=4)
    rows = tiles.reshape(*m0.shape[:3], -1, m0.shape[4])[..., : upright(problem.y.shape[2:], 1)[1], :]
    _write_results(node, memory, rows.reshape(problem.y.shape))


def rows_winograd(node: RowsWinograd, memory: Memory) -> None:
    grid, (depth, height, width) = node.grid, node.grid.tiling.upright_axes
    found, m = mixing(node.transform), _rows_products(node, memory)
    sets = np.zeros((node.transform.outputs, *m.shape[1:]))
    for pair, step in zip(found.pairs, found.steps, strict=True):
        sets[[0, -1]] += m[list(pair)]
        before, sets = butterfly(sets), np.zeros_like(sets)
        for target, source in zip(*step.matrix.nonzero(), strict=True):
            sets[target] += step.matrix[target, source] * before[source]
        if not node.split_operands:
            sets[step.parks] = rounded(sets[step.parks], DType.FLOAT16)
    sets[list(found.ends)] += m[list(found.ends.values())]

    rounds, phase = np.divmod(np.arange(height.output_size), height.dilation)
    rounds, output = np.divmod(rounds, len(sets))
    tiles = found.gains.reshape(-1, 1, 1, 1) * sets
    tiles = tiles.reshape(
        len(sets), grid.tiling.batch, depth.output_size, grid.tile_rows, grid.summed_width, -1
    )
    rows = tiles[output, :, :, rounds * height.dilation + phase, : width.output_size]
    _write_results(node, memory, rows.transpose(1, 4, 2, 0, 3).reshape(node.problem.y.shape))


def _rows_products(node: RowsWinograd, memory: Memory) -> Float64:
    """M, as (position, segment, row, column)."""
    grid, shape, positions = node.grid, node.shape, node.transform.size
    depth, _, last = grid.tiling.three_axes
    v = load(memory, as_dense(node.left.packed))
    v = v.reshape(positions, shape.gemms, -1, shape.halves, shape.tap_terms)
    # A row of U is (half, tap along W, tap along D, channel), and its taps count from the filter's end.
    u = load(memory, as_dense(node.right.packed))
    u = u.reshape(positions, 1, shape.columns, shape.halves, last.pieces, depth.pieces, -1)
    m = np.zeros((positions, shape.gemms, shape.rows, shape.columns))
    firsts = np.arange(shape.rows)
    firsts += firsts // grid.summed_width * (grid.pitch - grid.summed_width)
    for d, w in np.ndindex(depth.pieces, last.pieces):
        shift = (d * depth.dilation - depth.pad_before) * grid.plane_rows + w * last.dilation
        left, right = take_or_zero(v, firsts + shift, 2), u[:, :, :, :, -1 - w, -1 - d]
        m += left[:, :, :, 0] @ right.sum(axis=3).mT
        if node.split_operands:
            m += left[:, :, :, 1] @ right[:, :, :, 0].mT
    return m


def resident_gemm(node: ResidentGemm, memory: Memory, span: Span) -> None:
    problem, x = _input_of(node, memory)
    w = unpacked(memory, node.right, 1, problem.group_in_channels, split=node.split_operands)
    _write_results(node, memory, sums_of_halves(problem, x, w))


def _input_of(node: PatchConvolution, memory: Memory) -> tuple[ConvProblem, Float64]:
    """The halves of x after the prologue and with the border, and the problem that takes those."""
    problem, border = node.problem, node.border
    parts = (
        unpacked(
            memory,
            Operand(part),
            problem.groups,
            problem.group_in_channels,
            split=node.split_operands,
            has_map=True,
        )
        for part in node.ends.parts(node.left.packed)
    )
    x = np.concatenate(list(parts), 3)
    if node.prologue:
        x = rounded(node.prologue.evaluate(memory, x[0]), node.left.packed.spec.dtype)[None]
    if not border:
        return problem, x
    x = with_border(x, border)
    padding = tuple(
        (0, 0) if any(pads) else own for pads, own in zip(border.amounts, problem.padding, strict=True)
    )
    return replace(problem, x=TensorSpec.dense(x.shape[1:], problem.x.dtype), padding=padding), x


def _write_results(node: HopperConvolution, memory: Memory, sums: Float64) -> None:
    write_result(node.writer, memory, unscaled(node, memory, sums))
    result = node.writer.result
    y = load(memory, result)
    if node.second:
        second = node.second.result.view(result.spec.shape, result.spec.strides)
        store(memory, second, node.second.fused.evaluate(memory, y))
    if node.moments:  # as if the last block had got every row
        joined = y.swapaxes(0, 1)[None] if node.moments.means.spec.shape[0] == 1 else y
        points = joined.reshape(*joined.shape[:2], -1)
        found = points.mean(axis=2), points.var(axis=2), np.array(points.shape[2])
        for buffer, values in zip(map(as_dense, node.moments), found, strict=True):
            store(memory, buffer, np.zeros(()))
            store(memory, buffer, values, np.s_[:, -1])


def _across_rows(problem: ConvProblem) -> ConvProblem:
    """The 3-D convolution from one position of V to that of M. Its H counts rows of tiles."""

    def with_height(spec: TensorSpec, height: int) -> TensorSpec:
        depth, _, width = upright(spec.shape[2:], 1)
        return TensorSpec.dense((*spec.shape[:2], depth, height, width), spec.dtype)

    tile_rows = ceil_div(upright(problem.y.shape[2:], 1)[1], TILE_OUTPUTS)
    before, after = (upright(side, 0) for side in zip(*problem.padding, strict=True))
    return replace(
        problem,
        x=with_height(problem.x, tile_rows),
        w=with_height(problem.w, 1),
        y=with_height(problem.y, tile_rows),
        stride=(1, 1, 1),
        padding=((before[0], after[0]), (0, 0), (before[2], after[2])),
        dilation=upright(problem.dilation, 1),
    )


def _rounded_in_range(v: Float64, dtype: DType) -> Float64:
    """Where V overflows, the kernel goes round again with x halved."""
    first_round = rounded(v, dtype)
    return np.where(np.isfinite(first_round), first_round, 2 * rounded(v / 2, dtype))
