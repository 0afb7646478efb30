"""Runs a schedule on the host, with threads that each take slices of a step."""

import contextlib
import copy
import importlib.metadata
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from graphconv.core.errors import InvalidValueError
from graphconv.nodes.base import Buffer
from graphconv.planning.probing.gathering import Probes
from graphconv.planning.schedule import Arena, Schedule
from graphconv.runtime.arguments import Argument, Arguments, Signature
from graphconv.runtime.cpu.ceilings import measured_cpu
from graphconv.runtime.cpu.memory import (
    FEWER_CONSTANTS,
    SHARED_WORKSPACE,
    Bytes,
    HostBlock,
    Workspace,
    allocate,
    new_array,
    view,
)
from graphconv.runtime.cpu.programs import Program
from graphconv.runtime.cpu.walking import RegionOffset
from graphconv.runtime.executor import Executor, Readout, constant_data
from graphconv.runtime.itinerary import is_long
from graphconv.runtime.shared_constants import Location, shared
from graphconv.runtime.stopwatch import Stopwatch, wall_seconds
from graphconv.runtime.timings import Timings

# A run's regions are all of memory, the workspace, and then each input and each output.
_ANYWHERE, _WORKSPACE = range(2)

# A thread may go without a core for a scheduler's whole turn. Samples that lie this far apart show that in
# their spread, where samples in a row would all agree on a wrong time.
_LEAST_REPEAT_SECONDS = 5e-3

_UNSHARED = contextlib.nullcontext()

_Arrays = dict[Buffer, NDArray[Any]]


class CpuExecutor(Executor):
    _probe_memory: Bytes | None = None  # a program holds only addresses

    def __init__(self, schedule: Schedule, signature: Signature, *, shares_workspace: bool = False) -> None:
        self._schedule = schedule
        self._signature = signature
        self._workspace = SHARED_WORKSPACE if shares_workspace else Workspace()
        self._constants = _set_up(schedule)
        self._given = [*(port.buffer for port in signature.inputs), *schedule.outputs.values()]
        self._places = {
            **{
                buffer: RegionOffset(_ANYWHERE, cast(HostBlock, at.block).memory.ctypes.data + at.offset, 0)
                for buffer, at in self._constants.items()
            },
            **_places_in(schedule.workspace, _WORKSPACE),
            **{
                buffer: RegionOffset(region, 0, 0)
                for region, buffer in enumerate(self._given, start=_WORKSPACE + 1)
            },
        }
        self._program = Program(schedule.steps, self._places)
        self._is_long = is_long(schedule)

    def run(self, arguments: Arguments, stream: Any) -> dict[str, Any]:
        if stream is not None:
            raise InvalidValueError(
                "run: stream= orders work on a GPU, and this plan is for the CPU: "
                'leave it out, or plan with device="cuda"'
            )
        (arrays, addresses), leader = self._arrays(arguments), arguments.leader
        beside_pytorch = leader is not None and leader.kind.brings_threads
        with self._lock_for(arguments):
            regions = self._regions(addresses, arguments)
            self._program.run(regions, beside_pytorch=beside_pytorch, shows_progress=self._is_long)

        results = {}
        for name, buffer in self._schedule.outputs.items():
            result = arrays[buffer]
            if (given := arguments.outputs.get(name)) is None:
                results[name] = result if leader is None else leader.kind.from_numpy(result, leader.array)
                continue
            if not _is_usable_in_place(given):
                np.copyto(given.kind.to_numpy(given.array), result)
            results[name] = given.array
        return results

    def run_in_place(self, addresses: Sequence[int]) -> None:
        """For PyTorch's front end, whose inputs and outputs lie as planned."""
        with self._workspace.lock:
            regions = [0, self._workspace.address(self._schedule.workspace.size), *addresses]
            self._program.run(regions, beside_pytorch=True, shows_progress=self._is_long)

    def with_probes(self, probes: Probes) -> tuple[Executor, Readout]:
        memory = allocate(probes.arena.size, "checking its data", "switch that off with check_data=False")
        _copy_in(probes.constants, probes.arena, memory)
        probed = copy.copy(self)
        probed._probe_memory = memory
        probed._program = Program(probes.steps, self._places | _places_in(probes.arena, _ANYWHERE, memory))
        return probed, _HostReadout(memory[: probes.result_bytes])

    def time(self, arguments: Arguments, repeats: int, labels: Mapping[str, str] | None = None) -> Timings:
        from graphconv.runtime.cpu.pace import pace_seconds  # with the planner, which a run does without

        (_kept, addresses), totals, paces, by_node = self._arrays(arguments), [], [], []
        with self._lock_for(arguments):
            regions = self._regions(addresses, arguments)
            self._program.run(regions)
            for _ in range(repeats):
                stopwatch = Stopwatch()
                totals.append(wall_seconds(lambda: self._program.run(regions)))
                paces.append(pace_seconds(self._schedule.device))
                if totals[-1] < _LEAST_REPEAT_SECONDS:  # that has displaced a short plan from the caches
                    self._program.run(regions)
                by_node.append(self._program.node_seconds(regions))
                while self._schedule.device.processors > 1 and stopwatch.seconds() < _LEAST_REPEAT_SECONDS:
                    self._program.run(regions)
        return Timings(
            node_seconds={
                node.name: tuple(run[node.name] for run in by_node) for node in self._schedule.nodes
            },
            total_seconds=tuple(totals),
            pace_seconds=tuple(paces),
            device=measured_cpu(self._schedule.device),
            versions={"numpy": np.__version__, "llvmlite": importlib.metadata.version("llvmlite")},
        )

    def _arrays(self, arguments: Arguments) -> tuple[_Arrays, list[int]]:
        """The outputs, and those inputs that are not read where their views say. And every one's address."""
        arrays: _Arrays = {}
        addresses = []
        for port, argument in zip(self._signature.inputs, arguments.inputs, strict=True):
            address = argument.view.address
            # A model's weights are hundreds of inputs, and NumPy's view of each would take microseconds.
            if not (argument.as_planned and argument.kind.has_exact_views):
                array = arrays[port.buffer] = argument.kind.to_numpy(argument.array)
                if _is_usable_in_place(argument):
                    address = array.ctypes.data
                else:
                    arrays[port.buffer], address = new_array(port.spec, f"a copy of {argument.label}")
                    np.copyto(arrays[port.buffer], array)
            addresses.append(address)
        for name, buffer in self._schedule.outputs.items():
            given = arguments.outputs.get(name)
            if given is not None and _is_usable_in_place(given):
                array = given.kind.to_numpy(given.array)
                arrays[buffer], address = array, array.ctypes.data
            else:
                arrays[buffer], address = new_array(buffer.spec, f"output {name!r}")
            addresses.append(address)
        return arrays, addresses

    def _lock_for(self, arguments: Arguments) -> contextlib.AbstractContextManager[Any]:
        return self._workspace.lock if arguments.workspace is None else _UNSHARED

    def _regions(self, addresses: list[int], arguments: Arguments) -> list[int]:
        """For as long as that lock is held."""
        own = arguments.workspace
        return [0, own.low if own else self._workspace.address(self._schedule.workspace.size), *addresses]


class _HostReadout(Readout):
    def __init__(self, results: NDArray[np.uint8]) -> None:
        self._results = results

    def read(self, *, waits: bool) -> NDArray[np.uint8]:
        return self._results


def _set_up(schedule: Schedule) -> dict[Buffer, Location]:
    """Fill the persistent arena. The setup's scratch is freed on return."""
    block = HostBlock(schedule.persistent.size)
    scratch = allocate(schedule.setup_scratch.size, "preparing the plan's constants", FEWER_CONSTANTS)
    places: dict[Buffer, RegionOffset] = {}
    for arena, memory in ((schedule.persistent, block.memory), (schedule.setup_scratch, scratch)):
        places |= _places_in(arena, _ANYWHERE, memory)
        for buffer, constant in schedule.constants.items():
            if buffer in arena.records:
                _copy_in({buffer: constant_data(constant)}, arena, memory)
    Program(schedule.setup, places).run([0])
    return shared(schedule, block)


def _places_in(arena: Arena, region: int, memory: Bytes | None = None) -> dict[Buffer, RegionOffset]:
    start = 0 if memory is None else memory.ctypes.data
    return {
        buffer: RegionOffset(region, start + record.offset, buffer.copy_bytes if buffer.copies > 1 else 0)
        for buffer, record in arena.records.items()
    }


def _copy_in(arrays: Mapping[Buffer, NDArray[Any]], arena: Arena, memory: Bytes) -> None:
    for buffer, array in arrays.items():
        np.copyto(view(memory, buffer.spec, arena.records[buffer].offset), array)


def _is_usable_in_place(argument: Argument) -> bool:
    # Strides that are not whole elements look planned once they are divided by the element's size.
    return argument.as_planned and argument.kind.to_numpy(argument.array).flags.aligned
