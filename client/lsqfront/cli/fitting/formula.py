"""A formula whose names are a table's columns and the parameters."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import click
import numpy as np

import lsqfront as lf
from lsqfront.arrays import Array
from lsqfront.cli import pictures
from lsqfront.cli.fitting.observations import observe
from lsqfront.cli.fitting.regression import Regression
from lsqfront.files import tables
from lsqfront.files.tables import Column, Table

# A name that is no function, attribute or exponent of a number.
_VARIABLE = re.compile(r"(?<![\w.])[^\W\d]\w*(?![\w.]|\s*\()")
_REAL_VALUED = ("abs", "absolute", "fabs", "angle", "real", "imag", "norm")


def formula_model(
    table: Table,
    formula: str,
    y: str | None,
    sigma: Column | None,
    start: Mapping[str, float],
    loss: str,
    loss_scale: float,
    solver: Callable[[], lf.Solver],
) -> Regression:
    *sides, right = map(str.strip, re.split(r"(?<![<>=!])=(?!=)", formula, maxsplit=1))
    left = sides[0] if sides else ""
    if y and left:
        raise click.UsageError("The formula has a left side already, so leave out --y.")
    columns = {
        name: table.column(name)
        for name in _VARIABLE.findall(formula)
        if name not in start and (name not in ("pi", "e") or table.named(name))
    }
    if y:
        left, columns = "observed_y", columns | {"observed_y": table.column(y)}
    if not columns:
        table.refuse(f"the formula names none of its columns, {tables.listed(table.columns)}.")
    measured = [columns[name] for name in _VARIABLE.findall(left) if name in columns]
    inputs = [column for column in dict.fromkeys(columns.values()) if column not in measured]
    seen = observe(table, measured, inputs, sigma)
    data = {name: seen.values[column] for name, column in columns.items()}
    residual = f"({right}) - ({left})" if left else right
    if seen.sigma is not None:
        residual, data["observed_sigma"] = f"({residual}) / observed_sigma", seen.sigma
    size = {"size": lf.Term(lf.ops.Identity(len(start)), weight=0.0)}
    problem = lf.NonlinearProblem(
        residual, start, data=data, terms=size, loss=loss, loss_scale=loss_scale
    )
    is_complex = _is_complex(residual)

    def draw(path: Path, x: Array) -> None:
        known = data | dict(zip(start, x, strict=True))
        with solver() as opened:
            observed, fitted = (_values(opened, side, known, seen.count) for side in (left, right))
        if not is_complex:
            observed, fitted = observed.real, fitted.real
        across, label = (seen.shown(inputs[0]), inputs[0].name) if len(inputs) == 1 else (None, "")
        name = columns[left].name if left in columns else left
        pictures.draw_fit(path, across, observed, fitted, label, name, seen.sigma)

    return Regression(problem, list(start), seen, draw if measured else None, is_complex)


def _is_complex(formula: str) -> bool:
    """A table's columns are real, so only an imaginary number in the text can make it so."""
    try:
        pending: list[ast.AST] = [ast.parse(formula)]
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False  # The solver says what is wrong with it.
    while pending:
        match pending.pop():
            case ast.Constant(complex()):
                return True
            case ast.Call(ast.Name(name)) if name in _REAL_VALUED:
                pass
            case node:
                pending += ast.iter_child_nodes(node)
    return False


def _values(solver: lf.Solver, side: str, known: Mapping[str, Array], rows: int) -> Array:
    """Only the solver evaluates formulas, so the values are posed as the unknowns."""
    if side in known:
        return known[side]
    residual = f"({side}) - value_parts[:, 0] - 1j * value_parts[:, 1]"
    problem = lf.NonlinearProblem(residual, {"value_parts": np.zeros((rows, 2))}, data=known)
    return np.asarray(solver.solve(problem)["value_parts"] @ [1, 1j])
