"""Predicted time of the Hopper kernels, counted in a multiprocessor's cycles."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from graphconv.core.costs import HopperCosts, HopperKernelCosts
from graphconv.core.devices import Device
from graphconv.core.problems import ConvProblem
from graphconv.core.sizes import ceil_div, round_up
from graphconv.core.tensors import TensorSpec
from graphconv.nodes.cost import overlapped
from graphconv.nodes.gemm.operand_pack import CHUNK
from graphconv.nodes.hopper.config import FusedTile, GemmTile, RowsTile, StreamKTile, Tile
from graphconv.nodes.hopper.fused_grid import TILE_OUTPUTS, FusedGrid, cluster_tiles, upright
from graphconv.nodes.hopper.sectors import Runs, is_planar
from graphconv.nodes.launch.cuda_printer import instruction_count
from graphconv.nodes.launch.launches import SECTOR_BYTES

if TYPE_CHECKING:
    from graphconv.nodes.base import Node
    from graphconv.nodes.fusion import FusedExpression
    from graphconv.nodes.hopper.gemm import StackShape
    from graphconv.nodes.hopper.launch import Destination
    from graphconv.nodes.hopper.patch_gradient import GradientGrid
    from graphconv.nodes.hopper.resident_grid import ResidentGrid
    from graphconv.nodes.hopper.row_grid import RowGrid

_PRODUCTS_PER_CYCLE = 2048
_STEP_BYTES = 32


def with_traffic(node: Node, units: int, on_chip_seconds: float, device: Device) -> float:
    return overlapped(on_chip_seconds, node.bytes_moved * units / node.extent / device.bandwidth)


def gemm_seconds(shape: StackShape, tile: GemmTile, result_bytes: float, device: Device) -> float:
    costs, kernel = device.gpu_costs.hopper, device.gpu_costs.hopper_gemm
    sums, stacked = tile.block_rows * tile.block_columns, tile.sharers[1]
    row_factor = costs.gathered_line_factor if shape.gathered_axes else costs.row_line_factor
    if shape.copied_points:
        points = tile.line_bytes / shape.term_bytes
        row_factor = costs.planar_line_factor + costs.planar_copy_lines * points / shape.copied_points
    rows = _rows_per_tap(shape, tile) * row_factor
    lines = rows + tile.block_columns * (1 / stacked + (stacked - 1) * costs.multicast_line_factor)
    stage = max(_stage_cycles(kernel, shape, tile, lines, device), costs.shortest_stage_cycles)
    main_loop = max(
        shape.stage_count(tile) / shape.phases * stage, costs.shortest_halo_cycles * (shape.halo > 0)
    )
    store = sums * result_bytes * costs.store_cycles_per_byte
    if not isinstance(tile, StreamKTile):
        return _seconds(kernel, shape.tiles(tile), main_loop + store, tile, device)
    shares = shape.shares(tile, device.processors)
    handover = costs.handover_cycles + sums * (1 + shares.most_givers) * costs.handover_cycles_per_sum
    waves = shares.whole_waves + shares.share / shares.stages
    cycles = waves * main_loop + math.ceil(waves) * store + handover
    return _seconds(kernel, shares.blocks // tile.cluster, cycles, tile, device)


def weights_seconds(shape: StackShape, tile: GemmTile, result_bytes: float, device: Device) -> float:
    costs, kernel = device.gpu_costs.hopper, device.gpu_costs.hopper_weights
    lines = tile.block_rows + tile.block_columns * (1 + shape.gathered_axes * costs.weights_axis_factor)
    store = tile.block_rows * tile.block_columns * result_bytes * costs.store_cycles_per_byte
    cycles = shape.stage_count(tile) * _stage_cycles(kernel, shape, tile, lines, device) + store
    return _seconds(kernel, shape.tiles(tile), cycles, tile, device)


def rows_seconds(
    grid: RowGrid, shape: StackShape, tile: RowsTile, result_bytes: float, device: Device
) -> float:
    costs, kernel = device.gpu_costs.hopper, device.gpu_costs.hopper_rows
    results, transform = grid.transform.outputs * tile.block_rows * tile.block_columns, grid.transform
    # The taps along the depth of a volume find few of V's rows in L2.
    row_factor = costs.row_line_factor * (
        costs.deep_line_factor if grid.tiling.three_axes[0].pieces > 1 else 1
    )
    rows = _rows_per_tap(shape, tile) * row_factor
    stage = _stage_cycles(kernel, shape, tile, rows + tile.block_columns, device)
    if tile.is_crowded(shape.halves, transform.outputs):
        result_bytes += (result_bytes - grid.problem.y.dtype.itemsize) * costs.crowded_store_share
    joins = costs.row_join_cycles + costs.row_pair_cycles * ((transform.size - 1) // 2)
    finish = results * (joins + result_bytes * costs.store_cycles_per_byte)
    return _seconds(kernel, shape.tiles(tile), shape.stage_count(tile) * stage + finish, tile, device)


def fused_seconds(
    problem: ConvProblem,
    grid: FusedGrid,
    tile: FusedTile,
    result_bytes: float,
    device: Device,
    prologue: int = 0,
) -> float:
    costs, kernel = device.gpu_costs.hopper, device.gpu_costs.hopper_fused
    planes, _, width = upright(problem.filter_shape, 1)
    stages = tile.passes * planes * width * ceil_div(problem.group_in_channels, tile.stage_terms)
    products = tile.stage_bytes // 2 * tile.TILES / _PRODUCTS_PER_CYCLE
    # One pass loads four rows of a tile. Two load two, and then four.
    loads = (
        tile.stage_terms
        * (4 if tile.passes == 1 else 3)
        * (costs.fused_load_cycles + grid.conflicted_share * costs.fused_conflict_cycles)
    )
    store = TILE_OUTPUTS * tile.TILES * tile.block_columns * result_bytes * costs.store_cycles_per_byte
    lines = tile.stage_bytes / tile.line_bytes / tile.cluster + grid.patch_lines / width
    copies = (
        lines
        * _line_cycles(2 * round_up(problem.group_in_channels, CHUNK), tile, costs)
        * costs.fused_copy_factor
    )
    cycles = stages * max(products * kernel.product + loads + kernel.stage_cycles, copies) + store
    if prologue:
        each = prologue * costs.prologue_cycles + costs.fused_prologue_cycles
        cycles += stages / width * tile.PATCH_LINES * tile.stage_terms * each
    return _seconds(kernel, cluster_tiles(problem, grid, tile), cycles, tile, device)


def resident_seconds(
    grid: ResidentGrid, result_bytes: float, bytes_moved: int, device: Device, prologue: int = 0
) -> float:
    costs, tile = device.gpu_costs.hopper_resident, grid.tile
    steps = grid.plane_stages * tile.line_bytes // _STEP_BYTES
    products = math.prod(grid.taps[1:]) * steps * tile.row_tiles * (2 * grid.halves - 1)
    columns = max(grid.product_columns, costs.row_columns + grid.product_columns / 2)
    lines = math.prod(grid.landed) * grid.plane_stages * grid.halves
    applied = lines * tile.line_bytes / grid.term_bytes * prologue * device.gpu_costs.hopper.prologue_cycles
    applied += grid.plane_stages * grid.turned_bytes / grid.term_bytes * costs.turning_cycles
    # Of a channels-first patch the copy engine takes each row of each channel by itself.
    copied = lines + costs.turned_row_lines * grid.landed[0] * grid.terms * grid.turns_patches
    line = costs.line_cycles + costs.misaligned_line_cycles * (
        grid.terms * grid.term_bytes % SECTOR_BYTES > 0
    )
    # For one plane of a tile: what the consumers must do in turn, and what each can do beside the others.
    shared = overlapped(products * columns * costs.column_cycles + applied, copied * line)
    shared += tile.block_rows * tile.block_columns * result_bytes * costs.store_cycles_per_byte
    stage = costs.stage_cycles + costs.turning_stage_cycles * grid.turns_patches
    own = costs.plane_cycles + grid.plane_stages * stage + applied
    strips = grid.strips * grid.column_blocks
    block_strips = ceil_div(strips, grid.blocks)
    consumers = min(tile.consumers, block_strips)
    planes = grid.y_size[0] / ceil_div(grid.y_size[0], grid.strip_planes) + grid.taps[0] - 1
    planes = min(planes, grid.arranged(grid.problem.x.shape[2:], 1)[0])  # those of padding are skipped
    waits = grid.plane_stages * costs.latency_cycles / (grid.stages - 1)
    on_chip = (
        block_strips / consumers * planes * overlapped(consumers * shared, overlapped(shared + own, waits))
    )
    again = max(strips * planes * lines * tile.line_bytes - grid.x_bytes, 0) * costs.reread_share
    filter_byte = costs.filter_byte_cycles + costs.filter_line_cycles / tile.line_bytes
    cycle, start = _cycle_seconds(device), costs.start_cycles + grid.filter_bytes * filter_byte
    start += costs.turning_start_cycles * grid.turns_patches
    return overlapped(on_chip * cycle, (bytes_moved + again) / device.bandwidth) + start * cycle


def patch_gradient_seconds(grid: GradientGrid, splits: int, device: Device) -> float:
    costs, kernel, tile = device.gpu_costs.hopper, device.gpu_costs.hopper_patch_gradient, grid.tile
    columns = _columns_with_rows(grid.product_columns, costs)
    products = 64 * grid.row_blocks * columns * math.prod(tile.size) / _PRODUCTS_PER_CYCLE
    copies = sum(grid.box_bytes) * costs.copy_cycles_per_byte
    stage = overlapped(products * kernel.product, copies) + kernel.stage_cycles
    cycles = ceil_div(grid.summed_tiles, splits) * stage
    return _seconds(kernel, math.prod(grid.channel_blocks) * splits, cycles, tile, device)


def prologue_steps(prologue: FusedExpression) -> int:
    """Its work on one value, in plain instructions, with the conversions to and from float32."""
    return instruction_count(prologue.expression.structure) + 2 if prologue else 0


def plain_bytes(result: TensorSpec, runs: Runs, device: Device) -> float:
    """What one result costs to store, as so many bytes of wide stores, where its channels allow those."""
    costs = device.gpu_costs.hopper
    planar_factor = costs.planar_store_factor + costs.split_store_factor * runs.split_stores(result)
    planar_factor += costs.interleaved_store_factor * runs.interleaved
    return result.dtype.itemsize * (planar_factor if is_planar(result) else 1)


def stored_bytes(destination: Destination, device: Device) -> float:
    """The same with all that the kernel does to it."""
    costs, result = device.gpu_costs.hopper, destination.writer.result.spec
    if destination.runs:
        each = plain_bytes(result, destination.runs, device)
    else:
        each = max(result.dtype.itemsize, costs.narrowest_store_bytes / max(destination.vec_size, 2))
    operands = sum(any(each.spec.strides[2:]) for each in destination.writer.epilogue.point_operands)
    others = operands * costs.operand_bytes + (costs.moments_bytes if destination.moments else 0)
    return each * (2 if destination.second else 1) + others


def _columns_with_rows(columns: int, costs: HopperCosts) -> float:
    """With few columns, reading the rows from shared memory takes longer than multiplying them."""
    return max(columns, costs.row_columns + columns / 2)


def _rows_per_tap(shape: StackShape, tile: GemmTile) -> float:
    """Those that one block copies."""
    return (tile.block_rows + shape.halo) / shape.stage_taps / tile.sharers[0]


def _stage_cycles(
    kernel: HopperKernelCosts, shape: StackShape, tile: GemmTile, lines: float, device: Device
) -> float:
    """For one tap. The copies take as long as that many lines of weights, for each half."""
    costs = device.gpu_costs.hopper
    terms = tile.line_bytes / 2 * (2 * shape.halves - 1)
    products = tile.block_rows * _columns_with_rows(tile.block_columns, costs) * terms / _PRODUCTS_PER_CYCLE
    busy = (
        1 if isinstance(tile, StreamKTile) else min(shape.tiles(tile) * tile.cluster / device.processors, 1)
    )
    fetching = (
        lines
        * _line_cycles(shape.tap_bytes, tile, costs)
        * (1 + costs.crowding * busy)
        / (1 + costs.crowding)
    )
    issued = _rows_per_tap(shape, tile) + min(tile.block_columns, shape.columns) / tile.sharers[1]
    copies = shape.halves * overlapped(fetching, issued * costs.issue_cycles)
    promoted = 0 if isinstance(tile, RowsTile) else (shape.halves - 1) * tile.block_rows * tile.block_columns
    return (
        overlapped(products * kernel.product, copies)
        + promoted * costs.promotion_cycles_per_sum
        + kernel.stage_cycles
    )


def _line_cycles(tap_bytes: int, tile: Tile, costs: HopperCosts) -> float:
    ragged_share = (tap_bytes % tile.line_bytes > 0) / ceil_div(tap_bytes, tile.line_bytes)
    extra = ragged_share * costs.ragged_bytes + (tap_bytes % SECTOR_BYTES > 0) * costs.misaligned_bytes
    return (max(tile.line_bytes, costs.shortest_line_bytes) + extra) * costs.copy_cycles_per_byte


def _seconds(kernel: HopperKernelCosts, tiles: int, tile_cycles: float, tile: Tile, device: Device) -> float:
    waves = tiles / (device.processors // tile.cluster)
    waves += kernel.idleness * (math.ceil(waves) - waves)
    cycles = (
        waves * (tile_cycles + kernel.tile_cycles)
        + kernel.start_cycles
        + (tile.cluster - 1) * kernel.cluster_start_cycles
    )
    return cycles * _cycle_seconds(device)


def _cycle_seconds(device: Device) -> float:
    return 2 * _PRODUCTS_PER_CYCLE * device.processors / device.fp16_flops
