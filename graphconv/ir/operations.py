"""What a graph is made of: frozen values, and operations that say what to compute but not how."""

import collections
import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from graphconv.core.dtypes import WIDE_INTEGER_DTYPES, DType
from graphconv.core.layouts import AnyLayout, Layout
from graphconv.core.problems import ConvProblem, Direction, Padding
from graphconv.core.tensors import Shape, TensorSpec
from graphconv.ir.axis_maps import AxisMap, PadMode, Shift
from graphconv.ir.expressions import IDENTITY, Expression
from graphconv.ir.reducers import Stage
from graphconv.ir.tiles import TileLoop, Track
from graphconv.numerics.winograd.keeping import KeptForm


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


@dataclass(frozen=True, eq=False, kw_only=True)
class WithEpilogue:
    """An operation that can end in an epilogue: elementwise work on its values before they are stored.

    The expression's first operand is that value. The others broadcast to the result.
    """

    epilogue: Expression = IDENTITY
    epilogue_operands: tuple[Value, ...] = ()


@dataclass(frozen=True, eq=False)
class Convolution(WithEpilogue):
    name: str
    problem: ConvProblem
    first: Value  # the problem's sources, in the order of Direction.roles
    second: Value
    result: Value
    bias: Value | None = None  # added before the epilogue
    algorithm: tuple[str, ...] | None = None  # None leaves it to the plan, like tolerance
    tolerance: float | None = None
    fused: tuple[str, ...] = ()  # the operations that this one took over
    kind: str = "conv"  # the Graph method that made it
    # How the problem sees the sources and the result; the epilogue's operands are seen as the result is.
    layouts: tuple[AnyLayout | None, ...] = (None, None, None)
    shares_filters: bool = False  # with other convolutions, wherever they transform the weight alike
    # Transforms of its sources that are there already. A variant may read them, and the result is the same.
    kept_forms: tuple[KeptForm, ...] = ()
    kept_operands: tuple[Value, ...] = ()

    @property
    def operands(self) -> tuple[Value, ...]:
        return (
            self.first,
            self.second,
            *filter(None, [self.bias]),
            *self.epilogue_operands,
            *self.kept_operands,
        )

    @property
    def is_weight_gradient(self) -> bool:
        return self.problem.direction is Direction.BACKWARD_WEIGHTS


@dataclass(frozen=True, eq=False)
class Elementwise:
    """An expression over operands that broadcast to the result."""

    name: str
    operands: tuple[Value, ...]
    result: Value
    expression: Expression = IDENTITY
    kind: str = "copy"
    fused: tuple[str, ...] = ()

    @property
    def has_wide_integers(self) -> bool:
        return any(value.dtype in WIDE_INTEGER_DTYPES for value in (*self.operands, self.result))


@dataclass(frozen=True, eq=False)
class Normalization(WithEpilogue):
    """epilogue((source + offset − mean) / √(variance + eps) · weight + bias).

    A batch norm is given each channel's mean and variance. The others measure them in each sample's groups.
    """

    name: str
    source: Value
    result: Value
    kind: str
    groups: int
    eps: float
    weight: Value | None = None
    bias: Value | None = None
    mean: Value | None = None
    variance: Value | None = None
    offset: Value | None = None  # the same at every position; only where the statistics are measured
    fused: tuple[str, ...] = ()

    @property
    def operands(self) -> tuple[Value, ...]:
        values = self.source, self.mean, self.variance, self.weight, self.bias, self.offset
        return (*filter(None, values), *self.epilogue_operands)


@dataclass(frozen=True, eq=False)
class Reduction:
    """Reductions along the same axes, one after another, and an expression over what they found.

    The operands broadcast to `shape`, and a row is what lies along `axes` there. The expression's operands
    are the tensors, and then each stage's total. The result has that shape too, or one element for each row.
    """

    name: str
    operands: tuple[Value, ...]
    result: Value
    axes: Shape
    stages: tuple[Stage, ...]
    expression: Expression
    kind: str
    fused: tuple[str, ...] = ()

    @property
    def shape(self) -> Shape:
        return np.broadcast_shapes(*(operand.shape for operand in self.operands))


@dataclass(frozen=True, eq=False)
class _OfOneSource:
    name: str
    source: Value
    result: Value
    fused: tuple[str, ...] = field(default=(), kw_only=True)

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.source,)


@dataclass(frozen=True, eq=False)
class NormStatistics(_OfOneSource):
    """What a norm measures, for training, which needs it again: source · scale + shift is normalized.

    The result is float32 (2 · samples, channels): every sample's scales, and then their shifts. If it
    `joins_samples`, as a batch norm does, they all count as one.
    """

    kind: ClassVar[str] = "norm_statistics"

    groups: int
    eps: float
    joins_samples: bool


@dataclass(frozen=True, eq=False)
class KeptTransform(_OfOneSource):
    """Winograd's V or U of a forward convolution's source, as bytes that only convolutions can read."""

    kind: ClassVar[str] = "kept_transform"

    problem: ConvProblem  # for its geometry: the source may lie in another order
    form: KeptForm
    peak: Value | None = None  # one float32 that sets U's scale, in place of the source's largest magnitude

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.source, *filter(None, [self.peak]))


@dataclass(frozen=True, eq=False)
class Resampling(_OfOneSource):
    """Pooling or interpolation: one map for each spatial axis."""

    kind: str
    axes: tuple[AxisMap, ...]

    @property
    def takes_maximum(self) -> bool:
        return self.kind == "max_pool"


@dataclass(frozen=True, eq=False)
class Pad(_OfOneSource):
    kind: ClassVar[str] = "pad"

    amounts: Padding  # before and after every axis; negative ones crop
    mode: PadMode = PadMode.CONSTANT
    value: float = 0.0
    in_place: bool = False  # the source's producer writes straight into the result

    @property
    def is_spatial(self) -> bool:
        return (
            3 <= len(self.amounts) <= 5
            and self.amounts[:2] == ((0, 0), (0, 0))
            and all(self.source.shape[1:])
        )

    def axis_map(self, axis: int) -> Shift:
        return Shift(self.source.shape[axis], self.result.shape[axis], self.amounts[axis][0], self.mode)


class Strided(NamedTuple):
    """How a tensor lies in some memory: its strides, and the element that it starts at."""

    strides: Shape
    first: int = 0


@dataclass(frozen=True, eq=False)
class View(_OfOneSource, ABC):
    """The source's elements in another arrangement. Nothing moves if its readers can follow strides."""

    @abstractmethod
    def in_source(self, strides: Shape) -> Strided | None:
        """The result, within a source that has these strides. None if no strides can describe it."""

    @abstractmethod
    def of_array(self, source: NDArray[Any]) -> NDArray[Any]:
        """The reference."""


@dataclass(frozen=True, eq=False)
class Reshape(View):
    """The source's elements, counted row by row, in the result's shape."""

    kind: str = "reshape"

    def in_source(self, strides: Shape) -> Strided | None:
        reshaped = replace(self.source.spec, strides=strides).reshaped(self.result.shape)
        return None if reshaped is None else Strided(reshaped.strides)

    def of_array(self, source: NDArray[Any]) -> NDArray[Any]:
        return source.reshape(self.result.shape)


@dataclass(frozen=True, eq=False)
class Permutation(View):
    kind: ClassVar[str] = "permute"

    axes: Shape

    @property
    def inverse(self) -> Shape:
        return tuple(map(self.axes.index, range(len(self.axes))))

    def in_source(self, strides: Shape) -> Strided:
        return Strided(tuple(strides[axis] for axis in self.axes))

    def of_array(self, source: NDArray[Any]) -> NDArray[Any]:
        return source.transpose(self.axes)


@dataclass(frozen=True, eq=False)
class Slice(View):
    ranges: tuple[range, ...]  # the indices that it takes of each axis, rising
    kind: str = "slice"

    def in_source(self, strides: Shape) -> Strided:
        pairs = list(zip(self.ranges, strides, strict=True))
        return Strided(
            tuple(taken.step * stride for taken, stride in pairs),
            sum(taken.start * stride for taken, stride in pairs),
        )

    def of_array(self, source: NDArray[Any]) -> NDArray[Any]:
        return source[tuple(slice(taken.start, taken.stop, taken.step) for taken in self.ranges)]


@dataclass(frozen=True, eq=False)
class Flip(View):
    kind: ClassVar[str] = "flip"

    axes: Shape

    def in_source(self, strides: Shape) -> Strided:
        return Strided(
            tuple(-stride if axis in self.axes else stride for axis, stride in enumerate(strides)),
            sum((self.source.shape[axis] - 1) * strides[axis] for axis in self.axes),
        )

    def of_array(self, source: NDArray[Any]) -> NDArray[Any]:
        return np.flip(source, self.axes)


@dataclass(frozen=True, eq=False)
class Expansion(View):
    """The source, broadcast to the result's shape."""

    kind: ClassVar[str] = "expand"

    def in_source(self, strides: Shape) -> Strided:
        return Strided(replace(self.source.spec, strides=strides).broadcast_to(self.result.shape).strides)

    def of_array(self, source: NDArray[Any]) -> NDArray[Any]:
        return np.broadcast_to(source, self.result.shape)


@dataclass(frozen=True, eq=False)
class Concatenation:
    kind: ClassVar[str] = "cat"

    name: str
    operands: tuple[Value, ...]
    result: Value
    axis: int
    in_place: tuple[int, ...] = ()  # the operands that their producers write straight into the result
    fused: tuple[str, ...] = ()

    @property
    def starts(self) -> list[int]:
        """Where each operand begins on the axis."""
        return [0, *itertools.accumulate(operand.shape[self.axis] for operand in self.operands[:-1])]


@dataclass(frozen=True, eq=False)
class Rearrangement(_OfOneSource):
    """A copy from a layout to channels-first axes, or back."""

    kind: ClassVar[str] = "rearrange"

    layout: Layout
    to_channels_first: bool

    @property
    def groups(self) -> int:
        return self.layout.groups((self.source if self.to_channels_first else self.result).shape) or 1


@dataclass(frozen=True, eq=False)
class TileCopy(_OfOneSource):
    """In each turn of a loop: a window out of a whole tensor, or if it `stores`, a tile's part into one."""

    loop: TileLoop
    tracks: tuple[Track, ...]
    stores: bool

    @property
    def kind(self) -> str:
        return "store_tile" if self.stores else "load_tile"


@dataclass(frozen=True, eq=False)
class Carry(_OfOneSource):
    """In a loop that rolls along `axis`: the last rows of earlier turns, and then the source's.

    In turn t the result begins at row t · step − `lag` of a tensor that has `size` rows. Rows outside
    that tensor take the value `outside`, or its nearest row if that is REPLICATE, or anything if it is None.
    """

    kind: ClassVar[str] = "carry"

    loop: TileLoop
    axis: int
    lag: int
    size: int
    outside: float | PadMode | None
    in_place: bool = False  # the source's producer writes straight into the result

    @property
    def step(self) -> int:
        return self.source.shape[self.axis]

    @property
    def kept(self) -> int:
        return self.result.shape[self.axis] - self.step

    def inside(self, turn: int) -> range:
        """The result's rows that lie within the tensor."""
        first, length = self.lag - turn * self.step, self.result.shape[self.axis]
        return range(*(min(max(row, 0), length) for row in (first, first + self.size)))


Operation = (
    Convolution
    | Elementwise
    | Normalization
    | NormStatistics
    | KeptTransform
    | Reduction
    | Resampling
    | Pad
    | Reshape
    | Permutation
    | Slice
    | Flip
    | Expansion
    | Concatenation
    | Rearrangement
    | TileCopy
    | Carry
)


@dataclass(frozen=True)
class Program:
    """A graph at one moment. Each operation comes after those it reads."""

    inputs: tuple[Value, ...]
    constants: tuple[Constant, ...]
    operations: tuple[Operation, ...]
    outputs: dict[str, Value]
    fuses_nodes: bool = False  # neighbouring operations' nodes may be merged when it is lowered
    untiled_bytes: int = 0  # if it has loops over tiles: the workspace that it would take without them

    @property
    def values(self) -> tuple[Value, ...]:
        return (*self.inputs, *self.constants, *(operation.result for operation in self.operations))

    @property
    def loops(self) -> list[TileLoop | None]:
        """Of each operation that copies tiles."""
        return [each.loop if isinstance(each, TileCopy | Carry) else None for each in self.operations]


def constant_values(program: Program) -> set[Value]:
    """The values known before any run. An output is written on every run, so it is never one."""
    known: set[Value] = set(program.constants)
    outputs = set(program.outputs.values())
    for operation in program.operations:
        is_made_anew = operation.result in outputs or isinstance(operation, TileCopy | Carry)
        if known.issuperset(operation.operands) and not is_made_anew:
            known.add(operation.result)
    return known


def readers_in(program: Program) -> dict[Value, list[Operation]]:
    """Each comes once, however many of its operands the value is."""
    readers: dict[Value, list[Operation]] = collections.defaultdict(list)
    for operation in program.operations:
        for operand in dict.fromkeys(operation.operands):
            readers[operand].append(operation)
    return readers


SomeOperation = TypeVar("SomeOperation", bound=Operation)


def with_values(operation: SomeOperation, stand_ins: Mapping[Value, Value]) -> SomeOperation:
    if not any(value in stand_ins for value in (*operation.operands, operation.result)):
        return operation
    changes: dict[str, Any] = {}
    for member in fields(operation):
        held = getattr(operation, member.name)
        if isinstance(held, Value):
            changes[member.name] = stand_ins.get(held, held)
        elif member.name.endswith("operands"):
            changes[member.name] = tuple(stand_ins.get(value, value) for value in held)
    return replace(operation, **changes)
