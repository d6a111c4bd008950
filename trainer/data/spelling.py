"""Numbers as people and spreadsheets write them, such as `$1,250.00`, `(3.5)` and `12%`."""

import math
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

_CURRENCY = r"[$£¥\u20a0-\u20bf]"
_DRESSED = re.compile(
    rf"(?P<before>[-+(]?)(?:{_CURRENCY}\s?(?P<within>[-(]?))?"
    r"(?P<digits>[0-9](?:[0-9.,'\u2019\s]*[0-9])?)"
    rf"(?:\s?(?P<unit>{_CURRENCY}|%))?(?P<after>[-)]?)"
)
_SIGNS = {("", ""): 1, ("+", ""): 1, ("-", ""): -1, ("", "-"): -1, ("(", ")"): -1}
_FULL_WIDTH = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFF04, 0xFF1A)}
_PLAINER = _FULL_WIDTH | {ord("\N{MINUS SIGN}"): "-"}


class Notation(NamedTuple):
    decimal: str = "."
    certain: bool = False  # If not, `1,250` may have a fraction or be over a thousand.


def notation_of(cells: Sequence[str], separator: str) -> Notation:
    """What some cells of a file show. Between commas, `7,12` is as likely to be a list."""
    numbers = [found["digits"] for found in map(_DRESSED.fullmatch, cells) if found]
    point, comma = (
        [x for x in numbers if _digits(x, mark) and not _digits(x, other) and mark in x]
        for mark, other in (".,", ",.")
    )
    if point:
        return Notation(".", certain=not comma)
    if any("." in x for x in comma):
        return Notation(",", certain=True)
    has_points = any("." in x for x in numbers)
    return Notation("," if comma and separator != "," and not has_points else ".")


def number(text: str, notation: Notation) -> float:
    """Infinity if it is none, or if its marks are ambiguous."""
    if not (found := _DRESSED.fullmatch(text.translate(_PLAINER))):
        return math.inf
    sign = _SIGNS.get((found["before"] + (found["within"] or ""), found["after"]))
    written, other = found["digits"], ",."[notation.decimal == ","]
    digits = _digits(written, notation.decimal)
    if not sign or not digits:
        return math.inf
    if not notation.certain and other in written and _digits(written, other):
        return math.inf
    return sign * float(digits + "e-2" * (found["unit"] == "%"))


def needs_notation(text: str) -> bool:
    """Whether it is a number once the decimal mark is named."""
    return any(math.isfinite(number(text, Notation(mark, certain=True))) for mark in ".,")


def _digits(written: str, decimal: str) -> str:
    """As `float` takes them, or empty if they do not suit that decimal mark."""
    whole, _, fraction = written.partition(decimal)
    grouped = r"\d+|[1-9]\d{0,2}(\D)(?:\d{2,3}\1)*\d{3}"  # India groups by hundreds.
    if not re.fullmatch(grouped, whole) or (fraction and not fraction.isdecimal()):
        return ""
    return re.sub(r"\D", "", whole) + "." + fraction
