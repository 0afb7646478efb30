"""The types that V, U and M are held in, and how an fp16 domain is kept in range.

Scales are powers of two, stored as exponents, so scaling rounds nothing:

- x is scaled per tile, or per sample, so that its largest finite magnitude is below 2^RANGE_BITS.
- w is scaled per output channel so that Σ_c max|w[k, c]| is below 2^RANGE_BITS.
- The transforms cannot enlarge either, so V and U fit in fp16, and V·U is below 2^(2·RANGE_BITS).
- The GEMM multiplies by 2^-RANGE_BITS, so M fits too. The output transform undoes all three.

A weight gradient sums over tiles, so there x and dy each have one scale. Its M is fp32, and takes no factor.
Where it reads another direction's V, the tiles of its other tensor make up for V's own scales.
A U that serves the data gradient too has one scale: see keeping.py.

A stored exponent e means that the data was multiplied by 2^e.
"""

from enum import StrEnum

from graphconv.core.dtypes import DType

RANGE_BITS = 15

# 2^e must be a normal float32.
LARGEST_EXPONENT = 126


class Domain(StrEnum):
    FP32 = "fp32"
    # Each value is hi + lo in fp16. A row of V is [lo, hi, hi] and a row of U is [hi, lo, hi], so one
    # GEMM sums three products, the small ones first, while the accumulator can still hold their bits.
    # Our own GEMM forms the three products itself, from rows of [hi, lo].
    SPLIT = "split"
    FP16_M32 = "fp16_m32"
    FP16_M16 = "fp16_m16"

    @property
    def operand_dtype(self) -> DType:
        return DType.FLOAT32 if self is Domain.FP32 else DType.FLOAT16

    @property
    def product_dtype(self) -> DType:
        return DType.FLOAT16 if self is Domain.FP16_M16 else DType.FLOAT32

    @property
    def parts(self) -> int:
        return 3 if self is Domain.SPLIT else 1

    @property
    def halves(self) -> int:
        return 2 if self is Domain.SPLIT else 1

    @property
    def is_scaled(self) -> bool:
        return self is not Domain.FP32

    @property
    def gemm_factor(self) -> float:
        return 2.0**-RANGE_BITS if self.is_scaled else 1.0
