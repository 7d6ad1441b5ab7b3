"""Many right-hand sides with one matrix, against a library's own solve of all the columns."""

import numpy as np
import scipy.linalg

import lsqfront as lf
from benchmarks.harness import AGREEMENT, Row, relative_error, timed, timed_sweep, unseen
from benchmarks.peers import FACTOR, factor_once, factor_per_weight

WEIGHTS = np.logspace(-3, 3, 20)


def sparse(solver, side=150):
    random = np.random.default_rng(0)
    known, edges = random.random(side**2) < 0.3, lf.ops.GridDifferences((side, side)).to_sparse()

    def problem(count):
        picks = lf.ops.Identity(side**2).to_sparse()[known]
        fit = lf.Term(picks, random.standard_normal((known.sum(), count)))
        return unseen(lf.Problem({"fit": fit, "smooth": lf.Term(edges)}))

    title, many = f"Raw matrices of a {side}² grid", problem(200)
    ours, solution = timed(lambda: solver.solve(many))
    peer, x = factor_once(many, 1.0)
    error = relative_error(solution.x, x)
    yield Row(f"{title}, 200 columns", FACTOR, ours, peer, error, None, 1, AGREEMENT)

    many, sampled = problem(30), WEIGHTS[3::6]
    ours, _, kept = timed_sweep(solver, many, "smooth", WEIGHTS, set(sampled))
    peer = factor_per_weight(many, WEIGHTS, sampled)
    error = max(map(relative_error, map(kept.get, sampled), peer.solutions))
    work = f"{title}, 30 columns, 20 weights"
    yield Row(work, peer.name, ours, peer.seconds, error, None, 2, AGREEMENT)


def dense(solver, shape=(5000, 400), count=500):
    random = np.random.default_rng(0)
    A, B = random.standard_normal(shape), random.standard_normal((shape[0], count))
    title = f"Dense {shape[0]:,} × {shape[1]}, {count} columns"
    ours, solution = timed(lambda: solver.solve(lf.Problem({"fit": lf.Term(A, B)})))
    peer, (x, *_) = timed(lambda: scipy.linalg.lstsq(A, B, lapack_driver="gelsy"))
    error = relative_error(solution.x, x)
    yield Row(title, "SciPy's lstsq", ours, peer, error, None, 1, AGREEMENT)

    def filtered():
        left, values, right = scipy.linalg.svd(A, full_matrices=False)
        turned = left.T @ B
        return [(right.T * values / (values**2 + weight)) @ turned for weight in WEIGHTS]

    A = random.standard_normal(shape)
    ridge = lf.Problem({"fit": lf.Term(A, B), "size": lf.Term(lf.ops.Identity(shape[1]))})
    ours, _, kept = timed_sweep(solver, ridge, "size", WEIGHTS, set(WEIGHTS))
    peer, solutions = timed(filtered)
    error = max(map(relative_error, map(kept.get, WEIGHTS), solutions))
    yield Row(f"{title}, 20 weights", "An SVD filter", ours, peer, error, None, 2, AGREEMENT)


CASES = {"sparse": sparse, "dense": dense}
