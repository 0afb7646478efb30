"""Reductions in plain NumPy."""

import numpy as np

from graphconv.ir.reducers import Reducer, with_totals
from graphconv.nodes.base import Memory
from graphconv.nodes.reductions.row_reduction import RowReduction
from graphconv.nodes.reference import store


def row_reduction(node: RowReduction, memory: Memory) -> None:
    tensors = [memory[operand] for operand in node.operands]
    if node.parts == 1:
        found = with_totals(node.stages, tensors, node.shape, node.axes)
        store(memory, node.y, node.expression.evaluate(*found))
        return
    ((reducer, expression),) = node.stages
    values = np.broadcast_to(expression.evaluate(*tensors), node.shape)
    if reducer is Reducer.MEAN:
        reducer, values = Reducer.SUM, values / node.rows.length
    # A row's elements are counted in the order in which the largest operand has them in memory.
    inner = [axis for axis in node.rows.leader.spec.broadcast_to(node.shape).order if axis in node.axes]
    rows = np.moveaxis(values, inner, range(-len(inner), 0)).reshape(*node.y.spec.shape[1:], -1)
    owners = np.arange(node.rows.length) // node.round_length % node.parts
    for part in range(node.parts):
        taken = rows[..., owners == part]
        store(memory, node.y, reducer.of_array(taken, (-1,))[..., 0], part)
