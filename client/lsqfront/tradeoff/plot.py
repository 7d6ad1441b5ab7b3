"""Still pictures of a front, by matplotlib."""

from __future__ import annotations

import base64
import html
import io
import math
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lsqfront.output import atomic_path
from lsqfront.tradeoff.curve import rest_cost

if TYPE_CHECKING:
    from lsqfront.tradeoff.front import FilePath, Front

SIZE = (10, 4.4)
LINE, KNEE, END = "#1f5fa8", "#d9531e", "#222222"


def axis_labels(front: Front) -> tuple[str, str]:
    """The names of J₂, across, and J₁, up."""
    term = front.swept[0]
    others = {
        name: weights
        for name, weights in front.weights.items()
        if name != term and ((weights > 0) & (weights < math.inf)).any()
    }
    parts = [
        name if (w == 1).all() else f"{w[0]:g} × {name}" if np.ptp(w) == 0 else f"weight × {name}"
        for name, w in others.items()
    ]
    return f"{term} cost", f"{' + '.join(parts) or 'other'} cost"


def plot_front(front: Front, path: FilePath | None) -> Figure:
    if path is None:
        from matplotlib import pyplot

        return _draw(front, pyplot.figure(figsize=SIZE, layout="constrained"))
    figure = _draw(front, Figure(figsize=SIZE, layout="constrained"))
    with atomic_path(path) as scratch:
        figure.savefig(scratch, dpi=120, format=scratch.suffix[1:] or "png")
    return figure


def notebook_html(front: Front) -> str:
    picture = io.BytesIO()
    _draw(front, Figure(figsize=SIZE, layout="constrained")).savefig(picture, format="png", dpi=90)
    source = "data:image/png;base64," + base64.b64encode(picture.getvalue()).decode()
    return f'<p>{html.escape(front.summary())}</p><img alt="The trade-off" src="{source}">'


def _draw(front: Front, figure: Figure) -> Figure:
    if len(front.swept) == 1:
        linear, logarithmic = figure.subplots(1, 2)
        _draw_curve(front, linear, "linear")
        _draw_curve(front, logarithmic, "log")
    else:
        _draw_surface(front, figure)
    return figure


def _draw_curve(front: Front, axes: Axes, scale: str) -> None:
    term, curve = front.swept[0], front.curve
    visible = np.ones(len(curve.weights), dtype=bool)
    if scale == "log":
        # At a limit one cost is often zero but for rounding, which would stretch the axes.
        inner = (curve.weights > 0) & (curve.weights < math.inf)
        for costs in (curve.rest, curve.swept):
            visible &= (costs > 0) & (costs >= costs[inner].min(initial=math.inf) / 100)
    across, up, weights = curve.swept[visible], curve.rest[visible], curve.weights[visible]
    axes.plot(across, up, "o-", color=LINE, markersize=3.5, linewidth=1.2)
    for place, marker in ((0, "s"), (-1, "D"))[: len(weights)]:
        label = f"weight {weights[place]:.3g}"
        axes.plot(across[place], up[place], marker, color=END, fillstyle="none", label=label)
    if (knee := front.knee) is not None:
        label = f"knee, weight {knee.weights[term]:.3g}"
        axes.plot(knee.costs[term], rest_cost(knee, term), "*", color=KNEE, ms=14, label=label)
    if len(weights):
        axes.set(xscale=scale, yscale=scale)
        axes.legend(frameon=False)
    across_label, up_label = axis_labels(front)
    axes.set_xlabel(across_label, parse_math=False)
    axes.set_ylabel(up_label, parse_math=False)
    axes.set_title(f"{scale.capitalize()} axes")
    axes.grid(alpha=0.25)


def _draw_surface(front: Front, figure: Figure) -> None:
    """The first two swept costs across and up, and the remaining cost as colour."""
    first, second = front.swept[:2]
    solved = np.array([point.status.ok for point in front.points], dtype=bool)
    rest = [name for name, w in front.weights.items() if name not in (first, second) and w.any()]
    shown = [front.costs[name][solved] for name in (first, second, (rest or [first])[0])]
    for axes, scale in zip(figure.subplots(1, 2), ("linear", "log"), strict=True):
        kept = np.all(np.array(shown) > 0, axis=0) | (scale == "linear")
        if not kept.any():
            continue
        across, up, colour = (costs[kept] for costs in shown)
        dots = axes.scatter(across, up, c=colour, s=18, norm=scale)
        axes.set(xscale=scale, yscale=scale, title=f"{scale.capitalize()} axes")
        axes.set_xlabel(f"{first} cost", parse_math=False)
        axes.set_ylabel(f"{second} cost", parse_math=False)
        figure.colorbar(dots).set_label(f"{(rest or [first])[0]} cost", parse_math=False)
