"""How many neighbouring values a GPU thread moves at once. See cuda_kernels/common/operands.cuh."""

import math

from graphconv.core.dtypes import DType
from graphconv.core.tensors import POINTER_ALIGNMENT, TensorSpec
from graphconv.nodes.base import Buffer


def aligned_vec_size(buffer: Buffer, *steps: int) -> int:
    """The widest aligned access at the buffer's start, and at any multiples of `steps` elements from it."""
    itemsize = buffer.spec.dtype.itemsize
    return math.gcd(POINTER_ALIGNMENT // itemsize, buffer.offset // itemsize, *steps)


def vec_size_along(buffer: Buffer, axis: int) -> int:
    """The widest access that divides an axis."""
    shape, strides = buffer.spec.shape, buffer.spec.strides
    others = (stride for other, stride in enumerate(strides) if other != axis and shape[other] > 1)
    return aligned_vec_size(buffer, shape[axis], *others) if strides[axis] == 1 else 1


def point_run(tensor: TensorSpec, step: int, most_bytes: int = POINTER_ALIGNMENT) -> int:
    """The widest access along the last axis of an aligned tensor, at any multiple of `step` points."""
    others = (stride for size, stride in zip(tensor.shape[:-1], tensor.strides, strict=False) if size > 1)
    widest = most_bytes // tensor.dtype.itemsize
    return math.gcd(widest, step, tensor.shape[-1], *others) if tensor.strides[-1] == 1 else 1


def operand_kind(dtype: DType, vec_size: int, stride: int, aligned: int) -> str:
    """How a kernel reads `vec_size` values `stride` apart, where accesses of `aligned` values are aligned."""
    packs = stride == 1 and aligned >= min(vec_size, POINTER_ALIGNMENT // dtype.itemsize)
    return f"Kind<{dtype}, Access::{'PACKED' if packs else 'STRIDED' if stride else 'REPEATED'}>"
