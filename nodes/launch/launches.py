"""Descriptions of CUDA work as plain data. Making them needs no GPU."""

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from graphconv.core.dtypes import DType
from graphconv.core.engines import Engine
from graphconv.core.tensors import TensorSpec
from graphconv.nodes.base import Buffer
from graphconv.nodes.launch.layout_checks import layout_checks
from graphconv.nodes.launch.tensor_maps import TensorMap
from graphconv.numerics.winograd.domains import LARGEST_EXPONENT, RANGE_BITS

WARP = 32
SECTOR_BYTES = 32  # the least that L2 reads or writes

# Kernels count rows, blocks and 16-byte chunks in 32 bits, with room for a last block that overshoots.
INDEX_LIMIT = 2**31 - 2**20


@dataclass(frozen=True)
class Kernel:
    """The function `name` in the file `name`.cu under cuda_kernels/, specialised by a block of constants."""

    name: str
    constants: str
    checks: str = ""  # assertions that its arguments lie as the host has them


@dataclass(frozen=True, eq=False)
class KernelLaunch:
    """Every kernel takes one struct. The executor fills in the fields named in `pointers`."""

    kernel: Kernel
    blocks: int
    block: tuple[int, int]
    arguments: ctypes.Structure
    pointers: Mapping[str, Buffer]
    shared_bytes: int = 0  # dynamic shared memory
    tensor_maps: Mapping[str, TensorMap] = field(default_factory=dict)  # filled in like the pointers
    cluster: int = 1  # the blocks in each, where there may be more than any GPU with clusters can hold


@dataclass(frozen=True)
class Matrices:
    """A stack of matrices. Strides and the offset count elements."""

    buffer: Buffer
    offset: int
    matrix_stride: int
    line_stride: int  # between rows, or between columns where those are contiguous
    column_major: bool = False

    @property
    def byte_offset(self) -> int:
        """From the start of the buffer's storage."""
        return self.buffer.offset + self.offset * self.buffer.spec.dtype.itemsize

    def address(self, addresses: Mapping[Buffer, int]) -> int:
        return addresses[self.buffer.storage] + self.byte_offset

    def from_matrix(self, first: int) -> "Matrices":
        return replace(self, offset=self.offset + first * self.matrix_stride)


@dataclass(frozen=True)
class GemmLaunch:
    """product[i] = factor · left[i] · right[i]ᵀ, accumulated in fp32. The product is row-major."""

    left: Matrices
    right: Matrices
    product: Matrices
    count: int
    rows: int
    columns: int
    depth: int
    factor: float
    engine: Engine
    heuristic: int = 0  # which of cuBLASLt's ranked algorithms
    pointer_table: Buffer | None = None  # scikit-cuda's: a row of addresses for left, right and product

    def __str__(self) -> str:
        return f"{self.count} products of {self.rows}×{self.depth} by {self.depth}×{self.columns}"


Launch = KernelLaunch | GemmLaunch

Constants = Mapping[str, bool | int | DType]

# What cuda_kernels/common/scaling.cuh needs.
RANGE_CONSTANTS: Constants = {"RANGE_BITS": RANGE_BITS, "LARGEST_EXPONENT": LARGEST_EXPONENT}


def pointer_field(arguments: ctypes.Structure, path: str) -> tuple[ctypes.Structure, str]:
    """The struct that holds a field such as "epilogue.operands.0.data", and the field's name in it."""
    *outer, name = path.split(".")
    holder: Any = arguments
    for step in outer:
        holder = holder[int(step)] if step.isdigit() else getattr(holder, step)
    return holder, name


def address_of(buffer: Buffer, addresses: Mapping[Buffer, int]) -> int:
    return addresses[buffer.storage] + buffer.offset


def kernel_launch(
    name: str,
    constants: Constants,
    arguments: ctypes.Structure,
    pointers: Mapping[str, Buffer | None],
    *,
    blocks: int,
    block: tuple[int, int],
    declarations: str = "",
    shared_bytes: int = 0,
) -> KernelLaunch:
    """Constants are numbers, types and printed expressions only, so no user's text is compiled."""
    lines = [_declare(constant, value) for constant, value in constants.items()]
    return KernelLaunch(
        Kernel(name, "\n".join([*lines, declarations]), layout_checks(type(arguments))),
        blocks,
        block,
        arguments,
        {path: buffer for path, buffer in pointers.items() if buffer is not None},
        shared_bytes,
    )


def _declare(name: str, value: bool | int | DType) -> str:
    if isinstance(value, DType):
        return f"using {name} = {value.value};"
    if isinstance(value, bool):
        return f"constexpr bool {name} = {str(value).lower()};"
    return f"constexpr int {name} = {value:d};"


class Divider(ctypes.Structure):
    """Division by multiplication, exact for dividends below INDEX_LIMIT."""

    _fields_ = (("divisor", ctypes.c_uint32), ("multiplier", ctypes.c_uint32), ("shift", ctypes.c_uint32))

    @classmethod
    def of(cls, divisor: int) -> "Divider":
        shift = (divisor - 1).bit_length()
        return cls(divisor, ((2**shift - divisor) << 32) // divisor + 1, shift)


class TensorStrides(ctypes.Structure):
    _fields_ = (("outer", ctypes.c_int64), ("channel", ctypes.c_int64), ("space", ctypes.c_int64 * 3))

    @classmethod
    def of(cls, spec: TensorSpec) -> "TensorStrides":
        outer, channel, *space = spec.strides
        return cls(outer, channel, (*[0] * (3 - len(space)), *space))


def channel_vec_size(widest: int, group_channels: int, *tensors: TensorSpec) -> int:
    """How many neighbouring channels, at most `widest`, one aligned access can take from each tensor."""

    def fits(vec_size: int, spec: TensorSpec) -> bool:
        outer, channel, *space = spec.strides
        return channel == 1 and all(stride % vec_size == 0 for stride in (outer, *space))

    vec_size = widest
    while vec_size > 1 and (group_channels % vec_size or not all(fits(vec_size, spec) for spec in tensors)):
        vec_size //= 2
    return vec_size
