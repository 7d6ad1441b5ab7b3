"""Dates as positions, in a unit that gives a weight the meaning that it has for plain rows."""

from __future__ import annotations

import numpy as np

from lsqfront.arrays import Array

_SECONDS = {"week": 604_800, "day": 86_400, "hour": 3600, "minute": 60}
_MONTHS = {"year": 12, "quarter": 3, "month": 1}
_DAY = np.timedelta64(1, "D")


def in_steps(instants: Array) -> tuple[Array, str]:
    """The positions from the earliest, counted in the median step, and that step's name.

    Dates on one day of the month, give or take one, or on its last, count in whole months.
    """
    distinct = np.unique(instants)
    if len(distinct) < 2:
        return np.zeros(len(instants)), "day"
    if is_monthly := np.diff(distinct).min() > 26 * _DAY and _are_on_one_day(distinct):
        instants, distinct = instants.astype("M8[M]"), distinct.astype("M8[M]")
    step = np.sort(np.diff(distinct))[len(distinct) // 2 - 1]
    size = step / np.timedelta64(1, "M" if is_monthly else "s")
    units = (_MONTHS if is_monthly else _SECONDS).items()
    name, length = next((unit for unit in units if size % unit[1] == 0), ("second", 1))
    return (instants - distinct[0]) / step, name if size == length else f"{size / length:g} {name}s"


def _are_on_one_day(instants: Array) -> bool:
    months, days = instants.astype("M8[M]"), instants.astype("M8[D]")
    return bool(np.ptp(days - months) <= _DAY or ((days + _DAY).astype("M8[M]") > months).all())
