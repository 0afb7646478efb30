"""A causal convolution's last frames, which are kept for the next chunk, are written only once."""

from dataclasses import replace

from graphconv.core.names import UniqueNames
from graphconv.core.tensors import TensorSpec
from graphconv.ir.operations import (
    Concatenation,
    Elementwise,
    Operation,
    Program,
    Reduction,
    Slice,
    Value,
    readers_in,
    with_values,
)
from graphconv.planning.passes import concatenation
from graphconv.planning.passes.concatenation import TIME, leads
from graphconv.planning.passes.rewriting import names_in


def compute_kept_frames_apart(program: Program) -> Program:
    """Where a value is only joined to earlier frames, and its own last frames are kept.

    It is computed in two parts, the second of them straight into an output, or into a tensor of its own if
    the next chunk is in the same program. A view would keep all the frames alive until then.
    """
    readers, outputs, names = readers_in(program), set(program.outputs.values()), names_in(program)
    rewritten: dict[Operation, list[Operation]] = {}
    for producer in program.operations:
        value = producer.result
        cats = [each for each in readers[value] if isinstance(each, Concatenation)]
        slices = [each for each in readers[value] if isinstance(each, Slice)]
        if not isinstance(producer, Elementwise | Reduction) or value in outputs:
            continue
        if (len(cats), len(slices), len(readers[value])) != (1, 1, 2) or cats[0] in rewritten:
            continue
        (cat,), (kept,) = cats, slices
        # A front end asks for an output's order in memory by a copy.
        is_for_later = [leads(kept.result, each) for each in readers[kept.result]] == [True]
        keeping = [kept] if kept.result in outputs or is_for_later else [kept, *readers[kept.result]]
        tail = keeping[-1].result
        is_kept = (is_for_later or tail in outputs) and len(keeping) <= 2 and all(map(_is_copy, keeping[1:]))
        if is_kept and _can_split(producer, cat, kept, tail.spec):
            frames = range(kept.ranges[TIME].start)
            head = _frames_of(value, frames, names)
            rewritten[producer] = [
                *_on_frames(producer, frames, head, names),
                *_on_frames(producer, kept.ranges[TIME], tail, names),
            ]
            rewritten[cat] = [replace(cat, operands=(*cat.operands[:-1], head, tail))]
            rewritten |= {each: [] for each in keeping}
    operations = (new for old in program.operations for new in rewritten.get(old, [old]))
    return replace(program, operations=tuple(operations))


def _is_copy(operation: Operation) -> bool:
    if not isinstance(operation, Elementwise) or operation.expression:
        return False
    source, result = operation.operands[0], operation.result
    return (source.shape, source.dtype) == (result.shape, result.dtype)


def _can_split(producer: Elementwise | Reduction, cat: Concatenation, kept: Slice, tail: TensorSpec) -> bool:
    value = kept.source
    if len(value.shape) != 5 or cat.axis != TIME or cat.operands.index(value) != len(cat.operands) - 1:
        return False
    start = value.shape[TIME] - tail.shape[TIME]
    last = tuple(range(start if axis == TIME else 0, size) for axis, size in enumerate(value.shape))
    return (
        start > 0
        and kept.ranges == last
        and not (isinstance(producer, Reduction) and (TIME in producer.axes or producer.shape != value.shape))
        and TensorSpec.dense(tail.shape, tail.dtype, value.spec.order).lies_like(tail.strides)
        and tail.nbytes >= concatenation.BYTES_PER_NODE
    )


def _on_frames(
    producer: Elementwise | Reduction, frames: range, result: Value, names: UniqueNames
) -> list[Operation]:
    slices: dict[Value, Slice] = {}
    for operand in dict.fromkeys(producer.operands):
        axis = len(operand.shape) - 3
        if axis >= 0 and operand.shape[axis] > 1:
            part = _frames_of(operand, frames, names)
            ranges = (frames if index == axis else range(size) for index, size in enumerate(operand.shape))
            slices[operand] = Slice(part.name, operand, part, tuple(ranges))
    stand_ins = {producer.result: result} | {operand: each.result for operand, each in slices.items()}
    return [*slices.values(), replace(with_values(producer, stand_ins), name=result.name)]


def _frames_of(value: Value, frames: range, names: UniqueNames) -> Value:
    shape = (*value.shape[:-3], len(frames), *value.shape[-2:])
    return Value(names.claim(f"{value.name}.frames"), TensorSpec.dense(shape, value.dtype, value.spec.order))
