"""One self-contained page for exploring a front, drawn by Plotly."""

from __future__ import annotations

import base64
import html
import io
from importlib.resources import files
from string import Template
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.image import imsave
from plotly.io.json import to_json_plotly
from plotly.offline import get_plotlyjs

from lsqfront.arrays import Array
from lsqfront.output import atomic_path
from lsqfront.tradeoff.curve import rest_cost
from lsqfront.tradeoff.plot import axis_labels
from lsqfront.tradeoff.preview import preview_kind

if TYPE_CHECKING:
    from lsqfront.tradeoff.front import FilePath, Front


def write_report(front: Front, path: FilePath) -> None:
    term = front.swept[0]
    knee = front.knee
    points = [
        {
            "across": point.costs[term] if point.status.ok else None,
            "up": rest_cost(point, term) if point.status.ok else None,
            "limit": point.weights[term] in (0, np.inf),
            "rows": [
                [name, f"{weight:.6g}", f"{point.costs[name]:.6g}"]
                for name, weight in point.weights.items()
            ],
            "verdict": f"{point.status.name} by {point.method}, error {point.error:.1e}",
            "view": view,
        }
        for point, view in zip(front.points, _views(front), strict=True)
    ]
    data = {
        "summary": front.summary(),
        # Plotly reads tags in its labels, so they are escaped; the rest goes in as text nodes.
        "labels": [html.escape(label, quote=False) for label in axis_labels(front)],
        "kind": preview_kind(front.problem),
        "joined": len(front.swept) == 1,
        "knee": None if knee is None else front.points.index(knee),
        "points": points,
    }
    template = Template(files(__package__).joinpath("report.html").read_text(encoding="utf-8"))
    page = template.substitute(plotly=get_plotlyjs(), data=to_json_plotly(data))
    with atomic_path(path) as scratch:
        scratch.write_text(page, encoding="utf-8")


def _views(front: Front) -> list[Any]:
    present = [likeness for likeness in front.previews if likeness is not None]
    if not present or preview_kind(front.problem) != "image":
        return [None if lines is None else lines.T.tolist() for lines in front.previews]
    # One grey scale for all, from typical ranges, so that a wild end point does not flatten it.
    low, high = np.median([(image.min(), image.max()) for image in present], axis=0)
    return [
        None if image is None else _png((image - low) / (high - low or 1))
        for image in front.previews
    ]


def _png(image: Array) -> str:
    if image.ndim == 3:
        image = image[..., :3] if image.shape[2] >= 3 else image[..., 0]
    picture = io.BytesIO()
    imsave(picture, np.clip(np.nan_to_num(image), 0, 1), vmin=0, vmax=1, cmap="gray", format="png")
    return "data:image/png;base64," + base64.b64encode(picture.getvalue()).decode()
