"""`lsqfront hovercraft`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click
import numpy as np

import lsqfront as lf
from lsqfront.cli import pictures, summary
from lsqfront.cli.arguments import PICTURES, Input, Output, table_options
from lsqfront.cli.job import Job
from lsqfront.cli.job_options import job_options
from lsqfront.files import tables
from lsqfront.files.tables import TableFormat
from lsqfront.files.writing import TABLE_SUFFIXES, write_table


@click.command()
@click.argument("source", metavar="WAYPOINTS", type=Input())
@click.option("--time", metavar="COLUMN", help="By default 'time', 't' or 'step', or the first.")
@click.option("--columns", metavar="A,B", help="The coordinates; by default the other numbers.")
@click.option("--max-thrust", type=float, metavar="U", help="The most thrust, as a length.")
@click.option(
    "--loss",
    type=click.Choice(["squared", "l1", "max"]),
    default="squared",
    help="What 'fuel' makes of the thrust's lengths: their squares, their sum, or the peak.",
)
@click.option("-o", "--output", type=Output(*TABLE_SUFFIXES), help="Write the flight by step.")
@click.option("--plot", type=Output(*PICTURES), help="Draw the path and the thrust.")
@job_options
@table_options
def hovercraft(
    source: Path,
    time: str | None,
    columns: str | None,
    max_thrust: float | None,
    loss: str,
    output: Path | None,
    plot: Path | None,
    job: Job,
    form: TableFormat,
) -> None:
    """Fly through waypoints on the least fuel.

    WAYPOINTS is a table with a time step and a position in each row. The flight starts from rest
    at the origin. It meets them exactly, unless a weight, a rule or a sweep trades the term 'fuel'
    against the term 'miss'.

    \b
      lsqfront hovercraft waypoints.csv --plot path.png -o flight.csv
      lsqfront hovercraft waypoints.csv --choose budget:fuel=0.01
      lsqfront hovercraft waypoints.csv --max-thrust 0.02
      lsqfront hovercraft waypoints.csv --loss l1 --plot burns.png
    """
    table = tables.read_table(source, form)
    clock = table.column(time) if time else table.named("time", "t", "step", "times")
    clock = clock or table.numeric_columns()[0]
    axes = table.picked(columns) if columns else table.numeric_columns([clock])
    if not axes:
        table.refuse("it needs a column of time steps and at least one of coordinates.")
    times, waypoints = table.numbers(clock), table.matrix(axes)
    exact = not (job.trades_off or job.weight)
    names = [axis.name for axis in axes]
    labels = names[:2] if len(names) > 1 else ["step", *names]
    problem = lf.models.hovercraft(times, waypoints, exact=exact, max_thrust=max_thrust, loss=loss)
    outcome = job.run(problem, "fuel", axes={"labels": labels})
    if output:
        flight = outcome.answer()
        position, velocity = flight["position"], flight["velocity"]
        thrust = np.pad(flight["thrust"], ((0, 1), (0, 0)), constant_values=np.nan)
        headings = [f"{name}{part}" for part in ("", " velocity", " thrust") for name in names]
        values = [np.arange(len(position)), *position.T, *velocity.T, *thrust.T]
        write_table(output, ["step", *headings], values)
    if plot:
        route = times, waypoints, names
        pictures.draw_flight(plot, outcome.answer(), *route, max_thrust, loss == "max")
    details: dict[str, Any] = {"waypoints": len(times), "steps": int(times.max())}
    if outcome.solution is not None:
        lengths = np.linalg.norm(outcome.solution["thrust"], axis=1)
        details |= {"peak_thrust": lengths.max(), "total_thrust": lengths.sum()}
        details |= {"burns": len(pictures.burns(lengths))} if loss == "l1" else {}
    job.finish(outcome, details | summary.multiplier_details(outcome.solution, job.as_json))
