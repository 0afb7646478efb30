"""Rewrites of a graph before lowering. Each takes a program and returns one."""

import collections
from dataclasses import replace

from graphconv.activations import Join
from graphconv.names import UniqueNames
from graphconv.operations import Convolution, Elementwise, Operation, Program, Value
from graphconv.problems import Direction


def drop_dead_operations(program: Program) -> Program:
    """Keep what some output depends on. Inputs stay, since runs go on supplying them."""
    needed = set(program.outputs.values())
    kept = []
    for operation in reversed(program.operations):
        if operation.result in needed:
            kept.append(operation)
            needed.update(operation.operands)
    constants = tuple(constant for constant in program.constants if constant in needed)
    return replace(program, constants=constants, operations=tuple(reversed(kept)))


def separate_outputs(program: Program) -> Program:
    """Give every output memory of its own: copy an input, a constant, or a value returned twice."""
    unclaimed = {operation.result for operation in program.operations}
    names = UniqueNames(value.name for value in (*program.inputs, *program.constants, *unclaimed))
    copies, outputs = [], {}
    for name, value in program.outputs.items():
        if value in unclaimed:
            unclaimed.remove(value)
            outputs[name] = value
        else:
            outputs[name] = Value(names.numbered("copy"), value.spec)
            copies.append(Elementwise(outputs[name].name, (value,), outputs[name]))
    return replace(program, operations=(*program.operations, *copies), outputs=outputs)


def fuse_epilogues(program: Program) -> Program:
    """Fold adds and activations into the operation before them, where nothing else reads its result."""
    readers = collections.Counter(program.outputs.values())
    readers.update(operand for operation in program.operations for operand in operation.operands)
    # A merged operation takes the later one's place, by which time a residual has been computed.
    producers: dict[Value, Operation] = {}
    for operation in program.operations:
        producers[operation.result] = operation
        if not isinstance(operation, Elementwise):
            continue
        for operand in operation.operands:
            merged = readers[operand] == 1 and operand in producers and _merge(producers[operand], operation)
            if merged:
                del producers[operand]
                producers[operation.result] = merged
                break
    return replace(program, operations=tuple(producers.values()))


def _merge(producer: Operation, consumer: Elementwise) -> Operation | None:
    result, activation = consumer.result, consumer.links[-1].activation
    if consumer.links[-1].join is Join.MUL:
        return None
    if (result.shape, result.dtype) != (producer.result.shape, producer.result.dtype):
        return None
    others = [operand for operand in consumer.operands if operand is not producer.result]
    fused = (*producer.fused, consumer.name)
    if isinstance(producer, Elementwise):
        *links, last = producer.links
        if others or last.activation:
            return None
        return replace(
            producer, result=result, links=(*links, replace(last, activation=activation)), fused=fused
        )

    # A weight gradient has no epilogue.
    if not isinstance(producer, Convolution) or producer.problem.direction is Direction.BACKWARD_WEIGHTS:
        return None
    layout = producer.layouts[2]
    written = result.spec if layout is None else layout.view(result.spec)
    if written is None:
        return None
    conv = replace(producer, result=result, problem=producer.problem.with_result(written), fused=fused)
    if conv.epilogue.after_residual:
        return None
    if others:
        residual = others[0]
        if conv.residual is not None or (residual.shape, residual.dtype) != (result.shape, result.dtype):
            return None
        if layout is not None and layout.view(residual.spec) is None:
            return None
        conv = replace(conv, residual=residual)
    if conv.residual is None and not conv.epilogue.after_bias:  # which leaves room for a residual
        return replace(conv, epilogue=replace(conv.epilogue, after_bias=activation))
    return replace(conv, epilogue=replace(conv.epilogue, after_residual=activation))
