"""Which nodes a plan can compute, and what PyTorch should decompose so that it can compute more."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload

from graphconv.core.errors import GraphConvError
from graphconv.torch.compiling.arithmetic import row_converter
from graphconv.torch.compiling.layers import CONVOLUTIONS
from graphconv.torch.compiling.moves import FILLS
from graphconv.torch.compiling.traced import (
    aten,
    device_of,
    example_of,
    hinted,
    is_host_scalar,
    is_member,
    is_size,
    is_view,
    require,
    tensors_of,
)
from graphconv.torch.compiling.training import kept
from graphconv.torch.compiling.training.decompositions import training_decompositions
from graphconv.torch.compiling.training.gradients import CONVOLUTION_GRADIENTS
from graphconv.torch.compiling.translation import CONVERTERS, Converter, Translation
from graphconv.torch.options import DEVICE_TYPES, FLOAT_TYPES, Options

_TYPES = (*FLOAT_TYPES, torch.bool)
_FINDING_INDICES = (aten.argmax.default, aten.argmin.default)


def converter_of(target: object) -> Converter | None:
    if not isinstance(target, OpOverload):
        return None
    return CONVERTERS.get(target) or CONVERTERS.get(target.overloadpacket) or row_converter(target)


def decompositions(*, trains: bool) -> dict[Any, Callable[..., Any]]:
    """For operators with no converter. Those that Inductor keeps whole, such as attention, stay so."""
    from torch._decomp import core_aten_decompositions
    from torch._inductor.decomposition import select_decomp_table

    inductors = select_decomp_table()
    table = {
        target: function
        for target, function in core_aten_decompositions().items()
        if converter_of(target) is None and (target in inductors or _is_elementwise(target))
    }
    return table | training_decompositions() if trains else table


def is_convolution(node: fx.Node) -> bool:
    return node.target in CONVOLUTIONS or node.target is CONVOLUTION_GRADIENTS


def is_free(node: fx.Node) -> bool:
    """Whether each reader may as well work it out for itself: a view, a fill or a comparison."""
    return (
        is_view(node)
        or node.target in (*FILLS, kept.with_transforms)
        or [each.dtype for each in tensors_of(node)] == [torch.bool]
    )


def refusal(node: fx.Node, options: Options) -> str | None:
    """Why no plan can compute it, judged by translating it alone at the traced sizes."""
    try:
        _try(node, options)
    except GraphConvError as error:
        return str(error)
    return None


def _is_elementwise(target: object) -> bool:
    return isinstance(target, OpOverload) and torch.Tag.pointwise in target.tags


def _try(node: fx.Node, options: Options) -> None:
    if is_size(node):
        hinted(example_of(node))
        return
    if node.target in kept.OPERATORS:  # they are there only for convolutions that plans take
        return
    converter, device = converter_of(node.target), device_of(node)
    require(converter and device, "graphconv has no such operation")
    assert device is not None
    require(device.type in (*DEVICE_TYPES, "meta"), f"it runs on {device}")
    result = hinted(tensors_of(node)[0])
    require(result.dtype in _TYPES or node.target in _FINDING_INDICES, f"its result is {result.dtype}")
    require(result.numel(), "its result is empty")
    for operand in map(example_of, node.all_input_nodes):
        if isinstance(operand, Tensor) and not (is_host_scalar(operand) and not operand.is_complex()):
            require(operand.device == device, f"it reads a tensor on {operand.device}")
            require(operand.dtype in _TYPES, f"it reads a tensor of {operand.dtype}")
    outside = {source: hinted(example_of(source)) for source in node.all_input_nodes}
    trial = Translation(outside, device, options, has_data=False)
    trial.add(node, converter)
    for user in filter(is_member, node.users):
        index: Any = user.args[1]
        require(not user.users or index < len(trial.members(node)), "its statistics or indices are read")
