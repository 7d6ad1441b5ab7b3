"""Images: the answer beside its data and its residual, whole and close up."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from lsqfront import ops
from lsqfront.arrays import Array
from lsqfront.tradeoff.display import Display
from lsqfront.tradeoff.preview import IMAGE_SIDE, block_means, block_size
from lsqfront.tradeoff.report.encoding import Shades, Store
from lsqfront.tradeoff.report.views import Kept, Layers, Panel, View

WHOLE_ENTRIES = 1 << 22
"""An image of more pixels times channels is reduced even where it is sent whole."""
NO_ZOOM_UP_TO = 64
MAX_ASPECT = 5
"""A thinner image is stretched to fill its panel."""
MAX_CROSSINGS = 1e8
"""Tracing more rays than this through their cells would take gigabytes."""
PIXELS = ("column", "row")


class ImageView(View):
    """The answer, with the data and the residual where those are images too."""

    def __init__(self, display: Display, store: Store, typical: Kept | None) -> None:
        self._display, self._store, self._window = display, store, display.window
        self._scan = _scan_layout(display)
        self._data = self._data_image()
        answer = [] if typical is None else [typical.values]
        self._shades = {"answer": Shades.spanning(*answer)}
        if self._data is not None:
            self._shades["data"] = Shades.spanning(self._data)
            is_alike = display.samples is not None or _comparable(list(self._shades.values()))
            if self._scan is None and is_alike:
                self._shades = dict.fromkeys(self._shades, Shades.spanning(self._data, *answer))
            self._shades["residual"] = self._residual_shades(typical)
        self.notes = list(self._notes())

    @property
    def shows_data(self) -> bool:
        return self._data is not None

    def panels(self) -> list[Panel]:
        names = ["data", "answer", "residual"] if self.shows_data else ["answer"]
        whole = [self._panel(name) for name in names]
        if max(self._display.shape[:2]) <= NO_ZOOM_UP_TO:
            return whole
        rows, columns = ([part.start - 0.5, part.stop - 0.5] for part in self._window)
        zoom = {"range": [columns, rows[::-1]], "legend": None}
        return whole + [
            replace(p, title=f"{p.title}, zoomed", group="zoom", options=p.options | zoom)
            for p in whole
            if p.group == "whole"
        ]

    def data(self) -> Layers:
        return {} if self._data is None else {"data": self._tiles("data", self._data, True)}

    def layers(self, kept: Kept) -> Layers:
        display, layers = self._display, {}
        if kept.values.shape == display.shape:
            layers["answer"] = self._tiles("answer", kept.values, kept.is_opening)
        else:
            near = None if kept.detail is None else display.real(kept.detail.window)
            layers["answer"] = self._reduced("answer", kept.values, near)
        if (residual := self._residual(kept)) is not None:
            layers["residual"] = self._tiles("residual", residual, kept.is_opening)
        elif kept.detail is not None and kept.detail.residual is not None:
            assert display.samples is not None
            near = display.real(display.samples[self._window] - kept.detail.window)
            layers["residual"] = self._reduced("residual", kept.detail.residual, near)
        elif kept.detail is not None and (tile := self._blurred_window(kept.detail.window)):
            layers["residual"] = [tile]
        return layers

    def _blurred_window(self, near: Array) -> dict[str, Any] | None:
        """The residual of a blur in that part of the window whose neighbours are all within it."""
        blur = None if self._display.fit is None else self._display.fit.A
        if not isinstance(blur, ops.Convolution) or self._data is None or near.dtype.kind == "c":
            return None
        margins = [length // 2 for length in blur.kernel.shape]
        if len(margins) != 2 or 4 * max(margins) > min(near.shape[:2]):
            return None
        inside = tuple(slice(m, n - m) for m, n in zip(margins, near.shape[:2], strict=True))
        local = ops.Convolution(near.shape[:2], blur.kernel)
        planes = [local.apply(plane.ravel()) for plane in np.moveaxis(near, 2, 0)]
        residual = self._data[self._window] - np.column_stack(planes).reshape(near.shape)
        top, left = (part.start + m for part, m in zip(self._window, margins, strict=True))
        tile = self._tile("residual", residual[inside], (1, 1))
        return tile | {"y0": top, "x0": left, "partial": True}

    def _data_image(self) -> Array | None:
        display = self._display
        if self._scan is not None:
            return self._as_image(display.readings)
        return None if display.data_image is None else display.real(display.data_image)

    def _as_image(self, rows: Array) -> Array:
        display = self._display
        if self._scan is not None:
            return display.real(rows[:, :1].reshape(len(self._scan), -1, 1))
        return display.real(display.part(rows))

    def _residual(self, kept: Kept) -> Array | None:
        display = self._display
        if (samples := display.samples) is not None:
            if kept.x is not None:
                return display.real(samples - display.part(kept.x))
            is_exact = kept.values.shape == samples.shape and not display.is_complex
            return samples - kept.values if is_exact else None
        if kept.x is None or not self.shows_data or not can_multiply(display):
            return None
        return self._as_image(display.misfit(kept.x))

    def _residual_shades(self, typical: Kept | None) -> Shades:
        """One scale for all weights, so that moving the slider shows the residual grow."""
        data = self._shades["data"]
        residual = None if typical is None else self._residual(typical)
        limit = 0.0 if residual is None else Shades.spanning(np.abs(residual)).high
        if not 1e-3 < limit / (data.high - data.low) < 10:
            limit = (data.high - data.low) / 5
        if self._display.is_complex:
            return Shades(0.0, limit, "Reds")
        return Shades(-limit, limit, "RdBu_r")

    def _panel(self, name: str) -> Panel:
        height, width = self._display.shape[:2]
        is_thin = max(height, width) > MAX_ASPECT * min(height, width)
        options = {"legend": self._shades[name].legend(), "equal": not is_thin}
        if self._scan is None or name == "answer":
            options["range"] = [[-0.5, width - 0.5], [height - 0.5, -0.5]]
            return Panel(name.capitalize(), [name], "whole", PIXELS, "image", options)
        assert self._data is not None
        (views, detectors), (first, step, label) = self._data.shape[:2], _angle_axis(self._scan)
        angles = [first + (views - 0.5) * step, first - step / 2]
        options |= {"range": [[-0.5, detectors - 0.5], angles], "equal": False}
        title = "Data (sinogram)" if name == "data" else "Residual (sinogram)"
        return Panel(title, [name], "scan", ("detector", label), "image", options)

    def _tiles(self, name: str, image: Array, is_whole: bool) -> list[dict[str, Any]]:
        side = math.isqrt(WHOLE_ENTRIES // image.shape[2]) if is_whole else IMAGE_SIDE
        fits = image.size <= WHOLE_ENTRIES and is_whole
        down, across = block = (1, 1) if fits else block_size(image.shape, side)
        # A mean would close gaps, and average a residual's noise away.
        small = block_means(image, block) if name == "answer" else image[::down, ::across]
        if self._scan is not None and name != "answer":
            tile, (first, step, _) = self._tile(name, small, block), _angle_axis(self._scan)
            return [tile | {"y0": first + tile["y0"] * step, "dy": down * step}]
        return self._reduced(name, small, image[self._window], block)

    def _reduced(
        self, name: str, small: Array, near: Array | None, block: tuple[int, int] | None = None
    ) -> list[dict[str, Any]]:
        block = block or block_size(self._display.shape)
        tiles = [self._tile(name, small, block)]
        if near is not None and block != (1, 1):
            corner = {"y0": self._window[0].start, "x0": self._window[1].start}
            tiles.append(self._tile(name, near, (1, 1)) | corner)
        return tiles

    def _tile(self, name: str, image: Array, block: tuple[int, int]) -> dict[str, Any]:
        if name == "residual" and image.shape[2] > 1:
            known = (~np.isnan(image)).sum(axis=2, keepdims=True)
            image = np.nansum(image, axis=2, keepdims=True) / np.where(known, known, np.nan)
        down, across = block
        return {
            "stored": self._store.add(self._shades[name].png(image)),
            "reduced": max(block),
            "x0": (across - 1) / 2,
            "dx": across,
            "y0": (down - 1) / 2,
            "dy": down,
        }

    def _notes(self) -> list[str]:
        display, notes = self._display, []
        if display.slice:
            indices = ", ".join(map(str, display.slice))
            notes.append(f"The pictures show the slice [{indices}, :, :] of {display.grid}.")
        if display.is_complex:
            notes.append("Complex values are shown by their magnitude.")
        if (display.columns or 1) > display.shape[2]:
            notes.append(f"Shown are the first {display.shape[2]} of {display.columns} channels.")
        if display.shape[2] > 1 and self.shows_data:
            notes.append("The residual is the mean over the channels.")
        if self._data is not None and np.isnan(self._data).all(axis=2).any():
            notes.append("Gaps are violet in the data, and grey in the residual.")
        return notes


def can_multiply(display: Display) -> bool:
    assert display.fit is not None
    return not isinstance(display.fit.A, ops.Rays) or display.fit.A.entries <= MAX_CROSSINGS


def _comparable(scales: list[Shades]) -> bool:
    """Whether one grey scale serves for all. A blur need not keep the units."""
    joint = max(scale.high for scale in scales) - min(scale.low for scale in scales)
    return joint < 3 * min(scale.high - scale.low for scale in scales)


def _scan_layout(display: Display) -> Array | None:
    """The angle of each view in degrees, if the data are views of equally many parallel rays."""
    rays = None if display.fit is None else display.fit.A
    if not isinstance(rays, ops.Rays) or len(rays.grid) != 2:
        return None
    down, across = (rays.ends - rays.starts).T
    angles = np.unwrap(np.degrees(np.arctan2(across, down)), period=360)
    turns = np.flatnonzero(np.abs(np.diff(angles)) > 1e-7) + 1
    detectors = int(np.gcd.reduce([*turns, len(angles)]))
    return np.asarray(angles[::detectors]) if detectors > 1 else None


def _angle_axis(angles: Array) -> tuple[float, float, str]:
    """The first value, the step and the name of a sinogram's axis of views."""
    steps = np.diff(angles)
    if len(steps) and steps[0] > 0 and np.allclose(steps, steps.mean(), rtol=1e-2):
        return round(float(angles[0]), 9), float(steps.mean()), "angle (degrees)"
    return 0.0, 1.0, "view"
