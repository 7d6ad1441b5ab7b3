"""Random problems of the kinds that the splitting method is for, small enough for Clarabel."""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp
from scipy.ndimage import gaussian_filter

import lsqfront as lf

KINDS = ["denoise", "gaps", "hole", "blur", "shake", "scan", "exact", "limited", "matrix"]


def picture(rng, shape):
    """Flat patches, shading and texture, from about 0 to 1."""
    fields = [gaussian_filter(rng.normal(size=shape), max(shape) / k) for k in (8, 4, 30)]
    patches, shading, texture = (field / np.ptp(field) for field in fields)
    return 0.5 * (patches > np.median(patches)) + 0.4 * shading + rng.choice([0, 0.2]) * texture


def random_problem(seed, cells=300, truth=None):
    """Its weight lies up to three decades from a good one."""
    rng, kind = np.random.default_rng(seed), KINDS[seed % len(KINDS)]
    if kind == "matrix":
        return _regression(rng, cells // 10 * 2)
    loss = rng.choice(["squared", "l1", "huber", "max"], p=[0.55, 0.2, 0.15, 0.1])
    penalty = rng.choice(["tv", "tv", "tv", "huber", "tv" if loss == "squared" else "squared"])
    options = {"loss": str(loss), "penalty": str(penalty)}
    axes = 2 if kind == "scan" or truth is not None else rng.choice([1, 2, 2, 2, 3])
    sides = 4 ** rng.uniform(-0.5, 0.5, axes)
    is_colour = kind != "scan" and truth is None and penalty != "squared" and rng.random() < 0.2
    sides *= (cells / (3 if is_colour else 1) / sides.prod()) ** (1 / axes)
    grid = tuple(max(round(side), 2) for side in sides) if truth is None else truth.shape
    if truth is None:
        truth = np.stack([picture(rng, grid) for _ in range(3)], -1)
        truth = truth if is_colour else truth[..., 0]
    noise = 10 ** rng.uniform(-2.5, -1)
    truth = truth + rng.choice([0, 0, 100]) * (kind != "scan")

    def read(values):
        outliers = (rng.random(values.shape) < 0.1) * (loss in ("l1", "huber"))
        return values + rng.normal(0, noise + 0.3 * outliers)

    if kind == "scan":
        degrees, width = rng.uniform(0, 180, rng.integers(3, 20)), max(grid)
        rays = lf.models.tomography(np.zeros((degrees.size, width)), degrees, grid).terms["fit"].A
        readings = read(rays.apply(truth.ravel())).reshape(-1, width)
        problem = lf.models.tomography(readings, degrees, grid, **options)
    else:
        problem = _restoration(rng, kind, truth, grid, read, options)
    smooth, weight = problem.terms["smooth"], 10 ** rng.uniform(-4, 2)
    groups = None if rng.random() < 0.15 else smooth.groups
    weight /= truth.size if loss == "max" else 1
    problem = problem.extended({"smooth": replace(smooth, weight=weight, groups=groups)})
    return _constrained(rng, kind, problem, truth)


def in_units(problem, unit):
    """With the same costs, at an x that is `unit` times as large."""
    terms, constraints = {}, {}
    for name, term in problem.terms.items():
        b, power = (
            None if term.b is None else unit * term.b,
            1 + (term.loss in ("squared", "huber")),
        )
        scale = unit * term.loss_scale if term.loss == "huber" else 1
        terms[name] = replace(term, b=b, weight=term.weight / unit**power, loss_scale=scale)
    for name, part in problem.constraints.items():
        sides = (part.d,) if isinstance(part, lf.Equality) else part.right_hand_side
        constraints[name] = type(part)(part.operator, *(unit * side for side in sides))
    bounds = problem.bounds and tuple(unit * side for side in problem.bounds)
    return lf.Problem(terms, constraints, bounds, shape=problem.shape)


def _restoration(rng, kind, truth, grid, read, options):
    known, psf, seen = np.ones(grid, bool), None, truth
    if kind in ("gaps", "exact") or rng.random() < 0.1:
        known = rng.random(grid) < rng.uniform(0.1, 0.8)
    if kind == "hole":
        known[tuple(slice(side // 5, side - side // 4) for side in grid)] = False
    if kind in ("blur", "shake"):
        psf = rng.random([min(5, side | 1) for side in grid]) ** 3
        for axis in range(len(grid)) if kind == "blur" else ():
            psf = psf + np.flip(psf, axis)
        psf /= psf.sum()
        blur = lf.ops.Channels(lf.ops.Convolution(grid, psf), truth.size // known.size)
        seen = blur.apply(truth.ravel()).reshape(truth.shape)
    return lf.models.restore_image(
        read(seen),
        known,
        psf,
        diagonals=rng.random() < 0.07,
        pixel_weights=10 ** rng.uniform(-1, 1, grid) if rng.random() < 0.15 else None,
        colour=truth.shape != grid,
        spacing=rng.uniform(0.5, 3, len(grid)) if rng.random() < 0.15 else None,
        **options,
    )


def _constrained(rng, kind, problem, truth):
    fit, values = problem.terms["fit"], truth.ravel()
    if kind == "exact":
        seen = np.flatnonzero(fit.row_weights)
        pixels = lf.Equality(sp.eye_array(problem.size, format="csr")[seen], fit.b[seen])
        smooth = problem.terms["smooth"]
        smooth = smooth if smooth.loss != "squared" else replace(smooth, loss="l1")
        return lf.Problem({"smooth": smooth}, {"pixels": pixels}, shape=problem.shape)
    if kind == "limited":
        sums = sp.csr_array(1.0 * (rng.random((4, values.size)) < 0.3))
        radius = 0.3 * values.std() * values.size**0.5
        choices = (
            lf.Equality(sums, sums @ values),
            lf.Inequality(sums, lower=sums @ (values + 0.1 * values.std())),
            lf.NormLimit(lf.ops.Identity(values.size), radius, values),
        )
        return problem.extended(constraints={"limit": choices[rng.integers(3)]})
    if rng.random() < 0.2:
        return problem.extended(bounds=(np.quantile(values, 0.2), np.inf))
    return problem


def _regression(rng, size):
    """Without a grid: a matrix whose columns differ in scale."""
    rows = int(size * rng.choice([0.5, 3]))
    A = sp.random_array((rows, size), density=min(10 / size, 1), rng=rng) + sp.eye_array(rows, size)
    if rng.random() < 0.3:  # Pairs of columns that are all but equal.
        A = A @ sp.kron(sp.eye_array(size // 2), [[1, 1], [1, 1 + 10 ** rng.uniform(-4, -1)]])
    A = sp.csr_array(A * 10 ** rng.uniform(-1, 1, size))
    b = A @ rng.normal(size=size) + rng.standard_t(2, rows)
    fit, penalty = (str(rng.choice(["squared", "l1", "huber", "max"])) for _ in range(2))
    penalty = "l1" if fit == penalty == "squared" else penalty
    groups = 2 if rng.random() < 0.3 else None
    terms = {
        "fit": lf.Term(A, b, loss=fit),
        "smooth": lf.Term(
            lf.ops.Identity(size), None, 10 ** rng.uniform(-3, 1), None, penalty, 1, groups
        ),
    }
    total = {"total": lf.Equality(np.ones((1, size)), [3.0])} if rng.random() < 0.3 else {}
    return lf.Problem(terms, total, (-1, np.inf) if rng.random() < 0.3 else None)
