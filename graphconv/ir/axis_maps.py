"""Pooling, interpolation and padding along one axis: which of its `size` elements each output takes.

cuda_kernels/pointwise/axis_map.cuh works out the same taps, one output at a time.
"""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Kernels count places on an axis in 32 bits, with room for sums of two.
LONGEST_AXIS = 2**30 - 1
# Beyond this, float32 no longer tells neighbouring places apart, and their taps have no pattern to look for.
LONGEST_PATTERN = 2**24


class Taps(NamedTuple):
    """Each output takes `counts` elements, `step` apart. All but the first have one weight."""

    firsts: NDArray[Any]
    counts: NDArray[Any]
    first_weights: NDArray[Any]
    other_weights: NDArray[Any]
    step: int = 1

    @classmethod
    def single(cls, indices: NDArray[Any], size: int) -> "Taps":
        """An index outside the axis takes nothing."""
        inside, ones = (indices >= 0) & (indices < size), np.ones(len(indices))
        return cls(indices * inside, inside.astype(np.int64), ones, ones)


@dataclass(frozen=True)
class AxisMap(ABC):
    size: int
    outputs: int

    @abstractmethod
    def taps(self) -> Taps: ...

    @property
    def most_taps(self) -> int:
        return 1


@functools.lru_cache(maxsize=256)
def repeats_of(axes: tuple[AxisMap, ...]) -> tuple[int, ...] | None:
    """If all that the maps do is to repeat each element, and one of them does: how often along each axis."""
    factors = tuple(axis.outputs // max(axis.size, 1) for axis in axes)
    if (
        min(factors) < 1
        or max(factors) == 1
        or max(axis.outputs for axis in axes) > LONGEST_PATTERN
        or not all(isinstance(axis, Nearest | Quotient) for axis in axes)
    ):
        return None
    pairs = zip(axes, factors, strict=True)
    is_exact = all(np.array_equal(axis.taps().firsts, np.arange(axis.size).repeat(n)) for axis, n in pairs)
    return factors if is_exact else None


@dataclass(frozen=True)
class Window(AxisMap):
    """A mean over the taps that are inside the axis, or with `counts_padding`, inside the padded axis."""

    length: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    counts_padding: bool = False

    @property
    def most_taps(self) -> int:
        return self.length

    def taps(self) -> Taps:
        starts = np.arange(self.outputs) * self.stride - self.before

        def taps_below(end: int) -> NDArray[Any]:
            below: NDArray[Any] = np.clip(-((starts - end) // self.dilation), 0, self.length)
            return below

        skipped = taps_below(0)
        counts = taps_below(self.size) - skipped
        weights = 1 / (taps_below(self.size + self.after) if self.counts_padding else counts)
        return Taps(starts + skipped * self.dilation, counts, weights, weights, self.dilation)


@dataclass(frozen=True)
class Adaptive(AxisMap):
    """A mean over every element that the output's share of the axis touches."""

    @property
    def most_taps(self) -> int:
        return self.size // self.outputs + (2 if self.size % self.outputs else 0)

    def taps(self) -> Taps:
        edges = np.arange(self.outputs + 1) * self.size
        firsts = edges[:-1] // self.outputs
        counts = -(-edges[1:] // self.outputs) - firsts
        return Taps(firsts, counts, 1 / counts, 1 / counts)


@dataclass(frozen=True)
class Nearest(AxisMap):
    """⌊(output + centre) · scale⌋, in float32 as PyTorch has it, since the rounding decides ties."""

    scale: float
    centre: float

    def taps(self) -> Taps:
        places = (np.arange(self.outputs).astype(np.float32) + np.float32(self.centre)) * np.float32(
            self.scale
        )
        return Taps.single(np.minimum(places.astype(np.int64), self.size - 1), self.size)


@dataclass(frozen=True)
class Quotient(AxisMap):
    """⌊place + bias⌋ within the axis, where place = (output + centre) · scale / divisor + shift.

    This is ONNX Runtime's nearest neighbour. It divides where PyTorch multiplies, and so decides ties
    otherwise. The product and the place are rounded to float32, and with `rounds_quotient` that is too.
    """

    scale: float = 1.0
    centre: float = 0.0
    divisor: float = 1.0
    shift: float = 0.0
    bias: float = 0.0
    rounds_quotient: bool = True

    def places(self) -> NDArray[np.float64]:
        def rounded(values: NDArray[Any]) -> NDArray[np.float64]:
            return values.astype(np.float32).astype(np.float64)

        quotients = rounded((np.arange(self.outputs) + self.centre) * self.scale) / self.divisor
        return rounded((rounded(quotients) if self.rounds_quotient else quotients) + self.shift)

    def taps(self) -> Taps:
        return Taps.single(np.clip(self.places() + self.bias, 0, self.size - 1).astype(np.int64), self.size)


@dataclass(frozen=True)
class Linear(AxisMap):
    """The two elements around (output + centre) · scale − centre."""

    scale: float
    centre: float

    @property
    def most_taps(self) -> int:
        return 2

    def taps(self) -> Taps:
        places = np.clip((np.arange(self.outputs) + self.centre) * self.scale - self.centre, 0, self.size - 1)
        firsts = places.astype(np.int64)
        fractions = places - firsts
        return Taps(firsts, 1 + (fractions > 0), 1 - fractions, fractions)


class PadMode(StrEnum):
    CONSTANT = "constant"
    REFLECT = "reflect"
    REPLICATE = "replicate"
    CIRCULAR = "circular"


@dataclass(frozen=True)
class Shift(AxisMap):
    """The element `before` places back. `mode` says what lies beyond the ends."""

    before: int = 0
    mode: PadMode = PadMode.CONSTANT

    @property
    def kept(self) -> range:
        """What cropping leaves, which is what circular padding repeats."""
        return range(max(-self.before, 0), min(self.outputs - self.before, self.size))

    @property
    def indices(self) -> NDArray[np.int64]:
        """They lie outside the axis where the padding is constant."""
        indices, last = np.arange(self.outputs) - self.before, self.size - 1
        if self.mode is PadMode.REFLECT:
            indices = last - abs(last - abs(indices))
        elif self.mode is PadMode.REPLICATE:
            indices = np.clip(indices, 0, last)
        elif self.mode is PadMode.CIRCULAR:
            indices = (indices - self.kept.start) % len(self.kept) + self.kept.start
        return indices

    def taps(self) -> Taps:
        return Taps.single(self.indices, self.size)
