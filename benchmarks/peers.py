"""The peer that most benchmarks share: a sparse factor of the normal equations for each weight.

It is CHOLMOD where scikit-sparse is installed, and otherwise SciPy's SuperLU in symmetric mode.
"""

from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import splu
from threadpoolctl import threadpool_limits

from benchmarks.harness import timed

FACTOR = "CHOLMOD" if find_spec("sksparse") else "SuperLU"
BLAS_THREADS = (1, None) if FACTOR == "CHOLMOD" else (1,)
"""CHOLMOD is often quicker on one thread than on all, so it gets the better of the two."""


@dataclass
class PeerSweep:
    name: str
    seconds: float
    """For all the weights."""
    solutions: list[np.ndarray]
    """At the sampled weights."""


def normal_equations(problem, swept="smooth"):
    """F, S, f and s for which (F + λS) x = f + λs. The other terms keep their own weights."""
    grams, pulls = {}, {}
    for name, term in problem.terms.items():
        weight = 1.0 if name == swept else term.weight
        if weight:
            matrix = term.A.to_sparse()
            weighted = matrix.T if weight == 1 else weight * matrix.T
            if term.row_weights is not None:
                weighted = weighted @ sp.diags_array(1.0 * term.row_weights)
            grams[name] = (weighted @ matrix).tocsc()
            pulls[name] = 0.0 if term.b is None else weighted @ term.b
    gram, pull = grams.pop(swept), pulls.pop(swept)
    return sum(grams.values()), gram, sum(pulls.values()), pull


def analyse(pattern, order="amd"):
    """A function that factors a definite CSC matrix of this pattern, and returns its solve."""
    if FACTOR == "SuperLU":
        options = {"diag_pivot_thresh": 0.0, "options": {"SymmetricMode": True}}
        return lambda matrix: splu(matrix, "MMD_AT_PLUS_A", **options).solve
    from sksparse.cholmod import CholeskyFactor

    symbolic = CholeskyFactor(pattern, order=order)

    def factor(matrix):
        numeric = symbolic.copy()
        numeric.factorize(matrix)
        return numeric.solve

    return factor


def factor_per_weight(problem, weights, sampled, swept="smooth", orders=("amd",)):
    """Times the `sampled` weights and scales up. CHOLMOD gets the best of the `orders`."""
    forming, (fixed, varied, pull, varied_pull) = timed(partial(normal_equations, problem, swept))

    def solve(factor, weight):
        return factor(fixed + weight * varied)(pull + weight * varied_pull)

    sweeps = []
    for order in orders if FACTOR == "CHOLMOD" else orders[:1]:
        analysing, factor = timed(partial(analyse, fixed + varied, order))
        name = f"{FACTOR} per weight"
        if FACTOR == "CHOLMOD":
            name += f", {order.upper()} analysis reused"
        name += f" ({len(sampled)} timed, and scaled)"
        for threads in BLAS_THREADS:
            with threadpool_limits(threads, "blas"):
                runs = [timed(partial(solve, factor, weight)) for weight in sampled]
            each = float(np.mean([seconds for seconds, _ in runs]))
            total = forming + analysing + len(weights) * each
            sweeps.append(PeerSweep(name, total, [x for _, x in runs]))
    return min(sweeps, key=lambda sweep: sweep.seconds)


def factor_once(problem, weight, swept="smooth"):
    """Seconds for one unchecked solve, and its x."""
    sweep = factor_per_weight(problem, [weight], [weight], swept)
    return sweep.seconds, sweep.solutions[0]
