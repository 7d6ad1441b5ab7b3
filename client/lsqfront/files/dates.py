"""A column's text as dates and times, read alike by every pandas from 2.2."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import compress

import numpy as np

from lsqfront.arrays import Array
from lsqfront.files.cells import tidy

_DAYS = ("%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d %b %Y", "%d-%b-%Y", "%b %d, %Y")
STYLES = (
    "ISO8601",
    "%Y-%m-%d %H:%M:%S,%f",
    "%Y-%m-%d_%H:%M:%S",
    "%G-W%V-%u",
    *(day + time for day in _DAYS for time in ("", " %H:%M", " %H:%M:%S")),
)
_YEAR = re.compile(r"^-\d{4}|\d{4}")
_OFFSET = re.compile(r"[T ].*[+-]")
CYCLE_YEARS, CYCLE_SECONDS = 400, 146_097 * 86_400
"""After which the calendar repeats, with its weekdays."""


def days(texts: Sequence[str], style: str) -> Array:
    """Days since the first of some dates or times, with NaN where one is not in this style.

    A time that names no offset is taken as UTC.
    """
    times = _times(texts, style)
    seconds, nanoseconds = (times - times[0]).T
    return np.asarray((seconds * 1e9 + nanoseconds) / 86_400e9)


def moment(text: str, style: str) -> np.datetime64:
    seconds, nanoseconds = map(int, _times([text], style)[0])
    return np.datetime64(seconds * 10**6 + nanoseconds // 1000, "us")


def _times(texts: Sequence[str], style: str) -> Array:
    """A row for each: the whole seconds since 1970, and the nanoseconds beyond them."""
    # pandas would read these two words as the present.
    tidied = ["" if text in ("now", "today") else text for text in map(tidy, texts)]
    times = _parsed(tidied, style)
    # pandas 2 knows only the years 1677 to 2262, so others are moved there by whole cycles.
    if unread := np.flatnonzero(np.isnan(times[:, 0])).tolist():
        moved, cycles = zip(*(_in_known_years(tidied[row]) for row in unread), strict=True)
        times[unread] = _parsed(moved, style) + np.outer(cycles, [CYCLE_SECONDS, 0])
    return times


def _in_known_years(text: str) -> tuple[str, int]:
    if (year := _YEAR.search(text)) is None:
        return text, 0
    cycles, rest = divmod(int(year[0]) - 1800, CYCLE_YEARS)
    return text.replace(year[0], str(1800 + rest), 1), cycles


def _parsed(texts: Sequence[str], style: str) -> Array:
    import pandas

    times = np.full((len(texts), 2), np.nan)
    # pandas 2 would carry one time's offset over to the next that has none.
    has_offset = np.fromiter(map(bool, map(_OFFSET.search, texts)), bool, len(texts))
    for rows in filter(np.any, (has_offset, ~has_offset)):
        some = list(compress(texts, rows.tolist()))
        found = pandas.to_datetime(some, format=style, utc=True, errors="coerce")
        if "%G" in style:  # pandas 2 would accept a 53rd week in a year that has none.
            found = found.where(found.strftime("%G") == [text[:4] for text in some])
        per_second = np.timedelta64(1, "s") // np.timedelta64(1, found.unit)
        seconds, ticks = np.divmod(found.asi8, per_second)
        both = np.column_stack([seconds, ticks * (10**9 // per_second)])
        times[rows] = np.where(found.isna()[:, None], np.nan, both)
    return times
