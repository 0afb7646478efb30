"""What a layer gains by keeping its forward pass's transforms for its gradients, by the cost model."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from graphconv.core.devices import Device
from graphconv.core.problems import ConvProblem, Direction
from graphconv.core.tensors import Shape
from graphconv.ir.keeping import given, kept_transform
from graphconv.ir.operations import Convolution, Operation, Program, Value
from graphconv.numerics.winograd.error_model import axis_gain
from graphconv.numerics.winograd.keeping import KeptForm
from graphconv.numerics.winograd.tiling import Tiling
from graphconv.planning.limits.constants import fastest_schedule
from graphconv.planning.options import PlanOptions
from graphconv.planning.selection.choice import Request, choose
from graphconv.planning.selection.ranking import cheapest_first

# Tiles are tried while they make the forward pass at most this much slower than its fastest variant.
_MOST_TILES, _MOST_SLOWNESS = 3, 1.25
# Of the predicted time of both passes. Layers predicted to gain less gained nothing when measured.
_LEAST_GAIN = 0.02
# The errors are predicted for the transforms as they are, so mirrored ones must err hardly more.
_MOST_MIRRORED_ERROR = 1.03


class Keeping(NamedTuple):
    forms: tuple[KeptForm, ...]
    seconds: float  # that it saves in a step
    nbytes: int


def ways_to_keep(
    problem: ConvProblem, gradients: Sequence[Direction], device: Device, options: PlanOptions
) -> list[Keeping]:
    """For a forward convolution with those gradients. Each saves less than the last, with less memory."""
    forward = _convolution(problem, Direction.FORWARD, _values(problem))
    request = Request.of(forward, device, options, constant_filter=False, budget=None)
    if not device.is_gpu or options.workspace_limit is not None or request.tuned or request.refusal:
        return []
    return _ways(request, tuple(gradients), device)


@functools.lru_cache(maxsize=256)
def _ways(request: Request, gradients: tuple[Direction, ...], device: Device) -> list[Keeping]:
    problem = request.task.problem
    options = PlanOptions(request.algorithm, request.tolerance, gemm=request.gemm)
    backward = (_convolution(problem, each, _values(problem)) for each in gradients)
    if any(
        Request.of(each, device, options, constant_filter=False, budget=None).refusal for each in backward
    ):
        return []
    roles = [role for role in "wx" if any(role in each.roles[:2] for each in gradients)]
    candidates = [
        tuple(KeptForm(role, tile, "w" in kept) for role in kept)
        for tile in _likely_tiles(request)
        for count in (1, 2)
        for kept in itertools.combinations(roles, count)
        if "w" not in kept or _mirrors_well(Tiling.of(problem, tile))
    ]
    if not candidates:
        return []
    plain, *others = (_seconds(problem, gradients, forms, device, options) for forms in ((), *candidates))
    found = (
        Keeping(forms, plain - seconds, sum(form.spec(problem).nbytes for form in forms))
        for forms, seconds in zip(candidates, others, strict=True)
    )
    ways: list[Keeping] = []
    for way in sorted(found, key=lambda each: each.nbytes):
        if way.seconds - (ways[0].seconds if ways else 0) >= _LEAST_GAIN * plain:
            ways.insert(0, way)
    return ways


def _likely_tiles(request: Request) -> list[Shape]:
    staged = [each for each in request.allowed if each.keepable_tile]
    fastest = choose(request.task.neighbourhood.conv, request).estimate.seconds

    def tiles() -> Iterator[Shape]:
        for option in cheapest_first(request.task, staged, False, None):
            if option.seconds > _MOST_SLOWNESS * fastest:
                return
            yield option.variant.keepable_tile

    return list(dict.fromkeys(tiles()))[:_MOST_TILES]


def _mirrors_well(tiling: Tiling) -> bool:
    def gain(each: Tiling, of_weights: bool) -> float:
        return math.prod(axis_gain(axis, of_weights=of_weights) for axis in each.axes)

    return all(
        gain(tiling.mirrored, of_weights) <= _MOST_MIRRORED_ERROR * gain(tiling, of_weights)
        for of_weights in (False, True)
    )


def _seconds(
    problem: ConvProblem, gradients: Sequence[Direction], forms: Sequence[KeptForm], device: Device,
    options: PlanOptions,
) -> float:  # fmt: skip
    """Of the two passes' plans."""
    values = _values(problem)
    transforms = [kept_transform(f"kept_{form.role}", values[form.role], problem, form) for form in forms]
    kept = {each.form: each.result for each in transforms}
    forward, *backward = (
        given(_convolution(problem, each, values), kept) for each in (Direction.FORWARD, *gradients)
    )

    def seconds(inputs: Sequence[Value], operations: Sequence[Operation]) -> float:
        outputs = {each.name: each.result for each in operations}
        program = Program(tuple(inputs), (), tuple(operations), outputs, fuses_nodes=True)
        return fastest_schedule(program, device, options).seconds

    return seconds(forward.operands[:2], [*transforms, forward]) + seconds(
        [*values.values(), *kept.values()], backward
    )


def _values(problem: ConvProblem) -> dict[str, Value]:
    return {role: Value(role, getattr(problem, role)) for role in "xwy"}


def _convolution(problem: ConvProblem, direction: Direction, values: dict[str, Value]) -> Convolution:
    first, second, result = (values[role] for role in direction.roles)
    return Convolution(
        direction, replace(problem, direction=direction), first, second, Value(direction, result.spec)
    )
