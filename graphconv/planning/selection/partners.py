"""Choosing a weight gradient's variant together with that of a convolution that reads the same tensor."""

import collections
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from graphconv.core.devices import Device
from graphconv.core.names import UniqueNames
from graphconv.core.problems import ConvProblem
from graphconv.nodes.base import Buffer, Step
from graphconv.planning.node_fusion.dataflow import Dataflow
from graphconv.planning.node_fusion.sharing import share_preparations
from graphconv.planning.selection.choice import Choice, Request
from graphconv.planning.selection.estimates import Estimate, estimate
from graphconv.planning.selection.ranking import cheapest_first
from graphconv.solvers.base import ConvBuffers, Variant


class _Pair(NamedTuple):
    gain: float  # in seconds, over the two that are fastest alone
    of_weights: Estimate
    of_partner: Estimate


def with_partners(choices: Sequence[Choice]) -> list[Choice]:
    """A choice stays if it was timed or carried over, or if memory is short."""
    free = [
        each
        for each in choices
        if not (each.is_carried or each.request.tuned) and each.request.budget is None
    ]
    readers, changed = collections.defaultdict(list), {}
    for choice in free:
        if not choice.operation.is_weight_gradient:
            readers[choice.operation.first, choice.operation.problem.sources[0]].append(choice)
    for choice in (each for each in free if each.operation.is_weight_gradient):
        conv = choice.operation
        pairs = [
            (pair, other)
            for role, value in zip("xy", (conv.first, conv.second), strict=True)
            for other in readers[value, getattr(conv.problem, role)]
            if other.operation not in changed
            and (pair := _best_pair(choice.request, choice.estimate, other.request, other.estimate, role))
        ]
        if pairs:
            pair, other = max(pairs, key=lambda each: each[0].gain)
            changed[conv] = replace(choice, estimate=pair.of_weights, partner=other.operation.name)
            changed[other.operation] = replace(other, estimate=pair.of_partner, partner=conv.name)
    return [changed.get(choice.operation, choice) for choice in choices]


@functools.lru_cache(maxsize=1024)
def _best_pair(
    request: Request, alone: Estimate, other: Request, other_alone: Estimate, role: str
) -> _Pair | None:
    """The partner's first source is the weight gradient's tensor of that role."""
    kin = collections.defaultdict(list)
    for variant in request.allowed:
        kin[variant.preparation].append(variant)
    partners = [each for each in other.allowed if each.preparation and each.preparation in kin]
    best = None
    for theirs in cheapest_first(other.task, partners, other.constant_filter, None):
        spare = alone.seconds + other_alone.seconds - theirs.seconds
        # Sharing saves a weight gradient less than half of its time, as its other tensor takes as long.
        if spare - alone.seconds / 2 <= (best.gain if best else 0):
            break
        for variant in kin[theirs.variant.preparation]:
            own = estimate(request.task, variant, request.constant_filter, None)
            if spare - own.seconds / 2 > (least := best.gain if best else 0):
                saved = _shared_seconds(
                    request.task.problem,
                    variant,
                    other.task.problem,
                    theirs.variant,
                    role,
                    request.task.device,
                )
                if saved and (gain := spare - own.seconds + saved) > least:
                    best = _Pair(gain, own, theirs)
    return best


@functools.lru_cache(maxsize=1 << 12)
def _shared_seconds(
    of_weights: ConvProblem, own: Variant, other: ConvProblem, theirs: Variant, role: str, device: Device
) -> float:
    """What the real pass saves, on stand-in buffers."""
    names, shared = UniqueNames(), Buffer("shared", getattr(of_weights, role))
    steps: list[Step] = []
    for problem, variant, common in ((of_weights, own, role), (other, theirs, other.direction.roles[0])):
        buffers = {each: Buffer(each, getattr(problem, each)) for each in "xwy"} | {common: shared}
        steps += variant.lower(
            ConvBuffers(problem.direction, problem, names=names, keeps_filters=False, kept={}, **buffers),
            variant.units,
        )
    flow = Dataflow(steps, (), names, device)
    share_preparations(flow)
    return sum(step.seconds(device) for step in steps) - sum(step.seconds(device) for step in flow.steps)
