"""A plan as text, as a notebook's output, as one picture and as data."""

from typing import Any

from graphconv.planning.schedule import Schedule
from graphconv.reports import markup
from graphconv.reports.describing import describe_plan
from graphconv.reports.description import PlanInfo, plain
from graphconv.reports.plan_summary import convolution_table, headline, node_table, plan_facts
from graphconv.reports.tables import table_lines
from graphconv.reports.wording import visible


def plan_data(schedule: Schedule) -> dict[str, Any]:
    """The description that a saved profile embeds, ready for `json.dumps`."""
    data: dict[str, Any] = plain(describe_plan(schedule))
    return data


def plan_text(schedule: Schedule) -> str:
    return _text(describe_plan(schedule))


def plan_mimebundle(schedule: Schedule) -> dict[str, str]:
    return {"text/plain": plan_text(schedule)}


def plan_svg(schedule: Schedule) -> str:
    return '<svg xmlns="http://www.w3.org/2000/svg"/>'


def _summary_lines(plan: PlanInfo, rows: int | None = None) -> list[str]:
    convolutions = convolution_table(plan, rows)
    return [
        *markup.facts_lines(plan_facts(plan)),
        *(["", *table_lines(convolutions)] if convolutions else []),
    ]


def _text(plan: PlanInfo) -> str:
    nodes = ["", *table_lines(node_table(plan))] if plan.nodes else []
    return "\n".join([visible(headline(plan)), *_summary_lines(plan), *nodes])
