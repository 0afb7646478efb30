"""Reading the files in device_data/. Each describes one device, and holds or borrows its fitted constants."""

import functools
import math
import tomllib
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from graphconv.core.costs import CpuCosts, GpuCosts
from graphconv.core.errors import InvalidValueError

FOLDER = Path(__file__).parent / "device_data"
CPU_FILE = FOLDER / "cpu.toml"
# A GPU with no file of its own takes these constants.
USUAL_GPU_FILE = FOLDER / "h100.toml"


class GpuSheet(NamedTuple):
    """Nominal figures, as a data sheet or the driver gives them."""

    name: str
    compute_capability: tuple[int, int]
    processors: int
    megahertz: float
    gigabytes_per_second: float
    cache_mib: float
    shared_memory_kib: float


class CpuSheet(NamedTuple):
    thread_gigaflops: float
    thread_matrix_gigaflops: float
    thread_gigabytes_per_second: float
    gigabytes_per_second: float
    thread_cache_mib: float


Sheet = TypeVar("Sheet", GpuSheet, CpuSheet)
Costs = TypeVar("Costs", GpuCosts, CpuCosts)


def read_device_file(path: Path, sheet: type[Sheet], costs: type[Costs]) -> tuple[Sheet, Costs]:
    figures: Sheet = _record(sheet, _document(path).get("device"), f"{path}: device")
    if zeros := [name for name, figure in figures._asdict().items() if figure == 0]:
        raise InvalidValueError(f"{path}: device.{zeros[0]} must be above zero")
    return figures, _costs(path, costs)


def _costs(path: Path, kind: type[Costs]) -> Costs:
    tables = _document(path).get("costs")
    if isinstance(tables, dict) and tables.keys() == {"borrowed_from"}:
        # A lender that borrows in its turn lacks the constants, so there can be no loop.
        path = path.with_name(f"{tables['borrowed_from']}.toml")
        tables = _document(path).get("costs")
    if isinstance(tables, dict):
        tables = {name: table for name, table in tables.items() if name != "fitted_on"}
    costs: Costs = _record(kind, tables, f"{path}: costs")
    return costs


def _document(path: Path) -> dict[str, Any]:
    try:
        return _parsed(path.read_text("utf-8"))
    except (OSError, ValueError) as error:
        raise InvalidValueError(f"the device file {path} cannot be read: {error}") from error


# Most files borrow from one, and every `import graphconv` reads them all.
_parsed = functools.cache(tomllib.loads)


def _record(kind: Any, table: object, where: str) -> Any:
    """A NamedTuple from the table that has exactly its fields."""
    if not isinstance(table, dict):
        raise InvalidValueError(f"{where} must be a table")
    if missing := [name for name in kind._fields if name not in table]:
        raise InvalidValueError(f"{where} lacks {', '.join(missing)}")
    if unknown := [name for name in table if name not in kind._fields]:
        raise InvalidValueError(f"{where} has no use for {', '.join(unknown)}")
    return kind(
        *(_field(kind.__annotations__[name], table[name], f"{where}.{name}") for name in kind._fields)
    )


def _field(kind: Any, value: Any, where: str) -> Any:
    if hasattr(kind, "_fields"):
        return _record(kind, value, where)
    if kind is str:
        is_valid, wanted = isinstance(value, str), "text"
    elif kind is int:
        is_valid, wanted = type(value) is int and value > 0, "a whole number above zero"
    elif kind is float:
        is_valid, wanted = type(value) in (int, float) and 0 <= value < math.inf, "a number, zero or more"
    else:
        is_valid, wanted = (
            isinstance(value, list) and list(map(type, value)) == [int, int],
            "two whole numbers",
        )
        value = tuple(value) if is_valid else value
    if not is_valid:
        raise InvalidValueError(f"{where} must be {wanted}, not {value!r}")
    return value
