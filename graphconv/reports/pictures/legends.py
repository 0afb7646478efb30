"""A colour for each kind of node or operation, and the keys that explain colours and lines."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from graphconv.core.text import clip
from graphconv.reports.description import PYTORCH
from graphconv.reports.pictures.canvas import INK, SMALL, Box, Canvas, text_width

HEAT = "#f0562e"
NEUTRAL = "#8b949e"

_KIND_COLOURS = {
    **dict.fromkeys(
        ("conv", "conv_transpose", "conv_backward_data", "conv_backward_weights", "linear"), "#3b8fe0"
    ),
    "input_transform": "#3b8fe0",
    "gemm": "#f08a24",
    "output_transform": "#17a589",
    "output_input_transform": "#17586e",
    "fused_winograd": "#cf2a1d",
    "filter_transform": "#b79cf0",
    "elementwise": "#ec5fb4",
    "range_scan": "#a39a12",
    "least_exponent": "#c0b860",
    **dict.fromkeys(("pack_repair", "transform_repair"), "#a6f0c0"),
    **dict.fromkeys(("transpose", "tile_copy"), "#3f6b2a"),
    "pointer_table": "#f3d2a2",
    "resample": "#a92fe0",
    "reduction": "#7d2a62",
    "sampled_sums": "#c8f03c",
    "moments": "#f5d020",
    "coefficients": "#4a45c9",
    PYTORCH: NEUTRAL,
    # Each group does one job, on a GPU and on the CPU. Older profiles say "boxed" for "patch".
    **dict.fromkeys(("pack", "filter_blocks"), "#3cd6f0"),
    **dict.fromkeys(("implicit_gemm", "patch_gemm", "boxed_gemm"), "#58b93a"),
    **dict.fromkeys(("direct", "patch_dot", "boxed_dot"), "#9c5a2e"),
    **dict.fromkeys(("split_sum", "part_totals"), "#f7a3a0"),
}
_SPARE_COLOURS = ("#b5a820", "#2fb5c9", "#d667a8", "#a9744f", "#6470d9", "#d9544f")


class Key(NamedTuple):
    """A swatch of a colour; with none, a line."""

    text: str
    colour: str | None = None
    dashed: bool = False


def kind_colours(kinds: Iterable[str]) -> dict[str, str]:
    """Any kind gets a colour, including one from a later release."""
    known = {kind: _KIND_COLOURS.get(kind) for kind in kinds}
    spare = itertools.cycle(_SPARE_COLOURS)
    return {kind: colour or next(spare) for kind, colour in known.items()}


def kind_keys(kinds: Iterable[str], colours: Mapping[str, str]) -> list[Key]:
    return [Key(kind, colours[kind]) for kind in dict.fromkeys(kinds)]


def draw_legend(canvas: Canvas, keys: Sequence[Key], left: float, top: float, right: float) -> float:
    """Keys in a row that wraps. Returns its bottom."""
    x = left
    for key in keys:
        text = clip(key.text, 64)
        width = 21 + text_width(text, SMALL)
        if x > left and x + width > right:
            x, top = left, top + 18
        if key.colour is None:
            canvas.line([(x, top + 9), (x + 16, top + 9)], stroke=0.9, dashed=key.dashed)
        else:
            fill = 0.05 if key.colour == INK else 0.5
            swatch = Box(x + 1, top + 4, 15, 10)
            canvas.rect(swatch, key.colour, fill=fill, stroke=0.8, radius=2, dashed=key.dashed)
        canvas.text(x + 21, top + 9, text, size=SMALL)
        x += width + 16
    return top + 18
