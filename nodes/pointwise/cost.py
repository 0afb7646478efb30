"""Predicted time of elementwise work."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from graphconv.core.devices import Device
from graphconv.nodes.cost import streaming_seconds, thread_flops

if TYPE_CHECKING:
    from graphconv.nodes.base import Node

_VECTOR_VALUES = 16


def elementwise_seconds(node: Node, inner_strides: Sequence[int], units: int, device: Device) -> float:
    """Units are values. `inner_strides` are the tensors' strides along the axis that is walked fastest."""
    if not device.is_gpu and set(inner_strides) - {0, 1}:
        return units * device.cpu_costs.values.gather_seconds
    if (
        not device.is_gpu
        and node.bytes_moved <= 2 * device.processors * device.cpu_costs.caches.private_bytes
    ):
        # The node before has left its source in the cores' own caches.
        vectors = units * len(inner_strides) / _VECTOR_VALUES
        return (
            vectors * device.cpu_costs.values.vector_seconds
            + node.flops / thread_flops(device) * units / node.extent
        )
    seconds = streaming_seconds(node, units, device)
    if device.is_gpu and max(map(abs, inner_strides)) > 1:
        seconds += units * device.gpu_costs.streaming.value_transposing_flops / device.fp32_flops
    return seconds
