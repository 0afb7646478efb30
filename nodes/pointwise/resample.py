"""Pooling, interpolation and padding: each point of y from a few points of x, channel by channel."""

import ctypes
import dataclasses
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from graphconv.core.sizes import ceil_div
from graphconv.ir.axis_maps import AxisMap, PadMode, Shift, repeats_of
from graphconv.nodes.base import Buffer, Memory, Node, Span, present
from graphconv.nodes.fusion import Border, Prologue
from graphconv.nodes.launch.launches import (
    INDEX_LIMIT,
    Constants,
    Divider,
    Launch,
    TensorStrides,
    kernel_launch,
)
from graphconv.nodes.launch.vectors import vec_size_along

if TYPE_CHECKING:
    from graphconv.nodes.cpu.code.records import Call

_THREADS = 256
# With more, a warp's reads would scatter over too many cache lines.
_MOST_POINT_VEC_SIZE = 4


class _AxisMap(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_double) for name in ("scale", "centre", "divisor", "shift", "bias")),
        ("outputs", Divider),
        ("dilation", Divider),
        *(
            (name, ctypes.c_int32)
            for name in ("size", "length", "stride", "before", "after", "counts_padding", "rounds_quotient")
        ),
    )

    @classmethod
    def of(cls, axis: AxisMap) -> "_AxisMap":
        fields = dataclasses.asdict(axis)
        fields.pop("mode", None)
        return cls(**fields | {name: Divider.of(fields.get(name, 1)) for name in ("outputs", "dilation")})


class _Arguments(ctypes.Structure):
    _fields_ = (
        ("x", ctypes.c_void_p),
        ("y", ctypes.c_void_p),
        ("threads", ctypes.c_int64),
        ("x_strides", TensorStrides),
        ("y_strides", TensorStrides),
        ("maps", _AxisMap * 3),
        ("channel_packs", Divider),
        ("width_packs", Divider),
        ("factor", ctypes.c_float),
        ("fill", ctypes.c_float),
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class Resample(Node):
    """x and y are (N, C, space...), with any strides. Units are y's points, and a GPU does all at once."""

    kind = "resample"

    x: Buffer
    y: Buffer
    axes: tuple[AxisMap, ...]  # all of one kind
    takes_maximum: bool = False
    factor: float = 1.0  # of every weight
    fill: float = 0.0  # for a point that has no taps

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return present(self.x)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return present(self.y)

    @property
    def extent(self) -> int:
        return self.y.spec.size // self.y.spec.shape[1]

    @property
    def flops(self) -> int:
        return self.y.spec.size * (math.prod(axis.most_taps for axis in self.axes) - 1)

    @property
    def bytes_moved(self) -> int:
        return self.x.spec.nbytes + self.y.spec.nbytes

    @property
    def three_axes(self) -> tuple[AxisMap, ...]:
        return (*[Shift(1, 1)] * (3 - len(self.axes)), *self.axes)

    def as_prologue(self) -> tuple[Buffer, Prologue, Buffer] | None:
        factors = repeats_of(self.axes)
        return None if factors is None else (self.x, Prologue(factors=factors), self.y)

    def as_padding(self) -> tuple[Buffer, Border, Buffer] | None:
        shifts = [axis for axis in self.axes if isinstance(axis, Shift) and axis.mode is not PadMode.CONSTANT]
        amounts = tuple((axis.before, axis.outputs - axis.size - axis.before) for axis in shifts)
        # The checks of the data look inside the border, so there must be a window's worth there.
        if not shifts or any(
            min(pads) < 0 or sum(pads) >= axis.size for pads, axis in zip(amounts, shifts, strict=True)
        ):
            return None
        return self.x, Border(amounts, shifts[0].mode), self.y

    def cpu_call(self) -> "Call":
        from graphconv.nodes.cpu.kernels.resample import call

        return call(self)

    def run_reference(self, memory: Memory, span: Span) -> None:
        from graphconv.nodes.pointwise.reference import resample

        resample(self, memory, span)

    def cuda_launch(self, span: Span) -> Launch:
        x, y, width = self.x.spec, self.y.spec, self.axes[-1]
        channels_last = y.shape[1] > 1 and y.strides[1] == 1
        channel_vec_size = min(vec_size_along(self.x, 1), vec_size_along(self.y, 1))
        point_vec_size = (
            1 if channels_last else min(_MOST_POINT_VEC_SIZE, vec_size_along(self.y, len(y.shape) - 1))
        )
        threads = y.size // (channel_vec_size * point_vec_size)
        constants: Constants = {
            "Source": x.dtype,
            "Result": y.dtype,
            "RANK": len(self.axes),
            "TAKES_MAXIMUM": self.takes_maximum,
            "CHANNELS_LAST": channels_last,
            "CHANNEL_VEC_SIZE": channel_vec_size,
            "POINT_VEC_SIZE": point_vec_size,
            "WIDE_INDEX": threads > INDEX_LIMIT,
            "THREADS": _THREADS,
        }
        arguments = _Arguments(
            threads=threads,
            x_strides=TensorStrides.of(x),
            y_strides=TensorStrides.of(y),
            maps=tuple(map(_AxisMap.of, self.three_axes)),
            channel_packs=Divider.of(y.shape[1] // channel_vec_size),
            width_packs=Divider.of(width.outputs // point_vec_size),
            factor=self.factor,
            fill=self.fill,
        )
        map_name = width.mode.name if isinstance(width, Shift) else type(width).__name__.upper()
        return kernel_launch(
            "resample",
            constants,
            arguments,
            {"x": self.x, "y": self.y},
            blocks=ceil_div(threads, _THREADS),
            block=(_THREADS, 1),
            declarations=f"#define MAP_NAME {map_name}",
        )
