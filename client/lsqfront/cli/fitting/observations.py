"""The rows of a table that a fit can use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lsqfront.arrays import Array
from lsqfront.files import tables
from lsqfront.files.tables import Axis, Column, Table


@dataclass(frozen=True)
class Observations:
    values: Mapping[Column, Array]
    sigma: Array | None
    dates: Mapping[Column, Axis]
    """The inputs that hold dates."""
    rows: Array | slice
    """Which of the table's rows have a value in every column."""

    @property
    def count(self) -> int:
        return len(next(iter(self.values.values())))

    def shown(self, column: Column) -> Array:
        """The column as a picture's axis shows it."""
        moments = self.dates[column].moments if column in self.dates else None
        return self.values[column] if moments is None else moments[self.rows]


def observe(
    table: Table, measured: Sequence[Column], inputs: Sequence[Column], sigma: Column | None
) -> Observations:
    """Leaves out the rows with a gap. Only `inputs` may hold dates."""
    axes = {column: table.axis(column, gaps=True) for column in inputs}
    numeric = [*measured, sigma] if sigma else measured
    values = {column: table.numbers(column, gaps=True) for column in numeric}
    values |= {column: axis.values for column, axis in axes.items()}
    is_gap = np.logical_or.reduce([np.isnan(numbers) for numbers in values.values()])
    if is_gap.all():
        table.refuse(f"no row has a value in each of {tables.listed(list(values))}.")
    if sigma and (is_bad := (values[sigma] <= 0) & ~is_gap).any():
        reason = "is a sigma, so it must be above zero. Mend the cell, or empty it to skip the row."
        table.refuse_cell(sigma, int(is_bad.argmax()), reason)
    rows = np.flatnonzero(~is_gap) if is_gap.any() else slice(None)
    values = {column: numbers[rows] for column, numbers in values.items()}
    dates = {column: axis for column, axis in axes.items() if axis.moments is not None}
    return Observations(values, values[sigma] if sigma else None, dates, rows)
