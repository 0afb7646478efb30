"""Values with no memory of their own: views of their source, and the parts of a concatenation in place."""

from typing import NamedTuple

from graphconv.operations import Concatenation, Operation, Permutation, Program, Reshape, Value
from graphconv.tensors import Shape, TensorSpec


class Home(NamedTuple):
    owner: Value
    strides: Shape
    first: int = 0  # the owner's element that the value starts at

    @classmethod
    def own(cls, value: Value) -> "Home":
        return cls(value, value.spec.strides)

    def part(self, axis: int, start: int) -> "Home":
        return self._replace(first=self.first + start * self.strides[axis])


def find_homes(program: Program) -> dict[Value, Home]:
    homes: dict[Value, Home] = {}
    outputs = set(program.outputs.values())
    movable = {operation.result for operation in program.operations} - outputs
    for cat in reversed(program.operations):
        if isinstance(cat, Concatenation):
            whole, starts = homes.get(cat.result, Home.own(cat.result)), cat.starts
            for index in cat.in_place:
                if cat.operands[index] in movable:
                    homes[cat.operands[index]] = whole.part(cat.axis, starts[index])
    for operation in program.operations:
        if operation.result in movable and _moves_nothing(operation):
            (source,) = operation.operands
            owner = homes[source].owner if source in homes else source
            homes[operation.result] = Home(owner, operation.result.spec.strides)
    return homes


def _moves_nothing(operation: Operation) -> bool:
    result = operation.result.spec
    if not isinstance(operation, Reshape | Permutation) or not result.size:
        return False
    source = operation.source.spec
    if isinstance(operation, Permutation):
        return result.lies_like(source.permuted(operation.axes).strides)
    if source.shape == result.shape:
        return result.lies_like(source.strides)
    return TensorSpec.dense(source.shape, source.dtype).lies_like(source.strides)
