"""The pipeline from a graph to a verified schedule, within the user's limits on memory."""

from graphconv.core.devices import Device
from graphconv.core.errors import InvalidValueError
from graphconv.ir.keeping import without_kept_operands
from graphconv.ir.operations import Program
from graphconv.planning import passes
from graphconv.planning.limits.batch import slice_batch
from graphconv.planning.limits.budgets import peaks_by_operation
from graphconv.planning.limits.constants import fastest_schedule, limit_error
from graphconv.planning.limits.tiles import tile
from graphconv.planning.limits.workspace import fit_workspace
from graphconv.planning.options import PlanOptions
from graphconv.planning.schedule import Schedule
from graphconv.planning.selection.choice import TooLargeError
from graphconv.planning.verifier import verify


def make_schedule(program: Program, device: Device, options: PlanOptions) -> Schedule:
    if not program.outputs:
        raise InvalidValueError("plan: the graph has no outputs: name one with g.output(name, value)")
    if (limit := options.workspace_limit) is not None:
        program = without_kept_operands(program)
    try:
        fastest = fastest_schedule(passes.prepare(program, fuse=options.fuse), device, options)
    except TooLargeError:
        if limit is None or not options.fuse or not (tiled := tile(program, device, limit, options)):
            raise
        return _checked(tiled, limit)
    if limit is not None and options.streams and (tiled := tile(program, device, limit, options)):
        return _checked(tiled, limit)
    schedule = fit_workspace(fastest, options)
    if limit is not None and options.fuse:
        schedule = slice_batch(schedule, fastest, limit, options)
        if schedule.workspace.size > limit and (tiled := tile(program, device, limit, options)):
            schedule = min(schedule, tiled, key=lambda each: each.workspace.size)
    return _checked(schedule, limit)


def schedule_operations(program: Program, device: Device, options: PlanOptions) -> Schedule:
    """For a schedule's own program, whose operations stay as they are."""
    fastest = fastest_schedule(program, device, options)
    return _checked(fit_workspace(fastest, options), options.workspace_limit)


def _checked(schedule: Schedule, limit: int | None) -> Schedule:
    if limit is not None and schedule.workspace.size > limit:
        peaks = peaks_by_operation(schedule)
        raise limit_error(
            "workspace_limit", limit, schedule.workspace.size, max(peaks, key=peaks.__getitem__)
        )
    verify(schedule)
    return schedule
