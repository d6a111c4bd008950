"""Checks on the hyperparameters that a script gives."""

import math

from headrace.core.errors import ProgramError


def check_not_negative(what: str, value: float) -> None:
    _check_number(what, value)
    if not 0 <= value < math.inf:
        raise ProgramError(f"{what} must be finite and not negative, not {value}")


def check_positive(what: str, value: float) -> None:
    _check_number(what, value)
    if not 0 < value < math.inf:
        raise ProgramError(f"{what} must be finite and positive, not {value}")


def check_kind(what: str, value: object, kind: type) -> None:
    """`value` is None, or an instance of one of the subclasses of `kind`."""
    if value is not None and not isinstance(value, kind):
        kinds: list[type] = kind.__subclasses__()
        choices = " or ".join(f"{choice.__name__}(...)" for choice in kinds)
        raise TypeError(f"{what} must be {choices}, not {value!r}")


def _check_number(what: str, value: object) -> None:
    """A command line gives text, and so does YAML for 1e-3."""
    if isinstance(value, str | None):
        raise TypeError(f"{what} must be a number, not {value!r}")
