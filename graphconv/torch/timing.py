"""Timing several ways to run a model or a layer, in turns, so that heat and other load touch them alike."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

# On a GPU a lap must be long, for the queue to hide the host's time as it does in a running program.
_CPU_LAP_SECONDS, _GPU_LAP_SECONDS = 2e-3, 0.1
_MOST_CALLS = 20
_ROUNDS = 5

_QUEUED_CALLS = 3
# The GPU idles for as many cycles as a fast one has in twice the time that the host took before.
_IDLE_CYCLES_PER_SECOND = 4e9


class Contender(NamedTuple):
    prepare: Callable[[], object]  # untimed, before each lap
    call: Callable[[], object]


def seconds_per_call(
    contenders: Sequence[Contender], devices: Sequence[torch.device], rounds: int = _ROUNDS
) -> list[float]:
    """As a program feels it: the host's time, or the GPU's where that is longer. Medians over laps."""
    gpus = [device for device in devices if device.type == "cuda"]
    slowest = _slowest_once_warm(contenders, gpus)
    calls = max(1, min(round((_GPU_LAP_SECONDS if gpus else _CPU_LAP_SECONDS) / slowest), _MOST_CALLS))
    return _medians(contenders, rounds, lambda contender: _wall_lap(contender, calls, gpus))


def device_seconds_per_call(contenders: Sequence[Contender], device: torch.device) -> list[float]:
    """On a GPU, without the host's time, which the work of other layers may hide."""
    if device.type != "cuda":
        return seconds_per_call(contenders, [device])
    idle_cycles = int(_IDLE_CYCLES_PER_SECOND * _QUEUED_CALLS * _slowest_once_warm(contenders, [device]))
    with torch.cuda.device(device):
        return _medians(contenders, _ROUNDS, lambda contender: _gpu_lap(contender, idle_cycles))


def _slowest_once_warm(contenders: Sequence[Contender], gpus: Sequence[torch.device]) -> float:
    for contender in contenders:
        _wall_lap(contender, 1, gpus)  # which plans, compiles and allocates
    return max(_wall_lap(contender, 1, gpus) for contender in contenders)


def _medians(contenders: Sequence[Contender], rounds: int, lap: Callable[[Contender], float]) -> list[float]:
    turns = [list(map(lap, contenders)) for _ in range(rounds)]
    return [statistics.median(laps) for laps in zip(*turns, strict=True)]


def _wall_lap(contender: Contender, calls: int, gpus: Sequence[torch.device]) -> float:
    contender.prepare()
    _wait_for(gpus)
    start = time.perf_counter()
    for _ in range(calls):
        contender.call()
    _wait_for(gpus)
    return (time.perf_counter() - start) / calls


def _gpu_lap(contender: Contender, idle_cycles: int) -> float:
    contender.prepare()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(idle_cycles)  # while the host queues the calls
    start.record()
    for _ in range(_QUEUED_CALLS):
        contender.call()
    end.record()
    end.synchronize()
    return 1e-3 * float(start.elapsed_time(end)) / _QUEUED_CALLS


def _wait_for(gpus: Sequence[torch.device]) -> None:
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
