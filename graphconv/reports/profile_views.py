"""A profile as text, as a notebook's output and as a page."""

from graphconv.reports import markup
from graphconv.reports.measurements import Measurements, NodeRecord, seconds_by
from graphconv.reports.plan_summary import memory_facts
from graphconv.reports.tables import Column, Table, largest, name_column, number_column, table_lines
from graphconv.reports.wording import (
    clip,
    counted,
    format_number,
    format_seconds,
    format_share,
    listed,
    visible,
)

_NODE_ROWS = 12


def record_table(profile: Measurements) -> Table[NodeRecord]:
    columns: list[Column[NodeRecord]] = [
        name_column("node", lambda row: row.name),
        number_column("median", lambda row: row.median_seconds, format_seconds),
        number_column("spread", lambda row: row.spread_seconds, format_seconds),
        number_column("share", lambda row: row.share, format_share),
        number_column("TFLOP/s", lambda row: row.tflops_per_second, format_number),
        number_column("GB/s", lambda row: row.gigabytes_per_second, format_number),
        number_column("of roofline", lambda row: row.roofline_fraction, format_share),
        Column("bound", lambda row: row.bound),
    ]
    return Table(
        profile.records,
        columns,
        shown=largest(profile.records, lambda row: row.median_seconds, _NODE_ROWS),
        selection=f"the {_NODE_ROWS} slowest",
        whole="profile.nodes[:] shows all",
    )


def profile_text(profile: Measurements) -> str:
    nodes = table_lines(record_table(profile))
    return "\n".join([visible(_headline(profile)), *markup.facts_lines(_facts(profile)), "", *nodes])


def profile_mimebundle(profile: Measurements) -> dict[str, str]:
    return {"text/plain": profile_text(profile)}


def profile_page(profile: Measurements) -> str:
    return markup.page(_headline(profile), [markup.facts_html(_facts(profile))])


def _headline(profile: Measurements) -> str:
    return f"Profile on {profile.plan.device.label}"


def _facts(profile: Measurements) -> markup.Facts:
    total = (
        f"{format_seconds(profile.total_seconds)} without timers (median of "
        f"{counted(len(profile.info.total_seconds), 'run')}, spread "
        f"{format_seconds(profile.total_spread_seconds)}); "
        f"the timed nodes sum to {format_seconds(profile.node_sum_seconds)}"
    )
    versions = ", ".join(f"{name} {version}" for name, version in profile.info.versions.items())
    return [("Total", total), *_culprits(profile), *memory_facts(profile.plan), ("Versions", versions)]


def _culprits(profile: Measurements) -> markup.Facts:
    node_sum = profile.node_sum_seconds
    if not node_sum:
        return []

    def shares(seconds: dict[str, float], most: int) -> str:
        ranked = sorted(seconds, key=lambda name: -seconds[name])
        return listed([f"{clip(name, 32)} {format_share(seconds[name] / node_sum)}" for name in ranked], most)

    slowest = max(profile.records, key=lambda record: record.median_seconds)
    verdict = (
        f"{clip(slowest.name)}: {format_seconds(slowest.median_seconds)}, {format_share(slowest.share)} of "
        f"the time, at {format_share(slowest.roofline_fraction or 0)} of its {slowest.bound} limit"
    )
    facts = [("Slowest node", verdict)]
    operations = seconds_by(profile.records, lambda record: record.operation)
    if len(operations) > 1:
        facts.append(("By operation", shares(operations, 3)))
        facts.append(("By kind", shares(seconds_by(profile.records, lambda record: record.kind), 4)))
    return facts
