"""`graphconv tune`."""

import argparse
from dataclasses import asdict

from graphconv import reports
from graphconv.cli import batch, plan_arguments, problem_arguments
from graphconv.cli.terminal import UsageError
from graphconv.errors import InvalidValueError
from graphconv.problem_files import ProblemRecord
from graphconv.reports.wording import format_seconds, visible
from graphconv.tuning import store

SUMMARY = "time each convolution's candidates on random data, and store the fastest for later plans"
EXAMPLES = """
  graphconv tune --x 8,256,56,56 --w 256,256,3,3 --padding 1 --dtype bfloat16 --channels-last
  graphconv tune layers.json --set wide --seconds 20 --tuning-store tuned.json"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    problem_arguments.add_arguments(parser)
    plan_arguments.add_arguments(parser)
    budget = parser.add_argument_group("budget of each record (default: 8 seconds)")
    budget.add_argument("--seconds", type=float, metavar="S", help="the time to search, compiling included")
    budget.add_argument("--trials", type=int, metavar="N", help="the most candidates to time")


def run(arguments: argparse.Namespace) -> int:
    records = problem_arguments.records(arguments)
    planner = plan_arguments.Planner.of(arguments)
    for flag, budget in (("--seconds", arguments.seconds), ("--trials", arguments.trials)):
        if budget is not None and not budget > 0:
            raise UsageError(f"{flag} must be above zero, not {budget}")
    planner.check_can_run()
    path = planner.options.tuning_store

    def tune(record: ProblemRecord) -> batch.Result:
        saves = store.saves
        tuned = planner.plan(record).tune(seconds=arguments.seconds, trials=arguments.trials)
        (choice,) = tuned._schedule.choices
        if choice.tuned is None:
            raise InvalidValueError("nothing was tuned: it is empty, or no variant keeps the tolerance")
        if path is not None and store.saves == saves:
            raise InvalidValueError(f"the choice could not be saved in {path}: use another --tuning-store")
        tried = tuned.explain()[: len(choice.tuned.trials)]
        text = repr(tried) + ("" if path is None else f"\nSaved in {visible(str(path))}")
        data = {"plan": reports.plan_data(tuned._schedule), "candidates": list(map(asdict, tried))}
        guess = choice.tuned.trials[0]
        times = {
            "untuned": "-" if guess.seconds is None else format_seconds(guess.seconds),
            "tuned": format_seconds(choice.tuned.seconds),
        }
        return batch.Result(text, data, batch.plan_summary(tuned._schedule) | times)

    return batch.run_each(records, tune, arguments)
