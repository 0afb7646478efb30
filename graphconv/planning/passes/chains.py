"""Elementwise operations join one another, so that a chain of them is one pass over memory."""

from dataclasses import replace

from graphconv.ir.expressions import inlined
from graphconv.ir.operations import (
    Elementwise,
    Normalization,
    Operation,
    Program,
    Value,
    constant_values,
    readers_in,
)
from graphconv.planning.passes.rewriting import merge_pairs

# Each is an instruction or two, which a pass over memory has time for.
_CHEAP = frozenset(
    ("add", "sub", "mul", "neg", "relu", "where", "lt", "le", "gt", "ge", "to_float16", "to_bfloat16")
)
_MOST_REPEATED_FUNCTIONS = 10
# An operand with less than this part of the result's elements is not worth a thought.
_SMALL_SHARE = 8


def fuse_chains(program: Program) -> Program:
    return merge_pairs(program, _inline)


def repeat_cheap_work(program: Program) -> Program:
    """Each reader of a value works it out for itself, if it reads all but one of its large operands anyway.

    So a norm's backward pass finds a ReLU's mask in the norm's input, and no kernel reads a tensor for that.
    """
    readers, outputs, known = readers_in(program), set(program.outputs.values()), constant_values(program)
    stand_ins: dict[Operation, Operation | None] = {}
    for producer in program.operations:
        own = readers[producer.result]
        is_free = producer.result not in outputs and producer.result not in known
        if len(own) < 2 or not is_free or any(each in stand_ins for each in (producer, *own)):
            continue
        merged = [_inline(producer, each) if _costs_nothing(producer, each) else None for each in own]
        if all(merged):
            stand_ins[producer] = None
            for reader, both in zip(own, merged, strict=True):
                assert isinstance(both, Elementwise)
                fused = (producer.name, *producer.fused, *reader.fused)
                stand_ins[reader] = replace(both, name=reader.name, kind=reader.kind, fused=fused)
    operations = (stand_ins.get(operation, operation) for operation in program.operations)
    return replace(program, operations=tuple(filter(None, operations)))


def _costs_nothing(producer: Operation, reader: Operation) -> bool:
    if not isinstance(producer, Elementwise) or producer.has_wide_integers:
        return False
    functions, spec = producer.expression.functions, producer.result.spec
    large: set[Value] = {each for each in producer.operands if each.spec.size * _SMALL_SHARE > spec.size}
    new = large.difference(reader.operands)
    is_cheap = len(functions) <= _MOST_REPEATED_FUNCTIONS and _CHEAP.issuperset(functions)
    return is_cheap and len(new) < len(large) and sum(each.spec.nbytes for each in new) <= spec.nbytes


def fuse_offsets_into_norms(program: Program) -> Program:
    """A sum with one value for each channel of each sample only moves the means that a norm measures."""
    return merge_pairs(program, _take_offset)


def _inline(producer: Operation, consumer: Operation) -> Operation | None:
    if not isinstance(producer, Elementwise) or not isinstance(consumer, Elementwise):
        return None
    expression, operands = inlined(
        consumer.expression, consumer.operands, producer.result, producer.expression, producer.operands
    )
    if not expression.is_short:
        return None
    return replace(producer, operands=operands, result=consumer.result, expression=expression)


def _take_offset(producer: Operation, consumer: Operation) -> Operation | None:
    if not isinstance(consumer, Normalization) or consumer.mean or consumer.offset:
        return None
    if not isinstance(producer, Elementwise) or producer.expression.functions != ("add",):
        return None
    total = consumer.source
    if producer.result is not total or len(producer.operands) != 2:
        return None
    for source, offset in (producer.operands, producer.operands[::-1]):
        is_constant_in_space = not any(offset.spec.broadcast_to(total.shape).strides[2:])
        if source.spec == total.spec and is_constant_in_space:
            return replace(consumer, source=source, offset=offset)
    return None
