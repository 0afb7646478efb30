"""Measurements with their steps lowered again, so that any constants can be tried on them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from benchmarks.calibrate.constants import with_constants
from benchmarks.calibrate.records import Measurements, Trial, outline_of
from graphconv.core.devices import Device
from graphconv.nodes.base import Step
from graphconv.nodes.cost import busy_threads
from graphconv.planning.selection.choice import tuned_option
from graphconv.planning.selection.tuned import TunedChoice

# Taking a timer's own time off a GPU node never leaves it less than this share.
_LEAST_SHARE = 0.1


class Sample(NamedTuple):
    """One candidate of a problem."""

    steps: Sequence[Step]
    seconds: float
    node_seconds: list[float]

    @property
    def kinds(self) -> list[str]:
        return [type(node).__name__ for step in self.steps for node in step.nodes]

    def predicted_seconds(self, device: Device) -> float:
        return sum(step.seconds(device) for step in self.steps)

    def predicted_node_seconds(self, device: Device) -> list[float]:
        return [seconds for step in self.steps for seconds in shares_of(step, device)]


Contest = list[Sample]  # the candidates of one problem


def contests_of(measurements: Measurements) -> list[Contest]:
    """A trial is left out if its variant is gone, or is lowered to other steps than were timed."""
    device = with_constants(measurements.device, measurements.planned_with)
    contests = []
    for record in measurements.records:
        layer, contest = record.problem.layer(device), []
        for trial in record.trials:
            wanted = TunedChoice(trial.variant, None, layer.request.constant_filter, trial.seconds)
            option = tuned_option(replace(layer.request, tuned=wanted))
            if option is not None and outline_of(schedule := layer.schedule(option)) == trial.outline:
                nodes = without_timers(trial, schedule.steps) if device.is_gpu else trial.node_seconds
                contest.append(Sample(schedule.steps, trial.seconds, nodes))
        if contest:
            contests.append(contest)
    return contests


def without_timers(trial: Trial, steps: Sequence[Step]) -> list[float]:
    """On a GPU, the event after each launch adds microseconds. The whole run has none, and tells how many."""
    launches = [step.slices for step in steps for _ in step.nodes]
    timer = (sum(trial.node_seconds) - trial.seconds) / sum(launches)
    return [
        max(seconds - count * timer, _LEAST_SHARE * seconds)
        for seconds, count in zip(trial.node_seconds, launches, strict=True)
    ]


def shares_of(step: Step, device: Device) -> list[float]:
    """A step's predicted time, shared between its nodes as a profile shares the measured one."""
    whole = step.seconds(device)
    if len(step.nodes) == 1:
        return [whole]
    if device.is_gpu:
        overhead = device.gpu_costs.streaming.launch_seconds
    else:
        overhead, device = device.cpu_costs.threads.call_seconds, busy_threads(device, step.workers)
    calls = [overhead + node.seconds(step.slice_length, device) for node in step.nodes]
    return [whole * call / sum(calls) for call in calls]
