"""Series, paths and plain vectors, each with the data that they answer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lsqfront.arrays import Array
from lsqfront.errors import ProblemError
from lsqfront.tradeoff.chart import spread
from lsqfront.tradeoff.display import MAX_COLUMNS, Display
from lsqfront.tradeoff.preview import LINE_SAMPLES, envelope, envelope_places
from lsqfront.tradeoff.report.encoding import Store
from lsqfront.tradeoff.report.views import Kept, Layers, Panel, View

WHOLE_ENTRIES = (1 << 20) + 2
"""Lines of more samples in all are reduced even where they are sent whole."""
PATH_POINTS = 20_000
SCATTER_POINTS = 1500
NO_ZOOM_UP_TO = 150
FEW_ENTRIES = 40


class SeriesView(View):
    """x against its positions, with the data and the residual where those lie on the same axis."""

    def __init__(
        self, display: Display, store: Store, positions: Any, labels: Sequence[str] | None
    ) -> None:
        self._display, self._store, self._window = display, store, display.window[0]
        self._axis: dict[str, Any] = {}
        self._positions = self._checked_positions(positions)
        is_series = display.samples is not None
        across = "position" if positions is not None or display.positions is not None else None
        across = across or ("sample" if is_series else "step" if display.targets else "entry")
        self._labels = labels or ("" if self._axis else across, display.block or "x")
        self.shows_data = is_series or display.targets is not None
        self.columns, self.notes = _column_names(display), _column_notes(display)

    def panels(self) -> list[Panel]:
        count = self._display.shape[0]
        options = self._axis | {"dots": count <= FEW_ENTRIES and not self.shows_data}
        first, last = self._positions[[0, -1]].tolist()
        margin = (last - first) / min(max(2 * count, 4), 100) or 1.0
        options["range"] = [[first - margin, last + margin], None]
        title = "Data and answer" if self.shows_data else "Answer"
        whole = [Panel(title, ["data", "answer"], "whole", self._labels, options=options)]
        if self.shows_data:
            labels = self._labels[0], "data − answer"
            whole.append(Panel("Residual", ["residual"], "whole", labels, options=options))
        if count <= NO_ZOOM_UP_TO:
            return whole
        span = self._positions[[self._window.start, self._window.stop - 1]].tolist()
        zoom = {"range": [span, None]}
        return [*whole, replace(whole[0], title="Zoomed", group="zoom", options=options | zoom)]

    def data(self) -> Layers:
        display = self._display
        if display.samples is not None:
            return {"data": self._whole(display.real(display.samples), True)}
        if display.targets is not None:
            return {"data": self._at_targets(display.targets[1], True)}
        return {}

    def layers(self, kept: Kept) -> Layers:
        display, detail = self._display, kept.detail
        samples = None if display.samples is None else display.real(display.samples)
        residual = None
        if len(kept.values) == display.shape[0]:
            answer = self._whole(kept.values, kept.is_opening)
            if samples is not None:
                residual = self._whole(samples - kept.values, kept.is_opening)
        else:
            near = None if detail is None else display.real(detail.window)
            answer = self._reduced(kept.values, near)
            if samples is not None and detail is not None and detail.residual is not None:
                residual = self._reduced(detail.residual, samples[self._window] - near)
        if samples is None and (misses := _misses(display, kept)) is not None:
            residual = self._at_targets(misses, kept.is_opening)
        return {"answer": answer} | ({"residual": residual} if residual else {})

    def _checked_positions(self, given: Any) -> Array:
        display, count = self._display, self._display.shape[0]
        if given is None and display.block is None and len(display.problem.blocks) == count:
            blocks = display.problem.blocks
            given = sorted(blocks, key=lambda name: blocks[name].start)
        if given is None:
            return np.arange(float(count)) if display.positions is None else display.positions
        values = np.asarray(given)
        if values.shape != (count,):
            raise ProblemError(f"positions has shape {values.shape}, for {count} samples.")
        if values.dtype.kind == "O" and hasattr(values[0], "isoformat"):
            values = np.array([str(moment)[:26].partition("+")[0] for moment in values], "M8[us]")
        if values.dtype.kind in "OSU":
            self._axis = {"names": [str(name) for name in values]} if count <= FEW_ENTRIES else {}
            return np.arange(float(count))
        if values.dtype.kind == "M":
            self._axis = {"dates": True}
            values = (values - np.datetime64(0, "ms")) / np.timedelta64(1, "ms")
        if not (np.isfinite(values).all() and (np.diff(values) >= 0).all()):
            raise ProblemError("positions must be finite and in rising order.")
        return values.astype(float)

    def _whole(self, lines: Array, is_whole: bool) -> dict[str, Any]:
        return self._reduced(envelope(lines, _limit(lines, is_whole)), lines[self._window])

    def _reduced(self, lines: Array, near: Array | None) -> dict[str, Any]:
        """An envelope, with the samples of the window in place of its own there."""
        count, part = self._display.shape[0], self._window
        places, factor = envelope_places(count, len(lines)), count / len(lines)
        if near is not None and len(lines) < count:
            before, after = places < part.start, places >= part.stop
            places = np.r_[places[before], part, places[after]]
            lines = np.concatenate([lines[before], near, lines[after]])
        layer = _lines(self._store, self._positions[places], lines)
        return layer | {"reduced": factor, "windowed": near is not None}

    def _at_targets(self, values: Array, is_whole: bool) -> dict[str, Any]:
        assert self._display.targets is not None
        times, values = self._display.targets[0], envelope(values, _limit(values, is_whole))
        places = times[envelope_places(len(times), len(values))]
        return _lines(self._store, self._positions[places], values)


class PathView(View):
    """The first two coordinates of a motion, with its waypoints and its distance from each."""

    def __init__(self, display: Display, store: Store, labels: Sequence[str] | None) -> None:
        self._display, self._store, self._labels = display, store, labels or ("x", "y")
        self.shows_data = display.targets is not None
        if display.grid[1] > 2:
            self.notes = [f"The path shows the first 2 of {display.grid[1]} coordinates."]

    def panels(self) -> list[Panel]:
        path = Panel("Path", ["answer", "waypoints"], "path", self._labels, "plane")
        misses = Panel("Residual", ["residual"], "misses", ("step", "distance from the waypoint"))
        return [path, misses] if self.shows_data else [path]

    def data(self) -> Layers:
        if self._display.targets is None:
            return {}
        return {"waypoints": self._plane(envelope(self._display.targets[1]))}

    def layers(self, kept: Kept) -> Layers:
        count = PATH_POINTS if kept.is_opening else LINE_SAMPLES
        layers = {"answer": self._plane(envelope(kept.values, count))}
        if self._display.targets and (misses := _misses(self._display, kept)) is not None:
            times, distances = self._display.targets[0], np.sqrt(np.nansum(misses**2, axis=1))
            distances = envelope(distances[:, None])
            places = times[envelope_places(len(times), len(distances))]
            layers["residual"] = _lines(self._store, places, distances)
        return layers

    def _plane(self, points: Array) -> dict[str, Any]:
        return {"x": [self._store.numbers(points[:, 0])], "y": [self._store.numbers(points[:, 1])]}


class FitView(View):
    """For a general matrix: the data against the fitted values, and the residual by row."""

    def __init__(self, display: Display, store: Store) -> None:
        self._display, self._store = display, store

    def panels(self) -> list[Panel]:
        return [
            Panel("Data against fit", ["fit"], "fit", ("fitted value", "data"), "scatter"),
            Panel("Residual", ["misfit"], "rows", ("row", "data − fitted value")),
        ]

    def layers(self, kept: Kept) -> Layers:
        if kept.x is None:
            return {}
        display, numbers = self._display, self._store.numbers
        misfit, data = display.misfit(kept.x), display.readings[:, :MAX_COLUMNS]
        if np.iscomplexobj(misfit):  # Also where x is real, as under a Fourier transform.
            misfit, data = (np.hstack([values.real, values.imag]) for values in (misfit, data))
        across, up = [], []
        for readings, misses in zip(data.T, misfit.T, strict=True):
            # A sample of the rows, and every one of the worst.
            worst = np.argsort(-np.abs(misses))[: SCATTER_POINTS // 10]
            rows = np.union1d(spread(len(misses), SCATTER_POINTS), worst)
            across.append(numbers(readings[rows] - misses[rows]))
            up.append(numbers(readings[rows]))
        return {"fit": {"x": across, "y": up}, "misfit": _by_row(self._store, misfit, kept)}


class FunctionView(View):
    """The residuals of a nonlinear problem that is given as a Python function."""

    def __init__(self, store: Store, residuals: Any) -> None:
        self._store, self._residuals = store, residuals

    def panels(self) -> list[Panel]:
        return [Panel("Residual", ["misfit"], "rows", ("row", "residual"))]

    def layers(self, kept: Kept) -> Layers:
        if kept.x is None:
            return {}
        misfit = np.reshape(self._residuals(kept.x.reshape(1, -1)), (-1, 1))
        parts = misfit.view(misfit.real.dtype)  # A line each for the real and imaginary parts.
        return {"misfit": _by_row(self._store, parts, kept)}


def _by_row(store: Store, misfit: Array, kept: Kept) -> dict[str, Any]:
    lines = envelope(misfit, _limit(misfit, kept.is_opening))
    return _lines(store, envelope_places(len(misfit), len(lines)), lines)


def _lines(store: Store, positions: Array, lines: Array) -> dict[str, Any]:
    across = store.numbers(positions.astype(float), exact=True)
    return {"x": [across], "y": [store.numbers(line) for line in lines.T]}


def _limit(lines: Array, is_whole: bool) -> int:
    return WHOLE_ENTRIES // lines.shape[1] // 2 * 2 if is_whole else LINE_SAMPLES


def _misses(display: Display, kept: Kept) -> Array | None:
    if display.targets is None:
        return None
    if len(kept.values) < display.shape[0]:
        return None if kept.detail is None else kept.detail.residual
    times, wanted = display.targets
    return np.asarray(wanted - kept.values[times])


def _column_names(display: Display) -> list[str]:
    count = display.shape[1]
    names = [f"{display.block or 'x'}[:, {column}]" for column in range(count)]
    if not display.is_complex:
        return names if count > 1 else []
    parts = ("real part", "imaginary part")
    return [f"{name}, {part}" if count > 1 else part for part in parts for name in names]


def _column_notes(display: Display) -> list[str]:
    total = display.columns or int(np.prod(display.grid[1:]))
    return [f"Shown are the first {MAX_COLUMNS} of {total} columns."] * (total > MAX_COLUMNS)
