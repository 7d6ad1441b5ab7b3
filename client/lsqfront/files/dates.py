"""A column of dates or times, as moments and as positions along an axis."""

import re
import warnings
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from lsqfront.arrays import Array
from lsqfront.models.time_steps import in_steps

_COMPACT = r"^(1[89]|20)\d\d(0\d|1[0-2])(\d\d)?$|^(19|20)\d{6}[T _]?(\d\d){1,3}Z?$"
"""From 202301 to 20230130T120000."""
LIKE_NUMBERS = rf"{_COMPACT}|\pL{{3}}"
"""Dates that might pass for numbers, or for amounts as "2023 DEC" does."""
_REWRITES = (
    (r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\W+", ""),
    (r"(\d)(st|nd|rd|th)\b", "$1"),
    (r"(?i)(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*", " $1 "),
    (r"^(?i:Q(\d)|(\d)Q)\W*(\d{4})$", "$3 Q$1$2"),
    *((rf"^(\d{{4}})\W*[Qq]{quarter + 1}$", f"$1 {3 * quarter + 1}") for quarter in range(4)),
    (r"^(\d{4})(?:\W*M)?(\d\d)(\d\d)?$", "$1 $2 $3"),
    (r"^(\d{4})-?(W\d\d)$", "$1 $2 1"),
    (r"^(\d\d?\.\d\d?\.\d+)$", "$1 dotted"),
    (r"\W+", " "),
    (r"^ | $", ""),
    (r"^(\d{4}) (\d\d?|\pL+)$|^(\d\d?|\pL+) (\d{4})$", "$1$4 $2$3 1"),
    (r"^(\pL+ \d\d)$", "1 $1"),
)
"""They leave a day's fields with spaces between, so that a few formats cover many spellings."""
_DAYS = {
    r"^\d{4} \w+ \d+$": ("%Y %m %d", "%Y %b %d", "%G W%V %u"),
    r"^\d{4} \d{3}$": ("%Y %j",),
    r"^\w+ \w+ \d{4}\b": ("%d %m %Y", "%m %d %Y", "%d %b %Y", "%b %d %Y", "%d %m %Y dotted"),
    r"^\w+ \w+ \d\d\b": ("%d %m %y", "%m %d %y", "%d %b %y", "%b %d %y", "%d %m %y dotted"),
    r"^\d\d \d\d \d\d$": ("%y %m %d",),
}
_CLOCKS = [
    f"%Y-%m-%d {clock}{zone}"
    for clock in ("%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f %p", "%I:%M %p")
    for zone in ("", "%#z", " UTC", " GMT")
]
_DAY = np.timedelta64(1, "D")


@dataclass
class UnreadableError(Exception):
    row: int
    reason: str
    is_ambiguous: bool = False


def moments(texts: pl.Series, date_format: str | None = None) -> Array:
    """Each text's instant. A time that names no offset is taken as UTC."""
    if date_format:
        return _settled([_parsed(texts, date_format).to_numpy()], f"is not like {date_format}.")
    if re.search(_COMPACT, texts[0]):
        texts = texts.str.replace(r"^(\d{8})[T _]?(\d\d)(\d\d)?(\d\d)?", "$1 $2:$3:$4")
        texts = texts.str.replace("::$", ":00").str.replace(":(Z?)$", "$1")
    clocks = texts.str.extract(r"\d\d?:\d\d(?:\D.*)?$", 0).fill_null("")
    days = texts.str.strip_suffix(clocks).str.strip_chars_end("T_, ")
    times = _since_midnight(clocks)
    if (days == "").all():
        readings = [np.datetime64(0, "D") + _past_midnight(times)]
    else:
        readings = [reading + times for reading in _days(days)]
    return _settled(readings, "is not a date like 2024-01-31. Give a --date-format, or none.")


def _parsed(texts: pl.Series, style: str, unit: Literal["us", "ns"] = "us") -> pl.Series:
    return texts.str.to_datetime(style, time_unit=unit, time_zone="UTC", strict=False)


def _distinct(texts: pl.Series) -> tuple[pl.Series, Array]:
    distinct = texts.unique(maintain_order=True)
    return distinct, texts.cast(pl.Enum(distinct)).to_physical().to_numpy()


def _days(texts: pl.Series) -> list[Array]:
    """A reading for each format of the right shape."""
    distinct, rows = _distinct(texts)
    if distinct.str.contains(r"^\d{4}-\d\d-\d\d$").all():
        return [_parsed(distinct, "%Y-%m-%d").to_numpy()[rows]]
    for pattern, replacement in _REWRITES:
        distinct = distinct.str.replace_all(pattern, replacement)
    readings = []
    for shape, styles in _DAYS.items():
        shaped = pl.select(pl.when(distinct.str.contains(shape)).then(distinct)).to_series()
        for style in styles if shaped[0] else ():
            days = _parsed(shaped, style)
            readings.append((_with_century(days) if "%y" in style else days).to_numpy()[rows])
    return readings or [np.full(len(rows), np.datetime64("NaT", "us"))]


def _with_century(days: pl.Series) -> pl.Series:
    """Two-digit years run on across a century, in order or within 50 years, to before 2050."""
    given = days.dt.year().to_numpy()
    if days.has_nulls():
        return days
    years = np.unwrap(given, period=100)
    if np.ptp(years) >= 50 and not _is_ordered(years):
        raise UnreadableError(0, "leaves the century in doubt. Write the years in full.", True)
    years -= (years.max() - 1950) // 100 * 100
    return days.dt.offset_by(pl.Series(years - given).cast(pl.Int32).cast(pl.String) + "y")


def _since_midnight(clocks: pl.Series) -> Array:
    distinct, rows = _distinct(clocks)
    texts = "1970-01-01 " + distinct.replace("", "0:00").str.replace(",", ".")
    unit: Literal["us", "ns"] = "ns" if texts.str.contains(r"\.\d{6}\d*[1-9]").any() else "us"
    found = _parsed(texts, _CLOCKS[0], unit)
    for style in _CLOCKS[1:]:
        found = found.fill_null(_parsed(texts, style, unit)) if found.has_nulls() else found
    return np.asarray(found.to_numpy() - np.datetime64(0, "D"))[rows]


def _past_midnight(times: Array) -> Array:
    """Times of day with no date, which start a new day wherever they fall by over half of one."""
    falls = np.concatenate([[0], np.diff(times) < np.timedelta64(-12, "h")])
    running = times + falls.cumsum() * _DAY
    if not (falls.any() and _is_ordered(running)):
        return times
    warnings.warn("The times pass midnight, and are read as running on.", stacklevel=1)
    return np.asarray(running)


def _settled(readings: list[Array], reason: str) -> Array:
    whole = [reading for reading in readings if not np.isnat(reading).any()]
    if not whole:
        raise UnreadableError(max(int(np.isnat(each).argmax()) for each in readings), reason)
    # Beyond a year of months, only the true reading is in order and evenly spaced.
    for test in (_is_ordered, _is_even) if len(whole) > 1 and len(whole[0]) > 12 else ():
        whole = list(filter(test, whole)) or whole
    if any((reading != whole[0]).any() for reading in whole):
        doubt = "may have the day or the month first. Give a --date-format, such as %d/%m/%Y."
        raise UnreadableError(0, doubt, True)
    return whole[0]


def _is_ordered(values: Array) -> bool:
    return bool((values[1:] >= values[:-1]).all() or (values[1:] <= values[:-1]).all())


def _is_even(instants: Array) -> bool:
    return bool((np.diff(np.unique(in_steps(instants)[0])) == 1).all())
