"""What both executors offer, and the stand-in data that profiles a plan without real arrays."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from graphconv.core.errors import OutOfMemoryError
from graphconv.core.sizes import format_bytes
from graphconv.core.tensors import TensorSpec
from graphconv.ir.operations import Constant
from graphconv.runtime.arguments import Arguments
from graphconv.runtime.timings import Timings

if TYPE_CHECKING:
    from graphconv.planning.probing.gathering import Probes

_RANDOM_PERIOD = 1_000_003


class Readout(ABC):
    """The host's view of what probes have found."""

    @abstractmethod
    def read(self, *, waits: bool) -> NDArray[np.uint8] | None:
        """The latest run's results, valid until the next. None if that is under way and it may not wait."""


class Executor(ABC):
    """Runs one schedule. It knows nodes and buffers, and nothing of convolution.

    It is built as `Executor(schedule, signature, shares_workspace=...)`, which runs the schedule's setup.
    Its own workspace is allocated by the first run that brings none. With `shares_workspace`, that is one
    allocation for all such executors on the device, so cached one-call plans do not each hold their own.
    """

    @abstractmethod
    def run(self, arguments: Arguments, stream: Any) -> dict[str, Any]:
        """Every output: the arrays given by out=, and new ones of the leader's kind for the rest."""

    def for_another_caller(self) -> "Executor":
        """The same plan, for a front end whose arrays tend to lie where they lay in its last call."""
        return self

    @abstractmethod
    def with_probes(self, probes: "Probes") -> "tuple[Executor, Readout]":
        """One that runs the probes' steps, with this one's constants and in its workspace."""

    @abstractmethod
    def time(self, arguments: Arguments, repeats: int, labels: Mapping[str, str] | None = None) -> Timings:
        """Time the steps alone, after a warm-up, without allocation or copies of the arguments.

        `labels` are what other profilers are to call the nodes.
        """


def host_array(spec: TensorSpec) -> NDArray[Any]:
    """Uninitialised memory that lies as the dense `spec` says."""
    return _viewed(_host_bytes(spec), spec)


def random_array(spec: TensorSpec, scale: float = 1.0) -> NDArray[Any]:
    """Seeded normal values. Zeros would not do: a GPU multiplies them faster than real data."""
    values = np.random.default_rng(0).standard_normal(min(spec.size, _RANDOM_PERIOD), np.float32)
    values = np.clip(values * 40, -128, 127) if spec.dtype.is_integer else values * scale
    memory, period = _host_bytes(spec), values.astype(spec.dtype.numpy).view(np.uint8)
    for start in range(0, memory.size, period.size or 1):
        memory[start : start + period.size] = period[: memory.size - start]
    return _viewed(memory, spec)


def constant_data(constant: Constant) -> NDArray[Any]:
    """A stand-in's values are scaled like trained weights, so that deep networks stay finite."""
    if constant.data is not None:
        return constant.data
    return random_array(constant.spec, scale=max(math.prod(constant.shape[1:]), 1) ** -0.5)


def _host_bytes(spec: TensorSpec) -> NDArray[np.uint8]:
    try:
        return np.empty(spec.nbytes, np.uint8)
    except (MemoryError, ValueError):
        raise OutOfMemoryError(
            f"the host has no {format_bytes(spec.nbytes)} free for an array of shape {spec.shape}: "
            "use a smaller batch"
        ) from None


def _viewed(memory: NDArray[np.uint8], spec: TensorSpec) -> NDArray[Any]:
    return np.ndarray(spec.shape, spec.dtype.numpy, memory, strides=spec.byte_strides)
