"""What the nodes' references share.

A reference does a GPU node's work in plain NumPy. It finds its operands where the kernel would, computes in
float64, and leaves its results in the kernel's layout, type and scale.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from graphconv.core.dtypes import DType
from graphconv.core.tensors import TensorSpec
from graphconv.ir.axis_maps import Shift
from graphconv.nodes.base import Buffer, Memory
from graphconv.nodes.launch.guessed_scale import Guesses
from graphconv.numerics.convolution import Float64
from graphconv.numerics.winograd.domains import LARGEST_EXPONENT, RANGE_BITS

if TYPE_CHECKING:
    from graphconv.nodes.fusion import Border
    from graphconv.nodes.launch.result_writer import ResultWriter

_TF32_DIGITS = 11


def load(memory: Memory, buffer: Buffer) -> Float64:
    return memory[buffer].astype(np.float64)


def as_dense(buffer: Buffer, shape: Sequence[int] | None = None, *, channels_last: bool = False) -> Buffer:
    """The buffer as a kernel sees it that takes its address and no strides."""
    shape = buffer.spec.shape if shape is None else shape
    return buffer.view(shape, TensorSpec.activations(shape, DType.UINT8, channels_last=channels_last).strides)


def rounded(values: Float64, dtype: DType) -> Float64:
    """Floats pass through float32, as in a kernel's registers. Integers wrap."""
    register = np.int64 if dtype.is_integer else np.float32
    return np.asarray(values).astype(register).astype(dtype.numpy).astype(np.float64)


def as_tf32(values: Float64) -> Float64:
    fractions, exponents = np.frexp(values)
    nearest: Float64 = np.ldexp(np.rint(np.ldexp(fractions, _TF32_DIGITS)), exponents - _TF32_DIGITS)
    return nearest


def store(memory: Memory, buffer: Buffer, values: Float64, where: Any = ...) -> None:
    memory[buffer][where] = rounded(values, buffer.spec.dtype)


def per_channel(values: NDArray[Any], rank: int) -> NDArray[Any]:
    """So that they broadcast over (N, C, space...)."""
    return values.reshape(-1, *(1,) * rank)


def zero_padded(values: Float64, shape: Sequence[int]) -> Float64:
    """Each axis filled up at its end."""
    return np.pad(values, [(0, size - own) for size, own in zip(shape, values.shape, strict=True)])


def with_border(values: Float64, border: Border) -> Float64:
    """Around the last axes."""
    for axis, (before, after) in enumerate(border.amounts, start=-len(border.amounts)):
        size = values.shape[axis]
        values = values.take(Shift(size, before + size + after, before, border.mode).indices, axis)
    return values


def take_or_zero(values: Float64, indices: NDArray[Any], axis: int) -> Float64:
    """Indices outside the axis stand for padding."""
    inside = (indices >= 0) & (indices < values.shape[axis])
    taken = values.take(indices, axis, mode="clip")
    return np.where(per_channel(inside, values.ndim - axis - 1), taken, 0.0)


def finite_peak(values: Float64, axis: int | tuple[int, ...]) -> Float64:
    """The largest finite magnitude, or zero."""
    peaks: Float64 = np.abs(values).max(axis, where=np.isfinite(values), initial=0.0)
    return peaks


def exponent_for_peak(peaks: Float64, headroom_bits: int = 0) -> NDArray[np.int32]:
    """As in cuda_kernels/common/scaling.cuh. Zero gets the largest exponent."""
    _, bits = np.frexp(np.maximum(peaks, np.finfo(np.float64).tiny))
    exponents: NDArray[np.int32] = RANGE_BITS - bits - headroom_bits
    return exponents.clip(-LARGEST_EXPONENT, LARGEST_EXPONENT)


def settled_exponents(memory: Memory, guesses: Guesses) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
    """Each scope's, and whether its guess was too high."""
    guessed = memory[guesses.exponents]
    exponents = np.minimum(guessed, exponent_for_peak(load(memory, guesses.peaks).max(axis=1)))
    return exponents, exponents != guessed


def split_halves(values: Float64, dtype: DType, parts: int, low_part: int = 1) -> list[Float64]:
    """Each part is the value's high half in that type, except `low_part` where there are several."""
    high = rounded(values, dtype)
    return [values - high if parts > 1 and part == low_part else high for part in range(parts)]


def point_numbers(y: TensorSpec) -> NDArray[Any]:
    """The order in which a weight gradient sums dy's points. It broadcasts over the channels."""
    shape = (y.shape[0], 1, *y.shape[2:])
    return np.arange(math.prod(shape)).reshape(shape)


def write_result(writer: ResultWriter, memory: Memory, sums: Float64, split: int = 0) -> None:
    """From finished sums to the result, or to one of the partial results that lie end to end."""
    spec = writer.result.spec
    if spec.dtype.is_integer:
        values = rounded(sums, DType.INT32)
        values = values.clip(-128, 127) if spec.dtype is DType.INT8 else values
    else:
        values = writer.epilogue.evaluate(memory, sums)
    store(memory, writer.result.view(spec.shape, spec.strides, split * spec.size), values)
