"""Time the layers of layers.json beside cuDNN, or beside oneDNN on the CPU, after checking each result.

python -m benchmarks.layers --set wide narrow --class fp32 bf16
"""

import argparse
import dataclasses
import json
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

import graphconv as gcv
from benchmarks.clocks import Contender, cpu_seconds, gpu_seconds
from graphconv.devices import Device
from graphconv.problem_files import ProblemRecord, read_problems
from graphconv.runtime.discovery import resolve_device

CLASSES = {
    "fp32": (torch.float32, 1e-5),
    "tf32": (torch.float32, 1e-3),
    "bf16": (torch.bfloat16, 4e-3),
    "fp16": (torch.float16, 1e-3),
}
_HEADER = (
    f"{'layer':<19}{'variant':<24}{'ours µs':>10}{'peer µs':>10}{'ratio':>7}"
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
            f"{self.layer:<19}{self.variant:<24}{self.seconds * 1e6:>10.1f}{self.peer_seconds * 1e6:>10.1f}"
            f"{self.ratio:>7.2f}{self.error:>10.1e}{self.peer_error:>12.1e}"
            f"{self.roofline_fraction:>10.0%}{self.channels_first_ratio:>11.2f}"
        )


def channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def peer_conv(layer: ProblemRecord, x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    padding = [before for before, _ in layer.padding]
    return torch.convolution(
        x, w, None, layer.stride, padding, layer.dilation, False, [0] * len(padding), layer.groups
    )


def relative_error(y: torch.Tensor, expected: torch.Tensor) -> float:
    return float((y.double() - expected).norm() / expected.norm())


def roofline_seconds(plan: gcv.Plan, device: Device) -> float:
    """The plan's own nodes, each at the device's ceiling for arithmetic or for memory."""
    return sum(
        device.roofline_seconds(node.flops, node.bytes_moved, tensor_cores=node.uses_tensor_cores)
        for node in plan._schedule.nodes
    )


def measure(layer: ProblemRecord, name: str, device: Device, rounds: int) -> Row:
    dtype, tolerance = CLASSES[name]
    place = "cuda" if device.is_gpu else "cpu"
    torch.manual_seed(0)
    x = torch.randn(layer.x, device=place).to(dtype)
    w = (torch.randn(layer.w, device=place) / torch.Size(layer.w[1:]).numel() ** 0.5).to(dtype)
    x_last, w_last = channels_last(x), channels_last(w)
    plans = [
        gcv.plan(layer.graph(dtype, channels_last=last, weight=w), device=place, tolerance=tolerance)
        for last in (True, False)
    ]
    with torch.backends.cudnn.flags(enabled=False):
        expected = torch.cat([peer_conv(layer, part.double(), w.double()) for part in x.split(8)])

    def ours(plan: gcv.Plan, source: torch.Tensor) -> tuple[Contender, float]:
        workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device=place)
        error = relative_error(plan.run({"x": source}, workspace=workspace)["y"], expected)
        if not error <= tolerance:
            raise WrongResultError(f"{layer.name}, {name}: the error is {error:.2e}, over {tolerance:g}")
        return lambda: plan.run({"x": source}, workspace=workspace), error

    (run_last, error), (run_first, _) = ours(plans[0], x_last), ours(plans[1], x)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=name == "tf32"):
        peers = [lambda: peer_conv(layer, x_last, w_last), lambda: peer_conv(layer, x, w)]
        peer_errors = [relative_error(peer(), expected) for peer in peers]
        clock = gpu_seconds if device.is_gpu else cpu_seconds
        seconds, first_seconds, *peer_seconds = clock([run_last, run_first, *peers], rounds)
    best_seconds, peer_error = min(zip(peer_seconds, peer_errors, strict=True))
    fraction = roofline_seconds(plans[0], device) / seconds
    variant = plans[0].explain()[0].variant
    return Row(layer.name, variant, seconds, best_seconds, error, peer_error, fraction, first_seconds)


def measure_set(layers: Sequence[ProblemRecord], name: str, device: Device, rounds: int) -> list[Row]:
    rows = []
    print(_HEADER)
    for layer in layers:
        try:
            rows.append(measure(layer, name, device, rounds))
            print(rows[-1], flush=True)
        except gcv.GraphConvError as error:
            print(f"{layer.name:<19}not run: {error}")
    if rows:
        print(
            f"geometric mean over {len(rows)} of {len(layers)} layers: "
            f"{statistics.geometric_mean(row.ratio for row in rows):.2f} times the peer; channels-first takes "
            f"{statistics.geometric_mean(row.channels_first_ratio for row in rows):.2f} times channels-last"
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
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU if there is one")
    parser.add_argument("--rounds", type=int, default=15, help="timed turns of each contender")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the rows here too")
    options = parser.parse_args()

    results = {}
    try:
        device = resolve_device(options.device, None, "benchmark")
        if device.is_gpu:
            peer = f"cuDNN {torch.backends.cudnn.version()}"  # type: ignore[no-untyped-call]
        else:
            from graphconv.runtime.cpu.ceilings import measured_cpu

            device, peer = measured_cpu(device), "oneDNN"
            torch.set_num_threads(device.processors)
        for layer_set in options.set:
            for name in options.classes:
                print(f"\n{layer_set}, {name}, on {device}, beside {peer} in PyTorch {torch.__version__}")
                chosen = [layer for layer in layers if layer.set == layer_set]
                rows = measure_set(chosen, name, device, options.rounds)
                results[f"{layer_set}/{name}"] = [dataclasses.asdict(row) for row in rows]
    except (WrongResultError, gcv.GraphConvError) as error:
        print(error, file=sys.stderr)
        return 1
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))
    return 0


if __name__ == "__main__":
    sys.exit(main())
