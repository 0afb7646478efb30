"""Text, tables and pictures of graphs, schedules and profiles. Nothing here runs or plans anything."""

from typing import Any

Table = list
Profile = Any
buffer_table = candidate_table = check_table = list


def make_profile(schedule: Any, timings: Any) -> Any:
    return timings


def plan_text(schedule: Any) -> str:
    return "\n".join(f"{choice.operation.name}: {choice.variant}" for choice in schedule.choices)
