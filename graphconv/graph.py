"""The graph builder. Each call checks its arguments at once and returns a value of known shape."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphconv import reports
from graphconv.accuracy import parse_tolerance
from graphconv.activations import ActivationLike, Epilogue, parse_activation
from graphconv.algorithms import AlgorithmLike, parse_algorithm
from graphconv.convolutions import check_call, check_epilogue, with_layouts
from graphconv.dtypes import DType, parse_dtype
from graphconv.errors import InvalidTypeError, InvalidValueError
from graphconv.layouts import is_channels_last
from graphconv.names import UniqueNames
from graphconv.operations import Constant, Convolution, Elementwise, Operation, Program, Value
from graphconv.problems import PaddingLike, PerAxis
from graphconv.runtime.arrays import kind_of
from graphconv.tensors import TensorSpec, parse_shape


class Graph:
    """Operations on named inputs and constants. `graphconv.plan` turns it into something that runs."""

    def __init__(self) -> None:
        self._names = UniqueNames()
        self._values: dict[Value, None] = {}
        self._inputs: list[Value] = []
        self._operations: list[Operation] = []
        self._outputs: dict[str, Value] = {}

    def input(
        self, name: str, shape: Sequence[int], dtype: Any = "float32", *, channels_last: bool = False
    ) -> Value:
        """An array that each run supplies. `shape` is channels-first whatever `channels_last` says."""
        what = f"input {name!r}"
        if not isinstance(channels_last, bool | np.bool):
            raise InvalidTypeError(f"{what}: channels_last must be True or False, not {channels_last!r}")
        spec = TensorSpec.activations(
            parse_shape(shape, f"{what}: shape"), parse_dtype(dtype, what), channels_last=channels_last
        )
        self._inputs.append(self._register(Value(self._claim(name), spec)))
        return self._inputs[-1]

    def constant(
        self, name: str, array: Any = None, *, shape: Sequence[int] | None = None, dtype: Any = None
    ) -> Value:
        """A snapshot of `array`, converted to `dtype` if that is given.

        With `shape` instead of an array it holds no data, and serves for planning and profiling.
        """
        what = f"constant {name!r}"
        if (array is None) == (shape is None):
            raise InvalidValueError(f"{what}: give either an array or shape=")
        if array is None:
            spec = TensorSpec.dense(
                parse_shape(shape, f"{what}: shape"), parse_dtype("float32" if dtype is None else dtype, what)
            )
            return self._register(Constant(self._claim(name), spec))
        source = kind_of(array, what).to_numpy(array)
        stored = parse_dtype(source.dtype if dtype is None else dtype, what)
        spec = TensorSpec.dense(parse_shape(source.shape, what), stored)
        data = _converted_copy(source, stored, what)
        data.flags.writeable = False
        return self._register(Constant(self._claim(name), spec, data))

    def output(self, name: str, value: Value) -> None:
        """Have each run return `value` under `name`."""
        _check_name(name)
        self._check_values(f"output {name!r}", value=value)
        if name in self._outputs:
            raise InvalidValueError(f"the graph already has an output named {name!r}: choose another name")
        self._outputs[name] = value

    def conv(
        self,
        input: Value,
        weight: Value,
        bias: Value | None = None,
        *,
        stride: PerAxis = 1,
        padding: PaddingLike = 0,
        dilation: PerAxis = 1,
        groups: int | None = None,
        activation: ActivationLike = None,
        out_dtype: Any = None,
        layout: str | None = None,
        weight_layout: str | None = None,
        algorithm: AlgorithmLike | None = None,
        tolerance: float | None = None,
        name: str | None = None,
    ) -> Value:
        """Cross-correlation, as in PyTorch. `algorithm` and `tolerance` override the plan's.

        `layout` names the axes of the input and the result, and `weight_layout` those of the weight.
        `groups` defaults to the size of a G axis, or else to 1.
        """
        return self._convolve(
            "conv", {"input": input, "weight": weight}, name, algorithm, tolerance,
            bias=bias, activation=activation,
            stride=stride, padding=padding, dilation=dilation, groups=groups,
            out_dtype=out_dtype, layout=layout, weight_layout=weight_layout,
        )  # fmt: skip

    def conv_transpose(
        self,
        input: Value,
        weight: Value,
        bias: Value | None = None,
        *,
        stride: PerAxis = 1,
        padding: PaddingLike = 0,
        output_padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int | None = None,
        activation: ActivationLike = None,
        out_dtype: Any = None,
        layout: str | None = None,
        weight_layout: str | None = None,
        algorithm: AlgorithmLike | None = None,
        tolerance: float | None = None,
        name: str | None = None,
    ) -> Value:
        """As in PyTorch: the weight is (input channels, output channels / groups, filter...).

        `weight_layout` calls those two axes N and C. `padding="same"` multiplies the size by the stride.
        """
        return self._convolve(
            "conv_transpose", {"input": input, "weight": weight}, name, algorithm, tolerance,
            bias=bias, activation=activation,
            stride=stride, padding=padding, output_padding=output_padding, dilation=dilation, groups=groups,
            out_dtype=out_dtype, layout=layout, weight_layout=weight_layout,
        )  # fmt: skip

    def conv_backward_data(
        self,
        dy: Value,
        weight: Value,
        input_shape: Sequence[int],
        *,
        stride: PerAxis = 1,
        padding: PaddingLike = 0,
        dilation: PerAxis = 1,
        groups: int | None = None,
        out_dtype: Any = None,
        layout: str | None = None,
        weight_layout: str | None = None,
        algorithm: AlgorithmLike | None = None,
        tolerance: float | None = None,
        name: str | None = None,
    ) -> Value:
        """The gradient of `conv` with respect to its input. The keywords are the forward call's."""
        return self._convolve(
            "conv_backward_data", {"dy": dy, "weight": weight}, name, algorithm, tolerance, input_shape,
            stride=stride, padding=padding, dilation=dilation, groups=groups,
            out_dtype=out_dtype, layout=layout, weight_layout=weight_layout,
        )  # fmt: skip

    def conv_backward_weights(
        self,
        input: Value,
        dy: Value,
        weight_shape: Sequence[int],
        *,
        stride: PerAxis = 1,
        padding: PaddingLike = 0,
        dilation: PerAxis = 1,
        groups: int | None = None,
        out_dtype: Any = None,
        layout: str | None = None,
        weight_layout: str | None = None,
        algorithm: AlgorithmLike | None = None,
        tolerance: float | None = None,
        name: str | None = None,
    ) -> Value:
        """The gradient of `conv` with respect to its weight. The keywords are the forward call's."""
        return self._convolve(
            "conv_backward_weights", {"input": input, "dy": dy}, name, algorithm, tolerance, weight_shape,
            stride=stride, padding=padding, dilation=dilation, groups=groups,
            out_dtype=out_dtype, layout=layout, weight_layout=weight_layout,
        )  # fmt: skip

    def add(self, input: Value, other: Value, *, name: str | None = None) -> Value:
        """The sum, with broadcasting. Operands of different types give float32."""
        what = _label("add", name)
        self._check_values(what, input=input, other=other)
        _check_floats(what, input, other)
        try:
            shape = np.broadcast_shapes(input.shape, other.shape)
        except ValueError:
            raise InvalidValueError(
                f"{what}: shapes {input.shape} and {other.shape} do not broadcast: "
                "counting from the last axis, sizes must be equal or 1"
            ) from None
        dtype = input.dtype if input.dtype == other.dtype else DType.FLOAT32
        leader = other if other.shape == shape != input.shape else input
        spec = TensorSpec.activations(shape, dtype, channels_last=is_channels_last(leader.spec))
        result = self._result("add", name, spec)
        self._operations.append(Elementwise(result.name, (input, other), result))
        return result

    def relu(self, input: Value, *, name: str | None = None) -> Value:
        return self._activate(input, ("relu",), name)

    def silu(self, input: Value, *, name: str | None = None) -> Value:
        return self._activate(input, ("silu",), name)

    def leaky_relu(self, input: Value, *, negative_slope: float = 0.01, name: str | None = None) -> Value:
        return self._activate(input, ("leaky_relu", negative_slope), name)

    def clamp(
        self, input: Value, *, min: float | None = None, max: float | None = None, name: str | None = None
    ) -> Value:
        return self._activate(input, ("clamp", min, max), name)

    def __repr__(self) -> str:
        return reports.graph_text(snapshot(self))

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return reports.graph_mimebundle(snapshot(self))

    def _convolve(
        self,
        kind: str,
        sources: dict[str, Value],
        name: str | None,
        algorithm: AlgorithmLike | None,
        tolerance: float | None,
        result_shape: Sequence[int] | None = None,
        bias: Value | None = None,
        activation: ActivationLike = None,
        **arguments: Any,
    ) -> Value:
        what = _label(kind, name)
        self._check_values(what, **sources)
        if bias is not None:
            self._check_values(what, bias=bias)
        first, second = sources.values()
        call = check_call(kind, (first.spec, second.spec), result_shape, what, **arguments)
        epilogue = Epilogue(after_bias=parse_activation(activation, what))
        check_epilogue(call.problem, bias, bool(epilogue.after_bias), what)
        patterns = None if algorithm is None else parse_algorithm(algorithm, what)
        tolerance = parse_tolerance(tolerance, what)
        result = self._result(kind, name, call.result)
        conv = Convolution(
            result.name, call.problem, first, second, result, bias,
            epilogue=epilogue, algorithm=patterns, tolerance=tolerance, kind=kind,
        )  # fmt: skip
        self._operations += with_layouts(conv, call, self._names)
        return result

    def _activate(self, input: Value, activation: tuple[Any, ...], name: str | None) -> Value:
        what = _label(activation[0], name)
        self._check_values(what, input=input)
        _check_floats(what, input)
        parsed = parse_activation(activation, what)
        result = self._result(activation[0], name, input.spec)
        self._operations.append(Elementwise(result.name, (input,), result, parsed))
        return result

    def _result(self, kind: str, name: str | None, spec: TensorSpec) -> Value:
        return self._register(Value(self._names.numbered(kind) if name is None else self._claim(name), spec))

    def _register(self, value: Value) -> Value:
        self._values[value] = None
        return value

    def _claim(self, name: str) -> str:
        _check_name(name)
        if name in self._names:
            raise InvalidValueError(f"the graph already has a value named {name!r}: choose another name")
        return self._names.claim(name)

    def _check_values(self, what: str, **values: object) -> None:
        for role, value in values.items():
            if not isinstance(value, Value):
                raise InvalidTypeError(
                    f"{what}: {role} is a {type(value).__name__}, not a value of the graph: "
                    "declare arrays with g.constant(name, array) or g.input(name, shape, dtype)"
                )
            if value not in self._values:
                raise InvalidValueError(f"{what}: {role} {value.name!r} belongs to another graph")


def snapshot(graph: Graph) -> Program:
    """The graph as it is now. What is added to it later does not show."""
    constants = tuple(value for value in graph._values if isinstance(value, Constant))
    return Program(tuple(graph._inputs), constants, tuple(graph._operations), dict(graph._outputs))


def _label(kind: str, name: str | None) -> str:
    return kind if name is None else f"{kind} {name!r}"


def _check_floats(what: str, *values: Value) -> None:
    for value in values:
        if value.dtype.is_integer:
            raise InvalidTypeError(
                f"{what}: {value.name!r} is {value.dtype}, and only convolutions take integers: "
                "make it an output, and do the arithmetic outside the graph"
            )


def _converted_copy(source: NDArray[Any], dtype: DType, what: str) -> NDArray[Any]:
    """A conversion may round, and must lose nothing more."""
    if source.dtype.kind in "cOSU":
        raise InvalidTypeError(f"{what} has type {source.dtype}: give real numbers")
    if dtype.is_integer and not _holds_int8(source):
        raise InvalidValueError(f"{what}: int8 cannot hold its values: round and clip them to [-128, 127]")
    with np.errstate(over="ignore"):
        data = np.array(source, dtype.numpy, order="C")
    if data.dtype != source.dtype and (np.isinf(data) & np.isfinite(source)).any():
        raise InvalidValueError(
            f"{what}: some of its values overflow {dtype}: scale them, or use a wider type"
        )
    return data


def _holds_int8(array: NDArray[Any]) -> bool:
    with np.errstate(invalid="ignore"):
        return array.dtype == np.int8 or np.array_equal(array.astype(np.int8), array)


def _check_name(name: object) -> None:
    if not isinstance(name, str):
        raise InvalidTypeError(f"a name must be text, not a {type(name).__name__}; it is the first argument")
    if not name:
        raise InvalidValueError("a name must not be empty")
