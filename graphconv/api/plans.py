"""The public Plan: a thin front over a schedule, its executor and the reports."""

from __future__ import annotations

import math
import numbers
import os
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from graphconv import reports
from graphconv.core.algorithms import AlgorithmLike
from graphconv.core.devices import Device
from graphconv.core.errors import InvalidTypeError, InvalidValueError
from graphconv.core.interrupts import uninterrupted
from graphconv.core.sizes import whole_number
from graphconv.graph import Graph, snapshot
from graphconv.planning.options import PlanOptions, Source, StoreLike
from graphconv.planning.schedule import BufferRecord, Schedule
from graphconv.runtime.arguments import Signature
from graphconv.runtime.cuda import inquiry
from graphconv.runtime.discovery import check_can_run, make_executor, resolve_device
from graphconv.runtime.executor import Executor, random_array
from graphconv.tuning import checking, store

if TYPE_CHECKING:
    import networkx as nx

    from graphconv.planning.selection.explaining import Candidate
    from graphconv.reports.layers import LayerRecord, PeakRecord

_TUNING_OF_LAYERS = 0.8  # of the time, where tiles are tried after them


class Plan:
    """A graph made ready for one device by `graphconv.plan`. It takes device memory when it first runs."""

    def __init__(
        self,
        schedule: Schedule,
        options: PlanOptions | None = None,
        *,
        source: Source | None = None,
        shares_workspace: bool = False,
    ) -> None:
        self._schedule, self._options, self._source = schedule, options or PlanOptions(), source
        self._caption = reports.Caption(source.model if source else "", self._options)
        self._signature = Signature(schedule)
        self._shares_workspace = shares_workspace
        self._stand_ins = [constant.name for constant in schedule.program.constants if constant.data is None]
        self._executor: Executor | None = None
        self._lock = threading.Lock()

    @property
    def workspace_bytes(self) -> int:
        """The one allocation that holds every intermediate of a run."""
        return self._schedule.workspace.size

    @property
    def constant_bytes(self) -> int:
        """What stays on the device between runs: transformed filters, biases and other constants."""
        return self._schedule.persistent.size

    @property
    def buffers(self) -> reports.Table[BufferRecord]:
        """The workspace's buffers, in order of first use."""
        records = self._schedule.workspace.records.values()
        return reports.buffer_table([replace(row, name=self._caption.rename(row.name)) for row in records])

    @property
    def layers(self) -> reports.Table[LayerRecord]:
        """A record for each layer, in order, with its predicted time."""
        return reports.plan_layers(self._schedule, self._caption)

    @property
    def peak(self) -> reports.Table[PeakRecord]:
        """The workspace's buffers and their layers, in each step where the most bytes are alive."""
        return reports.plan_peak(self._schedule, self._caption)

    @property
    def dag(self) -> nx.DiGraph[str]:
        """The nodes by name, frozen."""
        dag = self._schedule.dag
        return (dag.renamed(self._caption.rename) if self._caption.names else dag).graph

    def explain(self) -> reports.Table[Candidate]:
        """Every candidate for every convolution, and why it won or lost."""
        from graphconv.planning.selection.explaining import candidates

        rows = [row for choice in self._schedule.choices for row in candidates(choice)]
        return reports.candidate_table(self._with_own_names(rows), tiles_of(self))

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        out: Mapping[str, Any] | None = None,
        stream: Any = None,
        workspace: Any = None,
    ) -> dict[str, Any]:
        """The graph's outputs by name, as arrays of the first input's kind and on its device.

        On GPU arrays the work is queued on `stream`, or the array library's current stream, and the call
        returns at once. Runs that share a workspace follow one another; `workspace`, a contiguous array of
        at least `workspace_bytes` on the plan's device, lets them overlap.
        """
        if self._stand_ins:
            raise self._no_data("run")
        arguments = self._signature.bind(inputs, out, workspace, stream)
        return (self._executor or self._start()).run(arguments, stream)

    def check(self, inputs: Mapping[str, Any]) -> reports.Table[checking.CheckRecord]:
        """Each convolution's error on this data, against a float64 direct convolution on the host."""
        if self._stand_ins:
            raise self._no_data("check")
        return reports.check_table(
            self._with_own_names(checking.check(self._schedule, self._on_the_host(inputs)))
        )

    def tune(
        self,
        inputs: Mapping[str, Any] | None = None,
        *,
        seconds: float | None = None,
        trials: int | None = None,
    ) -> Plan:
        """A new plan, with each convolution's fastest candidate that keeps the tolerance on this data.

        `seconds` is for the whole search, and `trials` counts each distinct convolution's candidates. With
        neither, each gets 8 seconds. Random data stands in for missing inputs. The winners are also saved
        in the plan's tuning store. A large plan is then tried in tiles that stay in the cache.
        """
        began = time.monotonic()
        from graphconv.tuning import tiles, tuner

        seconds = None if seconds is None else parse_seconds(seconds, "tune: seconds")
        trials = None if trials is None else whole_number(trials, "tune: trials", minimum=1)
        check_can_run(self._schedule.device)
        arrays = self._random_inputs() if inputs is None else self._on_the_host(inputs)
        source, deadline = self._source, began + (seconds or math.inf)
        if seconds and source and tiles.caps_worth_trying(self._schedule, self._options):
            seconds *= _TUNING_OF_LAYERS
        made = tuner.tune(self._schedule, self._options, arrays, began=began, seconds=seconds, trials=trials)
        if source and (tiled := tiles.faster_in_tiles(source.program, *made, arrays, deadline)):
            made, source = tiled, source._replace(options=tiled[1])
        tuned = Plan(*made, source=source)
        tuned._caption = replace(self._caption, options=tuned._options)
        return tuned if inputs is None or self._stand_ins else tuned._checked_on(inputs)

    def profile(self, inputs: Mapping[str, Any] | None = None, *, repeats: int = 20) -> reports.Profile:
        """Time each node, and whole runs without the timers. Random data stands in for missing inputs."""
        repeats = whole_number(repeats, "profile: repeats", minimum=1)
        executor = self._start()
        if inputs is None:
            inputs = self._random_inputs()
        labels = self._caption.node_names(self._schedule)
        timings = executor.time(self._signature.bind(inputs, None, None), repeats, labels)
        return reports.make_profile(self._schedule, timings, self._caption)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole plan as one file for `graphconv.load_plan`, or with the suffix .html its report."""
        from graphconv.api import saved_plans  # which is built on this module

        saved_plans.save(self, path)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a deep copy is made as a saved plan is, and takes device memory of its own."""
        from graphconv.api import saved_plans

        return saved_plans.reduced(self)

    def __copy__(self) -> Plan:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __repr__(self) -> str:
        return reports.plan_text(self._schedule, self._caption)

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return reports.plan_mimebundle(self._schedule, self._caption)

    def _with_own_names(self, rows: Sequence[Any]) -> list[Any]:
        return [replace(row, operation=self._caption.rename(row.operation)) for row in rows]

    def _checked_on(self, inputs: Mapping[str, Any]) -> Plan:
        from graphconv.api.guarding import checked_plan  # which is built on this module

        arguments = self._signature.bind(inputs, None, None)
        return checked_plan(self, lambda _, executor: executor.run(arguments, None))[0]

    def _random_inputs(self) -> dict[str, Any]:
        return {name: random_array(buffer.spec) for name, buffer in self._schedule.inputs.items()}

    def _on_the_host(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        arguments = zip(self._schedule.inputs, self._signature.bind_inputs(inputs), strict=True)
        return {name: argument.kind.to_numpy(argument.array) for name, argument in arguments}

    def _start(self) -> Executor:
        with self._lock:
            if self._executor is None:
                self._executor = make_executor(
                    self._schedule, self._signature, shares_workspace=self._shares_workspace
                )
            return self._executor

    def _no_data(self, action: str) -> InvalidValueError:
        return InvalidValueError(
            f"{action}: constant {self._stand_ins[0]!r} has a shape but no data, which serves for planning "
            "and profiling only: give g.constant an array"
        )


def plan(
    graph: Graph,
    *,
    device: str | None = None,
    algorithm: AlgorithmLike = "auto",
    tolerance: float | None = None,
    workspace_limit: int | str | None = None,
    constant_limit: int | str | None = None,
    fuse: bool = True,
    threads: int | None = None,
    gemm: str = "auto",
    tuning_store: StoreLike = None,
    example: Mapping[str, Any] | None = None,
) -> Plan:
    """Choose the fastest variant of each convolution within its tolerance, and pack the workspace.

    `device` is "cpu", "cuda", "cuda:N", or a GPU's model such as "h100", which plans but cannot run.
    The default is a GPU if there is one. Limits are bytes, or text such as "256MiB".
    `gemm` names a GEMM engine. Choices that `Plan.tune` saved are taken from `tuning_store`: a path, False
    for none, or by default a file in the user's cache folder.
    `example` has real inputs by name. A convolution that errs too much on them moves to a safer variant.
    """
    if not isinstance(graph, Graph):
        raise InvalidTypeError(f"plan: expected a graphconv.Graph, not a {type(graph).__name__}")
    target = resolve_device(device, threads, "plan")
    options = PlanOptions.parse(
        "plan",
        target,
        algorithm=algorithm,
        tolerance=tolerance,
        workspace_limit=workspace_limit,
        constant_limit=constant_limit,
        fuse=fuse,
        gemm=gemm,
        tuning_store=tuning_store,
    )
    made = plan_graph(graph, target, options)
    if example is None:
        return made
    check_can_run(target)
    if made._stand_ins:
        raise made._no_data("plan with example=")
    return made._checked_on(example)


def load_plan(path: str | os.PathLike[str], *, device: str | None = None, threads: int | None = None) -> Plan:
    """A plan that `Plan.save` wrote, with the same variants and so the same bits.

    By default a CPU plan keeps its threads, and a GPU plan takes the first GPU. For another model of
    device, or another number of threads, it is planned again with a warning.
    """
    # Reading the file and asking the driver leave the interpreter free, and take as long as these imports.
    with ThreadPoolExecutor(1) as reader:
        with uninterrupted():
            from graphconv.saving import container

            file, what = container.named(path, "load_plan")
            contents = reader.submit(container.read, file, what)
            if device is None or "cuda" in str(device):
                reader.submit(lambda: contents.result().is_for_a_gpu and inquiry.reports_from_a_child())
            from graphconv.api.saved_plans import SavedPlan

        saved = SavedPlan.of(contents.result(), what)
    return saved.plan_with_default_store(saved.target(device, threads, "load_plan"))


def started(plan: Plan) -> tuple[Schedule, Executor]:
    """For a front end that checks its own arrays."""
    return plan._schedule, plan._start()


def schedule_of(plan: Plan) -> Schedule:
    return plan._schedule


def tiles_of(plan: Plan) -> list[tuple[str, str]]:
    return reports.plan_tiles(plan._schedule, plan._caption)


def options_of(plan: Plan) -> PlanOptions:
    return plan._options


def set_caption(plan: Plan, model: str, names: Mapping[str, str], shared_with: Sequence[str] = ()) -> None:
    """For a plan that equal layers share: whose names its views and records show."""
    differ = any(name != new for name, new in names.items())
    plan._caption = reports.Caption(model, plan._options, dict(names) if differ else {}, tuple(shared_with))


def replanned(plan: Plan, options: PlanOptions) -> Plan:
    """The same operations, with the same inputs and outputs."""
    from graphconv.planning.planner import schedule_operations

    schedule = schedule_operations(plan._schedule.program, plan._schedule.device, options)
    return Plan(schedule, options, source=plan._source, shares_workspace=plan._shares_workspace)


def parse_seconds(seconds: object, what: str) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise InvalidTypeError(f"{what} must be a number, not {seconds!r}")
    if not 0 < float(seconds) <= math.inf:
        raise InvalidValueError(f"{what} must be above zero, not {seconds}")
    return float(seconds)


def plan_graph(
    graph: Graph,
    device: Device,
    options: PlanOptions,
    *,
    shares_workspace: bool = False,
    spare_bytes: int = 0,
) -> Plan:
    """`spare_bytes` are not free, but could hold the workspace, as an allocator's idle memory can."""
    options = replace(options, tuned=store.load(options.tuning_store, device))
    with uninterrupted():
        from graphconv.api.fitting import fitting_schedule  # with the planner, as below

    program = snapshot(graph)
    schedule, options = fitting_schedule(program, device, options, spare_bytes)
    store.report_outdated(options.tuning_store, schedule.choices)
    source = Source(program, options, graph._model)
    return Plan(schedule, options, source=source, shares_workspace=shares_workspace)


def schedule_graph(graph: Graph, device: Device, options: PlanOptions) -> Schedule:
    # The planner brings the solvers and NetworkX, which would double the time that `import graphconv` takes.
    with uninterrupted():
        from graphconv.planning.planner import make_schedule

    return make_schedule(snapshot(graph), device, options)
