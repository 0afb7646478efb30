"""Refit the cost model's constants: measure on the device, and then fit on any machine.

python -m benchmarks.calibrate measure times.jsonl --device cuda --seconds 300
python -m benchmarks.calibrate fit times.jsonl --out graphconv/core/device_data/h100.toml
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmarks.calibrate import measuring, records
from benchmarks.calibrate.constants import write_device_file
from benchmarks.calibrate.samples import contests_of
from graphconv.api.plans import parse_seconds
from graphconv.core.errors import GraphConvError


def measure(options: argparse.Namespace) -> None:
    seconds = parse_seconds(options.seconds, "--seconds")
    lasted = measuring.measure(options.file, options.device, options.threads, options.seed, seconds)
    found = records.read(options.file)
    trials = sum(len(record.trials) for record in found.records)
    print(f"{options.file}: {trials} candidates of {len(found.records)} problems on {found.device}")
    if not lasted:
        raise SystemExit("measuring ended early, for the reason above; what was measured until then is saved")
    if not found.records:
        raise SystemExit("the time ran out while kernels compiled: give more --seconds")


def fit(options: argparse.Namespace) -> None:
    # The machine that measures needs no SciPy.
    from benchmarks.calibrate import fitting, report

    measurements = records.read(options.file)
    contests, device = contests_of(measurements), measurements.device
    usable = sum(map(len, contests))
    print(f"{usable} candidates of {len(contests)} problems on {device}")
    if stale := sum(len(record.trials) for record in measurements.records) - usable:
        print(f"{stale} more are left out, as they are no longer lowered as they were when measured")
    fitted_on, held_out = fitting.split(contests)
    if not held_out:
        raise ValueError(f"{options.file} has too few problems to judge a fit: measure with more --seconds")
    fitted = fitting.fit(fitted_on, device, options.keep)
    print("", *report.lines(held_out, device, fitted), sep="\n")
    if options.out:
        hardware = device.name if device.is_gpu else str(device)
        write_device_file(options.out, fitted, f"{hardware}, over {len(fitted_on)} random convolutions")
        print(f"\nWrote {options.out}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.calibrate", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("measure", help="time random convolutions in many variants")
    command.add_argument("file", type=Path, help="a new file for the measurements")
    command.add_argument("--device", help="cpu, cuda or cuda:N; by default a GPU if there is one")
    command.add_argument("--threads", type=int, help="for the CPU; by default all")
    command.add_argument("--seconds", type=float, default=300, help="with compiling; 300 by default")
    command.add_argument("--seed", type=int, default=0, help="which problems are drawn")
    command.set_defaults(run=measure)
    command = commands.add_parser("fit", help="fit the constants to measurements, and judge the fit")
    command.add_argument("file", type=Path, help="what `measure` wrote")
    command.add_argument("--out", type=Path, help="the device file to write, or to update")
    command.add_argument(
        "--keep", nargs="+", default=(), metavar="NAME", help="constants or sections not to fit"
    )
    command.set_defaults(run=fit)
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except (GraphConvError, OSError, ValueError) as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
