"""What PyTorch decomposes for training, besides what it does for inference."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from graphconv.torch.compiling.traced import aten


def training_decompositions() -> dict[Any, Callable[..., Any]]:
    import torch._inductor.lowering  # noqa: F401  # which the poolings' decompositions ask
    from torch._inductor.decomposition import select_decomp_table

    # Inductor's forms of these save a byte for each index, and not eight.
    pools = aten.max_pool2d_with_indices.default, aten.max_pool3d_with_indices.default
    table: dict[Any, Callable[..., Any]] = {pool: select_decomp_table()[pool] for pool in pools}
    return table | {aten.convolution_backward.default: _convolution_gradients, aten.sum.dim_IntList: _sum}


def _convolution_gradients(gradient: Tensor, *arguments: Any) -> Any:
    """The bias's gradient begins with each sample's sums, which a shortcut or a time step may need too."""
    *others, (needs_input, needs_weight, needs_bias) = arguments
    if not needs_bias:
        return NotImplemented
    sums = gradient.sum([*range(2, gradient.ndim)], keepdim=True, dtype=_wide(gradient))
    of_input, of_weight, _ = aten.convolution_backward(gradient, *others, [needs_input, needs_weight, False])
    return of_input, of_weight, sums.sum(0).flatten().to(gradient.dtype)


def _sum(input: Tensor, dim: Sequence[int] | None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    """In that same form, so that PyTorch finds the two to be one."""
    if dtype is not None or not input.is_floating_point():
        return NotImplemented
    return aten.sum.dim_IntList(input, dim, keepdim, dtype=_wide(input)).to(input.dtype)


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
