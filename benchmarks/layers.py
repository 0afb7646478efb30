"""Time the layers of layers.json beside cuDNN, or beside oneDNN on the CPU, after checking each result.

python -m benchmarks.layers --set wide narrow --class fp32 bf16
"""

import argparse
import dataclasses
import itertools
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import graphconv as gcv
from benchmarks import rows
from benchmarks.cases import Case
from benchmarks.clocks import cpu_seconds, gpu_seconds
from benchmarks.rows import Row
from graphconv.core.devices import Device
from graphconv.core.problems import Direction
from graphconv.graph.problem_files import ProblemRecord, read_problems
from graphconv.runtime.discovery import resolve_device

CLASSES = {
    "fp32": (torch.float32, 1e-5),
    "tf32": (torch.float32, 1e-3),
    "bf16": (torch.bfloat16, 4e-3),
    "fp16": (torch.float16, 1e-3),
}


class WrongResultError(Exception):
    """A result was outside its tolerance, so its time would mean nothing."""


def relative_error(y: torch.Tensor, expected: torch.Tensor) -> float:
    return float((y.reshape(expected.shape).double() - expected).norm() / expected.norm())


def roofline_seconds(plan: gcv.Plan, device: Device) -> float:
    """The plan's own nodes, each at the device's ceiling for arithmetic or for memory."""
    return sum(
        device.roofline_seconds(node.flops, node.bytes_moved, tensor_cores=node.uses_tensor_cores)
        for node in plan._schedule.nodes
    )


def measure(layer: ProblemRecord, name: str, device: Device, options: argparse.Namespace) -> Row:
    dtype, tolerance = CLASSES[name]
    first = Case.random(layer, dtype, "cuda" if device.is_gpu else "cpu")
    last = first.in_channels_last()
    with torch.backends.cudnn.flags(enabled=False):
        expected = first.in_float64().pytorch()

    terms: dict[str, Any] = {"tolerance": tolerance, "constant_weights": not options.weights_as_inputs}
    plan = last.plan(is_channels_last=True, **terms)
    ours, tuning_seconds = {}, None

    def tuned(case: Case, plan: gcv.Plan) -> gcv.Plan:
        return plan.tune(case.inputs_of(plan), trials=options.trials)

    if options.tune:
        ours["untuned_seconds"], began = last.contender(plan), time.monotonic()
        plan = tuned(last, plan)
        tuning_seconds = time.monotonic() - began
    ours["seconds"] = last.contender(plan)
    if options.channels_first:
        twin = first.plan(is_channels_last=False, **terms)
        ours["channels_first_seconds"] = first.contender(tuned(first, twin) if options.tune else twin)
    errors = {key: relative_error(run(), expected) for key, run in ours.items()}
    if not all(error <= tolerance for error in errors.values()):
        raise WrongResultError(
            f"{layer.name}, {name}: the errors are {errors}, and the tolerance {tolerance:g}"
        )

    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=name == "tf32"):
        peers = [last.as_2d().pytorch, first.pytorch]
        peer_errors = [relative_error(peer(), expected) for peer in peers]
        times = (gpu_seconds if device.is_gpu else cpu_seconds)([*ours.values(), *peers], options.rounds)
    peer_seconds, peer_error = min(zip(times[len(ours) :], peer_errors, strict=True))
    own_times = dict(zip(ours, times, strict=False))
    (choice,) = plan._schedule.choices
    return Row(
        layer.name,
        choice.variant,
        choice.estimate.variant.engine,
        peer_seconds=peer_seconds,
        error=errors["seconds"],
        peer_error=peer_error,
        roofline_fraction=roofline_seconds(plan, device) / own_times["seconds"],
        tuning_seconds=tuning_seconds,
        **own_times,
    )


def measure_set(
    layers: Sequence[ProblemRecord], name: str, device: Device, options: argparse.Namespace
) -> list[Row]:
    found = []
    print(rows.HEADER)
    for layer in layers:
        found.append(measure(layer, name, device, options))
        print(found[-1], flush=True)
    print(rows.summary(found))
    return found


def main() -> int:
    layers = read_problems(Path(__file__).with_name("layers.json"))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--set", nargs="+", required=True, choices=sorted({str(layer.set) for layer in layers})
    )
    parser.add_argument(
        "--layer",
        nargs="+",
        choices=[layer.name for layer in layers],
        metavar="NAME",
        help="only these of the sets' layers",
    )
    parser.add_argument("--class", nargs="+", default=["fp32"], choices=CLASSES, dest="classes")
    parser.add_argument(
        "--direction", nargs="+", default=[Direction.FORWARD], type=Direction, choices=list(Direction)
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU if there is one")
    parser.add_argument("--rounds", type=int, default=15, help="timed turns of each contender")
    parser.add_argument("--tune", action="store_true", help="tune each plan, and time the untuned one too")
    parser.add_argument("--trials", type=int, help="candidates for each tuning; default: 8 seconds' worth")
    parser.add_argument("--channels-first", action="store_true", help="time a channels-first plan too")
    parser.add_argument(
        "--weights-as-inputs", action="store_true", help="put the filter transforms on the clock"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the rows here too")
    options = parser.parse_args()

    layers = [layer for layer in layers if not options.layer or layer.name in options.layer]
    if empty := set(options.set) - {layer.set for layer in layers}:
        parser.error(f"--layer names none of the set {empty.pop()}")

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
        for layer_set, name in itertools.product(options.set, options.classes):
            directions = []
            for direction in options.direction:
                print(f"\n{layer_set}, {direction}, {name}, on {device}, beside {peer}")
                chosen = [
                    dataclasses.replace(layer, direction=direction)
                    for layer in layers
                    if layer.set == layer_set
                ]
                directions.append(measure_set(chosen, name, device, options))
                results[f"{layer_set}/{direction}/{name}"] = directions[-1]
                if options.json:
                    rows.save(results, options.json)
            if len(directions) > 1:
                print(f"the directions summed: {rows.summed_ratio(directions):.2f} times the peer")
    except (WrongResultError, gcv.GraphConvError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
