"""Users' own sparse matrices, with no structure declared, against bare CHOLMOD."""

from functools import partial

import numpy as np
import scipy.sparse as sp
from scipy.spatial import Delaunay
from threadpoolctl import threadpool_limits

import lsqfront as lf
from benchmarks.harness import Row, relative_error, timed, timed_sweep

WEIGHTS = np.logspace(-3, 3, 50)
SAMPLED = tuple(WEIGHTS[[4, 45]])
BLAS_THREADS = (1, None)
"""CHOLMOD is often quicker on one thread than on all, so the peer gets the better of the two."""


def grid(size):
    """The places of about `size` pixels, and the pairs of neighbours."""
    side = round(size**0.5)
    index = np.arange(side * side).reshape(side, side)
    across, down = (index[:, :-1], index[:, 1:]), (index[:-1], index[1:])
    edges = np.vstack([np.column_stack([a.ravel(), b.ravel()]) for a, b in (across, down)])
    return np.column_stack(np.divmod(index.ravel(), side)) / side, edges


def mesh(size):
    """Random points, numbered in strips as a mesher would, and their Delaunay edges."""
    points = np.random.default_rng(1).random((size, 2))
    points = points[np.lexsort((points[:, 0], np.floor(points[:, 1] * size**0.5)))]
    starts, neighbours = Delaunay(points).vertex_neighbor_vertices
    edges = np.column_stack([np.repeat(np.arange(size), np.diff(starts)), neighbours])
    return points, edges[edges[:, 0] < edges[:, 1]]


def interpolation(points, edges):
    """A picks noisy samples b at 30% of the points, and D takes differences along the edges."""
    rng = np.random.default_rng(0)
    identity = sp.eye_array(len(points), format="csr")
    known = np.flatnonzero(rng.random(len(points)) < 0.3)
    field = np.sin(9 * points[:, 0]) * np.cos(7 * points[:, 1]) + (points.sum(axis=1) > 1.2)
    b = field[known] + 0.1 * rng.standard_normal(known.size)
    return identity[known], b, identity[edges[:, 1]] - identity[edges[:, 0]]


def as_problem(A, b, D):
    return lf.Problem({"fit": lf.Term(A, b), "smooth": lf.Term(D)})


def reference(A, b, D, weight):
    """Algebraic multigrid, which shares no code with either side."""
    import pyamg

    matrix = sp.csr_matrix(A.T @ A + weight * (D.T @ D))
    return pyamg.ruge_stuben_solver(matrix).solve(A.T @ b, tol=1e-12, accel="cg", maxiter=300)


def warm(solver):
    solver.solve(as_problem(*interpolation(*grid(110_000))))


def sweep(solver, shape, size):
    from sksparse.cholmod import CholeskyFactor

    A, b, D = interpolation(*shape(size))
    warm(solver)
    ours, first, kept = timed_sweep(
        solver, as_problem(A, b, D), "smooth", WEIGHTS, keep=SAMPLED, tol=1e-6
    )

    def analyse(order):
        fit, smooth = (A.T @ A).tocsc(), (D.T @ D).tocsc()
        return fit, smooth, A.T @ b, CholeskyFactor(fit + smooth, order=order)

    def solve(fit, smooth, rhs, symbolic, weight):
        factor = symbolic.copy()
        factor.factorize(fit + weight * smooth)
        return factor.solve(rhs)

    totals = {}
    for order in ("amd", "metis"):
        setup, analysed = timed(lambda order=order: analyse(order))
        for threads in BLAS_THREADS:
            with threadpool_limits(threads, "blas"):
                runs = [timed(partial(solve, *analysed, weight)) for weight in SAMPLED]
            each, xs = zip(*runs, strict=True)
            totals[order] = min(totals.get(order, np.inf), setup + len(WEIGHTS) * np.mean(each))
    best = min(totals, key=totals.get)
    exact = [reference(A, b, D, weight) for weight in SAMPLED]
    yield Row(
        f"Sparse {shape.__name__}, {A.shape[1]:,} unknowns, 50 weights",
        f"CHOLMOD per weight, {best.upper()} analysis reused (2 weights timed, scaled)",
        ours,
        totals[best],
        max(map(relative_error, (kept[weight] for weight in SAMPLED), exact)),
        max(map(relative_error, xs, exact)),
        must=8,
        note=f"first point after {first:.1f} s",
    )


def grid_sweep(solver, size=1024**2):
    yield from sweep(solver, grid, size)


def mesh_sweep(solver, size=500_000):
    yield from sweep(solver, mesh, size)


def single_solve(solver, size=250_000):
    from sksparse.cholmod import cho_factor

    def bare(A, b, D):
        return cho_factor((A.T @ A + D.T @ D).tocsc(), order="amd").solve(A.T @ b)

    warm(solver)
    A, b, D = interpolation(*grid(size))
    ours, peers = [], {threads: [] for threads in BLAS_THREADS}
    for factor in (1.0, 1.25, 1.5):  # New numbers each time, so that no cache helps.
        data = factor * A, factor * b, D / factor
        problem = as_problem(*data)
        ours.append(timed(lambda problem=problem: solver.solve(problem).x))
        for threads, runs in peers.items():
            with threadpool_limits(threads, "blas"):
                runs.append(timed(partial(bare, *data)))
    peer = min(peers.values(), key=lambda runs: np.median([seconds for seconds, _ in runs]))
    exact = reference(*data, 1.0)
    yield Row(
        f"Sparse grid, {A.shape[1]:,} unknowns, one checked solve",
        "CHOLMOD on the normal equations, AMD, unchecked",
        float(np.median([seconds for seconds, _ in ours])),
        float(np.median([seconds for seconds, _ in peer])),
        relative_error(ours[-1][1], exact),
        relative_error(peer[-1][1], exact),
        must=1 / 1.3,
        note="median of 3",
    )


CASES = {"sparse-grid": grid_sweep, "sparse-mesh": mesh_sweep, "sparse-single": single_solve}
