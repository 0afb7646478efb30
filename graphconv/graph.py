"""The graph builder. Each call checks its arguments at once and returns a value of known shape."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphconv import reports
from graphconv.accuracy import parse_tolerance
from graphconv.activations import ActivationLike, Epilogue, parse_activation
from graphconv.algorithms import AlgorithmLike, parse_algorithm
from graphconv.dtypes import DType, parse_dtype
from graphconv.errors import InvalidTypeError, InvalidValueError
from graphconv.names import UniqueNames
from graphconv.operations import Constant, Convolution, Elementwise, Operation, Program, Value
from graphconv.problems import PaddingLike, PerAxis, forward_problem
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
        data = np.array(source, stored.numpy, order="C")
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
        groups: int = 1,
        activation: ActivationLike = None,
        out_dtype: Any = None,
        algorithm: AlgorithmLike | None = None,
        tolerance: float | None = None,
        name: str | None = None,
    ) -> Value:
        """Cross-correlation, as in PyTorch. `algorithm` and `tolerance` override the plan's."""
        what = _label("conv", name)
        self._check_values(what, input=input, weight=weight)
        problem = forward_problem(
            input.spec,
            weight.spec,
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
            out_dtype=None if out_dtype is None else parse_dtype(out_dtype, f"{what}: out_dtype"),
            operation=what,
        )
        if bias is not None:
            self._check_values(what, bias=bias)
            if bias.shape != weight.shape[:1]:
                raise InvalidValueError(
                    f"{what}: the bias has shape {bias.shape}, and needs one value for each "
                    f"output channel: {weight.shape[:1]}"
                )
        epilogue = Epilogue(after_bias=parse_activation(activation, what))
        patterns = None if algorithm is None else parse_algorithm(algorithm, what)
        tolerance = parse_tolerance(tolerance, what)
        result = self._result("conv", name, problem.y)
        self._operations.append(
            Convolution(
                result.name, problem, input, weight, result, bias,
                epilogue=epilogue, algorithm=patterns, tolerance=tolerance,
            )
        )  # fmt: skip
        return result

    def add(self, input: Value, other: Value, *, name: str | None = None) -> Value:
        """The sum, with broadcasting. Operands of different types give float32."""
        what = _label("add", name)
        self._check_values(what, input=input, other=other)
        try:
            shape = np.broadcast_shapes(input.shape, other.shape)
        except ValueError:
            raise InvalidValueError(
                f"{what}: shapes {input.shape} and {other.shape} do not broadcast: "
                "counting from the last axis, sizes must be equal or 1"
            ) from None
        dtype = input.dtype if input.dtype == other.dtype else DType.FLOAT32
        leader = other if other.shape == shape != input.shape else input
        spec = TensorSpec.activations(shape, dtype, channels_last=leader.spec.channels_last)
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

    def _activate(self, input: Value, activation: tuple[Any, ...], name: str | None) -> Value:
        what = _label(activation[0], name)
        self._check_values(what, input=input)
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


def _check_name(name: object) -> None:
    if not isinstance(name, str):
        raise InvalidTypeError(f"a name must be text, not a {type(name).__name__}; it is the first argument")
    if not name:
        raise InvalidValueError("a name must not be empty")
