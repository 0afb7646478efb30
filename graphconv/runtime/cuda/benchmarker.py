"""The benchmarker on a GPU. Kernels compile on all cores while those that are ready are timed."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as api
from numpy.typing import NDArray

from graphconv.core.devices import Device
from graphconv.nodes.base import Buffer
from graphconv.nodes.launch.launches import Kernel, KernelLaunch
from graphconv.planning.schedule import Schedule
from graphconv.runtime.benchmarker import POISON, Benchmarker, Runner
from graphconv.runtime.cpu.memory import allocate, view
from graphconv.runtime.cuda.compile_queue import CompileQueue
from graphconv.runtime.cuda.driver import Allocation
from graphconv.runtime.cuda.executor import placed
from graphconv.runtime.cuda.resources import Workspace, resources_of
from graphconv.runtime.cuda.status import checked
from graphconv.runtime.cuda.timing import RepeatedRuns
from graphconv.runtime.cuda.work import work_of

_MEND = "free some, or tune with a smaller batch"


class CudaBenchmarker(Benchmarker):
    def __init__(self, device: Device) -> None:
        assert device.index is not None
        resources = resources_of(device.index)
        self.gpu, self.launcher = resources.gpu, resources.launcher
        self.workspace = Workspace(self.gpu)
        self.operands: dict[str, Allocation] = {}
        self._queue = CompileQueue(device.compute_capability)
        self._kernels = functools.cache(_kernels_of)

    def load(self, schedule: Schedule, arrays: Mapping[str, NDArray[Any]]) -> None:
        self.operands.clear()
        self.outputs = [
            Allocation(self.gpu, each.spec.span_bytes, "tuning", _MEND) for each in schedule.outputs.values()
        ]
        first = next(iter(schedule.outputs.values())).spec
        self.host_output = view(allocate(first.span_bytes, "tuning", _MEND), first)
        for buffer in (*schedule.inputs.values(), *schedule.constants):
            dense = np.ascontiguousarray(arrays[buffer.name].transpose(buffer.spec.order))
            memory = self.operands[buffer.name] = Allocation(self.gpu, dense.nbytes, "tuning", _MEND)
            with self.gpu.lock, self.gpu:
                stream = self.gpu.stream.handle
                checked(api.cuMemcpyHtoDAsync(memory.address, dense.ctypes.data, dense.nbytes, stream))
                self.gpu.stream.synchronize()

    def compile_ahead(self, schedules: Sequence[Schedule]) -> None:
        self._queue.replace([kernel for schedule in schedules for kernel in self._kernels(schedule)])

    def first_ready(self, schedules: Sequence[Schedule], timeout: float) -> int | None:
        return self._queue.first_ready([self._kernels(schedule) for schedule in schedules], timeout)

    def mount(self, schedule: Schedule) -> Runner:
        self._queue.finish(self._kernels(schedule))
        return _CudaRunner(self, schedule)

    def close(self) -> None:
        self._queue.close()


def _kernels_of(schedule: Schedule) -> list[Kernel]:
    try:
        work = work_of([*schedule.setup, *schedule.steps])
    except Exception:  # mounting the schedule raises it again, and then it counts against that one alone
        return []
    return list(dict.fromkeys(item.launch.kernel for item in work if isinstance(item.launch, KernelLaunch)))


class _CudaRunner(Runner):
    def __init__(self, benchmarker: CudaBenchmarker, schedule: Schedule) -> None:
        self._benchmarker, self._schedule = benchmarker, schedule
        self._work, setup = work_of(schedule.steps), work_of(schedule.setup)
        self._runs: tuple[int, RepeatedRuns] | None = None  # with the workspace that they were recorded in
        benchmarker.launcher.load([*setup, *self._work])
        self._persistent = Allocation(benchmarker.gpu, schedule.persistent.size, "its constants", _MEND)
        scratch = Allocation(benchmarker.gpu, schedule.setup_scratch.size, "preparing its constants", _MEND)
        benchmarker.launcher.run_now(
            setup, placed(schedule.setup_scratch, scratch.address) | self._addresses()
        )
        benchmarker.launcher.run_now(self._work, self._addresses())

    def result(self) -> NDArray[Any]:
        benchmarker, addresses = self._benchmarker, self._addresses()
        stream, output = benchmarker.gpu.stream.handle, benchmarker.outputs[0]
        with benchmarker.gpu.lock, benchmarker.gpu:
            checked(api.cuMemsetD8Async(output.address, POISON, output.size, stream))
            if size := self._schedule.workspace.size:
                checked(api.cuMemsetD8Async(self._workspace(), POISON, size, stream))
            benchmarker.launcher.run_now(self._work, addresses)
            checked(
                api.cuMemcpyDtoHAsync(
                    benchmarker.host_output.ctypes.data, output.address, output.size, stream
                )
            )
            benchmarker.gpu.stream.synchronize()
        return benchmarker.host_output

    def seconds(self) -> float:
        benchmarker, workspace = self._benchmarker, self._workspace()
        with benchmarker.gpu.lock, benchmarker.gpu:
            if self._runs is None or self._runs[0] != workspace:
                self._runs = workspace, RepeatedRuns(benchmarker.launcher, self._work, self._addresses())
            return self._runs[1].seconds()

    def _workspace(self) -> int:
        return self._benchmarker.workspace.address(self._schedule.workspace.size)

    def _addresses(self) -> dict[Buffer, int]:
        """Constants are read where the benchmarker has them, and their room in the arenas stays unused."""
        benchmarker, schedule = self._benchmarker, self._schedule
        operands = (*schedule.inputs.values(), *schedule.constants)
        outputs = zip(schedule.outputs.values(), benchmarker.outputs, strict=True)
        return (
            placed(schedule.workspace, self._workspace())
            | placed(schedule.persistent, self._persistent.address)
            | {buffer: benchmarker.operands[buffer.name].address for buffer in operands}
            | {buffer: memory.address for buffer, memory in outputs}
        )
