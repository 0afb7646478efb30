"""Predicted time of the CPU's routines, on one thread."""

import math

from graphconv.core.devices import Device
from graphconv.core.sizes import ceil_div
from graphconv.core.tensors import TensorSpec
from graphconv.nodes.cost import thread_bandwidth, thread_flops
from graphconv.nodes.cpu.layout import LANES, WIDEST_PANEL

# The rows that a product takes at once, as a rule.
_BLOCK_ROWS = 6
# What it costs a matrix unit to store a block, and to shape its registers.
_STORING_STEPS, _SHAPING_CALLS = 2, 10


def product_seconds(
    device: Device, *, rows: int, taps: float, depth: int, columns: int, lanewise: bool = False
) -> float:
    """With its operands in cache. `columns` are the padded ones."""
    costs, panels = device.cpu_costs.products, ceil_div(columns, WIDEST_PANEL)
    width = max(columns, LANES // 2) + panels * costs.row_columns
    height = (
        rows + costs.idle_rows * ceil_div(rows, _BLOCK_ROWS) * (_BLOCK_ROWS / min(rows, _BLOCK_ROWS)) ** 2
    )
    terms = taps * (depth * (costs.lanewise_factor if lanewise else 1) + costs.tap_terms) + costs.start_terms
    return 2 * height * width * terms / thread_flops(device) + costs.call_seconds


def has_matrix_unit(device: Device) -> bool:
    """Vectors of pairs are at most twice as fast as those of float32."""
    return device.fp16_flops > 4 * device.fp32_flops


def matrix_seconds(device: Device, *, lines: float, length: float, steps: float, columns: int) -> float:
    """On a matrix unit, for lines of rows. A short strip takes as long as a full one, to load B."""
    strips, runs = lines * math.ceil(length / LANES), ceil_div(columns, LANES)
    # A strip or a run without a partner loads as much as two would.
    blocks = (strips + (strips < 2) / 2) * (runs + runs % 2 / 2)
    flops = blocks * (steps + _STORING_STEPS) * 4 * LANES**3
    return (
        flops * device.processors / device.fp16_flops
        + _SHAPING_CALLS * device.cpu_costs.products.call_seconds
    )


def box_seconds(device: Device, *, lines: float, points: float, channels: int, is_dense: bool) -> float:
    """To move a box between a tile and a tensor, whose channels may lie densely."""
    costs = device.cpu_costs.values
    per_point = ceil_div(channels, LANES) * costs.vector_seconds
    if not is_dense:
        per_point += max(channels, LANES // 2) * costs.transposing_seconds
    return lines * costs.line_seconds + points * per_point


def has_dense_channels(tensor: TensorSpec) -> bool:
    return tensor.strides[1] == 1 or tensor.shape[1] == 1


def fetch_seconds(device: Device, size: float, working_set: float, copies: int = 1) -> float:
    """To read so many bytes of a working set, from wherever that fits. The core's own cache is free.

    With `copies`, so many threads have such a working set each.
    """
    costs, working_set = device.cpu_costs.caches, max(working_set, 1)
    last_level = max(costs.shared_bytes, device.processors * device.cache_bytes)
    beyond_private = max(0.0, 1 - costs.private_bytes / working_set)
    beyond_shared = min(max(0.0, 1 - last_level / (copies * working_set)), beyond_private)
    from_shared = (beyond_private - beyond_shared) / costs.shared_bytes_per_second
    return size * (from_shared + beyond_shared / thread_bandwidth(device))
