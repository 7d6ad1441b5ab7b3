"""`lsqfront fit`: a linear model, a filter or a formula, fitted to a table's columns."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any

import click
import numpy as np

import lsqfront as lf
from lsqfront.cli import arguments
from lsqfront.cli.arguments import PICTURES, Input, Output, table_options
from lsqfront.cli.fitting.bounds import Bounds, bound_options
from lsqfront.cli.fitting.estimates import Estimates
from lsqfront.cli.fitting.formula import formula_model
from lsqfront.cli.fitting.linear import filter_model, linear_model
from lsqfront.cli.fitting.losses import penalised, robust, with_undetermined
from lsqfront.cli.fitting.polynomials import BASES
from lsqfront.cli.fitting.regression import Regression
from lsqfront.cli.fitting.starts import Starts, parsed_starts
from lsqfront.cli.job import Job, Outcome
from lsqfront.cli.job_options import job_options
from lsqfront.cli.loss_options import require_huber, scale_details
from lsqfront.files import tables
from lsqfront.files.tables import Column, Table, TableFormat
from lsqfront.files.writing import TABLE_SUFFIXES
from lsqfront.losses import LOSSES
from lsqfront.nonlinear import LOSSES as FORMULA_LOSSES
from lsqfront.solution import Minimum

MAX_DEGREE = 50


@click.command()
@click.argument("source", metavar="TABLE", type=Input())
@click.option("--y", metavar="COLUMN", help="The column to explain.")
@click.option("--x", metavar="A,B", multiple=True, help="By default the other numeric columns.")
@click.option("--sigma", metavar="COLUMN", help="The standard deviation of each observation.")
@click.option(
    "--absolute-sigma/--relative-sigma",
    default=None,
    help="Take standard errors from the sigmas (the default), or scale them by the scatter.",
)
@click.option("--degree", type=click.IntRange(1, MAX_DEGREE), help="Fit powers of x up to this.")
@click.option("--basis", type=click.Choice(BASES), help="By default the first that is accurate.")
@click.option("--no-intercept", is_flag=True, help="Leave out the constant.")
@click.option("--window", type=int, help="Fit y to this many of the latest values of x.")
@click.option("--formula", help="A nonlinear model, such as 'y = a*exp(-k*t)', or a residual.")
@click.option(
    "--start",
    multiple=True,
    metavar="NAME=VALUE",
    help="A parameter. VALUE may be a list, 1,5,20, or a range, 0:10. Repeatable.",
)
@click.option("--starts", type=click.IntRange(min=1), metavar="N", help="Try this many starts.")
@bound_options
@click.option(
    "--loss",
    type=click.Choice(list(dict.fromkeys([*LOSSES, *FORMULA_LOSSES]))),
    default="squared",
    help="The cost of a misfit. huber resists outliers, as do l1 and, for a formula, cauchy.",
)
@click.option(
    "--loss-scale",
    type=arguments.loss_scale,
    metavar="S",
    help="The residual at which outliers begin. By default from the scatter; 1 for a formula.",
)
@click.option(
    "--penalty",
    type=click.Choice(["squared", "l1"]),
    default="squared",
    help="The cost in 'size'. l1 is the lasso, which sets parameters to zero.",
)
@click.option(
    "--standardise/--no-standardise",
    default=None,
    help="In 'size', count each parameter times its column's spread. On for the lasso.",
)
@click.option("-o", "--output", type=Output(*TABLE_SUFFIXES), help="Write the parameters.")
@click.option("--plot", type=Output(*PICTURES), help="Draw the data and the fit.")
@job_options
@table_options
def fit(
    source: Path,
    y: str | None,
    x: tuple[str, ...],
    sigma: str | None,
    absolute_sigma: bool | None,
    degree: int | None,
    basis: str | None,
    no_intercept: bool,
    window: int | None,
    formula: str | None,
    start: tuple[str, ...],
    starts: int | None,
    bounds: Bounds,
    loss: str,
    loss_scale: float | None,
    penalty: str,
    standardise: bool | None,
    output: Path | None,
    plot: Path | None,
    job: Job,
    form: TableFormat,
) -> None:
    """Fit a line, polynomial, moving average or formula to a table.

    Rows with an empty cell are left out. The trade-off term is 'size', the squared norm of the
    parameters other than the intercept; its weight is 0 unless you give, choose or sweep one.
    With --penalty l1 it sums their sizes, and its weight is by default that of --choose auto.

    \b
      lsqfront fit houses.csv --y price --x area,age --bounds area=0:
      lsqfront fit houses.csv --y price --penalty l1 --loss huber
      lsqfront fit signals.csv --y output --x input --window 5
      lsqfront fit decay.csv --formula 'y = a*exp(-k*t)' --start a=1 --start k=0.1 --sigma dy
    """
    if formula and (x or degree or basis or no_intercept or window is not None):
        raise click.UsageError(
            "A --formula takes no --x, --degree, --basis, --no-intercept or --window."
        )
    if bool(formula) != bool(start) or (starts and not formula):
        raise click.UsageError(
            "A --formula needs a --start for each parameter, and --starts needs both."
        )
    if formula and (loss not in FORMULA_LOSSES or penalty != "squared" or standardise):
        raise click.UsageError(
            f"A --formula takes no --penalty or --standardise, and its losses are "
            f"{', '.join(FORMULA_LOSSES)}."
        )
    if not formula:
        if loss not in LOSSES:
            raise click.UsageError(f"--loss {loss} needs a --formula and a --start; or try huber.")
        require_huber("--loss", loss, loss_scale)
    if (degree or basis) and window is not None:
        raise click.UsageError("Give either --degree and --basis, or --window.")
    if absolute_sigma is not None and not sigma:
        raise click.UsageError("--absolute-sigma and --relative-sigma need a --sigma column.")
    search, table = parsed_starts(start, starts), tables.read_table(source, form)
    sigmas = table.column(sigma) if sigma else None
    if formula:
        robustness = loss, loss_scale or 1.0
        model = formula_model(table, formula, y, sigmas, search.first, *robustness, job.solver)
    else:
        response = _response(table, y, sigmas)
        inputs = table.picked(",".join(x)) if x else _inputs(table, response, sigmas)
        if not inputs or (window is not None and len(inputs) > 1):
            table.refuse(f"pick the input with --x; it has {tables.listed(table.columns)}.")
        if window is None:
            powers = degree or 1, not no_intercept, basis
            model = linear_model(table, response, inputs, sigmas, *powers)
        else:
            model = filter_model(table, response, inputs[0], sigmas, window)
        model = penalised(model, penalty, penalty == "l1" if standardise is None else standardise)
        model = robust(model, loss, loss_scale, job)
    if plot and model.draw is None:
        raise click.UsageError("--plot needs a formula of the form 'COLUMN = MODEL'.")
    model = bounds.imposed_on(model, has_chosen_basis=basis is not None)
    outcome, minima = _solved(model, search, job, bool(sigma) and absolute_sigma is not False)
    details = _data_details(model, table, job.as_json)
    details |= scale_details(model.problem) if isinstance(model.problem, lf.Problem) else {}
    if outcome.solution is not None or output or plot:
        solution = outcome.answer()
        estimates = Estimates(model, with_undetermined(solution, model, job))
        if minima:
            details |= {"starts": search.count, "minima": estimates.minima(minima, job.as_json)}
        details |= estimates.details(job.as_json)
        if output:
            estimates.write(output)
        if plot and model.draw:
            model.draw(plot, np.ravel(np.asarray(solution.x)))
    job.finish(outcome, details)


def _response(table: Table, wanted: str | None, sigma: Column | None) -> Column:
    if column := table.column(wanted) if wanted else table.named("y"):
        return column
    others = [column for column in table.columns if column is not sigma]
    if len(others) != 2 or (others[1].headings and not table.is_dated(others[0])):
        table.refuse(f"pick the column to explain with --y; it has {tables.listed(table.columns)}.")
    return others[1]


def _inputs(table: Table, response: Column, sigma: Column | None) -> list[Column]:
    if numeric := table.numeric_columns([response, sigma]):
        return numeric
    dated = [c for c in table.columns if c not in (response, sigma) and table.is_dated(c)]
    return dated if len(dated) == 1 else []


def _solved(
    model: Regression, starts: Starts, job: Job, is_absolute: bool
) -> tuple[Outcome, tuple[Minimum, ...]]:
    """With the minima that several starts found. The answer and any sweep begin at the lowest."""
    problem = model.problem
    minima: tuple[Minimum, ...] = ()
    if isinstance(problem, lf.NonlinearProblem) and starts.count > 1 and not job.explain:
        began, best = monotonic(), starts.search(problem, job)
        if not best.status.ok:
            job.finish(Outcome(best))
        problem = replace(problem, start={name: best[name] for name in model.names})
        left = job.time_limit and max(job.time_limit - (monotonic() - began), 1e-9)
        job, minima = replace(job, time_limit=left), best.minima
    weights = {name or "size": weight for name, weight in job.weight}
    is_plain = weights.get("size", int(job.trades_off)) == 0
    options: dict[str, Any] = {}
    if is_plain and not problem.has_losses and 0 < weights.get("fit", 1) < math.inf:
        diagonal = np.c_[: problem.size, : problem.size]
        options = {"standard_errors": True, "covariance": diagonal if is_absolute else None}
    axes = {"positions": model.names, "labels": ("parameter", "value")}
    rule = lf.Auto() if problem.terms["size"].loss == "l1" else None
    return job.run(problem, "size", rule, axes=axes, **options), minima


def _data_details(model: Regression, table: Table, as_json: bool) -> dict[str, Any]:
    seen = model.observations
    details: dict[str, Any] = {"rows": seen.count, "rows_left_out": len(table.lines) - seen.count}
    if not seen.dates:
        return details
    if as_json:
        axes = {c.name: {"unit": a.unit, "origin": a.origin} for c, a in seen.dates.items()}
        return details | {"dates": axes}
    counts = (
        f"{c.name} counts from {axis.origin} in steps of {'1 ' * axis.unit.isalpha()}{axis.unit}"
        for c, axis in seen.dates.items()
    )
    return details | {"dates": "; ".join(counts)}
