"""Predicted time of a step on a GPU."""

from graphconv.devices import Device
from graphconv.nodes.base import Step


def step_seconds(step: Step, device: Device) -> float:
    total = 0.0
    for node in step.nodes:
        rate = device.fp16_flops if node.uses_tensor_cores else device.fp32_flops
        total += step.slices * 3e-6 + max(node.flops / rate, node.bytes_moved / device.bandwidth)
    return total
