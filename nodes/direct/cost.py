"""Predicted time of direct convolution."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from graphconv.core.devices import Device
from graphconv.core.problems import ConvProblem
from graphconv.core.sizes import round_up
from graphconv.nodes.cost import overlapped
from graphconv.nodes.launch import geometry

if TYPE_CHECKING:
    from graphconv.nodes.direct.direct import DirectNode, VecSizes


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
    return _direct_seconds(node, slowdown * _instructions(vec_size, device), steps, device)


def with_traffic(node: DirectNode, on_chip_seconds: float, device: Device) -> float:
    return math.hypot(on_chip_seconds, node.bytes_moved / device.bandwidth)


def sliding_seconds(
    problem: ConvProblem, device: Device, *, points: int, vec_size: int, threads: int, block_threads: int
) -> float:
    """Counted from the kernel's instructions, in rounds of one block to a multiprocessor."""
    costs = device.gpu_costs.direct
    *slower, taps = problem.filter_shape
    rows = math.prod(slower)
    per_load = costs.sliding_load_instructions + (vec_size if problem.sources[0].dtype.itemsize == 2 else 0)
    point_bytes = problem.groups * problem.sources[0].dtype.itemsize
    scattering = overlapped(1, costs.sliding_scattered_bytes / point_bytes)
    per_load *= scattering
    instructions = rows * (
        points * taps * vec_size + ((points - 1) * problem.stride[-1] + 2 * taps) * per_load
    )
    instructions += points * costs.sliding_point_instructions * scattering + costs.sliding_start_instructions
    threads = round_up(threads, block_threads * device.processors)
    return math.hypot(2 * instructions * threads / device.fp32_flops, rows * costs.load_seconds)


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
