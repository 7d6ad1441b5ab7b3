"""The result of a sweep."""

from __future__ import annotations

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from lsqfront.arrays import Array
from lsqfront.errors import ProblemError
from lsqfront.output import FilePath, atomic_path, spreadsheet_text
from lsqfront.problem import Problem
from lsqfront.requests import AnyProblem
from lsqfront.solution import Solution
from lsqfront.tradeoff.chosen import At, chosen_point
from lsqfront.tradeoff.curve import Curve, Strength
from lsqfront.tradeoff.preview import Detail
from lsqfront.tradeoff.summary import headline, paragraphs

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Entry: TypeAlias = tuple[Solution, Array | None, Detail | None]
"""A point with its preview and its detail."""


@dataclass(frozen=True)
class Trade:
    """What a move along the curve costs and buys, as shares of the costs before the move."""

    given_up: float
    """Less than was offered, where the curve ends first."""
    gain: float
    weight: float
    """The weight at which the move ends."""


@dataclass(frozen=True, eq=False, repr=False)
class Front:
    """The points of a sweep, ordered by weight. It is plain data and outlives its solver.

    A point keeps its x only if that is small, or if it is the knee; `previews` holds a
    reduced copy of each. Any other x is `solver.solve(front.problem, point.weights)`.
    """

    problem: AnyProblem
    swept: tuple[str, ...]
    points: tuple[Solution, ...]
    previews: tuple[Array | None, ...]
    details: tuple[Detail | None, ...] = ()
    """For the report, where the previews are reduced. A saved front has none."""

    @cached_property
    def weights(self) -> dict[str, Array]:
        names = self.problem.default_weights
        return {name: np.array([point.weights[name] for point in self.points]) for name in names}

    @cached_property
    def costs(self) -> dict[str, Array]:
        names = self.problem.default_weights
        return {name: np.array([point.costs[name] for point in self.points]) for name in names}

    @property
    def entries(self) -> list[Entry]:
        details = self.details or (None,) * len(self.points)
        return list(zip(self.points, self.previews, details, strict=True))

    @cached_property
    def curve(self) -> Curve:
        if len(self.swept) > 1:
            raise ProblemError("This front is a surface; sweep one term to analyse a curve.")
        return Curve.through(self.points, self.swept[0], self.problem.has_losses)

    @property
    def strength(self) -> Strength:
        """Over the swept range: "absent" if one x is best for both costs, "weak" if one x is
        within 5% of the best of each cost's range, and otherwise "strong"."""
        if not len(self.curve.weights):
            raise ProblemError("This front has no solved point.")
        scales = cost_scales(self.problem, self.points[0], self.swept[0])
        return self.curve.strength(*scales)

    @property
    def knee(self) -> Solution | None:
        """The corner of an L on log-log axes, or else the point farthest from the chord."""
        weight, _ = self._knee
        solved = (point for point in self.points if point.status.ok)
        return next((point for point in solved if point.weights[self.swept[0]] == weight), None)

    @property
    def knee_reason(self) -> str:
        """A sentence on which kind of knee this is, or on why there is none."""
        return self._knee[1]

    @cached_property
    def _knee(self) -> tuple[float | None, str]:
        if len(self.swept) > 1:
            return None, "A surface has no single knee."
        if len(self.curve.weights) > 1 and self.strength == "absent":
            return None, "There is no trade-off, so no corner: one x is best for both costs."
        return self.curve.knee()

    def trade(self, give_up: str, fraction: float = 0.1, at: float | None = None) -> Trade:
        """What the other side gains if the cost of `give_up` may rise by `fraction`.

        The move starts at weight `at`; by default, where that cost is lowest. With more than
        two terms, those that are not swept count as one, by their weighted sum.
        """
        if give_up not in self.costs:
            raise ProblemError(f"Unknown term {give_up!r}; this front has {list(self.costs)}.")
        terms = self.problem.terms
        counted = (n for n, weights in self.weights.items() if weights.any() or n in self.swept)
        is_polygon = all(n in terms and terms[n].loss in ("l1", "max") for n in counted)
        weights, rest, swept = self.curve.filled_in(is_polygon)
        if not len(weights) or not fraction >= 0:
            raise ProblemError("A trade needs a solved point, and a fraction that is not negative.")
        if at is not None and not weights[0] <= at <= weights[-1]:
            raise ProblemError(f"at={at} is outside the swept {weights[0]:g} to {weights[-1]:g}.")
        places = np.arange(len(weights), dtype=float)
        finite = np.minimum(weights, np.finfo(float).max)
        start = None if at is None else np.interp(min(at, finite[-1]), finite, places)
        if give_up == self.swept[0]:
            weights, paid, bought = weights[::-1], swept[::-1], rest[::-1]
            start = None if start is None else places[-1] - start
        else:
            paid, bought = rest, swept
        paid = np.maximum.accumulate(paid)  # A repeated point differs by its error, either way.
        paid_before = np.interp(start or 0, places, paid)
        end = max(start or 0, np.interp((1 + fraction) * paid_before, paid, places))
        before, after = np.interp([start or 0, end], places, bought)
        return Trade(
            given_up=float(np.interp(end, places, paid) / paid_before - 1) if paid_before else 0.0,
            gain=float(1 - after / before) if before else 0.0,
            weight=float(np.interp(end, places, weights)),
        )

    def table(self) -> dict[str, list[Any]]:
        """A column for each weight and cost, and for how each point was solved."""
        columns = {f"{name}_weight": values.tolist() for name, values in self.weights.items()}
        columns |= {f"{name}_cost": values.tolist() for name, values in self.costs.items()}
        if len(self.swept) == 1:
            columns["exchange_rate"] = [point.exchange_rate for point in self.points]
        columns["status"] = [point.status.name for point in self.points]
        columns["error"] = [point.error for point in self.points]
        columns["method"] = [point.method for point in self.points]
        return columns

    def to_frame(self) -> Any:
        """`table` as a pandas DataFrame."""
        import pandas

        return pandas.DataFrame(self.table())

    def to_csv(self, path: FilePath) -> None:
        table = self.table()
        with atomic_path(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            for row in [table, *zip(*table.values(), strict=True)]:
                writer.writerow(spreadsheet_text(v) if isinstance(v, str) else v for v in row)

    def plot(self, path: FilePath | None = None, at: At = None) -> Figure:
        """The curve or surface with its knee and the point `at` marked; saved if given a path."""
        from lsqfront.tradeoff.plot import plot_front

        return plot_front(self, path, chosen_point(self, at, wants_x=False))

    def report(
        self,
        path: FilePath,
        at: At = None,
        *,
        positions: Any = None,
        labels: Sequence[str] | None = None,
    ) -> None:
        """Writes one offline page, which shows the data, answer and residual at each weight.

        It opens at `at`, or else at the knee. `at` is the chosen `Solution`, or a weight (for a
        surface, a dict of them), which is solved in this process unless the front holds its x.
        `positions` are numbers, dates or names for the entries of a series or vector, and
        `labels` name the axes, across and up, of that or of a path.
        """
        from lsqfront.tradeoff.report.page import write_report

        write_report(self, path, chosen_point(self, at, wants_x=True), positions, labels)

    def save(self, path: FilePath) -> None:
        """Writes the front and its problem to a file that `lsqfront.load` reads."""
        from lsqfront.tradeoff.storage import save_front

        save_front(self, path)

    def summary(self) -> str:
        """What changes along the curve, what the knee gives up and gains, and any messages."""
        return "\n".join(paragraphs(self))

    def __len__(self) -> int:
        return len(self.points)

    def __repr__(self) -> str:
        weight, _ = self._knee
        knee = "" if weight is None else f" The knee is at weight {weight:.4g}."
        return f"<Front: {headline(self)}{knee}>"

    def _repr_html_(self) -> str:
        from lsqfront.tradeoff.plot import notebook_html

        return notebook_html(self)


def ordered_front(problem: AnyProblem, swept: tuple[str, ...], entries: Sequence[Entry]) -> Front:
    ordered = sorted(entries, key=lambda entry: [entry[0].weights[term] for term in swept])
    points, previews, details = zip(*ordered, strict=True) if ordered else ((), (), ())
    return Front(problem, swept, points, previews, details)


def cost_scales(problem: AnyProblem, point: Solution, swept: str) -> tuple[float, float]:
    """J₁ and J₂ at x = 0, which set the rounding level of those costs."""
    at_zero = dict.fromkeys(point.weights, 0.0)
    if isinstance(problem, Problem):
        for name, term in problem.terms.items():
            if term.b is not None and (loss := term.other_loss):
                columns = term.b.reshape(len(term.b), -1).T
                at_zero[name] = sum(loss.cost(b, term.row_weights) for b in columns)
            elif term.b is not None:
                rows = 1.0 if term.row_weights is None else term.row_weights
                at_zero[name] = float(np.sum(rows * np.abs(term.b.T) ** 2))
    others = {name: w for name, w in point.weights.items() if name != swept and w < np.inf}
    return sum(w * at_zero[name] for name, w in others.items()), at_zero[swept]


def load(path: FilePath) -> Front:
    """Reads a front that `Front.save` wrote."""
    from lsqfront.tradeoff.storage import load_front

    return load_front(path)
