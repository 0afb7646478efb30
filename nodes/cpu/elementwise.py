"""Elementwise stages on the CPU, in runs that are widened on the stack to fp32, or to int32."""

from typing import NamedTuple

from graphconv.nodes.base import Memory, Span
from graphconv.nodes.cpu.activation import ActivationCode, activate, activation_code, add_onto
from graphconv.nodes.cpu.blocks import Block, copy_block
from graphconv.nodes.cpu.compiling import helper, kernel
from graphconv.nodes.cpu.layout import FLOAT_BYTES
from graphconv.nodes.cpu.strips import address_of, once_per_node
from graphconv.nodes.cpu.vectors import FLOAT32, INT8, INT32, STACK_VALUES, TYPE_CODES, stack_floats
from graphconv.nodes.elementwise import ElementwiseMap
from graphconv.tensors import MOST_AXES


class _Tensor(NamedTuple):
    dtype: int
    steps: tuple[int, ...]  # in bytes, the fastest axis first


class _Map(NamedTuple):
    axes: int
    sizes: tuple[int, ...]
    y: _Tensor
    a: _Tensor
    b: _Tensor
    activation: ActivationCode


def run(node: ElementwiseMap, memory: Memory, span: Span) -> None:
    a = address_of(memory, node.operands[0])
    b = address_of(memory, node.operands[1]) if len(node.operands) > 1 else 0
    _map(_map_of(node), address_of(memory, node.y), a, b, *span)


@once_per_node
def _map_of(node: ElementwiseMap) -> _Map:
    # Tuples of one length have one type, and so one compiled kernel.
    unused = MOST_AXES - len(node.axes)
    tensors = [
        _Tensor(
            TYPE_CODES[buffer.spec.dtype],
            (*(axis.strides[index] * buffer.spec.dtype.itemsize for axis in node.axes), *[0] * unused),
        )
        for index, buffer in enumerate((node.y, *node.operands))
    ]
    sizes = (*(axis.size for axis in node.axes), *[1] * unused)
    return _Map(len(node.axes), sizes, tensors[0], tensors[1], tensors[-1], activation_code(node.activation))


@kernel
def _map(job: _Map, y: int, a: int, b: int, start: int, count: int) -> None:
    """`b` is 0 where there is nothing to add."""
    values, addends = stack_floats(), stack_floats()
    wide_type = INT32 if job.a.dtype >= INT8 else FLOAT32
    index, end = start, start + count
    while index < end:
        # Part of the fastest axis, or where that is short, several whole runs of it.
        length = job.sizes[0]
        columns = min(length - index % length, end - index, STACK_VALUES)
        rows = 1
        if columns == length:
            rows = min(
                job.sizes[1] - index // length % job.sizes[1], min(end - index, STACK_VALUES) // length
            )
        widened = Block(values, wide_type, columns * FLOAT_BYTES, FLOAT_BYTES)
        values_end = values + rows * columns * FLOAT_BYTES
        copy_block(_block_at(job, job.a, a, index), widened, rows, columns)
        if b:
            target = Block(addends, FLOAT32, columns * FLOAT_BYTES, FLOAT_BYTES)
            copy_block(_block_at(job, job.b, b, index), target, rows, columns)
            add_onto(values, values_end, addends)
        activate(job.activation, values, values_end)
        copy_block(widened, _block_at(job, job.y, y, index), rows, columns)
        index += rows * columns


@helper
def _block_at(job: _Map, tensor: _Tensor, address: int, index: int) -> Block:
    for axis in range(job.axes):
        address += index % job.sizes[axis] * tensor.steps[axis]
        index //= job.sizes[axis]
    return Block(address, tensor.dtype, tensor.steps[1], tensor.steps[0])
