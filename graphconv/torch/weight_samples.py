"""Noticing, from a sample of their values, that weights were written in a way that PyTorch does not count."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

LEAST_VALUES_PER_WEIGHT = 256
CALLS_BETWEEN_GPU_SAMPLES = 48
_LEAST_SPOTS, _LINE = 32, 64

# Values are compared as bits, so that a NaN equals itself.
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class WeightSample(ABC):
    """Some values of each weight, as they were when it was made.

    It reads them by address, so one gather serves hundreds of weights, and it keeps none of them alive.
    Ask it only while they are still at those addresses.
    """

    @abstractmethod
    def differs_now(self) -> bool:
        """This waits for a GPU."""

    def shows_a_change(self, calls: int = 1) -> bool:
        """For every call of a layer, which may stand for several."""
        return self.differs_now()


class HostWeightSample(WeightSample):
    """Every call waits for it. NumPy gathers faster than PyTorch, and can take whole cache lines."""

    def __init__(self, addresses: NDArray[np.int64], word: int, device: torch.device) -> None:
        addresses = np.unique(addresses)
        lines, owners, counts = np.unique(addresses // _LINE, return_inverse=True, return_counts=True)
        is_whole = counts == _LINE // word
        parts = (lines[is_whole] * _LINE, _LINE), (addresses[~is_whole[owners]], word)
        spans = ((*_span(own, size, device), size) for own, size in parts if own.size)
        self._parts = [(memory.numpy().view(f"V{size}"), positions) for memory, positions, size in spans]
        self._first = self._gathered()

    def differs_now(self) -> bool:
        return self._gathered() != self._first

    def _gathered(self) -> list[bytes]:
        return [memory.take(positions, mode="wrap").tobytes() for memory, positions in self._parts]


class GpuWeightSample(WeightSample):
    """Now and again a call queues a copy of the sample to the host, and a later one finds it there."""

    def __init__(self, addresses: NDArray[np.int64], word: int, device: torch.device) -> None:
        memory, positions = _span(addresses, word, device)
        self._memory, self._positions = memory.view(_WORDS[word]), torch.from_numpy(positions).to(device)
        self._first = self._gathered().cpu()
        with torch.inference_mode(False):  # or only calls in that mode could write to it
            self._arrival = torch.empty(
                self._first.shape, dtype=self._first.dtype, device="cpu", pin_memory=True
            )
        self._arrived = torch.cuda.Event()
        self._is_awaited = False
        self._calls = 0

    def differs_now(self) -> bool:
        return not torch.equal(self._gathered().cpu(), self._first)

    def shows_a_change(self, calls: int = 1) -> bool:
        self._calls += calls
        is_due = self._calls >= CALLS_BETWEEN_GPU_SAMPLES
        # A capture would keep the copy, and forbids asking about an event.
        if not (is_due or self._is_awaited) or torch.cuda.is_current_stream_capturing():
            return False
        if not self._is_awaited:
            self._arrival.copy_(self._gathered(), non_blocking=True)
            self._arrived.record(torch.cuda.current_stream(self._memory.device))
            self._is_awaited, self._calls = True, 0
        elif self._arrived.query():
            self._is_awaited = False
            return not torch.equal(self._arrival, self._first)
        return False

    def _gathered(self) -> Tensor:
        return self._memory.take(self._positions)


def sample_of(weights: Sequence[Tensor]) -> WeightSample:
    """A plan computes on one device, and takes only a type or a shape from a weight that lies elsewhere."""
    device = max(weights, key=Tensor.numel).device
    stored = [weight for weight in weights if weight.device == device and weight.data_ptr()]
    word = min([8, *(weight.itemsize for weight in stored)])
    addresses = np.concatenate([np.empty(0, np.int64), *(_addresses(each, word) for each in stored)])
    return (GpuWeightSample if device.type == "cuda" else HostWeightSample)(addresses, word, device)


def _span(addresses: NDArray[np.int64], size: int, device: torch.device) -> tuple[Tensor, NDArray[np.int64]]:
    """The bytes from the first item to the last, and the items' positions. Only those may ever be read."""
    low, high = (int(addresses.min()), int(addresses.max()) + size) if addresses.size else (0, 0)
    span = torch._C._construct_storage_from_data_pointer(low, device, high - low)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(span), (addresses - low) // size


def _addresses(weight: Tensor, word: int) -> NDArray[np.int64]:
    offsets = np.array(weight.stride(), np.int64) @ _coordinates(tuple(weight.shape))
    starts = weight.data_ptr() + np.unique(offsets) * weight.itemsize
    addresses: NDArray[np.int64] = np.add.outer(starts, np.arange(0, weight.itemsize, word)).ravel()
    return addresses


@functools.lru_cache(256)
def _coordinates(shape: tuple[int, ...]) -> NDArray[np.int64]:
    """A row for each axis. Each row has every index, so no filter, channel or tap is left out."""
    size, count = math.prod(shape), max([LEAST_VALUES_PER_WEIGHT, *shape])
    if size <= count:
        return np.indices(shape, np.int64).reshape(len(shape), size)
    # Few filters with many channels each give a run of neighbours, which share their cache lines.
    random, spots = np.random.default_rng(0), max(shape[0], _LEAST_SPOTS)
    run = np.arange(-(-count // spots))
    filters = np.repeat(random.permutation(spots) % shape[0], run.size)
    others = (
        np.add.outer(random.permutation(spots) * run.size, run).ravel() % length for length in shape[1:]
    )
    return np.stack([filters, *others])
