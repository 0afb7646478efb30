"""Time a training step of published models under bfloat16 autocast, beside Inductor's.

python -m benchmarks.training
python -m benchmarks.training --model ddpm --slowest 20

A step is the forward pass, a squared error, the backward pass and SGD with momentum. Each model and way has a
process of its own. They compile side by side, and are then timed one at a time, by the wall clock. Gradients
are compared with float32's, and ours are wrong if any parameter's errs by over twice eager PyTorch's.
"""

import argparse
import collections
import dataclasses
import math
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import side_by_side
from benchmarks.published_models import TRAINED, Workload, as_deployed
from graphconv.api.plans import schedule_of
from graphconv.torch.backend import compile_graph
from graphconv.torch.compiling.pipeline import AnyStage, observer
from graphconv.torch.compiling.planned import PlannedStage

_STEPS_IN_A_LAP = 3


@dataclasses.dataclass
class Result:
    model: str
    way: str
    first_step_seconds: float = math.nan
    seconds: float = math.nan
    host_seconds: float = math.nan  # until a step that finds the device idle returns
    peak_bytes: float = math.nan
    error: float = math.nan  # of all gradients together
    eager_error: float = math.nan
    worst_ratio: float = math.nan  # of one parameter's error to eager PyTorch's
    worst_parameter: str = ""
    report: str = ""


class Training:
    def __init__(self, workload: Workload) -> None:
        self.workload, self.device = workload, workload.inputs[0].device
        self._target: Tensor | None = None
        self._optimizer = torch.optim.SGD(workload.model.parameters(), lr=1e-4, momentum=0.9)
        for module in workload.model.modules():  # a scale that starts at zero leaves its block no gradients
            if isinstance(module, nn.BatchNorm2d) and not module.weight.any():
                nn.init.constant_(module.weight, 0.2)

    def backward(self, *, autocasts: bool = True) -> None:
        self._optimizer.zero_grad()
        with torch.autocast(self.device.type, torch.bfloat16, autocasts):
            result = self.workload()
        if self._target is None:
            self._target = torch.randn_like(result, dtype=torch.float32)
        F.mse_loss(result.float(), self._target).backward()

    def gradients(self, *, autocasts: bool = True) -> dict[str, Tensor]:
        self.backward(autocasts=autocasts)
        named = self.workload.model.named_parameters()
        return {name: each.grad.cpu() for name, each in named if each.grad is not None}

    def step(self) -> None:
        self.backward()
        self._optimizer.step()

    def lap(self, steps: int) -> tuple[float, float]:
        """The time of a step among so many, and the host's part of it."""
        device = torch.get_device_module(self.device)
        device.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            self.step()
        returned = time.perf_counter()
        device.synchronize()
        return (time.perf_counter() - start) / steps, (returned - start) / steps


def measure(name: str, way: str, options: argparse.Namespace, turn: Any, all_compiled: Any) -> Result:
    result, is_ours = Result(name, way), way == "graphconv"
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = not is_ours
    with side_by_side.compiling(all_compiled):
        with torch.device(options.device):
            workload = TRAINED[name](options.small)._replace(dtype=torch.float32)
        training = Training(as_deployed(workload, channels_last=not options.channels_first))
        with turn:  # cuDNN times its algorithms now, and wants the GPU to itself
            with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
                exact = training.gradients(autocasts=False)
            eager = training.gradients()
            torch.cuda.empty_cache()
        training.workload.compile(dynamic=False, **({"backend": compile_graph} if is_ours else {}))
        start = time.perf_counter()
        found = training.gradients()
        result.first_step_seconds = time.perf_counter() - start
        _note_errors(result, found, eager, exact)
        torch.cuda.empty_cache()
    with turn:
        training.lap(_STEPS_IN_A_LAP)
        if training.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            training.step()
            result.peak_bytes = torch.cuda.max_memory_allocated()
        result.seconds = statistics.median(training.lap(_STEPS_IN_A_LAP)[0] for _ in range(options.rounds))
        result.host_seconds = statistics.median(training.lap(1)[1] for _ in range(_STEPS_IN_A_LAP))
        print(result, flush=True)
        if options.slowest:
            nodes = _slowest_nodes(training, options.slowest) if is_ours else []
            result.report = "\n".join([*_slowest_kernels(training, options.slowest), *nodes])
        torch.cuda.empty_cache()
    return result


def _note_errors(result: Result, *gradients: dict[str, Tensor]) -> None:
    found, eager, exact = gradients
    ours, theirs = ({name: _norm(each[name] - exact[name]) for name in exact} for each in (found, eager))
    size = math.hypot(*map(_norm, exact.values()))
    result.error, result.eager_error = (math.hypot(*each.values()) / size for each in (ours, theirs))
    ratios = [(ours[name] / theirs[name], name) for name in exact if theirs[name]]
    result.worst_ratio, result.worst_parameter = max(ratios)


def _norm(tensor: Tensor) -> float:
    return float(tensor.double().norm())


def _slowest_kernels(training: Training, count: int) -> list[str]:
    """By PyTorch's profiler, with all of one name added up."""
    if training.device.type != "cuda":
        return []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        training.lap(1)
    kernels = sorted(profile.key_averages(), key=lambda each: -each.self_device_time_total)
    return [
        f"kernels: {sum(each.self_device_time_total for each in kernels) / 1e3:.2f} ms",
        *(
            f"{each.self_device_time_total:>9.0f} µs{each.count:>5} × {each.key[:110]}"
            for each in kernels[:count]
        ),
    ]


def _slowest_nodes(training: Training, count: int) -> list[str]:
    """Each timed alone on the step's own data, beside its prediction: first by kind, then one by one."""
    nodes: list[tuple[float, float, str, str]] = []

    def time_nodes(run: AnyStage, arguments: Sequence[Any]) -> Sequence[Any]:
        results = run(arguments)
        if isinstance(run, PlannedStage) and (runner := run.last_runner):
            schedule = schedule_of(runner.plan)
            times = runner.timings(runner.inputs_from(arguments), 3, {}).node_seconds
            for step in schedule.steps:
                node = step.nodes[-1]
                seconds = sum(statistics.median(times[each.name]) for each in step.nodes)
                shapes = " ".join(str(each.spec.shape) for each in (*node.reads[:2], node.writes[0]))
                nodes.append(
                    (seconds, step.seconds(schedule.device), node.kind, f"{node.name[-70:]} {shapes}")
                )
        return results

    token = observer.set(time_nodes)
    with torch.autograd.set_multithreading_enabled(False):  # or the backward pass would not see the observer
        training.step()
    observer.reset(token)
    kinds = collections.defaultdict(list)
    for seconds, predicted, kind, _ in nodes:
        kinds[kind].append((seconds, predicted))
    totals = [(*map(sum, zip(*each, strict=True)), f"{len(each)} × {kind}") for kind, each in kinds.items()]
    rows: list[Sequence[Any]] = [*sorted(totals, reverse=True), *sorted(nodes, reverse=True)[:count]]
    return [
        "nodes, measured and predicted:",
        *(f"{row[0] * 1e6:>9.0f}{row[1] * 1e6:>7.0f} µs  {row[-1]}" for row in rows),
    ]


def print_table(results: dict[tuple[str, str], Result]) -> None:
    print(
        f"{'model':<10}{'way':<11}{'step, ms':>9}{'ratio':>7}{'host, ms':>10}{'peak, MiB':>11}{'ratio':>7}"
        f"{'first, s':>10}{'error':>9}{'eager':>9}  worst parameter, over eager's error"
    )
    for (name, way), each in results.items():
        peer = results.get((name, "inductor"), Result(name, "inductor"))
        print(
            f"{name:<10}{way:<11}{each.seconds * 1e3:>9.2f}{peer.seconds / each.seconds:>7.2f}"
            f"{each.host_seconds * 1e3:>10.2f}{each.peak_bytes / 2**20:>11.0f}"
            f"{each.peak_bytes / peer.peak_bytes:>7.2f}{each.first_step_seconds:>10.0f}"
            f"{each.error:>9.1e}{each.eager_error:>9.1e}  {each.worst_ratio:.2f} {each.worst_parameter}"
            + ("" if _is_right(each) else "  WRONG")
        )


def _is_right(result: Result) -> bool:
    return result.way != "graphconv" or (result.worst_ratio <= 2 and math.isfinite(result.error))


def main() -> int:
    parser = side_by_side.parser(__doc__, TRAINED)
    parser.add_argument(
        "--slowest", type=int, metavar="COUNT", help="print so many kernels and nodes of a step"
    )
    results, is_complete = side_by_side.run(measure, parser.parse_args())
    for result in results.values():
        if result.report:
            print(f"{result.model}, {result.way}\n{result.report}\n")
    print_table(results)
    return int(not is_complete or not all(map(_is_right, results.values())))


if __name__ == "__main__":
    sys.exit(main())
