"""Choosing the fastest variants, and then smaller ones until the persistent memory keeps `constant_limit`."""

import collections
from collections.abc import Sequence
from dataclasses import replace

from graphconv.core.devices import Device
from graphconv.core.errors import LimitError
from graphconv.core.sizes import format_bytes
from graphconv.ir.operations import Convolution, Program, Value, constant_values
from graphconv.planning.assembly import assemble
from graphconv.planning.limits.budgets import Budgets
from graphconv.planning.options import PlanOptions
from graphconv.planning.schedule import Schedule
from graphconv.planning.selection.choice import Choice, Request, choose, shrink_constants
from graphconv.planning.selection.neighbourhood import find_neighbourhoods
from graphconv.planning.selection.partners import with_partners


def fastest_schedule(
    program: Program,
    device: Device,
    options: PlanOptions,
    budgets: Budgets | None = None,
    *,
    uses_outputs: bool = False,
) -> Schedule:
    """The fastest within `constant_limit` whose convolutions try to keep their budgets of workspace."""
    choices = _choose_variants(program, device, options, budgets or {})
    if program.fuses_nodes and options.constant_limit is None:
        choices = with_partners(choices)
    schedule = assemble(program, device, choices, uses_outputs=uses_outputs)
    if options.constant_limit is None:
        return schedule
    return _fit_constants(schedule, options.constant_limit, uses_outputs=uses_outputs)


def limit_error(option: str, limit: int, smallest: int, operation: str | None = None) -> LimitError:
    return LimitError(
        f"plan: nothing fits in {option} of {format_bytes(limit)}. "
        f"The smallest that would do is {option}={smallest} ({format_bytes(smallest)})"
        + ("" if operation is None else f", which {operation!r} needs")
    )


def _choose_variants(
    program: Program, device: Device, options: PlanOptions, budgets: Budgets
) -> list[Choice]:
    known, neighbourhoods = constant_values(program), find_neighbourhoods(program)

    def request(conv: Convolution) -> Request:
        return Request.of(
            conv,
            device,
            options,
            constant_filter=conv.second in known,
            budget=budgets.get(conv),
            neighbourhood=neighbourhoods[conv],
        )

    return [choose(conv, request(conv)) for conv in program.operations if isinstance(conv, Convolution)]


def _fit_constants(schedule: Schedule, limit: int, *, uses_outputs: bool) -> Schedule:
    program, device, choices = schedule.program, schedule.device, list(schedule.choices)
    while schedule.persistent.size > limit:
        shrunk = shrink_constants(choices, schedule.persistent.size - limit)
        if shrunk == choices:
            last_resort = assemble(
                program, device, _keep_tied_weights_once(choices), uses_outputs=uses_outputs
            )
            if last_resort.persistent.size > limit:
                raise limit_error(
                    "constant_limit", limit, min(schedule.persistent.size, last_resort.persistent.size)
                )
            return last_resort
        choices = shrunk
        schedule = assemble(program, device, choices, uses_outputs=uses_outputs)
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
