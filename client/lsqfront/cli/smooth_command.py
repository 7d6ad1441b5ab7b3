"""`lsqfront smooth`."""

from __future__ import annotations

import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import numpy as np

import lsqfront as lf
from lsqfront.arrays import Array
from lsqfront.cli import pictures
from lsqfront.cli.arguments import PICTURES, Input, Output, table_options
from lsqfront.cli.job import Job
from lsqfront.cli.job_options import job_options
from lsqfront.cli.loss_options import Losses, scale_details, series_loss_options
from lsqfront.files import tables
from lsqfront.files.tables import Axis, Column, Table, TableFormat
from lsqfront.files.writing import TABLE_SUFFIXES, write_table
from lsqfront.models.signals import CURVATURE, MONOTONE


@click.command()
@click.argument("source", metavar="TABLE", type=Input())
@click.option("--column", metavar="COLUMN", help="The series, by name or position.")
@click.option("--time", metavar="COLUMN", help="Positions, times or dates; A,B joins two columns.")
@click.option("--sample-weights", metavar="COLUMN", help="The weight of each sample.")
@click.option("--order", default=2, show_default=True, help="The order of the differences.")
@click.option("--monotone", type=click.Choice(list(MONOTONE)), help="Never fall, or never rise.")
@click.option("--curvature", type=click.Choice(list(CURVATURE)), help="Bend only one way.")
@series_loss_options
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
    monotone: str | None,
    curvature: str | None,
    losses: Losses,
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
      lsqfront smooth level.csv --order 1 --penalty l1 --loss huber --plot steps.png
      lsqfront smooth growth.csv --time age --monotone increasing --curvature concave
    """
    table = tables.read_table(source, form)
    parts = table.picked(time) if time else []
    clock = parts[0].joined(parts[1:]) if parts else None
    trust = table.column(sample_weights) if sample_weights else None
    series = table.column(column) if column else _only_series(table, [*parts, trust])
    samples = table.numbers(series, gaps=True)
    axis = table.axis(clock) if clock else None
    if not axis and (skips := np.diff(table.lines) > 1).any():
        line = table.lines[skips.argmax()] + 1
        warnings.warn(f"Line {line} holds no values, and does not count as a gap.", stacklevel=1)
    weights = table.numbers(trust) if trust else None
    # In order of time, so that reports and saved fronts run along the axis.
    rows = np.argsort(axis.values, kind="stable") if axis else np.arange(len(samples))
    problem = lf.models.smooth(
        samples[rows],
        order,
        None if weights is None else weights[rows],
        axis.values[rows] if axis else None,
        monotone=monotone,
        curvature=curvature,
        **losses.arguments,
    )
    across, label = _drawn_axis(table, clock, axis) if plot or job.report else (rows, "")
    axes = {"positions": across[rows], "labels": (label, series.name)}
    outcome = job.run(problem, "smooth", lf.Auto(), axes=axes)
    smoothed = np.empty(len(rows))
    smoothed[rows] = outcome.answer().x
    if output:
        labels = [c for c in table.columns if c in parts or not c.is_numeric or table.is_dated(c)]
        labels = [label for label in labels if label is not series]
        kept = (axis.values if axis and not axis.unit and c is clock else c.cells for c in labels)
        names = [*(label.name for label in labels), series.name, "smoothed"]
        write_table(output, names, [*kept, samples, smoothed])
    if plot:
        pictures.draw_fit(plot, across, samples, smoothed, label, series.name)
    details: dict[str, Any] = {"rows": len(samples), "gaps": int(np.isnan(samples).sum())}
    details |= {"time_step": axis.unit} if axis and axis.unit else {}
    details |= scale_details(problem)
    if losses.penalty == "l1":
        kind = {1: "steps", 2: "kinks"}.get(order, "knots")
        details[kind] = _changes(problem.terms["smooth"], smoothed[rows])
    job.finish(outcome, details if output else details | {"x": smoothed})


def _changes(rough: lf.Term, x: Array) -> int:
    """How many differences are more than the solver's error, and more than rounding."""
    sizes, terms = abs(rough.A.apply(x)), abs(rough.A.to_sparse()) @ abs(x)
    return int((sizes > np.maximum(1e-6 * sizes.max(initial=0), 1e-13 * terms)).sum())


def _only_series(table: Table, besides: list[Column | None]) -> Column:
    candidates = table.numeric_columns(besides)
    if len(candidates) > 1:
        candidates = [column for column in candidates if not table.is_dated(column)]
    if len(candidates) != 1:
        table.refuse(f"pick the series with --column; it has {tables.listed(table.columns)}.")
    return candidates[0]


def _drawn_axis(table: Table, clock: Column | None, axis: Axis | None) -> tuple[Array, str]:
    """What to draw the samples against: the --time, else a column of dates, else the row."""
    if clock and axis:
        return axis.values if axis.moments is None else axis.moments, clock.name
    for column in filter(table.is_dated, table.columns):
        with suppress(lf.ProblemError):
            dated = table.axis(column)
            if dated.moments is not None and abs(np.sign(np.diff(dated.values)).mean()) == 1:
                return dated.moments, column.name
    return np.arange(1, len(table.lines) + 1), "row"
