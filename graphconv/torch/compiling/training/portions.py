"""Where a training pass is cut into plans, so that memory is freed as it goes.

A plan holds all its inputs and outputs until it ends, and its workspace for good. One plan for a whole
backward pass would so keep every saved activation beside every gradient.
"""

from typing import Any

from torch import fx

from graphconv.torch.compiling.traced import UnsupportedError, hinted, tensors_of
from graphconv.torch.compiling.training.gradients import CONVOLUTION_GRADIENTS

_PORTIONS = 32
# A smaller plan would cost the host more time than it takes a GPU.
_LEAST_BYTES = 64 << 20


def portion_starts(convolutions: list[fx.Node]) -> set[fx.Node]:
    """Those that begin a new plan. Each counts with its input and its result, or their gradients."""
    sizes = {node: _image_bytes(node) for node in convolutions}
    most, starts, taken = max(sum(sizes.values()) // _PORTIONS, _LEAST_BYTES), set(), 0
    for node, size in sizes.items():
        if taken and taken + size > most:
            starts.add(node)
            taken = 0
        taken += size
    return starts


def bytes_of(node: fx.Node) -> int:
    """At the traced sizes. One that depends on the data counts as nothing."""
    try:
        return sum(hinted(tensor).nbytes for tensor in tensors_of(node))
    except UnsupportedError:
        return 0


def _image_bytes(node: fx.Node) -> int:
    images: Any = node.args[:2] if node.target is CONVOLUTION_GRADIENTS else (node.args[0], node)
    return sum(map(bytes_of, images))
