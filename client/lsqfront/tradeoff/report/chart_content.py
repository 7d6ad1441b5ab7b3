"""The curve or the surface as the page draws it, on linear and on log axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lsqfront.solution import Solution
from lsqfront.tradeoff.chart import Chart, Line, spread

SCALES = {"linear": False, "log": True}
MAX_POINTS = 2000
"""On all lines together."""


def chart_content(chart: Chart, opening: Solution) -> dict[str, Any]:
    if chart.is_surface:
        lines = list(chart.lines(chart.section(opening)))
        marks = {scale: chart.line_marks(lines, log) for scale, log in SCALES.items()}
    else:
        lines = [Line(0, np.nan, [point for point in chart.front.points if point.status.ok])]
        marks = {scale: chart.curve_marks(log) for scale, log in SCALES.items()}
    drawn = []
    for line in lines:
        points = [line.points[k] for k in spread(len(line.points), MAX_POINTS // len(lines))]
        drawn.append({"family": line.family, **chart_places(chart, points)})
    return {
        "labels": chart.labels,
        "lines": drawn,
        "marks": {
            scale: [{"family": m.family, "text": m.text, "place": m.place.tolist()} for m in found]
            for scale, found in marks.items()
        },
    }


def chart_places(chart: Chart, points: Sequence[Solution]) -> dict[str, list[Any]]:
    return {
        scale: [p.tolist() if np.isfinite(p).all() else None for p in chart.places(points, log)]
        for scale, log in SCALES.items()
    }
