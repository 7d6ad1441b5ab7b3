"""What a table's cell may hold: judged singly for the layout, and read by the column."""

from __future__ import annotations

import re
import unicodedata
import warnings
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from polars import Series

_GAP = r"[-–—.…?*:]*|(?i:[+-]?nan|nat|#?n/?a|n\.[ad]\.|<na>|null|none|missing)|ND|\\N"
_CURRENCY, _UNIT = r"[A-Z]{0,2}[$€£¥₹₩]", r" ?[%$€£]| [^\d\s()*]+"
_INFINITY = r"[+-]?(?i:inf(inity)?|∞)"
_GROUPING = {".": "[, '’]", ",": "[. '’]"}
_SPELLINGS = {
    mark: rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:{grouping}\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)"
    r"(?:[eE][+-]?\d+|[dD][+-]\d+)?"
    for mark, grouping in _GROUPING.items()
}
_AMOUNTS = {
    mark: re.compile(rf"{digits}(?:{_UNIT}|-)?|[-(]?{_CURRENCY} ?{digits}\)?|{_INFINITY}")
    for mark, digits in _SPELLINGS.items()
}


def is_gap(text: str) -> bool:
    return bool(re.fullmatch(_GAP, _tidy(text)))


def is_number(text: str) -> bool:
    """With either decimal mark, and perhaps a currency or a unit."""
    return any(_marks(text))


def is_label(text: str) -> bool:
    """Words or "1/cm", as opposed to a number, a date, a gap or a spreadsheet's "#DIV/0!"."""
    return not (
        re.match(r"\W*\d(?!/?[a-zθ]\D*$)|#[A-Z/0]+[!?]", text) or is_gap(text) or is_number(text)
    )


def proven_decimal(cells: Iterable[str]) -> str | None:
    """The decimal mark of the first cell that can be read in only one way."""
    readings = (list(_marks(text)) for text in cells if "." in text or "," in text)
    return next((marks[0] for marks in readings if len(marks) == 1), None)


def name_key(name: str) -> str:
    """The form in which column names are compared: no case, spaces or underscores."""
    return re.sub(r"[\s_]+", "", _tidy(name).casefold())


def tidied(cells: Series, marks: Collection[str] = ()) -> Series:
    """Null at gaps and at these marks. M and MM are gaps too, though in a header they are names."""
    texts = cells.cast(str).str.normalize("NFKC").str.replace("−", "-").str.strip_chars()
    is_gap = texts.str.contains(f"^(?:{_GAP}|MM?)$") | texts.is_in(list(marks))
    return texts.set(is_gap.fill_null(True), None)


def infinities(texts: Series) -> Series:
    """The tidied cells that spell infinity, of either sign; null for the others."""
    found = texts.str.extract(f"^{_INFINITY}$", 0)
    return found.str.to_lowercase().str.replace("∞", "inf").cast(float)


def spelt(texts: Series, name: str) -> dict[str, Series]:
    """By decimal mark, the values less the first cell's currency or unit; null for other text."""
    first, divisor = texts.drop_nulls().head(1), 1
    unit = str(first.str.extract(rf"\d({_UNIT})$").max() or "")
    if currency := first.str.extract(_CURRENCY, 0).max():
        texts = texts.str.replace(rf" ?{re.escape(str(currency))} ?", "")
    elif unit and texts.str.ends_with(unit).all():
        texts, divisor = texts.str.strip_suffix(unit), 100 if "%" in unit else 1
    if divisor > 1:
        warnings.warn(f"The percentages in {name!r} are read as hundredths.", stacklevel=1)
    texts = texts.str.replace(r"^\((.*)\)$|^(\d.*)-$", "-$1$2")  # As accountants write negatives.
    return {mark: _values(texts, mark) / divisor for mark in _SPELLINGS}


def _values(texts: Series, mark: str) -> Series:
    texts = texts.str.extract(f"^(?:{_SPELLINGS[mark]})$", 0).str.replace_all(_GROUPING[mark], "")
    return texts.str.replace_many([",", "d", "D"], [".", "e", "e"]).cast(float, strict=False)


def _marks(text: str) -> Iterable[str]:
    return (mark for mark, amount in _AMOUNTS.items() if amount.fullmatch(_tidy(text)))


def _tidy(text: str) -> str:
    """Without padding, full-width forms or the typographic minus."""
    return unicodedata.normalize("NFKC", text).replace("−", "-").strip()
