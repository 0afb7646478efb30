"""Records that Python writes once and kernels read by address.

Numba takes tens of microseconds to work out the type of a nested tuple, on every call. An address is free.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import ArrayLike, NDArray

from graphconv.nodes.cpu.compiling import primitive
from graphconv.nodes.cpu.vectors import INTEGER, emit_load, emit_store

Record = TypeVar("Record", bound=tuple[Any, ...])

FIELD_BYTES = 8
FIELD = ir.IntType(64)


class Tables:
    """Owns the memory behind the addresses that it gives out."""

    def __init__(self) -> None:
        self._arrays: list[NDArray[Any]] = []

    def records(self, *records: Sequence[float]) -> int:
        fields = [field for record in records for field in record]
        packed = struct.pack("".join("d" if isinstance(field, float) else "q" for field in fields), *fields)
        return self.integers(np.frombuffer(packed, np.int64))

    def integers(self, rows: ArrayLike) -> int:
        self._arrays.append(np.ascontiguousarray(rows, np.int64))
        return self._arrays[-1].ctypes.data


def reader(record: type[Record]) -> Callable[[int, int], Record]:
    """A function for kernels: the record with an index, in the table at an address."""
    is_float = [annotation is float for annotation in record.__annotations__.values()]
    numba_type = types.BaseTuple.from_types([types.float64 if flag else INTEGER for flag in is_float], record)
    fields = [ir.DoubleType() if flag else FIELD for flag in is_float]
    stored = ir.LiteralStructType(fields) if any(is_float) else ir.ArrayType(FIELD, len(fields))

    def read(builder: Any, table: Any, index: Any) -> Any:
        offset = builder.mul(index, FIELD(len(fields) * FIELD_BYTES))
        return emit_load(builder, builder.add(table, offset), stored)

    return cast(Callable[[int, int], Record], primitive(numba_type, INTEGER, INTEGER)(read))


class Pair(NamedTuple):
    """Byte offsets of two things that belong together: one in the source, and one elsewhere."""

    source: int
    other: int


pair_at = reader(Pair)


@primitive(types.void, INTEGER, INTEGER, INTEGER, INTEGER)
def set_pair(builder: Any, table: Any, index: Any, source: Any, other: Any) -> None:
    address = builder.add(table, builder.mul(index, FIELD(2 * FIELD_BYTES)))
    emit_store(builder, address, source)
    emit_store(builder, builder.add(address, FIELD(FIELD_BYTES)), other)
