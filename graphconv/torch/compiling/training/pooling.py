"""The gradient of max pooling, in a form that Inductor turns into plain loads.

Its own form works out, for each element, the 64-bit index that each window chose. Here an element knows its
tap in each window from its place alone, and compares that with the window's byte.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from graphconv.core.sizes import ceil_div
from graphconv.torch.compiling.traced import aten, example_of, is_fixed, operator_name
from graphconv.torch.compiling.whole_calls import whole_operator
from graphconv.torch.memory_orders import dense_in_order

_GRADIENTS = (aten.max_pool2d_with_indices_backward.default, aten.max_pool3d_with_indices_backward.default)
# Of the windows that cover one element. Each is a term of the sum.
_MOST_WINDOWS = 8


@whole_operator(
    "Tensor gradient, Tensor taps, int[] kernel, int[] size, int[] stride, int[] padding, int[] order"
)
def max_pool_gradient(
    gradient: Tensor, taps: Tensor, kernel: Sequence[int], size: Sequence[int], stride: Sequence[int],
    padding: Sequence[int], order: Sequence[int],
) -> Tensor:  # fmt: skip
    """`taps` has the place of each window's maximum, counted row by row. The result's axes lie in `order`."""

    def spread(windows: Tensor, back: Sequence[int]) -> Tensor:
        """For each element, the window that lies so many `back` from the last that begins before it."""
        for axis, (length, step, before, count) in enumerate(
            zip(size, stride, padding, back, strict=True), 2
        ):
            beyond = ceil_div(before + length, step) - count - windows.shape[axis]
            windows = F.pad(windows, [0, 0] * (windows.ndim - 1 - axis) + [count, max(beyond, 0)])
            shape = [*windows.shape[: axis + 1], step, *windows.shape[axis + 1 :]]
            windows = windows.unsqueeze(axis + 1).expand(shape).flatten(axis, axis + 1)
            windows = windows.narrow(axis, before, length)
        return windows

    terms = []
    for back in itertools.product(*map(range, map(ceil_div, kernel, stride))):
        own: Any = 0
        for axis, (length, step, before, count) in enumerate(zip(size, stride, padding, back, strict=True)):
            places = torch.arange(before, before + length, dtype=torch.int32, device=gradient.device)
            tap = places % step + step * count
            tap = torch.where(tap < kernel[axis], tap, math.prod(kernel))  # which no window has
            own = own * kernel[axis] + tap.view(-1, *[1] * (len(size) - 1 - axis))
        terms.append(torch.where(spread(taps, back) == own, spread(gradient, back).float(), 0))
    total = functools.reduce(torch.add, terms).to(gradient.dtype)
    return dense_in_order(total, order)


def compare_taps(graph: fx.Graph) -> None:
    """In the joint graph, wherever the forward pass keeps a byte for each window."""
    for node in list(graph.nodes):
        if node.target not in _GRADIENTS or not is_fixed(result := example_of(node)):
            continue
        gradient, *_, indices = node.args
        if operator_name(indices) != "_low_memory_max_pool_offsets_to_indices":
            continue
        taps, kernel, size, stride, padding, dilation = indices.args
        is_plain = result.ndim == len(kernel) + 2 and set(dilation) == {1} and result.itemsize <= 4
        if is_plain and math.prod(map(ceil_div, kernel, stride)) <= _MOST_WINDOWS:
            node.target = max_pool_gradient
            node.args = gradient, taps, kernel, size, stride, padding, result.dim_order()
