"""What the layer benchmark finds, and how it is summed up."""

import dataclasses
import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

HEADER = (
    f"{'layer':<19}{'variant':<34}{'ours µs':>10}{'peer µs':>10}{'ratio':>7}"
    f"{'error':>10}{'peer error':>12}{'of limit':>10}"
)


@dataclasses.dataclass(frozen=True)
class Row:
    layer: str
    variant: str
    engine: str | None
    seconds: float
    peer_seconds: float
    error: float
    peer_error: float
    roofline_fraction: float
    channels_first_seconds: float | None = None
    untuned_seconds: float | None = None
    tuning_seconds: float | None = None

    @property
    def ratio(self) -> float:
        return self.peer_seconds / self.seconds

    def __str__(self) -> str:
        return (
            f"{self.layer:<19}{self.variant:<34}{self.seconds * 1e6:>10.1f}{self.peer_seconds * 1e6:>10.1f}"
            f"{self.ratio:>7.2f}{self.error:>10.1e}{self.peer_error:>12.1e}{self.roofline_fraction:>10.0%}"
        )


# By "set/direction/class".
Results = Mapping[str, Sequence[Row]]


def mean_ratio(rows: Sequence[Row]) -> float:
    return statistics.geometric_mean(row.ratio for row in rows)


def summed_ratio(directions: Sequence[Sequence[Row]]) -> float:
    """The geometric mean over layers, of the peer's time for all the directions over ours."""
    return statistics.geometric_mean(
        sum(row.peer_seconds for row in layer) / sum(row.seconds for row in layer)
        for layer in zip(*directions, strict=True)
    )


def summary(rows: Sequence[Row]) -> str:
    least = min(row.ratio for row in rows)
    parts = [f"geometric mean: {mean_ratio(rows):.2f} times the peer, at least {least:.2f}"]
    if first := [row.channels_first_seconds / row.seconds for row in rows if row.channels_first_seconds]:
        parts.append(f"channels-first takes {statistics.geometric_mean(first):.2f} times as long")
    if untuned := [row.untuned_seconds / row.seconds for row in rows if row.untuned_seconds]:
        parts.append(f"untuned takes {statistics.mean(untuned):.2f} times as long")
        parts.append(f"tuning took at most {max(row.tuning_seconds or 0 for row in rows):.1f} s")
    return "; ".join(parts)


def save(results: Results, path: Path) -> None:
    records = {key: [dataclasses.asdict(row) for row in rows] for key, rows in results.items()}
    path.write_text(json.dumps(records, indent=1))


def load(path: Path) -> Results:
    return {
        key: [Row(**record) for record in records] for key, records in json.loads(path.read_text()).items()
    }
