"""The arrays of one run, checked against the schedule before anything is launched or written."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphconv.core.dtypes import TENSOR_DTYPES, DType, parse_dtype
from graphconv.core.errors import InvalidTypeError, InvalidValueError
from graphconv.core.tensors import TensorSpec
from graphconv.nodes.base import ALIGNMENT, Buffer
from graphconv.planning.schedule import Schedule
from graphconv.runtime.array_views import HOST, View
from graphconv.runtime.arrays import ArrayKind, device_label, kind_of

# Deciding whether two strided views meet is NP-complete. Slices of one array take a few steps.
_OVERLAP_SEARCH_STEPS: Any = 10_000  # NumPy's stubs allow only 0 and -1

_NEW_SHAPE = "shapes are channels-first, and a new shape needs a new plan"


class Argument(NamedTuple):
    label: str
    array: Any
    kind: ArrayKind
    view: View
    as_planned: bool  # it lies as its buffer does, so nodes can use it in place
    low: int
    high: int  # the addresses it spans


class Arguments(NamedTuple):
    inputs: list[Argument]  # in the order of the schedule's inputs
    outputs: dict[str, Argument]  # those given by out=
    workspace: Argument | None
    leader: Argument | None  # results take its kind and device


class Port:
    """An input or output of a schedule, with what a run needs of it worked out beforehand."""

    def __init__(self, role: str, name: str, buffer: Buffer) -> None:
        self.name, self.buffer, self.spec = name, buffer, buffer.spec
        self._is_input = role == "input"
        self._label = f"{role} {name!r}"
        self._nbytes = buffer.spec.nbytes

    def bind(self, array: Any, stream: Any = None) -> Argument:
        kind = kind_of(array, self._label)
        if self._is_input and kind.is_lazy(array):
            array = kind.resolved(array, stream)
        view = kind.view(array)
        address, shape, strides, dtype, _ = view
        spec = self.spec
        if dtype != spec.dtype:
            if spec.dtype in TENSOR_DTYPES:
                parse_dtype(dtype, f"run: {self._label}")
            raise InvalidTypeError(
                f"run: {self._label} is {dtype}, and the plan is for {spec.dtype}: "
                + (
                    f'convert with .astype("{spec.dtype}")'
                    if self._is_input
                    else "give an array of that type"
                )
            )
        if shape != spec.shape:
            raise InvalidValueError(
                f"run: {self._label} has shape {tuple(shape)}, and the plan is for {spec.shape}: "
                + (_NEW_SHAPE if self._is_input else "give an array of that shape")
            )
        if strides == spec.strides or spec.lies_like(strides) or not self._nbytes:
            return Argument(self._label, array, kind, view, True, address, address + self._nbytes)
        backwards = sum((size - 1) * min(stride, 0) for size, stride in zip(shape, strides, strict=True))
        low = address + backwards * spec.dtype.itemsize
        return Argument(self._label, array, kind, view, False, low, low + spec_of(view).span_bytes)


def spec_of(view: View) -> TensorSpec:
    return TensorSpec(tuple(view.shape), DType(view.dtype), view.strides)


class Signature:
    def __init__(self, schedule: Schedule) -> None:
        self.inputs = [Port("input", name, buffer) for name, buffer in schedule.inputs.items()]
        self.outputs = {name: Port("out", name, buffer) for name, buffer in schedule.outputs.items()}
        self._input_names = set(schedule.inputs)
        self._workspace_bytes = schedule.workspace.size
        self._device = HOST if schedule.device.index is None else schedule.device.index
        # A preset refuses to run wherever the arrays are, so advice to move them would mislead.
        self._is_preset = schedule.device.is_preset

    def bind_inputs(self, inputs: Mapping[str, Any], stream: Any = None) -> list[Argument]:
        if type(inputs) is not dict or inputs.keys() != self._input_names:
            _check_names("inputs", inputs, [port.name for port in self.inputs], complete=True)
        return [port.bind(inputs[port.name], stream) for port in self.inputs]

    def bind(
        self, inputs: Mapping[str, Any], out: Mapping[str, Any] | None, workspace: Any, stream: Any = None
    ) -> Arguments:
        bound = self.bind_inputs(inputs, stream)
        seen = list(bound)
        outputs = {}
        if out is not None:
            if type(out) is not dict or not out.keys() <= self.outputs.keys():
                _check_names("out", out, list(self.outputs), complete=False)
            for name, array in out.items():
                outputs[name] = self.outputs[name].bind(array)
                _admit_destination(outputs[name], seen)
        leader = seen[0] if seen else None
        if leader is not None:
            self._check_devices(leader, seen)
        scratch = None
        if workspace is not None:
            scratch = self._bind_workspace(workspace)
            _admit_destination(scratch, seen)
        return Arguments(bound, outputs, scratch, leader)

    def _check_devices(self, leader: Argument, arguments: list[Argument]) -> None:
        device = leader.view.device
        for argument in arguments:
            if argument.view.device != device:
                raise InvalidValueError(
                    f"run: {leader.label} is on {device_label(device)} and {argument.label} on "
                    f"{device_label(argument.view.device)}: move them to one device"
                )
        if device != self._device and device != HOST and not self._is_preset:
            raise InvalidValueError(
                f"run: {leader.label} is on {device_label(device)}, and the plan is for "
                f"{device_label(self._device)}: move the arrays, or plan with device={device_label(device)!r}"
            )

    def _bind_workspace(self, array: Any) -> Argument:
        kind = kind_of(array, "workspace")
        view = kind.view(array)
        if view.device != self._device and not self._is_preset:
            raise InvalidValueError(
                f"run: the workspace is on {device_label(view.device)}, and the plan is for "
                f"{device_label(self._device)}: allocate it there"
            )
        if view.dtype == "object":
            raise InvalidTypeError('run: the workspace holds Python objects: give an array of type "uint8"')
        needed = self._workspace_bytes
        if (
            view.strides != (1,)
            and needed
            and not TensorSpec.dense(view.shape, DType.UINT8).lies_like(view.strides)
        ):
            raise InvalidValueError("run: the workspace has gaps or is transposed: give a contiguous array")
        if array.nbytes < needed:
            raise InvalidValueError(
                f"run: the workspace has {array.nbytes} bytes, and the plan needs {needed}: "
                "see plan.workspace_bytes"
            )
        # The CPU only runs faster for alignment, and NumPy does not offer it.
        alignment = DType.FLOAT32.itemsize if view.device == HOST else ALIGNMENT
        if view.address % alignment and needed:
            raise InvalidValueError(
                f"run: the workspace's address must be a multiple of {alignment}: "
                "give the start of an allocation"
            )
        return Argument("the workspace", array, kind, view, True, view.address, view.address + needed)


def _admit_destination(destination: Argument, seen: list[Argument]) -> None:
    """Check that a run may write to `destination` without harming an array in `seen`, and add it to them."""
    _, array, kind, view, as_planned, low, high = destination
    if kind.is_lazy(array):
        raise InvalidValueError(
            f"run: {destination.label} is negated or zeroed lazily, as z.conj().imag is, so its memory is "
            "not its values: give a plain tensor, and copy_ that into it"
        )
    if not kind.is_mutable or (view.device == HOST and kind.is_read_only(array)):
        raise InvalidValueError(f"run: {destination.label} is read-only: give an array that can be written")
    if not as_planned and _overlaps_itself(view):
        raise InvalidValueError(
            f"run: elements of {destination.label} share memory: give an array of its own"
        )
    for other in seen:
        if low < other.high and other.low < high and _share_bytes(destination, other):
            raise InvalidValueError(
                f"run: {destination.label} overlaps {other.label} in memory: give it an array of its own"
            )
    seen.append(destination)


def _share_bytes(first: Argument, second: Argument) -> bool:
    """Spans may interleave without meeting, as two ranges of one array's channels do."""
    try:
        return np.shares_memory(_footprint(first), _footprint(second), max_work=_OVERLAP_SEARCH_STEPS)
    except np.exceptions.TooHardError:
        return True


def _footprint(argument: Argument) -> NDArray[Any]:
    """An array over the argument's bytes. They may be on a GPU, so it must never be read."""
    if argument.as_planned:
        spec = TensorSpec.dense((argument.high - argument.low,), DType.UINT8)
    elif argument.view.device == HOST:
        return argument.kind.to_numpy(argument.array)
    else:
        spec = spec_of(argument.view)
    interface = {
        "version": 3,
        "data": (argument.view.address, True),
        "shape": spec.shape,
        "strides": spec.byte_strides,
        "typestr": f"|V{spec.dtype.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _overlaps_itself(view: View) -> bool:
    reach = 0
    for stride, size in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def _check_names(what: str, given: object, known: list[str], *, complete: bool) -> None:
    if not isinstance(given, Mapping):
        example = ", ".join(f"{name!r}: array" for name in known)
        raise InvalidTypeError(
            f"run: {what} must be a dict such as {{{example}}}, not a {type(given).__name__}"
        )
    unknown = [name for name in given if name not in known]
    if unknown:
        raise InvalidValueError(f"run: {what} has the unknown name {unknown[0]!r}; the graph's are {known}")
    missing = [name for name in known if name not in given]
    if missing and complete:
        raise InvalidValueError(f"run: {what} lacks {missing[0]!r}; the graph's are {known}")
