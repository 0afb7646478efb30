"""The --save flag."""

import argparse
from pathlib import Path

from graphconv.cli.terminal import UsageError

_SUFFIXES = (".json", ".csv", ".html")


def add_argument(parser: argparse.ArgumentParser, more_help: str = "") -> None:
    parser.add_argument(
        "--save",
        metavar="PATH",
        help=f"write a trace for Perfetto and `show` (.json), a table (.csv) or a report (.html){more_help}",
    )


def check_destination(path: Path, *, reading: str | None) -> None:
    """Called before the work, which may take minutes. `reading` is the command's input file."""
    if path.suffix.lower() not in _SUFFIXES:
        raise UsageError(f"--save {path}: the name must end in one of {', '.join(_SUFFIXES)}")
    if not path.parent.is_dir():
        raise UsageError(f"--save {path}: the folder {path.parent} does not exist")
    if reading is not None and path.exists() and path.samefile(reading):
        raise UsageError(f"--save {path} would overwrite the file being read: choose another name")
