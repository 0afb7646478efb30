"""Norms with gradients of our own, in forms that plans fuse.

A norm is its statistics and then x · scale + shift. Its backward pass is two sums over the incoming gradient,
and then a · gradient + b · x + c. All else is work on one number for each channel.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graphconv.torch.compiling import whole_calls
from graphconv.torch.compiling.training.upsampling import call_interpolate
from graphconv.torch.compiling.whole_calls import whole_operator
from graphconv.torch.options import FLOAT_TYPES


@whole_operator("Tensor input, int groups, float eps, bool joins_samples")
def norm_statistics(input: Tensor, groups: int, eps: float, joins_samples: bool) -> Tensor:
    """What `ir.operations.NormStatistics` describes."""
    grouped = input.float().unflatten(1, (groups, -1))
    axes = [*[0] * joins_samples, *range(2, grouped.ndim)]
    variance, mean = torch.var_mean(grouped, axes, correction=0)
    scales = torch.rsqrt(variance + eps).reshape(-1, groups)
    both = torch.cat([scales, -mean.reshape(-1, groups) * scales])
    return both[..., None].expand(-1, -1, grouped.shape[2]).flatten(1).contiguous()


@whole_operator("Tensor gradient, Tensor input, bool joins_samples")
def norm_sums(gradient: Tensor, input: Tensor, joins_samples: bool) -> Tensor:
    """Laid out like the statistics: each channel's sum of the gradient, and then of that times the input."""
    wide, axes = gradient.float()[..., None], [*[0] * joins_samples, *range(2, input.ndim + 1)]
    sums = wide.sum(axes), (wide * input[..., None]).sum(axes)
    return torch.cat([each.reshape(-1, input.shape[1]) for each in sums]).contiguous()


class _Norm(torch.autograd.Function):
    """`groups` is 0 where the statistics were not measured on the input, as in a frozen batch norm."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor | None, bias: Tensor | None, statistics: Tensor, groups: int,
        joins_samples: bool, dtype: torch.dtype,
    ) -> Tensor:  # fmt: skip
        scale, shift = _halves(statistics, joins_samples)
        if weight is not None:
            scale, shift = scale * weight, shift * weight
        if bias is not None:
            shift = shift + bias
        ctx.save_for_backward(input, weight, statistics, scale)
        ctx.groups, ctx.joins_samples = groups, joins_samples
        return (input * _over_space(scale, input) + _over_space(shift, input)).to(dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, statistics, scale = ctx.saved_tensors
        # Autocast widens a group norm's result. Its gradient is stored as narrow as the input's is.
        gradient, (unit, zero) = gradient.to(input.dtype), _halves(statistics, ctx.joins_samples)
        of_bias, products = _halves(norm_sums(gradient, input, ctx.joins_samples), ctx.joins_samples)
        of_weight = unit * products + zero * of_bias
        of_input = gradient * _over_space(scale, input)
        if ctx.groups:
            points = math.prod(input.shape[2:]) * (input.shape[0] if ctx.joins_samples else 1)
            if ctx.groups == input.shape[1]:
                slope, offset = (
                    of_weight * unit * scale / -points,
                    (of_weight * zero + of_bias) * scale / -points,
                )
            else:
                mean, along = (_group_means(each, weight, ctx.groups) for each in (of_bias, of_weight))
                unit, zero = (each.unflatten(-1, (ctx.groups, -1)) for each in (unit, zero))
                slope, offset = along * unit * unit / -points, (along * zero + mean) * unit / -points
                slope, offset = slope.flatten(-2), offset.flatten(-2)
            of_input = of_input + (input * _over_space(slope, input) + _over_space(offset, input))
        totals = (each if ctx.joins_samples else each.sum(0) for each in (of_weight, of_bias))
        found = zip((of_input.to(input.dtype), *totals), ctx.needs_input_grad, strict=False)
        return *(each if is_needed else None for each, is_needed in found), None, None, None, None


def _halves(both: Tensor, joins_samples: bool) -> tuple[Tensor, Tensor]:
    """Each is (samples, channels), or for a whole batch (channels,)."""
    if joins_samples:
        return both[0], both[1]
    return both[: both.shape[0] // 2], both[both.shape[0] // 2 :]


def _over_space(each_channel: Tensor, input: Tensor) -> Tensor:
    return each_channel.reshape((*each_channel.shape, *[1] * (input.ndim - 2)))


def _group_means(sums: Tensor, weight: Tensor | None, groups: int) -> Tensor:
    grouped: Tensor = (sums if weight is None else sums * weight).unflatten(-1, (groups, -1))
    return grouped.mean(-1, keepdim=True)


def _measured_norm(
    dtype: torch.dtype, input: Tensor, weight: Any, bias: Any, groups: int, eps: float, joins_samples: bool
) -> tuple[Tensor, Tensor]:
    """With its statistics."""
    statistics = norm_statistics(input.detach(), int(groups), float(eps), joins_samples)
    return _normalize(input, weight, bias, statistics, int(groups), joins_samples, dtype), statistics


def _is_ours(input: Tensor, *parameters: Any) -> bool:
    tensors = (each for each in (input, *parameters) if each is not None)
    return input.numel() != 0 and all(each.dtype in FLOAT_TYPES for each in tensors)


def _call_batch_norm(
    dtype: torch.dtype, input: Tensor, running_mean: Any, running_var: Any, weight: Any = None,
    bias: Any = None, training: bool = False, momentum: Any = 0.1, eps: float = 1e-5,
) -> Tensor:  # fmt: skip
    if not _is_ours(input, weight, bias, running_mean, running_var) or isinstance(momentum, Tensor):
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    if not training:
        unit = torch.rsqrt(running_var.float() + eps)
        return _normalize(input, weight, bias, torch.stack([unit, -running_mean * unit]), 0, True, dtype)
    result, (unit, zero) = _measured_norm(dtype, input, weight, bias, input.shape[1], eps, True)
    if running_mean is not None:
        count = input.numel() // input.shape[1]
        variance = (unit.square().reciprocal() - eps).relu() * count / (count - 1)
        for running, found in ((running_mean, -zero / unit), (running_var, variance)):
            running.copy_(running.float() * (1 - momentum) + found * momentum)
    return result


def _call_group_norm(
    dtype: torch.dtype,
    input: Tensor,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Tensor:
    if not _is_ours(input, weight, bias):
        return F.group_norm(input, num_groups, weight, bias, eps)
    return _measured_norm(dtype, input, weight, bias, num_groups, eps, False)[0]


def _call_instance_norm(
    dtype: torch.dtype, input: Tensor, running_mean: Any = None, running_var: Any = None, weight: Any = None,
    bias: Any = None, use_input_stats: bool = True, momentum: float = 0.1, eps: float = 1e-5,
) -> Tensor:  # fmt: skip
    if not use_input_stats:
        return _call_batch_norm(dtype, input, running_mean, running_var, weight, bias, eps=eps)
    if running_mean is not None or running_var is not None or not _is_ours(input, weight, bias):
        return F.instance_norm(input, running_mean, running_var, weight, bias, True, momentum, eps)
    return _measured_norm(dtype, input, weight, bias, input.shape[1], eps, False)[0]


_normalize: Callable[..., Tensor] = _Norm.apply

CALLS: dict[Any, Callable[..., Tensor]] = {
    **whole_calls.DROPOUTS,
    F.batch_norm: _call_batch_norm,
    F.group_norm: _call_group_norm,
    F.instance_norm: _call_instance_norm,
    F.interpolate: call_interpolate,
}
