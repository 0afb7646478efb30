"""Turn a file from `benchmarks.layers --json` into Markdown tables, and a chart.

python -m benchmarks.report forward.json --chart docs/speed.svg
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks import rows
from benchmarks.rows import Results, Row

_SETS = ("wide", "narrow", "large_filter", "thin", "general", "cpu")
_MARKERS = {"fp32": "s", "tf32": "D", "bf16": "o", "fp16": "^"}
_RATIO_TICKS = (0.7, 1, 1.5, 2, 3, 5, 10, 20)


def table(found: Sequence[Row]) -> str:
    lines = [
        "| Layer | Variant | Ours, µs | Peer, µs | Ratio | Error | Peer's error | Of limit |",
        "|---|---|--:|--:|--:|--:|--:|--:|",
    ]
    for row in found:
        ratio = f"{row.ratio:.2f}" if round(row.ratio, 2) >= 1 else f"**{row.ratio:.2f}**"
        variant = f"`{row.variant}`" + (" (cuBLASLt)" if row.engine == "cublaslt" else "")
        lines.append(
            f"| {row.layer} | {variant} | {row.seconds * 1e6:.0f} | {row.peer_seconds * 1e6:.0f} | {ratio} "
            f"| {row.error:.1e} | {row.peer_error:.1e} | {row.roofline_fraction:.0%} |"
        )
    return "\n".join(lines)


def in_order(results: Results) -> Results:
    def place(key: str) -> tuple[int, str, int]:
        layer_set, direction, name = key.split("/")
        return _SETS.index(layer_set), direction, list(_MARKERS).index(name)

    return {key: results[key] for key in sorted(results, key=place)}


def save_chart(results: Results, path: Path) -> None:
    """A line for each layer, and a mark for each class."""
    sets = {row.layer: key.split("/")[0] for key, found in results.items() for row in found}
    lines = {layer: line for line, layer in enumerate(sets)}
    figure = Figure(figsize=(8, 1.2 + 0.23 * len(lines)), layout="constrained")
    axes = figure.subplots()
    for name, marker in _MARKERS.items():
        found = [row for key, own in results.items() if key.endswith(f"/{name}") for row in own]
        if not found:
            continue
        axes.scatter(
            [row.ratio for row in found],
            [lines[row.layer] for row in found],
            24,
            marker=marker,
            label=name,
            zorder=3,
        )
    for layer_set in dict.fromkeys(sets.values()):
        first = min(line for layer, line in lines.items() if sets[layer] == layer_set)
        axes.axhline(first - 0.5, color="0.5", linewidth=0.6)
        axes.text(1.01, first, layer_set, transform=axes.get_yaxis_transform(), va="center")
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel="The peer's time over ours", ylim=(len(lines) - 0.5, -0.5))
    axes.set_xticks(_RATIO_TICKS, [f"{tick:g}" for tick in _RATIO_TICKS])
    axes.set_yticks(list(lines.values()), list(lines))
    axes.minorticks_off()
    axes.grid(color="0.92")
    figure.legend(loc="outside upper center", ncols=len(_MARKERS), frameon=False)
    with rc_context({"svg.hashsalt": "graphconv", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", type=Path)
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the ratios here")
    options = parser.parse_args()
    results = in_order(rows.load(options.results))
    for key, found in results.items():
        print(f"## {key.replace('/', ', ')}\n\n{table(found)}\n")
    if options.chart:
        save_chart(results, options.chart)


if __name__ == "__main__":
    main()
