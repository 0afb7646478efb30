"""Time the layers of layers.json beside cuDNN, or beside oneDNN on the CPU, after checking each result.

python -m benchmarks.layers --set wide narrow --class fp32 bf16
"""

import argparse
import dataclasses
import itertools
import json
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

import graphconv as gcv
from benchmarks.cases import Case
from benchmarks.clocks import cpu_seconds, gpu_seconds
from graphconv.devices import Device
from graphconv.problem_files import ProblemRecord, read_problems
from graphconv.problems import Direction
from graphconv.runtime.discovery import resolve_device

CLASSES = {
    "fp32": (torch.float32, 1e-5),
    "tf32": (torch.float32, 1e-3),
    "bf16": (torch.bfloat16, 4e-3),
    "fp16": (torch.float16, 1e-3),
}
_HEADER = (
    f"{'layer':<19}{'variant':<30}{'ours µs':>10}{'peer µs':>10}{'ratio':>7}"
    f"{'error':>10}{'peer error':>12}{'of limit':>10}{'NCHW/NHWC':>11}"
)


class WrongResultError(Exception):
    """A result was outside its tolerance, so its time would mean nothing."""


@dataclasses.dataclass(frozen=True)
class Row:
    layer: str
    variant: str
    seconds: float
    peer_seconds: float
    error: float
    peer_error: float
    roofline_fraction: float
    channels_first_seconds: float

    @property
    def ratio(self) -> float:
        return self.peer_seconds / self.seconds

    @property
    def channels_first_ratio(self) -> float:
        return self.channels_first_seconds / self.seconds

    def __str__(self) -> str:
        return (
            f"{self.layer:<19}{self.variant:<30}{self.seconds * 1e6:>10.1f}{self.peer_seconds * 1e6:>10.1f}"
            f"{self.ratio:>7.2f}{self.error:>10.1e}{self.peer_error:>12.1e}"
            f"{self.roofline_fraction:>10.0%}{self.channels_first_ratio:>11.2f}"
        )


def relative_error(y: torch.Tensor, expected: torch.Tensor) -> float:
    return float((y.reshape(expected.shape).double() - expected).norm() / expected.norm())


def roofline_seconds(plan: gcv.Plan, device: Device) -> float:
    """The plan's own nodes, each at the device's ceiling for arithmetic or for memory."""
    return sum(
        device.roofline_seconds(node.flops, node.bytes_moved, tensor_cores=node.uses_tensor_cores)
        for node in plan._schedule.nodes
    )


def measure(layer: ProblemRecord, name: str, device: Device, rounds: int) -> Row:
    dtype, tolerance = CLASSES[name]
    first = Case.random(layer, dtype, "cuda" if device.is_gpu else "cpu")
    last = first.in_channels_last()
    with torch.backends.cudnn.flags(enabled=False):
        expected = first.in_float64().pytorch()

    plan, run_last = last.graphconv(is_channels_last=True, tolerance=tolerance)
    _, run_first = first.graphconv(is_channels_last=False, tolerance=tolerance)
    errors = [relative_error(run(), expected) for run in (run_last, run_first)]
    if not all(error <= tolerance for error in errors):
        raise WrongResultError(
            f"{layer.name}, {name}: the errors are {errors}, and the tolerance {tolerance:g}"
        )

    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=name == "tf32"):
        peers = [last.as_2d().pytorch, first.pytorch]
        peer_errors = [relative_error(peer(), expected) for peer in peers]
        clock = gpu_seconds if device.is_gpu else cpu_seconds
        seconds, first_seconds, *peer_seconds = clock([run_last, run_first, *peers], rounds)
    best_seconds, peer_error = min(zip(peer_seconds, peer_errors, strict=True))
    fraction = roofline_seconds(plan, device) / seconds
    variant = plan.explain()[0].variant
    return Row(layer.name, variant, seconds, best_seconds, errors[0], peer_error, fraction, first_seconds)


def measure_set(layers: Sequence[ProblemRecord], name: str, device: Device, rounds: int) -> list[Row]:
    rows = []
    print(_HEADER)
    for layer in layers:
        rows.append(measure(layer, name, device, rounds))
        print(rows[-1], flush=True)
    ratios = [row.ratio for row in rows]
    slowdown = statistics.geometric_mean(row.channels_first_ratio for row in rows)
    print(
        f"geometric mean: {statistics.geometric_mean(ratios):.2f} times the peer, at least {min(ratios):.2f};"
        f" channels-first takes {slowdown:.2f} times as long"
    )
    return rows


def main() -> int:
    layers = read_problems(Path(__file__).with_name("layers.json"))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--set", nargs="+", required=True, choices=sorted({str(layer.set) for layer in layers})
    )
    parser.add_argument("--class", nargs="+", default=["fp32"], choices=CLASSES, dest="classes")
    parser.add_argument(
        "--direction", nargs="+", default=[Direction.FORWARD], type=Direction, choices=list(Direction)
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU if there is one")
    parser.add_argument("--rounds", type=int, default=15, help="timed turns of each contender")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the rows here too")
    options = parser.parse_args()

    results = {}
    try:
        device = resolve_device(options.device, None, "benchmark")
        if device.is_gpu:
            peer = f"cuDNN {torch.backends.cudnn.version()}"
        else:
            from graphconv.runtime.cpu.ceilings import measured_cpu

            device, peer = measured_cpu(device), "oneDNN"
            torch.set_num_threads(device.processors)
        peer += f" in PyTorch {torch.__version__}"
        for layer_set, direction, name in itertools.product(options.set, options.direction, options.classes):
            print(f"\n{layer_set}, {direction}, {name}, on {device}, beside {peer}")
            chosen = [
                dataclasses.replace(layer, direction=direction) for layer in layers if layer.set == layer_set
            ]
            rows = measure_set(chosen, name, device, options.rounds)
            results[f"{layer_set}/{direction}/{name}"] = [dataclasses.asdict(row) for row in rows]
            if options.json:
                options.json.write_text(json.dumps(results, indent=1))
    except (WrongResultError, gcv.GraphConvError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
