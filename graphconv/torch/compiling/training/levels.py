"""The order of a training pass's nodes: large tensors are freed early, and small work cuts no plan."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import fx

from graphconv.torch.compiling import whole_calls
from graphconv.torch.compiling.levels import Levels, with_parity
from graphconv.torch.compiling.traced import (
    handles_a_generator,
    is_elementwise,
    is_member,
)
from graphconv.torch.compiling.training.calls import norm_sums
from graphconv.torch.compiling.training.portions import bytes_of, portion_starts
from graphconv.torch.compiling.vocabulary import is_convolution

# In training, a tensor up to this size may be kept for long. A larger one is reduced as soon as it is there.
_SMALL_BYTES, _LEAST_SHRINKING = 4 << 20, 4


class TrainingLevels(Levels):
    trains = True

    def __init__(self, graph: fx.Graph, refusals: Mapping[fx.Node, str]) -> None:
        super().__init__(graph, refusals)
        self._starts = portion_starts([node for node in self._placed if is_convolution(node)])
        self._of_last_convolution = 0
        self._after_pytorch: set[fx.Node] = set()  # its nodes, and what follows from them up to a convolution

    def _place_early(self) -> set[fx.Node]:
        """Work on tensors that are stored anyway need not follow their producer, nor need upsampling."""
        rooted, at_hand = super()._place_early(), set(self._end.all_input_nodes)
        for node in self._placed:
            large = {each for each in self._reads[node] if bytes_of(each) * _LEAST_SHRINKING > bytes_of(node)}
            is_cheap = is_elementwise(node) and bytes_of(node) > _SMALL_BYTES and large <= at_hand
            if is_cheap or node.target is whole_calls.interpolate:
                at_hand.add(node)
                rooted.discard(node)
            if node in self._refusals or (
                node not in rooted and self._after_pytorch.intersection(self._reads[node])
            ):
                self._after_pytorch.add(node)
        return rooted

    def _groups(self) -> Iterator[tuple[torch.device | None, list[fx.Node]]]:
        """A checkpoint's draws are stages of their own, which run eagerly."""
        for device, nodes in super()._groups():
            places = {node: self._order[node] for node in nodes}
            for node in filter(is_member, sorted(nodes, key=places.__getitem__)):
                places[node] = places[node.all_input_nodes[0]]
            for _, run in itertools.groupby(sorted(nodes, key=places.__getitem__), handles_a_generator):
                yield device, list(run)

    def _earliest(self, node: fx.Node, level: int) -> int:
        """Convolutions keep their order, or a checkpoint's would all be computed again at the start."""
        if node.target is norm_sums:  # which a plan takes at the memory's speed
            return with_parity(level, 1)
        if not is_convolution(node) and not (is_member(node) and is_convolution(node.all_input_nodes[0])):
            return level
        floor = self._of_last_convolution + 2 * (node in self._starts)
        self._of_last_convolution = with_parity(max(level, floor), 1)
        return self._of_last_convolution

    def _latest(self, node: fx.Node, level: int, readers: Sequence[fx.Node]) -> int:
        early, own = self._levels[node], bytes_of(node)
        read = max(map(bytes_of, self._reach([node])[1]), default=0)
        if not early and node in self._refusals and own <= _SMALL_BYTES:  # such as a time step's embedding
            return early
        large = (each for each in self._reads[node] if bytes_of(each) >= max(own, _SMALL_BYTES))
        if is_elementwise(node) and not early % 2 and self._after_pytorch.intersection(large):
            return early  # Inductor fuses it with what made its operand
        if read > _SMALL_BYTES and (read > _LEAST_SHRINKING * own or readers == [self._end]):
            return min(early or 1, level)
        if self._end in readers and node not in self._after_pytorch:  # it needs no stage after the last plan
            return min(max(self._of_last_convolution, early), level)
        return level
