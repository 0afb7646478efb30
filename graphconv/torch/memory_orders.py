"""The strides that PyTorch gives a convolution's result and gradients. A model's `view` relies on them."""

from collections.abc import Sequence

import torch
from torch import Tensor


def suggests_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """As `Tensor::suggest_memory_format`, which reads the strides of axes of one element too.

    So a permuted (H, W, C) image is not channels-last once it is unsqueezed: its batch's stride is too small.
    """
    if not 0 < strides[1] <= strides[-1]:
        return False
    least = 0
    for axis in (1, *range(len(shape) - 1, 1, -1)):
        if strides[axis] < least:
            return False
        least = strides[axis] * shape[axis]
    return strides[0] >= least > strides[1]


def result_is_channels_last(first: Tensor, second: Tensor) -> bool:
    """If either operand is. PyTorch computes a 1-D convolution in 2-D, on its input made contiguous."""
    if first.ndim == 3:
        either = _row_is_channels_last(second) or (_row_is_channels_last(first) and first.is_contiguous())
    else:
        either = suggests_channels_last(first.shape, first.stride()) or suggests_channels_last(
            second.shape, second.stride()
        )
    return either and first.numel() != 0 and not first.is_meta


def still_shows_channels_last(tensor: Tensor) -> bool:
    """After `contiguous(memory_format=channels_last)`, which leaves the strides of axes of one element.

    PyTorch's gradients on a GPU read the order again from what that call returns.
    """
    tensor = tensor.unsqueeze(2) if tensor.ndim == 3 else tensor
    is_dense = tensor.movedim(1, -1).is_contiguous()
    strides = tensor.stride() if is_dense else dense_strides(tensor.shape, True)
    return suggests_channels_last(tensor.shape, strides)


def host_keeps_channels_last(
    input: Tensor, weight: Tensor, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int],
    transposed: bool, groups: int,
) -> bool:  # fmt: skip
    """Only some of PyTorch's kernels for volumes on the CPU do. It picks one by size, type and threads."""
    internals = vars(torch._C)
    try:
        kernel = internals["_select_conv_backend"](
            input, weight, None, stride, padding, dilation, transposed, [0] * len(stride), groups
        )
    except RuntimeError:  # the operands do not fit each other, which the graph will say in its own words
        return False
    order: torch.memory_format = internals["_conv_determine_backend_memory_format"](input, weight, kernel)
    return order != torch.contiguous_format


def dense_strides(shape: Sequence[int], channels_last: bool) -> tuple[int, ...]:
    fastest_first = [*range(len(shape) - 1, 1, -1)]
    fastest_first.insert(0 if channels_last else len(shape), 1)
    strides, step = [0] * len(shape), 1
    for axis in fastest_first:
        strides[axis] = step
        step *= shape[axis] or 1
    return step, *strides[1:]


def laid_out(tensor: Tensor, channels_last: bool) -> Tensor:
    """With that order's own strides, even on axes of one element, from which the next layer reads it."""
    strides = dense_strides(tensor.shape, channels_last)
    if tensor.stride() == strides:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def dense_in_order(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """`order` has the axes from the slowest to the fastest. Unlike `laid_out`, Inductor can fuse it."""
    return tensor.permute([*order]).contiguous().permute([*map(list(order).index, range(len(order)))])


def _row_is_channels_last(tensor: Tensor) -> bool:
    (count, channels, length), (outer, inner, step) = tensor.shape, tensor.stride()
    return suggests_channels_last((count, channels, 1, length), (outer, inner, length * step, step))
