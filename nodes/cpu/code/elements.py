"""Reading and writing vectors of any type and spacing. Arithmetic is in float32.

Rounding is to nearest even. Infinities stay, and so do NaNs.
"""

from enum import Enum, auto
from typing import NamedTuple

from graphconv.core.dtypes import DType
from graphconv.nodes.cpu.code import compiling
from graphconv.nodes.cpu.code.language import (
    Type,
    Value,
    Word,
    as_value,
    emit,
    least,
    load,
    most,
    select,
    store,
    vector_of,
)
from graphconv.nodes.cpu.layout import FLOAT64, itemsize

_BYTE_RANGES: dict[str, tuple[int, int]] = {
    DType.INT8: (-128, 127),
    DType.UINT8: (0, 255),
    DType.BOOL: (0, 255),
}
_UNSIGNED = (DType.UINT8, DType.BOOL, DType.UINT16)

_INFINITY, _MAGNITUDE, _EXPONENT_ONE = 0x7F800000, 0x7FFFFFFF, 1 << 23
_HALF_REBIAS = (127 - 15) * _EXPONENT_ONE
_HALF_SMALLEST_NORMAL = _HALF_REBIAS + _EXPONENT_ONE
_HALF_OVERFLOW = (127 + 16) * _EXPONENT_ONE
_DROPPED_BITS = 13


class Spacing(Enum):
    DENSE = auto()
    REPEATED = auto()
    SPREAD = auto()


class Access(NamedTuple):
    """All that is compiled in of how a tensor's elements lie along a vector. `step` counts bytes."""

    dtype: str
    spacing: Spacing = Spacing.DENSE

    @classmethod
    def of(cls, dtype: str, step: int) -> "Access":
        return cls(dtype, {itemsize(dtype): Spacing.DENSE, 0: Spacing.REPEATED}.get(step, Spacing.SPREAD))

    def step(self, given: Word) -> Word:
        return {Spacing.DENSE: itemsize(self.dtype), Spacing.REPEATED: 0}.get(self.spacing, given)

    def load(self, address: Value, step: Word, lanes: int, count: Value | None = None) -> Value:
        """As it is stored."""
        scalar = stored_type(self.dtype)
        if self.spacing is Spacing.DENSE:
            return load(address, Type(scalar.element, lanes), count)
        if self.spacing is Spacing.REPEATED:
            return as_value(load(address, scalar), Type(scalar.element, lanes))
        return vector_of([load(each, scalar) for each in spread(address, step, lanes, count)])

    def store(self, address: Value, step: Word, value: Value, count: Value | None = None) -> None:
        if self.spacing is Spacing.DENSE:
            return store(address, value, count)
        for lane, each in reversed(list(enumerate(spread(address, step, value.type.lanes, count)))):
            store(each, value.lane(lane))

    def read(self, address: Value, step: Word, lanes: int, count: Value | None = None) -> Value:
        return widened(self.load(address, step, lanes, count), self.dtype)

    def write(self, address: Value, step: Word, floats: Value, count: Value | None = None) -> None:
        self.store(address, step, narrowed(floats, self.dtype), count)


def spread(address: Value, step: Word, number: int, count: Value | None) -> list[Value]:
    """Those beyond `count` repeat the last. Stores in reverse order then leave the right value there."""
    return [address + (index if count is None else least(index, count - 1)) * step for index in range(number)]


def stored_type(dtype: str) -> Type:
    floats: dict[str, str] = {DType.FLOAT32: "float", FLOAT64: "double"}
    return Type(floats.get(dtype, f"i{8 * itemsize(dtype)}"))


def is_integer(dtype: str) -> bool:
    return dtype != FLOAT64 and DType(dtype).is_integer


def widened(value: Value, dtype: str) -> Value:
    if dtype == DType.BFLOAT16:
        return _as_float(value.cast("zext", "i32") << 16)
    if dtype == DType.FLOAT16:
        return value.cast("bitcast", "half").cast("fpext", "float") if _has_halves() else _from_float16(value)
    if is_integer(dtype):
        return value.cast("uitofp" if dtype in _UNSIGNED else "sitofp", "float")
    return value.cast("fptrunc", "float")


def narrowed(floats: Value, dtype: str) -> Value:
    """Bytes saturate, and wider integers wrap."""
    if dtype == DType.BFLOAT16:
        bits = _bits(floats)
        is_nan = (bits & _MAGNITUDE) > _INFINITY
        return select(is_nan, bits >> 16 | 0x40, _shift_rounded(bits, 16)).cast("trunc", "i16")
    if dtype == DType.FLOAT16:
        return floats.cast("fptrunc", "half").cast("bitcast", "i16") if _has_halves() else _to_float16(floats)
    if dtype in _BYTE_RANGES:
        return _saturated(floats, dtype).cast("fptosi", "i32").cast("trunc", "i8")
    if is_integer(dtype):
        whole = floats.cast("fptosi", "i64")
        return emit(whole.type, f"freeze {whole}").cast("trunc", stored_type(dtype).element)
    return floats


def rounded(dtype: str, floats: Value) -> Value:
    return widened(narrowed(floats, dtype), dtype)


def converted(value: Value, source: str, target: str) -> Value:
    """Integers do not pass through floats, which cannot hold them all."""
    if source == target:
        return value
    if not (is_integer(source) and is_integer(target)):
        return narrowed(widened(value, source), target)
    whole = value.cast("zext" if source in _UNSIGNED else "sext", "i64")
    whole = _saturated(whole, target) if target in _BYTE_RANGES else whole
    return whole.cast("trunc", stored_type(target).element)


def _saturated(value: Value, dtype: str) -> Value:
    low, high = _BYTE_RANGES[dtype]
    return least(most(value, low), high)


def _has_halves() -> bool:
    """Elsewhere LLVM would call a library that Python does not bring."""
    return compiling.target.is_arm or compiling.target.has("f16c")


def _bits(floats: Value) -> Value:
    return floats.cast("bitcast", "i32")


def _as_float(bits: Value) -> Value:
    return bits.cast("bitcast", "float")


def _shift_rounded(value: Value, bits: int) -> Value:
    """Adding just under a half, and one more if the result would be odd, breaks ties to even."""
    return (value + ((1 << (bits - 1)) - 1) + (value >> bits & 1)) >> bits


def _from_float16(half: Value) -> Value:
    bits = half.cast("zext", "i32")
    normal = ((bits & 0x7FFF) << _DROPPED_BITS) + _HALF_REBIAS
    # Lend a subnormal the leading one that it lacks, and subtract that as a float.
    subnormal = _bits(_as_float(normal + _EXPONENT_ONE) - 2.0**-14)
    magnitude = select(normal < _HALF_SMALLEST_NORMAL, subnormal, normal)
    return _as_float(select(normal < _HALF_OVERFLOW, magnitude, normal | _INFINITY) | (bits & 0x8000) << 16)


def _to_float16(floats: Value) -> Value:
    magnitude = _bits(floats) & _MAGNITUDE
    normal = _shift_rounded(magnitude - _HALF_REBIAS, _DROPPED_BITS)
    # Floats next to 0.5 lie 2^-24 apart, as subnormal halves do, so the addition itself rounds.
    subnormal = _bits(_as_float(magnitude) + 0.5) - 126 * _EXPONENT_ONE
    finite = select(magnitude < _HALF_SMALLEST_NORMAL, subnormal, normal)
    beyond = select(magnitude > _INFINITY, as_value(0x7E00, magnitude.type), 0x7C00)
    result = select(magnitude < _HALF_OVERFLOW, finite, beyond)
    return (result | _bits(floats) >> 16 & 0x8000).cast("trunc", "i16")
