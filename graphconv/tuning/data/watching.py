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
        bounds = np.array([edge // 8 for start, size in edges for edge in (start, start + size)])
        self._starts, self._end, self._counts = bounds[:-1], int(bounds[-1]), np.diff(bounds)[::2]
        self._ceilings = [0.0] * len(sums)  # the most cancellation that checks have allowed

    def allow(self, headrooms: Mapping[str, float]) -> None:
        """Those layers were just checked, on the data of the latest reading, and have that headroom."""
        ratios = self._ratios(waits=True)
        assert ratios is not None
        for index, name in enumerate(self._names):
            if name in headrooms:
                ratio = 1.0 if np.isnan(ratios[index]) else ratios[index]
                margin = max(headrooms[name], 1 + _DEVIATIONS / np.sqrt(self._counts[index]))
                self._ceilings[index] = max(float(ratio * margin), self._ceilings[index])

    def alarms(self) -> list[str] | None:
        """The layers whose data has changed for the worse. None while the reading is still on its way."""
        if (squares := self._squares(waits=False)) is None:
            return None
        layers = zip(self._names, squares.tolist(), self._ceilings, strict=True)
        return [name for name, (sums, products), most in layers if products > most * most * sums]

    def _ratios(self, *, waits: bool) -> NDArray[np.float64] | None:
        """NaN where the data is all zeros, or not finite."""
        if (squares := self._squares(waits=waits)) is None:
            return None
        with np.errstate(all="ignore"):
            ratios: NDArray[np.float64] = np.sqrt(squares[:, 1] / squares[:, 0])
        return ratios

    def _squares(self, *, waits: bool) -> NDArray[np.float64] | None:
        """Of each layer's sums and of its products. Run so rarely, each NumPy call is slow."""
        if (results := self._readout.read(waits=waits)) is None:
            return None
        pairs = np.ndarray((self._end, 2), np.float32, results)
        with np.errstate(all="ignore"):
            return np.add.reduceat(np.square(pairs, dtype=np.float64), self._starts)[::2]
