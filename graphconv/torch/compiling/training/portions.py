"""Where a training pass is cut into plans, so that memory is freed as it goes.

A plan holds all its inputs and outputs until it ends, and its workspace for good. One plan for a whole
backward pass would so keep every saved activation beside every gradient. What a forward pass saves stays
anyway, so that pass needs fewer plans, each of which costs the host time.
"""

from typing import Any

from torch import fx

from graphconv.torch.compiling.traced import UnsupportedError, hinted, tensors_of
from graphconv.torch.compiling.training.gradients import CONVOLUTION_GRADIENTS

_PORTIONS = 32
# A smaller plan would cost the host more time than it takes a GPU.
_LEAST_BYTES = 64 << 20
_SHARE_OF_SAVED = 8


def portion_starts(convolutions: list[fx.Node]) -> set[fx.Node]:
    """Those that begin a new plan. Each counts with its input and its result, or their gradients."""
    sizes = (bytes_of(each) for node in convolutions for each in _images(node))
    most, starts, taken = max(sum(sizes) // _PORTIONS, _LEAST_BYTES), set(), 0
    for node in convolutions:
        size = sum(bytes_of(each) // (_SHARE_OF_SAVED if _is_saved(each) else 1) for each in _images(node))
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


def _images(node: fx.Node) -> list[fx.Node]:
    images: Any = node.args[:2] if node.target is CONVOLUTION_GRADIENTS else (node.args[0], node)
    return list(images)


def _is_saved(image: fx.Node) -> bool:
    return any(user.op == "output" for user in image.users)
