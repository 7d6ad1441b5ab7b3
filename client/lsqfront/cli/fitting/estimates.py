"""A fit's parameters with what is known of them, for the summary and for a file."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

import lsqfront as lf
from lsqfront.arrays import Array
from lsqfront.cli.fitting.regression import Regression
from lsqfront.files.writing import write_table
from lsqfront.solution import Minimum

USUAL_DIGITS, ALL_DIGITS = 10, 17
PRINTED_ERROR = 1e-8
"""The most that rounding the printed coefficients moves the curve, over the range of y."""
MINIMA_SHOWN = 10


class Estimates:
    """The standard errors are absolute if the solution holds the covariance's diagonal."""

    def __init__(self, model: Regression, solution: lf.Solution) -> None:
        self._model, self._solution = model, solution
        self._values = values = np.ravel(np.asarray(solution.x)) + 0.0  # Never -0.
        errors = solution.standard_errors
        self._errors = np.full(values.size, np.nan) if errors is None else errors.flatten()
        self._is_undetermined = np.isinf(self._errors)
        if solution.covariance is not None:
            self._errors = np.sqrt(solution.weights["fit"] * solution.covariance.clip(0))
        lower, upper = model.problem.bounds or (-np.inf, np.inf)
        self._is_fixed = np.broadcast_to(lower == upper, values.shape)
        self._errors[self._is_undetermined | self._is_fixed] = np.nan
        self._has_errors = bool(self._is_undetermined.any() or np.isfinite(self._errors).any())
        touches = [np.isclose(values, side, rtol=1e-12, atol=0) for side in (lower, upper)]
        self._bounds = np.select([self._is_fixed, *touches], ["both", "lower", "upper"], "")
        self._is_lasso = model.problem.terms["size"].loss == "l1"
        self._is_dropped = self._is_lasso & (values == 0) & ~self._is_fixed
        self._is_dropped[: model.has_intercept] = False

    def write(self, path: Path) -> None:
        columns = self._columns(self._values, self._errors)
        write_table(path, ["parameter", *columns], [self._model.names, *columns.values()])

    def details(self, as_json: bool) -> dict[str, Any]:
        """For `Job.finish`."""
        model, details = self._model, self._statistics(as_json)
        texts = [f"{value:.{self._digits}g}" for value in self._values]
        if as_json:
            columns = self._columns(self._values, self._errors)
            if model.problem.bounds is not None:
                columns["at_bound"] = [bound or None for bound in self._bounds.tolist()]
        else:
            columns = self._columns(texts, ["-" if np.isnan(e) else e for e in self._errors])
        details["parameters"] = {
            name: {field: cells[index] for field, cells in columns.items()}
            for index, name in enumerate(model.names)
        }
        if model.explained:
            terms = [f"{text}*{name}" for text, name in zip(texts, model.names, strict=True)]
            terms[0] = texts[0] if model.has_intercept else terms[0]
            signed = (f" - {term[1:]}" if term[0] == "-" else f" + {term}" for term in terms[1:])
            details["equation"] = f"{model.explained} = {terms[0]}{''.join(signed)}"
        return details | ({"notes": notes} if (notes := self._notes()) else {})

    def minima(self, minima: Sequence[Minimum], as_json: bool) -> Any:
        names = self._model.names
        if as_json:
            return [
                {"cost": m.cost, "starts": m.starts, "values": dict(zip(names, m.x, strict=True))}
                for m in minima
            ]
        return {
            str(place): {
                "cost": m.cost,
                "starts": m.starts,
                "at": ", ".join(f"{n}={v:.6g}" for n, v in zip(names, m.x, strict=True)),
            }
            for place, m in enumerate(minima[:MINIMA_SHOWN], start=1)
        }

    def _columns(self, values: Any, errors: Any) -> dict[str, Any]:
        words = {"": "", "both": "fixed", "lower": "at lower bound", "upper": "at upper bound"}
        free = f"undetermined (rank {self._solution.rank} of {self._values.size})"
        notes = [
            ", ".join(filter(None, [free * bool(is_free), words[bound], "dropped" * bool(is_zero)]))
            for is_free, bound, is_zero in zip(
                self._is_undetermined, self._bounds, self._is_dropped, strict=True
            )
        ]
        columns = {"value": values} | ({"standard_error": errors} if self._has_errors else {})
        return columns | ({"note": notes} if any(notes) else {})

    def _statistics(self, as_json: bool) -> dict[str, Any]:
        model, solution = self._model, self._solution
        found: dict[str, Any] = {}
        rank = None if solution.standard_errors is None else solution.rank
        if rank is not None and (as_json or rank < len(model.names)):
            free = [model.names[k] for k in np.flatnonzero(self._is_undetermined).tolist()]
            found["rank"] = rank if as_json else f"{rank} of {len(model.names)}"
            found["undetermined"] = free if as_json else ", ".join(free)
        if self._is_lasso:
            kept, count = int(np.count_nonzero(self._values)), len(model.names)
            found["not_zero"] = kept if as_json else f"{kept} of {count} parameters"
        if model.observations.sigma is None:
            return found
        fit: Any = model.problem.terms.get("fit", model.problem)
        if fit.loss == "squared":
            found["chi_square"] = solution.costs["fit"]
            if rank is not None:
                observed = model.observations.count * (1 + model.is_complex)
                found["degrees_of_freedom"] = spare = observed - rank + int(self._is_fixed.sum())
                if spare > 0:
                    found["reduced_chi_square"] = solution.costs["fit"] / spare
        if self._has_errors:
            kind, meaning = "absolute", "from the sigmas (--relative-sigma scales them)"
            if solution.covariance is None:
                kind, meaning = "scaled", "by the scatter about the fit"
            found["standard_errors"] = kind if as_json else f"{kind}, {meaning}"
        return found

    def _notes(self) -> list[str]:
        notes = list(self._model.notes)
        if self._is_undetermined.any():
            notes.append("Other values of the undetermined parameters fit the data as well.")
        if self._model.problem.has_losses:
            notes.append("There are no standard errors: those of least squares would not hold.")
        if self._has_errors and (self._bounds != "")[~self._is_fixed].any():
            notes.append("The rank and the standard errors ignore the bounds.")
        return notes

    @cached_property
    @np.errstate(all="ignore")
    def _digits(self) -> int:
        """Enough to reproduce the curve. For a formula, to lie well within the standard errors."""
        sizes: Array = np.abs(self._values)
        if (sensitivities := self._model.sensitivities) is not None:
            ratio, most = 5 * (sizes @ sensitivities) / PRINTED_ERROR, ALL_DIGITS
        else:
            ratio, most = 1e4 * np.fmax.reduce(sizes / self._errors, initial=1.0), ALL_DIGITS - 2
        return math.ceil(np.clip(np.log10(ratio), USUAL_DIGITS, most))
