"""How the CPU's kernels want memory laid out. No size here depends on the processor."""

from graphconv.core.dtypes import DType
from graphconv.core.sizes import round_up
from graphconv.core.tensors import Shape, TensorSpec

FLOAT_BYTES = 4
CACHE_LINE = 64
# The floats in the widest vector, and in a cache line.
LANES = 16
# The columns that a product takes at once, on the processors with the most registers.
WIDEST_PANEL = 64

# The type of long sums' totals. No tensor has it.
FLOAT64 = "float64"


def itemsize(dtype: str) -> int:
    return 8 if dtype == FLOAT64 else DType(dtype).itemsize


def pitch_of(values: int, dtype: str = DType.FLOAT32) -> int:
    """The bytes from row to row. A large power of two would crowd the rows into a few sets of a cache."""
    pitch = round_up(values * itemsize(dtype), CACHE_LINE)
    return pitch if pitch % 1024 else pitch + CACHE_LINE


def bytes_spec(size: int) -> TensorSpec:
    return TensorSpec.dense((size,), DType.UINT8)


def four_axes(values: Shape, absent: int) -> Shape:
    """A tensor's sizes or strides along batch, depth, height and width."""
    return (values[0], *[absent] * (5 - len(values)), *values[2:])
