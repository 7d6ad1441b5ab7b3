"""Users' own sparse matrices, with no structure declared, against bare factors."""

from functools import partial

import numpy as np
import scipy.sparse as sp
from scipy.linalg import solveh_banded
from scipy.sparse.linalg import cg, lsmr, splu
from scipy.spatial import Delaunay

import lsqfront as lf
from benchmarks import peers
from benchmarks.harness import AGREEMENT, Row, relative_error, timed, timed_sweep

WEIGHTS = np.logspace(-3, 3, 50)
SAMPLED = tuple(WEIGHTS[[4, 45]])
FEW_WEIGHTS = np.logspace(-3, 3, 20)


def grid(size, axes=2):
    """The places of about `size` cells, and the pairs of neighbours."""
    side = round(size ** (1 / axes))
    index = np.arange(side**axes).reshape((side,) * axes)
    ends = [[np.delete(index, end, axis).ravel() for end in (-1, 0)] for axis in range(axes)]
    return np.indices(index.shape).reshape(axes, -1).T / side, np.hstack(ends[::-1]).T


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
    field = np.sin(9 * points[:, 0]) * np.cos(7 * points[:, -1]) + (points.sum(axis=1) > 1.2)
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
    A, b, D = interpolation(*shape(size))
    problem = as_problem(A, b, D)
    warm(solver)
    ours, first, kept = timed_sweep(solver, problem, "smooth", WEIGHTS, keep=SAMPLED, tol=1e-6)
    peer = peers.factor_per_weight(problem, WEIGHTS, SAMPLED, orders=("amd", "metis"))
    exact = [reference(A, b, D, weight) for weight in SAMPLED]
    yield Row(
        f"Sparse {shape.__name__}, {A.shape[1]:,} unknowns, 50 weights",
        peer.name,
        ours,
        peer.seconds,
        max(map(relative_error, (kept[weight] for weight in SAMPLED), exact)),
        max(map(relative_error, peer.solutions, exact)),
        must=8,
        note=f"first point after {first:.1f} s",
    )


def grid_sweep(solver, size=1024**2):
    yield from sweep(solver, grid, size)


def mesh_sweep(solver, size=500_000):
    yield from sweep(solver, mesh, size)


def single_solve(solver, size=250_000):
    warm(solver)
    A, b, D = interpolation(*grid(size))
    ours, theirs = [], []
    for factor in (1.0, 1.25, 1.5):  # New numbers each time, so that no cache helps.
        data = factor * A, factor * b, D / factor
        problem = as_problem(*data)
        ours.append(timed(lambda problem=problem: solver.solve(problem).x))
        theirs.append(peers.factor_once(problem, 1.0))
    exact = reference(*data, 1.0)
    yield Row(
        f"Sparse grid, {A.shape[1]:,} unknowns, one checked solve",
        f"{peers.FACTOR} on the normal equations, unchecked",
        float(np.median([seconds for seconds, _ in ours])),
        float(np.median([seconds for seconds, _ in theirs])),
        relative_error(ours[-1][1], exact),
        relative_error(theirs[-1][1], exact),
        must=1 / 1.3,
        note="median of 3",
    )


def factored(problem, matrix, pull):
    return peers.analyse(matrix)(matrix)(pull)


def tridiagonal(problem, matrix, pull):
    return solveh_banded([matrix.diagonal(), np.append(matrix.diagonal(1), 0)], pull, lower=True)


def jacobi_cg(problem, matrix, pull):
    return cg(matrix, pull, rtol=1e-10, M=sp.diags_array(1 / matrix.diagonal()))[0]


def kkt_lu(problem, matrix, pull):
    (held,) = problem.constraints.values()
    C = held.C.to_sparse()
    system = sp.block_array([[matrix, C.T], [C, None]], format="csc")
    return splu(system).solve(np.append(pull, held.d))[: problem.size]


def race(solver, work, problem, peer_name, peer, sweep_goal=2):
    """One solve and then a sweep, against `peer(problem, normal matrix, right-hand side)`."""
    sampled = FEW_WEIGHTS[[4, 15]]
    forming, (fixed, varied, pull, _) = timed(partial(peers.normal_equations, problem))
    runs = [timed(lambda w=w: peer(problem, fixed + w * varied, pull)) for w in (1.0, *sampled)]
    (once, x), *others = runs
    ours, solution = timed(partial(solver.solve, problem))
    error = relative_error(solution.x, x)
    yield Row(f"{work}, one solve", peer_name, ours, forming + once, error, None, 1, AGREEMENT)
    # Other numbers, so that the sweep finds nothing of the solve in a cache.
    doubled = {n: lf.Term(2 * t.A.to_sparse(), t.b) for n, t in problem.terms.items()}
    doubled["fit"] = lf.Term(doubled["fit"].A, 2 * doubled["fit"].b)
    same = lf.Problem(doubled, problem.constraints)
    ours, _, kept = timed_sweep(solver, same, "smooth", FEW_WEIGHTS, keep=tuple(sampled))
    error = max(relative_error(kept[w], x) for w, (_, x) in zip(sampled, others, strict=True))
    total = forming + len(FEW_WEIGHTS) * np.mean([seconds for seconds, _ in runs])
    name = f"{peer_name} (3 timed, and scaled)"
    yield Row(f"{work}, 20 weights", name, ours, total, error, None, sweep_goal, AGREEMENT)


def shapes(solver, size=40_000):
    warm(solver)
    random = np.random.default_rng(2)
    A, b, D = interpolation(*grid(size))
    side = A.shape[1]
    columns = sp.hstack([A, random.standard_normal((len(b), 5))], format="csr")
    padded = sp.hstack([D, sp.csr_array((D.shape[0], 5))], format="csr")
    sums = sp.kron(sp.eye_array(side // 4), np.ones((1, 4)), format="csr")
    summed = lf.Problem(
        as_problem(A, b, D).terms, {"sums": lf.Equality(sums, random.random(side // 4))}
    )
    chain, cube = (
        as_problem(*interpolation(*grid(k * size, axes))) for k, axes in ((10, 1), (2, 3))
    )
    for work, problem, *peer in (
        ("Sparse mesh", as_problem(*interpolation(*mesh(size))), peers.FACTOR, factored),
        (
            "Sparse grid with 5 dense columns",
            as_problem(columns, b, padded),
            peers.FACTOR,
            factored,
        ),
        (f"Sparse grid with {side // 4:,} equalities", summed, "`splu` on the KKT matrix", kkt_lu),
        ("Sparse 3-D grid", cube, "SciPy's CG with Jacobi", jacobi_cg),
        ("Sparse chain", chain, "`solveh_banded`", tridiagonal, 1),
    ):
        yield from race(solver, f"{work}, {problem.size:,} unknowns", problem, *peer)


def fixed_effects(solver, size=1_000_000):
    """Two factors, whose columns both add up to a constant. The peer is told that null vector."""
    warm(solver)
    random, levels = np.random.default_rng(3), (size // 10, size // 200)
    dummies = [sp.eye_array(n, format="csr")[random.integers(0, n, size)] for n in levels]
    A = sp.hstack(dummies, format="csr")
    b = A @ random.standard_normal(sum(levels)) + random.standard_normal(size)

    def scaled_lsmr():
        counts = A.sum(axis=0)
        scales = counts.clip(1) ** -0.5
        x = scales * lsmr(A @ sp.diags_array(scales), b, atol=1e-10, btol=1e-10)[0]
        null = np.repeat([1, -1], levels) * (counts > 0)
        return x - null * (null @ x) / (null @ null)

    ours, solution = timed(partial(solver.solve, lf.Problem({"fit": lf.Term(A, b)})))
    theirs, x = timed(scaled_lsmr)
    work = f"Fixed effects, {size:,} rows, {sum(levels):,} levels"
    peer = "SciPy's lsmr on scaled columns, told the null space; unchecked"
    yield Row(work, peer, ours, theirs, relative_error(solution.x, x), None, 0.5, AGREEMENT)


CASES = {
    "sparse-grid": grid_sweep,
    "sparse-mesh": mesh_sweep,
    "sparse-single": single_solve,
    "sparse-shapes": shapes,
    "fixed-effects": fixed_effects,
}
