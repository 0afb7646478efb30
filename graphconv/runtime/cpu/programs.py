"""A schedule's steps as tables for a crew. Only the addresses of a few regions change from run to run."""

import array
import ctypes
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphconv.core.interrupts import uninterrupted
from graphconv.core.sizes import ceil_div, round_up
from graphconv.nodes.base import Buffer, Memory, Step
from graphconv.nodes.cpu.code.records import Call, Tables
from graphconv.nodes.pointwise.copying import unrolled
from graphconv.runtime.cpu import crews
from graphconv.runtime.cpu.memory import view
from graphconv.runtime.cpu.walking import NodeEntry, RegionOffset, StepEntry
from graphconv.runtime.progress import progress_bar
from graphconv.runtime.stopwatch import Stopwatch

# Several slices for each thread even out their speeds.
_SLICES_PER_WORKER = 8
# The caller comes back to Python after about this much work for each thread, so that Ctrl-C is heard.
_STRETCH_FLOPS, _FLOPS_PER_BYTE = 2e10, 10
_MOST_STRETCHES = 1024  # of one step


class _Stretch(NamedTuple):
    """Steps in native code."""

    table: int
    steps: int


class Program:
    """`places` has every buffer that owns memory. Region 0 starts at address 0."""

    def __init__(self, steps: Sequence[Step], places: Mapping[Buffer, RegionOffset]) -> None:
        self._places, self._tables = places, Tables()
        self._workers = max((step.workers for step in steps), default=1)
        self._steps = steps
        names = dict.fromkeys(node.name for step in steps for node in step.nodes)
        self._timers = dict(zip(names, itertools.count(0, 2), strict=False))
        self._parts: list[_Stretch | Step] = []
        known: dict[Step, list[tuple[int, float]] | None] = {}
        waiting: list[int] = []
        work = 0.0
        for step in unrolled(steps):
            if step not in known:
                known[step] = self._entries(step)
            if (entries := known[step]) is None:
                self._parts += [*self._stretch(waiting), step]
            for address, own_work in entries or ():
                waiting.append(address)
                if (work := work + own_work) > _STRETCH_FLOPS:
                    self._parts += self._stretch(waiting)
                    work = 0.0
        self._parts += self._stretch(waiting)

    def run(
        self, regions: Sequence[int], *, beside_pytorch: bool = False, shows_progress: bool = False
    ) -> None:
        walk = self._walk(regions, None, beside_pytorch)
        if shows_progress:
            # The native stretches are of about equal work.
            with progress_bar("Running", sum(isinstance(part, _Stretch) for part in self._parts)) as show:
                for done, _ in enumerate((name for name in walk if name is None), 1):
                    show("", done)
        for _ in walk:
            pass

    def node_seconds(self, regions: Sequence[int]) -> dict[str, float]:
        """Of one run. A step's wall time is shared between its nodes as the workers' time was."""
        ticks = np.zeros((self._workers, round_up(2 * len(self._timers), 16)), np.int64)
        seconds, native, stopwatch = dict.fromkeys(self._timers, 0.0), 0.0, Stopwatch()
        for name in self._walk(regions, ticks):
            if name is None:
                native += stopwatch.seconds()
            else:
                seconds[name] += stopwatch.seconds()
            stopwatch = Stopwatch()
        totals = ticks.sum(axis=0).tolist()
        for step in self._steps:
            busy = {node.name: totals[self._timers[node.name]] for node in step.nodes}
            wall = native * totals[self._timers[step.nodes[0].name] + 1] / max(sum(totals[1::2]), 1)
            for name, own in busy.items():
                seconds[name] += wall * own / max(sum(busy.values()), 1)
        return seconds

    def _walk(
        self, regions: Sequence[int], ticks: NDArray[np.int64] | None, beside_pytorch: bool = False
    ) -> Iterator[str | None]:
        """It yields after each native stretch, and after each call of a node in Python, with its name."""
        timers = (0, 0) if ticks is None else (ticks.ctypes.data, ticks.shape[1])
        # A model's weights are hundreds of regions, which ctypes would convert one by one.
        words = array.array("q", (0, *timers, *regions))
        run = words.buffer_info()[0]
        words[0] = run + 3 * words.itemsize
        for part in self._parts:
            if isinstance(part, _Stretch):
                crews.walk(*part, run, self._workers, beside_pytorch)
                yield None
                continue
            memory = Memory({buffer: self._array(buffer, regions) for buffer in part.buffers})
            for span, node in itertools.product(part.spans(), part.nodes):
                with np.errstate(all="ignore"):  # NaN and infinity are data like any other
                    node.run_cpu(memory, span)
                yield node.name

    def _array(self, buffer: Buffer, regions: Sequence[int]) -> NDArray[np.generic]:
        region, offset, _ = self._places[buffer]
        memory = (ctypes.c_uint8 * buffer.spec.span_bytes).from_address(regions[region] + offset)
        return view(np.frombuffer(memoryview(memory), np.uint8), buffer.spec)

    def _stretch(self, waiting: list[int]) -> list[_Stretch]:
        stretches = [_Stretch(self._tables.address(waiting, {}), len(waiting))] if waiting else []
        waiting.clear()
        return stretches

    def _entries(self, step: Step) -> list[tuple[int, float]] | None:
        """Each with its work for a thread. A long step has several. None for one that runs in Python."""
        with uninterrupted():  # the first node of each kind imports its kernels
            calls = [call for node in step.nodes if (call := node.cpu_call())]
        if len(calls) < len(step.nodes):
            return None
        nodes = [
            self._node(call, self._timers[node.name]) for node, call in zip(step.nodes, calls, strict=True)
        ]
        table, extent, length = self._tables.address(nodes, {}), step.nodes[0].extent, step.slice_length
        work = sum(node.flops + _FLOPS_PER_BYTE * node.bytes_moved for node in step.nodes) / step.workers
        stretches = min(int(work // _STRETCH_FLOPS) + 1, _MOST_STRETCHES)
        if len(calls) == 1:  # no buffer holds a slice
            cuts = stretches * (_SLICES_PER_WORKER if step.workers > 1 else 1)
            length = min(length, round_up(ceil_div(length, cuts), calls[0].grain))
        units = round_up(ceil_div(extent, stretches), length * step.workers)
        entries = (
            StepEntry(table, len(nodes), step.workers, start, min(start + units, extent), length)
            for start in range(0, extent, units)
        )
        return [(self._tables.address(entry, {}), work * units / extent) for entry in entries]

    def _node(self, call: Call, timer: int) -> NodeEntry:
        buffers: dict[Buffer, int] = {}
        job = self._tables.address(call.job, buffers)
        places = [
            (place := self._places[buffer.storage])._replace(offset=place.offset + buffer.offset)
            for buffer in buffers
        ]
        return NodeEntry(call.kernel, job, len(places), places, timer)
