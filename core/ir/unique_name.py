"""Automatic names, such as fc_0.w_0."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

__all__ = ["generate", "guard"]

_counts: Counter[str] = Counter()
_prefix = ""


def generate(stem: str) -> str:
    """`stem` with the next number that it has not yet had."""
    _counts[stem] += 1
    return f"{_prefix}{stem}_{_counts[stem] - 1}"


def start_again() -> None:
    _counts.clear()


@contextmanager
def guard(prefix: str = "") -> Iterator[None]:
    """Count from zero inside the block, so that building a model twice gives the same names."""
    global _counts, _prefix
    saved = _counts, _prefix
    _counts, _prefix = Counter(), prefix
    try:
        yield
    finally:
        _counts, _prefix = saved
