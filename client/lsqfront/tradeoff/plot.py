"""Still pictures of a front, by matplotlib."""

from __future__ import annotations

import base64
import html
import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lsqfront.output import FilePath, atomic_bytes
from lsqfront.solution import Solution
from lsqfront.tradeoff.chart import Chart, Mark, brief, spread
from lsqfront.tradeoff.summary import paragraphs

if TYPE_CHECKING:
    from lsqfront.tradeoff.front import Front

LINE, KNEE, CHOSEN, END = "#1f5fa8", "#d9531e", "#0a8043", "#222222"
FAMILIES = (LINE, "#8a3ffc")
TICKS = 5
CHOSEN_STYLE: dict[str, Any] = {"color": CHOSEN, "fillstyle": "none", "ms": 15, "mew": 2.5}
# A term's name may hold dollar signs, which matplotlib would set as mathematics.
PLAIN: dict[str, Any] = {"parse_math": False}


def plot_front(front: Front, path: FilePath | None, chosen: Solution | None) -> Figure:
    if path is None:
        from matplotlib import pyplot

        return _draw(front, chosen, pyplot.figure(layout="constrained"))
    figure = _draw(front, chosen, Figure(layout="constrained"))
    with atomic_bytes(path) as file:
        figure.savefig(file, dpi=120, format=Path(path).suffix[1:] or "png")
    return figure


def notebook_html(front: Front) -> str:
    picture = io.BytesIO()
    _draw(front, None, Figure(layout="constrained")).savefig(picture, format="png", dpi=90)
    source = "data:image/png;base64," + base64.b64encode(picture.getvalue()).decode()
    text = "".join(f"<p>{html.escape(paragraph)}</p>" for paragraph in paragraphs(front))
    return f'{text}<img alt="The trade-off" src="{source}">'


def _draw(front: Front, chosen: Solution | None, figure: Figure) -> Figure:
    chart = Chart(front)
    if chart.is_surface:
        figure.set_size_inches(12, 7)
        _draw_surface(chart, chosen, figure)
    else:
        figure.set_size_inches(10, 4.4)
        for axes, log in zip(figure.subplots(1, 2), (False, True), strict=True):
            _draw_curve(chart, chosen, axes, log)
    return figure


def _draw_curve(chart: Chart, chosen: Solution | None, axes: Axes, log: bool) -> None:
    front, term = chart.front, chart.front.swept[0]

    def mark(point: Solution | None, name: str, marker: str, **style: Any) -> None:
        if point is not None and not np.isnan(place := chart.places([point], log)[0]).any():
            axes.plot(*place, marker, label=f"{name}weight {brief(point.weights[term])}", **style)

    places = chart.places(front.points, log)
    (shown,) = np.nonzero(~np.isnan(places).any(axis=1))
    axes.plot(*places[shown].T, "o-", color=LINE, markersize=3.5, linewidth=1.2)
    for end, marker in ((0, "s"), (-1, "D"))[: len(shown)]:
        mark(front.points[shown[end]], "", marker, color=END, fillstyle="none")
    mark(front.knee, "knee, ", "*", color=KNEE, ms=14)
    mark(chosen, "chosen, ", "o", **CHOSEN_STYLE)
    for weight in chart.curve_marks(log)[1:-1]:
        _write(axes, weight, (6, 5))
    axes.margins(0.13, 0.08)
    axes.set_title("Log axes" if log else "Linear axes")
    _finish(axes, chart, log and len(shown) > 0)


def _draw_surface(chart: Chart, chosen: Solution | None, figure: Figure) -> None:
    """The surface in the plane of two costs, beside each cost over the plane of the weights."""
    front, section = chart.front, chart.section(chosen)
    rest = [name for name, w in front.weights.items() if name not in front.swept[:2] and w.any()]
    names = [*rest[:1], *front.swept[:2]]
    cells = figure.add_gridspec(len(names), 2, width_ratios=(2.2, 1))
    _draw_mesh(chart, section, chosen, names[0], figure.add_subplot(cells[:, 0]))
    for row, name in enumerate(names if section else ()):
        _draw_cost_map(chart, section, chosen, name, figure.add_subplot(cells[row, 1]))


def _draw_mesh(
    chart: Chart, section: Sequence[Solution], chosen: Solution | None, third: str, axes: Axes
) -> None:
    others = chart.front.swept[2:]
    log = bool(np.isfinite(chart.places(section, log=True)).any())
    places = chart.places(section, log)
    shown = ~np.isnan(places).any(axis=1)
    costs = np.array([point.costs[third] for point in section])[shown]
    across, up = places[shown].T
    dots = axes.scatter(across, up, c=costs, s=22, norm=_scale(costs), zorder=3)
    if shown.any():
        bar = axes.figure.colorbar(dots, location="bottom", aspect=50, pad=0.01)
        bar.set_label(f"{third} cost", **PLAIN)
    lines = list(chart.lines(section))
    for family, term in enumerate(chart.front.swept[:2]):
        for index, line in enumerate(line for line in lines if line.family == family):
            label = None if index else f"weight of {term}"
            axes.plot(*chart.places(line.points, log).T, color=FAMILIES[family], lw=1, label=label)
    for mark in chart.line_marks(lines, log):
        _write(axes, mark, (7, -3) if mark.family else (0, 7))
    if chosen is not None:
        weights = ", ".join(f"{term} {brief(chosen.weights[term])}" for term in chart.front.swept)
        axes.plot(*chart.places([chosen], log)[0], "o", label=f"chosen, {weights}", **CHOSEN_STYLE)
    held = "".join(f", {term} at {brief(section[0].weights[term])}" for term in others if section)
    axes.set_title(f"Lines of constant weight{held}", pad=30, **PLAIN)
    axes.margins(0.09)
    _finish(axes, chart, log, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)


def _draw_cost_map(
    chart: Chart, section: Sequence[Solution], chosen: Solution | None, name: str, axes: Axes
) -> None:
    """A cell for each point, so that weights of 0 and inf have their place."""
    terms = chart.front.swept[:2]
    (across, columns), (up, rows) = (
        np.unique([point.weights[term] for point in section], return_inverse=True) for term in terms
    )
    costs = np.full((len(up), len(across)), np.nan)
    costs[rows, columns] = [point.costs[name] if point.status.ok else np.nan for point in section]
    largest = np.fmax.reduce(costs, axis=None)
    costs = np.maximum(costs, 1e-12 * largest)
    cells = axes.imshow(costs, origin="lower", aspect="auto", norm=_scale(costs[~np.isnan(costs)]))
    axes.figure.colorbar(cells).set_label(f"{name} cost", **PLAIN)
    place = []
    for axis, term, weights in zip((axes.xaxis, axes.yaxis), terms, (across, up), strict=True):
        ticks = spread(len(weights), TICKS)
        axis.set_ticks(ticks, [brief(weight) for weight in weights[ticks]], fontsize="small")
        axis.set_label_text(f"weight of {term}", **PLAIN)
        if chosen is not None:
            logs = np.log(np.clip([*weights, chosen.weights[term]], 1e-300, 1e300))
            place.append(np.interp(logs[-1], logs[:-1], np.arange(len(weights))))
    if place:
        axes.plot(*place, "o", color="white", markeredgecolor=CHOSEN, ms=9, mew=2)


def _scale(costs: np.ndarray) -> str:
    return "log" if len(costs) and costs.max() > 10 * costs.min() > 0 else "linear"


def _write(axes: Axes, mark: Mark, offset: tuple[int, int]) -> None:
    style: dict[str, Any] = {
        "color": FAMILIES[mark.family],
        "ha": "left" if offset[0] else "center",
    }
    axes.annotate(mark.text, tuple(mark.place), offset, textcoords="offset points", size=8, **style)


def _finish(axes: Axes, chart: Chart, log: bool, **legend: Any) -> None:
    if log:
        axes.set(xscale="log", yscale="log")
    else:
        axes.ticklabel_format(scilimits=(-3, 4))  # Longer numbers run into each other.
    if axes.get_legend_handles_labels()[0]:
        for text in axes.legend(frameon=False, labelspacing=0.8, **legend).get_texts():
            text.set(**PLAIN)
    axes.set_xlabel(chart.labels[0], **PLAIN)
    axes.set_ylabel(chart.labels[1], **PLAIN)
    axes.grid(alpha=0.25)
