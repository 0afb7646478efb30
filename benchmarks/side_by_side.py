"""A process for each model and way. They compile side by side, and are then timed one at a time."""

import argparse
import contextlib
import dataclasses
import json
import multiprocessing
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, as_completed, wait
from pathlib import Path
from typing import Any

import torch

WAYS = ("graphconv", "inductor")


def parser(description: str | None, models: Collection[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", nargs="+", default=list(models), choices=models, dest="models")
    parser.add_argument("--ways", nargs="+", default=WAYS, choices=WAYS)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--channels-first", action="store_true", help="default: channels-last")
    parser.add_argument("--small", action="store_true", help="shrink the models, for a quick look")
    parser.add_argument("--rounds", type=int, default=9, help="timed calls of each way")
    parser.add_argument(
        "--patience", type=float, help="seconds to wait for all to compile; default: no limit"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the results here too")
    return parser


def run(measure: Callable[..., Any], options: argparse.Namespace) -> tuple[dict[tuple[str, str], Any], bool]:
    """The results by model and way, and whether all are there."""
    jobs = [(name, way) for name in dict.fromkeys(options.models) for way in dict.fromkeys(options.ways)]
    results: dict[tuple[str, str], Any] = {}
    for job, result in as_they_end(measure, jobs, options):
        results[job] = result
        if options.json:
            options.json.write_text(json.dumps(list(map(dataclasses.asdict, results.values())), indent=1))
    return {job: results[job] for job in jobs if job in results}, len(results) == len(jobs)


@contextlib.contextmanager
def compiling(all_compiled: Any) -> Iterator[None]:
    """It ends when every job's has, or when `--patience` runs out."""
    try:
        yield
    finally:
        with contextlib.suppress(threading.BrokenBarrierError):
            all_compiled.wait()


def as_they_end(
    measure: Callable[..., Any], jobs: Sequence[tuple[str, str]], options: argparse.Namespace
) -> Iterator[tuple[tuple[str, str], Any]]:
    """`measure` takes a model, a way, the options, a lock on the device, and the barrier for `compiling`."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(jobs), context) as pool:
        turn, all_compiled = manager.Lock(), manager.Barrier(len(jobs))
        futures = {pool.submit(measure, *job, options, turn, all_compiled): job for job in jobs}
        if not wait(futures, options.patience, FIRST_COMPLETED).done:
            print(
                f"{len(jobs) - all_compiled.n_waiting} still compile, and may disturb the times", flush=True
            )
            all_compiled.abort()
        for future in as_completed(futures):
            try:
                yield futures[future], future.result()
            except Exception:  # the other models' figures are still good
                sys.excepthook(*sys.exc_info())
