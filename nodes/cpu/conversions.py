"""LLVM IR that converts between fp32 and the 16-bit types, for scalars and vectors alike.

It uses integer arithmetic, as LLVM's own half conversions need a run-time library where there is no F16C.
Rounding is to nearest even. Infinities stay, and so do NaNs.
"""

from typing import Any

from llvmlite import ir

FLOAT, WORD, HALF_WORD = ir.FloatType(), ir.IntType(32), ir.IntType(16)

_INFINITY = 0x7F800000
_MAGNITUDE = 0x7FFFFFFF
_EXPONENT_ONE = 1 << 23
_HALF_REBIAS = (127 - 15) * _EXPONENT_ONE
_HALF_SMALLEST_NORMAL = _HALF_REBIAS + _EXPONENT_ONE
_HALF_OVERFLOW = (127 + 16) * _EXPONENT_ONE
_DROPPED_BITS = 13


def shaped_like(value: Any, element: Any) -> Any:
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def constant_like(value: Any, number: float) -> Any:
    is_vector = isinstance(value.type, ir.VectorType)
    return ir.Constant(value.type, [number] * value.type.count if is_vector else number)


class _Words:
    """Arithmetic on 32-bit words, where a Python integer stands for a constant in every lane."""

    def __init__(self, builder: Any, like: Any) -> None:
        self.builder, self.like = builder, like
        self.type = shaped_like(like, WORD)

    def __call__(self, operation: str, left: Any, right: Any) -> Any:
        if operation in ("<", ">"):
            return self.builder.icmp_signed(operation, self.word(left), self.word(right))
        return getattr(self.builder, operation)(self.word(left), self.word(right))

    def word(self, value: Any) -> Any:
        if isinstance(value, int):
            return constant_like(ir.Constant(self.type, ir.Undefined), value)
        if value.type == shaped_like(value, HALF_WORD):
            return self.builder.zext(value, self.type)
        return self.builder.bitcast(value, self.type)

    def where(self, condition: Any, chosen: Any, otherwise: Any) -> Any:
        return self.builder.select(condition, self.word(chosen), self.word(otherwise))

    def as_float(self, value: Any) -> Any:
        return self.builder.bitcast(self.word(value), shaped_like(self.like, FLOAT))

    def low_half(self, value: Any) -> Any:
        return self.builder.trunc(value, shaped_like(self.like, HALF_WORD))

    def shift_rounded(self, value: Any, bits: int) -> Any:
        """Adding just under a half, and one more if the result would be odd, breaks ties to even."""
        is_odd = self("and_", self("lshr", value, bits), 1)
        return self("lshr", self("add", self("add", value, (1 << (bits - 1)) - 1), is_odd), bits)


def from_bfloat16(builder: Any, bits: Any) -> Any:
    do = _Words(builder, bits)
    return do.as_float(do("shl", bits, 16))


def to_bfloat16(builder: Any, value: Any) -> Any:
    do = _Words(builder, value)
    is_nan = do(">", do("and_", value, _MAGNITUDE), _INFINITY)
    quiet_nan = do("or_", do("lshr", value, 16), 0x40)
    return do.low_half(do.where(is_nan, quiet_nan, do.shift_rounded(value, 16)))


def from_float16(builder: Any, bits: Any) -> Any:
    do = _Words(builder, bits)
    normal = do("add", do("shl", do("and_", bits, 0x7FFF), _DROPPED_BITS), _HALF_REBIAS)
    # Lend a subnormal the leading one that it lacks, and subtract that as a float.
    subnormal = builder.fsub(
        do.as_float(do("add", normal, _EXPONENT_ONE)), do.as_float(_HALF_SMALLEST_NORMAL)
    )
    magnitude = do.where(do("<", normal, _HALF_SMALLEST_NORMAL), subnormal, normal)
    magnitude = do.where(do("<", normal, _HALF_OVERFLOW), magnitude, do("or_", normal, _INFINITY))
    return do.as_float(do("or_", magnitude, do("shl", do("and_", bits, 0x8000), 16)))


def to_float16(builder: Any, value: Any) -> Any:
    do = _Words(builder, value)
    magnitude = do("and_", value, _MAGNITUDE)
    normal = do.shift_rounded(do("sub", magnitude, _HALF_REBIAS), _DROPPED_BITS)
    # Floats next to 0.5 lie 2^-24 apart, as subnormal halves do, so the addition itself rounds.
    one_half = 126 * _EXPONENT_ONE
    subnormal = do("sub", builder.fadd(do.as_float(magnitude), do.as_float(one_half)), one_half)
    finite = do.where(do("<", magnitude, _HALF_SMALLEST_NORMAL), subnormal, normal)
    beyond = do.where(do(">", magnitude, _INFINITY), 0x7E00, 0x7C00)
    result = do.where(do("<", magnitude, _HALF_OVERFLOW), finite, beyond)
    return do.low_half(do("or_", result, do("and_", do("lshr", value, 16), 0x8000)))
