"""Watching a plan's data between checks, by how far each layer's sums cancel."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from graphconv.planning.probing.cancellation import add_cancellation_probe
from graphconv.planning.probing.gathering import ProbeBuilder
from graphconv.planning.schedule import Schedule
from graphconv.planning.selection.choice import Choice
from graphconv.runtime.executor import Executor
from graphconv.tuning.data.samples import second_sources

# A ratio of so few sums strays by one over the root of their number. A change is this many times that.
_DEVIATIONS = 4


class Watch:
    """A run on its `executor` leaves a reading."""

    def __init__(self, schedule: Schedule, executor: Executor, choices: Sequence[Choice]) -> None:
        builder = ProbeBuilder(schedule)
        sums = [
            add_cancellation_probe(
                builder, choice.operation.problem, schedule.origins[choice.operation][0], weight
            )
            for choice, weight in zip(choices, second_sources(schedule, choices), strict=True)
        ]
        probes = builder.finish(sums)
        self.executor, self._readout = executor.with_probes(probes)
        self._names = [choice.operation.name for choice in choices]
        # In pairs of floats. The sums over the gaps between the layers are not used.
        edges = ((probes.arena.records[each].offset, each.spec.nbytes) for each in sums)
        self._edges = np.array([edge // 8 for start, size in edges for edge in (start, start + size)])
        self._counts = np.diff(self._edges)[::2]
        self._ceilings = np.zeros(len(sums))  # the most cancellation that checks have allowed

    def allow(self, headrooms: Mapping[str, float]) -> None:
        """Those layers were just checked, on the data of the latest reading, and have that headroom."""
        ratios = self._ratios(waits=True)
        assert ratios is not None
        for index, name in enumerate(self._names):
            if name in headrooms:
                ratio = 1.0 if np.isnan(ratios[index]) else ratios[index]
                margin = max(headrooms[name], 1 + _DEVIATIONS / np.sqrt(self._counts[index]))
                self._ceilings[index] = max(ratio * margin, self._ceilings[index])

    def alarms(self) -> list[str] | None:
        """The layers whose data has changed for the worse. None while the reading is still on its way."""
        if (ratios := self._ratios(waits=False)) is None:
            return None
        return [self._names[index] for index in np.flatnonzero(ratios > self._ceilings)]

    def _ratios(self, *, waits: bool) -> NDArray[np.float64] | None:
        """NaN where the data is all zeros, or not finite."""
        if (results := self._readout.read(waits=waits)) is None:
            return None
        with np.errstate(all="ignore"):
            squares = np.square(results.view(np.float32).reshape(-1, 2)[: self._edges[-1]], dtype=np.float64)
            totals = np.add.reduceat(squares, self._edges[:-1])[::2]
            ratios: NDArray[np.float64] = np.sqrt(totals[:, 1] / totals[:, 0])
        return ratios
