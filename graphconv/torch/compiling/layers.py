"""Converters of the operators that layers are made of: convolutions, products, norms and resampling."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from graphconv.graph.keeping import offer_kept
from graphconv.ir.operations import Value
from graphconv.torch.compiling import whole_calls
from graphconv.torch.compiling.traced import aten, example_of, is_fixed, require
from graphconv.torch.compiling.translation import CONVERTERS, Converter, Translation, converts
from graphconv.torch.functional import make_settings
from graphconv.torch.operators import CONV, CONV_BACKWARD_WEIGHTS, CONV_TRANSPOSE, Settings, add_to_graph
from graphconv.torch.options import float32_tolerance

# Larger stacks of matrices are attention's, for which PyTorch has better kernels than a grouped convolution.
_MOST_BATCHED_PRODUCTS = 2**27


def _operator(kind: str, call: Translation, input: Any, weight: Any, bias: Any, *arguments: Any) -> Value:
    """A converted layer's last argument names it. Its check becomes the whole plan's."""
    operands = [call.value(input, call.dtype), call.value(weight, call.dtype)]
    if bias is not None:
        operands.append(call.value(bias))
    settings = Settings.of(arguments[: len(Settings._fields)])
    result = add_to_graph(call.graph, kind, operands, settings, call.device, call.layer)
    return offer_kept(call.graph, result, call.kept.get(weight, {}))


def kind_and_settings(
    call: Translation, weight: Any, stride: Any, padding: Any, dilation: Any, transposed: bool,
    output_padding: Any, groups: int,
) -> tuple[str, Settings]:  # fmt: skip
    """From ATen's arguments."""
    kind, shape = CONV_TRANSPOSE if transposed else CONV, call.shape(weight)
    stride, padding, output_padding, dilation = map(_per_axis, (stride, padding, output_padding, dilation))
    return kind, make_settings(
        kind, call.layer, shape, stride, padding, output_padding, dilation, groups, call.options
    )


def _convolution(call: Translation, input: Any, weight: Any, bias: Any, *geometry: Any) -> Value:
    kind, settings = kind_and_settings(call, weight, *geometry)
    return _operator(kind, call, input, weight, bias, *settings)


WEIGHT_GRADIENT = torch.ops.graphconv.conv_backward_weights.default
CONVOLUTIONS: dict[Any, Converter] = {
    aten.convolution.default: _convolution,
    WEIGHT_GRADIENT: functools.partial(_operator, CONV_BACKWARD_WEIGHTS),
    **{
        getattr(namespace, kind).default: functools.partial(_operator, kind)
        for namespace in (torch.ops.graphconv, torch.ops.graphconv_checked)
        for kind in (CONV, CONV_TRANSPOSE)
    },
}
CONVERTERS.update(CONVOLUTIONS)


@converts(whole_calls.linear)
def _linear(call: Translation, input: Any, weight: Any, bias: Any) -> Value:
    x = call.value(input)
    tolerance = float32_tolerance(call.device, "matmul") if x.dtype == "float32" else None
    return call.graph.linear(x, call.value(weight), call.optional(bias), tolerance=tolerance, name=call.layer)


@converts(aten.mm.default, aten.bmm.default)
def _product(call: Translation, input: Any, other: Any) -> Value:
    shape = call.shape(input)
    products = math.prod(shape) * call.shape(other)[-1]
    require(len(shape) == 2 or products <= _MOST_BATCHED_PRODUCTS, "it multiplies large stacks of matrices")
    return call.graph.matmul(call.value(input), call.value(other), name=call.name)


@converts(aten.addmm.default, aten.baddbmm.default)
def _add_product(
    call: Translation, input: Any, first: Any, second: Any, *, beta: float = 1, alpha: float = 1
) -> Value:
    product = _product(call, first, second)
    scaled = product if alpha == 1 else call.graph.mul(product, alpha)
    if beta == 0:
        return scaled
    term = call.value(input)
    return call.graph.add(scaled, term if beta == 1 else call.graph.mul(term, beta))


@converts(aten._native_batch_norm_legit_no_training.default, aten._batch_norm_no_update.default)
def _batch_norm(
    call: Translation,
    input: Any,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    momentum: float,
    eps: float,
) -> tuple[Value]:
    operands = *map(call.value, (input, mean, variance)), *map(call.optional, (weight, bias))
    return (call.graph.batch_norm(*operands, eps=eps, name=call.layer),)  # type: ignore[arg-type]


@converts(aten.native_group_norm.default)
def _group_norm(
    call: Translation, input: Any, weight: Any, bias: Any, samples: int, channels: int, positions: int,
    groups: int, eps: float,
) -> tuple[Value]:  # fmt: skip
    scale, shift = call.optional(weight), call.optional(bias)
    return (call.graph.group_norm(call.value(input), groups, scale, shift, eps=eps, name=call.layer),)


@converts(whole_calls.instance_norm)
def _instance_norm(call: Translation, input: Any, weight: Any, bias: Any, eps: float) -> Value:
    scale, shift = call.optional(weight), call.optional(bias)
    return call.graph.instance_norm(call.value(input), weight=scale, bias=shift, eps=eps, name=call.layer)


@converts(aten.native_layer_norm.default)
def _layer_norm(
    call: Translation, input: Any, shape: Any, weight: Any, bias: Any, eps: float
) -> tuple[Value]:
    scale, shift = call.optional(weight), call.optional(bias)
    return (call.graph.layer_norm(call.value(input), shape, scale, shift, eps, name=call.layer),)


@converts(aten._fused_rms_norm.default)
def _rms_norm(call: Translation, input: Any, shape: Any, weight: Any, eps: float | None) -> tuple[Value]:
    return (call.graph.rms_norm(call.value(input), shape, call.optional(weight), eps, name=call.layer),)


@converts(aten.max_pool2d_with_indices.default, aten.max_pool3d_with_indices.default)
def _max_pool(
    call: Translation, input: Any, kernel_size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1,
    ceil_mode: bool = False,
) -> tuple[Value]:  # fmt: skip
    pooled = call.graph.max_pool(
        _batched(call, input), _per_axis(kernel_size), stride=_per_axis(stride) or None,
        padding=_per_axis(padding), dilation=_per_axis(dilation), ceil_mode=ceil_mode, name=call.name,
    )  # fmt: skip
    return (_unbatched(call, input, pooled),)


@converts(aten.avg_pool2d.default, aten.avg_pool3d.default)
def _avg_pool(
    call: Translation, input: Any, kernel_size: Any, stride: Any = (), padding: Any = 0,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None,
) -> Value:  # fmt: skip
    require(divisor_override is None, "it has a divisor of its own")
    pooled = call.graph.avg_pool(
        _batched(call, input), _per_axis(kernel_size), stride=_per_axis(stride) or None,
        padding=_per_axis(padding), ceil_mode=ceil_mode, count_include_pad=count_include_pad, name=call.name,
    )  # fmt: skip
    return _unbatched(call, input, pooled)


@converts(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def _adaptive_avg_pool(call: Translation, input: Any, size: Any) -> Value:
    return _unbatched(call, input, call.graph.adaptive_avg_pool(_batched(call, input), size, name=call.name))


@converts(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def _adaptive_max_pool(call: Translation, input: Any, size: Sequence[int]) -> tuple[Value]:
    if all(length == 1 for length in size):
        return (call.graph.amax(call.value(input), tuple(range(-len(size), 0)), True, name=call.name),)
    windows, rests = zip(*map(divmod, call.shape(input)[-len(size) :], size), strict=True)
    require(is_fixed(example_of(input)) and not any(rests), "its windows may differ in size")
    return _max_pool(call, input, windows)


@converts(whole_calls.interpolate)
def _interpolate(
    call: Translation, input: Any, size: Any, scale_factor: Any, mode: str, align_corners: bool | None,
    recompute: bool | None,
) -> Value:  # fmt: skip
    if recompute:
        size, scale_factor = call.evaluated(call.blank).shape[2:], None
    is_nearest = mode.startswith("nearest")
    require(
        not is_nearest or not any(factor > 1 and factor % 1 for factor in scale_factor or ()),
        "PyTorch's own kernels differ on which neighbour is the nearest",
    )
    return call.graph.interpolate(
        call.stored(input) if is_nearest else call.value(input), size, scale_factor=scale_factor, mode=mode,
        align_corners=align_corners, name=call.name,
    )  # fmt: skip


def _per_axis(entries: int | Sequence[int]) -> Any:
    """In ATen, a list of one entry serves every axis."""
    return entries[0] if not isinstance(entries, int) and len(entries) == 1 else entries


def _batched(call: Translation, input: Any) -> Value:
    """A pooling operator's name says how many axes are spatial, and the batch's may be missing."""
    value, rank = call.value(input), 3 if "3d" in str(call.node.target) else 2
    return value if len(value.shape) == rank + 2 else call.graph.reshape(value, (1, *value.shape))


def _unbatched(call: Translation, input: Any, pooled: Value) -> Value:
    return (
        pooled
        if len(pooled.shape) == len(call.shape(input))
        else call.graph.reshape(pooled, pooled.shape[1:])
    )
