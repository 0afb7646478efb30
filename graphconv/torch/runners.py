"""A plan made for PyTorch's tensors, and the shortest path from them to its executor."""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]

from graphconv.api.guarding import Guard
from graphconv.api.plans import Plan, options_of, plan_graph, schedule_of, started
from graphconv.core.devices import Device
from graphconv.core.errors import OutOfMemoryError
from graphconv.core.tensors import POINTER_ALIGNMENT, TensorSpec
from graphconv.graph import Graph, snapshot
from graphconv.ir.operations import Convolution
from graphconv.planning.options import PlanOptions
from graphconv.planning.selection.precedents import Precedents
from graphconv.runtime.discovery import resolve_device
from graphconv.runtime.executor import Executor
from graphconv.runtime.timings import Timings
from graphconv.torch.tensors import picker
from graphconv.torch.workspaces import new_workspace, spare_bytes, workspace_of

if TYPE_CHECKING:
    from graphconv.runtime.cpu.executor import CpuExecutor
    from graphconv.runtime.cuda.executor import CudaExecutor

# A CUDA graph of the user's points at these plans' constants, and nothing says when it is gone.
_captured: set[Plan] = set()


@contextlib.contextmanager
def own_capture() -> Iterator[None]:
    """For a CUDA graph whose owner keeps its plans alive, and lets them go with it."""
    before = set(_captured)
    try:
        yield
    finally:
        _captured.intersection_update(before)


def plan_options(device: Device, workspace_limit: int | None, what: str) -> PlanOptions:
    """Each convolution brings its own algorithm and tolerance."""
    return PlanOptions.parse(
        what, device, algorithm="auto", tolerance=None, workspace_limit=workspace_limit, constant_limit=None,
        fuse=True, gemm="auto", tuning_store=None,
    )  # fmt: skip


def title_of(layers: Sequence[str]) -> str:
    """For a plan with these convolutions."""
    return " to ".join(dict.fromkeys([*layers[:1], *layers[-1:]]))


class Runner:
    """Its callers key it on their tensors' shapes, types and device, so a run checks none of those.

    One that `checks_data` serves a single layer. Equal layers still share a plan: `like` is a Runner that was
    made from the same arguments and checks nothing, and this one starts with its plan.
    """

    def __init__(
        self, graph: Graph, device: torch.device, workspace_limit: int | None, what: str,
        *, checks_data: bool = False, like: "Runner | None" = None, precedents: Precedents | None = None,
    ) -> None:  # fmt: skip
        is_cpu = device.type == "cpu"
        target = resolve_device("cpu" if is_cpu else device, torch.get_num_threads(), what)
        options = replace(plan_options(target, workspace_limit, what), precedents=precedents or {})
        spare = 0 if is_cpu or like else spare_bytes(device)
        plan = (
            like.plan
            if like
            else plan_graph(graph, target, options, shares_workspace=is_cpu, spare_bytes=spare)
        )
        try:
            schedule, executor = started(plan)
        except OutOfMemoryError:
            if is_cpu or torch.cuda.is_current_stream_capturing():
                raise
            # A plan's constants come from the driver, and PyTorch's allocator may sit on idle memory.
            torch.cuda.empty_cache()
            schedule, executor = started(plan)
        self._current = plan, executor.for_another_caller() if like else executor
        # The plan has the names of the graph that it was first made from, and `own_names` this one's.
        own = [value.name for value in snapshot(graph).values]
        self.value_names: list[str] = like.value_names if like else own
        self.own_names, self.model = dict(zip(self.value_names, own, strict=False)), graph._model
        self.title = title_of([each.name for each in graph._operations if isinstance(each, Convolution)])
        self._guard = Guard(plan, self.own_names) if checks_data else None
        self._device, self._is_cpu = device, is_cpu
        self._inputs = [buffer.spec for buffer in schedule.inputs.values()]
        self._untrusted = picker(range(len(self._inputs)))
        self._good_strides: list[tuple[int, ...]] | None = None  # of those, in a call that needed no copy
        self._outputs = [
            (buffer.spec.shape, buffer.spec.strides, getattr(torch, buffer.spec.dtype))
            for buffer in schedule.outputs.values()
        ]

    @property
    def plan(self) -> Plan:
        """A check of the data may have put it in the place of the first."""
        return self._current[0]

    @property
    def checks_data(self) -> bool:
        return self._guard is not None

    def trust(self, inputs: Mapping[int, Tensor]) -> None:
        """These inputs will always have the strides and flags that they have now."""
        specs = self._inputs
        ready = {index for index, tensor in inputs.items() if _as_planned(tensor, specs[index]) is tensor}
        self._untrusted = picker([index for index in range(len(specs)) if index not in ready])

    def __call__(self, tensors: Sequence[Tensor], calls: int = 1) -> list[Tensor]:
        """The outputs from the inputs, both in the graph's order. The guard counts it as so many `calls`."""
        device, guard = self._device, self._guard
        inputs = self._as_planned(tensors)
        if self._is_cpu or torch._C._cuda_getDevice() != device.index:
            outputs = [
                torch.empty_strided(shape, strides, dtype=dtype, device=device)
                for shape, strides, dtype in self._outputs
            ]
        else:  # as Inductor does, past the dispatcher
            outputs = list(itertools.starmap(_empty_strided_cuda, self._outputs))
        run = self._run_on_cpu if self._is_cpu else self._run_on_gpu
        # A check reads results on the host, which a capture forbids. It stays due.
        if guard and guard.is_due(calls) and (self._is_cpu or not torch.cuda.is_current_stream_capturing()):
            guard.run(functools.partial(run, inputs, outputs))
            if guard.plan is not self.plan:
                self._current = guard.plan, started(guard.plan)[1]
        else:
            run(inputs, outputs, *self._current)
        return outputs

    def _as_planned(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """A training step hands over hundreds, so the usual case takes no loop in Python."""
        doubted = self._untrusted(tensors)
        strides = list(map(Tensor.stride, doubted))
        is_lazy = any(map(Tensor.is_neg, doubted)) or any(map(Tensor._is_zerotensor, doubted))
        if (
            not (is_lazy or math.gcd(*map(Tensor.data_ptr, tensors)) % POINTER_ALIGNMENT)
            and strides == self._good_strides
        ):
            return list(tensors)
        inputs = list(map(_as_planned, tensors, self._inputs))
        if all(map(operator.is_, self._untrusted(inputs), doubted)):
            self._good_strides = strides
        return inputs

    def timings(self, tensors: Sequence[Tensor], repeats: int, labels: Mapping[str, str]) -> Timings:
        """Of the plan's nodes, on these inputs. It takes no workspace beside the one that all plans share."""
        plan, executor = self._current
        schedule, workspace = schedule_of(plan), None
        if not self._is_cpu:
            stream = torch._C._cuda_getCurrentRawStream(self._device.index)
            limit = options_of(plan).workspace_limit
            workspace = workspace_of(self._device, stream).at_least(max(schedule.workspace.size, 1), limit)
        inputs = dict(zip(schedule.inputs, map(_as_planned, tensors, self._inputs), strict=True))
        return executor.time(plan._signature.bind(inputs, None, workspace), repeats, labels)

    def _run_on_cpu(
        self, inputs: list[Tensor], outputs: list[Tensor], plan: Plan, executor: Executor
    ) -> None:
        cast("CpuExecutor", executor).run_in_place(list(map(Tensor.data_ptr, inputs + outputs)))

    def _run_on_gpu(
        self, inputs: list[Tensor], outputs: list[Tensor], plan: Plan, executor: Executor
    ) -> None:
        device, schedule = self._device, schedule_of(plan)
        stream = torch._C._cuda_getCurrentRawStream(device.index)
        # The default stream cannot be captured.
        if stream and torch.cuda.is_current_stream_capturing():
            workspace = new_workspace(schedule.workspace.size, device)  # from that graph's own pool
            if schedule.persistent.size:
                _captured.add(plan)
        else:
            limit = options_of(plan).workspace_limit
            workspace = workspace_of(device, stream).at_least(schedule.workspace.size, limit)
        addresses = list(map(Tensor.data_ptr, inputs + outputs))
        cast("CudaExecutor", executor).run_in_place(stream, addresses, workspace.data_ptr())


def _as_planned(tensor: Tensor, spec: TensorSpec) -> Tensor:
    """Any copy is PyTorch's, so that its memory comes from PyTorch's allocator too."""
    strides = tensor.stride()
    # PyTorch negates and zeroes lazily, as in sgn's gradient, by flags that leave the memory as it is.
    holds_its_values = not (tensor.is_neg() or tensor._is_zerotensor())
    lies_as_planned = strides == spec.strides or spec.lies_like(strides)
    if holds_its_values and lies_as_planned and not tensor.data_ptr() % POINTER_ALIGNMENT:
        return tensor
    return tensor.new_empty_strided(spec.shape, spec.strides).copy_(tensor.detach())
