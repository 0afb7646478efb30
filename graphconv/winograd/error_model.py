"""The relative L2 error to expect of a Winograd variant on normally distributed data.

Rounding errors in V, U and M are independent, and the output transform amplifies them by a gain
per axis. The tensor cores' drift towards zero shrinks all of M alike, so it is not amplified.
"""

import collections
import functools
import math

import numpy as np

from graphconv.devices import Device
from graphconv.dtypes import ROUNDING_ERROR, DType
from graphconv.winograd.domains import Domain
from graphconv.winograd.tiling import AxisTiling, Tiling

# The three transforms' own fp32 arithmetic.
_TRANSFORM_ERROR = 7e-8
# What hi + lo loses of both operands, with the dropped lo·lo product.
_SPLIT_ERROR = 7e-8
# An fp32 sum that rounds to nearest errs by this much, times the root of its length.
_SUM_ERROR = 1.8e-8
# BLAS on the CPU sums blocks of about this many terms on their own, which stops that growth.
_BLAS_BLOCK = 384
# Tensor cores truncate. Per term, on an H100: the drift towards zero, and the noise around it (times the root).
_TENSOR_CORE_DRIFT = 1.2e-9
_TENSOR_CORE_NOISE = 8.5e-9


def predicted_error(tiling: Tiling, domain: Domain, channels: int, result: DType, device: Device) -> float:
    """`channels` is the length of the GEMM's sum."""
    noise, drift = _accumulation_error(domain, channels, device)
    gain = math.prod(map(axis_gain, tiling.axes))
    return math.hypot(gain * math.hypot(_storage_error(domain), noise), drift, ROUNDING_ERROR[result])


@functools.lru_cache(maxsize=4096)
def axis_gain(axis: AxisTiling) -> float:
    """How much one axis amplifies rounding errors, counting only the inputs and outputs that exist.

    Far from the borders it is sqrt(Σ_j |Aᵀ column j|² |G row j|² |Bᵀ row j|² / (m·r)). Small images
    differ, as a tile's outer outputs are its least accurate and padding adds error but no signal.
    """
    transform = axis.transform
    input_power, output_power = transform.array("input") ** 2, transform.array("output") ** 2
    filter_power = (transform.array("filter") ** 2).sum(axis=1)
    noise = signal = 0.0
    for first, count in _tile_starts(axis).items():
        steps = first + axis.dilation * np.arange(transform.size)
        has_input = (steps >= axis.pad_before) & (steps < axis.pad_before + axis.input_size)
        has_output = steps[: transform.outputs] < axis.output_size
        noise += count * has_output @ output_power @ (filter_power * (input_power @ has_input))
        signal += count * float(has_output @ np.convolve(has_input, np.ones(transform.taps), "valid"))
    return math.sqrt(noise / signal) if signal else 1.0


def _tile_starts(axis: AxisTiling) -> collections.Counter[int]:
    """Each tile's first output. On a long axis the middle tile stands for all that are far from both ends."""
    near_end = 1024
    if axis.tiles <= 2 * near_end:
        return collections.Counter(map(axis.first_output, range(axis.tiles)))
    starts = collections.Counter(
        map(axis.first_output, (*range(near_end), *range(axis.tiles - near_end, axis.tiles)))
    )
    starts[axis.first_output(axis.tiles // 2)] += axis.tiles - 2 * near_end
    return starts


def _storage_error(domain: Domain) -> float:
    half = ROUNDING_ERROR[DType.FLOAT16]
    roundings = {
        Domain.FP32: (),
        Domain.SPLIT: (_SPLIT_ERROR,),
        Domain.FP16_M32: (half, half),
        Domain.FP16_M16: (half, half, half),
    }
    return math.hypot(_TRANSFORM_ERROR, *roundings[domain])


def _accumulation_error(domain: Domain, channels: int, device: Device) -> tuple[float, float]:
    """The GEMM's random error, and its drift."""
    if not device.is_gpu:
        return _SUM_ERROR * math.sqrt(min(channels, _BLAS_BLOCK)), 0.0
    if domain is Domain.FP32:
        return _SUM_ERROR * math.sqrt(channels), 0.0
    # Before Hopper the accumulator is truncated after every 8 terms instead of every 16.
    terms = channels if device.compute_capability >= (9, 0) else 2 * channels
    return _TENSOR_CORE_NOISE * math.sqrt(terms), _TENSOR_CORE_DRIFT * terms
