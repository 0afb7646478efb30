"""A convolution's geometry and types, checked once, for any direction and 1 to 3 spatial axes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from graphconv.dtypes import DEFAULT_TOLERANCE, DType
from graphconv.errors import InvalidTypeError, InvalidValueError
from graphconv.sizes import ceil_div, whole_number
from graphconv.tensors import Shape, TensorSpec

PerAxis = int | Sequence[int]
PaddingLike = int | str | Sequence[int | Sequence[int]]
Padding = tuple[tuple[int, int], ...]


class Direction(StrEnum):
    FORWARD = "forward"
    BACKWARD_DATA = "backward_data"
    BACKWARD_WEIGHTS = "backward_weights"

    @property
    def roles(self) -> tuple[str, str, str]:
        """The two tensors that are read, then the one that is computed."""
        return _ROLES[self]


_ROLES = {
    Direction.FORWARD: ("x", "w", "y"),
    Direction.BACKWARD_DATA: ("y", "w", "x"),
    Direction.BACKWARD_WEIGHTS: ("x", "y", "w"),
}


@dataclass(frozen=True)
class ConvProblem:
    """x is (N, C, space...), w is (K, C/G, filter...) and y is (N, K, space...).

    The three keep these roles in every direction; `direction` says which one is computed.
    """

    x: TensorSpec
    w: TensorSpec
    y: TensorSpec
    stride: Shape
    padding: Padding
    dilation: Shape
    groups: int
    direction: Direction = Direction.FORWARD

    @property
    def rank(self) -> int:
        return len(self.stride)

    @property
    def filter_shape(self) -> Shape:
        return self.w.shape[2:]

    @property
    def group_in_channels(self) -> int:
        return self.w.shape[1]

    @property
    def group_out_channels(self) -> int:
        return self.w.shape[0] // self.groups

    @property
    def sources(self) -> tuple[TensorSpec, TensorSpec]:
        first, second, _ = self.direction.roles
        return getattr(self, first), getattr(self, second)

    @property
    def result(self) -> TensorSpec:
        result: TensorSpec = getattr(self, self.direction.roles[2])
        return result

    @property
    def direct_flops(self) -> int:
        """The work of a direct convolution, the same in each direction."""
        return 2 * self.y.size * math.prod(self.w.shape[1:])

    @property
    def default_tolerance(self) -> float:
        return max(DEFAULT_TOLERANCE[tensor.dtype] for tensor in (self.x, self.w, self.y))


def forward_problem(
    x: TensorSpec,
    w: TensorSpec,
    *,
    stride: PerAxis = 1,
    padding: PaddingLike = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    out_dtype: DType | None = None,
    operation: str = "conv",
) -> ConvProblem:
    """Check a user's arguments and work out y, which follows x's memory order."""
    groups = whole_number(groups, f"{operation}: groups", minimum=1)
    _check_operands(x, w, groups, operation)
    rank = len(w.shape) - 2
    strides = _per_axis(stride, rank, f"{operation}: stride")
    dilations = _per_axis(dilation, rank, f"{operation}: dilation")
    reaches = tuple((taps - 1) * step + 1 for taps, step in zip(w.shape[2:], dilations, strict=True))
    pads = _parse_padding(padding, x.shape[2:], reaches, strides, f"{operation}: padding")
    padded = tuple(size + sum(pad) for size, pad in zip(x.shape[2:], pads, strict=True))
    if any(reach > size for reach, size in zip(reaches, padded, strict=True)):
        raise InvalidValueError(
            f"{operation}: the filter spans {reaches}, more than the padded input {padded}: "
            "add padding, or use a smaller filter or dilation"
        )
    space = [(size - reach) // step + 1 for size, reach, step in zip(padded, reaches, strides, strict=True)]
    y = TensorSpec.activations(
        (x.shape[0], w.shape[0], *space), out_dtype or x.dtype, channels_last=x.channels_last
    )
    return ConvProblem(x, w, y, strides, pads, dilations, groups)


def _check_operands(x: TensorSpec, w: TensorSpec, groups: int, operation: str) -> None:
    if not 3 <= len(w.shape) <= 5 or len(x.shape) != len(w.shape):
        raise InvalidValueError(
            f"{operation}: the input has shape {x.shape} and the weight {w.shape}; they must be "
            "(N, C, space...) and (K, C/groups, filter...) with the same 1 to 3 spatial axes"
        )
    if 0 in w.shape or 0 in x.shape[1:]:
        raise InvalidValueError(
            f"{operation}: the input has shape {x.shape} and the weight {w.shape}; only the batch may be empty"
        )
    if x.shape[1] != w.shape[1] * groups:
        raise InvalidValueError(
            f"{operation}: the input {x.shape} has {x.shape[1]} channels, but the weight {w.shape} with "
            f"groups={groups} takes {w.shape[1] * groups}; shapes are channels-first: (N, C, space...)"
        )
    if w.shape[0] % groups:
        raise InvalidValueError(
            f"{operation}: groups={groups} must divide the weight's {w.shape[0]} output channels"
        )
    if x.dtype != w.dtype:
        raise InvalidTypeError(
            f"{operation}: the input is {x.dtype} and the weight {w.dtype}: convert one to the other's type"
        )


def _entries(value: object, rank: int, what: str) -> list[object]:
    """One entry per axis, from a scalar, a single entry or `rank` entries."""
    entries = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if len(entries) not in (1, rank):
        raise InvalidValueError(f"{what}={value!r} needs one entry for each of the {rank} spatial axes")
    return entries * (rank // len(entries))


def _per_axis(value: object, rank: int, what: str) -> Shape:
    return tuple(whole_number(entry, what, minimum=1) for entry in _entries(value, rank, what))


def _parse_padding(padding: object, space: Shape, reaches: Shape, strides: Shape, what: str) -> Padding:
    if not isinstance(padding, str):
        return tuple(_pad_pair(entry, what) for entry in _entries(padding, len(space), what))
    if padding == "valid":
        return ((0, 0),) * len(space)
    if padding != "same":
        raise InvalidValueError(f'{what}={padding!r} is unknown: use "same", "valid" or numbers')
    totals = [
        max((ceil_div(size, step) - 1) * step + reach - size, 0)
        for size, reach, step in zip(space, reaches, strides, strict=True)
    ]
    # The odd element goes after, as in PyTorch and TensorFlow.
    return tuple((total // 2, total - total // 2) for total in totals)


def _pad_pair(entry: object, what: str) -> tuple[int, int]:
    pair = list(entry) if isinstance(entry, Iterable) and not isinstance(entry, str) else [entry, entry]
    if len(pair) != 2:
        raise InvalidValueError(f"{what}: {entry!r} must be one number or a (before, after) pair")
    return whole_number(pair[0], what, minimum=0), whole_number(pair[1], what, minimum=0)
