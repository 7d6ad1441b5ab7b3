"""Denoising, inpainting and deblurring of images and volumes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from lsqfront import ops
from lsqfront.arrays import Array, as_finite_real, as_numbers, as_real, frozen, require_finite
from lsqfront.errors import ProblemError
from lsqfront.groups import label_type
from lsqfront.models.scales import contrast, outlier_scale, scale_of
from lsqfront.parts import Term
from lsqfront.problem import Problem

PENALTIES = {"squared": "squared", "tv": "l1", "huber": "huber"}
"""With the loss of each."""
FAINT_EDGE = 0.01
"""A step of less than this share of an image's range is shading, which "huber" squares."""


def restore_image(
    image: Any,
    known: Any = None,
    psf: Any = None,
    diagonals: bool = False,
    pixel_weights: Any = None,
    colour: bool | None = None,
    spacing: Any = None,
    *,
    penalty: str = "squared",
    loss: str = "squared",
    penalty_scale: float | None = None,
    loss_scale: float | None = None,
    shared_edges: bool = True,
) -> Problem:
    """The problem of restoring an image, whose x has the image's shape and units.

    Its terms are `fit`, the squared misfit of the known pixels after blurring x by `psf`;
    `smooth`, the squared differences of neighbouring pixels; and `size`, ‖x‖², at weight 0.

    A pixel is unknown where `known` is false or the image is NaN or masked. `pixel_weights`
    multiply the squared misfits. With `colour` the last axis holds channels, which are not
    smoothed into each other; by default that is a 3-D array whose last axis is 3 or 4 long.
    `spacing` is a pixel's size along each other axis, by which the differences are divided.

    `penalty` is the loss of `smooth`. "tv", total variation, sums the length of each pixel's
    forward differences, and so keeps edges. "huber" does so where that length passes
    `penalty_scale`, by default 1% of the image's range. A length spans all the channels, unless
    `shared_edges` is false. `loss` is that of `fit`: "l1" and "huber" resist outliers, and
    `loss_scale` defaults to 1.345 times the estimated noise.
    """
    pixels = as_numbers(image, "The image")
    if colour is None:
        colour = pixels.ndim == 3 and pixels.shape[-1] in (3, 4)
    grid = pixels.shape[:-1] if colour else pixels.shape
    if not grid or pixels.size == 0:
        raise ProblemError(f"The image has shape {pixels.shape}; it needs at least one pixel.")

    weights = _fit_weights(pixels, grid, known, pixel_weights)
    if not weights.all():
        pixels = frozen(np.where(weights, pixels, 0))
    require_finite(pixels, "The image")

    size = math.prod(grid)
    fit: ops.Operator = ops.Identity(size) if psf is None else ops.Convolution(grid, psf)
    differences = ops.GridDifferences(grid, diagonals, spacing)
    smooth = roughness(differences, penalty, penalty_scale, lambda: contrast(pixels, weights))
    scale = scale_of(loss, loss_scale, "loss_scale", lambda: outlier_scale(pixels, weights))
    weights = weights.reshape(size, -1)
    target = pixels.reshape(size, -1) if colour else pixels.ravel()
    are_coupled = loss == "max" or (shared_edges and penalty != "squared")
    if not colour or (not are_coupled and (weights == weights[:, :1]).all()):
        weights = weights[:, 0]
    else:
        # Channels that share a cost, or have their own gaps, become one long x.
        smooth = _on_channels(smooth, pixels.shape[-1], shared_edges)
        fit = ops.Identity(pixels.size) if psf is None else ops.Channels(fit, pixels.shape[-1])
        grid, size, target, weights = pixels.shape, pixels.size, pixels.ravel(), weights.ravel()
    is_uniform = weights.dtype == bool and weights.all()
    terms = {
        "fit": Term(fit, target, 1.0, None if is_uniform else weights, loss, scale),
        "smooth": smooth,
        "size": Term(ops.Identity(size), weight=0.0),
    }
    return Problem(terms, shape=grid)


def roughness(
    differences: ops.GridDifferences, penalty: Any, scale: Any, span: Callable[[], float]
) -> Term:
    """The term `smooth` of an image, whose values have a range of about `span()`."""
    if not isinstance(penalty, str) or penalty not in PENALTIES:
        raise ProblemError(
            f"Unknown penalty {penalty!r}; an image's penalties are {', '.join(PENALTIES)}."
        )
    finest = min(differences.spacing or [1.0])
    scale = scale_of(penalty, scale, "penalty_scale", lambda: FAINT_EDGE * span() / finest)
    groups = None if penalty == "squared" else differences.row_cells()
    return Term(differences, loss=PENALTIES[penalty], loss_scale=scale, groups=groups)


def _on_channels(smooth: Term, count: int, shared_edges: bool) -> Term:
    operator, cells = ops.Channels(smooth.A, count), smooth.groups
    if cells is None:
        return replace(smooth, A=operator)
    labels: Array = np.empty((len(cells), count), label_type(operator.shape[0]))
    labels[...] = cells[:, None]
    if not shared_edges:
        labels *= count
        labels += np.arange(count, dtype=labels.dtype)
    return replace(smooth, A=operator, groups=frozen(labels).ravel())


def _fit_weights(pixels: Array, grid: tuple[int, ...], known: Any, pixel_weights: Any) -> Array:
    """A mask or weights in the shape of the pixels, zero at every gap."""
    weights: Array = ~np.isnan(pixels)
    if known is not None:
        weights &= _per_pixel(_as_mask(known), "known", pixels.shape, grid)
    if pixel_weights is not None:
        given = as_real(np.ma.filled(pixel_weights, 0), "pixel_weights")
        weights = np.where(weights, _per_pixel(given, "pixel_weights", pixels.shape, grid), 0.0)
        require_finite(weights, "pixel_weights")
        if (weights < 0).any():
            raise ProblemError("pixel_weights cannot be negative; 0 marks an unknown pixel.")
    return weights


def _as_mask(known: Any) -> Array:
    if type(known) is np.ndarray and known.dtype == bool:
        return known
    marks = as_finite_real(known, "known")
    if ((marks != 0) & (marks != marks.max(initial=0))).any():
        raise ProblemError(
            "known must be true or false at each pixel; "
            "give degrees of trust as pixel_weights instead."
        )
    return np.asarray(marks != 0)


def _per_pixel(values: Array, name: str, shape: tuple[int, ...], grid: tuple[int, ...]) -> Array:
    """Values for each pixel or each channel of each pixel, ready to broadcast to `shape`."""
    if values.shape not in (shape, grid):
        raise ProblemError(f"{name} has shape {values.shape}; give it the image's shape, {grid}.")
    return values.reshape(values.shape + (1,) * (len(shape) - values.ndim))
