"""Smoothing a long series with gaps, against a banded Cholesky solve for each weight."""

import numpy as np
from scipy.linalg import solveh_banded

import lsqfront as lf
from benchmarks.harness import Row, relative_error, timed, timed_sweep


def series(size):
    rng = np.random.default_rng(0)
    y = np.sin(20 * np.linspace(0, 1, size) ** 2) + rng.normal(scale=0.3, size=size)
    y[rng.random(size) < 0.2] = np.nan
    for start in rng.integers(0, size, size // 5000):
        y[start : start + 100] = np.nan
    return y


class BandedPeer:
    """Keeps the bands of DᵀD in LAPACK's layout, so that each weight is one scaling and solve."""

    def __init__(self, y):
        self.known, self.y = ~np.isnan(y), np.nan_to_num(y)
        rows = np.ones(y.size - 2)
        bands = [np.convolve(rows, products) for products in ([1, 4, 1], [-2, -2, 0], [1, 0, 0])]
        self.bands = np.asfortranarray(bands)

    def solve(self, weight, rhs=None):
        bands = weight * self.bands
        bands[0] += self.known
        rhs = self.y if rhs is None else rhs
        return solveh_banded(bands, rhs, lower=True, overwrite_ab=True, check_finite=False)

    def refined(self, weight):
        """The reference: refinement on a gradient that is formed by repeated differences."""
        x = self.solve(weight)
        for _ in range(4):
            bending = np.diff(np.pad(np.diff(x, 2), 2), 2)
            x += self.solve(weight, self.known * (self.y - x) - weight * bending)
        return x


def smoothing(solver, size=1_000_000):
    weights = np.logspace(0, 10, 50)
    timed_sweep(solver, lf.models.smooth(series(5000)), "smooth", weights[::7])
    y, checked = series(size), weights[[0, 25, -1]].tolist()
    built, problem = timed(lambda: lf.models.smooth(y))
    seconds, _, ours = timed_sweep(solver, problem, "smooth", weights, keep=checked)
    prepared, peer = timed(lambda: BandedPeer(y))
    peer_seconds = prepared + sum(timed(lambda w=w: peer.solve(w))[0] for w in weights)
    references = {weight: peer.refined(weight) for weight in checked}
    yield Row(
        f"Smoothing {size:,} samples with gaps, 50 weights in 1…1e10",
        "`solveh_banded` for each weight",
        built + seconds,
        peer_seconds,
        max(relative_error(ours[weight], x) for weight, x in references.items()),
        max(relative_error(peer.solve(weight), x) for weight, x in references.items()),
        must=1,
    )


CASES = {"smoothing": smoothing}
