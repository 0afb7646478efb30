"""The bandwidth of Winograd's transform kernels on the largest layers, beside a copy of as many bytes.

python -m benchmarks.transforms
"""

import statistics
from pathlib import Path

import torch

import graphconv as gcv
from benchmarks.cases import Case
from benchmarks.clocks import gpu_seconds
from benchmarks.layers import CLASSES
from graphconv.graph.problem_files import read_problems

_FEWEST_VALUES = 25_000_000
_KINDS = ("input_transform", "output_transform")


def copy_bandwidth(moved_bytes: int) -> float:
    source = torch.randn(moved_bytes // 8, device="cuda")
    target = torch.empty_like(source)
    return moved_bytes / gpu_seconds([lambda: target.copy_(source)], rounds=7)[0]


def shares(plan: gcv.Plan, inputs: dict[str, torch.Tensor]) -> list[float]:
    """The timers between the nodes take time too, which is shared evenly among them and taken off."""
    profile = plan.profile(inputs)
    seconds = {record.name: record.median_seconds for record in profile.nodes}
    timer = (sum(seconds.values()) - profile.total_seconds) / len(seconds)
    nodes = [node for node in plan._schedule.nodes if node.kind in _KINDS]
    return [
        node.bytes_moved / (seconds[node.name] - timer) / copy_bandwidth(node.bytes_moved) for node in nodes
    ]


def main() -> None:
    found = []
    print(f"{'layer':<12}{'class':<6}{'variant':<34}{'input':>7}{'output':>7}")
    for layer in read_problems(Path(__file__).with_name("layers.json")):
        if layer.set not in ("wide", "narrow") or torch.Size(layer.x).numel() < _FEWEST_VALUES:
            continue
        for name in ("fp32", "bf16"):
            dtype, tolerance = CLASSES[name]
            case = Case.random(layer, dtype, "cuda").in_channels_last()
            plan = case.plan(
                is_channels_last=True,
                tolerance=tolerance,
                algorithm=["winograd", "-winograd_fused", "-winograd_rows"],
            )
            found.append(shares(plan, case.inputs_of(plan)))
            print(
                f"{layer.name:<12}{name:<6}{plan.explain()[0].variant:<34}{found[-1][0]:>7.0%}{found[-1][1]:>7.0%}"
            )
    for kind, column in zip(_KINDS, zip(*found, strict=True), strict=True):
        print(f"{kind}: {statistics.mean(column):.0%} of a copy's on average, at least {min(column):.0%}")


if __name__ == "__main__":
    main()
