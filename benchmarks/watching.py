"""What checking the data costs converted layers: the first call's check, and the watch in steady time.

python -m benchmarks.watching
"""

import argparse
import copy
import functools
import statistics

import torch
from torch import Tensor, nn

import graphconv.torch as gct
from benchmarks.layers import CLASSES
from graphconv.api.guarding import WATCH_PERIOD
from graphconv.runtime.stopwatch import in_turns, wall_seconds

# Batch, channels and side of 3×3 layers.
_LAYERS = {"cuda": [(32, 512, 28), (1, 512, 128), (8, 128, 128), (32, 1024, 16)], "cpu": [(1, 128, 56)]}
_CALLS = 2 * WATCH_PERIOD


def run_calls(layer: nn.Module, x: Tensor, calls: int) -> None:
    for _ in range(calls):
        layer(x)
    torch.get_device_module(x.device).synchronize(x.device)


def measure(size: tuple[int, int, int], accuracy_class: str, device: str, rounds: int) -> str:
    (batch, channels, side), (dtype, tolerance) = size, CLASSES[accuracy_class]
    x = torch.randn(batch, channels, side, side, device=device).to(dtype, memory_format=torch.channels_last)
    plain = nn.Conv2d(channels, channels, 3, padding=1).to(device, dtype)
    gct.clear_caches()
    layers = [
        gct.convert(copy.deepcopy(plain), tolerance=tolerance, cache_weights=True, check_data=checks)
        for checks in (False, True)
    ]
    _, first = (wall_seconds(functools.partial(run_calls, layer, x, 1)) for layer in layers)
    bursts = [functools.partial(run_calls, layer, x, _CALLS) for layer in layers]
    laps = in_turns(bursts, wall_seconds, rounds, alternate=True)
    without, watched = (statistics.median(own) / _CALLS for own in laps)
    # The clock drifts by more than the watch costs, so each turn is set against its neighbour.
    cost = statistics.median(own / other for other, own in zip(*laps, strict=True)) - 1
    return (
        f"{size!s:<18}{accuracy_class:<6}{gct.explain(layers[1])[0].variant:<30}{first:>9.2f}"
        f"{without * 1e6:>12.1f}{watched * 1e6:>12.1f}{cost:>9.2%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=_LAYERS)
    parser.add_argument("--class", nargs="+", default=list(CLASSES), choices=CLASSES, dest="classes")
    parser.add_argument("--rounds", type=int, default=40, help=f"timed turns, each of {_CALLS} calls")
    options = parser.parse_args()
    print(f"{'layer':<24}{'variant':<30}{'first s':>9}{'plain µs':>12}{'watched µs':>12}{'cost':>9}")
    with torch.no_grad():
        for size in _LAYERS[options.device]:
            for accuracy_class in options.classes:
                print(measure(size, accuracy_class, options.device, options.rounds), flush=True)


if __name__ == "__main__":
    main()
