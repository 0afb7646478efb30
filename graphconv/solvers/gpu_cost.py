"""Predicted time of a step on a GPU.

The rates come from the device. The constants are what the rates leave unexplained, fitted on an H100.
"""

import math

from graphconv.devices import Device
from graphconv.nodes.base import Node, Step
from graphconv.nodes.batched_gemm import BatchedGemm
from graphconv.sizes import ceil_div

_LAUNCH_SECONDS = 2e-6
# Of the bandwidth that a plain copy reaches.
_STREAMING_EFFICIENCY = 0.95
# cuBLAS's tiles, each with its rate over the device's ceiling while every multiprocessor has one.
_CUBLAS_TILES = {(128, 256): 1.15, (256, 128): 1.15, (128, 128): 1.05, (64, 256): 1.05, (64, 128): 0.95}
_CUBLAS_FP32_FACTOR = 0.84


def step_seconds(step: Step, device: Device) -> float:
    return step.slices * sum(
        _LAUNCH_SECONDS + _seconds(node, step.slice_length, device) for node in step.nodes
    )


def _seconds(node: Node, units: int, device: Device) -> float:
    if isinstance(node, BatchedGemm):
        return _cublas_seconds(node, units, device)
    whole = device.roofline_seconds(node.flops, node.bytes_moved, tensor_cores=node.uses_tensor_cores)
    return whole * units / node.extent / _STREAMING_EFFICIENCY


def _cublas_seconds(gemm: BatchedGemm, units: int, device: Device) -> float:
    """Tiles run in waves, so a ragged edge and a last wave that is not full cost as much as whole ones."""
    matrices, rows = (units, gemm.rows) if gemm.by_matrix else (gemm.matrices, units)
    rate = device.fp16_flops if gemm.uses_tensor_cores else device.fp32_flops * _CUBLAS_FP32_FACTOR

    def waves_seconds(height: int, width: int, speed: float) -> float:
        waves = ceil_div(matrices * ceil_div(rows, height) * ceil_div(gemm.columns, width), device.processors)
        return waves * device.processors * 2 * height * width * gemm.depth / (rate * speed)

    arithmetic = min(waves_seconds(*tile, speed) for tile, speed in _CUBLAS_TILES.items())
    operands = (rows + gemm.columns) * gemm.depth * gemm.v.spec.dtype.itemsize
    moved = matrices * (operands + rows * gemm.columns * gemm.m.spec.dtype.itemsize)
    # The two overlap, but not wholly.
    return math.hypot(arithmetic, moved / (device.bandwidth * _STREAMING_EFFICIENCY))
