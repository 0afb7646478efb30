"""Converters of the operators that only training has."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from graphconv.graph.base import unused_name
from graphconv.graph.keeping import offer_kept
from graphconv.graph.normalizing import norm_statistics
from graphconv.ir.decompositions import ROWS
from graphconv.ir.operations import Value
from graphconv.torch.compiling.arithmetic import apply_row
from graphconv.torch.compiling.layers import kind_and_settings
from graphconv.torch.compiling.traced import CASTS, aten, example_of, name_in_layer, require
from graphconv.torch.compiling.training import calls
from graphconv.torch.compiling.translation import Translation, converts
from graphconv.torch.operators import (
    CONV,
    CONV_BACKWARD_WEIGHTS,
    CONV_TRANSPOSE,
    Settings,
    add_to_graph,
    transposed_settings,
)

CONVOLUTION_GRADIENTS = aten.convolution_backward.default


@converts(CONVOLUTION_GRADIENTS)
def _convolution_gradients(
    call: Translation, gradient: Any, input: Any, weight: Any, bias_sizes: Any, *arguments: Any
) -> tuple[Value | None, ...]:
    """Both read the gradient in one plan, and share what they prepare of it alike. The bias's is a sum."""
    *geometry, (needs_input, needs_weight, _) = arguments
    kind, settings = kind_and_settings(call, weight, *geometry)
    dy, weight_shape = call.value(gradient), call.shape(weight)
    is_transposed = kind == CONV_TRANSPOSE
    require(
        all(extra < step for extra, step in zip(settings.extent, settings.stride, strict=False)),
        "its output padding is a whole stride",
    )

    def convolve(kind: str, operands: Sequence[Value], settings: Settings, role: str, **more: Any) -> Value:
        result = add_to_graph(call.graph, kind, operands, settings, call.device, _name(call, role), **more)
        return offer_kept(call.graph, result, call.kept.get(weight, {}))

    of_input = of_weight = None
    if needs_weight:
        operands = (dy, call.value(input)) if is_transposed else (call.value(input), dy)
        of_filter = settings._replace(extent=weight_shape[2:])
        of_weight = convolve(
            CONV_BACKWARD_WEIGHTS,
            operands,
            of_filter,
            "weight_gradient",
            out_dtype=torch.float32 if _is_widened(call.node) else None,
        )
    if needs_input and is_transposed:
        of_input = convolve(CONV, (dy, call.value(weight)), settings._replace(extent=()), "data_gradient")
    elif needs_input:
        backwards = transposed_settings(dy.shape, weight_shape, call.shape(input), settings)
        of_input = convolve(CONV_TRANSPOSE, (dy, call.value(weight)), backwards, "data_gradient")
    return of_input, of_weight


@converts(aten.threshold_backward.default)
def _threshold_gradient(call: Translation, gradient: Any, input: Any, threshold: float) -> Value:
    return apply_row(call, ROWS["where"], call.graph.le(call.stored(input), threshold), 0, gradient)


@converts(aten.leaky_relu_backward.default)
def _leaky_relu_gradient(
    call: Translation, gradient: Any, input: Any, slope: float, is_result: bool
) -> Value:
    sloped = apply_row(call, ROWS["mul"], gradient, slope)
    return apply_row(call, ROWS["where"], call.graph.gt(call.stored(input), 0), gradient, sloped)


@converts(calls.norm_statistics)
def _norm_statistics(call: Translation, input: Any, groups: int, eps: float, joins_samples: bool) -> Value:
    return norm_statistics(call.graph, call.stored(input), groups, eps, joins_samples, call.layer)


@converts(calls.norm_sums)
def _norm_sums(call: Translation, gradient: Any, input: Any, joins_samples: bool) -> Value:
    """One reduction with twice the rows, whose second half finds the gradient in the cache."""
    graph, rank = call.graph, len(call.shape(input))
    halves = np.arange(2, dtype=np.float32).reshape(2, *[1] * rank)
    factors = graph.where(graph.constant(unused_name(graph, "halves"), halves), call.stored(input), 1)
    products = graph.mul(call.value(gradient, torch.float32), factors)
    sums = graph.sum(products, (*[1] * joins_samples, *range(3, rank + 1)), True, name=call.name)
    return graph.reshape(sums, (-1, call.shape(input)[1]))


def _is_widened(gradients: fx.Node) -> bool:
    """Whether the weight's gradient is only cast to float32, as under autocast. It is then never rounded."""
    readers = [reader for member in gradients.users if member.args[1] == 1 for reader in member.users]
    return all(each.target in CASTS and example_of(each).dtype == torch.float32 for each in readers)


def _name(call: Translation, role: str) -> str:
    return unused_name(call.graph, name_in_layer(call.node, role))
