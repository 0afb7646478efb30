"""What is known of a tensor before there is data: shape, type and strides."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from graphconv.core.dtypes import DType
from graphconv.core.errors import InvalidTypeError, InvalidValueError
from graphconv.core.sizes import is_ordered_collection, whole_number

Shape = tuple[int, ...]

MOST_AXES = 8
_MOST_ELEMENTS = 2**60

# The executor hands kernels addresses that are multiples of this, so they may use 16-byte accesses.
POINTER_ALIGNMENT = 16


def channels_last_order(axes: int) -> Shape:
    return 0, *range(2, axes), 1


@dataclass(frozen=True)
class TensorSpec:
    """Shapes are channels-first. Strides count elements and say how memory lies."""

    shape: Shape
    dtype: DType
    strides: Shape

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: DType, order: Sequence[int] | None = None) -> "TensorSpec":
        """A tensor without gaps. `order` lists the axes from the slowest to the fastest."""
        strides = [0] * len(shape)
        step = 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis] = step
            step *= max(shape[axis], 1)
        return cls(tuple(shape), dtype, tuple(strides))

    @classmethod
    def activations(cls, shape: Sequence[int], dtype: DType, *, channels_last: bool) -> "TensorSpec":
        order = channels_last_order(len(shape)) if channels_last and len(shape) > 2 else None
        return cls.dense(shape, dtype, order)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def span_bytes(self) -> int:
        """From the lowest byte to the highest, gaps included."""
        if self.size == 0:
            return 0
        reach = sum((size - 1) * abs(stride) for size, stride in zip(self.shape, self.strides, strict=True))
        return (reach + 1) * self.dtype.itemsize

    @property
    def byte_strides(self) -> Shape:
        return tuple(stride * self.dtype.itemsize for stride in self.strides)

    @property
    def order(self) -> Shape:
        """The axes from the slowest in memory to the fastest."""
        return tuple(
            sorted(range(len(self.shape)), key=lambda axis: (-abs(self.strides[axis]), self.shape[axis] == 1))
        )

    @property
    def channels_last(self) -> bool:
        """Whether channels lie closer together than positions, or a single channel has their stride."""
        if len(self.shape) < 3:
            return False
        steps = [
            abs(stride) for size, stride in zip(self.shape[2:], self.strides[2:], strict=True) if size > 1
        ]
        return 0 < abs(self.strides[1]) <= min(steps) if steps else abs(self.strides[1]) == 1

    def lies_like(self, strides: Sequence[int]) -> bool:
        """Whether `strides` put every element where ours do: an axis of one element may have any stride."""
        return all(
            size == 1 or ours == theirs
            for size, ours, theirs in zip(self.shape, self.strides, strides, strict=True)
        )

    def without_gaps(self) -> "TensorSpec":
        return (
            self if self.span_bytes == self.nbytes else TensorSpec.dense(self.shape, self.dtype, self.order)
        )

    def permuted(self, axes: Sequence[int]) -> "TensorSpec":
        shape, strides = (tuple(given[axis] for axis in axes) for given in (self.shape, self.strides))
        return TensorSpec(shape, self.dtype, strides)

    def reshaped(self, shape: Shape) -> "TensorSpec | None":
        """The same elements, counted row by row, in the same memory. None if no strides allow it."""
        if not self.size:
            return TensorSpec.dense(shape, self.dtype)
        axes = [(size, stride) for size, stride in zip(self.shape, self.strides, strict=True) if size > 1]
        strides, left, step = [], 1, 1  # `left` elements, `step` apart, still wait for a new axis
        for size in reversed(shape):
            if left == 1 < size:
                left, step = axes.pop()
            while left % size:  # the new axis spans the next old one too
                more, stride = axes.pop()
                if stride != left * step:
                    return None
                left *= more
            strides.append(step)
            left, step = left // size, step * size
        return TensorSpec(shape, self.dtype, tuple(reversed(strides)))

    def broadcast_to(self, shape: Shape) -> "TensorSpec":
        kept = (0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return TensorSpec(shape, self.dtype, (0,) * (len(shape) - len(self.shape)) + tuple(kept))


def parse_shape(shape: object, what: str) -> Shape:
    if not is_ordered_collection(shape):
        raise InvalidTypeError(f"{what} must be a sequence of sizes such as (8, 64, 56, 56), not {shape!r}")
    if getattr(shape, "ndim", 1) > 1:
        raise InvalidTypeError(f"{what} must be a sequence of sizes, not a whole array: give its .shape")
    sizes = tuple(whole_number(size, f"{what}: each size", minimum=0) for size in shape)
    if len(sizes) > MOST_AXES:
        raise InvalidValueError(f"{what} has {len(sizes)} axes, and a tensor may have {MOST_AXES}")
    if math.prod(filter(None, sizes)) > _MOST_ELEMENTS:
        raise InvalidValueError(f"{what} is {sizes}, which has more elements than 64-bit addresses reach")
    return sizes
