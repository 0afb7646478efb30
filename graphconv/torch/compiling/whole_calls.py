"""Keeping a few functions whole while PyTorch decomposes a graph, each as an operator of ours.

Decomposed, resizing and padding are gathers by index, an instance norm is a batch norm in training, and a
linear layer is one of several products, by its input's strides. None of those says what the call meant.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch._subclasses import FakeTensor

# What each operator computes, by which it is replaced again if no plan takes it.
FUNCTIONS: dict[Any, Callable[..., Tensor]] = {}


_runs_as_written = contextvars.ContextVar("graphconv_runs_as_written", default=False)


def whole_operator(arguments: str) -> Callable[[Callable[..., Tensor]], Any]:
    def define(function: Callable[..., Tensor]) -> Any:
        def exactly(*operands: Any) -> Tensor:
            with torch._C._DisableAutocast():
                return function(*operands)

        name = function.__name__
        torch.library.define(f"graphconv_whole::{name}", f"({arguments}) -> Tensor")
        torch.library.register_kernel(f"graphconv_whole::{name}", None, exactly)
        torch.library.register_fake(f"graphconv_whole::{name}", exactly)
        overload = getattr(torch.ops.graphconv_whole, name).default
        FUNCTIONS[overload] = function
        return overload

    return define


@whole_operator(
    "Tensor input, SymInt[]? size, float[]? scale_factor, str mode, bool? align_corners, bool? recompute"
)
def interpolate(
    input: Tensor, size: Any, scale_factor: Any, mode: str, align_corners: bool | None, recompute: bool | None
) -> Tensor:
    result: Tensor = F.interpolate(input, size, scale_factor, mode, align_corners, recompute)
    return result


@whole_operator("Tensor input, SymInt[] amounts, str mode")
def pad(input: Tensor, amounts: Sequence[int], mode: str) -> Tensor:
    return F.pad(input, amounts, mode)


@whole_operator("Tensor input, Tensor? weight, Tensor? bias, float eps")
def instance_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return F.instance_norm(input, weight=weight, bias=bias, eps=eps)


@whole_operator("Tensor input, Tensor weight, Tensor? bias")
def linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(input, weight, bias)


def keep_calls_whole(module: fx.GraphModule, in_training: Mapping[Any, Callable[..., Tensor]]) -> None:
    """In a graph of Dynamo's. Each call is told its result's type, which autocast may have chosen.

    The operators have no gradients, so a call that needs them must have a stand-in `in_training`.
    """
    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            for node in each.graph.nodes:
                if node.op == "call_function" and isinstance(
                    result := node.meta.get("example_value"), Tensor
                ):
                    call = (in_training if result.requires_grad else _CALLS).get(node.target)
                    if call and is_plain(node):
                        node.target = _with_type(call, node.target, result.dtype)
            each.recompile()


@contextlib.contextmanager
def as_written() -> Iterator[None]:
    """Meanwhile such a graph makes the model's own calls again."""
    token = _runs_as_written.set(True)
    try:
        yield
    finally:
        _runs_as_written.reset(token)


def is_plain(node: fx.Node) -> bool:
    """A tensor subclass has no kernels for the operators."""
    result = node.meta["example_value"]
    operands = [source.meta.get("example_value") for source in node.all_input_nodes]
    tensors = [result, *(operand for operand in operands if isinstance(operand, Tensor))]
    return (
        all(type(each) is FakeTensor and each.layout == torch.strided for each in tensors)
        and result.is_floating_point()
        and "out" not in node.kwargs
    )


@functools.cache
def _with_type(
    call: Callable[..., Tensor], written: Callable[..., Tensor], dtype: torch.dtype
) -> Callable[..., Tensor]:
    def whole_call(*arguments: Any, **keywords: Any) -> Tensor:
        if _runs_as_written.get():
            return written(*arguments, **keywords)
        return call(dtype, *arguments, **keywords)

    return whole_call


def _call_interpolate(
    dtype: torch.dtype, input: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest",
    align_corners: bool | None = None, recompute_scale_factor: bool | None = None, antialias: bool = False,
) -> Any:  # fmt: skip
    sizes, factors = (
        given if given is None or isinstance(given, tuple | list) else [given] * (input.ndim - 2)
        for given in (size, scale_factor)
    )
    if antialias or mode == "area" or any(isinstance(each, Tensor) for each in sizes or factors or ()):
        return F.interpolate(
            input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
        )
    factors = factors and list(map(float, factors))
    return interpolate(input.to(dtype), sizes, factors, mode, align_corners, recompute_scale_factor)


def _call_pad(dtype: torch.dtype, input: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    if mode == "constant" or any(isinstance(amount, Tensor) for amount in pad):
        return F.pad(input, pad, mode, value)
    return torch.ops.graphconv_whole.pad.default(input.to(dtype), pad, mode)


def _call_instance_norm(
    dtype: torch.dtype, input: Tensor, running_mean: Any = None, running_var: Any = None, weight: Any = None,
    bias: Any = None, use_input_stats: bool = True, momentum: float = 0.1, eps: float = 1e-5,
) -> Any:  # fmt: skip
    if not use_input_stats:
        return F.batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    if running_mean is not None or running_var is not None:
        return F.instance_norm(input, running_mean, running_var, weight, bias, True, momentum, eps)
    return instance_norm(input.to(dtype), weight, bias, float(eps))


def _call_linear(dtype: torch.dtype, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return linear(input.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


def _call_dropout(
    dropout: Callable[..., Tensor], dtype: torch.dtype, input: Tensor, p: float = 0.5, training: bool = True,
    inplace: bool = False,
) -> Tensor:  # fmt: skip
    """One that drops nothing returns its operand, which may then be written to. Its decomposition copies."""
    return dropout(input, p, training, inplace) if training and p else input


DROPOUTS: dict[Any, Callable[..., Tensor]] = {
    each: functools.partial(_call_dropout, each)
    for each in (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)
}
_CALLS: dict[Any, Callable[..., Tensor]] = {
    **DROPOUTS,
    F.interpolate: _call_interpolate,
    F.pad: _call_pad,
    torch._C._nn.pad: _call_pad,
    F.instance_norm: _call_instance_norm,
    F.linear: _call_linear,
}
