"""The operators that make kept transforms in an ATen graph, and that hand them to its convolutions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graphconv.core.dtypes import parse_dtype
from graphconv.core.problems import ConvProblem, forward_problem
from graphconv.core.tensors import TensorSpec
from graphconv.graph import Graph
from graphconv.graph.keeping import add_kept_transform
from graphconv.ir.operations import Value
from graphconv.numerics.winograd.keeping import KeptForm
from graphconv.torch.compiling.traced import example_of
from graphconv.torch.compiling.translation import Translation, converts
from graphconv.torch.compiling.whole_calls import whole_operator
from graphconv.torch.runners import Runner


def layer_problem(
    dtype: torch.dtype, x_shape: Sequence[int], w_shape: Sequence[int], padding: Sequence[int],
    dilation: Sequence[int], groups: int, *, weights_last: bool = True,
) -> ConvProblem:  # fmt: skip
    """At stride 1. Training keeps its images channels-last."""
    x, w = (
        TensorSpec.activations(tuple(shape), parse_dtype(dtype, "conv"), channels_last=last)
        for shape, last in ((x_shape, True), (w_shape, weights_last))
    )
    return forward_problem(x, w, padding=list(padding), dilation=list(dilation), groups=groups)


@whole_operator(
    "Tensor source, str role, int[] tile, bool mirrored, int[] x_shape, int[] w_shape, int[] padding, "
    "int[] dilation, int groups"
)
def kept_transform(source: Tensor, role: str, tile: Sequence[int], mirrored: bool, *geometry: Any) -> Tensor:
    """Even where its stage runs in PyTorch, since the backward pass's may not."""
    graph, form = Graph(), KeptForm(role, tuple(tile), mirrored)
    given = graph.input("source", source.shape, source.dtype, channels_last=True)
    graph.output(
        "kept", add_kept_transform(graph, given, layer_problem(source.dtype, *geometry), form, "kept")
    )
    return Runner(graph, source.device, None, "torch.compile")([source])[0]


@whole_operator("Tensor weight, Tensor[] kept, str roles, int[] tile, bool mirrored")
def with_transforms(weight: Tensor, *offered: Any) -> Tensor:
    """The weight itself. A convolution in a plan that reads it may read the kept tensors instead."""
    return weight


OPERATORS = kept_transform, with_transforms


@converts(kept_transform)
def _kept_transform(
    call: Translation, source: Any, role: str, tile: Sequence[int], mirrored: bool, *geometry: Any
) -> Value:
    problem, form = layer_problem(example_of(source).dtype, *geometry), KeptForm(role, tuple(tile), mirrored)
    return add_kept_transform(call.graph, call.value(source), problem, form, call.name)


@converts(with_transforms)
def _with_transforms(
    call: Translation, weight: Any, kept: Any, roles: str, tile: Sequence[int], mirrored: bool
) -> Value:
    forms = (KeptForm(role, tuple(tile), mirrored) for role in roles)
    call.kept[call.node] = dict(zip(forms, map(call.raw_bytes, kept), strict=True))
    return call.value(weight)
