"""Leaving part of a test's cases to the long run."""

import pytest


def mostly_long(cases, quick):
    """For `parametrize`: all of `cases`, of which a default run takes those in `quick`."""
    cases = list(cases)
    assert all(case in cases for case in quick)
    return [pytest.param(case, marks=() if case in quick else pytest.mark.long) for case in cases]
