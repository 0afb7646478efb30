"""Views get out of the way: chains of them shrink, and work moves past them to where it can be fused."""

import bisect
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphconv.core.dtypes import DType
from graphconv.core.tensors import Shape, TensorSpec
from graphconv.ir.operations import (
    Convolution,
    Elementwise,
    Expansion,
    Normalization,
    NormStatistics,
    Operation,
    Permutation,
    Program,
    Reduction,
    Reshape,
    Value,
    View,
    constant_values,
    readers_in,
    with_values,
)
from graphconv.ir.views import takes_any_order
from graphconv.planning.passes.rewriting import count_readers, names_in

# A view that keeps every element, and so can be undone.
Reversible = Reshape | Permutation

# A constant may be repeated up to this size, so that it can follow a tensor through a reshape.
_MOST_REPEATED = 1 << 16


def simplify_views(program: Program) -> Program:
    """Two reshapes are one, and so are two permutations. A view that changes nothing goes."""
    stand_ins: dict[Value, Value] = {}
    kept: dict[Value, Operation] = {}
    readers, outputs = readers_in(program), set(program.outputs.values())
    for given in program.operations:
        operation, result = with_values(given, stand_ins), given.result
        operation = _after(kept.get(operation.operands[0]), operation)
        if isinstance(operation, View):
            order_is_set = result in outputs or not all(map(takes_any_order, readers[result]))
            if _is_idle(operation) and (operation.source.spec == result.spec or not order_is_set):
                stand_ins[result] = operation.source
                continue
        kept[result] = operation
    renamed = {name: stand_ins.get(value, value) for name, value in program.outputs.items()}
    return replace(program, operations=tuple(kept.values()), outputs=renamed)


def _after(earlier: Operation | None, view: Operation) -> Operation:
    if isinstance(earlier, Reshape) and isinstance(view, Reshape):
        return replace(view, source=earlier.source)
    if isinstance(earlier, Permutation) and isinstance(view, Permutation):
        return replace(view, source=earlier.source, axes=tuple(earlier.axes[axis] for axis in view.axes))
    return view


def _is_idle(view: View) -> bool:
    spec = view.source.spec
    found = view.in_source(spec.strides)
    return view.result.shape == spec.shape and found is not None and spec.lies_like(found.strides)


def read_through_expansions(program: Program) -> Program:
    """Elementwise work broadcasts its operands itself, so it can read them as they were before."""
    sources = {each.result: each.source for each in program.operations if isinstance(each, Expansion)}

    def direct(operation: Operation) -> Operation:
        if not isinstance(operation, Elementwise) or sources.keys().isdisjoint(operation.operands):
            return operation
        changed = with_values(operation, {value: sources.get(value, value) for value in operation.operands})
        shape = np.broadcast_shapes(*(value.shape for value in changed.operands))
        return changed if shape == operation.result.shape else operation

    return replace(program, operations=tuple(map(direct, program.operations)))


def read_through_casts(program: Program) -> Program:
    """Kernels widen what they load, so they can read a float32 copy's source, or the same view of that."""
    narrow: dict[Value, Value] = {}
    names = names_in(program)
    operations: list[Operation] = []
    for operation in program.operations:
        result = operation.result
        if isinstance(operation, Elementwise | Reduction | Normalization | NormStatistics):
            operation = with_values(operation, narrow)
        if isinstance(operation, Elementwise) and _only_widens(operation):
            narrow[result] = operation.operands[0]
        elif isinstance(operation, View) and (source := narrow.get(operation.source)):
            name = names.claim(f"{result.name}.{source.dtype}")
            narrow[result] = Value(name, replace(result.spec, dtype=source.dtype))
            operations.append(replace(operation, name=name, source=source, result=narrow[result]))
        operations.append(operation)
    return replace(program, operations=tuple(operations))


def _only_widens(operation: Elementwise) -> bool:
    source, result = operation.operands[0], operation.result
    is_wider = source.dtype in (DType.FLOAT16, DType.BFLOAT16) and result.dtype is DType.FLOAT32
    return is_wider and not operation.expression and source.shape == result.shape


def postpone_views(program: Program) -> Program:
    """Elementwise work on a reshaped or permuted result is done first, so that its producer can take it."""
    return replace(program, operations=_Postponing(program).operations())


class _Postponing:
    def __init__(self, program: Program) -> None:
        self._program, self._names = program, names_in(program)
        self._readers, self._known = count_readers(program), constant_values(program)
        self._producers: dict[Value, Operation] = {}

    def operations(self) -> tuple[Operation, ...]:
        for operation in self._program.operations:
            if isinstance(operation, Elementwise) and (views := self._views_to_pass(operation)):
                self._add_before(operation, views)
            else:
                self._add(operation)
        return tuple(self._producers.values())

    def _add(self, operation: Operation) -> Value:
        self._producers[operation.result] = operation
        return operation.result

    def _views_to_pass(self, work: Elementwise) -> list[Reversible]:
        """Those between the work and some producer that could take it, the latest first."""
        for value in work.operands:
            if value.shape != work.result.shape or value in self._known or not value.spec.size:
                continue
            views = self._views_after_producer(value)
            if views and all(self._can_follow(other, views) for other in work.operands):
                return views
        return []

    def _views_after_producer(self, value: Value) -> list[Reversible]:
        views: list[Reversible] = []
        while self._readers[value] == 1:
            producer = self._producers.get(value)
            if isinstance(producer, Convolution | Normalization | Elementwise | Reduction):
                return views
            if not isinstance(producer, Reversible):
                break
            views.append(producer)
            value = producer.source
        return []

    def _can_follow(self, operand: Value, views: Sequence[Reversible]) -> bool:
        shape = operand.shape
        for view in views:
            needed, before = _shapes_before(view, shape)
            if math.prod(needed) > math.prod(shape) and (
                operand not in self._known or math.prod(needed) > _MOST_REPEATED
            ):
                return False
            shape = before
        return True

    def _add_before(self, work: Elementwise, views: Sequence[Reversible]) -> None:
        source = views[-1].source
        for view in views:
            del self._producers[view.result]
        operands = tuple(
            source if value is views[0].result else self._followed(value, views) for value in work.operands
        )
        value = self._new_value(f"{work.name}.early", replace(source.spec, dtype=work.result.dtype))
        self._add(replace(work, operands=operands, result=value))
        for view in reversed(views):
            result = Value(view.result.name, replace(view.result.spec, dtype=value.dtype))
            self._readers[result] = 1
            value = self._add(replace(view, source=value, result=work.result if view is views[0] else result))

    def _followed(self, operand: Value, views: Sequence[Reversible]) -> Value:
        """As an operand of work on the views' source."""
        if not operand.shape:
            return operand
        value = operand

        def then(kind: type[Reversible | Expansion], spec: TensorSpec, *settings: Any) -> Value:
            result = self._new_value(f"{operand.name}.view", spec)
            if operand in self._known:
                self._known.add(result)
            return self._add(kind(result.name, value, result, *settings))

        for view in views:
            needed, before = _shapes_before(view, value.shape)
            if value.shape != needed:
                kind = Reshape if value.spec.size == math.prod(needed) else Expansion
                value = then(kind, TensorSpec.dense(needed, value.dtype))
            spec = TensorSpec.dense(before, value.dtype, view.source.spec.order)
            value = (
                then(Permutation, spec, view.inverse)
                if isinstance(view, Permutation)
                else then(Reshape, spec)
            )
        return value

    def _new_value(self, name: str, spec: TensorSpec) -> Value:
        value = Value(self._names.claim(name), spec)
        self._readers[value] = 1
        return value


def _shapes_before(view: Reversible, shape: Shape) -> tuple[Shape, Shape]:
    """For an operand that broadcasts to the view's result: the shape it must grow to, and that undone."""
    source, result = view.source.shape, view.result.shape
    shape = (1,) * (len(result) - len(shape)) + shape
    if isinstance(view, Permutation):
        return shape, tuple(shape[axis] for axis in view.inverse)
    spec = TensorSpec.dense(shape, view.result.dtype).broadcast_to(result).reshaped(source)
    if spec is not None:
        return shape, tuple(size if stride else 1 for size, stride in zip(source, spec.strides, strict=True))
    return _shapes_before(view, _grown(shape, source, result))


def _grown(shape: Shape, source: Shape, result: Shape) -> Shape:
    """A reshape mixes axes only within runs that hold equally many elements. Each becomes whole or empty."""
    before, after = (list(itertools.accumulate(each, operator.mul)) for each in (source, result))
    ends = sorted(set(before) & set(after))
    runs = [bisect.bisect_left(ends, count) for count in after]
    varying = {run for run, size in zip(runs, shape, strict=True) if size > 1}
    return tuple(size if run in varying else 1 for run, size in zip(runs, result, strict=True))
