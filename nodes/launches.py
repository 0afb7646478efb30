"""Descriptions of CUDA work as plain data. Making them needs no GPU."""

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass

from graphconv.activations import Activation
from graphconv.dtypes import DType
from graphconv.nodes.base import Buffer

WARP = 32

# The executor hands kernels addresses that are multiples of this, so they may use 16-byte accesses.
POINTER_ALIGNMENT = 16


@dataclass(frozen=True)
class Kernel:
    """The function `name` in cuda_kernels/`name`.cu, specialised by a block of constants."""

    name: str
    constants: str


@dataclass(frozen=True, eq=False)
class KernelLaunch:
    """Every kernel takes one struct. The executor fills in the fields named in `pointers`."""

    kernel: Kernel
    blocks: int
    block: tuple[int, int]
    arguments: ctypes.Structure
    pointers: Mapping[str, Buffer]


@dataclass(frozen=True)
class Matrices:
    """A stack of row-major matrices. Strides and the offset count elements."""

    buffer: Buffer
    offset: int
    matrix_stride: int
    row_stride: int


@dataclass(frozen=True)
class GemmLaunch:
    """product[i] = factor · left[i] · right[i]ᵀ, accumulated in fp32."""

    left: Matrices
    right: Matrices
    product: Matrices
    count: int
    rows: int
    columns: int
    depth: int
    factor: float


Launch = KernelLaunch | GemmLaunch

Constants = Mapping[str, bool | int | DType | Activation]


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
) -> KernelLaunch:
    """Constants are numbers and enumerations only, so no text of a user's reaches the compiler."""
    constants = {**constants, "ARGUMENT_BYTES": ctypes.sizeof(arguments)}
    lines = [_declare(constant, value) for constant, value in constants.items()]
    return KernelLaunch(
        Kernel(name, "\n".join([*lines, declarations])),
        blocks,
        block,
        arguments,
        {field: buffer for field, buffer in pointers.items() if buffer is not None},
    )


def _declare(name: str, value: bool | int | DType | Activation) -> str:
    if isinstance(value, DType):
        return f"using {name} = {value.value};"
    if isinstance(value, Activation):
        return f"constexpr Activation {name} = Activation::{value.kind.name};"
    if isinstance(value, bool):
        return f"constexpr bool {name} = {str(value).lower()};"
    return f"constexpr int {name} = {value:d};"


class ActivationParameters(ctypes.Structure):
    _fields_ = (("low", ctypes.c_float), ("high", ctypes.c_float), ("slope", ctypes.c_float))

    @classmethod
    def of(cls, activation: Activation) -> "ActivationParameters":
        return cls(activation.low, activation.high, activation.slope)
