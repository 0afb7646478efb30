"""The GEMMs, and the nodes that serve them, in plain NumPy."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from graphconv.core.dtypes import DType
from graphconv.core.errors import ScheduleError
from graphconv.core.problems import ConvProblem, Direction
from graphconv.core.sizes import round_up
from graphconv.nodes.base import Buffer, Memory, Span
from graphconv.nodes.gemm.config import STAGE_TERMS
from graphconv.nodes.gemm.implicit_gemm import GemmShape
from graphconv.nodes.gemm.operand_pack import CHUNK
from graphconv.nodes.launch import geometry
from graphconv.nodes.launch.launches import GemmLaunch, Matrices
from graphconv.nodes.reference import (
    as_dense,
    as_tf32,
    load,
    per_channel,
    point_numbers,
    store,
    write_result,
)
from graphconv.numerics import convolution
from graphconv.numerics.convolution import Float64

if TYPE_CHECKING:
    from graphconv.nodes.gemm.batched_gemm import BatchedGemm
    from graphconv.nodes.gemm.implicit_gemm import ImplicitGemm, ImplicitGemmNode, Operand
    from graphconv.nodes.gemm.pointer_table import PointerTable
    from graphconv.nodes.gemm.split_sum import SplitSum


def batched_gemm(node: BatchedGemm, memory: Memory, span: Span) -> None:
    gemm = node.library_launch(span)
    if gemm.pointer_table and not np.array_equal(_table(gemm, memory), _addresses(gemm, memory)):
        raise ScheduleError(f"{node.name}: the pointer table does not point at its matrices")
    left, right, product = _stacks(gemm)
    store(memory, product, gemm.factor * load(memory, left) @ load(memory, right).mT)


def pointer_table(node: PointerTable, memory: Memory, span: Span) -> None:
    gemm = node.gemm.library_launch(span)
    _table(gemm, memory)[...] = _addresses(gemm, memory)


def _stacks(gemm: GemmLaunch) -> tuple[Buffer, Buffer, Buffer]:
    """The left, right and product matrices, as the library is told of them."""

    def view(stack: Matrices, rows: int, columns: int) -> Buffer:
        strides = (1, stack.line_stride) if stack.column_major else (stack.line_stride, 1)
        return stack.buffer.view((gemm.count, rows, columns), (stack.matrix_stride, *strides), stack.offset)

    return (
        view(gemm.left, gemm.rows, gemm.depth),
        view(gemm.right, gemm.columns, gemm.depth),
        view(gemm.product, gemm.rows, gemm.columns),
    )


def _addresses(gemm: GemmLaunch, memory: Memory) -> list[list[int]]:
    return [[matrix.ctypes.data for matrix in memory[stack]] for stack in _stacks(gemm)]


def _table(gemm: GemmLaunch, memory: Memory) -> NDArray[np.uint64]:
    assert gemm.pointer_table is not None
    return memory[gemm.pointer_table].view(np.uint64)[:, : gemm.count, 0]


def split_sum(node: SplitSum, memory: Memory, span: Span) -> None:
    write_result(node.writer, memory, load(memory, node.partials).sum(axis=0))


def unpacked(
    memory: Memory, operand: Operand, groups: int, channels: int, *, split: bool, has_map: bool = False
) -> Float64:
    """(halves, outer, `channels` of each group, space...), still scaled. Only a map follows strides."""
    packed = load(memory, operand.packed if has_map else as_dense(operand.packed, channels_last=True))
    if operand.packed.spec.dtype is DType.FLOAT32:  # the copy engine rounds it to TF32
        packed = as_tf32(packed)
    (outer, length, *space), halves = packed.shape, 2 if split else 1
    padded = packed.reshape(outer, groups, halves, length // groups // halves, *space)
    return np.moveaxis(padded[:, :, :, :channels], 2, 0).reshape(halves, outer, groups * channels, *space)


def unscaled(node: ImplicitGemmNode, memory: Memory, sums: Float64) -> Float64:
    """The left operand's scales are the samples', and the right one's the result's channels'.

    A weight gradient sums over the samples, so each of its operands has one scale.
    """
    count = 1 if node.problem.direction is Direction.BACKWARD_WEIGHTS else None
    for operand, later_axes in ((node.left, sums.ndim - 1), (node.right, sums.ndim - 2)):
        if operand.exponents is not None:
            sums = np.ldexp(sums, -per_channel(memory[operand.exponents][:count], later_axes))
    return sums


def sums_of_halves(problem: ConvProblem, first: Float64, second: Float64) -> Float64:
    """The product of two low halves is left out."""
    sums = convolution.sums(problem, first[0], second.sum(axis=0))
    return sums + convolution.sums(problem, first[1], second[0]) if len(first) == 2 else sums


def implicit_gemm(node: ImplicitGemm, memory: Memory, span: Span) -> None:
    problem, split = node.problem, node.split_operands
    groups, (gathered, produced) = problem.groups, geometry.group_channels(problem)
    left = unpacked(memory, node.left, groups, gathered, split=split)
    if problem.direction is Direction.BACKWARD_WEIGHTS:
        right, terms = unpacked(memory, node.right, groups, produced, split=split), point_numbers(problem.y)
    else:
        right, terms = unpacked(memory, node.right, 1, gathered, split=split), _term_numbers(problem)
    stages = GemmShape.of(problem).stages_per_split(node.config, split_operands=split)
    for part in range(node.config.splits):
        own = np.where(terms // (stages * STAGE_TERMS // len(left)) == part, right, 0.0)
        sums = sums_of_halves(problem, left, unswapped(problem, own))
        write_result(node.writer, memory, unscaled(node, memory, sums), part)


def unswapped(problem: ConvProblem, halves: Float64) -> Float64:
    """The right operand as the problem has it: a data gradient's comes with its channel axes swapped."""
    if problem.direction is not Direction.BACKWARD_DATA:
        return halves
    gathered, produced = geometry.group_channels(problem)
    grouped = halves.reshape(len(halves), problem.groups, produced, gathered, -1)
    return grouped.swapaxes(2, 3).reshape(len(halves), *problem.w.shape)


def _term_numbers(problem: ConvProblem) -> NDArray[Any]:
    """(gathered channel, filter...): each weight's place in its phase's sum over (tap, padded channel)."""
    gathered, _ = geometry.group_channels(problem)
    channel, *taps = np.indices((gathered, *problem.filter_shape))
    number = np.zeros_like(channel)
    for tap, size, step in zip(taps, problem.filter_shape, geometry.tap_steps(problem), strict=True):
        phase_taps = (size - tap % step + step - 1) // step
        number = number * phase_taps + tap // step
    terms: NDArray[Any] = number * round_up(gathered, CHUNK) + channel
    return terms
