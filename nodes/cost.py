"""Predicted time: of a node that only streams its data, and of a step.

The rates come from the device, and its fitted constants say what the rates leave unexplained. Each family of
nodes has a `cost` module of its own. On the CPU a node is given a device of just the threads that its step
keeps busy, and predicts the time of one of them.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import TYPE_CHECKING

from graphconv.core.devices import Device
from graphconv.core.sizes import ceil_div

if TYPE_CHECKING:
    from graphconv.nodes.base import Node, Step


def streaming_seconds(node: Node, units: int, device: Device) -> float:
    """The roofline. A GPU overlaps arithmetic with memory traffic, and a CPU thread does them in turn."""
    if device.is_gpu:
        whole = device.roofline_seconds(node.flops, node.bytes_moved, tensor_cores=node.uses_tensor_cores)
        whole /= device.gpu_costs.streaming.efficiency
    else:
        whole = node.flops / thread_flops(device) + node.bytes_moved / thread_bandwidth(device)
    return whole * units / node.extent


def step_seconds(step: Step, device: Device) -> float:
    if device.is_gpu:
        launch = device.gpu_costs.streaming.launch_seconds
        return step.slices * sum(launch + node.seconds(step.slice_length, device) for node in step.nodes)
    call, busy = device.cpu_costs.threads.call_seconds, busy_threads(device, step.workers)
    one_slice = sum(node.seconds(step.slice_length, busy) + call for node in step.nodes)
    # Workers take slices in rounds, so the last round costs as much as a full one.
    return ceil_div(step.slices, step.workers) * one_slice + waking_seconds(step.workers, device)


def shared_step(node: Node, device: Device, most_threads: int | None = None) -> Step:
    """One node, on as many of the CPU's threads as are worth waking for it."""
    from graphconv.nodes.base import Step  # which imports this module

    threads = 1 if device.is_gpu else useful_threads(node.seconds(node.extent, device), device)
    return Step.whole(node, min(threads, most_threads or threads))


def overlapped(first: float, second: float) -> float:
    """Two things that go on at once, and still hinder each other where they take about as long."""
    return math.cbrt(first**3 + second**3)


def waking_seconds(workers: int, device: Device) -> float:
    return device.cpu_costs.threads.wake_seconds if workers > 1 else 0.0


def useful_threads(one_thread_seconds: float, device: Device) -> int:
    """A thread is woken only for twice as much work as waking it takes."""
    worth_waking = int(one_thread_seconds / (2 * device.cpu_costs.threads.wake_seconds))
    return max(1, min(device.processors, worth_waking))


def thread_flops(device: Device) -> float:
    return device.fp32_flops / device.processors


def thread_bandwidth(device: Device) -> float:
    return device.bandwidth / device.processors


@functools.lru_cache(maxsize=32)
def busy_threads(device: Device, workers: int) -> Device:
    share = workers / device.processors
    return replace(
        device,
        processors=workers,
        bandwidth=device.bandwidth * share,
        fp32_flops=device.fp32_flops * share,
        fp16_flops=device.fp16_flops * share,
    )
