"""`lsqfront smooth`."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

import click
import numpy as np

import lsqfront as lf
from lsqfront.arrays import Array
from lsqfront.cli import pictures
from lsqfront.cli.arguments import PICTURES, Input, Output, table_options
from lsqfront.cli.job import Job
from lsqfront.cli.job_options import job_options
from lsqfront.files import dates, tables
from lsqfront.files.rows import TableFormat
from lsqfront.files.writing import TABLE_SUFFIXES, write_table


@click.command()
@click.argument("source", metavar="TABLE", type=Input())
@click.option("--column", metavar="COLUMN", help="The series, by name or position.")
@click.option("--time", metavar="COLUMN", help="Times or dates, if unevenly spaced.")
@click.option("--sample-weights", metavar="COLUMN", help="The weight of each sample.")
@click.option("--order", default=2, show_default=True, help="The order of the differences.")
@click.option("-o", "--output", type=Output(*TABLE_SUFFIXES), help="Write the smoothed series.")
@click.option("--plot", type=Output(*PICTURES), help="Draw the samples and the smoothed series.")
@job_options
@table_options
def smooth(
    source: Path,
    column: str | None,
    time: str | None,
    sample_weights: str | None,
    order: int,
    output: Path | None,
    plot: Path | None,
    job: Job,
    form: TableFormat,
) -> None:
    """Smooth a series, and fill its gaps.

    The trade-off term is 'smooth'. Without --weight or --choose, its weight is the one of least
    estimated error (--choose auto). An empty cell is a gap.

    \b
      lsqfront smooth gdp.csv --column gdp --weight 1600 -o trend.csv
    """
    table = tables.read_table(source, form)
    clock = table.column(time) if time else None
    trust = table.column(sample_weights) if sample_weights else None
    candidates = [table.column(column)] if column else table.numeric_columns([clock, trust])
    if len(candidates) != 1:
        table.refuse(f"pick the series with --column; it has {tables.listed(table.columns)}.")
    (series,) = candidates
    samples = table.numbers(series, gaps=True)
    times = table.times(clock) if clock else None
    problem = lf.models.smooth(samples, order, table.numbers(trust) if trust else None, times)
    across, label = _axis(table, clock, times) if plot or job.report else (None, "")
    axes = {"positions": across, "labels": (label, series.name)}
    outcome = job.run(problem, "smooth", lf.Auto(), axes=axes)
    smoothed = np.asarray(outcome.answer().x)
    if output:
        labels = [c for c in table.columns if c is clock or not c.is_numeric]
        write_table(
            output,
            [*(label.name for label in labels), series.name, "smoothed"],
            [*(table.numbers(c) if c.is_numeric else c.cells for c in labels), samples, smoothed],
        )
    if plot and across is not None:
        pictures.draw_fit(plot, across, samples, smoothed, label, series.name)
    details = {"rows": len(samples), "gaps": int(np.isnan(samples).sum())}
    job.finish(outcome, details if output else details | {"x": smoothed})


def _axis(
    table: tables.Table, clock: tables.Column | None, times: Array | None
) -> tuple[Array, str]:
    """What to draw the samples against: the --time, else a column of dates, else the row."""
    if clock is not None and times is not None:
        return times if clock.is_numeric else _dates(clock, times), clock.name
    for column in table.columns:
        with suppress(lf.ProblemError):
            if not column.is_numeric and (np.diff(days := table.times(column)) > 0).all():
                return _dates(column, days), column.name
    return np.arange(1, len(table.lines) + 1), "row"


def _dates(column: tables.Column, days: Array) -> Array:
    """The moments in a column that was read as these days since its first row."""
    head = column.cells[: tables.SAMPLE_ROWS]
    fitting = (s for s in dates.STYLES if np.array_equal(dates.days(head, s), days[: len(head)]))
    first = dates.moment(head[0], next(fitting))
    return np.asarray(first + np.rint(days * 86_400e6).astype("m8[us]"))
