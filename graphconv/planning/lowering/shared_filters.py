"""Convolutions that would prepare one constant weight in the same way use the first one's buffers."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from graphconv.nodes.base import Buffer, Node, Step


class SharedFilters:
    def __init__(self) -> None:
        self._prepared: dict[object, list[Buffer]] = {}

    def reuse(self, setup: list[Step], steps: list[Step]) -> tuple[list[Step], list[Step]]:
        """One convolution's steps, without the setup if an earlier one's is equal in every field."""
        made = list(
            dict.fromkeys(buffer for step in setup for buffer in step.buffers if buffer not in step.reads)
        )
        earlier = self._prepared.setdefault(_meaning(tuple(setup), made), made)
        if earlier is made:
            return setup, steps
        stand_ins = dict(zip(made, earlier, strict=True))
        return [], [_with_buffers(step, stand_ins) for step in steps]


def _meaning(part: Any, made: list[Buffer]) -> object:
    """Without names: a buffer that the steps make is known by its number."""
    if isinstance(part, Buffer):
        storage = part.storage
        return made.index(storage) if storage in made else storage, storage.size, part.spec, part.offset
    if isinstance(part, tuple):
        return tuple(_meaning(item, made) for item in part)
    if dataclasses.is_dataclass(part):
        ignored = "operation" if isinstance(part, Node) else None
        return type(part), *(_meaning(item, made) for name, item in _fields(part).items() if name != ignored)
    return part


def _with_buffers(part: Any, stand_ins: Mapping[Buffer, Buffer]) -> Any:
    """The same object wherever nothing in it changes."""
    if isinstance(part, Buffer) and part.base is None:
        return stand_ins.get(part, part)
    if isinstance(part, tuple):
        items = [_with_buffers(item, stand_ins) for item in part]
        if all(new is old for new, old in zip(items, part, strict=True)):
            return part
        return getattr(part, "_make", tuple)(items)
    if dataclasses.is_dataclass(part) and not isinstance(part, type):
        pairs = ((name, old, _with_buffers(old, stand_ins)) for name, old in _fields(part).items())
        changes = {name: new for name, old, new in pairs if new is not old}
        return dataclasses.replace(part, **changes) if changes else part
    return part


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
