"""Three `torch.library` operators, each of whose gradients is another of the three.

All take (first, second, bias, extent, stride, padding, dilation, groups, algorithm, tolerance, limit):

| Operator              | first | second | extent           |
| conv                  | input | weight | nothing          |
| conv_transpose        | input | weight | output_padding   |
| conv_backward_weights | input | dy     | the filter's size |

`padding` is flat: before and after, for each axis in turn.

Traced converted layers call twins of the first two, in the namespace `graphconv_checked`, which check their
error on the data. A last argument tells the layers apart: any tensor that a layer keeps, which is not read.
"""

import functools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import profiler

from graphconv.core.layer_names import next_call
from graphconv.graph import Graph
from graphconv.ir.operations import Value
from graphconv.torch import watching
from graphconv.torch.caches import Layer, cached_runner, given_name, runner_holding
from graphconv.torch.memory_orders import (
    host_keeps_channels_last,
    laid_out,
    result_is_channels_last,
    still_shows_channels_last,
)
from graphconv.torch.options import float32_tolerance
from graphconv.torch.runners import Runner
from graphconv.torch.tensors import PLAIN_TYPES, as_declared, common_device, is_channels_last

CONV, CONV_TRANSPOSE, CONV_BACKWARD_WEIGHTS = "conv", "conv_transpose", "conv_backward_weights"

NO_FORWARD_MODE = "graphconv has no rules for torch.func or forward-mode differentiation"

# The gradients of `is_grads_batched` and of vectorised Jacobians. The dispatcher takes them one at a time.
_is_batched = torch._C._functorch.is_legacy_batchedtensor
# Of the modes that trace above autograd, which have a stack of their own.
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


class Settings(NamedTuple):
    """An operator's arguments after its tensors."""

    extent: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    algorithm: str
    tolerance: float | None
    workspace_limit: int | None

    @classmethod
    def of(cls, arguments: Sequence[Any]) -> "Settings":
        """From the dispatcher, which hands over lists."""
        extent, stride, padding, dilation, *rest = arguments
        return cls(tuple(extent), tuple(stride), tuple(padding), tuple(dilation), *rest)

    @property
    def pairs(self) -> list[tuple[int, int]]:
        return list(zip(self.padding[::2], self.padding[1::2], strict=True))


def apply(
    kind: str, first: Tensor, second: Tensor, bias: Tensor | None, settings: Settings,
    module: nn.Module | None = None, checks_data: bool = False,
) -> Tensor:  # fmt: skip
    """The dispatcher costs a Python operator more than its run, so an eager call goes around it."""
    result: Tensor
    if is_eager(first, second, bias):
        layer = None if module is None else layer_of(module, checks_data)
        if not needs_gradients(first, second, bias):
            return compute(kind, first, second, bias, settings, layer)
        result = _EagerCall.apply(first, second, bias, kind, settings, layer)  # type: ignore[no-untyped-call]
    elif module is not None and checks_data:
        # The weight itself may be new on each call, as under autocast.
        token = next(module.parameters(), second).detach()
        result = getattr(torch.ops.graphconv_checked, kind).default(first, second, bias, *settings, token)
    else:
        result = getattr(torch.ops.graphconv, kind).default(first, second, bias, *settings)
    return result


def layer_of(module: nn.Module, checks_data: bool) -> Layer:
    return Layer(((weakref.ref(vars(module).get("graphconv_original", module)), 0),), checks_data)


def is_eager(first: Tensor, second: Tensor, bias: Tensor | None) -> bool:
    """Whether no tracer, mode or subclass needs to see the call."""
    return not (
        torch.compiler.is_compiling()
        or type(first) not in PLAIN_TYPES
        or type(second) not in PLAIN_TYPES
        or (bias is not None and type(bias) not in PLAIN_TYPES)
        or first.is_meta
        or _is_batched(first)
        or _is_batched(second)
        or torch._C._len_torch_dispatch_stack()
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


def needs_gradients(first: Tensor, second: Tensor, bias: Tensor | None) -> bool:
    return torch.is_grad_enabled() and (
        first.requires_grad or second.requires_grad or (bias is not None and bias.requires_grad)
    )


class _EagerCall(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, first: Tensor, second: Tensor, bias: Tensor | None, kind: str, settings: Settings,
        layer: Layer | None,
    ) -> Tensor:  # fmt: skip
        ctx.kind = kind
        save_for_gradients(ctx, kind, first, second, bias, settings)
        return compute(kind, first, second, bias, settings, layer)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *gradients(ctx.kind, ctx, grad), None, None, None


def apply_with_cached_weights(
    kind: str, input: Tensor, weight: Tensor, bias: Tensor | None, settings: Settings, layer: Layer
) -> Tensor:
    """For an eager call without gradients. The weight takes the input's type, as under autocast."""
    channels_last = gives_channels_last(kind, input, weight, settings)
    problem = _problem(kind, input, weight, bias, settings, channels_last)
    make = functools.partial(_make_runner, kind, input, weight, bias, settings, channels_last, True, layer)
    if runner := runner_holding([weight] if bias is None else [weight, bias], problem, make, layer):
        if profiler._is_profiler_enabled or watching.observer:
            return _in_order(watching.watched_call(runner, [input], kind, layer, weight)[0], channels_last)
        return _in_order(runner([input])[0], channels_last)
    return compute(kind, input, weight.to(input.dtype), bias, settings, layer)


def gives_channels_last(kind: str, first: Tensor, second: Tensor, settings: Settings) -> bool:
    """Whether PyTorch's result is channels-last."""
    if not (3 <= first.ndim == second.ndim <= 5 and result_is_channels_last(first, second)):
        return False
    if first.is_cuda:
        return torch._C._get_cudnn_enabled()  # PyTorch's own GPU kernels know one order
    if first.ndim < 5 or kind == CONV_BACKWARD_WEIGHTS:
        return True
    padding = list(map(max, settings.pairs))
    return host_keeps_channels_last(
        first, second, settings.stride, padding, settings.dilation, kind == CONV_TRANSPOSE, settings.groups
    )


def add_to_graph(
    graph: Graph,
    kind: str,
    operands: Sequence[Value],
    settings: Settings,
    device: torch.device,
    name: str | None = None,
    **keywords: Any,
) -> Value:
    first, second, *_ = operands
    if kind == CONV_TRANSPOSE:
        keywords["output_padding"] = settings.extent
    elif kind == CONV_BACKWARD_WEIGHTS:
        keywords["weight_shape"] = (second.shape[1], first.shape[1] // settings.groups, *settings.extent)
    tolerance = settings.tolerance or (float32_tolerance(device) if first.dtype == "float32" else None)
    result: Value = getattr(graph, kind)(
        *operands, stride=settings.stride, padding=settings.pairs, dilation=settings.dilation,
        groups=settings.groups, algorithm=settings.algorithm.split(","), tolerance=tolerance, name=name,
        **keywords,
    )  # fmt: skip
    return result


def compute(
    kind: str,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    settings: Settings,
    layer: Layer | None = None,
) -> Tensor:
    channels_last = gives_channels_last(kind, first, second, settings)
    problem = _problem(kind, first, second, bias, settings, channels_last)
    make = functools.partial(_make_runner, kind, first, second, bias, settings, channels_last, False, layer)
    runner = cached_runner(problem, make, layer)
    tensors = (first, second) if bias is None else (first, second, bias)
    if profiler._is_profiler_enabled or watching.observer:
        return _in_order(watching.watched_call(runner, tensors, kind, layer, second)[0], channels_last)
    return _in_order(runner(tensors)[0], channels_last)


def _problem(
    kind: str, first: Tensor, second: Tensor, bias: Tensor | None, settings: Settings, channels_last: bool
) -> Hashable:
    """All that `_make_runner` reads, and so no strides: the slices of one video share a plan."""
    device = first.device
    return (
        kind, settings, float32_tolerance(device), first.shape, channels_last, first.dtype, device,
        as_declared(second), None if bias is None else as_declared(bias),
    )  # fmt: skip


def _in_order(result: Tensor, channels_last: bool) -> Tensor:
    """A plan's result has its input's order, but an input with one value to a sample shows none."""
    is_astray = channels_last and (result.stride(1), result.stride(-1)) != (1, result.shape[1])
    return laid_out(result, channels_last) if is_astray else result


def _make_runner(
    kind: str, first: Tensor, second: Tensor, bias: Tensor | None, settings: Settings, channels_last: bool,
    holds_weights: bool, layer: Layer | None, **checking: Any,
) -> Runner:  # fmt: skip
    device = common_device([first, second] if bias is None else [first, second, bias], kind)
    graph = Graph()
    graph._model, name = given_name(layer)

    def declare(name: str, tensor: Tensor, dtype: torch.dtype) -> Value:
        if holds_weights:
            return graph.constant(name, tensor.detach().to(dtype))
        return graph.input(name, tensor.shape, tensor.dtype, channels_last=is_channels_last(tensor))

    operands = [
        graph.input("input", first.shape, first.dtype, channels_last=channels_last),
        declare("dy" if kind == CONV_BACKWARD_WEIGHTS else "weight", second, first.dtype),
        *([] if bias is None else [declare("bias", bias, bias.dtype)]),
    ]
    name = name and next_call(name, graph._names)
    graph.output("result", add_to_graph(graph, kind, operands, settings, device, name or None))
    return Runner(graph, device, settings.workspace_limit, kind, **checking)


def overhangs(filter_shape: Sequence[int], settings: Settings) -> list[int]:
    """How much of the unpadded input the first window takes, on each axis."""
    axes = zip(filter_shape, settings.dilation, settings.pairs, strict=True)
    return [(taps - 1) * step + 1 - before - after for taps, step, (before, after) in axes]


def save_for_gradients(
    ctx: Any, kind: str, first: Tensor, second: Tensor, bias: Tensor | None, settings: Settings
) -> None:
    # Each operand serves only the other's gradient.
    ctx.save_for_backward(first if second.requires_grad else None, second if first.requires_grad else None)
    ctx.shapes, ctx.settings = (first.shape, second.shape), settings
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.channels_last = gives_channels_last(kind, first, second, settings)
    ctx.shown_orders = None
    if ctx.channels_last and first.is_cuda:
        # A 1-D input is made contiguous first.
        as_read = first.new_empty(first.shape, device="meta") if _is_copied_row(first) else first
        ctx.shown_orders = still_shows_channels_last(as_read), still_shows_channels_last(second)


def _is_copied_row(tensor: Tensor) -> bool:
    return tensor.ndim == 3 and not tensor.is_contiguous()


def _orders_of_gradients(ctx: Any, grad: Tensor) -> tuple[bool, bool]:
    """Whether PyTorch's are channels-last."""
    if ctx.shown_orders is None:
        return ctx.channels_last, ctx.channels_last
    first, second = ctx.shown_orders
    return second or (first and still_shows_channels_last(grad)), first


def gradients(kind: str, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (first, second), (first_shape, second_shape) = ctx.saved_tensors, ctx.shapes
    settings, needs = ctx.settings, ctx.needs_input_grad

    def in_order(tensor: Any, channels_last: bool) -> Any:
        return tensor if tensor is None or _is_batched(tensor) else laid_out(tensor, channels_last)

    first_order, second_order = (False, False) if _is_batched(grad) else _orders_of_gradients(ctx, grad)
    grad = in_order(grad, ctx.channels_last)  # once, for both of its readers
    of_first = of_second = of_bias = None
    if needs[2]:
        # In two steps, which on a GPU take half as long as one.
        of_bias = grad.sum([*range(2, grad.ndim)], dtype=torch.float32).sum(0).to(ctx.bias_dtype)
    if kind == CONV:
        if needs[0]:
            of_first = _data_gradient(grad, second, first_shape, settings)
        if needs[1]:
            of_second = _weight_gradient(first, grad, second_shape, settings)
    elif kind == CONV_TRANSPOSE:
        grad, settings = _within_the_last_window(grad, settings)
        if needs[0]:
            of_first = _forward(grad, second, settings)
        if needs[1]:
            of_second = _weight_gradient(grad, first, second_shape, settings)
    else:
        if needs[0]:
            of_first = _data_gradient(second, grad, first_shape, settings)
        if needs[1]:
            of_second = _forward(first, grad, settings)
    return in_order(of_first, first_order), in_order(of_second, second_order), of_bias


def _forward(x: Tensor, w: Tensor, settings: Settings) -> Tensor:
    return apply(CONV, x, w, None, settings._replace(extent=()))


def _data_gradient(dy: Tensor, w: Tensor, x_shape: Sequence[int], settings: Settings) -> Tensor:
    return apply(CONV_TRANSPOSE, dy, w, None, transposed_settings(dy.shape, w.shape, x_shape, settings))


def transposed_settings(
    y_shape: Sequence[int], w_shape: Sequence[int], x_shape: Sequence[int], settings: Settings
) -> Settings:
    """Of the transposed convolution that is this one's data gradient."""
    axes = zip(x_shape[2:], y_shape[2:], overhangs(w_shape[2:], settings), settings.stride, strict=True)
    unread = tuple(size - (windows - 1) * step - overhang for size, windows, overhang, step in axes)
    return settings._replace(extent=unread)


def _weight_gradient(x: Tensor, dy: Tensor, w_shape: Sequence[int], settings: Settings) -> Tensor:
    return apply(CONV_BACKWARD_WEIGHTS, x, dy, None, settings._replace(extent=tuple(w_shape[2:])))


def _within_the_last_window(grad: Tensor, settings: Settings) -> tuple[Tensor, Settings]:
    """Output padding of a whole stride would make room for one more window than the input has positions."""
    padding = list(settings.padding)
    for axis, (extra, step) in enumerate(zip(settings.extent, settings.stride, strict=True)):
        if extra >= step:
            after = padding[2 * axis + 1] - extra
            grad = grad.narrow(2 + axis, 0, grad.shape[2 + axis] + min(after, 0))
            padding[2 * axis + 1] = max(after, 0)
    return grad, settings._replace(padding=tuple(padding))
