"""The steps of a run, with who writes and who reads each buffer, kept up to date as nodes are exchanged."""

import collections
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from graphconv.core.devices import Device
from graphconv.core.names import UniqueNames
from graphconv.core.tensors import Shape, TensorSpec
from graphconv.nodes.base import Buffer, Node, Step
from graphconv.nodes.fusion import Border, Ends, Prologue
from graphconv.planning.structure import with_buffers


class Origin(NamedTuple):
    """Where a tensor's values can be had during a run, though fusion may have done away with its buffer."""

    source: Buffer
    prologue: Prologue = Prologue()  # which leads from the source to the tensor
    recomputed_by: Node | None = None  # a node that would write the source, which is otherwise not stored
    ends: Ends = Ends()  # of the source, which lacks them
    border: Border = Border()  # which the tensor has around what the prologue gives

    @property
    def factors(self) -> Shape:
        """By which each spatial axis is upsampled."""
        return self.prologue.factors or (1,) * len(self.source.spec.shape[2:])


class Dataflow:
    def __init__(
        self, steps: Sequence[Step], outputs: Collection[Buffer], names: UniqueNames, device: Device
    ) -> None:
        self.device = device
        self.refusals: dict[Node, str] = {}  # why a node that could have been fused was not
        self._origins: dict[Buffer, Origin] = {}
        self._following: dict[Buffer, Buffer] = {}  # by an origin's source
        self._names, self._outputs = names, {buffer.storage for buffer in outputs}
        self._steps = dict(enumerate(steps))
        self._positions: dict[Node, int] = {}
        self._readers: dict[Buffer, dict[Node, None]] = collections.defaultdict(dict)
        self._writers: dict[Buffer, dict[Node, None]] = collections.defaultdict(dict)
        for position, step in self._steps.items():
            for node in step.nodes:
                self._enter(node, position)

    @property
    def steps(self) -> list[Step]:
        return list(self._steps.values())

    def nodes(self) -> Iterator[Node]:
        """In order, each as it is when its turn comes."""
        for position in list(self._steps):
            yield from self._steps[position].nodes if position in self._steps else ()

    def step_of(self, node: Node) -> Step:
        return self._steps[self._positions[node]]

    def is_alone(self, node: Node) -> bool:
        """Whether it is a step by itself, and no part of a loop over slices."""
        return len(self.step_of(node).nodes) == 1

    def producer(self, buffer: Buffer) -> Node | None:
        """The node that writes its memory, if only one does."""
        writers = self.writers(buffer)
        return writers[0] if len(writers) == 1 else None

    def writers(self, buffer: Buffer) -> list[Node]:
        """Of any part of its memory."""
        return list(self._writers[buffer.storage])

    def readers(self, buffer: Buffer) -> list[Node]:
        return list(self._readers[buffer.storage])

    def serves_only(self, buffer: Buffer, node: Node) -> bool:
        return not self.is_output(buffer) and self._readers[buffer.storage].keys() == {node}

    def is_output(self, buffer: Buffer) -> bool:
        return buffer.storage in self._outputs

    def origin(self, tensor: Buffer) -> Origin:
        return self._origins.get(tensor.storage, Origin(tensor))

    def note_origin(self, tensor: Buffer, origin: Origin) -> None:
        """The tensor is no longer stored. One that follows from it now follows from its source."""
        later = self._following.pop(tensor.storage, tensor.storage)
        after = self.origin(later)
        self._origins[later] = origin._replace(
            prologue=origin.prologue.then(after.prologue), border=origin.border or after.border
        )
        self._following[origin.source.storage] = later

    def new_buffer(self, node: Node, role: str, spec: TensorSpec) -> Buffer:
        return Buffer(self._names.claim(f"{node.operation}.{role}"), spec)

    def exchange(self, old: Node, new: Node) -> None:
        position, step = self._positions[old], self.step_of(old)
        nodes = tuple(new if node is old else node for node in step.nodes)
        self._steps[position] = replace(step, nodes=nodes) if new.extent == old.extent else Step.whole(new)
        self._leave(old)
        self._enter(new, position)
        if old in self.refusals:
            self.refusals[new] = self.refusals.pop(old)

    def move_onto(self, node: Node, later: Node) -> None:
        """The node's step takes the place of the later node, which goes."""
        position, step = self._positions[later], self._steps.pop(self._positions[node])
        self._leave(later)
        self._steps[position] = step
        self._positions |= dict.fromkeys(step.nodes, position)

    def redirect(self, stand_ins: Mapping[Buffer, Buffer]) -> None:
        """Every step that reads one of these buffers takes its stand-in instead."""
        for position in {self._positions[reader] for buffer in stand_ins for reader in self._readers[buffer]}:
            for node in self._steps[position].nodes:
                self.exchange(node, with_buffers(node, stand_ins))

    def remove(self, node: Node) -> None:
        """It must be alone in its step."""
        del self._steps[self._positions[node]]
        self._leave(node)

    def _enter(self, node: Node, position: int) -> None:
        self._positions[node] = position
        for buffer in node.reads:
            self._readers[buffer][node] = None
        for buffer in node.writes:
            self._writers[buffer][node] = None

    def _leave(self, node: Node) -> None:
        del self._positions[node]
        for buffer in node.reads:
            self._readers[buffer].pop(node, None)
        for buffer in node.writes:
            self._writers[buffer].pop(node, None)
