"""`lsqfront fit`: a linear model, a filter or a formula, fitted to a table's columns."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np

import lsqfront as lf
from lsqfront.arrays import Array
from lsqfront.cli import pictures
from lsqfront.cli.arguments import PICTURES, Input, Output, named_number, table_options
from lsqfront.cli.job import Job
from lsqfront.cli.job_options import job_options
from lsqfront.files import tables
from lsqfront.files.rows import TableFormat
from lsqfront.files.tables import Column, Table
from lsqfront.files.writing import TABLE_SUFFIXES, write_table
from lsqfront.models.signals import moving_average_output
from lsqfront.nonlinear import LOSSES
from lsqfront.requests import AnyProblem

MAX_DEGREE = 50
# A name that is no function, attribute or exponent of a number.
_VARIABLE = re.compile(r"(?<![\w.])[^\W\d]\w*(?![\w.]|\s*\()")


@dataclass(frozen=True)
class Regression:
    problem: AnyProblem
    names: Sequence[str]
    rows: int
    draw: Callable[[Path, Array], None] | None = None


@click.command()
@click.argument("source", metavar="TABLE", type=Input())
@click.option("--y", metavar="COLUMN", help="The column to explain.")
@click.option("--x", metavar="A,B", multiple=True, help="By default the other numeric columns.")
@click.option("--degree", type=click.IntRange(1, MAX_DEGREE), help="Fit powers of x up to this.")
@click.option("--no-intercept", is_flag=True, help="Leave out the constant.")
@click.option("--window", type=int, help="Fit y to this many of the latest values of x.")
@click.option("--formula", help="A nonlinear model, such as 'y = a*exp(-k*t)', or a residual.")
@click.option("--start", multiple=True, metavar="NAME=VALUE", help="A parameter. Repeatable.")
@click.option("--loss", type=click.Choice(list(LOSSES)), help="How a formula treats outliers.")
@click.option("--loss-scale", default=1.0, help="The residual at which outliers begin.")
@click.option("-o", "--output", type=Output(*TABLE_SUFFIXES), help="Write the parameters.")
@click.option("--plot", type=Output(*PICTURES), help="Draw the data and the fit.")
@job_options
@table_options
def fit(
    source: Path,
    y: str | None,
    x: tuple[str, ...],
    degree: int | None,
    no_intercept: bool,
    window: int | None,
    formula: str | None,
    start: tuple[str, ...],
    loss: str | None,
    loss_scale: float,
    output: Path | None,
    plot: Path | None,
    job: Job,
    form: TableFormat,
) -> None:
    """Fit a line, polynomial, moving average or formula to a table.

    Rows with an empty cell are left out. The trade-off term is 'size', the squared norm of the
    parameters other than the intercept; its weight is 0 unless you give, choose or sweep one.

    \b
      lsqfront fit houses.csv --y price --x area,age
      lsqfront fit signals.csv --y output --x input --window 5
      lsqfront fit decay.csv --formula 'y = a*exp(-k*t)' --start a=1 --start k=0.1
    """
    if formula and (x or degree or no_intercept or window is not None):
        raise click.UsageError("A --formula takes no --x, --degree, --no-intercept or --window.")
    if bool(formula) != bool(start) or (loss and not formula):
        raise click.UsageError("A --formula needs a --start for each parameter; --loss needs both.")
    if degree and window is not None:
        raise click.UsageError("Give either --degree or --window.")
    table = tables.read_table(source, form)
    if formula:
        model = _formula_model(table, formula, y, start, loss or "squared", loss_scale, job)
    else:
        response = _response(table, y)
        inputs = table.picked(",".join(x)) if x else table.numeric_columns([response])
        if not inputs or (window is not None and len(inputs) > 1):
            table.refuse(f"pick the input with --x; it has {tables.listed(table.columns)}.")
        if window is None:
            model = _linear_model(table, response, inputs, degree or 1, not no_intercept)
        else:
            model = _filter_model(table, response, inputs[0], window)
    if plot and model.draw is None:
        raise click.UsageError("--plot needs a formula of the form 'COLUMN = MODEL'.")
    has_errors = model.rows > len(model.names) and not (job.trades_off or job.weight)
    axes = {"positions": model.names, "labels": ("parameter", "value")}
    outcome = job.run(model.problem, "size", axes=axes, standard_errors=has_errors)
    details: dict[str, Any] = {"rows": model.rows, "rows_left_out": len(table.lines) - model.rows}
    if outcome.solution is not None or output or plot:
        solution = outcome.answer()
        columns = {"value": np.ravel(np.asarray(solution.x))}
        if solution.standard_errors is not None:
            columns["standard_error"] = solution.standard_errors.ravel()
        details["parameters"] = {
            name: {field: values[index] for field, values in columns.items()}
            for index, name in enumerate(model.names)
        }
        if output:
            write_table(output, ["parameter", *columns], [model.names, *columns.values()])
        if plot and model.draw:
            model.draw(plot, columns["value"])
    job.finish(outcome, details)


def _response(table: Table, wanted: str | None) -> Column:
    if column := table.column(wanted) if wanted else table.named("y"):
        return column
    if len(table.columns) != 2 or table.columns[1].headings:
        table.refuse(f"pick the column to explain with --y; it has {tables.listed(table.columns)}.")
    return table.columns[1]


def _complete_rows(table: Table, columns: Sequence[Column]) -> Array:
    # With each column contiguous, the steps over a tall table run several times as fast.
    values = np.array([table.numbers(column, gaps=True) for column in columns])
    values = values.compress(~np.isnan(values).any(axis=0), axis=1).T
    if not len(values):
        table.refuse(f"no row has a value in each of {tables.listed(columns)}.")
    return np.asarray(values)


def _linear_model(
    table: Table, response: Column, inputs: Sequence[Column], degree: int, intercept: bool
) -> Regression:
    values = _complete_rows(table, [response, *inputs])
    observed, features = values[:, 0], {"intercept": np.ones(len(values))} if intercept else {}
    for column, given in zip(inputs, values[:, 1:].T, strict=True):
        name = f"{column.name} ({column.position})" if column.name in features else column.name
        features |= {name + f"^{p}" * (p > 1): given**p for p in range(1, degree + 1)}
    design = np.array(list(features.values())).T
    size = lf.Term(np.eye(len(features))[intercept:], weight=0.0)

    def draw(path: Path, x: Array) -> None:
        across, label = (values[:, 1], inputs[0].name) if len(inputs) == 1 else (design @ x, "fit")
        pictures.draw_fit(path, across, observed, design @ x, label, response.name)

    problem = lf.Problem({"fit": lf.Term(design, observed), "size": size})
    return Regression(problem, list(features), len(values), draw)


def _filter_model(table: Table, response: Column, driver: Column, window: int) -> Regression:
    inputs, observed = table.numbers(driver), table.numbers(response, gaps=True)
    problem = lf.models.moving_average(inputs, observed, window)

    def draw(path: Path, taps: Array) -> None:
        rows, predicted = np.arange(1, len(inputs) + 1), moving_average_output(inputs, taps)
        pictures.draw_fit(path, rows, observed, predicted, "row", response.name)

    names = [f"lag {lag}" for lag in range(window)]
    return Regression(problem, names, problem.terms["fit"].observed_rows, draw)


def _formula_model(
    table: Table,
    formula: str,
    y: str | None,
    starts: Sequence[str],
    loss: str,
    scale: float,
    job: Job,
) -> Regression:
    start = _parameters(starts)
    *left, right = re.split(r"(?<![<>=!])=(?!=)", formula, maxsplit=1)
    if y and left:
        raise click.UsageError("The formula has a left side already, so leave out --y.")
    columns = {
        name: table.column(name)
        for name in _VARIABLE.findall(formula)
        if name not in start and (name not in ("pi", "e") or table.named(name))
    }
    if y:
        left, columns = ["observed_y"], columns | {"observed_y": table.column(y)}
    if not columns:
        table.refuse(f"the formula names none of its columns, {tables.listed(table.columns)}.")
    values = _complete_rows(table, list(columns.values()))
    data = dict(zip(columns, values.T, strict=True))
    problem = lf.NonlinearProblem(
        f"({right}) - ({left[0]})" if left else right.strip(),
        start,
        data=data,
        terms={"size": lf.Term(lf.ops.Identity(len(start)), weight=0.0)},
        loss=loss,
        loss_scale=scale,
    )
    explained = left[0].strip() if left else ""

    def draw(path: Path, x: Array) -> None:
        # Only the solver evaluates formulas, so the model's values are posed as the unknowns.
        known, unknown = data | dict(zip(start, x, strict=True)), {"fitted_y": data[explained]}
        with job.solver() as solver:
            found = solver.solve(lf.NonlinearProblem(f"({right}) - fitted_y", unknown, data=known))
        fitted, inputs = found["fitted_y"], [name for name in data if name != explained]
        across, label = (data[inputs[0]], inputs[0]) if len(inputs) == 1 else (fitted, "fit")
        pictures.draw_fit(path, across, data[explained], fitted, label, columns[explained].name)

    return Regression(problem, list(start), len(values), draw if explained in data else None)


def _parameters(starts: Sequence[str]) -> dict[str, float]:
    start = {}
    for item in ",".join(starts).split(","):
        try:
            name, value = named_number(item)
        except click.BadParameter:
            name = None
        if name is None:
            raise click.UsageError(f"--start takes NAME=VALUE, not {item!r}.")
        start[name] = value
    return start
