"""Each value gets an order in memory: channels-last between convolutions, and elsewhere what spares a copy.

Only a convolution or a copy turns its data cheaply, so the values that other operations connect form a group,
which has one order. A view offers the order of the group on one side of it to the group on the other.
"""

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from graphconv.core.tensors import Shape, TensorSpec, channels_last_order
from graphconv.ir.operations import (
    Concatenation,
    Convolution,
    Expansion,
    Flip,
    Operation,
    Permutation,
    Program,
    Rearrangement,
    Reshape,
    Slice,
    TileCopy,
    Value,
    View,
    with_values,
)
from graphconv.ir.views import takes_any_order

# Fewer fill no vector, so nothing is gained.
FEWEST_CHANNELS_LAST = 8


@dataclass(eq=False)
class _Group:
    values: list[Value]
    fixed: list[Value]  # these keep their order
    convolved: int = 0  # how often convolutions read or write its values
    takes_any_order: bool = True  # and not only channels-first or channels-last
    views: list[View] = field(default_factory=list)  # from it and to it

    @property
    def rank(self) -> int:
        return len(self.values[0].shape)

    @property
    def channels_first(self) -> Shape:
        return tuple(range(self.rank))

    @property
    def channels_last(self) -> Shape:
        return channels_last_order(self.rank)

    @property
    def wants_channels_last(self) -> bool:
        return self.convolved > 0 and max(value.shape[1] for value in self.values) >= FEWEST_CHANNELS_LAST


def choose_memory_orders(program: Program) -> Program:
    turned = _Choosing(program).turned_values()
    return replace(
        program, operations=tuple(_with_orders(operation, turned) for operation in program.operations)
    )


class _Choosing:
    def __init__(self, program: Program) -> None:
        self._group_of = _groups(program)
        self._specs: dict[Value, TensorSpec] = {}
        self._offers: list[tuple[int, int, Value, TensorSpec]] = []
        self._ages = itertools.count()

    def turned_values(self) -> dict[Value, Value]:
        groups = list(dict.fromkeys(self._group_of.values()))
        for group in groups:
            if not group.fixed and group.convolved > 1 and group.wants_channels_last:
                self._settle(group, group.channels_last)
        for group in groups:
            if group.fixed:
                self._settle(group, _order_of_fixed(group))
        self._take_offers()
        for group in sorted(groups, key=lambda group: not group.convolved):
            if group.values[0] not in self._specs:
                self._settle(group, group.channels_last if group.wants_channels_last else None)
                self._take_offers()
        return {value: Value(value.name, spec) for value, spec in self._specs.items() if spec != value.spec}

    def _settle(self, group: _Group, order: Shape | None) -> None:
        """With no order, each value stays as it is."""
        fixed = set(group.fixed)
        for value in group.values:
            stays = order is None or value in fixed
            self._specs[value] = value.spec if stays else TensorSpec.dense(value.shape, value.dtype, order)
        for view in group.views:
            for value, spec in self._seen_through(view):
                # An axis of one element says nothing of its place, so offers with fewer of those go first.
                heapq.heappush(self._offers, (value.shape.count(1), next(self._ages), value, spec))

    def _seen_through(self, view: View) -> Iterator[tuple[Value, TensorSpec]]:
        source, result = self._specs.get(view.source), self._specs.get(view.result)
        if source and not result and (found := view.in_source(source.strides)):
            yield view.result, replace(view.result.spec, strides=found.strides)
        elif result and not source and isinstance(view, Permutation):
            yield view.source, result.permuted(view.inverse)
        elif result and not source and isinstance(view, Slice | Flip):
            yield view.source, TensorSpec.dense(view.source.shape, result.dtype, result.order)
        elif (
            result
            and not source
            and isinstance(view, Reshape)
            and (old := result.reshaped(view.source.shape))
        ):
            yield view.source, old

    def _take_offers(self) -> None:
        while self._offers:
            *_, value, spec = heapq.heappop(self._offers)
            group = self._group_of[value]
            if value not in self._specs and (order := _accepted(group, spec)):
                self._settle(group, order)


def _order_of_fixed(group: _Group) -> Shape | None:
    """None unless they agree."""
    if len(group.fixed) == len(group.values):
        return None
    orders = {_usual_order(group, value.spec) for value in group.fixed}
    return orders.pop() if len(orders) == 1 else None


def _accepted(group: _Group, offered: TensorSpec) -> Shape | None:
    if group.takes_any_order:
        return offered.order
    usual = _usual_order(group, offered.without_gaps())
    if group.wants_channels_last:  # its one convolution may do the turning, if that spares a copy
        return usual
    return usual or (group.channels_last if offered.channels_last else group.channels_first)


def _usual_order(group: _Group, spec: TensorSpec) -> Shape | None:
    for order in (group.channels_last, group.channels_first):
        if TensorSpec.dense(spec.shape, spec.dtype, order).lies_like(spec.strides):
            return order
    return None


def _groups(program: Program) -> dict[Value, _Group]:
    given = {*program.inputs, *program.constants}
    fixed = {*given, *program.outputs.values(), *(each for each in program.values if not _has_an_order(each))}
    together = {value: [value] for value in program.values}
    for operation in program.operations:
        fixed.update(_fixed_by(operation))
        if not isinstance(operation, Convolution | View | Rearrangement):
            is_copying = isinstance(operation, Concatenation | TileCopy)
            joined = (
                value
                for value in (*operation.operands, operation.result)
                if _has_an_order(value)
                and len(value.shape) == len(operation.result.shape)
                and not (is_copying and value in given)
            )
            _join(together, joined)

    places = {value: place for place, value in enumerate(program.values)}
    group_of: dict[Value, _Group] = {}
    for component in {id(each): each for each in together.values()}.values():
        values = sorted(component, key=places.__getitem__)
        group_of |= dict.fromkeys(values, _Group(values, [value for value in values if value in fixed]))
    for operation in program.operations:
        for group in (group_of[value] for value in (*operation.operands, operation.result)):
            group.convolved += isinstance(operation, Convolution)
            group.takes_any_order &= takes_any_order(operation)
            if isinstance(operation, View) and not isinstance(operation, Expansion):
                group.views.append(operation)
    return group_of


def _join(together: dict[Value, list[Value]], values: Iterable[Value]) -> None:
    """The members of a component share one list. The shorter ones move, so that a long chain stays cheap."""
    components = {id(together[value]): together[value] for value in values}
    by_size = sorted(components.values(), key=len)
    for component in by_size[:-1]:
        by_size[-1].extend(component)
        together.update(dict.fromkeys(component, by_size[-1]))


def _has_an_order(value: Value) -> bool:
    shape = value.shape
    is_image = len(shape) >= 3 and shape[1] > 1 and math.prod(shape[2:]) > 1
    return value.spec.size > 0 and (is_image or len(shape) > 5)


def _fixed_by(operation: Operation) -> Iterator[Value]:
    """Filters, and the values whose axes are not channels-first."""
    if isinstance(operation, Convolution):
        tensors = operation.first, operation.second, operation.result
        for role, value, layout in zip(
            operation.problem.direction.roles, tensors, operation.layouts, strict=True
        ):
            if role == "w" or layout is not None:
                yield value
        if operation.layouts[2] is not None:
            yield from operation.epilogue_operands
    elif isinstance(operation, Rearrangement):
        yield operation.result


def _with_orders(operation: Operation, turned: dict[Value, Value]) -> Operation:
    if isinstance(operation, Convolution):
        problem = operation.problem
        tensors = zip(
            problem.direction.roles, (operation.first, operation.second, operation.result), strict=True
        )
        specs: dict[str, Any] = {role: turned[value].spec for role, value in tensors if value in turned}
        operation = replace(operation, problem=replace(problem, **specs))
    return with_values(operation, turned)
