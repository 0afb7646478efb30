"""A bias whose channel's mean is taken out next has a gradient of zero, which needs no pass over dy."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from graphconv.torch.compiling import whole_calls

_CONVOLUTIONS = (
    torch.conv1d, torch.conv2d, torch.conv3d, torch.conv_transpose1d, torch.conv_transpose2d,
    torch.conv_transpose3d,
)  # fmt: skip
# With the argument that says whether it measures its input.
_NORMS: dict[Any, str] = {F.batch_norm: "training", F.instance_norm: "use_input_stats"}


def spare_idle_biases(graph: fx.Graph) -> None:
    """In a graph of Dynamo's."""
    for conv in list(graph.nodes):
        if conv.target not in _CONVOLUTIONS or len(conv.args) < 3 or len(conv.users) != 1:
            continue
        (norm,), bias = conv.users, conv.args[2]
        if norm.target in _NORMS and isinstance(bias, fx.Node) and whole_calls.is_plain(conv):
            given = inspect.signature(norm.target).bind(*norm.args, **norm.kwargs)
            given.apply_defaults()
            has_batch = conv.meta["example_value"].ndim == conv.args[1].meta["example_value"].ndim
            if (
                has_batch
                and given.arguments["input"] is conv
                and given.arguments[_NORMS[norm.target]] is True
            ):
                with graph.inserting_before(conv):
                    conv.update_arg(2, idle := graph.call_function(idle_bias, (bias,)))
                idle.meta = {**conv.meta, "example_value": bias.meta["example_value"]}


def idle_bias(bias: Tensor) -> Tensor:
    return _with_zero_gradient(bias)


class _ZeroGradient(torch.autograd.Function):
    """Zeros and not None, for which DistributedDataParallel would wait."""

    @staticmethod
    def forward(ctx: Any, bias: Tensor) -> Tensor:
        ctx.form = bias.shape, bias.dtype, bias.device
        return bias.view_as(bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        shape, dtype, device = ctx.form
        return torch.zeros(shape, dtype=dtype, device=device)


_with_zero_gradient: Callable[[Tensor], Tensor] = _ZeroGradient.apply
