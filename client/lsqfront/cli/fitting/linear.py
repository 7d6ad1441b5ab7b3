"""Models that are linear in their coefficients: planes, polynomials and moving averages."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

import lsqfront as lf
from lsqfront.arrays import Array, frozen
from lsqfront.cli import pictures
from lsqfront.cli.fitting.observations import observe
from lsqfront.cli.fitting.polynomials import polynomial
from lsqfront.cli.fitting.regression import Regression
from lsqfront.files.tables import Column, Table
from lsqfront.models.signals import moving_average_output

BLOCK_ROWS = 4096
CURVE_POINTS = 400


def linear_model(
    table: Table,
    response: Column,
    inputs: Sequence[Column],
    sigma: Column | None,
    degree: int,
    has_intercept: bool,
    basis: str | None,
) -> Regression:
    seen = observe(table, [response], inputs, sigma)
    y = seen.values[response]
    constant = [np.broadcast_to(1.0, len(y))] * has_intercept
    names, terms, parts = ["intercept"] * has_intercept, constant.copy(), []
    for column in inputs:
        parts.append(part := polynomial(seen.values[column], y, degree, has_intercept, basis))
        is_taken = part.names(column.name)[0] in names
        names += part.names(f"{column.name} ({column.position})" if is_taken else column.name)
        terms += part.terms(seen.values[column])
    design = _side_by_side(terms)

    def draw(path: Path, x: Array) -> None:
        across, label, curve = None, "", None
        if len(inputs) == 1:
            given, across, label = seen.values[inputs[0]], seen.shown(inputs[0]), inputs[0].name
            if across is given:
                grid = np.union1d(given, np.linspace(given.min(), given.max(), CURVE_POINTS))
                curve = grid, x[has_intercept:] @ parts[0].terms(grid) + x[0] * has_intercept
        pictures.draw_fit(path, across, y, design @ x, label, response.name, seen.sigma, curve)

    notes = []
    if any(part.basis == "chebyshev" for part in parts):
        notes.append("Tk(u) is the Chebyshev polynomial cos(k*arccos(u)).")
    fit = lf.Term(design, y, row_weights=None if seen.sigma is None else 1 / seen.sigma**2)
    size = lf.Term(np.eye(len(names))[has_intercept:], weight=0.0)
    peaks = [1.0] * has_intercept + [max(-t.min(), t.max()) for t in terms[has_intercept:]]
    is_plane = degree == 1 and len(inputs) > 1 and all(part.basis == "plain" for part in parts)
    return Regression(
        lf.Problem({"fit": fit, "size": size}),
        names,
        seen,
        draw,
        sensitivities=np.array(peaks) / (np.ptp(y) or abs(y[0]) or 1.0),
        explained=None if is_plane else response.name,
        has_intercept=has_intercept,
        is_centred=any(part.basis != "plain" for part in parts),
        notes=notes,
    )


def filter_model(
    table: Table, response: Column, driver: Column, sigma: Column | None, window: int
) -> Regression:
    inputs, seen = table.numbers(driver), observe(table, [response], [], sigma)
    outputs, sigmas = np.full(len(inputs), np.nan), np.ones(len(inputs))
    outputs[seen.rows] = seen.values[response]
    problem = lf.models.moving_average(inputs, outputs, window)
    if seen.sigma is not None:
        sigmas[seen.rows] = seen.sigma
        weights = ~np.isnan(outputs) / sigmas**2
        problem = problem.extended({"fit": replace(problem.terms["fit"], row_weights=weights)})

    def draw(path: Path, taps: Array) -> None:
        rows, fitted = np.arange(1, len(inputs) + 1), moving_average_output(inputs, taps)
        bars = None if seen.sigma is None else sigmas
        pictures.draw_fit(path, rows, outputs, fitted, "row", response.name, bars)

    notes = []
    if window > 1 and inputs[0] and not np.ptp(inputs):
        notes.append(
            f"{driver.name!r} is constant, so it is taken as a step from zero at the first row. "
            "If it was constant before that too, only the sum of the lags is determined."
        )
    return Regression(problem, [f"lag {lag}" for lag in range(window)], seen, draw, notes=notes)


def _side_by_side(columns: Sequence[Array]) -> Array:
    """As `np.column_stack`, which would pass over all of a tall matrix for each column."""
    matrix = np.empty((len(columns[0]), len(columns)))
    for first in range(0, len(matrix), BLOCK_ROWS):
        rows = slice(first, first + BLOCK_ROWS)
        for place, column in enumerate(columns):
            matrix[rows, place] = column[rows]
    return frozen(matrix)
