"""Offsets for buffers with known lifetimes, such that two alive at once never overlap."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphconv.sizes import round_up


class Lifetime(NamedTuple):
    """A buffer of `size` bytes that is alive over the steps [start, end)."""

    start: int
    end: int
    size: int


def pack(lifetimes: Sequence[Lifetime], alignment: int) -> list[int]:
    """The better of two greedy orders: by size, and by size times lifetime."""
    padded = [lifetime._replace(size=round_up(lifetime.size, alignment)) for lifetime in lifetimes]
    attempts = [
        _place_lowest(padded, [lifetime.size for lifetime in padded]),
        _place_lowest(padded, [lifetime.size * (lifetime.end - lifetime.start) for lifetime in padded]),
    ]
    return min(attempts, key=lambda offsets: height(padded, offsets))


def height(lifetimes: Sequence[Lifetime], offsets: Sequence[int]) -> int:
    return max(
        (offset + lifetime.size for lifetime, offset in zip(lifetimes, offsets, strict=True)), default=0
    )


def live_bytes(lifetimes: Sequence[Lifetime], steps: int) -> list[int]:
    """The bytes alive at each step. No packing is lower than their peak."""
    changes = [0] * (steps + 1)
    for start, end, size in lifetimes:
        changes[start] += size
        changes[end] -= size
    return list(itertools.accumulate(changes[:steps]))


def _place_lowest(lifetimes: Sequence[Lifetime], priorities: Sequence[int]) -> list[int]:
    """Put each buffer, the highest priority first, into the lowest gap among those already placed."""
    starts = np.array([lifetime.start for lifetime in lifetimes])
    ends = np.array([lifetime.end for lifetime in lifetimes])
    placed = np.zeros(len(lifetimes), dtype=bool)
    offsets = [0] * len(lifetimes)
    for index in sorted(range(len(lifetimes)), key=lambda index: -priorities[index]):
        start, end, size = lifetimes[index]
        neighbours = np.flatnonzero(placed & (starts < end) & (ends > start)).tolist()
        offset = 0
        for neighbour in sorted(neighbours, key=offsets.__getitem__):
            if offsets[neighbour] >= offset + size:
                break
            offset = max(offset, offsets[neighbour] + lifetimes[neighbour].size)
        offsets[index], placed[index] = offset, True
    return offsets
