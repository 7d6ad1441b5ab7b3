"""Small likenesses of a solution, which a front can afford to keep for every point."""

from __future__ import annotations

import math
from typing import Literal, TypeAlias

import numpy as np

from lsqfront.arrays import Array
from lsqfront.requests import AnyProblem
from lsqfront.solution import Solution

Kind: TypeAlias = Literal["image", "path", "signal"]

IMAGE_SIDE = 256
LINE_SAMPLES = 1000
MAX_LINES = 8


def preview_kind(problem: AnyProblem) -> Kind:
    if len(problem.shape or ()) >= 2:
        return "image"
    position = problem.blocks.get("position")
    planar = position is not None and len(position.shape) == 2 and position.shape[1] >= 2
    return "path" if planar else "signal"


def preview(problem: AnyProblem, point: Solution) -> Array | None:
    """An image (the middle slice of a volume), or lines as columns, thinned to a fixed size."""
    if point.x is None:
        return None
    if preview_kind(problem) == "image":
        grid = problem.shape or ()
        values = point.x[tuple(side // 2 for side in grid[:-2])]
        down, across = (math.ceil(side / IMAGE_SIDE) for side in grid[-2:])
        if max(down, across) <= min(grid[-2:]) // 16:
            down = across = max(down, across)
        values = values[::down, ::across]
    else:
        series = [name for name, block in problem.blocks.items() if block.shape]
        name = "position" if "position" in series else next(iter(series), None)
        values = point.x if name is None else point[name]
        values = values.reshape(len(values), -1)[:, :MAX_LINES]
        if len(values) > LINE_SAMPLES:
            values = values[np.linspace(0, len(values) - 1, LINE_SAMPLES).round().astype(int)]
    return np.array(np.abs(values) if values.dtype.kind == "c" else values)
