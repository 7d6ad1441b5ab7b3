"""Less usual shapes of matrix, at the default tolerance, against the best plain tool."""

from functools import partial

import numpy as np
import scipy.linalg
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, cg, lsqr, spsolve

import lsqfront as lf
from benchmarks.harness import AGREEMENT, Row, relative_error, timed, timed_sweep, unseen
from benchmarks.peers import FACTOR, analyse, factor_per_weight

LSQR_TOLERANCES = {"atol": 1e-11, "btol": 1e-11}
"""These give an error in x of about 1e-9 on the random matrices."""


def spread(values):
    return values[len(values) * np.array([1, 2, 3]) // 4]


def sweep_row(solver, work, problem, weights, peer_name, peer_seconds, peer_solutions):
    """The peer's solutions are at `spread(weights)`."""
    ours, _, kept = timed_sweep(solver, problem, "smooth", weights, set(spread(weights)))
    pairs = zip(spread(weights), peer_solutions, strict=True)
    error = max(relative_error(kept[weight], x) for weight, x in pairs)
    title = f"{work}, {len(weights)} weights"
    return Row(title, peer_name, ours, peer_seconds, error, None, 2, AGREEMENT)


def solve_row(solver, work, A, b, peer_name, peer):
    problem = lf.Problem({"fit": lf.Term(A, b)})
    ours, solution = timed(lambda: solver.solve(problem))
    seconds, x = timed(lambda: peer(A, b))
    title, note = f"{work}, {shape_of(A)}", f"by {solution.method}; {AGREEMENT}"
    return Row(title, peer_name, ours, seconds, relative_error(solution.x, x), None, 1, note)


def shape_of(matrix):
    return "{:,} × {:,}".format(*matrix.shape)


def gappy(shape, share):
    random = np.random.default_rng(7)
    waves = np.sin(np.indices(shape).sum(axis=0) / 23) + 0.1 * random.standard_normal(shape)
    return lf.models.restore_image(waves, random.random(shape) < share, colour=False)


def as_matrices(problem):
    terms = {name: problem.terms[name] for name in ("fit", "smooth")}
    return lf.Problem(
        {n: lf.Term(t.A.to_sparse(), t.b, 1, t.row_weights) for n, t in terms.items()}
    )


def scattered(random, rows, columns):
    density, draw = 6 / min(rows, columns), random.standard_normal
    return sp.random_array((rows, columns), density=density, rng=random, data_sampler=draw).tocsr()


def graded(random, rows, columns, condition):
    left, right = (np.linalg.qr(random.standard_normal((n, columns)))[0] for n in (rows, columns))
    return left * np.geomspace(1, 1 / condition, columns) @ right


def sweeps(solver):
    usual, wide = np.logspace(-3, 3, 20), np.logspace(-8, 8, 33)
    for work, problem, weights in (
        ("Raw matrices of a 351 × 349 grid", as_matrices(gappy((351, 349), 0.3)), usual),
        ("The same over 16 decades", unseen(as_matrices(gappy((351, 349), 0.3))), wide),
        ("Raw matrices of a 36³ mesh", as_matrices(gappy((36, 36, 36), 0.3)), usual),
    ):
        peer = factor_per_weight(problem, weights, spread(weights))
        yield sweep_row(solver, work, problem, weights, peer.name, peer.seconds, peer.solutions)


def graph_sweep(solver):
    edges, weights = lf.ops.GridDifferences((120, 120)).to_sparse(), np.logspace(-4, 3, 20)
    b = np.random.default_rng(6).standard_normal(edges.shape[0])
    laplacian = edges.T @ edges

    def problem(columns):
        fit, smooth = lf.Term(edges[:, columns], b), lf.Term(laplacian[:, columns])
        return lf.Problem({"fit": fit, "smooth": smooth})

    peer = factor_per_weight(problem(slice(1, None)), weights, spread(weights))
    solutions = [x - x.mean() for x in np.insert(peer.solutions, 0, 0.0, axis=1)]
    work, name = "A 120² graph whose terms both ignore a constant", f"{peer.name}, told so"
    yield sweep_row(solver, work, problem(slice(None)), weights, name, peer.seconds, solutions)


def uneven_graph(solver, nodes=1500, links=7500):
    """Random edges whose scales span sixteen powers of two. The peer is told the null space."""
    random, identity = np.random.default_rng(8), sp.eye_array(nodes, format="csr")
    ends = random.integers(nodes, size=(2, links))
    scales = sp.diags_array(2.0 ** random.integers(-8, 8, links))
    edges, b = scales @ (identity[ends[0]] - identity[ends[1]]), random.standard_normal(links)
    laplacian = edges.T @ edges

    def by_spsolve():
        normal = (laplacian + laplacian @ laplacian).tocsc()[1:, 1:]
        x = np.r_[0, spsolve(normal, (edges.T @ b)[1:])]
        return x - x.mean()

    solver.solve(as_matrices(gappy((150, 150), 0.3)))
    problem = lf.Problem({"fit": lf.Term(edges, b), "smooth": lf.Term(laplacian)})
    ours, solution = timed(partial(solver.solve, problem))
    seconds, x = timed(by_spsolve)
    work, peer = f"A random graph of {nodes:,} nodes with uneven edges", "`spsolve`, told so"
    note = f"by {solution.method}; {AGREEMENT}"
    yield Row(work, peer, ours, seconds, relative_error(solution.x, x), None, 0.5, note)


def solves(solver):
    random = np.random.default_rng(3)
    tall = scattered(random, 60_000, 20_000)
    edges = lf.ops.GridDifferences((300, 300)).to_sparse()

    def by_lsqr(A, b):
        return lsqr(A, b, **LSQR_TOLERANCES)[0]

    def by_grounding(A, b):
        free = A[:, 1:]
        gram = (free.T @ free).tocsc()
        x = np.r_[0, analyse(gram)(gram)(free.T @ b)]
        return x - x.mean()

    def by_cg(A, b):
        transposed = A.T.tocsr()
        normal = LinearOperator((A.shape[1],) * 2, lambda x: transposed @ (A @ x), dtype=float)
        return cg(normal, transposed @ b, rtol=1e-11)[0]

    sums = sp.csr_array(random.random((3, edges.shape[1])))
    repeated = sp.hstack([tall, tall[:, :500]], format="csr")
    bordered = sp.vstack([edges, 0.03 * sp.eye_array(edges.shape[1]), sums], format="csr")
    for work, A, *peer in (
        ("A tall random matrix", tall, "SciPy's lsqr", by_lsqr),
        ("A wide random matrix", tall.T.tocsr(), "SciPy's lsqr", by_lsqr),
        ("A random matrix with repeated columns", repeated, "SciPy's lsqr", by_lsqr),
        ("A singular grid", edges, f"{FACTOR}, told the null space; unchecked", by_grounding),
        ("A 300² grid with three dense rows", bordered, "SciPy's CG", by_cg),
    ):
        yield solve_row(solver, work, A, random.standard_normal(A.shape[0]), *peer)


def random_sweeps(solver):
    random, weights = np.random.default_rng(4), np.logspace(-4, 3, 20)
    tall = scattered(random, 60_000, 20_000)
    for work, A in (
        ("Ridge, tall random", tall),
        ("Ridge, wide random", tall.T.tocsr()),
        ("Ridge, repeated columns", sp.hstack([tall, tall[:, :500]], format="csr")),
    ):
        b = random.standard_normal(A.shape[0])
        size = lf.Term(lf.ops.Identity(A.shape[1]))
        problem = lf.Problem({"fit": lf.Term(A, b), "smooth": size})
        seconds, solutions = timed(partial(ridge_by_cg, A, b, weights))
        name = "SciPy's CG on the shorter side, warm-started"
        yield sweep_row(
            solver, f"{work}, {shape_of(A)}", problem, weights, name, seconds, spread(solutions)
        )
    edges, weights = lf.ops.GridDifferences((100, 100)).to_sparse(), np.logspace(-2, 3, 20)
    for work, rows in (("Smoothing, wide random", 4000), ("Smoothing, tall random", 30_000)):
        A, b = scattered(random, rows, 10_000), random.standard_normal(rows)
        problem = lf.Problem({"fit": lf.Term(A, b), "smooth": lf.Term(edges)})
        seconds, solutions = timed(partial(warm_cg, A, A.T @ b, edges.T @ edges, weights))
        title, name = f"{work}, {shape_of(A)}", "SciPy's CG, warm-started"
        yield sweep_row(solver, title, problem, weights, name, seconds, spread(solutions))


def warm_cg(A, pull, penalty, weights):
    """A row for each weight: the solution of (AᵀA + weight × penalty) v = pull."""
    transposed, v, solutions = A.T.tocsr(), None, []
    for weight in weights[::-1]:
        normal = LinearOperator(
            penalty.shape, lambda v, w=weight: transposed @ (A @ v) + w * (penalty @ v), dtype=float
        )
        solutions.append(v := cg(normal, pull, v, rtol=1e-10)[0])
    return np.array(solutions[::-1])


def ridge_by_cg(A, b, weights):
    identity = sp.eye_array(min(A.shape))
    if A.shape[0] < A.shape[1]:
        return warm_cg(A.T.tocsr(), b, identity, weights) @ A
    return warm_cg(A, A.T @ b, identity, weights)


def dense(solver):
    random = np.random.default_rng(5)
    normal = random.standard_normal

    def by_gelsy(A, b):
        return scipy.linalg.lstsq(A, b, 1e-12, check_finite=False, lapack_driver="gelsy")[0]

    def by_svd(A, b, weights):
        left, values, right = scipy.linalg.svd(A, full_matrices=False, check_finite=False)
        return values * (b @ left) / (values**2 + weights[:, None]) @ right

    for work, A in (
        ("Dense and tall", normal((4000, 1000))),
        ("Dense and wide", normal((1000, 4000))),
        ("Dense of rank 600", normal((4000, 600)) @ normal((600, 1000))),
        ("Dense with condition number 1e10", graded(random, 4000, 1000, 1e10)),
    ):
        yield solve_row(solver, work, A, normal(len(A)), "SciPy's lstsq, gelsy", by_gelsy)
    for work, A, weights in (
        ("Ridge, dense and wide", normal((1000, 4000)), np.logspace(-4, 4, 20)),
        ("Ridge from 1e-16, ill-posed", graded(random, 2000, 1000, 1e16), np.logspace(-16, 0, 20)),
    ):
        b = normal(len(A))
        size = lf.Term(lf.ops.Identity(A.shape[1]))
        problem = lf.Problem({"fit": lf.Term(A, b), "smooth": size})
        seconds, solutions = timed(partial(by_svd, A, b, weights))
        title, name = f"{work}, {shape_of(A)}", "an SVD filter, unchecked"
        yield sweep_row(solver, title, problem, weights, name, seconds, spread(solutions))


CASES = {
    "sweeps": sweeps,
    "graph_sweep": graph_sweep,
    "uneven_graph": uneven_graph,
    "solves": solves,
    "random_sweeps": random_sweeps,
    "dense": dense,
}
