"""The state of turning some nodes of an ATen graph into a graphconv Graph."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, fx

from graphconv.core.dtypes import DType, parse_dtype
from graphconv.core.layer_names import layer_of, next_call
from graphconv.core.tensors import Shape, TensorSpec
from graphconv.graph import Graph
from graphconv.graph.base import declare_input, unused_name
from graphconv.graph.decomposing import cast, laid_out
from graphconv.ir.operations import Convolution, Operation, Value
from graphconv.numerics.winograd.keeping import KeptForm
from graphconv.planning.passes.memory_order import FEWEST_CHANNELS_LAST
from graphconv.torch.compiling.traced import (
    NAME,
    UnsupportedError,
    example_of,
    hinted,
    is_all_of_its_module,
    is_host_scalar,
    is_member,
    is_size,
    is_view,
    layer_name,
    name_in_layer,
    operator_name,
    tensors_of,
)
from graphconv.torch.options import FLOAT_TYPES, Options
from graphconv.torch.tensors import without_repeats

# Takes a Translation, and then the arguments of the operator that it stands for.
Converter = Callable[..., Any]
AnyConverter = TypeVar("AnyConverter", bound=Converter)

# By an operator's overload, or by the packet of all its overloads.
CONVERTERS: dict[Any, Converter] = {}

# What constants alone decide is worked out at once, unless that makes more elements than they have, or this.
_MOST_FOLDED_ELEMENTS = 2**16


def converts(*operators: Any) -> Callable[[AnyConverter], AnyConverter]:
    def enter(converter: AnyConverter) -> AnyConverter:
        CONVERTERS.update(dict.fromkeys(operators, converter))
        return converter

    return enter


@dataclass(frozen=True)
class Variable:
    """An operand of arithmetic that is a number, and may be another in each call."""

    node: fx.Node


class Input(NamedTuple):
    node: fx.Node
    prepare: Callable[[Any], Tensor] | None  # makes the graph's input from the node's value, if they differ


class Origin(NamedTuple):
    """Of a value of the graph. It holds for any equal stage too."""

    place: int  # of its node, among the stage's sources and then its nodes
    ending: str  # what its name has after the layer's


class Translation:
    """A graph under construction. `outside` has the tensor or number of each node that it does not compute.

    It takes the data of `constants`, and of `variables` not even the number. Without `has_data` every tensor
    is on the meta device, and the graph serves for planning alone.
    """

    node: fx.Node  # the one being translated

    def __init__(
        self, outside: Mapping[fx.Node, Any], device: torch.device, options: Options,
        constants: Collection[fx.Node] = (), variables: Collection[fx.Node] = (), *, has_data: bool = True,
    ) -> None:  # fmt: skip
        self.graph, self.device, self.options = Graph(), device, options
        self.data_device = device if has_data else torch.device("meta")
        self.inputs: list[Input] = []
        self.origins: dict[str, tuple[fx.Node, str]] = {}  # each value's node, and an Origin's ending
        self.kept: dict[fx.Node, dict[KeptForm, Value]] = {}  # the transforms that come with a weight
        self._outside, self._variables = outside, variables
        # Numbers, and tensors whose data is known. A tuple of either stands for several results.
        self._known = {
            node: held.detach() if node in constants else held
            for node, held in outside.items()
            if node in constants or not isinstance(held, Tensor | tuple)
        }
        self._values: dict[fx.Node, Any] = {}
        self._casts: dict[tuple[Value, DType], Value] = {}

    @property
    def dtype(self) -> torch.dtype:
        """PyTorch's type for the node's first result."""
        return tensors_of(self.node)[0].dtype

    @property
    def name(self) -> str:
        """For the node's result: the operator's, under its layer's, unless that does nothing else."""
        if is_all_of_its_module(self.node):
            return self.layer
        return unused_name(self.graph, name_in_layer(self.node, operator_name(self.node)))

    @property
    def layer(self) -> str:
        """The name for an operator that is usually all that its module does."""
        return next_call(layer_name(self.node) or operator_name(self.node), self.graph._names)

    @property
    def computed(self) -> Mapping[fx.Node, Any]:
        """The value of each node that the graph reads or computes, or a tuple of them."""
        return self._values

    def add(self, node: fx.Node, converter: Converter | None) -> None:
        """Sizes and members need no converter. Raises a GraphConvError if it cannot."""
        self.node = node
        if is_size(node) or self._can_fold(node):
            self._known[node] = self.evaluated(self._known_or_blank)
        elif is_member(node):
            whole, index = node.args
            assert isinstance(whole, fx.Node)
            self._values[node] = self._values[whole][index]
        else:
            assert converter is not None
            arguments, keywords = fx.node.map_arg((node.args, node.kwargs), self._resolved)
            try:
                _signature(converter).bind(self, *arguments, **keywords)
            except TypeError as error:
                raise UnsupportedError(f"graphconv lacks this form of it ({error})") from None
            with self.naming_after(node):
                result = converter(self, *arguments, **keywords)
            (self._known if isinstance(result, Tensor) else self._values)[node] = result

    def turn_channels_last(self, node: fx.Node) -> None:
        """For all its readers. The planner turns only what is not an output, and training saves the most."""
        value = self._values[node]
        spec = TensorSpec.activations(value.shape, value.dtype, channels_last=True)
        if value.shape[1] >= FEWEST_CHANNELS_LAST and not spec.lies_like(value.spec.strides):
            with self.naming_after(node):
                self._values[node] = laid_out(self.graph, value, spec, self.name)

    @contextlib.contextmanager
    def naming_after(self, node: fx.Node) -> Iterator[None]:
        """The operations that are added meanwhile belong to the node's layer."""
        self.node, earlier = node, len(self.graph._operations)
        as_layer = self.layer
        yield
        for operation in self.graph._operations[earlier:]:
            self.origins[operation.name] = node, _ending(operation, node, as_layer)

    def origins_in(self, nodes: Sequence[fx.Node]) -> dict[str, Origin]:
        places = {node: index for index, node in enumerate(nodes)}
        return {name: Origin(places[node], ending) for name, (node, ending) in self.origins.items()}

    def members(self, node: fx.Node) -> Sequence[Any]:
        """Of a node with several results. Those that a plan does not compute are None, or left out."""
        members: Sequence[Any] = self._known[node] if node in self._known else self._values[node]
        return members

    def evaluated(self, operand: Callable[[fx.Node], Any]) -> Any:
        """What PyTorch makes of the node, from these operands."""
        arguments, keywords = fx.node.map_arg((self.node.args, self.node.kwargs), operand)
        if "device" in keywords:
            keywords = {**keywords, "device": self.data_device}
        assert callable(self.node.target)
        return self.node.target(*arguments, **keywords)

    def blank(self, node: fx.Node) -> Any:
        """A number, or a tensor with the node's shape and no data."""
        if not isinstance(example := example_of(node), Tensor):
            return self._known[node]
        return torch.empty(self.shape(node), dtype=example.dtype, device="meta")

    def shape(self, node: fx.Node) -> Shape:
        """Asking does not make the tensor an input."""
        holder = next(each for each in (self._values, self._known, self._outside) if node in each)
        return tuple(holder[node].shape)

    def stored(self, operand: object) -> Value:
        """The operand's values, perhaps in a narrower type than its own. A truth value is 0 or 1."""
        if not isinstance(operand, fx.Node):
            raise UnsupportedError(f"{operand!r} is not a tensor")
        if operand not in self._values:
            is_known = operand in self._known
            self._values[operand] = self._constant(operand) if is_known else self._input(operand)
        value: Value = self._values[operand]
        return value

    def value(self, operand: Any, dtype: torch.dtype | None = None) -> Value:
        """In `dtype`, and by default in the operand's own type, if that is one of ours."""
        value, dtype = self.stored(operand), dtype or example_of(operand).dtype
        return self.as_type(value, dtype) if dtype in FLOAT_TYPES else value

    def raw_bytes(self, operand: fx.Node) -> Value:
        """Of an int8 tensor that stands for no numbers."""
        if operand not in self._values:
            self.inputs.append(Input(operand, None))
            self._values[operand] = self.graph.input(self._name_of(operand), self.shape(operand), DType.INT8)
        value: Value = self._values[operand]
        return value

    def optional(self, operand: object) -> Value | None:
        return None if operand is None else self.value(operand)

    def as_type(self, value: Value, dtype: torch.dtype, *, must_round: bool = True) -> Value:
        wanted = parse_dtype(dtype, "cast")
        if value.dtype is wanted:
            return value
        if not must_round:
            return cast(self.graph, value, wanted, must_round=False)
        if (value, wanted) not in self._casts:
            self._casts[value, wanted] = cast(self.graph, value, wanted)
        return self._casts[value, wanted]

    def term(self, operand: Any) -> Any:
        """A value for a tensor or a variable. Anything else stays as it is."""
        if isinstance(operand, Variable):
            return self._scalar_input(operand.node)
        return self.value(operand) if isinstance(operand, fx.Node) else operand

    def _can_fold(self, node: fx.Node) -> bool:
        sources = node.all_input_nodes
        operands = [self._known.get(source) for source in sources]
        if any(operand is None for operand in operands) or any(each in self._variables for each in sources):
            return False
        if is_member(node):
            return True
        sizes = [without_repeats(operand).numel() for operand in operands if isinstance(operand, Tensor)]
        made = sum(result.numel() for result in hinted(tensors_of(node)))
        return bool(sizes) and (is_view(node) or made <= max(sum(sizes), _MOST_FOLDED_ELEMENTS))

    def _known_or_blank(self, node: fx.Node) -> Any:
        return self._known[node] if node in self._known else self.blank(node)

    def _resolved(self, node: fx.Node) -> Any:
        """Tensors stay nodes until a converter asks for them, in the type that it needs."""
        if node in self._variables:
            return Variable(node)
        return node if isinstance(example_of(node), Tensor) else self._known[node]

    def _constant(self, node: fx.Node) -> Value:
        tensor, name = self._known[node], self._name_of(node)
        data = without_repeats(tensor if tensor.dtype in FLOAT_TYPES else tensor.float())
        if data.is_meta:
            value = self.graph.constant(name, shape=data.shape, dtype=data.dtype)
        else:
            value = self.graph.constant(name, data)
        return value if data.shape == tensor.shape else self.graph.expand(value, tensor.shape)

    def _input(self, node: fx.Node) -> Value:
        tensor = self._outside[node]
        is_ours = tensor.dtype in FLOAT_TYPES
        if is_host_scalar(example_of(node)) and not (is_ours and self.device.type == "cpu"):
            return self._scalar_input(node)
        if tensor.dtype == torch.bool and (mask := self._mask_input(node)):
            return mask
        self.inputs.append(Input(node, None if is_ours else Tensor.float))
        dtype = parse_dtype(tensor.dtype, node.name) if is_ours else DType.FLOAT32
        spec, name = TensorSpec(tuple(tensor.shape), dtype, tensor.stride()), self._name_of(node)
        for channels_last in (False, True):
            usual = TensorSpec.activations(spec.shape, dtype, channels_last=channels_last)
            if usual.lies_like(spec.strides):
                return declare_input(self.graph, name, usual)
        if 0 in spec.strides or spec.span_bytes != spec.nbytes:  # it is copied on each call
            usual = TensorSpec.activations(spec.shape, dtype, channels_last=spec.channels_last)
            return declare_input(self.graph, name, usual)
        order = spec.order
        self.inputs[-1] = Input(node, functools.partial(_in_order, order, getattr(torch, dtype)))
        in_order = declare_input(self.graph, name, TensorSpec.dense(spec.permuted(order).shape, dtype))
        return self.graph.permute(in_order, [order.index(axis) for axis in range(len(order))])

    def _mask_input(self, node: fx.Node) -> Value | None:
        """Such as a dropout's, whose bytes are read where they lie. None unless that is a usual order."""
        tensor = self._outside[node]
        for channels_last in (False, True):
            usual = TensorSpec.activations(tuple(tensor.shape), DType.INT8, channels_last=channels_last)
            if usual.lies_like(tensor.stride()):
                self.inputs.append(Input(node, lambda mask: mask.view(torch.int8)))
                value = declare_input(self.graph, self._name_of(node), usual)
                return cast(self.graph, value, DType.FLOAT32, must_round=False)
        return None

    def _scalar_input(self, node: fx.Node) -> Value:
        self.inputs.append(Input(node, functools.partial(_as_scalar, self.device)))
        return self.graph.input(self._name_of(node), ())

    def _name_of(self, node: fx.Node) -> str:
        name = unused_name(self.graph, node.meta.get(NAME) or name_in_layer(node, node.name))
        self.origins[name] = node, "" if NAME in node.meta else f".{node.name}"
        return name


_signature = functools.cache(inspect.signature)


def _ending(operation: Operation, node: fx.Node, as_layer: str) -> str:
    layer = layer_name(node)
    if layer_of(operation.name) == layer_of(as_layer) and (layer or isinstance(operation, Convolution)):
        return ""
    return "." + operation.name.removeprefix(f"{layer}.")


def _in_order(order: Shape, dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor.permute(order).to(dtype)


def _as_scalar(device: torch.device, number: Any) -> Tensor:
    return torch.full((), float(number), dtype=torch.float32, device=device)
