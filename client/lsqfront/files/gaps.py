"""Codes such as -999, with which a table or an image marks a missing value."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import dropwhile

import numpy as np

from lsqfront.arrays import Array

_USUAL_CODE = re.compile(
    r"-9\.?9[9.]*|99[9.]*|9\.99+|-?(7777+|8888+)|-(777|888|\d999|99\d\d|999\.25)|-?3276[78]|65535"
)
"""Runs of nines and their kin, well logs' null, and the ends of 16-bit integers."""
_FILL_VALUE = re.compile(r"2\.14748e\+09|1e\+(20|3\d)|.*e\+(3[6-8]|308)")
"""To six digits, of either sign, as Fortran programs, netCDF, GDAL and instruments write them."""


@dataclass(frozen=True)
class Missing:
    """The marks that the user named. "none" says that no other number is a code."""

    marks: tuple[str, ...] = ()

    def gaps(self, values: Array) -> Array:
        """Where the values are NaN or a named code."""
        found = np.isnan(values)
        for mark in self.marks:
            with suppress(ValueError), np.errstate(over="ignore"):
                code = float(mark.replace(",", "."))
                # A long code is shown to six digits or more, and typed so.
                found |= np.isclose(values, code, 2e-6, 0) if abs(code) > 1e9 else values == code
        return np.asarray(found)

    def suspect(self, values: Array) -> float | None:
        """A usual code that lies far from the rest of these values, which hold no gaps."""
        if "none" in map(str.lower, self.marks) or not values.size:
            return None
        if not (_is_usual(values.min()) or _is_usual(values.max())):
            return None
        distinct = np.unique(values).astype(float)
        low, high = (next(dropwhile(_is_usual, v), None) for v in (distinct, distinct[::-1]))
        if low is None or high is None:
            return None
        first, last = float(distinct[0]), float(distinct[-1])
        spread = high - low
        # Among values that are never negative, a negative code stands out however near it is.
        for code, beyond in ((first, low - first), (last, last - high)):
            # Readings do reach 99 or -9.9, so a short code needs more values and more distance.
            if abs(code) < 99.5 and (values.size < 8 or (code != -99 and beyond <= 2 * spread)):
                continue
            if beyond > 0 and (beyond > spread / 2 or code < 0 <= low):
                return code
        return None


def advice(code: float) -> str:
    """What to say of a suspect code."""
    return (
        "lies far from the other values, and is a usual code for a missing one. "
        f"Give --missing {code:.10g} if it is that, or --missing none if it is a reading."
    )


def _is_usual(value: float) -> bool:
    digits = f"{value:.7g}" if abs(value) < 1e7 else f"{value:.12g}"
    return bool(_USUAL_CODE.fullmatch(digits) or _FILL_VALUE.fullmatch(f"{abs(float(value)):.6g}"))
