"""Time published models through the back end, beside eager PyTorch and Inductor with frozen weights.

python -m benchmarks.whole_models
python -m benchmarks.whole_models --model wan_vae dac --explain

Each model and way has a process of its own. They compile side by side, and are then timed one at a time, by
the wall clock. Errors are against float32, and ours is wrong beyond twice eager PyTorch's.
"""

import argparse
import dataclasses
import math
import statistics
import sys
import time
from typing import Any

import torch
import torch._inductor.config

import graphconv.torch as gct
from benchmarks import side_by_side
from benchmarks.layers import relative_error
from benchmarks.published_models import WORKLOADS, Workload, as_deployed
from graphconv.torch.backend import compile_graph

_WARM_UP_SECONDS = 0.3


@dataclasses.dataclass
class Result:
    model: str
    way: str
    first_call_seconds: float = math.nan
    seconds: float = math.nan
    host_seconds: float = math.nan  # until a call returns
    # Inductor's process times eager mode, and ours measures the errors.
    eager_seconds: float = math.nan
    error: float = math.nan
    eager_error: float = math.nan
    plans: int = 0
    report: str = ""


def measure(name: str, way: str, options: argparse.Namespace, turn: Any, all_compiled: Any) -> Result:
    result, is_ours = Result(name, way), way == "graphconv"
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = not is_ours
    torch._inductor.config.freezing = not is_ours  # Dynamo reads it too, so it cannot be an option
    # PyTorch 2.11 traces Wan's decoder block by block, and past its limit would run the later ones eagerly.
    torch._dynamo.config.recompile_limit = 64
    with side_by_side.compiling(all_compiled):
        with torch.device(options.device):
            workload = WORKLOADS[name](options.small)
        workload.model.eval()
        with turn, torch.no_grad():  # cuDNN times its algorithms now, and wants the GPU to itself
            with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
                exact = workload().double() if is_ours else None
            workload = as_deployed(workload, channels_last=not options.channels_first)
            eager = workload()
            torch.cuda.empty_cache()
        ours = {"backend": compile_graph, "options": {"cache_weights": True}}
        workload.compile(dynamic=False, **(ours if is_ours else {}))
        with torch.no_grad():
            result.first_call_seconds, _ = _lap(workload)
        torch.cuda.empty_cache()
    with turn, torch.no_grad():
        result.seconds, result.host_seconds = _median_lap(workload, options.rounds)
        if exact is None:
            with torch.compiler.set_stance("force_eager"):
                result.eager_seconds, _ = _median_lap(workload, 3)
        else:
            result.error, result.eager_error = (relative_error(each, exact) for each in (workload(), eager))
            result.plans, result.report = len(gct.plans()), _report(workload) if options.explain else ""
        torch.cuda.empty_cache()
    return result


def _lap(workload: Workload) -> tuple[float, float]:
    """The time of a call from an idle device, and the host's part of it."""
    device = torch.get_device_module(workload.inputs[0].device)
    device.synchronize()
    start = time.perf_counter()
    workload()
    returned = time.perf_counter()
    device.synchronize()
    return time.perf_counter() - start, returned - start


def _median_lap(workload: Workload, rounds: int) -> tuple[float, float]:
    warmed = 0.0
    while warmed < _WARM_UP_SECONDS:
        warmed += _lap(workload)[0]
    whole, host = zip(*(_lap(workload) for _ in range(rounds)), strict=True)
    return statistics.median(whole), statistics.median(host)


def _report(workload: Workload) -> str:
    model: Any = workload.model
    stages = gct.explain(model.decode if workload.is_vae else model, *workload.inputs)
    plans = dict.fromkeys(stage.plan for stage in stages if stage.plan)
    return "\n".join([str(stages[:]), *(str(plan.profile(repeats=3).nodes[:]) for plan in plans)])


def print_table(results: dict[tuple[str, str], Result]) -> None:
    print(
        f"{'model':<14}{'ours, ms':>10}{'Inductor':>10}{'eager':>10}{'ratio':>7}{'host, ms':>10}"
        f"{'Inductor':>10}{'first, s':>10}{'Inductor':>10}{'error':>10}{'eager':>10}{'plans':>7}"
    )
    for (name, way), ours in results.items():
        if way != "graphconv":
            continue
        peer = results.get((name, "inductor"), Result(name, "inductor"))
        print(
            f"{name:<14}{ours.seconds * 1e3:>10.2f}{peer.seconds * 1e3:>10.2f}"
            f"{peer.eager_seconds * 1e3:>10.2f}{peer.seconds / ours.seconds:>7.2f}"
            f"{ours.host_seconds * 1e3:>10.2f}{peer.host_seconds * 1e3:>10.2f}"
            f"{ours.first_call_seconds:>10.0f}{peer.first_call_seconds:>10.0f}"
            f"{ours.error:>10.1e}{ours.eager_error:>10.1e}{ours.plans:>7}"
            + ("" if _is_right(ours) else "  WRONG")
        )


def _is_right(result: Result) -> bool:
    return result.way != "graphconv" or result.error <= 2 * result.eager_error


def main() -> int:
    parser = side_by_side.parser(__doc__, WORKLOADS)
    parser.add_argument("--explain", action="store_true", help="print each model's stages and nodes")
    results, is_complete = side_by_side.run(measure, parser.parse_args())
    for result in results.values():
        if result.report:
            print(f"{result.model}\n{result.report}\n")
    print_table(results)
    return int(not is_complete or not all(map(_is_right, results.values())))


if __name__ == "__main__":
    sys.exit(main())
