"""Predicted time of direct convolution."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from graphconv.core.costs import WordsCosts
from graphconv.core.devices import Device
from graphconv.core.sizes import ceil_div, round_up
from graphconv.nodes.cost import overlapped
from graphconv.nodes.direct.sliding_grid import THREADS, SlidingGrid
from graphconv.nodes.launch import geometry
from graphconv.nodes.launch.launches import SECTOR_BYTES, WARP

if TYPE_CHECKING:
    from graphconv.nodes.direct.direct import DirectNode, VecSizes
    from graphconv.nodes.direct.grouped import GroupedGrid
    from graphconv.nodes.direct.stem import StemGrid
    from graphconv.nodes.direct.words import Grid

_LINE_BYTES = 128
_MERGED_LINES = 10
_PRODUCT_FLOPS = 2 * 16 * 8 * 16  # of 16 bits. One of TF32 takes as long.


def conv_seconds(node: DirectNode, vec_size: VecSizes, device: Device) -> float:
    steps = geometry.most_taps(node.problem) * geometry.group_channels(node.problem)[0] / vec_size.terms
    costs = device.gpu_costs.direct
    instructions = _instructions(vec_size, device) + costs.result_instructions / (
        vec_size.out * vec_size.terms * steps
    )
    slowdown = costs.integer_factor if node.problem.is_integer else 1
    return _direct_seconds(node, slowdown * instructions, steps, device)


def weight_gradient_seconds(
    node: DirectNode, vec_size: VecSizes, points_per_step: int, device: Device
) -> float:
    problem = node.problem
    slowdown = 1 if problem.x.channels_last else device.gpu_costs.direct.channels_first_factor
    steps = problem.y.size / problem.y.shape[1] / node.writer.splits / points_per_step
    stores = device.gpu_costs.direct.weight_instructions / max(steps * points_per_step, 1)
    seconds = _direct_seconds(node, slowdown * _instructions(vec_size, device) + stores, steps, device)
    # Neighbouring threads have neighbouring output channels, as only partial results do.
    scattered = problem.w.size * (node.writer.splits == 1) / device.processors
    return seconds + scattered * device.gpu_costs.streaming.scattered_store_seconds


def with_traffic(node: DirectNode, on_chip_seconds: float, device: Device) -> float:
    return math.hypot(on_chip_seconds, node.bytes_moved / device.bandwidth)


def sliding_seconds(grid: SlidingGrid, bytes_moved: int, device: Device) -> float:
    """Its instructions, its traffic with memory, and the cache lines that its warps' stores spread over."""
    costs, problem, tile = device.gpu_costs.sliding, grid.problem, grid.tile
    source, turns = problem.sources[0], math.prod(problem.filter_shape[:-1]) // grid.tap_rows
    loads, weights = turns * grid.source_rows * grid.row_loads, turns * grid.tap_rows * grid.taps
    stores = grid.sums // (grid.result_run * grid.result_vec_size)
    stored = grid.result_run * grid.result_vec_size * problem.result.dtype.itemsize
    conflicts = max(math.gcd(tile.points * problem.result.dtype.itemsize, _LINE_BYTES) / max(stored, 4), 1)
    instructions = (
        costs.product_instructions * turns * grid.products
        + costs.load_instructions * (loads + weights)
        + costs.store_instructions * stores
        + costs.start_instructions
        + tile.staged * (costs.staging_instructions + costs.staged_store_instructions * stores * conflicts)
    )
    threads = round_up(grid.blocks, device.processors) * THREADS
    resident = min(grid.resident_blocks, ceil_div(grid.blocks, device.processors))
    issuing = 2 * instructions * threads / device.fp32_flops * (1 + costs.stalled_blocks / resident)

    # Sectors that a store leaves unfilled are slow, unless the next ones fill them while they are cached.
    lines = grid.spread(_LINE_BYTES)
    unfilled = max(grid.spread(SECTOR_BYTES) - WARP * stored / SECTOR_BYTES, 0)
    store_seconds = costs.line_seconds * lines + costs.sector_seconds * unfilled
    if tile.rows == 1 and stored >= 4 and lines <= _MERGED_LINES:
        store_seconds *= min(bytes_moved / device.cache_bytes, 1) ** 2
    storing = 0 if tile.staged else threads / WARP / device.processors * stores * store_seconds
    # Channels-last, the threads that share columns are far apart, and each takes them from L2.
    halo = (grid.window / (tile.points * problem.stride[-1]) - 1) * source.nbytes * source.channels_last
    moving = (costs.traffic * bytes_moved + costs.halo_traffic * halo) / device.bandwidth
    return overlapped(overlapped(issuing, storing), moving)


def stem_seconds(grid: StemGrid, bytes_moved: int, device: Device) -> float:
    """Its products and its accesses of shared memory hinder each other, and both overlap with its traffic."""
    costs = device.gpu_costs.stem
    warps = round_up(grid.tiles, device.processors) * grid.threads / WARP
    steps = grid.passes * grid.steps
    products = warps * steps * grid.columns // 4 * (3 if grid.is_split else 1)
    accesses = (
        steps * (costs.gather_accesses * _conflicts(grid) + grid.columns // 4 * (1 + grid.is_split))
        + costs.load_accesses * grid.thread_loads
        + costs.store_accesses * grid.passes * grid.columns / (grid.result_vec_size * grid.result_run)
    )
    filters = costs.filter_accesses * grid.blocks * steps * grid.columns / 4
    return _words_seconds(grid, costs, products, warps * accesses + filters, bytes_moved, device)


def _conflicts(grid: StemGrid) -> float:
    """A warp gathers from 8 points of a patch at once, and they may span more words than there are banks."""
    return max(8 * grid.result_run * grid.stride[2] / WARP, 1)


def _words_seconds(
    grid: Grid, costs: WordsCosts, products: float, accesses: float, bytes_moved: float, device: Device
) -> float:
    multiplying = costs.product * products * _PRODUCT_FLOPS / device.fp16_flops
    accessing = costs.access_seconds * accesses / device.processors
    resident = min(grid.resident_blocks, ceil_div(grid.blocks, device.processors))
    on_chip = math.hypot(multiplying, accessing) * (1 + costs.stalled_blocks / resident)
    moved = costs.traffic * bytes_moved
    if not (y := grid.problem.y).channels_last:
        # A tile's rows are short runs of bytes, whose first and last sectors it may share with others.
        row_bytes, tile_bytes = y.shape[-1] * y.dtype.itemsize, grid.tile.block_width * y.dtype.itemsize
        runs = ceil_div(row_bytes, tile_bytes)
        shared = (runs - 0.5) * (1 - math.gcd(row_bytes, tile_bytes, SECTOR_BYTES) / SECTOR_BYTES)
        uncached = min(bytes_moved / device.cache_bytes, 1)
        moved += (
            y.nbytes / row_bytes * uncached * (costs.run_bytes * runs + costs.shared_sector_bytes * shared)
        )
    return costs.start_seconds + overlapped(on_chip, moved / device.bandwidth)


def grouped_seconds(grid: GroupedGrid, bytes_moved: float, device: Device) -> float:
    costs, problem, tile = device.gpu_costs.grouped, grid.problem, grid.tile
    warps = round_up(grid.blocks, device.processors) * grid.threads / WARP
    products = grid.points / 16 * problem.filter_shape[0] * grid.row_chunks / 2 * (3 if grid.is_split else 1)
    rows = grid.patch_height * tile.block_width / 16 + (tile.block_width == 8) * problem.filter_shape[0] / 2
    chunks = grid.patch_height * grid.patch_width * problem.x.dtype.itemsize / 2 / WARP
    accesses = (
        2 * rows * grid.row_chunks
        + chunks * (costs.load_accesses + costs.gather_accesses * (not grid.copies_chunks) / grid.run)
        + costs.store_accesses * grid.points / 4 / (grid.result_vec_size * grid.result_run)
        + costs.filter_accesses * problem.filter_shape[0] * grid.row_chunks
    )
    if problem.y.channels_last:  # each point of a block is a run
        bytes_moved += costs.run_bytes * grid.blocks * grid.points
    return _words_seconds(grid, costs, warps * products, warps * accesses, bytes_moved, device)


def _instructions(vec_size: VecSizes, device: Device) -> float:
    """Loads, conversions and indexing come on top of each product, and wide vectors spread them over more."""
    costs = device.gpu_costs.direct
    return (
        costs.product_instructions
        + costs.input_instructions / vec_size.out
        + costs.index_instructions / (vec_size.out * vec_size.terms)
        + costs.depthwise_instructions * vec_size.depthwise * (1 - 1 / vec_size.out)
    )


def _direct_seconds(node: DirectNode, instructions: float, steps: float, device: Device) -> float:
    """A thread waits for a load in each of its `steps`."""
    arithmetic = instructions * node.flops / device.fp32_flops
    return with_traffic(node, max(arithmetic, steps * device.gpu_costs.direct.load_seconds), device)
