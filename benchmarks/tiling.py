"""Published models at large sizes under a cap on the workspace, beside untiled plans and diffusers' tiles.

python -m benchmarks.tiling
python -m benchmarks.tiling --model esrgan --size 1080 1920 --cap 500MiB
python -m benchmarks.tiling --model wan_vae --size 41 60 104
python -m benchmarks.tiling --planning

Each model and way has a process of its own. They compile side by side, and are then timed one at a time.
The peak is the most that PyTorch had allocated in a call, beyond the model and the input. It includes the
workspace and the output. The error is the relative L2 norm of the difference from the untiled result.
diffusers' tiles run eagerly.
"""

import argparse
import functools
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import graphconv.torch as gct
from benchmarks import side_by_side
from benchmarks.layers import relative_error
from benchmarks.published_models import WORKLOADS, Workload, as_deployed
from graphconv.api.plans import schedule_of
from graphconv.core.sizes import format_bytes, parse_bytes
from graphconv.planning.planner import make_schedule
from graphconv.runtime.stopwatch import wall_seconds
from graphconv.torch.backend import compile_graph
from graphconv.torch.workspaces import workspace_of

# The inputs' spatial sizes, and the cap. The Wan VAE comes at two lengths.
CASES: dict[str, tuple[list[Sequence[int]], str]] = {
    "esrgan": ([(2160, 3840)], "2GiB"),
    "flux_vae": ([(512, 512)], "5GiB"),
    "wan_vae": ([(5, 60, 104), (21, 60, 104)], "1GiB"),
}
WAYS = UNTILED, CAPPED, DIFFUSERS = "untiled", "capped", "diffusers"
_ENOUGH_SECONDS = 1.0  # of timed calls


class Measurement(NamedTuple):
    result: Path
    first_call_seconds: float
    seconds: float
    workspace: int
    peak: int
    output: int


def case_of(name: str, options: argparse.Namespace) -> tuple[list[Sequence[int]], str]:
    sizes, cap = CASES[name]
    return [options.size] if options.size else sizes, options.cap or cap


def sized(name: str, sizes: Sequence[Sequence[int]], device: str, *, small: bool) -> list[Workload]:
    """One model, with an input of each size."""
    torch.manual_seed(0)
    with torch.device(device):
        workload = WORKLOADS[name](small)
        inputs = [torch.rand(*workload.inputs[0].shape[:2], *size) for size in sizes]
    workload.model.eval()
    return [as_deployed(workload._replace(inputs=(given,))) for given in inputs]


def set_up(workload: Workload, name: str, way: str, options: argparse.Namespace) -> None:
    model: Any = workload.model
    if way == DIFFUSERS:
        model.enable_tiling()
        if name == "flux_vae" and not options.small:  # the published configuration, for its tiles' size
            model.tile_sample_min_size, model.tile_latent_min_size = 1024, 128
        return
    if name == "wan_vae":
        model.post_quant_conv.register_forward_hook(lambda _, __, latents: _frame_by_frame(latents))
    torch._dynamo.config.recompile_limit = 64  # a video's first chunks each have a graph of their own
    limit = case_of(name, options)[1] if way == CAPPED else None
    settings = {"cache_weights": True, "workspace_limit": limit}
    workload.compile(backend=compile_graph, dynamic=False, options=settings)


def _frame_by_frame(latents: Tensor) -> Tensor:
    """A frame's strides then do not depend on the video's length, so all lengths share compiled code."""
    return latents.permute(2, 0, 3, 4, 1).clone(memory_format=torch.contiguous_format).permute(1, 4, 0, 2, 3)


@torch.no_grad()
def measure(
    folder: Path, name: str, way: str, options: argparse.Namespace, turn: Any, all_compiled: Any
) -> list[Measurement]:
    """At each of the model's sizes."""
    device, first_calls = torch.get_device_module(options.device), {}
    on_gpu = options.device != "cpu"

    def call(workload: Workload) -> None:
        workload()
        device.synchronize()

    def make_room() -> None:
        """The workspaces of all the jobs might not fit together."""
        if way != DIFFUSERS:
            workspace_of.cache_clear()
            torch.cuda.empty_cache()

    with side_by_side.compiling(all_compiled):
        workloads = sized(name, case_of(name, options)[0], options.device, small=options.small)
        before = device.memory_allocated() if on_gpu else 0
        set_up(workloads[0], name, way, options)
        for index, workload in enumerate(workloads):
            start, path = time.perf_counter(), folder / f"{name}-{way}-{index}.pt"
            result = workload().cpu()
            first_calls[path] = time.perf_counter() - start, result.nbytes
            torch.save(result, path)
        make_room()
    found = []
    with turn:
        for workload, (path, (first_call, output)) in zip(workloads, first_calls.items(), strict=True):
            if on_gpu:
                device.reset_peak_memory_stats()
            if way != DIFFUSERS:
                call(workload)  # which records its launches in the new workspace
            laps: list[float] = []
            while len(laps) < options.rounds and sum(laps) < _ENOUGH_SECONDS:
                laps.append(wall_seconds(functools.partial(call, workload)))
            workspace = max((plan.workspace_bytes for plan in gct.plans()), default=0)
            peak = device.max_memory_allocated() - before if on_gpu else 0
            found.append(Measurement(path, first_call, statistics.median(laps), workspace, peak, output))
        make_room()
    return found


def print_row(
    name: str, size: Sequence[int], way: str, found: Measurement, untiled: Measurement | None
) -> None:
    ratio = error = "-"
    if untiled and untiled is not found:
        result, expected = (torch.load(each.result, mmap=True) for each in (found, untiled))
        ratio = f"{found.seconds / untiled.seconds:.2f}"
        error = f"{relative_error(result, expected.double()):.1e}"
    sizes = (format_bytes(each) if each else "-" for each in (found.workspace, found.peak, found.output))
    times = f"{found.seconds * 1e3:.0f}", ratio, f"{found.first_call_seconds:.0f}"
    _print_cells(name, " × ".join(map(str, size)), way, *times, *sizes, error)


def _print_cells(model: str, size: str, way: str, *figures: str) -> None:
    print(f"{model:<10}{size:<16}{way:<18}" + "".join(f"{each:>11}" for each in figures), flush=True)


def compare(models: Sequence[str], options: argparse.Namespace) -> bool:
    """Whether every job ended. A row is printed as soon as it and its untiled row are known."""
    jobs = [(name, way) for name in models for way in dict.fromkeys(options.ways)]
    jobs = [job for job in jobs if job != ("esrgan", DIFFUSERS)]
    results: dict[tuple[str, str], list[Measurement]] = {}
    printed: set[tuple[str, str]] = set()

    def print_rows(*, waits: bool) -> None:
        for name, way in jobs:
            untiled, (sizes, cap) = results.get((name, UNTILED)), case_of(name, options)
            if (name, way) in results.keys() - printed and (untiled or not waits):
                printed.add((name, way))
                label = {CAPPED: f"under {cap}", DIFFUSERS: "diffusers' tiles"}.get(way, way)
                for index, found in enumerate(results[name, way]):
                    print_row(name, sizes[index], label, found, untiled[index] if untiled else None)

    _print_cells("model", "input", "way", "ms", "ratio", "first, s", "workspace", "peak", "output", "error")
    with tempfile.TemporaryDirectory() as folder:
        for job, found in side_by_side.as_they_end(functools.partial(measure, Path(folder)), jobs, options):
            results[job] = found
            print_rows(waits=True)
        print_rows(waits=False)
    return len(results) == len(jobs)


def time_planning(name: str, size: Sequence[int], cap: str, *, small: bool) -> None:
    """For an H100, which need not be there. The model's largest plan is made again, from empty caches."""
    torch.compiler.reset()
    (workload,) = sized(name, [size], "meta", small=small)
    model: Any = workload.model
    stages = gct.explain(model.decode if workload.is_vae else model, *workload.inputs, device="h100")
    plan = max((stage.plan for stage in stages if stage.plan), key=lambda plan: plan.workspace_bytes)
    assert plan._source is not None
    capped = replace(plan._source.options, workspace_limit=parse_bytes(cap, "cap"))
    _forget_estimates()
    start = time.process_time()
    untiled = make_schedule(plan._source.program, schedule_of(plan).device, plan._source.options)
    middle = time.process_time()
    tiled = make_schedule(plan._source.program, untiled.device, capped)  # which reuses the untiled choices
    print(
        f"{name} {' × '.join(map(str, size))}, {format_bytes(untiled.workspace.size)} untiled: planned under "
        f"{cap} in {time.process_time() - start:.1f} s ({middle - start:.1f} s for the untiled plan), at "
        f"{tiled.seconds / untiled.seconds:.2f} times the predicted time",
        flush=True,
    )


def _forget_estimates() -> None:
    for name, module in list(sys.modules.items()):
        if name.startswith(
            ("graphconv.planning", "graphconv.solvers", "graphconv.nodes", "graphconv.numerics")
        ):
            for member in vars(module).values():
                if hasattr(member, "cache_clear"):
                    member.cache_clear()


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", nargs="+", choices=CASES, dest="models")
    parser.add_argument("--ways", nargs="+", default=WAYS, choices=WAYS)
    parser.add_argument("--size", nargs="+", type=int, help="of the input; default: each model's own")
    parser.add_argument("--cap", help="default: each model's own")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--rounds", type=int, default=3, help="timed calls of each, or as many as fill a second"
    )
    parser.add_argument(
        "--patience", type=float, help="seconds to wait for all to compile; default: no limit"
    )
    parser.add_argument("--small", action="store_true", help="the models with fewer channels or blocks")
    parser.add_argument(
        "--planning", action="store_true", help="time that, at a tenth of the pixels and at all"
    )
    options = parser.parse_args(arguments)
    if not options.planning:
        return int(not compare(list(dict.fromkeys(options.models or CASES)), options))
    for name in options.models or ["esrgan", "flux_vae"]:
        (*_, size), cap = case_of(name, options)
        for share in (0.1, 1):
            sides = [round(side * share ** (1 / len(size))) for side in size]
            time_planning(name, sides, cap, small=options.small)
    return 0


if __name__ == "__main__":
    sys.exit(main())
