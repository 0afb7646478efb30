"""What nodes hand one another when they fuse."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple

from numpy.typing import NDArray

from graphconv.core.dtypes import DType
from graphconv.core.problems import Padding
from graphconv.core.tensors import Shape, TensorSpec
from graphconv.ir.axis_maps import PadMode
from graphconv.ir.expressions import IDENTITY, Expression, symbols
from graphconv.nodes.base import Buffer, Memory, present

# What a kernel's arguments have room for.
MOST_FUSED_OPERANDS = 8
MOST_FUSED_NUMBERS = 16
# Each of these holds registers, or on the CPU scratch, for a whole tile.
MOST_POINT_OPERANDS = 4

# Makes a buffer for a node, from its role and its spec.
NewBuffer = Callable[[str, TensorSpec], Buffer]


@dataclass(frozen=True)
class FusedExpression:
    """Elementwise work that a kernel does on values in its registers, which are the expression's operand 0.

    The other operands have the shape of those values' tensor, with a stride of 0 wherever they repeat.
    """

    expression: Expression = IDENTITY
    operands: tuple[Buffer, ...] = ()
    names: tuple[str, ...] = ()  # of what it took over from other operations, for the node's own name

    def __bool__(self) -> bool:
        return bool(self.expression)

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return present(*self.operands)

    @property
    def bytes_moved(self) -> int:
        return sum(map(distinct_bytes, self.operands))

    @property
    def point_operands(self) -> tuple[Buffer, ...]:
        """Those that are more than one value for each channel."""
        return tuple(filter(varies_by_point, self.operands))

    @property
    def varies_within_images(self) -> bool:
        return any(any(each.spec.strides[2:]) for each in self.operands)

    @property
    def excess(self) -> str | None:
        """Why it is too much for a convolution's kernel."""
        counts = (
            (len(self.point_operands), MOST_POINT_OPERANDS, "operands that vary from point to point"),
            (len(self.operands), MOST_FUSED_OPERANDS, "operands"),
            (len(self.expression.numbers), MOST_FUSED_NUMBERS, "numbers"),
        )
        return next(
            (f"takes at most {most} {what}, not {count}" for count, most, what in counts if count > most),
            None,
        )

    def then(self, later: FusedExpression) -> FusedExpression:
        names = tuple(dict.fromkeys(self.names + later.names))
        if not self:
            return replace(later, names=names)
        value, *others = symbols(1 + len(self.operands) + len(later.operands))
        own = self.expression(value, *others[: len(self.operands)])
        expression = Expression.of(later.expression(own, *others[len(self.operands) :]))
        return FusedExpression(expression, self.operands + later.operands, names)

    def evaluate(self, memory: Memory, values: NDArray[Any]) -> NDArray[Any]:
        """The reference, on the whole tensor in float64."""
        return self.expression.evaluate(values, *(memory[operand] for operand in self.operands))


@dataclass(frozen=True)
class Prologue:
    """From a source to an operand: an expression, then nearest-neighbour upsampling by whole factors."""

    fused: FusedExpression = field(default_factory=FusedExpression)
    factors: Shape = ()  # empty without upsampling

    @property
    def changes_values(self) -> bool:
        return bool(self.fused)

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.fused.names, *["upsample"] * bool(self.factors))

    def then(self, later: Prologue) -> Prologue:
        """At most one of the two upsamples, and no operand varies within an image, so the order is free."""
        return Prologue(self.fused.then(later.fused), later.factors or self.factors)


@dataclass(frozen=True)
class Border:
    """Padding of the spatial axes that repeats the tensor's own elements."""

    amounts: Padding = ()
    mode: PadMode = PadMode.CONSTANT

    def __bool__(self) -> bool:
        return bool(self.amounts)

    @property
    def names(self) -> tuple[str, ...]:
        return ("pad",) if self else ()

    def widths(self, rank: int) -> Shape:
        """Of both sides together."""
        return tuple(map(sum, self.amounts)) or (0,) * rank


class SecondResult(NamedTuple):
    """An expression of a node's result as it is stored, and where that goes."""

    fused: FusedExpression
    result: Buffer


class Ends(NamedTuple):
    """The first and the last planes of an (N, C, D, H, W) tensor, where they lie in other tensors."""

    front: Buffer | None = None
    back: Buffer | None = None

    @property
    def planes(self) -> tuple[int, int]:
        front, back = (end.spec.shape[2] if end else 0 for end in self)
        return front, back

    def cover(self, whole: Buffer) -> bool:
        return sum(self.planes) == whole.spec.shape[2]

    def parts(self, whole: Buffer) -> list[Buffer]:
        """Those that hold the tensor's planes, in order."""
        if not any(self):
            return [whole]
        front, back = self.planes
        inner = None if self.cover(whole) else planes_of(whole, front, whole.spec.shape[2] - front - back)
        return list(filter(None, (self.front, inner, self.back)))

    def with_part(self, part: Buffer, source: Buffer) -> Ends | None:
        """With `source` in the place of a part of the tensor. None unless that is one of its ends."""
        whole = part.storage
        if len(whole.spec.shape) != 5 or len(part.spec.shape) != 5:
            return None
        count = part.spec.shape[2]
        if is_same_view(part, planes_of(whole, 0, count)):
            return self._replace(front=source)
        if is_same_view(part, planes_of(whole, whole.spec.shape[2] - count, count)):
            return self._replace(back=source)
        return None


def planes_of(whole: Buffer, first: int, count: int) -> Buffer:
    samples, channels, _, *others = whole.spec.shape
    return whole.view((samples, channels, count, *others), whole.spec.strides, first * whole.spec.strides[2])


class Statistic(StrEnum):
    MOMENTS = "moments"  # means, variances and counts, of parts of each sample's channels
    PEAKS = "peaks"  # largest magnitudes, of parts of each sample


class GatheredMoments(NamedTuple):
    """Dense float32 (N, parts, C). The counts lack the last axis if all channels have the same."""

    means: Buffer
    variances: Buffer
    counts: Buffer

    @classmethod
    def new(cls, new_buffer: NewBuffer, shape: Shape, counts_shape: Shape) -> GatheredMoments:
        roles = zip(cls._fields, (shape, shape, counts_shape), strict=True)
        return cls(*(new_buffer(role, TensorSpec.dense(each, DType.FLOAT32)) for role, each in roles))


def extended_epilogue(
    written: Buffer, own: FusedExpression, result: Buffer, more: FusedExpression
) -> FusedExpression | str:
    """For a node that applies `own` to what it has `written`, and is asked to apply `more` to `result`."""
    if not is_same_view(written, result):
        return "writes the tensor in another shape"
    epilogue = own.then(more)
    return epilogue.excess or epilogue


def broadcast(buffer: Buffer, shape: Shape) -> Buffer:
    return buffer.view(shape, buffer.spec.broadcast_to(shape).strides)


def varies_by_point(operand: Buffer) -> bool:
    sample, _, *space = operand.spec.strides
    return any((sample, *space))


def distinct_bytes(buffer: Buffer) -> int:
    """An element that is repeated counts once."""
    spec = buffer.spec
    shape = tuple(
        size if stride else min(size, 1) for size, stride in zip(spec.shape, spec.strides, strict=True)
    )
    return replace(spec, shape=shape).nbytes


def is_same_view(first: Buffer, second: Buffer) -> bool:
    return first.storage is second.storage and first.offset == second.offset and lies_like(first, second)


def lies_like(first: Buffer, second: Buffer) -> bool:
    """Whether they have one shape and one type, and their elements are equally far apart."""
    own, other = first.spec, second.spec
    return (own.shape, own.dtype) == (other.shape, other.dtype) and own.lies_like(other.strides)


def is_all_of_its_memory(buffer: Buffer) -> bool:
    return (
        buffer.offset == 0 and buffer.spec.nbytes == buffer.spec.span_bytes == buffer.storage.spec.span_bytes
    )


def is_same_tensor(first: Buffer, second: Buffer) -> bool:
    """Whether both cover the same elements, with samples and channels in the same places."""

    def outer_axes(buffer: Buffer) -> list[tuple[int, int]]:
        pairs = zip(buffer.spec.shape[:2], buffer.spec.strides[:2], strict=True)
        return [(size, stride if size > 1 else 0) for size, stride in pairs]

    def region(buffer: Buffer) -> object:
        return buffer.storage, buffer.offset, buffer.spec.size, buffer.spec.span_bytes, outer_axes(buffer)

    return region(first) == region(second)
