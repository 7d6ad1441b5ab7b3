"""A phantom of discs, whose projections are known in closed form."""

import numpy as np

DISCS = [(0.04, -0.07, 0.85, 1), (0.4, 0.2, 0.2, 1), (-0.3, 0.3, 0.12, -0.7), (0.1, -0.4, 0.1, 2)]
"""Right of the axis, above it, radius and density. Lengths are shares of the phantom's radius."""


def projections(radius, degrees, detectors, center):
    """Of a phantom whose density falls with its radius, so that line integrals are about 2."""
    turn, offsets = np.radians(degrees)[:, None], (np.arange(detectors) - center) / radius
    total = 0
    for x, y, r, density in DISCS:
        miss = offsets - x * np.cos(turn) - y * np.sin(turn)
        total = total + 2 * density * np.sqrt(np.maximum(r**2 - miss**2, 0))
    return total


def picture(radius, size, pixel=1):
    """The attenuation over one detector's width, in pixels that are `pixel` detectors wide."""
    down, right = ((np.mgrid[: 3 * size, : 3 * size] - 1) / 3 - size // 2) * pixel / radius
    fine = sum(density * (np.hypot(right - x, -down - y) < r) for x, y, r, density in DISCS)
    return fine.reshape(size, 3, size, 3).mean(axis=(1, 3)) / radius
