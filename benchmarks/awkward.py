"""Shapes that no method was tuned to, at the default tolerance, against the best plain tool."""

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, cg, lsqr
from threadpoolctl import threadpool_limits

import lsqfront as lf
from benchmarks.harness import Row, relative_error, timed, timed_sweep

CHOLMOD = "CHOLMOD per weight, analysis reused (3 weights timed, scaled)"
AGREEMENT = "the error is our distance from the peer"


def grams(problem):
    fit, smooth = problem.terms["fit"], problem.terms["smooth"].A.to_sparse()
    weighted = fit.A.to_sparse()
    if fit.row_weights is not None:
        weighted = sp.diags_array(1.0 * fit.row_weights) @ weighted
    return (weighted.T @ fit.A.to_sparse()).tocsc(), (smooth.T @ smooth).tocsc(), weighted.T @ fit.b


def against_cholmod(solver, work, problem, weights):
    from sksparse.cholmod import CholeskyFactor

    sampled = weights[len(weights) * np.array([1, 2, 3]) // 4]
    ours, _, kept = timed_sweep(solver, problem, "smooth", weights, set(sampled))
    fit, smooth, pull = grams(problem)
    setup, symbolic = timed(lambda: CholeskyFactor(fit + smooth))

    def solve(weight, threads):
        with threadpool_limits(threads, "blas"):
            factor = symbolic.copy()
            factor.factorize(fit + weight * smooth)
            return factor.solve(pull)

    runs = [timed(lambda w=w, t=t: solve(w, t)) for w, t in zip(sampled, (1, 2, 1), strict=True)]
    peer = setup + len(weights) * min(seconds for seconds, _ in runs)
    error = max(relative_error(kept[w], x) for w, (_, x) in zip(sampled, runs, strict=True))
    return Row(f"{work}, {len(weights)} weights", CHOLMOD, ours, peer, error, None, 2, AGREEMENT)


def gappy(shape, share):
    random = np.random.default_rng(7)
    waves = np.sin(np.indices(shape).sum(axis=0) / 23) + 0.1 * random.standard_normal(shape)
    return lf.models.restore_image(waves, random.random(shape) < share, colour=False)


def as_matrices(problem):
    terms = {name: problem.terms[name] for name in ("fit", "smooth")}
    return lf.Problem(
        {n: lf.Term(t.A.to_sparse(), t.b, 1, t.row_weights) for n, t in terms.items()}
    )


def sweeps(solver):
    usual, wide = np.logspace(-3, 3, 20), np.logspace(-8, 8, 33)
    for work, problem, weights in (
        ("A thin image, 7 × 40,001", gappy((7, 40_001), 0.3), usual),
        ("An image of 499 × 503, 1% known, 16 decades", gappy((499, 503), 0.01), wide),
        ("A small image, 61 × 67", gappy((61, 67), 0.3), usual),
        ("Raw matrices of a 351 × 349 grid", as_matrices(gappy((351, 349), 0.3)), usual),
        ("The same over 16 decades", as_matrices(gappy((351, 349), 0.3)), wide),
        ("Raw matrices of a 36³ mesh", as_matrices(gappy((36, 36, 36), 0.3)), usual),
    ):
        yield against_cholmod(solver, work, problem, weights)


def solves(solver):
    random = np.random.default_rng(3)

    def scattered(rows, columns):
        density = 6 / min(rows, columns)
        draw = random.standard_normal
        return sp.random_array(
            (rows, columns), density=density, rng=random, data_sampler=draw
        ).tocsr()

    tall = scattered(60_000, 20_000)
    edges = lf.ops.GridDifferences((300, 300)).to_sparse()
    for work, A in (
        ("A tall random matrix", tall),
        ("A wide random matrix", tall.T.tocsr()),
        ("A random matrix with repeated columns", sp.hstack([tall, tall[:, :500]], format="csr")),
        ("A singular grid", edges),
    ):
        b = random.standard_normal(A.shape[0])
        problem = lf.Problem({"fit": lf.Term(A, b)})
        ours, solution = timed(lambda p=problem: solver.solve(p))
        peer, (x, *_) = timed(lambda A=A, b=b: lsqr(A, b, atol=1e-11, btol=1e-11))
        title, note = (
            f"{work}, {A.shape[0]:,} × {A.shape[1]:,}",
            f"by {solution.method}; {AGREEMENT}",
        )
        yield Row(title, "SciPy's lsqr", ours, peer, relative_error(solution.x, x), None, 1, note)

    sums = sp.csr_array(random.random((3, edges.shape[1])))
    A = sp.vstack([edges, 0.03 * sp.eye_array(edges.shape[1]), sums], format="csr")
    b, transposed = random.standard_normal(A.shape[0]), A.T.tocsr()
    problem = lf.Problem({"fit": lf.Term(A, b)})
    ours, solution = timed(lambda: solver.solve(problem))
    normal = LinearOperator((A.shape[1],) * 2, lambda x: transposed @ (A @ x))
    peer, (x, _) = timed(lambda: cg(normal, transposed @ b, rtol=1e-11))
    error, note = relative_error(solution.x, x), f"by {solution.method}; {AGREEMENT}"
    yield Row("A 300² grid with three dense rows", "SciPy's CG", ours, peer, error, None, 1, note)


CASES = {"sweeps": sweeps, "solves": solves}
