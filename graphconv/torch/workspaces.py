"""GPU workspaces from PyTorch's allocator: one for each stream, which every plan shares.

A plan records a CUDA graph for each workspace address, and the allocator promises no address twice. So a
stream keeps its workspace between calls, as it keeps cuBLAS's.
"""

import functools

import torch
from torch import Tensor

_STREAMS = 8
# A workspace that moves has every plan record again, so it grows by an eighth more than it must.
# The planner does not count that against the free memory, so it stays small.
_HEADROOM, _MOST_HEADROOM_BYTES = 8, 128 << 20


def new_workspace(size: int, device: torch.device) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


class StreamWorkspace:
    """Used only while its stream is current, so the allocator orders the reuse of what it gives up."""

    def __init__(self, device: torch.device, stream: int) -> None:
        self._device = device
        self._memory = new_workspace(0, device)

    @property
    def size(self) -> int:
        return self._memory.numel()

    def at_least(self, size: int, limit: int | None) -> Tensor:
        """For a plan that needs `size` bytes, it never grows past that plan's `workspace_limit`."""
        memory = self._memory
        if memory.numel() < size:
            roomy = size + min(size // _HEADROOM, _MOST_HEADROOM_BYTES)
            self._memory = memory = new_workspace(0, self._device)  # first, to make room
            self._memory = memory = new_workspace(min(roomy, limit or roomy), self._device)
        return memory


workspace_of = functools.lru_cache(_STREAMS)(StreamWorkspace)


def spare_bytes(device: torch.device) -> int:
    """What the driver counts as taken, and the current stream's next workspace could still have."""
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return idle + workspace_of(device, torch._C._cuda_getCurrentRawStream(device.index)).size
