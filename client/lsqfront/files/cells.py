"""The text of a table's cell as a number, a gap or a label."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Iterable

GAPS = frozenset({"", "nan", "na", "n/a", "#n/a", "null", "none"})


def _spelling(decimal: str, grouping: str) -> re.Pattern[str]:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{grouping} '’]\d{{3}})+)"
    return re.compile(rf"[+-]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?")


_SPELLINGS = {".": _spelling(".", ","), ",": _spelling(",", ".")}
_USUAL_NUMBER = re.compile(r"-?\d+(?:[.,]\d+)?(?:[eE][+-]?\d+)?")
_DIGITS_ONLY = {
    ".": str.maketrans("", "", ", '’"),
    ",": str.maketrans(",", ".", ". '’"),
}


def tidy(text: str) -> str:
    """Without padding, full-width forms or the typographic minus."""
    if text.isascii():
        return text.strip()
    return unicodedata.normalize("NFKC", text).replace("−", "-").strip()


def number(text: str, decimal: str) -> float | None:
    """The value with this decimal mark, NaN for a gap, or None for anything else."""
    text = tidy(text)
    if _SPELLINGS[decimal].fullmatch(text):
        return float(text.translate(_DIGITS_ONLY[decimal]))
    if text.lower().lstrip("+-") in ("inf", "infinity"):
        return -math.inf if text.startswith("-") else math.inf
    return math.nan if is_gap(text) else None


def is_gap(text: str) -> bool:
    return tidy(text).lower() in GAPS


def is_number(text: str) -> bool:
    if _USUAL_NUMBER.fullmatch(text):
        return True
    return not is_gap(text) and any(number(text, mark) is not None for mark in _SPELLINGS)


def is_label(text: str) -> bool:
    """Words, as opposed to a number, a date, a gap, "12 kg" or a spreadsheet's "#DIV/0!"."""
    return not (is_gap(text) or is_number(text) or re.match(r"\W*\d|#[A-Z/0]+[!?]", tidy(text)))


def proven_decimal(cells: Iterable[str]) -> str | None:
    """The decimal mark of the first cell that can be read in only one way."""
    for text in cells:
        if "." in text or "," in text:
            marks = [mark for mark in _SPELLINGS if number(text, mark) is not None]
            if len(marks) == 1:
                return marks[0]
    return None


def has_unit(text: str) -> bool:
    """Whether the text is an amount such as "$12.50", "7%" or "3 kg"."""
    return bool(re.fullmatch(r"-?[$€£¥] ?-?[\d.,]+|-?[\d.,]+(%| ?€| [^\d\s]+)", tidy(text)))


def name_key(name: str) -> str:
    """The form in which column names are compared: no case, spaces or underscores."""
    return re.sub(r"[\s_]+", "", tidy(name).casefold())
