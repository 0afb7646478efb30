"""Predicted time of a step on the CPU."""

from graphconv.devices import Device
from graphconv.nodes.base import Step


def step_seconds(step: Step, device: Device) -> float:
    seconds = sum(node.flops / device.fp32_flops + node.bytes_moved / device.bandwidth for node in step.nodes)
    return seconds * (8 if any(node.uses_tensor_cores for node in step.nodes) else 1)
