"""The relative L2 error to expect of a Winograd variant on normally distributed data.

Rounding errors in V, U and M are independent, and the output transform amplifies them by a gain
per axis. The tensor cores' drift towards zero shrinks all of M alike, so it is not amplified.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from graphconv.core.devices import Device
from graphconv.core.dtypes import ROUNDING_ERROR, DType
from graphconv.core.problems import ConvProblem
from graphconv.numerics.summation import (
    SPLIT_ERROR,
    SUM_ERROR,
    fp32_sum_error,
    promoted_errors,
    run_length,
    tensor_core_errors,
)
from graphconv.numerics.tolerance import SAFETY_FACTOR
from graphconv.numerics.winograd.domains import Domain
from graphconv.numerics.winograd.mixing import Floats, mixing
from graphconv.numerics.winograd.tiling import AxisTiling, Tiling

# The three transforms' own fp32 arithmetic.
_TRANSFORM_ERROR = 7e-8
# The error of one set of data strays from the prediction by up to this, over the root of its values' count.
_SPREAD = 6


def predicted_error(
    tiling: Tiling, domain: Domain, channels: int, result: DType, device: Device, run: int | None = None
) -> float:
    """Of y or dx. The GEMM sums over `channels` for each piece of the filter, `run` terms at a time."""
    terms = channels * tiling.pieces
    if run:
        noise, drift = promoted_errors(terms, run, device)
    elif device.is_gpu:
        noise, drift = _accumulation_error(domain, terms, device)
    else:
        noise, drift = fp32_sum_error(terms, run_length(tiling.pieces, channels)), 0.0
    return _total_error(math.prod(map(axis_gain, tiling.axes)), domain, noise, drift, result)


def predicted_weight_error(tiling: Tiling, domain: Domain, run: int, result: DType, device: Device) -> float:
    """Of dw. The tiles are summed `run` at a time, and those sums are added in fp32."""
    noise, drift = _accumulation_error(domain, min(run, tiling.tiles), device)
    noise = math.hypot(noise, SUM_ERROR * math.sqrt(tiling.tiles // run))
    gain = math.prod(axis_gain(axis, of_weights=True) for axis in tiling.axes)
    return _total_error(gain, domain, noise, drift, result)


def with_spread(error: float, problem: ConvProblem) -> float:
    """A tensor of a few values has too few roundings to average out, beyond what the safety factor covers."""
    values = max(min(problem.x.size, problem.w.size, problem.y.size), 1)
    spread = max((1 + _SPREAD / math.sqrt(values)) / SAFETY_FACTOR, 1)
    rounding = ROUNDING_ERROR[problem.result.dtype]
    return math.hypot(spread * math.sqrt(max(error**2 - rounding**2, 0)), rounding)


@functools.lru_cache(maxsize=4096)
def axis_gain(axis: AxisTiling, *, of_weights: bool = False) -> float:
    """How much one axis amplifies rounding errors, counting only the inputs, taps and outputs that exist.

    Far from the borders it is sqrt(Σ_j |Aᵀ column j|² |G row j|² |Bᵀ row j|² / (m·r)). Small images
    differ, as a tile's outer outputs are its least accurate and padding adds error but no signal.
    """
    transform = axis.transform
    input_power = transform.array("input").T ** 2
    if of_weights:
        tap_power, output_power = transform.array("filter_gradient") ** 2, transform.array("gradient").T ** 2
    else:
        tap_power, output_power = transform.array("filter").T ** 2, transform.array("output") ** 2

    def noise(has_output: Floats, has_input: Floats, has_tap: Floats) -> Floats:
        return (has_output @ output_power) * (has_input @ input_power) * (has_tap @ tap_power)

    return _gain(axis, noise)


@functools.lru_cache(maxsize=1024)
def parking_gain(axis: AxisTiling) -> float:
    """The same for the sums that an output transform in steps rounds on its way."""
    found = mixing(axis.transform)

    def noise(has_output: Floats, has_input: Floats, has_tap: Floats) -> Floats:
        return (has_output @ found.effects**2) * (has_input @ (found.parked**2 @ has_tap).T)

    return _gain(axis, noise)


def _gain(axis: AxisTiling, noise_of: Callable[[Floats, Floats, Floats], Floats]) -> float:
    """`noise_of` gives the power that each rounding adds to each tile, from what exists of one piece."""
    transform, (starts, counts) = axis.transform, _tile_starts(axis)
    steps = starts[:, None] + axis.dilation * np.arange(transform.size)
    has_output = (steps[:, : transform.outputs] < axis.output_size).astype(np.float64)
    noise = signal = 0.0
    for taps in map(axis.piece_taps, range(axis.pieces)):
        has_tap = (np.arange(transform.taps) < len(taps)).astype(np.float64)
        inputs = steps + taps.start * axis.dilation - axis.pad_before
        has_input = ((inputs >= 0) & (inputs < axis.input_size)).astype(np.float64)
        noise += float(counts @ noise_of(has_output, has_input, has_tap).sum(axis=1))
        terms = sliding_window_view(has_input, transform.taps, axis=1) @ has_tap
        signal += float(counts @ (terms * has_output).sum(axis=1))
    return math.sqrt(noise / signal) if signal else 1.0


def _tile_starts(axis: AxisTiling) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Tiles' first outputs, and how many tiles each stands for. One stands for all far from the ends."""
    near_end = 1024
    counts = dict.fromkeys(range(min(near_end, axis.tiles)), 1)
    counts |= dict.fromkeys(range(max(axis.tiles - near_end, 0), axis.tiles), 1)
    if axis.tiles > 2 * near_end:
        counts[axis.tiles // 2] = axis.tiles - 2 * near_end
    return np.array([axis.first_output(tile) for tile in counts]), np.array(list(counts.values()))


def _total_error(gain: float, domain: Domain, noise: float, drift: float, result: DType) -> float:
    return math.hypot(gain * math.hypot(_storage_error(domain), noise), drift, ROUNDING_ERROR[result])


def _storage_error(domain: Domain) -> float:
    half = ROUNDING_ERROR[DType.FLOAT16]
    roundings = {
        Domain.FP32: (),
        Domain.SPLIT: (SPLIT_ERROR,),
        Domain.FP16_M32: (half, half),
        Domain.FP16_M16: (half, half, half),
    }
    return math.hypot(_TRANSFORM_ERROR, *roundings[domain])


def _accumulation_error(domain: Domain, terms: int, device: Device) -> tuple[float, float]:
    """The random error, and the drift, of a run of terms that go into one accumulator."""
    if domain is Domain.FP32 or not device.is_gpu:
        return SUM_ERROR * math.sqrt(terms), 0.0
    return tensor_core_errors(terms, device)
