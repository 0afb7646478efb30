"""Predicted time of matrix products: by a library, and by the implicit GEMM for any GPU."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from graphconv.core.devices import Device
from graphconv.core.sizes import ceil_div
from graphconv.core.tensors import TensorSpec
from graphconv.nodes.cost import overlapped
from graphconv.nodes.gemm.config import STAGE_TERMS, GemmConfig
from graphconv.nodes.launch.launches import SECTOR_BYTES

if TYPE_CHECKING:
    from graphconv.nodes.gemm.batched_gemm import BatchedGemm
    from graphconv.nodes.gemm.implicit_gemm import GemmShape, ImplicitGemm


def batched_gemm_seconds(gemm: BatchedGemm, units: int, device: Device) -> float:
    matrices, rows = (units, gemm.rows) if gemm.by_matrix else (gemm.matrices, units)
    return _cublas_seconds(gemm, matrices, rows, device)


def implicit_gemm_node_seconds(node: ImplicitGemm, shape: GemmShape, device: Device) -> float:
    on_chip = implicit_gemm_seconds(shape, node.config, device, split_operands=node.split_operands)
    if shape.terms_apart:
        on_chip += scattering_seconds(node.writer.result.spec, shape.blocks(node.config), device)
    return overlapped(on_chip, node.bytes_moved / device.bandwidth)


def scattering_seconds(dw: TensorSpec, blocks: int, device: Device) -> float:
    """What it adds to store a weight gradient tap by tap, where the taps of a channel lie side by side."""
    if dw.channels_last:
        return 0.0
    sectors = dw.size * min(dw.byte_strides[1] / SECTOR_BYTES, 1)
    return sectors / min(blocks, device.processors) * device.gpu_costs.streaming.scattered_store_seconds


def implicit_gemm_seconds(
    shape: GemmShape, config: GemmConfig, device: Device, *, split_operands: bool
) -> float:
    costs = device.gpu_costs.implicit_gemm
    copied: float = (config.block_rows + config.block_columns) * costs.copy
    if shape.narrow_group:
        copied *= 1 + costs.scattered_copy_channels / shape.narrow_group
    products = config.block_rows * config.block_columns * (1.5 if split_operands else 1) * costs.product
    stage = (products + copied) * 2 * STAGE_TERMS * device.processors / device.fp16_flops
    stages = shape.stages_per_split(config, split_operands=split_operands) + costs.stages_around_the_loop
    # Blocks that share a multiprocessor hide each other's waits.
    resident = config.resident_blocks(device, terms_apart=shape.terms_apart)
    full_waves, rest = divmod(ceil_div(shape.blocks(config), device.processors), resident)
    least = costs.stage_seconds * (costs.weights_stage_factor if shape.terms_apart else 1)
    full, last = (overlapped(stage * math.hypot(blocks, 1), least) for blocks in (resident, rest))
    return costs.start_seconds + stages * (full_waves * full + (rest > 0) * last)


def split_sum_seconds(result: TensorSpec, splits: int, device: Device) -> float:
    """To write the partial results, and to read them again."""
    if splits == 1:
        return 0.0
    costs = device.gpu_costs.streaming
    each = 2 * 4 * splits / device.bandwidth + costs.value_summing_flops / device.fp32_flops
    return costs.launch_seconds + result.size * each


def _cublas_seconds(gemm: BatchedGemm, matrices: int, rows: int, device: Device) -> float:
    """Tiles run in waves, so a ragged edge and a last wave that is not full cost as much as whole ones."""
    costs = device.gpu_costs.cublas
    rate = device.fp16_flops if gemm.uses_tensor_cores else device.fp32_flops * costs.fp32_speed

    def waves_seconds(height: int, width: int, speed: float) -> float:
        waves = ceil_div(matrices * ceil_div(rows, height) * ceil_div(gemm.columns, width), device.processors)
        terms = gemm.depth + costs.tile_terms
        return waves * max(
            device.processors * 2 * height * width * terms / (rate * speed), costs.narrow_tile_seconds
        )

    arithmetic = min(
        waves_seconds(128, 128, costs.large_tile_speed),
        waves_seconds(64, 256, costs.large_tile_speed),
        waves_seconds(64, 128, costs.medium_tile_speed),
        waves_seconds(128, 64, costs.medium_tile_speed),
        waves_seconds(32, 64, costs.small_tile_speed),
    )
    operands = (rows + gemm.columns) * gemm.depth * gemm.v.spec.dtype.itemsize
    moved = matrices * (operands + rows * gemm.columns * gemm.m.spec.dtype.itemsize)
    # The two overlap, but not wholly.
    return math.hypot(arithmetic, moved / (device.bandwidth * device.gpu_costs.streaming.efficiency))
