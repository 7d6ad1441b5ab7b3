"""Puts the page together: the curve, the points that the sliders reach, and their pictures."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib.resources import files
from string import Template
from typing import TYPE_CHECKING, Any

import numpy as np
from plotly.offline import get_plotlyjs

from lsqfront.arrays import Array
from lsqfront.callback import PythonCallback
from lsqfront.errors import ProblemError
from lsqfront.nonlinear import NonlinearProblem
from lsqfront.output import FilePath, atomic_path
from lsqfront.solution import Solution
from lsqfront.tradeoff.chart import Chart, brief, nearest, spread
from lsqfront.tradeoff.chosen import has_weights
from lsqfront.tradeoff.display import MAX_COLUMNS, Display
from lsqfront.tradeoff.preview import Detail, block_size
from lsqfront.tradeoff.report.chart_content import chart_content, chart_places
from lsqfront.tradeoff.report.encoding import Store
from lsqfront.tradeoff.report.image_views import ImageView, can_multiply
from lsqfront.tradeoff.report.line_views import FitView, FunctionView, PathView, SeriesView
from lsqfront.tradeoff.report.views import Kept, Layers, View
from lsqfront.tradeoff.summary import paragraphs

if TYPE_CHECKING:
    from lsqfront.tradeoff.front import Front

MAX_STOPS = 1000
STOPS_BYTES = 24 << 20
"""For the pictures of all points but the one at which the page opens."""


def write_report(
    front: Front,
    path: FilePath,
    chosen: Solution | None,
    positions: Any,
    labels: Sequence[str] | None,
) -> None:
    if labels is not None and (isinstance(labels, str) or len(labels) != 2):
        raise ProblemError("labels are two names: that of the axis across, and that of the one up.")
    if not front.points and chosen is None:
        raise ProblemError("This front has no points to report.")
    content = _Page(front, chosen, positions, labels).content()
    folder = files(__package__)
    page = Template(folder.joinpath("page.html").read_text(encoding="utf-8")).substitute(
        plotly=get_plotlyjs(),
        script="\n".join(
            folder.joinpath(name).read_text(encoding="utf-8") for name in ("panels.js", "page.js")
        ),
        # With no "<" in it, no name can end the script element.
        data=json.dumps(content, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )
    with atomic_path(path) as scratch:
        scratch.write_text(page, encoding="utf-8")


class _Page:
    def __init__(
        self, front: Front, chosen: Solution | None, positions: Any, labels: Sequence[str] | None
    ) -> None:
        self.front, self.chosen, self.knee = front, chosen, front.knee
        self.chart, self.display, self.store = Chart(front), Display(front.problem), Store()
        self.kept = {
            point: self._kept(point.x, small, near) for point, small, near in front.entries
        }
        self.points = list(front.points)
        if chosen is not None:
            self._insert(chosen)
        solved = [point for point in self.points if point.status.ok] or self.points
        pictured = [point for point in solved if self.kept[point]] or solved
        central = _central(pictured, front.swept)
        self.opening = chosen or self.knee or central
        if kept := self.kept[self.opening]:
            self.kept[self.opening] = replace(kept, is_opening=True)
        # The answer at a limit may be flat or wild, and so a poor guide to the grey scale.
        is_inner = all(0 < self.opening.weights[term] < math.inf for term in front.swept)
        middle = self.kept[central]
        typical = (kept or middle) if is_inner else middle
        self.views = self._views(typical, positions, labels) if typical else []

    def content(self) -> dict[str, Any]:
        data = {name: layer for view in self.views for name, layer in view.data().items()}
        layers = self._all_layers()
        stops = [point for point in self.points if point in layers]
        terms = self.front.swept
        # A weight of its own on each slider of a surface would lead to points that are not there.
        on_grid = [p for p in stops if p is not self.chosen or not self.chart.is_surface] or stops
        axes = {term: np.unique([point.weights[term] for point in on_grid]) for term in terms}
        return {
            "summary": paragraphs(self.front, "lf.Auto()" if self.chosen is None else None),
            "notes": [note for view in self.views for note in view.notes] + self._notes(stops),
            "chart": chart_content(self.chart, self.opening),
            "sliders": [{"term": term, "count": len(weights)} for term, weights in axes.items()],
            "points": [self._point(point, axes, layers[point]) for point in stops],
            "opening": stops.index(self.opening),
            "chosen": None if self.chosen is None else stops.index(self.chosen),
            "knee": None if self.knee is None else stops.index(self.knee),
            "panels": [asdict(panel) for view in self.views for panel in view.panels()],
            "columns": next((view.columns for view in self.views), []),
            "data": data,
            "store": list(self.store.texts),
        }

    def _kept(self, x: Array | None, preview: Array | None, detail: Detail | None) -> Kept | None:
        display, shape = self.display, self.display.shape
        if x is not None:
            return Kept(x, display.real(display.part(x)))
        if preview is None:
            return None
        # A front that an earlier version saved may hold previews of another layout.
        if display.kind == "image":
            preview, (down, across) = np.atleast_3d(preview)[..., : shape[2]], block_size(shape)
            if preview.shape != (-(-shape[0] // down), -(-shape[1] // across), shape[2]):
                return None
        elif preview.shape[1:] != (shape[1] * (1 + display.is_complex),):
            return None
        x_shape = display.problem.x_shape
        is_x = preview.size == math.prod(x_shape) and not display.is_complex
        return Kept(preview.reshape(x_shape) if is_x else None, preview, detail)

    def _insert(self, chosen: Solution) -> None:
        """The chosen point takes the place of the sweep's at its weights, if there is one."""
        terms, kept = self.front.swept, self._kept(chosen.x, None, None)
        twins = [point for point in self.points if has_weights(point, chosen.weights)]
        self.kept[chosen] = kept or next((self.kept[twin] for twin in twins), None)
        self.knee = chosen if self.knee in twins else self.knee
        others = [point for point in self.points if point not in twins]
        self.points = sorted([*others, chosen], key=lambda p: [p.weights[t] for t in terms])

    def _views(self, typical: Kept, positions: Any, labels: Sequence[str] | None) -> list[View]:
        display, store, problem = self.display, self.store, self.front.problem
        first: ImageView | PathView | SeriesView
        if display.kind == "image":
            first = ImageView(display, store, typical)
        elif display.kind == "path":
            first = PathView(display, store, labels)
        else:
            first = SeriesView(display, store, positions, labels)
        if isinstance(problem, NonlinearProblem) and isinstance(problem.callback, PythonCallback):
            return [first, FunctionView(store, problem.callback.residuals)]
        if first.shows_data or display.fit is None or not can_multiply(display):
            return [first]
        return [first, FitView(display, store)]

    def _layers(self, point: Solution) -> Layers:
        kept = self.kept[point]
        if kept is None:
            return {}
        # An unsolved point may hold anything.
        with np.errstate(all="ignore"):
            return {name: layer for view in self.views for name, layer in view.layers(kept).items()}

    def _all_layers(self) -> dict[Solution, Layers]:
        """The marked points, and as fine a grid of the others as the page has room for."""
        layers = {point: self._layers(point) for point in (self.opening, self.knee) if point}
        start = self.store.nbytes
        others = [point for point in self.points if point not in layers and self.kept[point]]
        trials = {others[index]: None for index in spread(len(others), 3)}
        layers |= {point: self._layers(point) for point in trials}
        each = (self.store.nbytes - start) / max(len(trials), 1)
        stops = self._grid(int(min(MAX_STOPS, STOPS_BYTES / max(1.1 * each, 1))))
        for point in stops:
            if point not in layers:
                has_room = self.store.nbytes - start < STOPS_BYTES
                layers[point] = self._layers(point) if has_room else {}
        wanted = {*stops, self.opening, self.knee}
        return {point: found for point, found in layers.items() if point in wanted}

    def _grid(self, most: int) -> list[Solution]:
        points = self.points
        if not self.chart.is_surface:
            pictured = [point for point in points if self.kept[point] or not point.status.ok]
            points = pictured if sum(p.status.ok for p in pictured) > 2 else points
            return [points[index] for index in spread(len(points), max(most, 2))]
        axes = {term: np.unique(self.front.weights[term]) for term in self.front.swept}
        for done, term in enumerate(sorted(axes, key=lambda term: len(axes[term]))):
            side = max(int(most ** (1 / (len(axes) - done)) + 1e-9), 1)
            weights = set(axes[term][spread(len(axes[term]), side)])
            points = [point for point in points if point.weights[term] in weights]
            most //= max(len(weights), 1)
        return points

    def _notes(self, stops: Sequence[Solution]) -> list[str]:
        notes = []
        if not self.views:
            notes.append("The sweep kept costs only. Sweep with solutions=True to see the answers.")
        elif isinstance(self.front.problem, NonlinearProblem) and len(self.views) == 1:
            notes.append("The residual of a formula, or of a saved front, is not drawn.")
        if self.chosen is not None and self.chosen.column_weights is not None:
            each = ", ".join(map(brief, self.chosen.column_weights[:MAX_COLUMNS]))
            notes.append(f"At the chosen point each column has a weight of its own: {each}.")
        if len(stops) < len(self.points):
            notes.append(f"This page holds {len(stops)} of the {len(self.points)} points.")
        return notes

    def _point(self, point: Solution, axes: dict[str, Array], layers: Layers) -> dict[str, Any]:
        return {
            "place": [nearest(weights, point.weights[term]) for term, weights in axes.items()],
            "weights": [f"{point.weights[term]:.6g}" for term in axes],
            **chart_places(self.chart, [point]),
            "rows": [
                [name, f"{weight:.6g}", f"{point.costs.get(name, math.nan):.6g}"]
                for name, weight in point.weights.items()
            ],
            "verdict": f"{point.status.name} by {point.method}, error {point.error:.1e}",
            "message": point.message,
            "solved": point.status.ok,
            "layers": layers,
        }


def _central(points: Sequence[Solution], terms: Sequence[str]) -> Solution:
    for term in terms:
        weights = sorted({point.weights[term] for point in points})
        points = [point for point in points if point.weights[term] == weights[len(weights) // 2]]
    return points[0]
