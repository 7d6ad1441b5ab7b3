"""A two-term problem's curve in closed form, from an SVD in standard form."""

import numpy as np
import scipy.linalg
from scipy.optimize import brentq

import lsqfront as lf


class DenseCurve:
    """min ‖Ax − b‖² + λ‖Lx‖², for an invertible L."""

    def __init__(self, A, b, L):
        self.A, self.b, self.L = A, b, L
        U, self.s, Vt = np.linalg.svd(A @ np.linalg.inv(L), full_matrices=False)
        self.V, self.beta = np.linalg.solve(L, Vt.T), U.T @ b
        self.outside = np.sum((b - U @ self.beta) ** 2) if len(b) > len(self.s) else 0.0

    def problem(self, convert=np.asarray):
        return lf.Problem(
            {"fit": lf.Term(convert(self.A), self.b), "size": lf.Term(convert(self.L))}
        )

    def x(self, weight):
        return self.V @ (self.s * self.beta / (self.s**2 + weight))

    def fit(self, weight):
        return self.outside + np.sum((weight * self.beta / (self.s**2 + weight)) ** 2)

    def size(self, weight):
        return np.sum((self.s * self.beta / (self.s**2 + weight)) ** 2)

    def gcv(self, weight):
        rows = len(self.b)
        left = rows - len(self.s) + np.sum(weight / (self.s**2 + weight))
        return rows * self.fit(weight) / left**2

    def curvature(self, weight):
        """By central differences of the log-log curve itself."""
        steps = weight * np.exp([-1e-2, 0, 1e-2])
        across, up = (np.log([cost(w) for w in steps]) for cost in (self.fit, self.size))
        slopes = [(c[2] - c[0]) / 2 for c in (across, up)]
        bends = [c[2] - 2 * c[1] + c[0] for c in (across, up)]
        return (slopes[0] * bends[1] - slopes[1] * bends[0]) / np.hypot(*slopes) ** 3

    def weight_where(self, cost, level):
        return np.exp(brentq(lambda t: cost(np.exp(t)) - level, -40, 40, xtol=1e-12))


def best_weight(measure, low=-10, high=3):
    weights = np.logspace(low, high, 600 * (high - low))
    return weights[np.argmin([measure(weight) for weight in weights])]


def ill_posed(seed, rows=60, columns=40, noise=1e-2, decay=4):
    """Singular values that fall by `decay` decades, and a signal that falls with them."""
    random = np.random.default_rng(seed)
    rank = min(rows, columns)
    U = scipy.linalg.orth(random.standard_normal((rows, rank)))
    V = scipy.linalg.orth(random.standard_normal((columns, rank)))
    s = np.logspace(0, -decay, rank)
    L = np.eye(columns) - 0.5 * (seed % 2) * np.eye(columns, k=1)
    A = (U * s) @ V.T @ L
    b = U @ (s**1.3 * random.standard_normal(rank)) + noise * random.standard_normal(rows)
    return DenseCurve(A, b, L)
