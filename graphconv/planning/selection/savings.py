"""What fusion with its neighbours would save a variant, found by running the real passes on their nodes."""

import functools
from collections.abc import Callable, Iterable, Sequence

from graphconv.core.devices import Device
from graphconv.core.names import UniqueNames
from graphconv.ir.operations import Concatenation, Convolution, Operation
from graphconv.ir.views import Alias, corners_of
from graphconv.nodes.base import Buffer, Step
from graphconv.planning.lowering.context import LoweringContext
from graphconv.planning.lowering.convolutions import lower_convolution
from graphconv.planning.lowering.operations import lower_operation
from graphconv.planning.node_fusion.dataflow import Dataflow
from graphconv.planning.node_fusion.fusing import (
    fuse_prologues,
    fuse_second_results,
    gather_statistics,
    join_nodes,
    read_borders_in_place,
    read_ends_in_place,
)
from graphconv.planning.selection.neighbourhood import Neighbourhood
from graphconv.solvers.base import Variant

# The variant that a neighbouring convolution is taken to choose, if any.
Guess = Callable[[Convolution], Variant | None]


class Surroundings:
    """A neighbourhood on stand-in buffers, with the steps of the operations that are not convolutions."""

    def __init__(self, neighbourhood: Neighbourhood, device: Device) -> None:
        self._neighbourhood, self._device = neighbourhood, device
        self.conv = neighbourhood.conv
        self._before = [*filter(None, [neighbourhood.before])]
        operations = (*self._before, neighbourhood.conv, *neighbourhood.after)
        self.buffers = {
            value: Buffer(value.name, value.spec)
            for each in operations
            for value in (*each.operands, each.result)
        }
        if isinstance(neighbourhood.before, Concatenation):
            self._place_parts(neighbourhood.before)
        self._steps_before, self._steps_after = map(self._plain_steps, (self._before, neighbourhood.after))

    @functools.cached_property
    def seconds_beside(self) -> float:
        """Of those steps, which is the most that taking them over can save."""
        return sum(step.seconds(self._device) for step in (*self._steps_before, *self._steps_after))

    def context(self, operation: Operation) -> LoweringContext:
        return LoweringContext(operation.name, self.buffers, UniqueNames(), self._device)

    def saving(self, steps: Sequence[Step], guess: Guess) -> float:
        """In seconds. An epilogue from a neighbour is left out, as all variants gain alike from it."""
        saved = 0.0
        if self._steps_before or self._steps_after:
            saved += self._saved_by(
                [*self._steps_before, *steps, *self._steps_after],
                read_borders_in_place,
                fuse_prologues,
                read_ends_in_place,
                fuse_second_results,
                gather_statistics,
            )
        if any(node.may_join(self._device) for step in steps for node in step.nodes):
            before, after = (
                self._guessed_steps(each, guess) for each in (self._before, self._neighbourhood.after)
            )
            # The convolution on the other side of a join counts the other half.
            saved += self._saved_by([*before, *steps, *after, *self._steps_after], join_nodes) / 2
        return saved

    def _place_parts(self, cat: Concatenation) -> None:
        """Those that are written in place have no copy to be saved."""
        whole = self.buffers[cat.result]
        for index in cat.in_place:
            part = cat.operands[index]
            alias = Alias(cat.result, whole.spec.strides).part(part, corners_of(cat)[index])
            self.buffers[part] = whole.view(part.shape, alias.strides, alias.first)

    def _plain_steps(self, operations: Iterable[Operation]) -> list[Step]:
        plain = (each for each in operations if not isinstance(each, Convolution))
        return [step for each in plain for step in lower_operation(each, self.context(each))]

    def _guessed_steps(self, operations: Iterable[Operation], guess: Guess) -> list[Step]:
        steps = []
        for conv in operations:
            if isinstance(conv, Convolution) and (variant := guess(conv)):
                steps += lower_convolution(conv, variant, variant.units, self.context(conv))
        return steps

    def _saved_by(self, steps: Sequence[Step], *passes: Callable[[Dataflow], None]) -> float:
        needed = [self.buffers[value] for value in self._neighbourhood.needed]
        flow = Dataflow(steps, needed, UniqueNames(), self._device)
        for fuse in passes:
            fuse(flow)
        old, new = dict.fromkeys(steps), dict.fromkeys(flow.steps)
        gone, come = (step for step in old if step not in new), (step for step in new if step not in old)
        return sum(step.seconds(self._device) for step in gone) - sum(
            step.seconds(self._device) for step in come
        )


surroundings_of = functools.lru_cache(maxsize=256)(Surroundings)
