"""Predicted time of a step on a GPU.

The rates come from the device. The constants are what the rates leave unexplained, fitted on an H100.
"""

import math

from graphconv.devices import Device
from graphconv.nodes.base import Node, Step
from graphconv.nodes.batched_gemm import BatchedGemm
from graphconv.nodes.direct import DirectConv, DirectWeightGradient
from graphconv.nodes.gemm_config import STAGE_TERMS, GemmConfig
from graphconv.nodes.implicit_gemm import GemmShape, ImplicitGemm
from graphconv.sizes import ceil_div
from graphconv.tensors import TensorSpec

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
    if isinstance(node, ImplicitGemm):
        shape = GemmShape.of(node.problem)
        on_chip = implicit_gemm_seconds(shape, node.config, device, split_operands=node.split_operands)
        return math.hypot(on_chip, node.bytes_moved / device.bandwidth)
    if isinstance(node, DirectConv | DirectWeightGradient):
        return math.hypot(_direct_seconds(node, device), node.bytes_moved / device.bandwidth)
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


def implicit_gemm_seconds(
    shape: GemmShape, config: GemmConfig, device: Device, *, split_operands: bool
) -> float:
    area, edge = config.block_rows * config.block_columns, config.block_rows + config.block_columns
    multiplying = (
        2 * area * STAGE_TERMS * (1.5 if split_operands else 1) * device.processors / device.fp16_flops / 0.7
    )
    stage = math.hypot(multiplying, edge * 1.5e-9)
    stages = shape.stages_per_split(config, split_operands=split_operands)
    blocks = ceil_div(shape.blocks(config), device.processors)
    waves = ceil_div(blocks, config.resident_blocks(device, terms_apart=shape.terms_apart))
    return max(blocks * (stages + 2) * stage, waves * (stages * 0.3e-6 + 2e-6))


def split_sum_seconds(result: TensorSpec, splits: int, device: Device) -> float:
    """To write the partial results, and to read them again."""
    return 0.0 if splits == 1 else _LAUNCH_SECONDS + 2 * 4 * splits * result.size / device.bandwidth


def _direct_seconds(node: DirectConv | DirectWeightGradient, device: Device) -> float:
    return 4 * node.flops / device.fp32_flops
