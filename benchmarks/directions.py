"""Time a layer's three directions as a training step runs them, beside cuDNN, after checking the results.

Both sides have two passes: the forward one, and the two gradients together. The weights are inputs, so
their transforms are on the clock. The forward pass keeps for the other those that the cost model finds
worth it, as in a step that has room for them.

python -m benchmarks.directions --set wide narrow large_filter thin
"""

import argparse
import dataclasses
import functools
import json
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import graphconv as gcv
from benchmarks.cases import Case
from benchmarks.clocks import gpu_seconds
from benchmarks.layers import CLASSES, WrongResultError, relative_error
from graphconv.core.problems import Direction, forward_problem
from graphconv.graph.keeping import add_kept_transform, offer_kept
from graphconv.graph.problem_files import ProblemRecord, read_problems
from graphconv.nodes.launch.launches import KernelLaunch
from graphconv.planning.options import PlanOptions
from graphconv.planning.selection.keeping import ways_to_keep
from graphconv.runtime.cuda.compiler import compile_kernels
from graphconv.runtime.cuda.work import work_of
from graphconv.runtime.discovery import resolve_device

Passes = tuple[gcv.Plan, gcv.Plan]

_HEADER = (
    f"{'layer':<15}{'forward':>9}{'peer':>7}{'backward':>10}{'peer':>7}{'ratio':>7}{'error':>9}"
    f"{'kept, MiB':>11}  variants"
)


@dataclasses.dataclass(frozen=True)
class Result:
    layer: str
    seconds: Sequence[float]  # of each pass
    peer_seconds: Sequence[float]
    error: float  # the largest of the three
    variants: Sequence[str]
    kept_bytes: int

    @property
    def ratio(self) -> float:
        return sum(self.peer_seconds) / sum(self.seconds)

    def __str__(self) -> str:
        (forward, backward), (peer_forward, peer_backward) = self.seconds, self.peer_seconds
        return (
            f"{self.layer:<15}{forward * 1e6:>9.0f}{peer_forward * 1e6:>7.0f}{backward * 1e6:>10.0f}"
            f"{peer_backward * 1e6:>7.0f}{self.ratio:>7.2f}{self.error:>9.1e}{self.kept_bytes / 2**20:>11.0f}"
            f"  {' '.join(self.variants)}"
        )


def mean_ratio(results: Sequence[Result]) -> float:
    return statistics.geometric_mean(each.ratio for each in results)


def plan_passes(layer: ProblemRecord, name: str, device: str, *, keeps: bool = True) -> Passes:
    """Each output has the name of the direction that computes it, or is an input of the backward pass."""
    dtype, tolerance = CLASSES[name]
    geometry = {key: getattr(layer, key) for key in ("stride", "padding", "dilation", "groups")}
    forward, backward = gcv.Graph(), gcv.Graph()

    def inputs(graph: gcv.Graph, **shapes: Sequence[int]) -> list[Any]:
        return [graph.input(role, shape, dtype, channels_last=True) for role, shape in shapes.items()]

    sources = dict(zip("xw", inputs(forward, x=layer.x, w=layer.w), strict=True))
    problem = forward_problem(sources["x"].spec, sources["w"].spec, **geometry)
    target, gradients = (
        resolve_device(device, None, "plan"),
        (Direction.BACKWARD_WEIGHTS, Direction.BACKWARD_DATA),
    )
    ways = ways_to_keep(problem, gradients, target, PlanOptions(tolerance=tolerance)) if keeps else []
    made = {
        form: add_kept_transform(forward, sources[form.role], problem, form, f"kept_{form.role}")
        for form in (ways[0].forms if ways else ())
    }
    y = forward.conv(*sources.values(), **geometry)
    for value in (*made.values(), offer_kept(forward, y, made)):
        forward.output("forward" if value is y else value.name, value)
    x, w, dy = inputs(backward, x=layer.x, w=layer.w, y=y.shape)
    kept = {form: backward.input(value.name, value.shape, value.dtype) for form, value in made.items()}
    dw = offer_kept(backward, backward.conv_backward_weights(x, dy, layer.w, **geometry), kept)
    dx = offer_kept(backward, backward.conv_backward_data(dy, w, layer.x, **geometry), kept)
    backward.output("backward_weights", dw)
    backward.output("backward_data", dx)
    plan = functools.partial(gcv.plan, device=device, tolerance=tolerance, tuning_store=False)
    return plan(forward), plan(backward)


def compile_side_by_side(plans: Sequence[gcv.Plan]) -> None:
    launches = (work.launch for plan in plans for work in work_of(plan._schedule.steps))
    kernels = [launch.kernel for launch in launches if isinstance(launch, KernelLaunch)]
    compile_kernels(kernels, plans[0]._schedule.device.compute_capability)


def peer_gradients(case: Case) -> Any:
    layer, (x, w, dy) = case.layer, (case.tensors[role] for role in "xwy")
    padding = [before for before, _ in layer.padding]
    geometry = (layer.stride, padding, layer.dilation, False, [0] * len(padding), layer.groups)
    return torch.ops.aten.convolution_backward(dy, x, w, None, *geometry, [True, True, False])


def measure(layer: ProblemRecord, passes: Passes, options: argparse.Namespace) -> Result:
    dtype, tolerance = CLASSES[options.name]
    first = Case.random(layer, dtype, "cuda")
    last = first.in_channels_last()
    ours: list[Any] = []
    tensors = dict(last.tensors)
    for plan in passes:
        workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device="cuda")
        given = {name: tensors[name] for name in plan._schedule.inputs}
        ours.append(functools.partial(plan.run, given, workspace=workspace))
        tensors |= ours[-1]()
    exact, errors = first.in_float64().tensors, {}
    with torch.backends.cudnn.flags(enabled=False):
        for direction in Direction:
            expected = Case(dataclasses.replace(layer, direction=direction), exact).pytorch()
            errors[direction.value] = relative_error(tensors[direction], expected)
    if not all(error <= tolerance for error in errors.values()):
        raise WrongResultError(f"{layer.name}: the errors are {errors}, and the tolerance {tolerance:g}")

    peers: list[Any] = []
    for case in (last.as_2d(), first):
        peers += case.pytorch, functools.partial(peer_gradients, case)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=options.name == "tf32"):
        times = gpu_seconds([*ours, *peers], options.rounds)
    variants = [choice.variant for plan in passes for choice in plan._schedule.choices]
    kept = sum(each.nbytes for name, each in tensors.items() if name.startswith("kept"))
    return Result(
        layer.name, times[:2], [min(times[2::2]), min(times[3::2])], max(errors.values()), variants, kept
    )


def node_times(plan: gcv.Plan) -> str:
    """In microseconds, measured and predicted."""
    schedule = plan._schedule
    predicted = (node.seconds(node.extent, schedule.device) for node in schedule.nodes)
    pairs = zip(plan.profile(repeats=5).nodes, predicted, strict=True)
    return "    " + ", ".join(
        f"{row.kind} {row.median_seconds * 1e6:.0f}/{each * 1e6:.0f}" for row, each in pairs
    )


def main() -> int:
    layers = read_problems(Path(__file__).with_name("layers.json"))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--set", nargs="+", required=True, choices=sorted({str(each.set) for each in layers}))
    parser.add_argument("--class", default="bf16", choices=CLASSES, dest="name")
    parser.add_argument("--rounds", type=int, default=5, help="timed turns of each contender")
    parser.add_argument("--keep-nothing", action="store_true", help="as in a step that has no room for it")
    parser.add_argument("--nodes", action="store_true", help="list each node's measured and predicted µs")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the results here too")
    options = parser.parse_args()

    results: dict[str, list[Result]] = {name: [] for name in options.set}
    try:
        planned = [
            (each, plan_passes(each, options.name, "cuda", keeps=not options.keep_nothing))
            for each in layers
            if each.set in results
        ]
        compile_side_by_side([plan for _, passes in planned for plan in passes])
        for name, found in results.items():
            print(f"\n{name}, {options.name}, in µs, on {torch.cuda.get_device_name()}\n{_HEADER}")
            for layer, passes in (each for each in planned if each[0].set == name):
                found.append(measure(layer, passes, options))
                print(found[-1], *map(node_times, passes if options.nodes else ()), sep="\n", flush=True)
            print(f"geometric mean: {mean_ratio(found):.2f} times the peer")
            if options.json:
                options.json.write_text(json.dumps(results, default=dataclasses.asdict, indent=1))
    except (WrongResultError, gcv.GraphConvError) as error:
        print(error, file=sys.stderr)
        return 1
    overall = mean_ratio([each for found in results.values() for each in found])
    print(f"\nall layers: {overall:.2f} times cuDNN {torch.backends.cudnn.version()}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
