"""The remedies for a workspace above `workspace_limit` that leave the operations as they are."""

import functools

from graphconv.planning.limits.budgets import Budgets, peak_beside_scratch, tightened
from graphconv.planning.limits.constants import fastest_schedule
from graphconv.planning.options import PlanOptions
from graphconv.planning.schedule import Schedule

_ROUNDS_PER_MARGIN = 4


def fit_workspace(fastest: Schedule, options: PlanOptions) -> Schedule:
    """Within the limit, or else in as little as these operations can take."""
    limit, tried = options.workspace_limit, [fastest]
    for remedy in (store_activations_in_outputs, slice_convolutions):
        if limit is None or tried[-1].workspace.size <= limit:
            break
        tried.append(remedy(tried[-1], options, limit))
    return min(tried, key=lambda schedule: schedule.workspace.size)


def store_activations_in_outputs(schedule: Schedule, options: PlanOptions, limit: int) -> Schedule:
    """It costs no device time. But each node that touches an output costs host time on every run."""
    if any(schedule.program.loops):  # whose turns would overwrite them
        return schedule
    return fastest_schedule(schedule.program, schedule.device, options, uses_outputs=True)


def slice_convolutions(schedule: Schedule, options: PlanOptions, limit: int) -> Schedule:
    """The convolutions at the peak get budgets, and keep them by slices or by a leaner variant."""
    within = functools.partial(
        fastest_schedule, schedule.program, schedule.device, options, uses_outputs=True
    )
    smallest = functools.cache(lambda: within(dict.fromkeys(schedule.program.operations, 0)))
    # The leanest variants take no prologues, and so may need more than slices of the present ones.
    if peak_beside_scratch(schedule) > limit and smallest().workspace.size > limit:
        return smallest()
    budgets: Budgets = {}
    margin = 0
    while margin < limit:
        # Slices keep a convolution's source alive for longer, which only the next schedule shows.
        for _ in range(_ROUNDS_PER_MARGIN):
            earlier, budgets = budgets, tightened(schedule, budgets, limit - margin)
            if budgets == earlier:
                break
            schedule = within(budgets)
            if schedule.workspace.size <= limit:
                return schedule
        # Packing leaves gaps, so aim lower by more each time it overshoots.
        margin = max(2 * margin, min(schedule.workspace.size - limit, limit // 16), limit // 256, 1)
        if margin > limit // 4 and smallest().workspace.size > limit:
            break
    return smallest()
