"""The CUDA executor: one recorded graph for each workspace, replayed on the caller's stream."""

import copy
from collections.abc import Container, Mapping, Sequence
from typing import Any, cast

from cuda.bindings import driver as api
from numpy.typing import NDArray

from graphconv.core.errors import OutOfMemoryError
from graphconv.core.sizes import format_bytes
from graphconv.nodes.base import Buffer
from graphconv.planning.probing.gathering import Probes
from graphconv.planning.schedule import Arena, Schedule
from graphconv.runtime import progress
from graphconv.runtime.arguments import Argument, Arguments, Port, Signature
from graphconv.runtime.array_views import DEFAULT_STREAM, HOST
from graphconv.runtime.arrays import stream_handle
from graphconv.runtime.cuda import timing
from graphconv.runtime.cuda.blocks import GpuBlock
from graphconv.runtime.cuda.driver import Allocation, beside_captures, versions
from graphconv.runtime.cuda.legs import RunInLegs
from graphconv.runtime.cuda.readout import CudaReadout
from graphconv.runtime.cuda.recording import Recording, is_capturing
from graphconv.runtime.cuda.resources import Workspace, resources_of
from graphconv.runtime.cuda.staging import Staging, is_usable_in_place
from graphconv.runtime.cuda.status import checked
from graphconv.runtime.cuda.work import work_of
from graphconv.runtime.executor import Executor, Readout, constant_data, host_array
from graphconv.runtime.itinerary import is_long, touched_only_in_tiles
from graphconv.runtime.shared_constants import Location, shared
from graphconv.runtime.timings import Timings

_RECORDED_WORKSPACES = 8


class CudaExecutor(Executor):
    def __init__(self, schedule: Schedule, signature: Signature, *, shares_workspace: bool) -> None:
        assert schedule.device.index is not None
        self._schedule = schedule
        self._resources = resources_of(schedule.device.index)
        self._gpu, self._launcher = self._resources.gpu, self._resources.launcher
        self._workspace = self._resources.shared_workspace if shares_workspace else Workspace(self._gpu)
        self._output_ports = list(signature.outputs.values())
        self._ports = [*signature.inputs, *self._output_ports]
        self._shares_workspace = shares_workspace
        self._own_recording: Recording | None = None
        self._recordings: dict[int, Recording] = {}  # in workspaces that other plans may use too
        self._steps, self._work = schedule.steps, work_of(schedule.steps)
        self._is_long, self._tiled_ports = is_long(schedule), touched_only_in_tiles(schedule)
        self._in_legs: dict[object, RunInLegs] = {}  # the latest only
        self._readout: CudaReadout | None = None  # where the work has probes
        self._probe_addresses: dict[Buffer, int] = {}
        with self._gpu, beside_captures():
            self._constants = self._run_setup()

    def run(self, arguments: Arguments, stream: Any) -> dict[str, Any]:
        inputs, given, workspace, leader = arguments
        chosen = None if stream is None else stream_handle(stream)
        on_gpu = leader is not None and leader.view.device != HOST
        handle = self._current_stream(leader) if chosen is None else chosen

        # Libraries allocate in contexts of their own making, so this comes before ours is entered.
        results = {}
        addresses = [argument.view.address for argument in inputs]
        in_place = on_gpu
        for port in self._output_ports:
            if port.name in given:
                results[port.name] = given[port.name].array
                addresses.append(given[port.name].view.address)
            else:
                results[port.name] = result = self._new_result(port, leader, chosen)
                if leader is not None and on_gpu:
                    view = leader.kind.view(result)
                    addresses.append(view.address)
                    in_place &= view.strides == port.spec.strides
        for argument in (*inputs, *given.values()):
            in_place &= is_usable_in_place(argument) and argument.kind.has_streams

        with self._gpu:
            capturing = is_capturing(handle)
            if in_place and not capturing and not self._is_long:
                self._replay(handle, addresses, workspace)
                return results
            outputs = [given.get(port.name) or port.bind(results[port.name]) for port in self._output_ports]
            with beside_captures():
                self._run_staged(handle, capturing, inputs, outputs, workspace)
        if leader is not None and not on_gpu:
            for name in results.keys() - given.keys():
                results[name] = leader.kind.from_numpy(results[name], leader.array)
        return results

    def run_in_place(self, stream: int, addresses: list[int], workspace: int) -> None:
        """For a front end whose inputs and outputs lie as planned, and whose workspace is this stream's."""
        with self._gpu.lock, self._gpu.unless_current():
            if self._is_long and not is_capturing(stream) and progress.is_seen():
                with self._gpu, beside_captures():
                    self._run_in_legs(stream, addresses, workspace, {})
                return
            recording = self._recording_in(workspace, addresses)
            if is_capturing(stream):
                with beside_captures():
                    recording.add_to_capture(stream, addresses)
            else:
                recording.replay(stream, addresses)
                self._gpu.note_run(stream)

    def for_another_caller(self) -> Executor:
        """Its graphs are its own, so their kernels keep pointing at that caller's arrays."""
        own = copy.copy(self)
        own._recordings = {}
        return own

    def with_probes(self, probes: Probes) -> tuple[Executor, Readout]:
        probed = copy.copy(self)
        probed._work, probed._own_recording, probed._recordings = work_of(probes.steps), None, {}
        probed._steps, probed._in_legs = probes.steps, {}
        with self._gpu, beside_captures():
            self._launcher.load(probed._work)
            with self._gpu.lock:
                probed._readout = CudaReadout(self._gpu, probes)
        probed._probe_addresses = placed(probes.arena, probed._readout.memory.address)
        return probed, probed._readout

    def time(self, arguments: Arguments, repeats: int, labels: Mapping[str, str] | None = None) -> Timings:
        stream = self._current_stream(arguments.leader)
        with self._gpu.lock, self._gpu, Staging(self._resources, stream, capturing=False) as staging:
            arrays = self._stage_inputs(staging, arguments.inputs)
            arrays += [staging.allocate(port.spec.nbytes) for port in self._output_ports]
            given = arguments.workspace
            self._replay(stream, arrays, given)  # which waits for earlier runs in the workspace
            checked(api.cuStreamSynchronize(stream))
            base = self._workspace.address(self._schedule.workspace.size) if given is None else given.low
            addresses = self._addresses(arrays, base)
            # Once without a graph, where Nsight's tools see each launch inside its NVTX range.
            labelled = [item._replace(node=(labels or {}).get(item.node, item.node)) for item in self._work]
            self._launcher.run_now(labelled, addresses)
            totals = timing.time_runs(self._launcher, self._work, addresses, stream, repeats)
            nodes = timing.time_nodes(self._launcher, self._work, addresses, stream, repeats)
        return Timings(nodes, totals, self._schedule.device, versions())

    def _run_setup(self) -> dict[Buffer, Location]:
        schedule = self._schedule
        work = work_of(schedule.setup)
        self._launcher.load([*work, *self._work])
        kept = GpuBlock(self._gpu, schedule.persistent.size)
        scratch = Allocation(self._gpu, schedule.setup_scratch.size, "its weights as given", "free some")
        addresses = placed(schedule.persistent, kept.address)
        addresses |= placed(schedule.setup_scratch, scratch.address)
        with self._gpu.lock, self._gpu:
            for buffer, constant in schedule.constants.items():
                if buffer in addresses and buffer.size:
                    data = constant_data(constant).reshape(-1).view("uint8")
                    self._gpu.context.upload(addresses[buffer], data, self._gpu.stream)
            self._launcher.run_now(work, addresses)
            return shared(schedule, kept)

    def _current_stream(self, leader: Argument | None) -> int:
        if leader is None or leader.view.device == HOST:
            return DEFAULT_STREAM
        return leader.kind.current_stream(leader.view.device)

    def _new_result(self, port: Port, leader: Argument | None, stream: int | None) -> Any:
        try:
            if leader is None or leader.view.device == HOST:
                return host_array(port.spec)
            return leader.kind.empty(port.spec, leader.array, stream)
        except Exception as error:
            # Each library has its own type for it, and they share no base.
            if "MemoryError" not in type(error).__name__:
                raise
            raise OutOfMemoryError(
                f"run: there is no room for output {port.name!r}, of {format_bytes(port.spec.nbytes)}: "
                "free some memory, or use a smaller batch"
            ) from error

    def _replay(self, stream: int, addresses: list[int], workspace: Argument | None) -> None:
        with self._gpu.lock:
            size = self._schedule.workspace.size
            if workspace is None and not self._shares_workspace:
                # No event is needed here: the driver orders the replays of one graph.
                if self._own_recording is None:
                    self._own_recording = self._record(addresses, self._workspace.address(size))
                self._own_recording.replay(stream, addresses)
                self._gpu.note_run(stream)
                return
            base = self._workspace.address(size) if workspace is None else workspace.low
            recording = self._recording_in(base, addresses)
            event = self._resources.last_use(base).event
            checked(api.cuStreamWaitEvent(stream, event, 0))
            recording.replay(stream, addresses)
            checked(api.cuEventRecord(event, stream))
            self._gpu.note_run(stream)

    def _run_staged(
        self,
        stream: int,
        capturing: bool,
        inputs: list[Argument],
        outputs: list[Argument],
        workspace: Argument | None,
    ) -> None:
        must_wait = not all(argument.kind.has_streams for argument in (*inputs, *outputs))
        if must_wait:
            checked(api.cuStreamSynchronize(DEFAULT_STREAM))
        on_the_host = {} if capturing else self._left_on_the_host([*inputs, *outputs])
        with Staging(self._resources, stream, capturing) as staging:
            targets = [
                0 if port.buffer in on_the_host else staging.place(output, port.spec)
                for output, port in zip(outputs, self._output_ports, strict=True)
            ]
            addresses = self._stage_inputs(staging, inputs, on_the_host) + targets
            if capturing:
                # The caller's graph will run when we cannot order it, so it gets a workspace of its own.
                base = staging.allocate(self._schedule.workspace.size) if workspace is None else workspace.low
                with self._gpu.lock:
                    self._recording_in(base, addresses).add_to_capture(stream, addresses)
            elif on_the_host or (self._is_long and progress.is_seen()):
                self._run_in_legs(
                    stream, addresses, None if workspace is None else workspace.low, on_the_host
                )
            else:
                self._replay(stream, addresses, workspace)
            for output, port, target in zip(outputs, self._output_ports, targets, strict=True):
                if port.buffer not in on_the_host:
                    staging.copy_out(output, port.spec, target)
        if must_wait:
            checked(api.cuStreamSynchronize(stream))

    def _left_on_the_host(self, arguments: Sequence[Argument]) -> dict[Buffer, NDArray[Any]]:
        """The arrays that go tile by tile. A copy can follow a view of one only if it lies as planned."""
        return {
            port.buffer: argument.kind.to_numpy(argument.array)
            for argument, port in zip(arguments, self._ports, strict=True)
            if argument.view.device == HOST
            and port.buffer in self._tiled_ports
            and (argument.as_planned or not self._tiled_ports[port.buffer])
        }

    def _run_in_legs(
        self,
        stream: int,
        arrays: Sequence[int],
        workspace: int | None,
        on_the_host: dict[Buffer, NDArray[Any]],
    ) -> None:
        with self._gpu.lock:
            base = self._workspace.address(self._schedule.workspace.size) if workspace is None else workspace
            if (key := (base, frozenset(on_the_host))) not in self._in_legs:
                movable = [port.buffer for port in self._ports if port.buffer not in on_the_host]
                self._in_legs = {
                    key: RunInLegs(self._resources, self._steps, self._schedule.device, key[1], movable)
                }
            self._in_legs[key].run(stream, on_the_host, self._addresses(arrays, base), self._is_long)
            if self._readout:
                self._readout.enqueue(stream)
                self._gpu.note_run(stream)

    def _stage_inputs(
        self, staging: Staging, inputs: Sequence[Argument], skipped: Container[Buffer] = ()
    ) -> list[int]:
        addresses = [0] * len(inputs)
        for index, (argument, port) in enumerate(zip(inputs, self._ports, strict=False)):
            if port.buffer not in skipped:
                addresses[index] = staging.place(argument, port.spec)
                staging.copy_in(argument, port.spec, addresses[index])
        return addresses

    def _recording_in(self, workspace: int, arrays: Sequence[int]) -> Recording:
        if workspace not in self._recordings:
            if len(self._recordings) >= _RECORDED_WORKSPACES:
                del self._recordings[next(iter(self._recordings))]
            self._recordings[workspace] = self._record(arrays, workspace)
        return self._recordings[workspace]

    def _record(self, arrays: Sequence[int], workspace: int) -> Recording:
        movable = [port.buffer for port in self._ports]
        with self._gpu, beside_captures():
            addresses = self._addresses(arrays, workspace)
            afterwards = self._readout.enqueue if self._readout else None
            return Recording(self._launcher, self._work, addresses, movable, afterwards=afterwards)

    def _addresses(self, arrays: Sequence[int], workspace: int) -> dict[Buffer, int]:
        return (
            {port.buffer: address for port, address in zip(self._ports, arrays, strict=True)}
            | placed(self._schedule.workspace, workspace)
            | {buffer: cast(GpuBlock, at.block).address + at.offset for buffer, at in self._constants.items()}
            | self._probe_addresses
        )


def placed(arena: Arena, base: int) -> dict[Buffer, int]:
    return {buffer: base + record.offset for buffer, record in arena.records.items()}
