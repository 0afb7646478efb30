"""Scaling values in one pass. See cuda_kernels/common/guessed_scale.cuh.

A scale needs the peak of all the values that share it, and finding that first would read them twice. So
one node guesses it from a few, and notes the true peaks as it goes. A second one redoes the rare miss.
"""

import ctypes
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphconv.core.dtypes import DType
from graphconv.core.tensors import TensorSpec
from graphconv.nodes.base import Buffer
from graphconv.nodes.fusion import NewBuffer
from graphconv.nodes.launch.launches import RANGE_CONSTANTS, Constants

# A guess holds for values up to 2^HEADROOM_BITS times the largest that was probed.
HEADROOM_BITS = 5
PROBES = 64
GUESS_CONSTANTS: Constants = {**RANGE_CONSTANTS, "PROBES": PROBES, "HEADROOM_BITS": HEADROOM_BITS}

_GOLDEN_RATIO = 0x9E3779B9


class ScalesArguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("guesses", "exponents", "peaks")),
        ("parts", ctypes.c_int32),
        ("scope_samples", ctypes.c_int32),
    )


class Guesses(NamedTuple):
    """An exponent for each scope, which is what has one scale, and a peak for each of its parts."""

    exponents: Buffer
    peaks: Buffer

    @classmethod
    def new(cls, new_buffer: NewBuffer, role: str, scopes: int, parts: int) -> "Guesses":
        return cls(
            new_buffer(f"{role}_guesses", TensorSpec.dense((scopes,), DType.INT32)),
            new_buffer(f"{role}_peaks", TensorSpec.dense((scopes, parts), DType.FLOAT32)),
        )

    @property
    def nbytes(self) -> int:
        return sum(buffer.spec.nbytes for buffer in self)

    def pointers(self, settled: Buffer | None) -> dict[str, Buffer | None]:
        return {"scales.guesses": self.exponents, "scales.peaks": self.peaks, "scales.exponents": settled}


def probed(chunks: int) -> NDArray[Any]:
    """Which of that many the probes meet."""
    probes = np.arange(PROBES)
    places = ((probes << 32) + (probes + 1) ** 2 * _GOLDEN_RATIO % 2**32) // PROBES
    found: NDArray[Any] = places * chunks >> 32
    return found
