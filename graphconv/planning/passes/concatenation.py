"""What is concatenated or padded is written straight into the result, where its other readers find it."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import replace

from graphconv.core.problems import Direction
from graphconv.core.tensors import POINTER_ALIGNMENT, TensorSpec
from graphconv.ir.operations import (
    Carry,
    Concatenation,
    Convolution,
    Operation,
    Pad,
    Program,
    TileCopy,
    Value,
    View,
    constant_values,
    readers_in,
)
from graphconv.ir.views import Alias, Holder, corners_of, follows, has_whole_images, takes_gaps
from graphconv.planning.lowering.borders import border_copies

# Starting one more node takes about as long as copying this much.
BYTES_PER_NODE = 3 << 20
TIME = 2


def nest_concatenations(program: Program) -> Program:
    """cat(a, b, c) becomes cat(cat(a, b), c) where that was made before, so that both share one buffer."""
    earlier: dict[tuple[int, tuple[Value, ...]], Value] = {}

    def nested(cat: Operation) -> Operation:
        if not isinstance(cat, Concatenation):
            return cat
        parts = cat.operands
        earlier[cat.axis, parts] = cat.result
        for length in range(len(parts) - 1, 1, -1):
            for start in (0, len(parts) - length):
                inner = earlier.get((cat.axis, parts[start : start + length]))
                if inner is not None and inner.dtype == cat.result.dtype:
                    return replace(cat, operands=(*parts[:start], inner, *parts[start + length :]))
        return cat

    return replace(program, operations=tuple(map(nested, program.operations)))


def write_in_place(program: Program) -> Program:
    """It walks backwards, so that when it comes to a value it knows where the result that holds it lies."""
    fixed, readers = constant_values(program) | set(program.outputs.values()), readers_in(program)
    fixed |= {value for value, own in readers.items() if _is_handed_on(value, own)}
    offers: dict[Value, tuple[Operation, int, Alias]] = {}
    in_place: dict[Operation, list[int]] = collections.defaultdict(list)
    operations = []
    for operation in reversed(program.operations):
        value, alias, rewritten = operation.result, Alias.own(operation.result), operation
        if value in offers and value not in fixed:
            holder, index, offered = offers[value]
            others = (reader for reader in readers[value] if reader is not holder)
            is_read_there = offered.is_plain(value) or all(follows(each, value, offered) for each in others)
            if is_read_there and _can_write(operation, offered):
                alias = offered
                in_place[holder].append(index)
        if isinstance(operation, Convolution) and not alias.is_plain(value):
            written = TensorSpec(value.shape, value.dtype, alias.strides)
            rewritten = replace(operation, problem=operation.problem.with_result(written))
        elif isinstance(operation, Holder):
            for index, part, place in _places(operation, alias):
                offers.setdefault(part, (operation, index, place))
        operations.append(rewritten)
    marked = (_marked(operation, in_place[operation]) for operation in reversed(operations))
    return replace(program, operations=tuple(marked))


def _is_handed_on(value: Value, readers: Sequence[Operation]) -> bool:
    """From one chunk of a video to the next. Within either, these few frames would keep all of it alive."""
    if len(readers) < 2 or len(value.shape) != 5:
        return False
    return any(leads(value, cat) and 2 * value.spec.size < cat.result.spec.size for cat in readers)


def leads(frames: Value, reader: Operation) -> bool:
    """Whether the reader puts them before a video's other frames."""
    return isinstance(reader, Concatenation) and reader.axis == TIME and reader.operands[0] is frames


def _places(holder: Holder, whole: Alias) -> Iterator[tuple[int, Value, Alias]]:
    """The operands that could lie in the result."""
    if isinstance(holder, Pad) and not _border_is_cheaper(holder):
        return
    for index, (part, corner) in enumerate(zip(holder.operands, corners_of(holder), strict=True)):
        if part.dtype == holder.result.dtype and part.spec.size:
            yield index, part, whole.part(part, corner)


def _border_is_cheaper(pad: Pad) -> bool:
    """Than one node that copies all."""
    if min(map(min, pad.amounts), default=-1) < 0:
        return False
    return pad.source.spec.nbytes >= (len(list(border_copies(pad))) - 1) * BYTES_PER_NODE


def _marked(operation: Operation, indices: list[int]) -> Operation:
    if isinstance(operation, Concatenation):
        return replace(operation, in_place=tuple(sorted(indices)))
    return replace(operation, in_place=bool(indices)) if isinstance(operation, Pad | Carry) else operation


def _can_write(producer: Operation, alias: Alias) -> bool:
    """A convolution follows any strides in its result, but takes the alignment of its rows for granted."""
    value = producer.result
    # Such a loop loads a window while the result of the last is still wanted.
    if isinstance(producer, View) or (isinstance(producer, TileCopy) and producer.loop.overwrites):
        return False
    if alias.is_plain(value):
        return True
    if not isinstance(producer, Convolution):
        return takes_gaps(producer)
    if producer.problem.direction is Direction.BACKWARD_WEIGHTS or producer.layouts[2] is not None:
        return False
    sample, _, *space = alias.strides
    if space[-1] == 1 and not has_whole_images(replace(value.spec, strides=alias.strides), value.spec):
        return False
    steps = (sample,) if space[-1] == 1 else (sample, *space)
    return alias.is_aligned() and all(step * value.dtype.itemsize % POINTER_ALIGNMENT == 0 for step in steps)
