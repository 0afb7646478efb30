"""The last remedy for a workspace above `workspace_limit`: stretches of the graph run tile by tile."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from graphconv.core.devices import Device
from graphconv.core.errors import LimitError
from graphconv.ir.operations import Program
from graphconv.ir.tiles import bodies
from graphconv.nodes.pointwise.copying import loops_of
from graphconv.planning import passes
from graphconv.planning.limits.constants import fastest_schedule
from graphconv.planning.limits.workspace import fit_workspace
from graphconv.planning.options import PlanOptions
from graphconv.planning.schedule import Schedule
from graphconv.planning.selection.choice import TooLargeError
from graphconv.planning.tiling.costs import Costs
from graphconv.planning.tiling.preparing import variants
from graphconv.planning.tiling.rewriting import with_loops
from graphconv.planning.tiling.stretches import Stretch, Stretches
from graphconv.planning.tiling.ways import Budget

# The tiles' sizes come from estimates, which each round corrects by what its schedule really took.
_ROUNDS, _LEANER_TRIES = 4, 2
_LEAST_SHRINKING, _GROWING, _WORTH_FITTING = 0.85, 1.5, 1.3
# A schedule that fits is good enough if it loses no more to leaner variants, and leaves no more room unused.
_SLOWDOWN, _FULL, _AIM = 1.1, 0.6, 0.97


def tile(given: Program, device: Device, limit: int, options: PlanOptions) -> Schedule | None:
    """One within the limit, or else the smallest that tiles allow. None if nothing can be tiled.

    `given` is the program before the passes.
    """
    too_large = []
    for program in variants(given, streams=options.streams):
        with contextlib.suppress(LimitError):  # the loops' own constants may pass constant_limit
            if (schedule := _Tiling(program, device, options).within(limit)) is None:
                continue
            if schedule.workspace.size <= limit:
                return schedule
            too_large.append(schedule)
    return min(too_large, key=lambda schedule: schedule.workspace.size, default=None)


class _Tiling:
    def __init__(self, program: Program, device: Device, options: PlanOptions) -> None:
        self._program, self._device, self._options = program, device, options
        self._tried = functools.cache(self._try)
        self._far_too_large: list[Schedule] = []
        prepared = _prepared(program)
        try:
            untiled = fastest_schedule(prepared, device, options)
            costs, self._untiled_bytes = Costs.of(untiled), untiled.workspace.size
        except TooLargeError:
            costs = Costs.guessed(prepared, device)
            self._untiled_bytes = max(costs.peaks.values())
        self._stretches = Stretches(program, costs, streams=options.streams)

    def within(self, limit: int) -> Schedule | None:
        return self._planned(limit) or self._rescued(limit) or self._smallest()

    def _planned(self, limit: int) -> Schedule | None:
        """The estimates are roughest for loops that roll, so plain ones get their turn too."""
        found = list(self._fitting(limit, Budget.of(limit), plainly=False))
        if not found or _rolls(_quickest(found)):
            found += self._fitting(limit, Budget.of(limit), plainly=True)
        return _quickest(found) if found else None

    def _rescued(self, limit: int) -> Schedule | None:
        """Where the estimates have missed by far. The smallest tiles would often be ten times slower."""
        # A fast variant's scratch memory may not shrink with the tile.
        for fastest in sorted(self._far_too_large, key=lambda each: each.workspace.size)[:_LEANER_TRIES]:
            if (lean := fit_workspace(fastest, self._options)).workspace.size <= limit:
                return lean
        # The tensors between the loops may take more than was thought.
        if self._far_too_large and (found := list(self._fitting(limit, Budget.of(limit / 2), plainly=True))):
            return _quickest(found)
        return None

    def _smallest(self) -> Schedule | None:
        """It does not depend on the limit, so that an error can state the smallest that would do."""
        first, second = (self._stretches.smallest(plainly=plainly) for plainly in (False, True))
        options = replace(self._options, workspace_limit=0)
        smallest = [
            fit_workspace(self._scheduled(each), options)
            for each in filter(None, [first] if first == second else [first, second])
        ]
        return min(smallest, key=lambda schedule: schedule.workspace.size, default=None)

    def _fitting(self, limit: int, budget: Budget, *, plainly: bool) -> Iterator[Schedule]:
        has_tried = False
        for _ in range(_ROUNDS):
            if (chosen := self._stretches.within(budget, plainly=plainly)) is None:
                if has_tried:
                    return
                budget = budget._replace(tile_share=budget.tile_share * _GROWING)
                continue
            has_tried = True
            fastest, schedule = self._tried(tuple(chosen), limit)
            in_loops, outside = _fullness(fastest, limit)
            if schedule.workspace.size <= limit:
                yield schedule
                is_slowed = in_loops > 1 and schedule.seconds > _SLOWDOWN * fastest.seconds
                if not is_slowed and not 0 < in_loops < _FULL:
                    return
                change = _shrinking(in_loops) if is_slowed else _AIM / in_loops
            else:
                change = _shrinking(in_loops)
                if outside > 1 >= in_loops:
                    budget = budget._replace(whole_bytes=budget.whole_bytes * _shrinking(outside))
            budget = budget._replace(tile_share=budget.tile_share * change)

    def _try(self, chosen: Sequence[Stretch], limit: int) -> tuple[Schedule, Schedule]:
        """Its fastest schedule, and the one that comes nearest to the limit."""
        fastest = self._scheduled(chosen)
        # Slices and leaner variants take long to find, and smaller tiles do better.
        if _fullness(fastest, limit)[0] <= _WORTH_FITTING:
            return fastest, fit_workspace(fastest, self._options)
        self._far_too_large.append(fastest)
        return fastest, fastest

    def _scheduled(self, chosen: Sequence[Stretch]) -> Schedule:
        program = with_loops(self._program, self._stretches.grid, chosen)
        program = replace(program, untiled_bytes=self._untiled_bytes)
        return fastest_schedule(_prepared(program), self._device, self._options)


def _prepared(program: Program) -> Program:
    """What is computed again is so on purpose."""
    return passes.prepare(program, fuse=True, skipping=[passes.drop_duplicates])


def _fullness(schedule: Schedule, limit: int) -> tuple[float, float]:
    """The most that a loop's tiles take of the room beside its whole tensors, and the rest of the cap."""
    records, live = schedule.workspace.records.values(), schedule.workspace.live_bytes(len(schedule.steps))
    loops = [0.0]
    for body in bodies(loops_of(schedule.steps)).values():
        alive = (each for each in records if each.start < body.stop and body.start < each.end)
        kept = sum(each.size for each in alive if each.start < body.start or each.end > body.stop)
        loops.append((max(live[body.start : body.stop]) - kept) / max(limit - kept, 1))
        live[body.start : body.stop] = [0] * len(body)
    return max(loops), max(live) / max(limit, 1)


def _shrinking(fullness: float) -> float:
    return max(min(_AIM / max(fullness, 1), _LEAST_SHRINKING), 0.25)


def _quickest(schedules: Sequence[Schedule]) -> Schedule:
    return min(schedules, key=lambda schedule: schedule.seconds)


def _rolls(schedule: Schedule) -> bool:
    return any(loop and loop.rolls for loop in schedule.program.loops)
