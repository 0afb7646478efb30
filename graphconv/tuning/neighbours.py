"""A convolution between the operations that may fuse with it, as a schedule that can be timed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphconv.ir.expressions import IDENTITY
from graphconv.ir.operations import (
    Constant,
    Convolution,
    Elementwise,
    Normalization,
    NormStatistics,
    Operation,
    Pad,
    Program,
    Resampling,
    Value,
    with_values,
)
from graphconv.planning.assembly import assemble
from graphconv.planning.schedule import Schedule
from graphconv.planning.selection.choice import Choice, Request
from graphconv.planning.selection.estimates import Estimate, Task, estimate_at
from graphconv.planning.selection.neighbourhood import Neighbourhood
from graphconv.runtime.executor import random_array


@dataclass(frozen=True)
class Neighbours:
    request: Request
    task: Task  # with those neighbours that are timed
    program: Program
    conv: Convolution

    @classmethod
    def of(cls, request: Request) -> "Neighbours | None":
        """None where there is nothing to fuse, or no room for the neighbours' tensors."""
        whole, device = request.task.neighbourhood, request.task.device
        conv, problem = whole.conv, whole.conv.problem
        before = whole.before if whole.before and _runs_alone(whole.before) else None
        after = list(filter(_runs_alone, whole.after))
        has_company = before or after or conv.epilogue != IDENTITY
        if not (has_company and device.is_gpu) or request.budget is not None or conv.first is conv.second:
            return None
        if conv.kept_forms:  # random bytes are no transform
            return None
        # Readers that are left out still need the result.
        needed = {*whole.needed, *([conv.result] if len(after) < len(whole.after) or not after else [])}
        part = Neighbourhood.of(conv, before, after, needed, conv.first.spec.strides)

        operations = [*filter(None, [before]), conv, *after]
        made = [each.result for each in operations]
        given = [value for each in operations for value in each.operands if value not in made]
        stand_ins = {value: _dense(value) for value in (*given, conv.first)}
        if request.constant_filter:
            stand_ins[conv.second] = Constant(conv.second.name, stand_ins[conv.second].spec)
        if conv.layouts[2] is None:  # its part of a concatenation
            stand_ins[conv.result] = Value(conv.result.name, problem.result)
        sources = dict.fromkeys(stand_ins[value] for value in given)
        placed = tuple(with_values(each, stand_ins) for each in operations)
        program = Program(
            tuple(value for value in sources if not isinstance(value, Constant)),
            tuple(value for value in sources if isinstance(value, Constant)),
            placed,
            {value.name: stand_ins.get(value, value) for value in made if value in needed},
            fuses_nodes=True,
        )
        (own,) = (each for each in placed if isinstance(each, Convolution))
        return cls(request, Task(part, device), program, own)

    def schedule(self, option: Estimate) -> Schedule:
        return assemble(self.program, self.task.device, [Choice(self.conv, self.request, option)])

    def seconds_left_out(self, option: Estimate) -> float:
        """What the neighbours that are not timed are predicted to add. A join takes some off."""
        timed = estimate_at(self.task, option.variant, option.keeps_filters, option.in_flight)
        return option.neighbours_seconds - timed.neighbours_seconds

    def arrays(self, sources: Sequence[NDArray[Any]]) -> dict[str, NDArray[Any]]:
        """The convolution's own sources, and random values. Small tensors are positive, as variances are."""
        own = dict(zip((self.conv.first, self.conv.second), sources, strict=True))
        return {
            value.name: own[value]
            if value in own and own[value].shape == value.shape and not any(self.conv.layouts)
            else _random(value, self.conv.first.spec.size)
            for value in (*self.program.inputs, *self.program.constants)
        }


def _runs_alone(operation: Operation) -> bool:
    """Others have variants of their own, or share their memory with tensors further away."""
    is_plain = isinstance(operation, Elementwise | Normalization | NormStatistics | Resampling)
    return is_plain or (isinstance(operation, Pad) and not operation.in_place)


def _dense(value: Value) -> Value:
    spec = value.spec
    return replace(value, spec=spec.dense(spec.shape, spec.dtype, spec.order))


def _random(value: Value, activations: int) -> NDArray[Any]:
    values = random_array(value.spec)
    return values if value.spec.size >= activations else np.abs(values)
