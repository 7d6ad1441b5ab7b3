"""From a detector's readings to a sinogram that is fit to solve. Rows are angles; NaN is a gap."""

from __future__ import annotations

import numpy as np
import scipy

from lsqfront.arrays import Array
from lsqfront.models.sinograms import air_levels, filled, is_in_view, noise

DEAD = 0.1
"""A pixel with less than this share of its neighbours' response to the open beam is dead.

A frame with less than this share of the usual counts had its shutter closed.
"""
STRAY = 0.01
"""The share of the full beam that may reach pixels behind a slit."""
VIEWS_PER_PIXEL = 1.5
"""About π/2 views of a half turn for each pixel across sample an image fully."""


def attenuation(counts: Array, flat: Array, dark: Array) -> Array:
    """Line integrals by the Beer-Lambert law, with gaps where no beam is measured."""
    beam = np.broadcast_to(np.subtract(flat, dark, dtype=float), counts.shape[1:])
    usual = scipy.ndimage.median_filter(np.nan_to_num(beam), 9, mode="mirror")
    passed = np.subtract(counts, dark, dtype=float)
    # Behind a slit the beam is lost in the noise, or is only stray light. Dim edges still measure.
    scatter = np.ma.masked_invalid(np.diff(passed, axis=0)).std(axis=0).filled(0)
    least = np.clip(4 * scatter, STRAY * usual.max(), DEAD * usual.max())
    is_lit = beam > np.maximum(np.maximum(DEAD * usual, least), 0)
    exposures = np.nansum(passed[:, is_lit], axis=1, keepdims=True)
    is_measured = (passed > 0) & is_lit & (exposures > DEAD * np.quantile(exposures, 0.75))
    return -np.log(np.divide(passed, beam, out=np.full(counts.shape, np.nan), where=is_measured))


def without_faults(sinogram: Array) -> Array:
    """With gaps for infinities, and for pixels that never change while those around them do."""
    is_still = (sinogram == sinogram[0]).all(axis=0)
    is_stuck = is_still & ~scipy.ndimage.median_filter(is_still, 9, mode="mirror")
    # Exact data have a still margin of air, which may be narrow.
    is_lit = sinogram.any(axis=0)
    is_stuck &= (np.cumsum(is_lit) > 0) & (np.cumsum(is_lit[::-1])[::-1] > 0)
    return np.where(is_stuck | np.isinf(sinogram), np.nan, sinogram)


def looks_like_line_integrals(sinogram: Array) -> bool:
    """Whether these cannot well be counts or transmissions, which are highest outside a sample."""
    values = filled(sinogram)
    profile = values.mean(axis=0)
    peak, lit = profile.max(), profile[profile > 0.1 * profile.max()]
    if not peak > 0 or (values == np.rint(values)).mean(where=values != 0) > 0.5:
        return False
    # Slits darken the ends of a row of counts too, so the rim is that of the part that is lit.
    eighth = max(len(lit) // 8, 1)
    rim = min(lit[:eighth].mean(), lit[-eighth:].mean())
    is_dim_at_an_end = min(profile[0], profile[-1]) < 0.1 * peak
    # No beam survives a line integral of 20, and no transmission reaches 1.5.
    return bool(
        rim < 0.95 * np.median(lit) and (is_dim_at_an_end or 1.5 < np.quantile(values, 0.99) < 20)
    )


def looks_transposed(sinogram: Array) -> bool:
    """Every projection of a sample in view has the same sum. Whether the columns do instead."""
    values = filled(sinogram)
    rows, columns = (values.mean(axis=axis).std() for axis in (1, 0))
    return bool(rows > 0.1 * abs(values.mean()) and rows > 5 * columns)


def is_likelier_sinogram(section: Array, rival: Array) -> bool:
    """Whether its rows change but keep their sum, as projections do, far better than `rival`'s."""

    def changes(values: Array) -> tuple[float, float]:
        """Of the rows' sums, and of the rows."""
        centred = values - values.mean(axis=0)
        sums, air = centred.mean(axis=1), air_levels(centred).mean(axis=1)
        # A beam that drifts adds as much to the air as to the sample.
        return min(sums.std(), (sums - air * is_in_view(values)).std()), centred.std()

    section, rival = filled(section), filled(rival)
    if min(*section.shape, *rival.shape) < 8:
        return False
    (sums, rows), (rival_sums, rival_rows) = changes(section), changes(rival)
    # Rows that never change count as white noise, whose sums change this much.
    rounding = 1e-6 * np.abs(section).max()
    bar = rival.shape[1] ** -0.5 if rival_rows <= rounding else rival_sums / rival_rows
    return bool(rows > 2 * noise(section) + rounding and 3 * sums < bar * rows)


def view_groups(degrees: Array, detectors: int, factor: int) -> Array:
    """A label for each view, shared by neighbours that binned detectors cannot tell apart."""
    steps = np.diff(np.unique(degrees))
    step = np.median(steps) if steps.size else 180.0
    merged = 180 / (VIEWS_PER_PIXEL * detectors / factor) // step
    if merged < 2 or factor == 1:
        return np.arange(len(degrees))
    return np.unique(((degrees - degrees.min()) / step + 0.5) // merged, return_inverse=True)[1]


def binned(sinogram: Array, degrees: Array, factor: int) -> tuple[Array, Array]:
    """Means over `factor` detectors and over `view_groups`, and the angles of the new rows.

    A mean is a gap unless most of its readings are known. Spare detectors at the end are dropped.
    """
    width = sinogram.shape[1] // factor
    groups = view_groups(degrees, sinogram.shape[1], factor)
    known, whole = np.isfinite(sinogram), np.zeros_like(sinogram)
    is_seen = known.any(axis=1)
    whole[is_seen] = filled(sinogram)
    members = scipy.sparse.csr_array((is_seen * 1.0, (groups, np.arange(len(groups)))))
    members = members[np.flatnonzero(members.sum(axis=1))]
    mean = scipy.sparse.diags_array(1 / members.sum(axis=1)) @ members
    values, shares = (
        mean @ part[:, : width * factor].reshape(-1, width, factor).mean(axis=2)
        for part in (whole, known)
    )
    return np.where(shares > 0.5, values, np.nan), mean @ degrees
