"""A convolution and the operations next to it, cut out of their graph so that its variants can be priced.

Values become stand-ins without names or data. Equal layers in equal surroundings then compare equal, and
share their estimates.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from graphconv.core.tensors import Shape
from graphconv.ir.expressions import Expression
from graphconv.ir.operations import Convolution, Operation, Program, Value, View, readers_in, with_values
from graphconv.ir.views import find_aliases

_MOST_READERS = 3
# These decide nothing about an operation's nodes.
_IGNORED = ("name", "fused", "algorithm", "tolerance", "shares_filters")


@dataclass(frozen=True)
class Neighbourhood:
    key: object
    conv: Convolution = field(compare=False)
    before: Operation | None = field(compare=False)  # which makes its first operand
    after: tuple[Operation, ...] = field(compare=False)  # which read its result
    needed: tuple[Value, ...] = field(compare=False)  # by operations further away, or by the caller

    @classmethod
    def of(
        cls,
        conv: Convolution,
        before: Operation | None = None,
        after: Sequence[Operation] = (),
        needed: Collection[Value] = (),
        source_strides: Shape | None = None,
    ) -> "Neighbourhood":
        """`source_strides` are those of its first operand, where that lies within another value."""
        operations = [*filter(None, [before]), conv, *after]
        values = dict.fromkeys(value for each in operations for value in (*each.operands, each.result))
        stand_ins = {value: Value(str(index), value.spec) for index, value in enumerate(values)}
        if source_strides is not None:
            stand_ins[conv.first] = replace(
                stand_ins[conv.first], spec=replace(conv.first.spec, strides=source_strides)
            )
        own, *others = (
            replace(with_values(each, stand_ins), name=stand_ins[each.result].name, fused=())
            for each in (conv, *after, *filter(None, [before]))
        )
        assert isinstance(own, Convolution)
        kept = tuple(stand_ins[value] for value in values if value in needed)
        key = tuple(map(_key, (own, *others))), before is None, _key(kept)
        return cls(key, own, others[-1] if before else None, tuple(others[: len(after)]), kept)


def find_neighbourhoods(program: Program) -> dict[Operation, Neighbourhood]:
    """Without fusion between nodes, each convolution stands alone."""
    convolutions = [operation for operation in program.operations if isinstance(operation, Convolution)]
    strides = {value: alias.strides for value, alias in find_aliases(program).items()}
    if not program.fuses_nodes:
        return {conv: Neighbourhood.of(conv, source_strides=strides.get(conv.first)) for conv in convolutions}
    # A view has no nodes as a rule, and what lies beyond it is not looked at.
    producers = {each.result: each for each in program.operations if not isinstance(each, View)}
    readers, outputs = readers_in(program), set(program.outputs.values())

    def neighbourhood(conv: Convolution) -> Neighbourhood:
        after = [reader for reader in readers[conv.result] if not isinstance(reader, View)][:_MOST_READERS]
        needed = {reader.result for reader in after} | ({conv.first} if conv.is_weight_gradient else set())
        for value, near in ((conv.first, [conv]), (conv.result, after)):
            if value in outputs or readers[value] != near:
                needed.add(value)
        return Neighbourhood.of(conv, producers.get(conv.first), after, needed, strides.get(conv.first))

    return {conv: neighbourhood(conv) for conv in convolutions}


def _key(part: Any) -> object:
    if isinstance(part, Value):
        return part.name, part.spec
    if isinstance(part, Expression):
        return part.structure
    if isinstance(part, tuple):
        return tuple(map(_key, part))
    if isinstance(part, Operation):
        members = (member.name for member in fields(part) if member.name not in _IGNORED)
        return type(part), *(_key(getattr(part, name)) for name in members)
    return part
