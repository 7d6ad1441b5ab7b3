import gc
import weakref

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.sparse.linalg import spsolve

import lsqfront as lf
from tests.dense_curve import DenseCurve, best_weight, ill_posed


def mesh_terms(side=40, seed=0):
    """Scattered readings on a grid, with differences along each axis as plain matrices."""
    random = np.random.default_rng(seed)
    step = sp.diags_array([-1.0, 1.0], offsets=[0, 1], shape=(side - 1, side))
    seen = sp.eye_array(side**2, format="csr")[random.random(side**2) < 0.3]
    return {
        "fit": lf.Term(seen, random.standard_normal(seen.shape[0]) + 2),
        "down": lf.Term(sp.kron(step, sp.eye_array(side))),
        "across": lf.Term(sp.kron(sp.eye_array(side), step)),
    }


def reference(terms, weights, C=None, d=None):
    H = sum(weights[name] * (term.A.T @ term.A) for name, term in terms.items())
    g = weights["fit"] * (terms["fit"].A.T @ terms["fit"].b)
    if C is None:
        return spsolve(H.tocsc(), g)
    return spsolve(sp.block_array([[H, C.T], [C, None]], format="csc"), np.r_[g, d])


def relative_error(x, expected):
    return np.linalg.norm(x - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("tol", [1e-5, 1e-8])
def test_every_point_is_within_its_own_estimate(solver, tol):
    terms, weights = mesh_terms(), np.logspace(-3, 3, 30)
    points = list(solver.sweep(lf.Problem(terms), "down", weights, {"across": 0.5}, tol=tol))
    assert sorted(point.weights["down"] for point in points) == list(weights)
    for point in points:
        assert point.status is lf.Status.SOLVED
        assert point.exchange_rate == point.weights["down"]
        assert relative_error(point.x, reference(terms, point.weights)) <= point.error + 1e-12
        assert point.error <= tol


def test_a_surface_shares_one_basis(solver):
    terms, weights = mesh_terms(), np.logspace(-1, 1, 5)
    sweep = solver.sweep(lf.Problem(terms), {"down": weights, "across": weights})
    for point in sweep:
        assert relative_error(point.x, reference(terms, point.weights)) <= 1e-8
    front = sweep.front()
    np.testing.assert_array_equal(front.weights["down"], np.repeat(weights, 5))
    np.testing.assert_array_equal(front.weights["across"], np.tile(weights, 5))
    assert front.knee is None


def test_a_constrained_sweep_keeps_its_multipliers_right(local):
    terms = mesh_terms()
    C, d = sp.random_array((5, 1600), density=0.01, rng=1, format="csr"), np.arange(5.0)
    problem = lf.Problem(terms, {"sums": lf.Equality(C, d)})
    for point in local.sweep(problem, "down", np.logspace(-2, 2, 12)):
        expected = reference(terms, point.weights, C, d)
        assert relative_error(point.x, expected[:1600]) <= 1e-8
        assert relative_error(point.multipliers["sums"], expected[1600:]) <= 1e-6


def test_a_later_weight_reuses_the_basis_and_a_cache_changes_nothing():
    terms = mesh_terms(side=110)
    problem, cached, bare = lf.Problem(terms), lf.local(), lf.local(cache_bytes=0)
    for solver in (cached, bare):
        for point in solver.sweep(problem, "down", np.logspace(-1, 1, 12)):
            point.x[:] = 0  # What a caller does to its x must not reach the cache.
        later = solver.solve(problem, {"down": 0.37})
        assert relative_error(later.x, reference(terms, later.weights)) <= 1e-8
    assert cached.solve(problem, {"down": 2.2}).iterations == 0


def test_zero_is_a_limit_in_a_sweep_and_leaves_no_stale_pattern(solver):
    differences = sp.csr_array(np.diff(np.eye(3), axis=0))
    problem = lf.Problem(
        {"fit": lf.Term(sp.eye_array(3), [0, 8, 0]), "smooth": lf.Term(differences)}
    )
    front = solver.sweep(problem, "smooth", [0, 1]).front()
    np.testing.assert_allclose([p.x for p in front.points], [[0, 8, 0], [2, 4, 2]], atol=1e-12)
    gappy = problem.extended({"fit": lf.Term([[1, 0, 0], [0, 0, 1]], [2, 4])})
    (filled,) = solver.sweep(gappy, "smooth", [0])
    np.testing.assert_allclose(filled.x, [2, 3, 4], atol=1e-12)
    np.testing.assert_allclose(solver.solve(gappy, {"smooth": 0}).x, [2, 0, 4], atol=1e-12)


@pytest.mark.parametrize("seed", range(4))
def test_an_automatic_front_is_monotone_and_convex_with_slope_minus_lambda(solver, seed):
    curve, units = ill_posed(seed), 10.0 ** (5 * seed - 8)
    front = solver.sweep(DenseCurve(curve.A, curve.b, units * curve.L).problem(), "size").front()
    weights, fit, size = front.weights["size"], front.costs["fit"], front.costs["size"]
    assert (weights[0], weights[-1]) == (0, np.inf)
    assert 30 <= len(weights) <= 60
    assert all(point.status is lf.Status.SOLVED for point in front.points)
    np.testing.assert_allclose(fit[:-1], [curve.fit(w * units**2) for w in weights[:-1]], 1e-6)
    assert (np.diff(fit) > 0).all()
    assert (np.diff(size) < 0).all()
    slopes = -np.diff(fit) / np.diff(size)
    assert ((weights[:-1] < slopes) & (slopes < weights[1:])).all()
    for costs in (fit, size):
        assert np.abs(np.diff(costs)).max() < 0.25 * np.ptp(costs)
    corner = best_weight(lambda w: -curve.curvature(w), -7, 0)
    assert corner / 2.5 < front.knee.weights["size"] * units**2 < corner * 2.5


def test_iterating_does_not_hoard_x_but_the_knee_has_its_own(solver):
    gains = np.logspace(0, -4, 3000)
    b = gains**1.3 + 1e-2 * np.random.default_rng(0).standard_normal(3000)
    terms = {"fit": lf.Term(sp.diags_array(gains), b), "size": lf.Term(sp.eye_array(3000))}
    sweep = solver.sweep(lf.Problem(terms), "size", np.logspace(-7, 0, 15))
    held = [weakref.ref(point.x) for point in sweep]
    gc.collect()
    assert not any(reference() is not None for reference in held)
    knee = sweep.front().knee
    assert relative_error(knee.x, gains * b / (gains**2 + knee.weights["size"])) <= 1e-8


def test_costs_only_repeats_and_cancelling(solver):
    problem = ill_posed(0).problem()
    points = list(solver.sweep(problem, "size", [1, 1, 2], solutions=False))
    assert [point.x for point in points] == [None] * 3
    with solver.sweep(problem, "size", np.logspace(-3, 3, 50)) as sweep:
        next(sweep)
    assert list(sweep) == []
    assert len(sweep.front()) == 1


def test_a_sweep_marks_unsolved_points_and_warns_once(solver):
    clash = lf.Equality(np.ones((2, 40)), [0, 1])
    problem = ill_posed(0).problem().extended(constraints={"clash": clash})
    with pytest.warns(lf.SweepWarning, match="'clash' rows 0, 1") as caught:
        points = list(solver.sweep(problem, "size", [1, 2, 3]))
    assert len(caught) == 1
    assert [point.status for point in points] == [lf.Status.INFEASIBLE] * 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("sized", [1]), "Unknown term 'sized'"),
        (("size", [1, -1]), "negative"),
        (("size", [np.nan]), "NaN"),
        (("size", []), "empty"),
        (("size", [np.inf], {"fit": np.inf}), "both have an infinite weight"),
        (("size", [1], {"size": 1}), "both swept and fixed"),
        (({"size": np.ones(1000), "fit": np.ones(1000)},), "limit is 100000"),
    ],
)
def test_bad_sweeps_are_named(solver, arguments, message):
    with pytest.raises(lf.ProblemError, match=message):
        solver.sweep(ill_posed(0).problem(), *arguments)


@pytest.mark.parametrize("seed", [0, 2])
def test_a_dense_ridge_sweep_is_within_its_estimates(local, seed):
    curve = ill_posed(seed, rows=330 - 50 * seed, columns=250)
    for point in local.sweep(curve.problem(), "size", np.logspace(-9, 3, 25), tol=1e-6):
        weight = point.weights["size"]
        assert relative_error(point.x, curve.x(weight)) <= point.error + 1e-11
        assert point.costs["fit"] == pytest.approx(curve.fit(weight), rel=1e-6)
        assert point.costs["size"] == pytest.approx(curve.size(weight), rel=1e-6)


def test_a_large_surface_is_right():
    """Large enough for the compiled passes over the basis."""
    known = np.random.default_rng(0).random((400, 300)) < 0.5
    problem = lf.models.restore_image(np.random.default_rng(1).random(known.shape), known)
    fit, smooth = problem.terms["fit"], problem.terms["smooth"].A.to_sparse()
    for point in lf.local().sweep(problem, {"smooth": [0.1, 1, 10], "size": [0.5, 1]}):
        x, weights = point.x.ravel(), point.weights
        gradient = known.ravel() * (x - fit.b) + weights["smooth"] * (smooth.T @ (smooth @ x))
        # No eigenvalue is below the weight of ‖x‖², so the gradient bounds the error.
        bound = np.linalg.norm(gradient + weights["size"] * x) / weights["size"]
        assert bound <= 1e-6 * np.linalg.norm(x)


def test_a_problem_beyond_memory_is_refused_before_anything_is_allocated(local):
    with pytest.raises(lf.ProblemError, match="1000000000000 unknowns"):
        local.solve(lf.Problem({"size": lf.Term(lf.ops.Identity(10**12))}))


@pytest.mark.parametrize("has_slopes", [False, True])
@pytest.mark.parametrize("pinned", [[7], [7, 99]])
def test_multipliers_stay_right_under_a_stiff_term(local, has_slopes, pinned):
    random = np.random.default_rng(0)
    edges, data = lf.ops.GridDifferences((20, 20)).to_sparse(), random.standard_normal(400)
    slopes = random.standard_normal(edges.shape[0]) if has_slopes else None
    terms = {"fit": lf.Term(lf.ops.Identity(400), data), "smooth": lf.Term(edges, slopes)}
    row = sp.csr_array(np.eye(400)[pinned].sum(axis=0, keepdims=True))
    problem = lf.Problem(terms, {"pin": lf.Equality(row, [0.3])})
    for point in local.sweep(problem, "smooth", [1, 3, 1e10, 3e10, 1e15, 3e15, 1e16]):
        # The differences exert no net force, so the constraint balances the fit alone.
        expected = np.sum(data - point.x) / len(pinned)
        assert point.multipliers["pin"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("grid", "method"), [((37, 38, 39), "cg"), ((3, 130, 131), "cholesky")])
def test_a_solid_mesh_is_iterated_and_a_thin_one_factored(local, grid, method):
    edges = lf.ops.GridDifferences(grid).to_sparse()
    planted = np.random.default_rng(0).standard_normal(edges.shape[1])
    fit = lf.Term(sp.eye_array(planted.size), planted + edges.T @ (edges @ planted))
    problem = lf.Problem({"fit": fit, "smooth": lf.Term(edges)})
    for forced in (None, "cholesky"):
        solution = local.solve(problem, method=forced)
        assert solution.method == (forced or method)
        assert np.linalg.norm(solution.x - planted) <= 1e-8 * np.linalg.norm(planted)
