"""Smoothing, against a banded Cholesky solve for each weight, and fitting a long filter."""

import numpy as np
from scipy.linalg import solve, solveh_banded, toeplitz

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


def one_weight(solver, size=2_000_000, weight=1e4):
    solver.solve(lf.models.smooth(series(5000)))
    y = series(size)
    seconds, solution = timed(lambda: solver.solve(lf.models.smooth(y), {"smooth": weight}))
    peer_seconds, x = timed(lambda: BandedPeer(y).solve(weight))
    reference = BandedPeer(y).refined(weight)
    errors = relative_error(solution.x, reference), relative_error(x, reference)
    work = f"Smoothing {size:,} samples with gaps, one weight"
    yield Row(work, "`solveh_banded`", seconds, peer_seconds, *errors, must=1)


def long_filter(solver, size=100_000, window=500):
    rng = np.random.default_rng(0)
    u, taps = rng.normal(size=size), rng.normal(size=window)
    y = np.convolve(u, taps)[:size]
    solver.solve(lf.models.moving_average(u[:1000], y[:1000], window))
    seconds, solution = timed(lambda: solver.solve(lf.models.moving_average(u, y, window)))

    def normal_equations():
        A = toeplitz(u, np.zeros(window))
        return solve(A.T @ A, A.T @ y, assume_a="pos")

    peer_seconds, x = timed(normal_equations)
    errors = relative_error(solution.x, taps), relative_error(x, taps)
    work = f"A filter of {window} taps from {size:,} samples"
    yield Row(work, "dense normal equations", seconds, peer_seconds, *errors, must=2)


CASES = {"smoothing": smoothing, "one weight": one_weight, "long filter": long_filter}
