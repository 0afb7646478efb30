"""The bytes of a saved plan: a header, a description in JSON, the constants' data, and a checksum."""

import json
import os
import struct
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from graphconv.core.errors import InvalidValueError
from graphconv.core.files import as_path, lfs_fault
from graphconv.core.sizes import round_up

VERSION = 1
# As in PNG, the first byte and the line ends show a transfer in text mode.
MAGIC = b"\x89graphconv plan\r\n\x1a\n\0"

_HEADER = struct.Struct(f"<{len(MAGIC)}sIQQ")  # the version, and the bytes of the description and the file
_CHECKSUM = struct.Struct("<I")
_ALIGNMENT = 64

Bytes = NDArray[np.uint8]


class Contents(NamedTuple):
    description: dict[str, Any]
    data: Bytes  # read-only

    @property
    def is_for_a_gpu(self) -> bool:
        return self.description["decisions"]["gpu"] is not None


class DataSection:
    """Gathers arrays without copying them, and says where each will lie."""

    def __init__(self) -> None:
        self.parts: list[Bytes] = []
        self._size = 0

    def add(self, array: NDArray[Any]) -> int:
        offset, self._size = self._size, round_up(self._size + array.nbytes, _ALIGNMENT)
        self.parts.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        self.parts.append(np.zeros(self._size - offset - array.nbytes, np.uint8))
        return offset


def pieces(description: dict[str, Any], data: Sequence[Bytes]) -> Iterator[bytes | memoryview]:
    """The file, in order."""
    text = json.dumps(description, allow_nan=False, separators=(",", ":")).encode()
    text = text.ljust(round_up(_HEADER.size + len(text), _ALIGNMENT) - _HEADER.size)
    size = _HEADER.size + len(text) + sum(part.size for part in data) + _CHECKSUM.size
    parts: list[bytes | memoryview] = [_HEADER.pack(MAGIC, VERSION, len(text), size), text]
    checksum = 0
    for piece in (*parts, *(part.data for part in data)):
        checksum = zlib.crc32(piece, checksum)
        yield piece
    yield _CHECKSUM.pack(checksum)


def is_saved_plan(path: str | os.PathLike[str]) -> bool:
    """By its first bytes, whatever its name. A pipe is never one, as looking would use it up."""
    try:
        if not os.path.isfile(path):
            return False
        with open(path, "rb") as file:
            return file.read(len(MAGIC) // 2) == MAGIC[: len(MAGIC) // 2]
    except OSError:
        return False


def named(path: object, operation: str) -> tuple[Path, str]:
    """The file, and how messages name it."""
    file = as_path(path, operation)
    return file, f"{operation}: {str(file)!r}"


def read(path: Path, what: str) -> Contents:
    """It is read and not mapped: a mapped file that is then overwritten would crash the process."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            _check_header(file.read(256), size, what)
            file.seek(0)
            content = np.empty(size, np.uint8)
            size = file.readinto(content.data)
    except OSError as error:
        raise InvalidValueError(f"{what} cannot be read: {error.strerror or error}") from error
    content.flags.writeable = False
    return unpack(content[:size], what)


def unpack(content: Bytes, what: str) -> Contents:
    data_start = _HEADER.size + _check_header(content[:256].tobytes(), content.size, what)
    body = content[: -_CHECKSUM.size]
    if _CHECKSUM.unpack(content[body.size :].data) != (zlib.crc32(body.data),):
        raise damaged(what, "its checksum does not match")
    try:
        description = json.loads(body[_HEADER.size : data_start].tobytes())
    except (ValueError, RecursionError) as error:
        raise damaged(what, f"its description is not JSON: {error}") from None
    return Contents(description, body[data_start:])


def damaged(what: str, fault: str) -> InvalidValueError:
    return InvalidValueError(f"{what} was altered or is damaged ({fault}): copy it again, or save it again")


def _check_header(start: bytes, size: int, what: str) -> int:
    """The length of the description."""
    if not size:
        raise InvalidValueError(f"{what} is empty")
    if not MAGIC.startswith(start[: len(MAGIC)]):
        if start.startswith(MAGIC[: len(MAGIC) // 2]):
            raise damaged(what, "its first bytes have changed, as they do when it is copied as text")
        other = "is not a saved plan: make one with plan.save or `graphconv compile`"
        raise InvalidValueError(f"{what} {lfs_fault(start, 'plan') or other}")
    if len(start) < _HEADER.size:
        raise InvalidValueError(f"{what} is cut short after {size} bytes: copy it again")
    _, version, text_size, whole_size = _HEADER.unpack_from(start)
    if version > VERSION:
        raise InvalidValueError(
            f"{what} has format version {version}, and this graphconv reads {VERSION}: upgrade graphconv"
        )
    if size < whole_size:
        raise InvalidValueError(f"{what} is cut short, at {size} of {whole_size} bytes: copy it again")
    if size > whole_size:
        raise damaged(what, f"it has {size} bytes, and was saved with {whole_size}")
    return int(text_size)
