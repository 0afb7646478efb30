"""The GPU's direct convolutions in plain NumPy."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from graphconv.core.dtypes import DType
from graphconv.core.problems import Direction
from graphconv.core.sizes import ceil_div
from graphconv.nodes.base import Memory, Span
from graphconv.nodes.launch import geometry
from graphconv.nodes.reference import as_dense, as_tf32, load, point_numbers, rounded, write_result
from graphconv.numerics.convolution import sums

if TYPE_CHECKING:
    from graphconv.nodes.direct.direct import DirectNode, DirectWeightGradient
    from graphconv.nodes.direct.words import WordsNode
    from graphconv.nodes.fusion import FusedExpression


def convolution(
    node: DirectNode, memory: Memory, span: Span, prologue: FusedExpression | None = None
) -> None:
    """Forward or the data gradient, whether a window slides or not."""
    problem = node.problem
    gathered, produced = geometry.group_channels(problem)
    by_tap = load(memory, as_dense(node.second, (*problem.filter_shape, gathered, problem.groups, produced)))
    channel_axes = (-2, -1, -3) if problem.direction is Direction.FORWARD else (-2, -3, -1)
    w = np.moveaxis(by_tap, channel_axes, (0, 1, 2)).reshape(problem.w.shape)
    x = load(memory, node.first)
    if prologue:
        x = rounded(prologue.evaluate(memory, x), node.first.spec.dtype)
    write_result(node.writer, memory, sums(problem, x, w))


def of_words(node: WordsNode, memory: Memory) -> None:
    filters = as_dense(node.second, channels_last=True) if node.needs_channels_last_filters else node.second
    x, w = load(memory, node.first), load(memory, filters)
    if node.first.spec.dtype is DType.FLOAT32 and not node.is_split:
        x, w = as_tf32(x), as_tf32(w)
    write_result(node.writer, memory, sums(node.problem, x, w))


def weight_gradient(node: DirectWeightGradient, memory: Memory, span: Span) -> None:
    x, dy, splits = load(memory, node.first), load(memory, node.second), node.writer.splits
    points = point_numbers(node.problem.y)
    run, within_run = np.divmod(points, ceil_div(points.size, splits // node.ways))
    for part in range(splits):
        own = np.where(run * node.ways + within_run % node.ways == part, dy, 0.0)
        write_result(node.writer, memory, sums(node.problem, x, own), part)
