"""Timing modules as an eager program feels them: the host's time, or the GPU's where that is longer."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

# A lap is long enough for the GPU's queue to hide the host's time, where it can.
_LAP_SECONDS = 2e-3
_MOST_CALLS = 20


class Contender(NamedTuple):
    prepare: Callable[[], object]  # untimed, before each lap
    call: Callable[[], object]


def seconds_per_call(
    contenders: Sequence[Contender], devices: Sequence[torch.device], rounds: int = 5
) -> list[float]:
    """Medians over laps taken in turns, so that heat and other load touch all contenders alike."""

    def lap(contender: Contender, calls: int) -> float:
        contender.prepare()
        _wait_for(devices)
        start = time.perf_counter()
        for _ in range(calls):
            contender.call()
        _wait_for(devices)
        return (time.perf_counter() - start) / calls

    for contender in contenders:
        lap(contender, 1)  # which plans, compiles and allocates
    slowest = max(lap(contender, 1) for contender in contenders)
    calls = max(1, min(round(_LAP_SECONDS / slowest), _MOST_CALLS))
    turns = [[lap(contender, calls) for contender in contenders] for _ in range(rounds)]
    return [statistics.median(laps) for laps in zip(*turns, strict=True)]


def _wait_for(devices: Sequence[torch.device]) -> None:
    for device in devices:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
