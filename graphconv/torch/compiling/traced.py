"""What PyTorch's trace says of a node of an ATen graph: its value's form, its kind and its layer."""

import operator
import re
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload

from graphconv.core.errors import InvalidValueError

aten = torch.ops.aten

# In a placeholder's `meta`: what the model calls the tensor, and whether it is a parameter or a buffer.
NAME, ROLE = "graphconv_name", "graphconv_role"
PARAMETER, BUFFER = "parameter", "buffer"
# In the `meta` of a tensor that only the backward pass reads, in both graphs: it may lie channels-last.
ONLY_SAVED = "graphconv_only_saved"

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
SIZE_QUERIES = (aten.sym_size.int, aten.sym_numel.default)
CASTS = (aten._to_copy.default, torch.ops.prims.convert_element_type.default)

_NAMES_OF_THE_MODEL = ("self", "fn")
_OF_ONE_OPERATOR = [f"torch.nn.modules.{each}" for each in ("activation", "padding", "pooling", "upsampling")]
_NOT_LAYERS = ("_modules", "_orig_mod", "__dict__", "__self__")


class UnsupportedError(InvalidValueError):
    """This use of an operator is for PyTorch to compute."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise UnsupportedError(otherwise)


def example_of(node: fx.Node) -> Any:
    """The fake tensor, the tuple of them or the symbolic number that the trace found."""
    return node.meta.get("val")


def tensors_of(node: fx.Node) -> list[Tensor]:
    example = example_of(node)
    members = example if isinstance(example, tuple | list) else [example]
    return [member for member in members if isinstance(member, Tensor)]


def device_of(node: fx.Node) -> torch.device | None:
    return next((tensor.device for tensor in tensors_of(node)), None)


def is_argument(node: fx.Node) -> bool:
    """Or a constant tensor, which the stages get in the same way."""
    return node.op == "placeholder" or (node.op == "get_attr" and bool(tensors_of(node)))


def is_number(node: fx.Node) -> bool:
    return isinstance(example_of(node), (int, float, *SYMBOLS))


def is_size(node: fx.Node) -> bool:
    """Whether it works out a number from shapes and other numbers."""
    if node.op != "call_function" or not is_number(node):
        return False
    return node.target in SIZE_QUERIES or all(map(is_number, node.all_input_nodes))


def is_member(node: fx.Node) -> bool:
    """Whether it picks one of an operator's several results."""
    return node.target is operator.getitem


def is_view(node: fx.Node) -> bool:
    if is_member(node):
        return is_view(node.all_input_nodes[0])
    return isinstance(node.target, OpOverload) and (
        node.target.is_view or node.target is aten._unsafe_view.default
    )


def is_host_scalar(example: object) -> bool:
    """PyTorch takes such a tensor for a number, beside tensors on any device."""
    return isinstance(example, Tensor) and example.ndim == 0 and example.device.type == "cpu"


def is_random(node: fx.Node) -> bool:
    """A checkpoint's draw is an argument of the operator that notes or sets the generator's state."""
    operators = (each for each in (node.target, *node.args[:2]) if isinstance(each, OpOverload))
    return any(torch.Tag.nondeterministic_seeded in each.tags for each in operators)


def handles_a_generator(node: fx.Node) -> bool:
    """Whether it is a checkpoint's draw, or one of its results. Inductor cannot trace those again."""
    whole = node.all_input_nodes[0] if is_member(node) else node
    return (
        handles_a_generator(whole)
        if is_member(whole)
        else is_random(whole) and not isinstance(whole.target, OpOverload)
    )


def is_incoming_gradient(node: fx.Node) -> bool:
    """By its name, as PyTorch's partitioner knows it."""
    return node.op == "placeholder" and "tangents" in node.name and isinstance(example_of(node), Tensor)


def is_elementwise(node: fx.Node) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) and not is_random(node)
    return is_pointwise or node.target in CASTS


def operator_name(node: fx.Node) -> str:
    target = node.target.overloadpacket if isinstance(node.target, OpOverload) else node.target
    return getattr(target, "__name__", str(target))


def layer_name(node: fx.Node) -> str:
    """The path of the innermost module that made the call, as `named_modules` has it."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}  # of a gradient
    path, _ = next(reversed(stack.values()), ("", None))
    # Dynamo writes an expression, such as getattr(L['self']._modules['blocks'], '0').conv
    words = [key or word for key, word in re.findall(r"'([^']*)'|(\w+)", path.replace("getattr(", ""))][1:]
    start = 1 if words and words[0] in _NAMES_OF_THE_MODEL else 0
    return ".".join(word for word in words[start:] if word not in _NOT_LAYERS)


def is_all_of_its_module(node: fx.Node) -> bool:
    """Whether it alone does a call of one of PyTorch's modules without weights, such as a pooling."""
    stack = node.meta.get("nn_module_stack", {})
    _, kind = next(reversed(stack.values()), ("", None))
    beside = [each for each in (*node.all_input_nodes, *node.users) if each.op == "call_function"]
    return getattr(kind, "__module__", "") in _OF_ONE_OPERATOR and not any(
        list(each.meta.get("nn_module_stack", {})) == list(stack) and not is_member(each) for each in beside
    )


def name_in_layer(node: fx.Node, name: str) -> str:
    return f"{layer_name(node)}.{name}".strip("._")


def hinted(example: Any) -> Any:
    """With the numbers of the traced call for its symbols, and no data. Asking sets no guard."""
    if isinstance(example, Tensor):
        require(example.layout == torch.strided, "a tensor is not dense")
        shape, strides = hinted(example.shape), hinted(example.stride())
        return torch.empty_strided(shape, strides, dtype=example.dtype, device="meta")
    if isinstance(example, tuple | list):
        return tuple(map(hinted, example))
    if isinstance(example, SYMBOLS):
        require(example.node.hint is not None, "a size or a number depends on the data")
        return example.node.hint
    return example


def is_fixed(example: object) -> bool:
    """Whether it is a tensor whose shape and strides are the same in every call."""
    return isinstance(example, Tensor) and all(
        isinstance(size, int) for size in (*example.shape, *example.stride())
    )
