"""Predicted time of staged Winograd's transforms."""

from __future__ import annotations

from typing import TYPE_CHECKING

from graphconv.core.devices import Device
from graphconv.nodes.cost import streaming_seconds

if TYPE_CHECKING:
    from graphconv.nodes.base import Buffer
    from graphconv.nodes.winograd.between import WinogradBetween
    from graphconv.nodes.winograd.input_transform import WinogradInput
    from graphconv.nodes.winograd.output_transform import WinogradOutput
    from graphconv.nodes.winograd.row_input import RowInput


def input_seconds(node: WinogradInput, units: int, device: Device) -> float:
    share = units / node.extent
    extra = 0.0
    if node.transposes:
        extra += _gpu_transposing_seconds(node.tiling.tiles * node.tiling.pieces, node.x, device)
    if node.prologue.changes_values:
        extra += device.gpu_costs.winograd.prologue_passes * node.x.spec.nbytes / device.bandwidth
    return streaming_seconds(node, units, device) + share * extra


def row_input_seconds(node: RowInput, device: Device) -> float:
    costs = device.gpu_costs.winograd
    passes = costs.row_prologue_passes * node.prologue.changes_values + costs.row_gathering_passes * (
        node.vec_size == 1
    )
    return streaming_seconds(node, 1, device) + passes * node.x.spec.nbytes / device.bandwidth


def output_seconds(node: WinogradOutput, units: int, device: Device) -> float:
    share = units / node.extent
    extra = 0.0 if node.y.spec.channels_last else _gpu_transposing_seconds(node.tiling.tiles, node.y, device)
    return streaming_seconds(node, units, device) + share * extra


def between_seconds(node: WinogradBetween, device: Device) -> float:
    apart = sum(stage.seconds(stage.extent, device) for stage in (node.output, node.input))
    return apart - device.gpu_costs.winograd.joining_passes * node.output.y.spec.nbytes / device.bandwidth


def _gpu_transposing_seconds(tiles: int, tensor: Buffer, device: Device) -> float:
    return device.gpu_costs.winograd.tile_transposing_flops * tiles * tensor.spec.shape[1] / device.fp32_flops
