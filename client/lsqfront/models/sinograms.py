"""What a parallel-beam sinogram tells of its own scan. Rows are angles, and NaN is a gap."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import scipy

from lsqfront.arrays import Array, as_finite_real, as_real
from lsqfront.errors import ProblemError

AIR = 0.05
"""Below this share of the thickest part, a detector is taken to see past the sample."""
WIDEST_SEAM = 13.0
"""In degrees. Projections further from opposite are too unlike to be matched."""
MOST_PAIRS = 90
LEAST_WEIGHT = 0.15
"""For each view. Less brings out moiré, since a sample is not made of squares, and is slow."""
HEAVIEST = 9.0
"""The most that the noise's variance is taken to exceed the one that its median implies."""


class Estimate(NamedTuple):
    center: float
    error: float


UNKNOWN = Estimate(math.nan, math.inf)


def rotation_axis(sinogram: Any, degrees: Any) -> float:
    """The detector that faces the axis of rotation: the `center` of `tomography`.

    It comes from the path of the centre of mass if the sample stays in view, and otherwise from
    matching opposite projections. Raises `ProblemError` if neither fixes it to about a detector.
    """
    readings, angles = as_sinogram(sinogram, degrees)
    first, readings = trimmed(readings)
    is_seen = np.isfinite(readings).mean(axis=1) > 0.5
    readings, angles = filled(readings[is_seen]), angles[is_seen]
    allowed = max(0.7, readings.shape[1] / 800)
    if len(angles) > 3 and readings.shape[1] > 8 and np.ptp(readings) > 0:
        if is_in_view(readings) and (found := centre_of_mass(readings, angles)).error < allowed:
            return first + found.center
        if (found := _mirror_axis(readings, angles)).error < allowed:
            return first + found.center
    raise ProblemError(
        "The sinogram does not tell where the axis of rotation is: its centre of mass and its "
        "opposite projections fix no one place. Check the angles, or give the center."
    )


def as_sinogram(sinogram: Any, degrees: Any) -> tuple[Array, Array]:
    readings, angles = as_real(sinogram, "The sinogram"), as_finite_real(degrees, "degrees")
    if readings.ndim != 2 or readings.size == 0 or angles.shape != readings.shape[:1]:
        raise ProblemError(
            f"The sinogram has shape {readings.shape} and degrees has shape {angles.shape}; give "
            "one row of readings for each angle (transpose a sinogram from scikit-image)."
        )
    return readings, angles


def trimmed(sinogram: Array) -> tuple[int, Array]:
    """The first detector that has a reading, and the sinogram from there to the last such."""
    is_read = np.isfinite(sinogram).any(axis=0)
    first = int(is_read.argmax())
    return first, sinogram[:, first : len(is_read) - is_read[::-1].argmax()]


def filled(sinogram: Array) -> Array:
    """With gaps bridged along the detector, and without the rows that are all gap."""
    rows = []
    for row, known in zip(sinogram, np.isfinite(sinogram), strict=True):
        if known.any():
            rows.append(np.interp(np.arange(len(row)), np.flatnonzero(known), row[known]))
    return np.reshape(rows, (-1, sinogram.shape[1]))


def noise(sinogram: Array) -> float:
    """The noise's standard deviation, from second differences along both axes. No gaps."""
    rough = np.diff(np.diff(sinogram, 2, axis=0), 2, axis=1)
    return float(np.median(np.abs(rough))) / (6 * 0.6745) if rough.size else 0.0


def is_in_view(sinogram: Array) -> bool:
    """Whether both ends of the detector see only air, at every angle. No gaps."""
    ends = air_levels(sinogram)
    span = max(len(sinogram) // 20, 1)
    steady = scipy.ndimage.uniform_filter1d(ends, span, axis=0)
    scatter = 4 * noise(sinogram) / math.sqrt(span * _end_width(sinogram))
    return bool(np.abs(steady).max() <= AIR * sinogram.mean(axis=0).max() + scatter)


def centre_of_mass(sinogram: Array, degrees: Array) -> Estimate:
    """The middle of the sinusoid on which the projections' centre of mass moves. No gaps."""
    # A flat field that has drifted leaves a level in the air, which would draw the centre inwards.
    mass = sinogram - air_levels(sinogram).mean()
    positions, radians = np.arange(mass.shape[1]), np.radians(degrees)
    waves = np.stack([np.ones_like(radians), np.cos(radians), np.sin(radians)], axis=1)
    design, moments = waves * mass.sum(axis=1, keepdims=True), mass @ positions
    fit, squares, rank, _ = np.linalg.lstsq(design, moments)
    if rank < 3 or not squares.size:
        return UNKNOWN
    gains = np.linalg.pinv(design)[0]
    # Wrong angles leave a smooth residual, which does not average out as noise does.
    residual = moments - design @ fit
    ordered = residual[np.argsort(degrees)]
    white = np.mean(np.diff(ordered) ** 2) / 2
    smooth = max(np.mean(residual**2) - white * (1 + 3 / math.sqrt(len(gains))), 0)
    return Estimate(float(fit[0]), math.sqrt(gains @ gains * (white + smooth * len(gains) / 4)))


def turns_fully(sinogram: Array) -> bool:
    """Whether evenly spaced rows follow a full turn far better than half of one."""
    is_seen = np.isfinite(sinogram).any(axis=1)
    readings, shares = filled(sinogram), np.flatnonzero(is_seen) / len(sinogram)
    half, full = (centre_of_mass(readings, shares * turn).error for turn in (180, 360))
    return half > max(8 * full, 0.1) and is_in_view(readings)


def smoothing_weight(sinogram: Array) -> float:
    """The weight of `smooth` with the least expected error in the image. Sort rows by angle.

    With N views of a half turn, the reconstruction passes f cycles a pixel with the gain
    1 / (1 + 4π³f³·weight / N). By the Fourier slice theorem the rows have the image's own spectrum.
    So the loss of detail and the noise let through are both known, and no solve is needed.
    """
    # Gaps are bridged from view to view where they can be, which keeps the noise in a row white.
    sinogram = trimmed(sinogram)[1].copy()
    sinogram[:, np.isfinite(sinogram).any(axis=0)] = filled(sinogram.T).T
    sinogram = filled(sinogram)
    views, width = sinogram.shape
    f = np.fft.rfftfreq(width)
    window = scipy.signal.windows.tukey(width, 0.25)
    centred = sinogram - air_levels(sinogram).mean()
    power = (np.abs(np.fft.rfft(centred * window)) ** 2).mean(axis=0) / (window @ window)
    variance, stripes = _noise_variances(sinogram, power[f >= 0.25].mean())
    # A ring of the spectrum has πf·width independent samples, among which the views are shared.
    passed = variance * np.minimum(np.pi * f * width / views, 1)
    weights = views * np.geomspace(LEAST_WEIGHT, 1e3, 60)
    gains = 1 / (1 + 4 * (np.pi * f) ** 3 * weights[:, None] / views)
    errors = ((1 - gains) ** 2 * (power - variance - stripes) + gains**2 * (passed + stripes)) @ f
    return float(f"{weights[errors.argmin()]:.2g}")


def _noise_variances(sinogram: Array, finest: float) -> tuple[float, float]:
    """Of the noise that is new in each view, and of the flat field's, which all views share.

    `finest` is the rows' mean power in the upper half of their spectrum. No gaps.
    """
    if min(sinogram.shape) < 5:
        return 0.0, 0.0
    # Noise is far stronger behind the thick parts, which a median misses. A mean square also
    # counts the sharp edges of a clean scan, so it is held to a multiple of the median.
    rough = np.diff(np.diff(sinogram, 2, axis=0), 2, axis=1) / 6
    variance = min(np.mean(rough**2), HEAVIEST * noise(sinogram) ** 2)
    # Fourth differences leave little of the sample, and 70 times the variance of white noise.
    shared = (np.median(np.abs(np.diff(sinogram.mean(axis=0), 4))) / 0.6745) ** 2 / 70
    total = variance + max(shared - variance / len(sinogram), 0)
    # Noise that is missed would pass for detail. So fine power within these estimates' own
    # error, about 30%, is noise too.
    return variance, np.clip(finest, total, 1.3 * total) - variance


def _end_width(sinogram: Array) -> int:
    return max(sinogram.shape[1] // 50, 1)


def air_levels(sinogram: Array) -> Array:
    """For each view, the mean reading at either end of the detector."""
    width = _end_width(sinogram)
    return np.stack([sinogram[:, :width].mean(axis=1), sinogram[:, -width:].mean(axis=1)], axis=1)


def _mirror_axis(sinogram: Array, degrees: Array) -> Estimate:
    """The place about which projections half a turn apart are mirror images."""
    angles, gap = _opposed_angles(degrees)
    if not angles.size:
        return UNKNOWN
    clean = scipy.ndimage.median_filter(sinogram, (1, 3), mode="nearest")
    front, back = (np.array([_at(clean, degrees, a + turn) for a in angles]) for turn in (0, 180))
    # A full turn may have its axis near one end, to see twice as wide.
    overlap = max(int(sinogram.shape[1] * (0.06 if len(angles) > 8 else 0.4)), 4)
    blurs = 2.0 ** np.arange(max(math.log2(overlap / 8), 1))
    best = min((_matched(front, back, blur, overlap) for blur in blurs), key=lambda e: e.error)
    # Detail at the rim moves across the gap, and on phantoms about 7% of that shifts the match.
    drift = 0.07 * math.radians(gap) * sinogram.shape[1] / 2 / math.sqrt(len(angles))
    return Estimate(float(best.center), math.hypot(best.error, drift))


def _opposed_angles(degrees: Array) -> tuple[Array, float]:
    """Angles near which the scan looks from both sides, and the least gap between such views.

    A half turn has only its seam.
    """
    both = np.r_[degrees, degrees + 180] % 360
    order = np.argsort(both, kind="stable")
    gaps, is_mirrored = np.diff(both[order], append=both.min() + 360), order >= len(degrees)
    meets = (is_mirrored != np.roll(is_mirrored, -1)) & (gaps <= WIDEST_SEAM)
    angles = np.unique(np.round((both[order] + gaps / 2)[meets], 6) % 180)
    return angles[:: len(angles) // MOST_PAIRS + 1], gaps[meets].min(initial=WIDEST_SEAM)


def _at(sinogram: Array, degrees: Array, angle: float) -> Array:
    """The projection at any angle, by a straight line through those nearest to it."""
    offsets = (degrees - angle + 180) % 360 - 180
    near = np.argsort(np.abs(offsets))[: max(np.count_nonzero(np.abs(offsets) < 4), 2)]
    line = np.stack([np.ones(len(near)), offsets[near]], axis=1)
    return np.asarray(np.linalg.pinv(line)[0] @ sinogram[near])


def _matched(front: Array, back: Array, blur: float, least_overlap: int) -> Estimate:
    """Compares the blurred rows where they overlap, for an axis at every half detector."""
    pair = scipy.ndimage.gaussian_filter1d(np.stack([front, back]), blur, mode="nearest")
    pair -= pair.mean()

    def overlapped(left: Array, right: Array) -> Array:
        return np.asarray(scipy.signal.fftconvolve(left, right, axes=-1))

    ones = np.ones_like(front[:1])
    counts, squares = overlapped(ones, ones)[0], overlapped((pair**2).sum(axis=0), ones).sum(axis=0)
    misfit = np.maximum(squares - 2 * overlapped(*pair).sum(axis=0), 0) / counts
    spread = (
        squares - (overlapped(pair.sum(axis=0), ones) ** 2).sum(axis=0) / (2 * counts)
    ) / counts
    is_telling = (counts >= least_overlap) & (spread > 1e-3 * spread.max())
    scores = np.where(is_telling, misfit / np.where(is_telling, spread, 1), np.inf)
    best = int(scores.argmin())
    before, least, after = scores[best - 1 : best + 2]
    if not (least < 0.5 and math.isfinite(before + after) and before + after > 2 * least):
        return UNKNOWN
    bend = before + after - 2 * least
    shift = (before - after) / (2 * bend)
    rivals = scipy.signal.argrelmin(scores)[0]
    if (scores[rivals[np.abs(rivals - best) > 4 * blur]] < 2 * least).any():
        return UNKNOWN
    independent = max(counts[best] / (3.5 * blur) * max(len(front) / 4, 1), 1)
    return Estimate((best + shift) / 2, math.sqrt(2 * least / bend / independent) / 2)
