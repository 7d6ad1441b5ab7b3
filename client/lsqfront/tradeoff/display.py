"""What there is to draw of a problem: which part of x, and which data belong beside it."""

from __future__ import annotations

from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lsqfront import ops
from lsqfront.arrays import Array
from lsqfront.parts import Term
from lsqfront.problem import Problem
from lsqfront.requests import AnyProblem

Kind: TypeAlias = Literal["image", "path", "lines"]

MAX_COLUMNS = 8
WINDOW_SIDE = 128
WINDOW_SAMPLES = 500
CELL = 8
"""Means over this many pixels a side show an image's edges, and little of its noise."""


class Display:
    """The part of x that is drawn is an image, (rows, columns, channels), or lines as columns."""

    def __init__(self, problem: AnyProblem) -> None:
        self.problem = problem
        self.is_complex = isinstance(problem, Problem) and problem.is_complex
        self.columns = problem.columns if isinstance(problem, Problem) else None
        """The number of right-hand sides."""
        self.block: str | None = None
        self.kind: Kind = "lines"
        self.grid = problem.shape or (problem.size,)
        arrays = {name: block.shape for name, block in problem.blocks.items() if block.shape}
        if len(self.grid) >= 2:
            self.kind = "image"
        elif arrays and not self.columns:
            self.block = "position" if "position" in arrays else next(iter(arrays))
            self.grid = arrays[self.block]
            if self.block == "position" and len(self.grid) == 2 and self.grid[1] >= 2:
                self.kind = "path"
            elif len(self.grid) >= 2 and min(self.grid[-2:]) > MAX_COLUMNS:
                self.kind = "lines" if is_motion(problem) else "image"
        if len(self.grid) > 2 and any(isinstance(t.A, ops.Channels) for t in self._terms):
            self.grid, self.columns = self.grid[:-1], self.grid[-1] * (self.columns or 1)
        self.slice = tuple(side // 2 for side in self.grid[:-2])
        """Of a volume: the indices of the slice that is drawn."""
        self.shape = self.part(np.broadcast_to(0.0, problem.x_shape)).shape

    def part(self, x: Array) -> Array:
        """The entries that are drawn, of x or of anything in its layout."""
        values = x if self.block is None else self.problem.blocks[self.block].of(x)
        if self.kind != "image":
            return values.reshape(self.grid[0], -1)[:, :MAX_COLUMNS]
        channels = 3 if self.columns in (3, 4) else 1
        return values.reshape(*self.grid, -1)[self.slice][..., :channels]

    def real(self, values: Array) -> Array:
        """Complex images are drawn by magnitude, and lines as real then imaginary parts."""
        if not self.is_complex:
            return values
        return np.abs(values) if self.kind == "image" else np.hstack([values.real, values.imag])

    @cached_property
    def fit(self) -> Term | None:
        """The term that holds the data: the first with a target that is not zero."""
        if not isinstance(self.problem, Problem):
            return None
        return next((t for t in self._terms if t.b is not None and t.b.any()), None)

    @cached_property
    def readings(self) -> Array:
        """The targets of `fit`, a column for each right-hand side, with NaN at the gaps."""
        assert self.fit is not None and isinstance(self.problem, Problem)
        values = self.fit.b.reshape(len(self.fit.b), -1)
        if self.fit.row_weights is not None:
            values = np.where(self.fit.row_weights[:, None] > 0, values, np.nan)
        return np.broadcast_to(values, (len(values), self.problem.columns or 1))

    @cached_property
    def samples(self) -> Array | None:
        """The data in the layout of `part`, where each is a reading of one entry of x."""
        if self.fit is None:
            return None
        if isinstance(self.fit.A, ops.Identity):
            return self.part(self.readings)
        if (entries := _selected_entries(self.fit.A)) is None:
            return None
        placed = np.full((self.problem.size, self.readings.shape[1]), np.nan, self.readings.dtype)
        placed[entries] = self.readings
        return self.part(placed)

    @cached_property
    def data_image(self) -> Array | None:
        """The data in the layout of `part`, where they lie on x's grid, as those of a blur do."""
        if self.samples is not None or self.fit is None or self.block is not None:
            return self.samples
        rows, columns = self.fit.A.shape
        is_blur = rows == columns and not isinstance(self.fit.A, ops.Rays)
        return self.part(self.readings) if is_blur else None

    @cached_property
    def window(self) -> tuple[slice, ...]:
        """Where the zoom starts: on an image's strongest edges, and otherwise in the middle."""
        if self.kind == "image":
            sides = self.shape[:2]
            lengths = [min(side, WINDOW_SIDE, max(max(sides) // 2, 1)) for side in sides]
        else:
            sides = self.shape[:1]
            lengths = [min(sides[0], WINDOW_SAMPLES, max(sides[0] // 8, 50))]
        starts = [(side - length) // 2 for side, length in zip(sides, lengths, strict=True)]
        if self.kind == "image" and min(lengths) == WINDOW_SIDE and self.data_image is not None:
            starts = _strongest_edges(self.real(self.data_image)[..., 0])
        return tuple(slice(start, start + n) for start, n in zip(starts, lengths, strict=True))

    @cached_property
    def targets(self) -> tuple[Array, Array] | None:
        """The times and values at which a motion is asked to be, with NaN where it is free."""
        if not isinstance(self.problem, Problem) or self.block is None or self.kind == "image":
            return None
        parts = [(term.A, term.b) for term in self._terms]
        parts += [(c.C, c.d) for name, c in self.problem.equalities.items() if name != "start"]
        times, values = [], []
        for output, wanted in parts:
            if not isinstance(output, ops.Outputs) or wanted is None:
                continue
            entries = _selected_entries(ops.Matrix(output.C)) if output.C.ndim == 2 else None
            if output.source == "state" and entries is not None:
                placed = np.full((output.count, output.C.shape[1]), np.nan)
                placed[:, entries] = wanted.reshape(output.count, -1)
                times.append(np.arange(output.count) if output.times is None else output.times)
                values.append(placed[:, : self.shape[1]])
        if not times:
            return None
        order = np.argsort(np.concatenate(times), kind="stable")
        return np.concatenate(times)[order], np.concatenate(values)[order]

    @property
    def positions(self) -> Array | None:
        """Where the samples of a series lie, if the problem says."""
        operators = (term.A for term in self._terms)
        spaced = (A.positions for A in operators if isinstance(A, ops.Differences))
        return next((p for p in spaced if p is not None and len(p) == self.shape[0]), None)

    def misfit(self, x: Array) -> Array:
        """b − Ax for the first columns of `readings`."""
        assert self.fit is not None
        columns = x.reshape(self.problem.size, -1)[:, :MAX_COLUMNS].T
        fitted = np.column_stack([self.fit.A.apply(np.ascontiguousarray(c)) for c in columns])
        return np.asarray(self.readings[:, :MAX_COLUMNS] - fitted)

    @property
    def _terms(self) -> list[Term]:
        return list(self.problem.terms.values())


def is_motion(problem: AnyProblem) -> bool:
    return any(isinstance(part.operator, ops.Dynamics) for part in problem.constraints.values())


def _strongest_edges(image: Array) -> list[int]:
    """The corner of the window in which neighbouring cells differ most."""
    down, across = (side // CELL for side in image.shape)
    cells = image[: down * CELL, : across * CELL].reshape(down, CELL, across, CELL)
    known = ~np.isnan(cells)
    counts = known.sum(axis=1).sum(axis=2)
    means = cells.sum(axis=1, where=known).sum(axis=2) / np.where(counts, counts, np.nan)
    edges = np.nan_to_num(np.hypot(*np.gradient(means)))
    for axis in range(2):
        edges = sliding_window_view(edges, WINDOW_SIDE // CELL, axis).sum(axis=-1)
    return [CELL * int(index) for index in np.unravel_index(edges.argmax(), edges.shape)]


def _selected_entries(operator: ops.Operator) -> Array | None:
    """The entry of x that each row picks, if the rows are distinct rows of the identity."""
    if not isinstance(operator, ops.Matrix | ops.Diagonal):
        return None
    rows = operator.shape[0]
    values = operator.values
    if (np.count_nonzero(values) if isinstance(values, np.ndarray) else values.nnz) != rows:
        return None
    matrix = operator.to_sparse()
    if (matrix.data != 1).any() or (np.diff(matrix.indptr) != 1).any():
        return None
    return np.asarray(matrix.indices) if np.bincount(matrix.indices).max() == 1 else None
