"""Convolutions that would prepare one constant weight in the same way use the first one's buffers."""

from graphconv.nodes.base import Buffer, Step
from graphconv.planning.structure import meaning, with_buffers


class SharedFilters:
    def __init__(self) -> None:
        self._prepared: dict[object, list[Buffer]] = {}

    def reuse(self, setup: list[Step], steps: list[Step]) -> tuple[list[Step], list[Step]]:
        """One convolution's steps, without the setup if an earlier one's is equal in every field."""
        made = list(
            dict.fromkeys(buffer for step in setup for buffer in step.buffers if buffer not in step.reads)
        )
        earlier = self._prepared.setdefault(meaning(tuple(setup), made), made)
        if earlier is made:
            return setup, steps
        stand_ins = dict(zip(made, earlier, strict=True))
        return [], [with_buffers(step, stand_ins) for step in steps]
