"""`graphconv profile`."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from graphconv import reports
from graphconv.cli import batch, plan_arguments, problem_arguments, saving
from graphconv.cli.problem_arguments import Record
from graphconv.cli.terminal import UsageError
from graphconv.reports.wording import format_seconds

SUMMARY = "run convolutions on random data and time each node"
EXAMPLES = """
  graphconv profile --x 8,64,56,56 --w 64,64,3,3 --padding 1 --channels-last --save trace.json
  graphconv profile layers.json --set wide --save "{name}.html\""""

_NAME = "{name}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    problem_arguments.add_arguments(parser)
    plan_arguments.add_arguments(parser)
    parser.add_argument("--repeats", type=int, default=20, metavar="N", help="timed runs (default: 20)")
    saving.add_argument(parser, f"; {_NAME} in it stands for the record's name")


def run(arguments: argparse.Namespace) -> int:
    records = problem_arguments.records(arguments)
    planner = plan_arguments.Planner.of(arguments)
    if arguments.repeats < 1:
        raise UsageError(f"--repeats must be at least 1, not {arguments.repeats}")
    planner.check_can_run()
    destinations = {} if arguments.save is None else _destinations(arguments.save, records)
    for path in destinations.values():
        saving.check_destination(path, reading=arguments.file)

    def profile(record: Record) -> batch.Result:
        plan = planner.plan(record)
        measured = plan.profile(repeats=arguments.repeats)
        if destinations:
            measured.save(destinations[record.name])
        summary = batch.plan_summary(plan._schedule) | {"time": format_seconds(measured.total_seconds)}
        return batch.Result(repr(measured), {"profile": reports.profile_data(measured)}, summary)

    return batch.run_each(records, profile, arguments)


def _destinations(pattern: str, records: Sequence[Record]) -> dict[str, Path]:
    """A file for each record. A name cannot lead to another folder, nor overwrite another record's file."""
    if len(records) > 1 and _NAME not in pattern:
        raise UsageError(
            f'a file holds one profile, and there are {len(records)} records: use --save "{_NAME}.json", '
            "or select one with --name"
        )
    paths: dict[str, Path] = {}
    owners: dict[str, str] = {}
    for record in records:
        path = pattern.replace(_NAME, re.sub(r"^\.|[^\w.-]", "_", record.name))
        # Some file systems ignore case.
        if (owner := owners.setdefault(path.casefold(), record.name)) != record.name:
            raise UsageError(
                f"records {owner!r} and {record.name!r} would both be saved as {path}: rename one"
            )
        paths[record.name] = Path(path)
    return paths
