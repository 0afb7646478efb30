"""Timing several contenders in turns, so that heat and other load touch them all alike."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

Contender = Callable[[], torch.Tensor]

_CALLS_PER_GRAPH = 4


def gpu_seconds(contenders: Sequence[Contender], rounds: int) -> list[float]:
    """The median time of a call, from replays of a CUDA graph, so that the host's time is left out."""
    graphs = [_captured(contender) for contender in contenders]
    laps: list[list[tuple[torch.cuda.Event, torch.cuda.Event]]] = [[] for _ in contenders]
    for _ in range(rounds):
        for graph, own_laps in zip(graphs, laps, strict=True):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            graph.replay()  # warms the cache, and keeps the GPU busy while the timed replay is queued
            start.record()
            graph.replay()
            end.record()
            own_laps.append((start, end))
    torch.cuda.synchronize()
    return [
        statistics.median(start.elapsed_time(end) for start, end in own_laps) / 1e3 / _CALLS_PER_GRAPH
        for own_laps in laps
    ]


def _captured(contender: Contender) -> torch.cuda.CUDAGraph:
    contender()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(_CALLS_PER_GRAPH):
            contender()
    return graph


def cpu_seconds(contenders: Sequence[Contender], rounds: int) -> list[float]:
    """The median wall time of a call."""
    laps: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        for contender, own_laps in zip(contenders, laps, strict=True):
            contender()  # warms the cache, and lets the previous contender's threads go to sleep
            start = time.perf_counter()
            contender()
            own_laps.append(time.perf_counter() - start)
    return [statistics.median(own_laps) for own_laps in laps]
