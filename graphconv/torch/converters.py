"""PyTorch's functions and tensor methods as a Graph's. Each converter has its function's signature."""

import functools
import numbers
import operator
from typing import Any

import torch
import torch.nn.functional as F

from graphconv.operations import Value
from graphconv.torch.functional import make_settings
from graphconv.torch.operators import CONV, CONV_TRANSPOSE, Settings, add_to_graph
from graphconv.torch.translation import Converter, Translation, UnsupportedError, Variable

_NUMBERS = (numbers.Real, Variable)


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise UnsupportedError(otherwise)


def _operator(kind: str, site: Translation, input: Any, weight: Any, bias: Any, *arguments: Any) -> Value:
    """Under autocast, the operands take the result's type."""
    operands = [site.value(input, site.dtype), site.value(weight, site.dtype)]
    if bias is not None:
        operands.append(site.value(bias))
    return add_to_graph(site.graph, kind, operands, Settings.of(arguments), site.device, site.name)


def _conv(
    site: Translation, input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0,
    dilation: Any = 1, groups: Any = 1,
) -> Value:  # fmt: skip
    shape = site.value(weight, site.dtype).shape
    settings = make_settings(CONV, site.name, shape, stride, padding, 0, dilation, groups, site.options)
    return _operator(CONV, site, input, weight, bias, *settings)


def _conv_transpose(
    site: Translation, input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0,
    output_padding: Any = 0, groups: Any = 1, dilation: Any = 1,
) -> Value:  # fmt: skip
    shape = site.value(weight, site.dtype).shape
    settings = make_settings(
        CONV_TRANSPOSE, site.name, shape, stride, padding, output_padding, dilation, groups, site.options
    )
    return _operator(CONV_TRANSPOSE, site, input, weight, bias, *settings)


def _join(method: str, neutral: int, site: Translation, input: Any, other: Any) -> Value:
    if isinstance(input, _NUMBERS):
        input, other = other, input
    first = site.value(input)
    if isinstance(other, numbers.Real) and other == neutral:
        return first
    result: Value = getattr(site.graph, method)(first, site.term(other), name=site.name)
    return result


_add = functools.partial(_join, "add", 0)
_mul = functools.partial(_join, "mul", 1)


def _subtract(site: Translation, input: Any, other: Any) -> Value:
    _require(isinstance(other, _NUMBERS), "only a number can be subtracted")
    return _add(site, input, -other)


def _divide(site: Translation, input: Any, other: Any) -> Value:
    _require(isinstance(other, _NUMBERS) and other != 0, "only a number can divide")
    return _mul(site, input, 1 / other)


def _activation(method: str, site: Translation, input: Any, inplace: bool = False) -> Value:
    result: Value = getattr(site.graph, method)(site.value(input), name=site.name)
    return result


def _gelu(site: Translation, input: Any, approximate: str = "none") -> Value:
    return site.graph.gelu(site.value(input), approximate=approximate, name=site.name)


def _leaky_relu(site: Translation, input: Any, negative_slope: float = 0.01, inplace: bool = False) -> Value:
    return site.graph.leaky_relu(site.value(input), negative_slope=negative_slope, name=site.name)


def _clamp(site: Translation, input: Any, min: float | None = None, max: float | None = None) -> Value:
    return site.graph.clamp(site.value(input), min=min, max=max, name=site.name)


def _hardtanh(
    site: Translation, input: Any, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Value:
    return _clamp(site, input, min_val, max_val)


def _relu6(site: Translation, input: Any, inplace: bool = False) -> Value:
    return _clamp(site, input, 0, 6)


def _batch_norm(
    site: Translation, input: Any, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None,
    training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
) -> Value:  # fmt: skip
    _require(not training, "it takes the batch's own statistics")
    x, mean, variance = map(site.value, (input, running_mean, running_var))
    return site.graph.batch_norm(
        x, mean, variance, site.optional(weight), site.optional(bias), eps=eps, name=site.name
    )


def _group_norm(
    site: Translation, input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Value:
    return site.graph.group_norm(
        site.value(input), num_groups, site.optional(weight), site.optional(bias), eps=eps, name=site.name
    )


def _instance_norm(
    site: Translation, input: Any, running_mean: Any = None, running_var: Any = None, weight: Any = None,
    bias: Any = None, use_input_stats: bool = True, momentum: float = 0.1, eps: float = 1e-5,
) -> Value:  # fmt: skip
    if not use_input_stats:
        return _batch_norm(site, input, running_mean, running_var, weight, bias, eps=eps)
    _require(running_mean is None and running_var is None, "it updates its running statistics")
    return site.graph.instance_norm(
        site.value(input), weight=site.optional(weight), bias=site.optional(bias), eps=eps, name=site.name
    )


def _batched(rank: int, site: Translation, input: Any) -> Value:
    value = site.value(input)
    _require(len(value.shape) == rank + 2, "the input has no batch axis")
    return value


def _max_pool(
    rank: int, site: Translation, input: Any, kernel_size: Any, stride: Any = None, padding: Any = 0,
    dilation: Any = 1, ceil_mode: bool = False, return_indices: bool = False,
) -> Value:  # fmt: skip
    return site.graph.max_pool(
        _batched(rank, site, input), kernel_size, stride=stride or None, padding=padding, dilation=dilation,
        ceil_mode=ceil_mode, name=site.name,
    )  # fmt: skip


def _avg_pool(
    rank: int, site: Translation, input: Any, kernel_size: Any, stride: Any = None, padding: Any = 0,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None,
) -> Value:  # fmt: skip
    _require(divisor_override is None, "it has a divisor of its own")
    return site.graph.avg_pool(
        _batched(rank, site, input), kernel_size, stride=stride or None, padding=padding, ceil_mode=ceil_mode,
        count_include_pad=count_include_pad, name=site.name,
    )  # fmt: skip


def _adaptive_avg_pool(rank: int, site: Translation, input: Any, output_size: Any) -> Value:
    return site.graph.adaptive_avg_pool(_batched(rank, site, input), output_size, name=site.name)


def _mean(site: Translation, input: Any, dim: Any = None, keepdim: bool = False) -> Value:
    value = site.value(input)
    axes = len(value.shape)
    dims = dim if isinstance(dim, list | tuple) else [dim]
    _require(
        axes > 2 and all(isinstance(each, int) for each in dims), "it has no spatial axes, or names none"
    )
    _require(keepdim and {each % axes for each in dims} == set(range(2, axes)), "it is not global pooling")
    return site.graph.adaptive_avg_pool(value, 1, name=site.name)


def _interpolate(
    site: Translation, input: Any, size: Any = None, scale_factor: Any = None, mode: str = "nearest",
    align_corners: bool | None = None, recompute_scale_factor: bool | None = None, antialias: bool = False,
) -> Value:  # fmt: skip
    _require(not recompute_scale_factor and not antialias, "it recomputes its scale, or filters")
    factors = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor]
    _require(
        not mode.startswith("nearest") or not any(isinstance(f, float) and f > 1 and f % 1 for f in factors),
        "PyTorch's own kernels differ on which neighbour is the nearest",
    )
    return site.graph.interpolate(
        site.value(input), size, scale_factor=scale_factor, mode=mode, align_corners=align_corners,
        name=site.name,
    )  # fmt: skip


def _pad(
    site: Translation, input: Any, pad: Any, mode: str = "constant", value: float | None = None
) -> Value:
    return site.graph.pad(site.value(input), pad, mode=mode, value=value, name=site.name)


def _cat(site: Translation, tensors: Any, dim: int = 0) -> Value:
    _require(isinstance(tensors, list | tuple), "the tensors are not listed one by one")
    return site.graph.cat(list(map(site.value, tensors)), dim=dim, name=site.name)


def _dropout(
    site: Translation, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Value:
    _require(not training or p == 0, "it draws random numbers")
    return site.value(input)


def _copy(site: Translation, input: Any, memory_format: Any = None) -> Value:
    """Inside a plan, the planner chooses how memory lies."""
    return site.value(input)


def _to(site: Translation, input: Any, dtype: Any) -> Value:
    _require(isinstance(dtype, torch.dtype), "it may move the tensor")
    return site.value(input, dtype)


def _cast(site: Translation, input: Any) -> Value:
    return site.value(input, site.dtype)


def _spellings(name: str, converter: Converter) -> dict[Any, Converter]:
    """The functions of that name, and the tensor method, which a node names by text; also in place."""
    names = name, f"{name}_"
    functions = [getattr(module, each, None) for module in (torch, F) for each in names]
    return dict.fromkeys([*names, *filter(None, functions)], converter)


def _of_each_rank(name: str, converter: Converter) -> dict[Any, Converter]:
    return {getattr(F, f"{name}{rank}d"): functools.partial(converter, rank) for rank in (1, 2, 3)}


CONVOLUTIONS: dict[Any, Converter] = {
    **dict.fromkeys([F.conv1d, F.conv2d, F.conv3d], _conv),
    **dict.fromkeys([F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d], _conv_transpose),
    torch.ops.graphconv.conv.default: functools.partial(_operator, CONV),
    torch.ops.graphconv.conv_transpose.default: functools.partial(_operator, CONV_TRANSPOSE),
}
ARITHMETIC: dict[Any, Converter] = {
    **dict.fromkeys([operator.add, operator.iadd], _add),
    **dict.fromkeys([operator.mul, operator.imul], _mul),
    **dict.fromkeys([operator.sub, operator.isub], _subtract),
    **dict.fromkeys([operator.truediv, operator.itruediv], _divide),
    **_spellings("add", _add),
    **_spellings("mul", _mul),
    **_spellings("sub", _subtract),
    **_spellings("div", _divide),
}
CONVERTERS: dict[Any, Converter] = {
    **CONVOLUTIONS,
    **ARITHMETIC,
    **_spellings("relu", functools.partial(_activation, "relu")),
    **_spellings("silu", functools.partial(_activation, "silu")),
    **_spellings("sigmoid", functools.partial(_activation, "sigmoid")),
    **_spellings("tanh", functools.partial(_activation, "tanh")),
    **_spellings("leaky_relu", _leaky_relu),
    **_spellings("hardtanh", _hardtanh),
    **_spellings("clamp", _clamp),
    F.relu6: _relu6,
    F.gelu: _gelu,
    F.batch_norm: _batch_norm,
    F.group_norm: _group_norm,
    F.instance_norm: _instance_norm,
    **_of_each_rank("max_pool", _max_pool),
    **_of_each_rank("avg_pool", _avg_pool),
    **_of_each_rank("adaptive_avg_pool", _adaptive_avg_pool),
    **dict.fromkeys(["mean", torch.mean], _mean),
    F.interpolate: _interpolate,
    **dict.fromkeys([F.pad, torch._C._nn.pad], _pad),
    **dict.fromkeys([torch.cat, torch.concat], _cat),
    **dict.fromkeys([F.dropout, F.dropout1d, F.dropout2d, F.dropout3d], _dropout),
    **dict.fromkeys(["contiguous", "clone"], _copy),
    "to": _to,
    **dict.fromkeys(["float", "half", "bfloat16"], _cast),
}
