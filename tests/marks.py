"""Marks that several files of tests share."""

import pytest


def slow(*values, **keywords):
    """A case for `make test-slow`."""
    return pytest.param(*values, marks=pytest.mark.slow, **keywords)
