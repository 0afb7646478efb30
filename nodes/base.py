"""Buffers, nodes and loops: all that a planner or an executor knows of a computation."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from graphconv.core.devices import Device
from graphconv.core.errors import ScheduleError
from graphconv.core.sizes import ceil_div, round_up
from graphconv.core.tensors import TensorSpec
from graphconv.nodes import cost

if TYPE_CHECKING:
    from graphconv.nodes.cpu.code.records import Call
    from graphconv.nodes.fusion import (
        Border,
        Ends,
        FusedExpression,
        NewBuffer,
        Prologue,
        SecondResult,
        Statistic,
    )
    from graphconv.nodes.launch.launches import Launch

ALIGNMENT = 256


@dataclass(frozen=True, eq=False)
class Buffer:
    """Memory for one tensor. With `copies` above 1, each worker of a loop has its own.

    A view has no memory of its own: it shows `base`'s with another shape and strides, from `offset` bytes in.
    """

    name: str
    spec: TensorSpec
    copies: int = 1
    base: "Buffer | None" = None
    offset: int = 0

    @property
    def storage(self) -> "Buffer":
        """The buffer that owns the memory, and so the one that is planned."""
        return self.base or self

    def view(self, shape: Sequence[int], strides: Sequence[int], first: int = 0) -> "Buffer":
        """`first` is the element of this buffer's memory that the view's first one falls on."""
        spec = TensorSpec(tuple(shape), self.spec.dtype, tuple(strides))
        return Buffer(self.name, spec, self.copies, self.storage, self.offset + first * spec.dtype.itemsize)

    @property
    def copy_bytes(self) -> int:
        return round_up(self.spec.span_bytes, ALIGNMENT)

    @property
    def size(self) -> int:
        return self.copies * self.copy_bytes


class Span(NamedTuple):
    """A run of a node's units of work."""

    start: int
    length: int

    @property
    def units(self) -> slice:
        return slice(self.start, self.start + self.length)


class Memory(dict[Buffer, NDArray[Any]]):
    """What a CPU worker sees of each buffer: an array of the buffer's shape, type and strides."""

    def __missing__(self, view: Buffer) -> NDArray[Any]:
        if view.base is None:
            raise KeyError(view)
        first: tuple[Any, ...] = (*[slice(1)] * len(view.base.spec.shape), ...)
        first_bytes = self[view.base][first].reshape(-1).view(np.uint8)
        memory = as_strided(first_bytes, (view.base.spec.span_bytes,), (1,))
        spec = view.spec
        self[view] = np.ndarray(spec.shape, spec.dtype.numpy, memory, view.offset, spec.byte_strides)
        return self[view]


@dataclass(frozen=True, eq=False, kw_only=True)
class Node(ABC):
    """One stage. Its work is `extent` independent units, of which a call may do any span."""

    kind: ClassVar[str]
    # It does the work of the node before it again where that went wrong, and so must read as that one does.
    repairs: ClassVar[bool] = False

    operation: str
    label: str = ""  # tells apart an operation's nodes of one kind
    scratch: Buffer | None = None  # holds nothing before or after a call

    @property
    def name(self) -> str:
        own = f"{self.operation}.{self.label}_{self.kind}" if self.label else f"{self.operation}.{self.kind}"
        return "+".join((own, *self.absorbed))

    @property
    def absorbed(self) -> Sequence[str]:
        """The work that it took over from other operations' nodes."""
        return ()

    @property
    @abstractmethod
    def reads(self) -> tuple[Buffer, ...]:
        """Like `writes`, it lists the owners of memory and never a view: see `present`."""

    @property
    @abstractmethod
    def writes(self) -> tuple[Buffer, ...]: ...

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return present(*self.reads, *self.writes, self.scratch)

    @property
    def overwritable(self) -> tuple[Buffer, ...]:
        """Those of `reads` that may start at the same address as its one result."""
        return ()

    @property
    @abstractmethod
    def extent(self) -> int: ...

    @property
    @abstractmethod
    def flops(self) -> int:
        """Over the whole extent, like `bytes_moved`."""

    @property
    @abstractmethod
    def bytes_moved(self) -> int:
        """The least traffic possible: each operand read once and each result written once."""

    @property
    def uses_tensor_cores(self) -> bool:
        return False

    def seconds(self, units: int, device: Device) -> float:
        """The predicted time of one call on that many units, without the launch or the call itself."""
        return cost.streaming_seconds(self, units, device)

    def step_seconds(self, step: "Step", device: Device) -> float:
        """The predicted time of a step that it leads. Few nodes know better than the sum of the calls."""
        return cost.step_seconds(step, device)

    # Fusion. A node says what it could hand to a neighbour, and what it can take from one.
    # Where it takes something it returns its new self, and else the reason in words.

    def as_epilogue(self, source: Buffer) -> "tuple[FusedExpression, Buffer] | None":
        """If all it does is an expression of `source`, element by element: that, and its result."""
        return None

    def as_prologue(self) -> "tuple[Buffer, Prologue, Buffer] | None":
        """If a reader could work its result out while loading: the source, the way, and the result."""
        return None

    def as_padding(self) -> "tuple[Buffer, Border, Buffer] | None":
        """If all it does is to put a border around a tensor: that, the border, and the result."""
        return None

    def as_copy(self) -> tuple[Buffer, Buffer] | None:
        """If all it does is to copy a tensor to another of its shape and type: the two."""
        return None

    @property
    def idle_copy(self) -> tuple[Buffer, Buffer] | None:
        """If it only copies a tensor that its readers could take as it lies: the source and the copy."""
        return None

    @property
    def measures(self) -> "tuple[Statistic, Buffer] | None":
        """If all it does is to take a statistic of a tensor: the two."""
        return None

    def given_statistic(
        self, gathered: Sequence[Buffer], readers: Sequence["Node"]
    ) -> "dict[Node, Node | None]":
        """What it and its readers become, once another node has gathered what it `measures`."""
        raise NotImplementedError

    @property
    def preparation(self) -> tuple["Node", ...]:
        """If it ends the preparation of an operand that other convolutions may share: all those nodes."""
        return ()

    def with_epilogue(self, result: Buffer, epilogue: "FusedExpression") -> "Node | str":
        """Apply the expression to each element of `result` before storing it."""
        return "takes no epilogue"

    def with_second_result(self, result: Buffer, second: "SecondResult") -> "Node | str":
        """Store `result` as before, and an expression of it too."""
        return "writes no second result"

    def with_prologue(
        self, operand: Buffer, source: Buffer, prologue: "Prologue", device: Device
    ) -> "Node | str":
        """Work `operand` out from `source` while loading it."""
        return "takes no prologue"

    def with_border(self, operand: Buffer, source: Buffer, border: "Border") -> "Node | str":
        """Read `operand` from `source`, which lacks its border."""
        return "reads no border"

    def with_ends(self, operand: Buffer, ends: "Ends") -> "Node | str":
        """Read the first and the last planes of `operand` from other tensors."""
        return "reads no tensor in parts"

    def with_statistic(
        self, result: Buffer, statistic: "Statistic", new_buffer: "NewBuffer", device: Device
    ) -> "tuple[Node, Sequence[Buffer]] | str":
        """Gather the statistic of `result` while storing it, into the buffers that are returned too."""
        return "gathers no statistics"

    def may_join(self, device: Device) -> bool:
        """Whether, as far as it alone can tell, it could be one kernel with a node of another layer."""
        return False

    def joined_with(self, reader: "Node", device: Device, *, keeps_result: bool) -> "Node | str":
        """One node that does its work and then the reader's. Unless it `keeps_result`, that is not stored."""
        return "joins no other node"

    # A kind of node that only one device's solvers use implements that device alone.

    def cpu_call(self) -> "Call | None":
        """Its native code for the CPU. Without any, `run_cpu` does its work in Python, on one thread."""
        return None

    def run_cpu(self, memory: Memory, span: Span) -> None:
        raise ScheduleError(f"{self.name} was planned for the CPU, and runs only on a GPU")

    def run_reference(self, memory: Memory, span: Span) -> None:
        """Do in plain NumPy what `cuda_launch` does on a GPU. See nodes/reference.py."""
        raise ScheduleError(f"{self.name} has no NumPy reference: only a GPU's nodes can be simulated")

    def cuda_launch(self, span: Span) -> "Launch":
        raise ScheduleError(f"{self.name} was planned for a GPU, and runs only on the CPU")


@dataclass(frozen=True, eq=False)
class Step:
    """One element of a schedule: nodes of equal extent, run in turn on each slice of it.

    Buffers that pass between the nodes of a step hold one slice, starting at row 0. On the CPU,
    `workers` threads take slices side by side; a buffer that they share has a row for every unit.
    """

    nodes: tuple[Node, ...]
    slice_length: int
    workers: int = 1
    once: bool = False  # within a loop over tiles, it runs only for the typical one

    @classmethod
    def whole(cls, node: Node, workers: int = 1) -> "Step":
        """One node, shared evenly between `workers`."""
        slice_length = ceil_div(node.extent, workers)
        return cls((node,), slice_length, ceil_div(node.extent, slice_length))

    @property
    def slices(self) -> int:
        return ceil_div(self.nodes[0].extent, self.slice_length)

    def seconds(self, device: Device) -> float:
        """The predicted time of all its slices, with their launches or calls."""
        return self.nodes[0].step_seconds(self, device)

    def spans(self) -> Iterator[Span]:
        extent = self.nodes[0].extent
        for start in range(0, extent, self.slice_length):
            yield Span(start, min(self.slice_length, extent - start))

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(buffer for node in self.nodes for buffer in node.writes)

    @property
    def reads(self) -> tuple[Buffer, ...]:
        """What must be ready before the step starts."""
        writes = self.writes
        return tuple(buffer for node in self.nodes for buffer in node.reads if buffer not in writes)

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(buffer for node in self.nodes for buffer in node.buffers))


def present(*buffers: Buffer | None) -> tuple[Buffer, ...]:
    """The owners of those buffers that are given."""
    return tuple(buffer.storage for buffer in buffers if buffer is not None)
