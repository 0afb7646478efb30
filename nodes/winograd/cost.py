"""Predicted time of staged Winograd's transforms."""

from __future__ import annotations

from typing import TYPE_CHECKING

from graphconv.core.devices import Device
from graphconv.core.sizes import round_up
from graphconv.nodes.cost import overlapped, streaming_seconds
from graphconv.nodes.launch.launches import WARP

if TYPE_CHECKING:
    from graphconv.nodes.winograd.between import WinogradBetween
    from graphconv.nodes.winograd.input_transform import WinogradInput
    from graphconv.nodes.winograd.output_transform import WinogradOutput
    from graphconv.nodes.winograd.row_input import RowInput
    from graphconv.nodes.winograd.stage import WinogradStage


def input_seconds(node: WinogradInput, units: int, device: Device) -> float:
    share = units / node.extent
    extra = 0.0
    if node.transposes:
        costs, tiles = device.gpu_costs.winograd, node.tiling.tiles * node.tiling.pieces
        loads = (
            tiles * (node.tiling.positions + costs.transposing_tile_loads) / node.transposing_blocks.resident
        )
        extra += _transposing_seconds(loads * costs.transposing_load_flops, node.columns, device)
    if node.prologue.changes_values:
        extra += device.gpu_costs.winograd.prologue_passes * node.x.spec.nbytes / device.bandwidth
    threads = 0 if node.transposes else units * node.pieces * round_up(node.columns // node.vec_size, WARP)
    return _transform_seconds(node, units, threads, device) + share * extra


def row_input_seconds(node: RowInput, device: Device) -> float:
    costs = device.gpu_costs.winograd
    passes = costs.row_prologue_passes * node.prologue.changes_values + costs.row_gathering_passes * (
        node.vec_size == 1
    )
    return streaming_seconds(node, 1, device) + passes * node.x.spec.nbytes / device.bandwidth


def output_seconds(node: WinogradOutput, units: int, device: Device) -> float:
    share = units / node.extent
    extra = 0.0
    if not node.y.spec.channels_last:
        stores = node.tiling.tiles * node.tiling.tile_outputs // node.run
        extra = _transposing_seconds(
            stores * device.gpu_costs.winograd.transposing_store_flops, node.y.spec.shape[1], device
        )
    _, groups, _, columns = node.m.spec.shape
    threads = units * round_up(groups * columns // node.vec_size, WARP) if node.y.spec.channels_last else 0
    return _transform_seconds(node, units, threads, device) + share * extra


def filter_seconds(node: WinogradStage, units: int, device: Device, chunks: int = 1) -> float:
    costs = device.gpu_costs.winograd
    return overlapped(
        streaming_seconds(node, units, device) * costs.filter_slowness, (chunks - 1) * costs.chunk_seconds
    )


def between_seconds(node: WinogradBetween, device: Device) -> float:
    apart = sum(stage.seconds(stage.extent, device) for stage in (node.output, node.input))
    return apart - device.gpu_costs.winograd.joining_passes * node.output.y.spec.nbytes / device.bandwidth


def _transform_seconds(node: WinogradStage, units: int, threads: int, device: Device) -> float:
    """A tile takes whole warps, so few channels or positions leave it bound by instructions.

    The threads of a kernel that transposes are not counted.
    """
    costs = device.gpu_costs.winograd
    flops = threads * (costs.thread_flops + node.tiling.positions * costs.position_flops)
    latency = node.tiling.positions * costs.position_seconds + (threads == 0) * costs.transposing_seconds
    return overlapped(overlapped(streaming_seconds(node, units, device), flops / device.fp32_flops), latency)


def _transposing_seconds(channel_flops: float, channels: int, device: Device) -> float:
    return channel_flops * round_up(channels, 2 * WARP) / device.fp32_flops
