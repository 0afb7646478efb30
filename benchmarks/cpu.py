"""All the CPU's figures, for each number of threads, after checking each result.

python -m benchmarks.cpu --threads 2 16
python -m benchmarks.cpu --part layers --avx2

`layers` is the cpu set at its own batch and at batch 1, beside oneDNN in its better memory order.
`bfloat16` is that set in that type, and all else is in float32.
`resampling` is pooling, padding and resizing beside PyTorch. `models` are published ones at batch 1, beside
eager PyTorch in its better memory order and ONNX Runtime. The back end is timed with `cache_weights`, and
with its defaults. They need the `models` extra, timm and spandrel.

Each job has a process of its own. Several are prepared side by side, and then timed one after another.
"""

import argparse
import contextlib
import copy
import dataclasses
import functools
import itertools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import graphconv as gcv
from benchmarks.cases import Case, channels_last
from benchmarks.clocks import Contender
from benchmarks.layers import WrongResultError, relative_error
from benchmarks.models import export
from benchmarks.networks import contender_of, onnx_runtime_peer
from benchmarks.published_models import WORKLOADS
from graphconv.core import interrupts
from graphconv.core.processors import usable_threads
from graphconv.graph.problem_files import read_problems
from graphconv.nodes.cpu.code import compiling
from graphconv.runtime.stopwatch import Stopwatch, in_turns, wall_seconds
from graphconv.torch.backend import compile_graph

_TOLERANCE, _MODEL_TOLERANCE, _BFLOAT16_TOLERANCE = 1e-5, 1e-4, 4e-3
# The upscaler's and the decoder's inputs are a quarter as wide and high as on a GPU.
_MODELS = {
    "resnet50": (1, 3, 224, 224),
    "efficientnet": (1, 3, 224, 224),
    "esrgan": (1, 3, 90, 160),
    "flux_vae": (1, 16, 26, 38),
}
_BACK_END_OPTIONS: list[dict[str, Any]] = [{"cache_weights": True}, {}]
# Beside a longer call, cold caches and the last contender's spinning threads count for nothing.
_LONG_SECONDS = 0.3
_PATIENCE = 4  # a row may take so many times its seconds to get three rounds
_IMAGES = (1, 64, 160, 160)
_RESAMPLINGS: dict[str, tuple[str, Callable[..., Tensor], tuple[Any, ...], dict[str, Any]]] = {
    "max_pool 3, stride 2": ("max_pool", F.max_pool2d, (3,), {"stride": 2, "padding": 1}),
    "avg_pool 2": ("avg_pool", F.avg_pool2d, (2,), {}),
    "global mean": ("adaptive_avg_pool", F.adaptive_avg_pool2d, (1,), {}),
    "pad with zeros": ("pad", F.pad, ((1, 1, 1, 1),), {}),
    "pad by reflection": ("pad", F.pad, ((3, 3, 3, 3),), {"mode": "reflect"}),
    "nearest × 2": ("interpolate", F.interpolate, (), {"scale_factor": 2.0}),
    "bilinear × 2": ("interpolate", F.interpolate, (), {"scale_factor": 2.0, "mode": "bilinear"}),
}


class Contest(NamedTuple):
    labels: tuple[object, ...]
    ours: Sequence[Contender]
    peers: Sequence[Contender]
    tolerance: float = _TOLERANCE

    def checked(self) -> "Contest":
        """This also gives each contender its first call."""
        expected, *_ = (peer().double() for peer in self.peers)
        if not all((error := relative_error(run(), expected)) <= self.tolerance for run in self.ours):
            raise WrongResultError(f"the error is {error:.2g}, and the tolerance {self.tolerance:g}")
        return self

    def row(self, options: argparse.Namespace) -> list[object]:
        """The labels, each contender's milliseconds, the fastest peer's over each of ours, and the rounds."""
        stopwatch = Stopwatch()
        samples = in_turns(
            [*self.ours, *self.peers],
            _processor_seconds if options.busy_machine else _warm_seconds,
            options.rounds,
            is_enough=lambda done: stopwatch.seconds() > options.seconds * (1 if done >= 3 else _PATIENCE),
        )
        times = [1e3 * (min if options.busy_machine else statistics.median)(own) for own in samples]
        fastest = min(times[len(self.ours) :])
        return [*self.labels, *times, *(fastest / own for own in times[: len(self.ours)]), len(samples[0])]


def _processor_seconds(contender: Contender) -> float:
    """For one thread on a machine that others use too: the time that it spends waiting does not count."""
    start = time.process_time()
    contender()
    return time.process_time() - start


def _warm_seconds(contender: Contender) -> float:
    first = wall_seconds(contender)
    return first if first > _LONG_SECONDS else wall_seconds(contender)


def layers(
    batch: str, threads: int, dtype: torch.dtype = torch.float32, tolerance: float = _TOLERANCE
) -> Iterator[Contest]:
    for record in read_problems(Path(__file__).with_name("layers.json")):
        if record.set != "cpu":
            continue
        layer = record if batch == "own" else dataclasses.replace(record, x=(1, *record.x[1:]))
        first = Case.random(layer, dtype, "cpu")
        last = first.in_channels_last()
        plans = [case.plan(is_channels_last=case is last, threads=threads) for case in (last, first)]
        labels = layer.name, layer.x[0], plans[0].explain()[0].variant
        yield Contest(
            labels, list(map(Case.contender, (last, first), plans)), [last.pytorch, first.pytorch], tolerance
        )


def bfloat16(batch: str, threads: int) -> Iterator[Contest]:
    return layers(batch, threads, torch.bfloat16, _BFLOAT16_TOLERANCE)


def resampling(order: str, threads: int) -> Iterator[Contest]:
    x = channels_last(torch.randn(_IMAGES)) if order == "last" else torch.randn(_IMAGES)
    for name, (method, peer, arguments, keywords) in _RESAMPLINGS.items():
        g = gcv.Graph()
        source = g.input("x", _IMAGES, "float32", channels_last=order == "last")
        g.output("y", getattr(g, method)(source, *arguments, **keywords))
        ours = contender_of(gcv.plan(g, device="cpu", threads=threads), x)
        yield Contest((name, order), [ours], [functools.partial(peer, x, *arguments, **keywords)])


def models(name: str, threads: int) -> Iterator[Contest]:
    workload, x = WORKLOADS[name](False), torch.randn(_MODELS[name])
    model: nn.Module = workload.model.get_submodule("decoder" if workload.is_vae else "").eval()
    turned = copy.deepcopy(model)._apply(lambda each: channels_last(each) if each.ndim == 4 else each)
    with tempfile.TemporaryDirectory() as folder:
        path = export(model, x, Path(folder, "model.onnx"), dynamo=False)
        plan = gcv.plan(gcv.from_onnx(path, input_shapes={"x": x.shape}), device="cpu", threads=threads)
        runtime = onnx_runtime_peer(path, x, threads)
    backends = [
        functools.partial(torch.compile(model, backend=compile_graph, dynamic=False, options=given), x)
        for given in _BACK_END_OPTIONS
    ]
    peers = functools.partial(model, x), functools.partial(turned, channels_last(x)), runtime
    yield Contest((name,), [contender_of(plan, x), *backends], peers, _MODEL_TOLERANCE)


PARTS: dict[str, Callable[[str, int], Iterator[Contest]]] = {
    part.__name__: part for part in (layers, bfloat16, resampling, models)
}
_OF_LAYERS = (
    "Layer | Batch | Variant | Ours, ms | Channels-first | oneDNN, ms | Channels-first | Ratio "
    "| Channels-first"
)
_HEADINGS = {
    "layers": _OF_LAYERS,
    "bfloat16": _OF_LAYERS,
    "resampling": "Operation | Channels | Ours, ms | PyTorch, ms | Ratio",
    "models": "Model | From ONNX, ms | Back end | Its defaults | Eager | Channels-last | ONNX Runtime "
    "| ONNX's ratio | Back end's | Defaults'",
}


class Job(NamedTuple):
    threads: int
    part: str
    subject: str


_prepared: list[Contest] = []  # in a job's process


def _prepare(job: Job) -> None:
    interrupts.is_forked_child = False  # the parent has never started OpenMP, so its threads can be borrowed
    torch.set_num_threads(job.threads)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    _prepared.extend(contest.checked() for contest in PARTS[job.part](job.subject, job.threads))


def _measure(options: argparse.Namespace) -> list[list[object]]:
    return [contest.row(options) for contest in _prepared]


def measured(jobs: Sequence[Job], options: argparse.Namespace) -> Iterator[tuple[Job, list[list[Any]]]]:
    """Nothing else runs while a job is timed."""
    for start in range(0, len(jobs), options.jobs):
        some = jobs[start : start + options.jobs]
        with contextlib.ExitStack() as stack:
            context = multiprocessing.get_context("fork")
            processes = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in some]
            for future in [each.submit(_prepare, job) for each, job in zip(processes, some, strict=True)]:
                future.result()
            for process, job in zip(processes, some, strict=True):
                yield job, process.submit(_measure, options).result()


def report(jobs: Sequence[Job], options: argparse.Namespace) -> None:
    for (threads, part), results in itertools.groupby(measured(jobs, options), lambda each: each[0][:2]):
        print(f"\n{part}: {threads} threads of {compiling.target.name}, {compiling.target.instruction_set}")
        print(f"| {_HEADINGS[part]} | Rounds |")
        for _, rows in results:
            for row in rows:
                cells = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row)
                print("|", " | ".join(cells), "|", flush=True)
            if _HEADINGS[part] == _OF_LAYERS:
                ratios = [row[-3] for row in rows]
                print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, at least {min(ratios):.2f}")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--threads", nargs="+", type=int, default=[usable_threads()])
    parser.add_argument("--part", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--model", nargs="+", choices=_MODELS, default=list(_MODELS))
    parser.add_argument("--rounds", type=int, default=25, help="the most timed turns of each contender")
    parser.add_argument("--seconds", type=float, default=0.5, help="after which a row starts no more rounds")
    parser.add_argument("--jobs", type=int, default=usable_threads(), help="how many are prepared at once")
    parser.add_argument(
        "--avx2", action="store_true", help="hold graphconv and oneDNN, which times layers, to AVX2"
    )
    parser.add_argument("--busy-machine", action="store_true", help="take one thread's least processor time")
    options = parser.parse_args()
    if options.busy_machine:
        options.threads = [1]
    if options.avx2:
        if options.part != ["layers"]:
            parser.error("--avx2 does not hold the other peers: add --part layers")
        os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"  # oneDNN reads it on its first call
        compiling.target = compiling.target.without("avx512")
    subjects = {
        "layers": ["own", "1"],
        "bfloat16": ["own"],
        "resampling": ["last", "first"],
        "models": options.model,
    }
    jobs = [
        Job(threads, part, subject)
        for threads, part in itertools.product(options.threads, options.part)
        for subject in subjects[part]
    ]
    try:
        report(jobs, options)
    except WrongResultError as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
