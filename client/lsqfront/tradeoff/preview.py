"""Reduced copies of a solution, which a front can afford to keep for every point."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from lsqfront.arrays import Array
from lsqfront.tradeoff.display import Display

IMAGE_SIDE = 256
LINE_SAMPLES = 4000


@dataclass(frozen=True)
class Detail:
    """What the report needs of a point, and its reduced preview cannot give."""

    window: Array
    """The display's window on x, at full resolution."""
    residual: Array | None
    """Data less x, reduced, where that needs no product with a matrix."""

    @property
    def nbytes(self) -> int:
        return self.window.nbytes + (0 if self.residual is None else self.residual.nbytes)


def preview(display: Display, x: Array) -> Array:
    """An image by block means (the middle slice of a volume), or lines by their envelope."""
    values = display.real(display.part(x))
    if display.kind != "image":
        return np.array(envelope(values))
    image = np.array(block_means(values, block_size(values.shape)))
    return image if image.shape[2] > 1 else image[..., 0]


def detail(display: Display, x: Array) -> Detail:
    values, residual = display.part(x), None
    if (samples := display.samples) is not None and display.kind == "image":
        # A mean would average the noise away, and the residual is mostly noise.
        down, across = block_size(values.shape)
        residual = display.real(samples[::down, ::across] - values[::down, ::across])
    elif samples is not None:
        residual = envelope(display.real(samples - values))
    elif display.targets is not None:
        times, wanted = display.targets
        residual = envelope(wanted - values[times])
    return Detail(np.array(values[display.window]), residual)


def needs_detail(display: Display) -> bool:
    if display.kind == "image":
        return display.is_complex or max(display.shape[:2]) > IMAGE_SIDE
    return display.shape[0] > LINE_SAMPLES


def block_size(shape: tuple[int, ...], side: int = IMAGE_SIDE) -> tuple[int, int]:
    """Square blocks, unless they would leave a long, thin image too few rows or columns."""
    down, across = (math.ceil(length / side) for length in shape[:2])
    if max(down, across) <= min(shape[:2]) // 16:
        down = across = max(down, across)
    return down, across


def block_means(image: Array, block: tuple[int, int]) -> Array:
    """Means do not alias, as every n-th pixel would. The last blocks may be smaller."""
    for axis, step in enumerate(block):
        if step > 1:
            lines = np.moveaxis(image, axis, 0)
            sums, counts = lines[::step].astype(float), np.ones(-(-len(lines) // step))
            for offset in range(1, step):
                more = lines[offset::step]
                sums[: len(more)] += more
                counts[: len(more)] += 1
            sums /= counts[:, None, None]
            image = np.moveaxis(sums, 0, axis)
    return image


def envelope(lines: Array, count: int = LINE_SAMPLES) -> Array:
    """The least and greatest of each run of samples, so that no spike or oscillation is lost.

    Each pair is in the order in which the run rises or falls. A run of gaps alone stays a gap.
    """
    if len(lines) <= count:
        return lines
    first, last = envelope_places(len(lines), count).reshape(-1, 2).T
    pairs = np.empty((count // 2, 2, lines.shape[1]))
    for column, line in enumerate(lines.T):
        ends = np.column_stack([np.fmin.reduceat(line, first), np.fmax.reduceat(line, first)])
        pairs[..., column] = np.where((line[first] > line[last])[:, None], ends[:, ::-1], ends)
    return pairs.reshape(count, -1)


def envelope_places(samples: int, count: int) -> Array:
    """The sample at which each of an envelope's `count` values is drawn."""
    if samples <= count:
        return np.arange(samples)
    edges = np.arange(count // 2 + 1) * samples // (count // 2)
    return np.column_stack([edges[:-1], edges[1:] - 1]).ravel()
