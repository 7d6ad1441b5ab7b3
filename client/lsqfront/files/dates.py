"""A column of dates or times, as moments and as positions along an axis."""

import re
import warnings
from dataclasses import dataclass

import numpy as np
import polars as pl

from lsqfront.arrays import Array
from lsqfront.models.time_steps import in_steps

_COMPACT = r"^(1[6-9]|20)\d\d(0[1-9]|1[0-2])(\d\d)?$|^(19|20)\d{6}[T _]?(\d\d){1,3}Z?$"
"""From 202301 to 20230130T120000."""
_DOUBTFUL = r"^\d\d(0[1-9]|1[0-2])[0-3]\d$|^(19|20)\d\d([1-5]\d|[0-3]\d\d)$"
"""Such as 240125, the week 202352 or the day 2023359."""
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
_CLOCK = r"(?i)^(\d+):([0-5]?\d)(?::([0-6]?\d(?:\.\d+)?)?)? ?([AP]M)? ?(?:Z|UTC|GMT)?"
_OFFSET = r"(?:([+-]\d\d):?([0-5]\d)?)?$"
_EPOCH, _DAY = np.datetime64(0, "D"), np.timedelta64(1, "D")


@dataclass
class UnreadableError(Exception):
    row: int
    reason: str
    is_ambiguous: bool = False


def are_like_dates(numbers: pl.Series) -> bool:
    """Whether numbers, or amounts such as "2023 DEC", may be dates. Round ones are not."""
    is_like = numbers.str.contains(rf"{_COMPACT}|{_DOUBTFUL}|\pL{{3}}").all()
    return bool(is_like and not numbers.str.contains(r"^\d{5,6}0$").all())


def moments(texts: pl.Series, date_format: str | None = None) -> Array:
    """Each text's instant. A time that names no offset is taken as UTC."""
    if date_format:
        try:
            found = _parsed(texts, date_format.replace(".%f", "%.f")).to_numpy()
        except pl.exceptions.PolarsError as error:
            raise UnreadableError(0, f"is not read by --date-format: {error}", True) from None
        return _settled([found], f"is not like {date_format}.")
    if re.search(rf"{_COMPACT}|^\d{{4}}( \d+){{3}}", texts[0]):
        fields = r"^(\d{8}|\d{4} \d+ \d+ )[T _]?(\d\d?) ?(\d\d?)? ?(\d\d?)?"
        texts = texts.str.replace(fields, "$1 $2:$3:$4").str.replace("::$", ":00")
    elif re.search(_DOUBTFUL, texts[0]):
        raise UnreadableError(0, "may be a date. Give its --date-format, or none.", True)
    clocks = texts.str.extract(r"(?:^|\D)(\d{1,3}:\d\d?(?:\D.*)?)$").fill_null("")
    days = texts.str.strip_suffix(clocks).str.strip_chars_end("T_, ")
    times = _since_midnight(clocks, is_elapsed := bool((days == "").all()))
    readings = [_EPOCH + _past_midnight(times)] if is_elapsed else [d + times for d in _days(days)]
    return _settled(readings, "is not a date like 2024-01-31. Give a --date-format, or none.")


def _parsed(texts: pl.Series, style: str) -> pl.Series:
    return texts.str.to_datetime(style, time_unit="us", time_zone="UTC", strict=False)


def _distinct(texts: pl.Series) -> tuple[pl.Series, Array]:
    distinct = texts.unique(maintain_order=True)
    return distinct, texts.cast(pl.Enum(distinct)).to_physical().to_numpy()


def _days(texts: pl.Series) -> list[Array]:
    """A reading for each format of the right shape."""
    distinct, rows = _distinct(texts)
    quarters = distinct.str.extract(r"^\d{4}[ :]?0?([1-4])$")
    if not quarters.has_nulls() and len(distinct) > 4 and "4" in quarters:
        warnings.warn("The periods run from 1 to 4, and are read as quarters.", stacklevel=1)
        distinct = distinct.str.head(4) + "Q" + quarters
    for pattern, replacement in _REWRITES:
        distinct = distinct.str.replace_all(pattern, replacement)
    readings = []
    for shape, styles in _DAYS.items():
        shaped = pl.select(pl.when(distinct.str.contains(shape)).then(distinct)).to_series()
        for style in styles if shaped[0] else ():
            days = _parsed(shaped, style)
            days = _with_century(days, style) if "%y" in style and not days.has_nulls() else days
            readings.append(days.to_numpy()[rows])
    return readings or [np.full(len(rows), np.datetime64("NaT", "us"))]


def _with_century(days: pl.Series, style: str) -> pl.Series:
    """Two-digit years run on across a century, in order or within 50 years, to before 2050."""
    given = days.dt.year().to_numpy()
    years = np.unwrap(given, period=100)
    may_be_days = re.search("%b|dotted", style) and given.min() > 2000 and given.max() <= 2031
    if may_be_days and 2 * np.count_nonzero(np.diff(given)) > len(given):
        raise UnreadableError(0, "may end in a day or a year. Give a --date-format.", True)
    if np.ptp(years) >= 50 and not _is_ordered(years):
        raise UnreadableError(0, "leaves the century in doubt. Write the years in full.", True)
    years -= (years.max() - 1950) // 100 * 100
    return days.dt.offset_by(pl.Series(years - given).cast(pl.Int32).cast(pl.String) + "y")


def _since_midnight(clocks: pl.Series, is_elapsed: bool) -> Array:
    """Polars' formats know neither 24:00 nor elapsed hours."""
    distinct, rows = _distinct(clocks.replace("", "0:00"))
    fields = distinct.str.replace(",", ".").str.extract_groups(_CLOCK + _OFFSET).struct.unnest()
    hours, minutes, seconds, _, zone, part = np.nan_to_num(fields.cast(pl.Float64, strict=False)).T
    is_twelve, is_pm = (fields[:, 3].str.contains(h).fill_null(False) for h in (".", "[Pp]"))
    hours = np.where(is_twelve, hours % 12 + 12 * is_pm.to_numpy(), hours) + minutes / 60
    is_spoilt = fields[:, 0].is_null().to_numpy() | ((hours > 24) & (not is_elapsed))
    minutes = np.rint(60 * (hours - zone) - np.copysign(part, zone))
    times = minutes.astype("m8[m]") + np.rint(1e9 * seconds).astype("m8[ns]")
    times[is_spoilt] = "NaT"
    # Nanoseconds reach only from the year 1678 to 2262.
    return times[rows].astype("m8[ns]" if (times > times.astype("m8[us]")).any() else "m8[us]")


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
