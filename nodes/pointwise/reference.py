"""Elementwise work, resampling and the transposing copy in plain NumPy."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from graphconv.nodes.base import Memory, Span
from graphconv.nodes.reference import load, rounded, store

if TYPE_CHECKING:
    from graphconv.nodes.pointwise.elementwise import ElementwiseMap
    from graphconv.nodes.pointwise.elementwise_group import ElementwiseGroup
    from graphconv.nodes.pointwise.resample import Resample
    from graphconv.nodes.pointwise.transposing_copy import TransposingCopy


def elementwise(node: ElementwiseMap, memory: Memory, span: Span) -> None:
    y, values = node.y.spec, node.expression.evaluate(*(memory[operand] for operand in node.operands))
    values = np.broadcast_to(rounded(values, y.dtype).astype(y.dtype.numpy), y.shape)
    memory[node.y].transpose(y.order).flat[span.units] = values.transpose(y.order).flat[span.units]


def elementwise_group(node: ElementwiseGroup, memory: Memory) -> None:
    for y, expression in zip(node.results, node.expressions, strict=True):
        store(memory, y, expression.evaluate(*(memory[operand] for operand in node.operands)))


def transposing_copy(node: TransposingCopy, memory: Memory, span: Span) -> None:
    memory[node.target][...] = memory[node.source]


def resample(node: Resample, memory: Memory, span: Span) -> None:
    values, has_taps = load(memory, node.x), np.array(True)
    for axis_map in node.axes:  # each in turn is axis 2, and then moves to the end
        taps = axis_map.taps()
        tap = np.arange(max(taps.counts.max(), 1))[:, None]
        exists = tap < taps.counts
        taken = np.moveaxis(values, 2, -1)[..., np.where(exists, taps.firsts + tap * taps.step, 0)]
        if node.takes_maximum:
            values = taken.max(axis=-2, where=exists, initial=-np.inf)
        else:
            weights = np.where(tap == 0, taps.first_weights, taps.other_weights)
            values = (taken * weights).sum(axis=-2, where=exists)
        has_taps = has_taps[..., None] & (taps.counts > 0)
    factor = 1.0 if node.takes_maximum else node.factor
    store(memory, node.y, np.where(has_taps, factor * values, node.fill))
