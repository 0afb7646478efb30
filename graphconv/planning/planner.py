"""The pipeline from a graph to a verified schedule, within the user's limits on memory."""

import collections
from collections.abc import Sequence
from dataclasses import replace

from graphconv.devices import Device
from graphconv.errors import InvalidValueError, LimitError
from graphconv.nodes.base import ALIGNMENT
from graphconv.operations import Convolution, Program, Value
from graphconv.planning import packing, passes
from graphconv.planning.choice import Choice, Request, choose, shrink_constants
from graphconv.planning.dag import build_dag
from graphconv.planning.lowering import constant_values, lower
from graphconv.planning.lowering.homes import find_homes
from graphconv.planning.options import PlanOptions
from graphconv.planning.ordering import order_steps
from graphconv.planning.savings import NO_SAVINGS, find_savings
from graphconv.planning.schedule import Arena, Schedule, buffer_lives
from graphconv.planning.verifier import verify
from graphconv.sizes import format_bytes, round_up


def make_schedule(program: Program, device: Device, options: PlanOptions) -> Schedule:
    if not program.outputs:
        raise InvalidValueError("plan: the graph has no outputs: name one with g.output(name, value)")
    return schedule_operations(passes.prepare(program, fuse=options.fuse), device, options)


def schedule_operations(program: Program, device: Device, options: PlanOptions) -> Schedule:
    """For a program that has been through the passes, such as a schedule's own."""
    schedule = _within_workspace_limit(program, device, options)
    verify(schedule)
    return schedule


def _within_workspace_limit(program: Program, device: Device, options: PlanOptions) -> Schedule:
    limit = options.workspace_limit
    fastest = _within_constant_limit(program, device, options, target=None)
    if limit is None or fastest.workspace.size <= limit:
        return fastest
    smallest = _within_constant_limit(program, device, options, target=0)
    if smallest.workspace.size > limit:
        raise _limit_error("workspace_limit", limit, min(smallest.workspace.size, fastest.workspace.size))
    # Packing leaves gaps, so aim lower by more each time it overshoots.
    margin = 0
    while margin < limit:
        schedule = _within_constant_limit(program, device, options, target=limit - margin)
        if schedule.workspace.size <= limit:
            return schedule
        margin = max(2 * margin, margin + schedule.workspace.size - limit, limit // 64)
    return smallest


def _within_constant_limit(
    program: Program, device: Device, options: PlanOptions, target: int | None
) -> Schedule:
    """The fastest schedule whose convolutions each try to stay within `target` bytes of workspace."""
    known = constant_values(program)
    choices, savings = [], find_savings(program, device)
    for operation, activations in zip(program.operations, live_activations(program, known), strict=True):
        if isinstance(operation, Convolution):
            budget = None if target is None else max(target - activations, 0)
            request = Request.of(
                operation,
                device,
                options,
                constant_filter=operation.second in known,
                budget=budget,
                savings=savings.get(operation, NO_SAVINGS),
            )
            choices.append(choose(operation, request))
    schedule = assemble(program, device, choices)

    limit = options.constant_limit
    while limit is not None and schedule.persistent.size > limit:
        shrunk = shrink_constants(choices, schedule.persistent.size - limit)
        if shrunk == choices:
            last_resort = assemble(program, device, _keep_tied_weights_once(choices))
            if last_resort.persistent.size > limit:
                smallest = min(schedule.persistent.size, last_resort.persistent.size)
                raise _limit_error("constant_limit", limit, smallest)
            return last_resort
        choices = shrunk
        schedule = assemble(program, device, choices)
    return schedule


def _keep_tied_weights_once(choices: Sequence[Choice]) -> list[Choice]:
    """Transformed filters that are each smaller than their shared source may together be larger."""
    kept: collections.Counter[Value] = collections.Counter()
    for choice in choices:
        kept[choice.operation.second] += choice.estimate.kept_bytes

    def smaller(choice: Choice) -> Choice:
        on_each_run = choose(choice.operation, replace(choice.request, constant_filter=False)).estimate
        saves = choice.estimate.keeps_filters and on_each_run.kept_bytes < kept[choice.operation.second]
        return replace(choice, estimate=on_each_run) if saves else choice

    return list(map(smaller, choices))


def live_activations(program: Program, known: set[Value]) -> list[int]:
    """The workspace that values between operations take while each operation runs."""
    elsewhere = known | {*program.inputs, *program.outputs.values()}
    homes = find_homes(program)
    lives: dict[Value, tuple[int, int]] = {}
    for index, operation in enumerate(program.operations):
        for value in (*operation.operands, operation.result):
            owner = homes[value].owner if value in homes else value
            lives[owner] = (lives.get(owner, (index,))[0], index + 1)
    lifetimes = [
        packing.Lifetime(*life, round_up(value.spec.nbytes, ALIGNMENT))
        for value, life in lives.items()
        if value not in elsewhere
    ]
    return packing.live_bytes(lifetimes, len(program.operations))


def assemble(program: Program, device: Device, choices: Sequence[Choice]) -> Schedule:
    lowered = lower(program, {choice.operation: choice for choice in choices}, device)
    setup, steps = lowered.setup, order_steps(lowered.steps, lowered.outputs.values())
    lives, setup_lives = buffer_lives(steps), buffer_lives(setup)
    external = {*lowered.inputs.values(), *lowered.outputs.values()}
    kept = [buffer for buffer in lives if buffer in lowered.constants or buffer in setup_lives]
    for buffer in (*external, *kept):
        lives.pop(buffer, None)
        setup_lives.pop(buffer, None)
    # Constants are all copied in before the setup starts.
    setup_lives |= {
        buffer: (0, setup_lives[buffer][1]) for buffer in lowered.constants if buffer in setup_lives
    }
    return Schedule(
        device=device,
        program=program,
        choices=tuple(choices),
        dag=build_dag(setup, steps),
        setup=setup,
        steps=steps,
        inputs=lowered.inputs,
        outputs=lowered.outputs,
        constants=lowered.constants,
        workspace=Arena.packed(lives),
        persistent=Arena.stacked(kept, len(steps)),
        setup_scratch=Arena.packed(setup_lives),
    )


def _limit_error(option: str, limit: int, smallest: int) -> LimitError:
    return LimitError(
        f"plan: nothing fits in {option} of {format_bytes(limit)}. "
        f"The smallest that would do is {option}={smallest} ({format_bytes(smallest)})"
    )
