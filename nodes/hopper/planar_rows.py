"""A 1×1 convolution's channels-first x, read in place. See cuda_kernels/hopper/hopper_planar_rows.cuh."""

import ctypes
import math

from graphconv.core.tensors import TensorSpec
from graphconv.nodes.hopper.sectors import as_one_row, is_planar
from graphconv.nodes.launch.launches import Divider
from graphconv.nodes.launch.vectors import point_run

_LEAST_COPY_BYTES = 4


class PlanesArguments(ctypes.Structure):
    _fields_ = (
        ("x", ctypes.c_void_p),
        ("sample_stride", ctypes.c_int64),
        ("channel_stride", ctypes.c_int64),
        ("points", Divider),
        ("channels", ctypes.c_int32),
    )

    @classmethod
    def of(cls, x: TensorSpec) -> "PlanesArguments":
        return cls(None, *x.strides[:2], Divider.of(math.prod(x.shape[2:])), x.shape[1])


def copied_points(x: TensorSpec) -> int:
    """The most that a thread can copy at once, or 0 if x cannot be read so."""
    row = as_one_row(x)
    points = point_run(row, 0) if row and is_planar(row) else 0
    return points if points * x.dtype.itemsize >= _LEAST_COPY_BYTES else 0
