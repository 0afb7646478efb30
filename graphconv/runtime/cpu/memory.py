"""Host allocations."""

import ctypes
import functools
import os
import threading
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphconv.core.errors import OutOfMemoryError
from graphconv.core.sizes import format_bytes
from graphconv.core.tensors import Shape, TensorSpec
from graphconv.nodes.base import ALIGNMENT
from graphconv.runtime.shared_constants import Block

Bytes = NDArray[np.uint8]

FEWER_CONSTANTS = "plan with a constant_limit, or with a smaller tile in algorithm="


def allocate(size: int, purpose: str, mend: str, *, clears: bool = False) -> Bytes:
    """Bytes that start on a cache line, so that no vector straddles two."""
    memory, start, _ = _with_slack(size, purpose, mend, clears)
    return memory[start : start + size]


def new_array(spec: TensorSpec, purpose: str) -> tuple[NDArray[Any], int]:
    """With its address, for which NumPy is slow to ask."""
    size, shape, dtype, strides = _form(spec)
    memory, start, address = _with_slack(size, purpose, "use a smaller batch", False)
    return np.ndarray(shape, dtype, memory, start, strides), address


@functools.lru_cache(maxsize=256)
def _form(spec: TensorSpec) -> tuple[int, Shape, np.dtype[Any], Shape]:
    """A short run would notice the time that these take."""
    return spec.nbytes, spec.shape, spec.dtype.numpy, spec.byte_strides


def _with_slack(size: int, purpose: str, mend: str, clears: bool) -> tuple[Bytes, int, int]:
    """The memory, and its first aligned byte as an offset and as an address."""
    try:
        memory = (np.zeros if clears else np.empty)(size + ALIGNMENT, np.uint8)
    except (MemoryError, ValueError):
        raise OutOfMemoryError(f"the host has no {format_bytes(size)} free for {purpose}: {mend}") from None
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))
    return memory, -address % ALIGNMENT, address + -address % ALIGNMENT


def view(memory: Bytes, spec: TensorSpec, offset: int = 0) -> NDArray[Any]:
    return np.ndarray(spec.shape, spec.dtype.numpy, memory, offset, spec.byte_strides)


class HostBlock(Block):
    device = None

    def __init__(self, size: int) -> None:
        # Equal constants are found by their bytes, those between their rows included.
        self.memory = allocate(size, "the plan's constants", FEWER_CONSTANTS, clears=True)

    def read(self, offset: int, size: int) -> Bytes:
        return self.memory[offset : offset + size]

    def compacted(self, size: int, parts: list[tuple[int, int, int]]) -> "HostBlock":
        block = HostBlock(size)
        for source, target, length in parts:
            block.memory[target : target + length] = self.read(source, length)
        return block


class Workspace:
    """An allocation that grows to the largest need. A run holds `lock` while it uses it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._memory: Bytes = np.empty(0, np.uint8)
        self._address = 0
        _workspaces.add(self)

    def address(self, size: int) -> int:
        if size > self._memory.size:
            # Let go of the old allocation first, so that the two never count together.
            self._memory = np.empty(0, np.uint8)
            self._memory = allocate(
                size, "the workspace", "plan with a workspace_limit, or use a smaller batch"
            )
            self._address = self._memory.ctypes.data
        return self._address

    def release(self) -> None:
        """The next run allocates again."""
        with self.lock:
            self._memory = np.empty(0, np.uint8)


_workspaces: weakref.WeakSet[Workspace] = weakref.WeakSet()
SHARED_WORKSPACE = Workspace()


def _replace_locks() -> None:
    """A thread that held a lock at a fork does not exist in the child, and would never release it."""
    for workspace in _workspaces:
        workspace.lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_locks)
