"""Launches recorded once as a CUDA graph, and replayed on any stream with any arrays."""

import ctypes
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from cuda.bindings import driver as api

from graphconv.nodes.base import Buffer
from graphconv.nodes.launch.launches import KernelLaunch
from graphconv.runtime.array_views import DEFAULT_STREAM
from graphconv.runtime.cuda.binding import Setter, bound_arguments, setters
from graphconv.runtime.cuda.contexts.with_bindings import launch_kernel
from graphconv.runtime.cuda.driver import RELAXED_CAPTURE, beside_captures
from graphconv.runtime.cuda.launcher import Launcher
from graphconv.runtime.cuda.overlap import predecessors
from graphconv.runtime.cuda.status import checked
from graphconv.runtime.cuda.work import Work

_MOST_SIBLINGS = 4
_INTO_THE_GRAPH = api.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL
_KERNEL_NODE = api.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL
_REPLACE_DEPENDENCIES = api.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
# The forms that know the kinds of edges have a suffix in cuda-bindings 12, and none from 13 on.
_capture_info = getattr(api, "cuStreamGetCaptureInfo_v3", api.cuStreamGetCaptureInfo)
_update_capture = getattr(api, "cuStreamUpdateCaptureDependencies_v2", api.cuStreamUpdateCaptureDependencies)


class _Recorded(NamedTuple):
    launch: object
    waits: Collection[int]  # for these earlier launches
    ends: list[Any]  # its last nodes in the graph


class _MovableKernel:
    """A kernel node that points at arrays whose addresses change from run to run."""

    def __init__(
        self, node: Any, arguments: ctypes.Structure, pointers: list[tuple[Setter, int, int]]
    ) -> None:
        """Each pointer is its setter, the slot of its array, and its offset in that array."""
        self.node = node
        self._arguments = arguments  # kept alive, as the parameters below hold only its address
        self._pointers = pointers
        self._argument_list = (ctypes.c_void_p * 1)(ctypes.addressof(arguments))
        self.parameters = checked(api.cuGraphKernelNodeGetParams(node))
        self.parameters.extra = 0
        self.parameters.kernelParams = ctypes.addressof(self._argument_list)

    def point_at(self, addresses: Sequence[int], previous: Sequence[int]) -> bool:
        """Whether the kernel's arguments changed."""
        moved = False
        for point, slot, offset in self._pointers:
            if addresses[slot] != previous[slot]:
                point(addresses[slot] + offset)
                moved = True
        return moved


class Recording:
    """The `movable` buffers get an address at each replay; the rest keep the ones they were recorded with.
    A library's launch cannot be given others, so where a buffer of one moves, a sibling is recorded.

    If it `overlaps`, small launches of independent branches run side by side. With `marks`, one event more
    than there is work, each launch lies between two of them, and none starts early or beside another.
    `afterwards` is called with the stream after each replay is queued.
    Callers hold the GPU's lock, in its context.
    """

    def __init__(
        self,
        launcher: Launcher,
        work: Sequence[Work],
        addresses: Mapping[Buffer, int],
        movable: Sequence[Buffer] = (),
        marks: Sequence[Any] = (),
        afterwards: Callable[[Any], None] | None = None,
        *,
        overlaps: bool = True,
    ) -> None:
        self._afterwards = afterwards
        gpu, slots = launcher.gpu, {buffer: slot for slot, buffer in enumerate(movable)}
        stream = gpu.stream.handle
        self._addresses: Sequence[int] = [addresses[buffer] for buffer in movable]
        self._kernels: list[_MovableKernel] = []
        of_libraries = (item for item in work if not isinstance(item.launch, KernelLaunch))
        pinned = {buffer for item in of_libraries for buffer in (*item.reads, *item.writes)}
        self._pinned = {slot: addresses[buffer] for buffer, slot in slots.items() if buffer in pinned}
        self._gpu, self._siblings = gpu, dict[tuple[int, ...], Recording]()
        self._record_sibling = functools.partial(
            Recording, launcher, work, movable=movable, afterwards=afterwards, overlaps=overlaps
        )
        waits = predecessors(work, addresses, gpu.processors if overlaps else 0)
        self._movable, self._recorded_addresses, self._starts_early = (
            movable,
            addresses,
            gpu.starts_kernels_early,
        )
        self._launches: list[_Recorded] = []
        # Relaxed, as other libraries may allocate and free, on this thread or another, while we record.
        checked(api.cuStreamBeginCapture(stream, RELAXED_CAPTURE))
        try:
            for index, item in enumerate(work):
                if marks:
                    checked(api.cuEventRecordWithFlags(marks[index], stream, _INTO_THE_GRAPH))
                else:
                    starts_early = gpu.starts_kernels_early and isinstance(item.launch, KernelLaunch)
                    awaited = [node for earlier in waits[index] for node in self._launches[earlier].ends]
                    _follow(stream, awaited, starts_early)
                launcher.enqueue(item, addresses)
                self._launches.append(_Recorded(item.launch, waits[index], _capture_frontier(stream)[1]))
                if slots and isinstance(item.launch, KernelLaunch):
                    self._note_moving_pointers(item.launch, addresses, slots, stream)
            if marks:
                checked(api.cuEventRecordWithFlags(marks[-1], stream, _INTO_THE_GRAPH))
        finally:
            ending = api.cuStreamEndCapture(stream)
        self._graph = checked(ending)
        gpu.release_with(self, api.cuGraphDestroy, self._graph)
        self._executable = checked(api.cuGraphInstantiate(self._graph, 0))
        gpu.release_with(self, api.cuGraphExecDestroy, self._executable)

    def replay(self, stream: Any, addresses: Sequence[int] = ()) -> None:
        """The driver orders a replay after the one before, and replays under way keep their addresses."""
        if addresses and addresses != self._addresses:
            if self._pinned and (sibling := self._sibling_for(addresses)):
                sibling.replay(stream, addresses)
                return
            self._move(addresses)
        checked(api.cuGraphLaunch(self._executable, stream))
        if self._afterwards is not None:
            self._afterwards(stream)

    def add_to_capture(self, stream: Any, addresses: Sequence[int]) -> None:
        """A stream that its owner is capturing takes no replay, so our launches join their graph."""
        if self._launches and all(isinstance(each.launch, KernelLaunch) for each in self._launches):
            self._launch_again(stream, addresses)
            return
        if sibling := self._sibling_for(addresses):
            sibling.add_to_capture(stream, addresses)
            return
        # A library's launches are its own, and go along in a copy of our graph.
        self._move(addresses)
        for kernel in self._kernels:
            checked(api.cuGraphKernelNodeSetParams(kernel.node, kernel.parameters))
        graph, frontier = _capture_frontier(stream)
        child = checked(api.cuGraphAddChildGraphNode(graph, frontier, len(frontier), self._graph))
        checked(_update_capture(stream, [child], None, 1, _REPLACE_DEPENDENCIES))

    def _sibling_for(self, moved: Sequence[int]) -> "Recording | None":
        """None if this one's library launches have those addresses."""
        key = tuple(moved[slot] for slot in self._pinned)
        if key == tuple(self._pinned.values()):
            return None
        if key not in self._siblings:
            if len(self._siblings) >= _MOST_SIBLINGS:
                del self._siblings[next(iter(self._siblings))]
            with self._gpu, beside_captures():
                self._siblings[key] = self._record_sibling(self._with_moved(moved))
        return self._siblings[key]

    def _with_moved(self, moved: Sequence[int]) -> dict[Buffer, int]:
        return {**self._recorded_addresses, **dict(zip(self._movable, moved, strict=True))}

    def _launch_again(self, stream: Any, moved: Sequence[int]) -> None:
        """As nodes of the caller's graph, where the first can start early. Within a child graph it cannot."""
        addresses = self._with_moved(moved)
        before = _capture_frontier(stream)[1]
        nodes: list[Any] = []
        for launch, waits, (recorded,) in self._launches:
            assert isinstance(launch, KernelLaunch)
            _follow(stream, [nodes[earlier] for earlier in waits] or before, self._starts_early)
            parameters = checked(api.cuGraphKernelNodeGetParams(recorded))  # which own their `func`
            launch_kernel(parameters.func, launch, bound_arguments(launch, addresses), stream)
            nodes += _capture_frontier(stream)[1]
        awaited = {earlier for each in self._launches for earlier in each.waits}
        _follow(stream, [node for index, node in enumerate(nodes) if index not in awaited], False)

    def _note_moving_pointers(
        self, launch: KernelLaunch, addresses: Mapping[Buffer, int], slots: Mapping[Buffer, int], stream: Any
    ) -> None:
        """Of the launch that was captured last."""
        arguments = bound_arguments(launch, addresses)
        pointers = [
            (setter, slots[buffer.storage], buffer.offset)
            for buffer, setter in setters(launch, arguments)
            if buffer.storage in slots
        ]
        if pointers:
            _, (node,) = _capture_frontier(stream)
            self._kernels.append(_MovableKernel(node, arguments, pointers))

    def _move(self, addresses: Sequence[int]) -> None:
        # Should this be cut short, the next replay sets every pointer.
        previous, self._addresses = self._addresses, [-1] * len(addresses)
        for kernel in self._kernels:
            if kernel.point_at(addresses, previous):
                checked(api.cuGraphExecKernelNodeSetParams(self._executable, kernel.node, kernel.parameters))
        self._addresses = addresses


def is_capturing(stream: int) -> bool:
    """The default stream never is, and not asking saves a run a microsecond."""
    return stream != DEFAULT_STREAM and bool(checked(api.cuStreamIsCapturing(stream)))


def _follow(stream: Any, nodes: list[Any], starts_early: bool) -> None:
    """The next launch waits for these alone.

    After a single kernel it may start once all that one's blocks are at work, and await their end for itself.
    """
    edges = None
    if starts_early and [checked(api.cuGraphNodeGetType(node)) for node in nodes] == [_KERNEL_NODE]:
        edge = api.CUgraphEdgeData()
        edge.type = api.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
        # Not the port LAUNCH_ORDER, with which a chain of Hopper kernels hangs.
        edge.from_port = api.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        edges = [edge]
    checked(_update_capture(stream, nodes or None, edges, len(nodes), _REPLACE_DEPENDENCIES))


def _capture_frontier(stream: Any) -> tuple[Any, list[Any]]:
    """The graph that a stream is capturing, and the nodes that its next one will follow."""
    _, _, graph, nodes, *_ = checked(_capture_info(stream))
    # The driver reuses the array behind these handles, so take their values.
    return graph, [api.CUgraphNode(int(node)) for node in nodes]
