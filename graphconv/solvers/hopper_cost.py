"""Predicted time of the Hopper kernels. The constants are a multiprocessor's cycles, fitted on an H100."""

import math

from graphconv.devices import Device
from graphconv.nodes.fused_grid import FusedGrid, upright
from graphconv.nodes.hopper_batched_gemm import HopperBatchedGemm
from graphconv.nodes.hopper_config import FusedTile, GemmTile, Tile
from graphconv.nodes.hopper_gemm import StackShape
from graphconv.nodes.hopper_implicit_gemm import HopperImplicitGemm
from graphconv.nodes.winograd_fused import FusedWinograd, cluster_tiles
from graphconv.problems import ConvProblem
from graphconv.sizes import ceil_div

_PRODUCTS_PER_CYCLE = 2048


def node_seconds(
    node: HopperBatchedGemm | HopperImplicitGemm | FusedWinograd, units: int, device: Device
) -> float:
    if isinstance(node, FusedWinograd):
        on_chip = fused_seconds(node.problem, node.grid, node.tile, device)
    elif isinstance(node, HopperImplicitGemm):
        on_chip = gemm_seconds(node.stack.shape, node.tile, node.problem.y.dtype.itemsize, device)
    else:
        on_chip = gemm_seconds(node.shape(units), node.tile, node.m.spec.dtype.itemsize, device)
    return math.cbrt(on_chip**3 + (node.bytes_moved * units / node.extent / device.bandwidth) ** 3)


def gemm_seconds(shape: StackShape, tile: GemmTile, result_bytes: int, device: Device) -> float:
    products = tile.block_rows * tile.block_columns * tile.stage_terms * (2 * shape.halves - 1)
    lines = shape.halves * (tile.block_rows + tile.block_columns / tile.cluster)
    stage = math.hypot(products / _PRODUCTS_PER_CYCLE, lines * 2 * tile.stage_terms / 80) + 30
    store = tile.block_rows * tile.block_columns * result_bytes / 40
    return _seconds(shape.tiles(tile), shape.stage_count(tile) * stage + store, tile, device)


def fused_seconds(problem: ConvProblem, grid: FusedGrid, tile: FusedTile, device: Device) -> float:
    planes, _, width = upright(problem.filter_shape, 1)
    patches = tile.passes * planes * ceil_div(problem.group_in_channels, tile.stage_terms)
    products = tile.stage_bytes // 2 * tile.TILES
    stage = products / _PRODUCTS_PER_CYCLE + tile.stage_terms * 4 * (1 + grid.conflicted_share) + 30
    store = 2 * tile.TILES * tile.block_columns * problem.y.dtype.itemsize / 40
    patch = width * stage + grid.patch_lines * tile.stage_terms / 200
    return _seconds(cluster_tiles(problem, grid, tile), patches * patch + store, tile, device)


def _seconds(tiles: int, tile_cycles: float, tile: Tile, device: Device) -> float:
    cycle = 2 * _PRODUCTS_PER_CYCLE * device.processors / device.fp16_flops * 0.85
    return ceil_div(tiles, device.processors // tile.cluster) * tile_cycles * cycle
