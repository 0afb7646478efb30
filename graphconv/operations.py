"""What a graph is made of: frozen values, and operations that say what to compute but not how."""

from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from graphconv.activations import IDENTITY, Activation, Epilogue
from graphconv.dtypes import DType
from graphconv.layouts import Layout
from graphconv.problems import ConvProblem
from graphconv.tensors import Shape, TensorSpec


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a graph: an input, a constant or an operation's result, whose name it shares."""

    name: str
    spec: TensorSpec

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    def __repr__(self) -> str:
        return f"Value({self.name!r}, {self.shape}, {self.dtype})"


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Value):
    data: NDArray[Any] | None = None  # None stands in for weights when planning and profiling


@dataclass(frozen=True, eq=False)
class Convolution:
    name: str
    problem: ConvProblem
    first: Value  # the problem's sources, in the order of Direction.roles
    second: Value
    result: Value
    bias: Value | None = None
    residual: Value | None = None
    epilogue: Epilogue = field(default_factory=Epilogue)
    algorithm: tuple[str, ...] | None = None  # None leaves it to the plan, like tolerance
    tolerance: float | None = None
    fused: tuple[str, ...] = ()  # the operations that the epilogue took over
    kind: str = "conv"  # the Graph method that made it
    # How the problem sees the sources and the result; the residual is seen as the result is.
    layouts: tuple[Layout | None, ...] = (None, None, None)

    @property
    def operands(self) -> tuple[Value, ...]:
        return tuple(
            value for value in (self.first, self.second, self.bias, self.residual) if value is not None
        )


@dataclass(frozen=True, eq=False)
class Elementwise:
    """The activation of one operand, or of the broadcast sum of two."""

    name: str
    operands: tuple[Value, ...]
    result: Value
    activation: Activation = IDENTITY
    fused: tuple[str, ...] = ()

    @property
    def kind(self) -> str:
        if len(self.operands) == 2:
            return "add"
        return self.activation.kind.value if self.activation else "copy"


@dataclass(frozen=True, eq=False)
class Rearrangement:
    """A copy from a layout to channels-first axes, or back."""

    name: str
    source: Value
    result: Value
    layout: Layout
    to_channels_first: bool
    fused: tuple[str, ...] = ()

    @property
    def kind(self) -> str:
        return "rearrange"

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.source,)

    @property
    def groups(self) -> int:
        return self.layout.groups((self.source if self.to_channels_first else self.result).shape) or 1


Operation = Convolution | Elementwise | Rearrangement


@dataclass(frozen=True)
class Program:
    """A graph at one moment. Each operation comes after those it reads."""

    inputs: tuple[Value, ...]
    constants: tuple[Constant, ...]
    operations: tuple[Operation, ...]
    outputs: dict[str, Value]
