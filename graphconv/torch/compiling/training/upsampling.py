"""Nearest-neighbour upsampling by whole factors, in training.

Together with a convolution after it, it is a transposed convolution whose taps are sums of that one's. For a
3 × 3 filter and a factor of 2, both passes then do 4/9 of the products, and no upsampled tensor is stored.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from graphconv.core.problems import axis_entries
from graphconv.torch.compiling import whole_calls
from graphconv.torch.memory_orders import dense_in_order
from graphconv.torch.options import FLOAT_TYPES

_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
_GEOMETRY = {"bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}


def fold_upsampling(graph: fx.Graph) -> None:
    """In a graph of Dynamo's, into each convolution that follows one directly and needs gradients."""
    for node in graph.find_nodes(op="call_function", target=F.interpolate):
        conv = node.next
        if conv.target not in _CONVOLUTIONS or list(node.users) != [conv] or conv.args[:1] != (node,):
            continue
        if len(conv.args) < 2 or not node.args or not all(map(whole_calls.is_plain, (node, conv))):
            continue
        source, weight, result = (_example(each) for each in (node.args[0], conv.args[1], conv))
        given = _GEOMETRY | dict(zip(_GEOMETRY, conv.args[2:], strict=False)) | dict(conv.kwargs)
        factors = _whole_factors(source, _example(node), node.args[1:], node.kwargs)
        cropping = factors and _cropping(weight.shape[2:], given)
        if factors and cropping and result.requires_grad and math.prod(factors) > 1:
            conv.target = _transposed(tuple(factors), cropping, result.dim_order())
            conv.args, conv.kwargs = (node.args[0], conv.args[1], given["bias"]), {}
            graph.erase_node(node)


def call_interpolate(dtype: torch.dtype, input: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    result: Tensor = F.interpolate(input, *arguments, **keywords)
    factors = _whole_factors(input, result, arguments, keywords)
    return result if factors is None else _repeat(input, factors, dtype)


class _Repeat(torch.autograd.Function):
    """Its gradient sums each element's copies."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, factors: Sequence[int], dtype: torch.dtype) -> Tensor:
        ctx.factors, ctx.dtype = factors, input.dtype
        result: Tensor = whole_calls.interpolate(input, None, [*map(float, factors)], "nearest", None, None)
        return result.to(dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        pool = getattr(F, f"avg_pool{len(ctx.factors)}d")
        # PyTorch's CPU has no pooling of 16-bit volumes.
        wide = torch.float32 if gradient.is_cpu and gradient.ndim == 5 else ctx.dtype
        with torch._C._DisableAutocast():
            return (pool(gradient.to(wide), ctx.factors) * math.prod(ctx.factors)).to(ctx.dtype), None, None


_repeat: Callable[..., Tensor] = _Repeat.apply


def _example(node: Any) -> Any:
    return node.meta["example_value"]


def _whole_factors(
    input: Tensor, result: Tensor, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> list[int] | None:
    """Of a call of `F.interpolate`, if all that it does is repeat elements."""
    given = dict(zip(("size", "scale_factor", "mode"), arguments, strict=False)) | dict(keywords)
    is_nearest = given.get("mode", "nearest") in ("nearest", "nearest-exact")
    if not is_nearest or input.dtype not in FLOAT_TYPES or not input.numel():
        return None
    factors: Any = given.get("scale_factor")
    if factors is None:
        factors = [new / old for new, old in zip(result.shape[2:], input.shape[2:], strict=True)]
    factors = axis_entries(factors, input.ndim - 2, "scale_factor")
    is_whole = all(isinstance(factor, int | float) and factor % 1 == 0 for factor in factors)
    return list(map(int, factors)) if is_whole else None


def _cropping(taps: Sequence[Any], given: Mapping[str, Any]) -> tuple[int, ...] | None:
    """The transposed convolution's padding, for a plain convolution with this geometry."""
    padding: list[Any]
    padding, stride, dilation = (
        axis_entries(given[key], len(taps), key) for key in ("padding", "stride", "dilation")
    )
    is_plain = {*stride, *dilation, given["groups"]} == {1}
    if not is_plain or not all(isinstance(each, int) for each in (*taps, *padding)):
        return None
    cropping = tuple(size - 1 - amount for size, amount in zip(taps, padding, strict=True))
    return cropping if min(cropping) >= 0 else None


@functools.cache
def _transposed(
    factors: tuple[int, ...], cropping: tuple[int, ...], order: tuple[int, ...]
) -> Callable[..., Tensor]:
    """Its result's axes lie in that `order`, as the convolution's did."""
    convolve = getattr(F, f"conv_transpose{len(factors)}d")

    def upsampled_convolution(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        taps = weight.float().flip([*range(2, weight.ndim)])
        for later, factor in enumerate(reversed(factors)):
            shifted = (F.pad(taps, [0, 0] * later + [at, factor - 1 - at]) for at in range(factor))
            taps = functools.reduce(torch.add, shifted)
        result: Tensor = convolve(input, taps.transpose(0, 1).to(weight.dtype), bias, factors, cropping)
        return dense_in_order(result, order)

    return upsampled_convolution
