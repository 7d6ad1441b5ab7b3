"""Sweeps of plain matrices share one decomposition, down to weights that AᵀA cannot resolve."""

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp

import lsqfront as lf
from lsqfront_server.engine.backend.extended import Pair, product
from tests.solvers.direct.common import differences, grid_differences
from tests.solvers.direct.oracle import minimiser
from tests.solvers.krylov.test_least_norm import integers, noise, scattered

WEIGHTS = np.logspace(-12, 4, 9)
CORE = scattered(3000, 1100)
REPEATED = sp.hstack([CORE, CORE[:, :10]], format="csr")


def ridge(A, b, row_weights=None):
    size = lf.Term(lf.ops.Identity(A.shape[1]))
    return lf.Problem({"fit": lf.Term(A, b, 1, row_weights), "size": size})


def assert_within_its_error(point, expected):
    assert point.status is lf.Status.SOLVED
    assert np.linalg.norm(point.x - expected) <= (point.error + 1e-12) * np.linalg.norm(expected)


@pytest.mark.parametrize(
    "A",
    [CORE, CORE.T, REPEATED, REPEATED.T, integers(0, 40, 300), scattered(100, 2000)],
    ids=["tall", "wide", "repeated columns", "repeated rows", "dense", "few rows"],
)
def test_a_ridge_sweep_matches_the_filtered_spectrum(local, A):
    b, roots = noise(A.shape[0]), np.linspace(0.5, 1, A.shape[0])
    weighted = sp.diags_array(roots) @ sp.csr_array(A)
    is_wide = A.shape[0] < A.shape[1]
    tall = weighted.T if is_wide else weighted
    values, vectors = scipy.linalg.eigh((tall.T @ tall).toarray(), driver="evd")
    values, vectors = values[values > 1e-9], vectors[:, values > 1e-9]
    pull = (roots * b if is_wide else tall.T @ (roots * b)) @ vectors
    for point in local.sweep(ridge(A, b, roots**2), "size", WEIGHTS):
        x = vectors @ (pull / (values + point.weights["size"]))
        x = tall @ x if is_wide else x
        assert point.method == "ridge"
        assert_within_its_error(point, x)
        assert point.costs["size"] == pytest.approx(x @ x)
        assert point.costs["fit"] == pytest.approx(np.sum((weighted @ x - roots * b) ** 2))


@pytest.mark.parametrize("weight", [1e-10, 1e-3, 10])
def test_a_wide_ridge_fit_with_uneven_rows(local, weight):
    A, u = sp.diags_array(np.logspace(0, -3, 1100)) @ CORE.T, noise(1100)
    solution = local.solve(ridge(A, A @ (A.T @ u) + weight * u), {"size": weight})
    assert solution.method == "ridge"
    assert_within_its_error(solution, A.T @ u)


def test_cross_validation_of_a_wide_fit_finds_the_least_score(local):
    A = integers(1, 60, 250) * np.logspace(0, -6, 250)
    b = A @ noise(250) + 3 * noise(60)
    left, values, _ = np.linalg.svd(A, full_matrices=False)
    weights = np.logspace(-4, 5, 2000)
    shares = weights[:, None] / (values**2 + weights[:, None])
    scores = np.sum((shares * (b @ left)) ** 2, axis=1) / shares.sum(axis=1) ** 2
    chosen = local.choose(ridge(A, b), "size", lf.GCV())
    assert chosen.weights["size"] == pytest.approx(weights[scores.argmin()], rel=0.1)


@pytest.mark.parametrize("order", [0, 1, 2])
def test_an_ill_posed_sweep_reaches_weights_far_below_rounding(local, order):
    A, D, b = scipy.linalg.hilbert(16), differences(16, order).toarray(), noise(16)
    problem = lf.Problem({"fit": lf.Term(A, b), "smooth": lf.Term(D)})
    for point in local.sweep(problem, "smooth", [1e-20, 1e-15, 1e-8, 1, 1e15]):
        penalty = D, np.zeros(len(D)), point.weights["smooth"], 1.0
        assert point.method == "spectral"
        assert_within_its_error(point, minimiser([(A, b, 1.0, 1.0), penalty]))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("order", ["C", "F"])
def test_large_dense_products_are_exact_on_integers(transposed, order):
    random = np.random.default_rng(0)
    matrix = random.integers(-(2**40), 2**40, (701, 333))
    x = random.integers(-(2**40), 2**40, matrix.shape[not transposed])
    found = product(np.asarray(matrix, float, order), Pair.of(1.0 * x), transposed)
    exact = (matrix.T if transposed else matrix).astype(object) @ x.astype(object)
    assert [int(a) + int(b) for a, b in zip(found.high, found.low, strict=True)] == list(exact)


def test_long_sums_and_products_are_exact_on_integers():
    a, b, c = np.random.default_rng(0).integers(-(2**31), 2**31, (3, 60_000))
    first, second = Pair.of(1.0 * a) * Pair.of(1.0 * b), Pair.of(1.0 * c) * Pair.of(np.array(3.0))
    found = first * second - first + 1.0 * c
    exact = a.astype(object) * b * (3 * c - 1) + c
    assert [int(x) + int(y) for x, y in zip(found.high, found.low, strict=True)] == list(exact)


@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize("constraints", [0, 3])
def test_a_dense_sweep_matches_the_optimality_conditions(local, order, constraints):
    A, D, b = integers(2, 3000, 60), differences(60, order).toarray(), noise(3000)
    C, d = integers(3, constraints, 60), noise(constraints)
    terms = {"fit": lf.Term(A, b, 2), "smooth": lf.Term(D)}
    problem = lf.Problem(terms, {"rows": lf.Equality(C, d)} if constraints else {})
    for point in local.sweep(problem, "smooth", np.logspace(-3, 7, 6)):
        H = 2 * A.T @ A + point.weights["smooth"] * D.T @ D
        system = np.block([[H, C.T], [C, np.zeros((constraints, constraints))]])
        x, z = np.split(np.linalg.solve(system, np.r_[2 * A.T @ b, d]), [60])
        assert point.method == "spectral"
        assert_within_its_error(point, x)
        assert point.costs["fit"] == pytest.approx(np.sum((A @ x - b) ** 2), rel=1e-8)
        assert point.costs["smooth"] == pytest.approx(np.sum((D @ x) ** 2), rel=1e-8)
        np.testing.assert_allclose(point.multipliers.get("rows", []), z, 1e-7)


def test_the_limits_of_a_wide_ridge_sweep(local):
    A, b = integers(4, 30, 900), noise(30)
    points = {p.weights["size"]: p for p in local.sweep(ridge(A, b), "size", [0, 1, np.inf])}
    assert_within_its_error(points[0], np.linalg.pinv(A) @ b)
    assert {point.rank for point in (points[0], points[1])} == {900}
    assert not points[np.inf].x.any()
    assert points[np.inf].costs["fit"] == pytest.approx(b @ b)


def test_a_wide_ridge_sweep_of_many_right_hand_sides(local):
    A, b, trust = integers(5, 50, 300), integers(6, 50, 10), np.linspace(0, 2, 50)
    for point in local.sweep(ridge(A, b, trust), "size", [1e-2, 1, 1e4], fixed={"fit": 3}):
        rows = 3 * trust[:, None]
        u = np.linalg.solve(rows * A @ A.T + point.weights["size"] * np.eye(50), rows * b)
        assert point.method == "ridge"
        assert_within_its_error(point, A.T @ u)


@pytest.mark.parametrize("penalty", ["line", "grid", "anchored", "bending"])
def test_a_wide_random_fit_with_a_sparse_penalty(local, penalty):
    A, b = scattered(500, 1225), noise(500)
    D = {
        "line": differences(1225),
        "grid": grid_differences(35),
        "anchored": sp.vstack([grid_differences(35), sp.eye_array(1, 1225)]),
        "bending": differences(1225, 2),
    }[penalty]
    problem = lf.Problem({"fit": lf.Term(A, b), "smooth": lf.Term(D)})
    for point in local.sweep(problem, "smooth", np.logspace(-1, 2, 8)):
        H = (A.T @ A + point.weights["smooth"] * D.T @ D).toarray()
        assert (point.method == "lanczos") == (penalty != "bending")
        assert_within_its_error(point, scipy.linalg.solve(H, A.T @ b, assume_a="pos"))


def test_the_multiplier_of_a_pin_survives_heavy_smoothing(local):
    """Smoothing cannot see a constant, so the force on the pin balances the whole misfit."""
    b, terms = noise(40), {"smooth": lf.Term(differences(40).toarray())}
    terms["fit"] = lf.Term(np.eye(40), b)
    problem = lf.Problem(terms, {"pin": lf.Equality(np.eye(1, 40), [2])})
    for point in local.sweep(problem, "smooth", np.logspace(0, 16, 9)):
        assert point.multipliers["pin"] == pytest.approx(np.sum(b - point.x), rel=1e-6)


@pytest.mark.parametrize("size", [1300, 5000])
def test_the_smoothest_exact_fit_of_a_wide_random_matrix(local, size):
    """DᵀDx = Aᵀu makes x the answer. The last row is empty, so only the cost sees its reading."""
    A, D, u = scattered(size // 3, size), differences(size), noise(size // 3)
    flat = A @ np.ones(size)
    pull = A.T @ (u - flat * (flat @ u) / (flat @ flat))
    x = np.r_[0, -pull.cumsum()[:-1].cumsum()]
    fit = lf.Term(sp.vstack([A, sp.csr_array((1, size))]), np.r_[A @ x, 1e3])
    (point,) = local.sweep(lf.Problem({"fit": fit, "smooth": lf.Term(D)}), "smooth", [0], tol=1e-7)
    assert (point.method, point.rank) == ("lanczos", size)
    assert point.costs["fit"] == pytest.approx(1e6)
    assert_within_its_error(point, x)


@pytest.mark.filterwarnings("ignore::lsqfront.SweepWarning")
@pytest.mark.parametrize("gap", [0, 1e-7, 1e-12])
def test_an_exact_fit_of_nearly_dependent_rows_is_left_to_other_methods(local, gap):
    A = integers(7, 30, 90)
    A[1] = A[0] + gap * noise(90)
    terms = {"fit": lf.Term(A, A @ noise(90)), "smooth": lf.Term(differences(90))}
    (point,) = local.sweep(lf.Problem(terms), "smooth", [0], method="lanczos")
    assert point.status is lf.Status.INACCURATE


@pytest.mark.parametrize("columns", [1, 9])
@pytest.mark.parametrize("pieces", [1, 3])
def test_a_sweep_on_a_graph_keeps_each_piece_level(local, pieces, columns):
    """The last unknown is a piece by itself."""
    edges = sp.block_diag([*[grid_differences(15)] * pieces, sp.csr_array((1, 1))], format="csr")
    laplacian, b = edges.T @ edges, integers(8, edges.shape[0], columns).squeeze()
    values, vectors = scipy.linalg.eigh(laplacian.toarray())
    values, vectors = values[pieces + 1 :], vectors[:, pieces + 1 :]
    problem = lf.Problem({"fit": lf.Term(edges, b), "bend": lf.Term(laplacian)})
    for point in local.sweep(problem, "bend", [0, *np.logspace(-3, 3, 7), np.inf]):
        weight = point.weights["bend"]
        x = vectors / (values + weight * values**2) @ (vectors.T @ (edges.T @ b))
        assert point.status is lf.Status.SOLVED
        assert np.linalg.norm(point.x - x) <= 1e-8 * np.linalg.norm(x) + 1e-20
        if 0 < weight < np.inf:
            assert (point.method, point.rank) == ("levelled", values.size)


def test_a_graph_that_row_weights_cut_in_two_gets_the_least_norm_answer(local):
    D, kept, b = differences(400), np.arange(399) != 199, noise(399)
    terms = {"fit": lf.Term(D, b, 1, kept), "flat": lf.Term(D, None, 1, kept)}
    heights = np.r_[0, b.cumsum()].reshape(2, 200)
    x = (heights - heights.mean(axis=1, keepdims=True)).ravel()
    for point in local.sweep(lf.Problem(terms), "flat", [0.1, 1, 10]):
        assert_within_its_error(point, x / (1 + point.weights["flat"]))


def test_infinite_smoothing_of_a_random_fit_is_the_best_constant(local):
    b, flat = noise(3000), CORE @ np.ones(1100)
    problem = lf.Problem({"fit": lf.Term(CORE, b), "smooth": lf.Term(lf.ops.Differences(1100))})
    solution = local.solve(problem, {"smooth": np.inf})
    assert solution.method == "cg"
    assert_within_its_error(solution, np.full(1100, flat @ b / (flat @ flat)))
