"""Marks that several files of tests share."""

import pytest


def slow(*values, **keywords):
    """A case for `make test-slow`."""
    return pytest.param(*values, marks=pytest.mark.slow, **keywords)


def quick(count, cases):
    """So many of the cases run with `make test`, and the others with `make test-slow`."""
    cases = list(cases)
    return [*cases[:count], *map(slow, cases[count:])]
