"""Timing a schedule's launches with CUDA events."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from cuda.bindings import driver as api

from graphconv.nodes.base import Buffer
from graphconv.runtime.cuda.driver import checked, new_event
from graphconv.runtime.cuda.launcher import Launcher, Work
from graphconv.runtime.cuda.recording import Recording

_WARM_UP_RUNS = 3


class _Stopwatch:
    def __init__(self, launcher: Launcher, laps: int) -> None:
        self.marks = [new_event(launcher.gpu, self, timed=True) for _ in range(laps + 1)]

    def lap_seconds(self) -> list[float]:
        checked(api.cuEventSynchronize(self.marks[-1]))
        return [1e-3 * checked(api.cuEventElapsedTime(*pair)) for pair in itertools.pairwise(self.marks)]


def time_runs(
    launcher: Launcher, work: Sequence[Work], addresses: Mapping[Buffer, int], stream: Any, repeats: int
) -> tuple[float, ...]:
    """Whole runs, queued back to back so that the GPU does not wait for the host."""
    recording, stopwatch = Recording(launcher, work, addresses), _Stopwatch(launcher, repeats)
    for _ in range(_WARM_UP_RUNS):
        recording.replay(stream)
    checked(api.cuEventRecord(stopwatch.marks[0], stream))
    for mark in stopwatch.marks[1:]:
        recording.replay(stream)
        checked(api.cuEventRecord(mark, stream))
    return tuple(stopwatch.lap_seconds())


def time_nodes(
    launcher: Launcher, work: Sequence[Work], addresses: Mapping[Buffer, int], stream: Any, repeats: int
) -> dict[str, tuple[float, ...]]:
    """The events are nodes of the graph, so no host time lies between them. Each adds a few microseconds."""
    stopwatch = _Stopwatch(launcher, len(work))
    recording = Recording(launcher, work, addresses, marks=stopwatch.marks)
    runs = []
    for _ in range(_WARM_UP_RUNS + repeats):
        recording.replay(stream)
        checked(api.cuStreamSynchronize(stream))
        runs.append(collections.defaultdict[str, float](float))
        for item, seconds in zip(work, stopwatch.lap_seconds(), strict=True):
            runs[-1][item.node] += seconds
    return {node: tuple(run[node] for run in runs[_WARM_UP_RUNS:]) for node in runs[0]}
