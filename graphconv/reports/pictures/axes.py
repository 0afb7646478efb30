"""Round numbers for axes, and the ticks and grid lines that show them."""

import math
from collections.abc import Iterable

from graphconv.reports.pictures.canvas import SMALL, Box, Canvas
from graphconv.reports.wording import time_unit

Ticks = Iterable[tuple[float, str]]  # the share of the axis's length, and a label

_BYTE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def round_values(limit: float, most: int, *, least_step: float = 0) -> list[float]:
    """From 0 up to `limit`, in at most `most` steps of 1, 2 or 5 times a power of ten."""
    decade = 10.0 ** math.floor(math.log10(limit / most))
    step = max(
        least_step, next(decade * factor for factor in (1, 2, 5, 10, 20) if decade * factor * most >= limit)
    )
    return [index * step for index in range(int(limit / step + 1e-9) + 1)]


def byte_ticks(limit: int, most: int) -> Ticks:
    power = min((limit.bit_length() - 1) // 10, len(_BYTE_UNITS) - 1)
    return _ticks(limit / 1024**power, most, _BYTE_UNITS[power])


def time_ticks(limit: float, most: int) -> Ticks:
    scale, unit = time_unit(limit)
    return _ticks(limit / scale, most, unit)


def _ticks(limit: float, most: int, unit: str) -> Ticks:
    return [(value / limit, f"{value:g} {unit}" if value else "0") for value in round_values(limit, most)]


def draw_left_axis(canvas: Canvas, plot: Box, ticks: Ticks, *, grid: bool = False) -> None:
    canvas.line([(plot.left, plot.top), (plot.left, plot.bottom)], stroke=0.5)
    for share, label in ticks:
        y = plot.bottom - share * plot.height
        canvas.line([(plot.left - 4, y), (plot.left, y)], stroke=0.5)
        if grid:
            canvas.line([(plot.left, y), (plot.right, y)], stroke=0.12)
        canvas.text(plot.left - 7, y, label, anchor="end", size=SMALL, faint=True)


def draw_bottom_axis(canvas: Canvas, plot: Box, ticks: Ticks, *, grid: bool = False) -> None:
    """It takes 22 pixels below the plot."""
    canvas.line([(plot.left, plot.bottom), (plot.right, plot.bottom)], stroke=0.5)
    for share, label in ticks:
        x = plot.left + share * plot.width
        canvas.line([(x, plot.bottom), (x, plot.bottom + 4)], stroke=0.5)
        if grid:
            canvas.line([(x, plot.top), (x, plot.bottom)], stroke=0.12)
        canvas.text(x, plot.bottom + 14, label, anchor="middle", size=SMALL, faint=True)
