"""Aliases: values with no memory of their own. They are views, and what is joined or padded in place."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from graphconv.core.tensors import POINTER_ALIGNMENT, Shape, TensorSpec
from graphconv.ir.operations import (
    Carry,
    Concatenation,
    Convolution,
    Elementwise,
    Normalization,
    NormStatistics,
    Operation,
    Pad,
    Program,
    Reduction,
    Resampling,
    TileCopy,
    Value,
    View,
    constant_values,
    readers_in,
)


class Alias(NamedTuple):
    owner: Value
    strides: Shape
    first: int = 0  # the owner's element that the value starts at

    @classmethod
    def own(cls, value: Value) -> "Alias":
        return cls(value, value.spec.strides)

    def part(self, value: Value, corner: Shape) -> "Alias":
        """Of a value that lies within this one, from those indices on."""
        first = self.first + sum(start * stride for start, stride in zip(corner, self.strides, strict=True))
        strides = value.spec.strides if value.spec.lies_like(self.strides) else self.strides
        return Alias(self.owner, strides, first)

    def is_aligned(self) -> bool:
        return self.first * self.owner.dtype.itemsize % POINTER_ALIGNMENT == 0

    def is_plain(self, value: Value) -> bool:
        """Whether the value lies as it would in memory of its own."""
        return value.spec.lies_like(self.strides) and self.is_aligned()


Holder = Concatenation | Pad | Carry  # its operands may lie within its result


def corners_of(holder: Holder) -> list[Shape]:
    """Where each operand begins in the result."""
    if isinstance(holder, Pad):
        return [tuple(before for before, _ in holder.amounts)]
    axes = range(len(holder.result.shape))
    starts = [holder.kept] if isinstance(holder, Carry) else holder.starts
    return [tuple(start * (axis == holder.axis) for axis in axes) for start in starts]


def find_aliases(program: Program) -> dict[Value, Alias]:
    outputs, readers = set(program.outputs.values()), readers_in(program)
    movable = {operation.result for operation in program.operations} - outputs
    held = [
        (holder, holder.operands[index], corners_of(holder)[index])
        for holder in reversed(program.operations)
        if isinstance(holder, Holder) and holder.in_place
        for index in (holder.in_place if isinstance(holder, Concatenation) else [0])
    ]
    aliases = _in_outputs(program, movable - constant_values(program) - {part for _, part, _ in held})
    movable -= aliases.keys()
    for holder, part, corner in held:
        if part in movable:
            aliases[part] = aliases.get(holder.result, Alias.own(holder.result)).part(part, corner)
    for view in program.operations:
        if isinstance(view, View) and view.result in movable and view.result.spec.size:
            source = aliases.get(view.source, Alias.own(view.source))
            if alias := _alias_of(view, source, readers[view.result]):
                aliases[view.result] = alias
    return aliases


def _in_outputs(program: Program, movable: Collection[Value]) -> dict[Value, Alias]:
    """What an output only sees in another shape is written straight there."""
    owners = {output: output for output in program.outputs.values()}
    aliases: dict[Value, Alias] = {}
    for view in reversed(program.operations):
        if isinstance(view, View) and view.result in owners and view.source in movable:
            source, result = view.source.spec, view.result.spec
            found = view.in_source(source.strides)
            if found and source.size == result.size > 0 and result.lies_like(found.strides):
                owner = owners.setdefault(view.source, owners[view.result])
                aliases[view.source] = Alias(owner, source.strides)
    return aliases


def takes_any_order(operation: Operation) -> bool:
    """Whether each of its tensors may have its axes in any order in memory."""
    return isinstance(operation, Elementwise | Reduction | Concatenation | View)


def takes_gaps(operation: Operation) -> bool:
    """Whether it can read and write some channels or samples of a larger tensor."""
    if isinstance(operation, Pad):
        return operation.is_spatial
    computing = Elementwise | Normalization | NormStatistics | Reduction | Resampling
    return isinstance(operation, computing | Concatenation | Carry | TileCopy)


def _alias_of(view: View, source: Alias, readers: Sequence[Operation]) -> Alias | None:
    """None if the view must be copied, since one of its readers cannot take it as it lies."""
    if (found := view.in_source(source.strides)) is None:
        return None
    alias = Alias(source.owner, found.strides, source.first + found.first)
    if alias.is_plain(view.result):
        return alias._replace(strides=view.result.spec.strides)
    return alias if all(follows(reader, view.result, alias) for reader in readers) else None


def follows(reader: Operation, value: Value, alias: Alias) -> bool:
    """Whether it can read the value where the alias has it."""
    spec = replace(value.spec, strides=alias.strides)
    if isinstance(reader, View | Concatenation | Carry | TileCopy):
        return True
    if isinstance(reader, Reduction) and reader.result.shape != reader.shape:  # it reads in any order
        return True
    if _fastest_axis(spec) != _fastest_axis(value.spec):  # a transposing copy is quicker than scattered reads
        return False
    if isinstance(reader, Elementwise | Reduction):
        return True
    if any(size > 1 and stride <= 0 for size, stride in zip(spec.shape, spec.strides, strict=True)):
        return False
    if isinstance(reader, Convolution):
        # A variant that cannot follow its source's strides makes a copy.
        is_source = value is reader.first and alias.is_aligned() and reader.layouts[0] is None
        if value in (reader.second, reader.bias) or (value is reader.first and not is_source):
            return False
        return value not in reader.epilogue_operands or reader.layouts[2] is None
    return takes_gaps(reader) and (isinstance(reader, Pad) or has_whole_images(spec, value.spec))


def has_whole_images(spec: TensorSpec, dense: TensorSpec) -> bool:
    """Whether it is some channels or samples of a dense tensor."""
    if len(spec.shape) < 3 or (axis := _fastest_axis(dense)) is None or spec.strides[axis] != 1:
        return False
    return spec.reshaped((*spec.shape[:2], math.prod(spec.shape[2:]))) is not None


def _fastest_axis(spec: TensorSpec) -> int | None:
    return next((axis for axis in reversed(spec.order) if spec.shape[axis] > 1), None)
