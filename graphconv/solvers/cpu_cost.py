"""Predicted time of a step on the CPU.

The rates come from the device. The constants below are what the rates leave unexplained, fitted on an
AVX2 core with OpenBLAS, over 3 to 512 channels and tiles of 2×2 to 6×6.
"""

import math

from graphconv.devices import Device
from graphconv.nodes.base import Node, Step
from graphconv.nodes.batched_gemm import BatchedGemm
from graphconv.nodes.cpu.layout import FLOAT_BYTES, LANES
from graphconv.nodes.range_scan import RangeScan
from graphconv.nodes.winograd_filter import WinogradFilter
from graphconv.nodes.winograd_input import WinogradInput
from graphconv.nodes.winograd_output import WinogradOutput
from graphconv.sizes import ceil_div, round_up

# Handing work to another thread, and waiting for it to end.
WAKE_SECONDS = 100e-6
# Python's part in one call of a node. It holds the GIL, so threads cannot share it.
_CALL_SECONDS = 12e-6
# A transform's loads and stores, for each value of V, U or M.
_TRANSFORM_SECONDS = 0.25e-9
# The BLAS repacks both operands and clears the product on every call. For each value, and each matrix:
_TILE_PACKING_SECONDS = 0.23e-9
_FILTER_PACKING_SECONDS = 0.34e-9
_MATRIX_SECONDS = 70e-9
# Scanning, scaling or rounding one value of an fp16 domain. These passes come on top of all the fp32 work.
_SCALAR_SECONDS = 2e-9


def step_seconds(step: Step, device: Device) -> float:
    """Workers take slices in rounds, so the last round costs as much as a full one."""
    core = _Core(device, step.workers)
    one_slice = sum(core.seconds(node, step.slice_length) + _CALL_SECONDS for node in step.nodes)
    in_python = step.slices * len(step.nodes) * _CALL_SECONDS
    waking = WAKE_SECONDS if step.workers > 1 else 0.0
    return max(ceil_div(step.slices, step.workers) * one_slice, in_python) + waking


def rough_seconds(device: Device, *, rows: int, matrices: int, depth: int, columns: int) -> float:
    """One thread's time for the GEMM and the transforms around it, before there are nodes to ask."""
    for_filters = 2 * rows * device.processors / device.fp32_flops + _FILTER_PACKING_SECONDS
    for_tiles = _TILE_PACKING_SECONDS + 2 * _TRANSFORM_SECONDS
    return matrices * (depth * columns * for_filters + rows * (depth + columns) * for_tiles)


class _Core:
    """One of `workers` busy threads."""

    def __init__(self, device: Device, workers: int) -> None:
        self._flops = device.fp32_flops / device.processors
        self._bandwidth = device.bandwidth / device.processors
        self._cache_bytes = device.cache_bytes
        self._workers = workers

    def seconds(self, node: Node, units: int) -> float:
        share = units / node.extent
        if isinstance(node, BatchedGemm):
            return self._gemm_seconds(node, units)
        if isinstance(node, WinogradInput | WinogradOutput | WinogradFilter):
            return share * self._transform_seconds(node)
        if isinstance(node, RangeScan):
            return share * node.x.spec.size * _SCALAR_SECONDS
        return share * (node.flops / self._flops + node.bytes_moved / self._bandwidth)

    def _gemm_seconds(self, node: BatchedGemm, units: int) -> float:
        matrices, rows = (units, node.rows) if node.by_matrix else (node.matrices, units)
        tile_values = matrices * rows * (node.depth + node.columns)
        filter_values = matrices * node.depth * node.columns
        seconds = 2 * rows * filter_values / self._flops + matrices * _MATRIX_SECONDS
        # Shared by matrix, V comes from other cores and M goes to them, which is as slow as memory.
        in_transit = math.inf if node.by_matrix else node.v.size + node.m.size
        seconds += tile_values * (_TILE_PACKING_SECONDS + self._spill_seconds(in_transit))
        seconds += filter_values * (_FILTER_PACKING_SECONDS + self._spill_seconds(node.u.size))
        if node.uses_tensor_cores:
            widening = (tile_values + filter_values) * _TRANSFORM_SECONDS
            seconds += widening + matrices / node.u.spec.shape[1] * 2 * _CALL_SECONDS
        return seconds

    def _transform_seconds(self, node: WinogradInput | WinogradOutput | WinogradFilter) -> float:
        """Over the whole extent."""
        if isinstance(node, WinogradFilter):
            channels, tiles, held_bytes = (
                node.u.spec.shape[2],
                node.w.spec.shape[1] * node.u.spec.shape[1],
                node.u.size,
            )
        else:
            tensor, held = (node.x, node.v) if isinstance(node, WinogradInput) else (node.y, node.m)
            # The other of V and M is taken to be as large.
            channels, tiles, held_bytes = tensor.spec.shape[1], node.tiling.tiles, 2 * held.size
        values = tiles * node.tiling.positions * channels
        per_value = self._spill_seconds(held_bytes)
        if node.domain.is_scaled:
            per_value += _SCALAR_SECONDS
        in_vectors = node.flops / self._flops + values * _TRANSFORM_SECONDS
        return in_vectors * round_up(channels, LANES) / channels + values * per_value

    def _spill_seconds(self, working_set: float) -> float:
        """For each value of a working set that all workers share. What the cache holds of it is free."""
        missed = max(0.0, 1 - self._workers * self._cache_bytes / working_set)
        return missed * FLOAT_BYTES / self._bandwidth
