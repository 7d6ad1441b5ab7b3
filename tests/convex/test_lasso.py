"""Coordinate descent for the lasso, against closed forms, planted answers and Clarabel."""

import clarabel
import numpy as np
import pytest
import scipy.sparse as sp

import lsqfront as lf

METHOD = "coordinate-descent"
HARDSHIPS = "none", "correlated", "duplicated", "zero", "scaled", "exact", "tiny", "sparse"


def lasso(A, b, **named):
    size = lf.Term(lf.ops.Identity(A.shape[1]), loss="l1")
    return lf.Problem({"fit": lf.Term(A, b), "size": size}, **named)


def random_lasso(seed):
    """With some of: row weights, free unknowns, a target, a ridge, a second matrix and bounds."""
    rng, hardship = np.random.default_rng(seed), HARDSHIPS[seed % len(HARDSHIPS)]
    rows, size = rng.integers(4, 70, 2)
    A = rng.standard_normal((rows, size))
    if hardship == "correlated":
        A = A.cumsum(axis=1).cumsum(axis=1) if rng.random() < 0.5 else 1e-3 * A + A[:, :1]
    elif hardship == "duplicated":
        A[:, 2:] = A[:, rng.integers(1, size // 2 + 2, size - 2)] * rng.choice([1, -1, 2], size - 2)
    elif hardship == "zero":
        A *= rng.random(size) < 0.7
    elif hardship == "sparse":
        A *= rng.random(A.shape) < 0.2
    b = A @ (rng.standard_normal(size) * (rng.random(size) < 0.3))
    b += (hardship != "exact") * rng.standard_normal(rows)
    weight = (np.abs(A.T @ b).max() or 1) * 10 ** rng.uniform(-4, 0.5)
    if hardship == "scaled":
        A *= 10 ** rng.uniform(-4, 4, size)
    elif hardship == "tiny":
        weight *= 1e-5

    def sometimes(value, otherwise=None):
        return value if rng.random() < 0.3 else otherwise

    picks = sp.diags_array(sometimes(rng.uniform(-3, 3, size), np.ones(size))).tocsr()
    picks = picks[sometimes(1, 0) :]
    count = picks.shape[0]
    terms = {
        "fit": lf.Term(
            sp.csr_array(A) if hardship == "sparse" else A,
            b,
            sometimes(0.01, 1),
            sometimes(rng.random(rows) * (rng.random(rows) < 0.9)),
        ),
        "size": lf.Term(
            picks,
            sometimes(rng.standard_normal(count)),
            weight,
            sometimes(rng.uniform(0.1, 2, count)),
            loss="l1",
        ),
    }
    terms |= sometimes({"ridge": lf.Term(lf.ops.Identity(size), weight=rng.random())}, {})
    terms |= sometimes({"more": lf.Term(rng.standard_normal((3, size)), rng.random(3))}, {})
    return lf.Problem(terms, bounds=sometimes((0, np.inf), sometimes((-0.3, rng.random(size)))))


def total_cost(problem, x):
    total = 0.0
    for term in problem.terms.values():
        misfit = np.abs(term.A.apply(x) - (0 if term.b is None else term.b))
        weights = 1 if term.row_weights is None else term.row_weights
        total += term.weight * np.sum(weights * misfit ** (1 if term.loss == "l1" else 2))
    return total


def by_clarabel(problem, unit):
    """Each row has an unknown of its own: its residual, or for l1 a bound on that."""
    terms, size = list(problem.terms.values()), problem.size
    A = sp.vstack([term.A.to_sparse() for term in terms], "csr")
    b, weights, is_l1 = (
        np.concatenate([np.broadcast_to(of(term), term.A.shape[0]) for term in terms])
        for of in (
            lambda t: 0.0 if t.b is None else t.b,
            lambda t: t.weight / unit * (1 if t.row_weights is None else t.row_weights),
            lambda t: t.loss == "l1",
        )
    )
    above, below = (sp.hstack([sign * A, -sp.eye_array(b.size)], "csr") for sign in (1, -1))
    own = sp.eye_array(size, size + b.size).tocsr()
    lower, upper = (np.broadcast_to(side, size) for side in problem.bounds or (-np.inf, np.inf))
    has_lower, has_upper = np.isfinite(lower), np.isfinite(upper)
    rows = sp.vstack([above[~is_l1], above[is_l1], below[is_l1], own[has_upper], -own[has_lower]])
    sides = np.r_[b[~is_l1], b[is_l1], -b[is_l1], upper[has_upper], -lower[has_lower]]
    equal, settings = int(np.sum(~is_l1)), clarabel.DefaultSettings()
    settings.verbose, settings.tol_gap_abs, settings.tol_gap_rel = False, 1e-13, 1e-13
    solver = clarabel.DefaultSolver(
        sp.diags_array(np.r_[np.zeros(size), 2 * weights * ~is_l1]).tocsc(),
        np.r_[np.zeros(size), weights * is_l1],
        rows.tocsc(),
        sides,
        [clarabel.ZeroConeT(equal), clarabel.NonnegativeConeT(sides.size - equal)],
        settings,
    )
    return np.clip(solver.solve().x[:size], lower, upper)


def attempt(solver, problem, **options):
    try:
        return solver.solve(problem, method=METHOD, **options)
    except lf.SolveError as failure:
        return failure.solution


def planted(A, support, weight, seed=0):
    """b and the columns' factors that make a chosen x the minimiser, after Nesterov (2013)."""
    rng = np.random.default_rng(seed)
    residual, x = rng.standard_normal(A.shape[0]), np.zeros(A.shape[1])
    slopes = 2 * A.T @ residual
    chosen = np.argsort(-np.abs(slopes))[:support]
    factors = np.minimum(1, rng.uniform(0.5, 0.99, x.size) * weight / (np.abs(slopes) + 1e-300))
    factors[chosen] = weight / np.abs(slopes[chosen])
    x[chosen] = np.sign(slopes[chosen]) * rng.uniform(0.5, 2, support)
    A = A @ sp.diags_array(factors)
    return lasso(A, A @ x + residual), x


@pytest.mark.parametrize("first", range(len(HARDSHIPS)), ids=HARDSHIPS)
def test_no_error_is_below_the_excess_over_clarabel(first):
    solved = 0
    for seed in range(first, 160, len(HARDSHIPS)):
        problem, tol = random_lasso(seed), [1e-8, 1e-8, 1e-2][seed % 3]
        found = attempt(lf.local(), problem, tol=tol)
        cost, solved = total_cost(problem, found.x), solved + found.status.ok
        least = total_cost(problem, by_clarabel(problem, cost or 1))
        assert cost <= least * (1 + found.error + 1e-12), seed
        stated = sum(found.weights[name] * found.costs[name] for name in problem.terms)
        assert stated == pytest.approx(cost, rel=1e-8), seed
    assert solved >= 19


def test_orthogonal_columns_give_the_soft_threshold():
    rng = np.random.default_rng(0)
    A, b = np.linalg.qr(rng.standard_normal((90, 40)))[0], rng.standard_normal(90)
    weights = np.geomspace(1e-3, 10, 12)
    points = list(lf.local().sweep(lasso(A, b), "size", weights))
    assert [point.weights["size"] for point in points] == sorted(weights, reverse=True)
    for point in points:
        exact = np.sign(A.T @ b) * np.maximum(np.abs(A.T @ b) - point.weights["size"] / 2, 0)
        assert point.method == METHOD
        np.testing.assert_allclose(point.x, exact, rtol=1e-7, atol=0)


@pytest.mark.parametrize("shape", [(200, 900), (900, 200), (12_000, 20_000)], ids=str)
def test_a_planted_answer_has_its_zeros_exactly(shape):
    rng = np.random.default_rng(1)
    if shape[1] > 1000:
        A = sp.random_array(shape, density=1e-3, rng=rng, data_sampler=rng.standard_normal).tocsr()
    else:
        A = rng.standard_normal(shape) + rng.standard_normal((shape[0], 1))
    problem, x = planted(A, min(shape) // 2, 3.0)
    found = lf.local().solve(problem, {"size": 3.0}, tol=1e-10)
    assert found.method == METHOD
    np.testing.assert_allclose(found.x, x, rtol=1e-4, atol=0)


def test_a_weight_below_the_slopes_rounding_gives_least_squares():
    rng = np.random.default_rng(2)
    A, b = rng.standard_normal((60, 20)), rng.standard_normal(60)
    found = lf.local().solve(lasso(A, b), {"size": 1e-30}, method=METHOD)
    np.testing.assert_allclose(found.x, np.linalg.lstsq(A, b)[0], rtol=1e-7)


def test_new_data_and_other_weights_of_the_squares_share_nothing_stale():
    problem, solver = random_lasso(0), lf.local()
    problem = problem.extended({"ridge": lf.Term(lf.ops.Identity(problem.size))})
    other = problem.with_data({"fit": problem.terms["fit"].b[::-1]})
    for each, ridge in (problem, 1.0), (other, 1.0), (other, 30.0), (problem, 0.0):
        weights = {"ridge": ridge, "size": 0.5}
        warm, cold = (s.solve(each, weights, method=METHOD) for s in (solver, lf.local()))
        np.testing.assert_allclose(warm.x, cold.x, atol=1e-6)


def test_a_limit_leaves_an_honest_error():
    problem, x = planted(np.random.default_rng(3).standard_normal((200, 900)), 150, 1.0)
    stopped = attempt(lf.local(), problem, max_iterations=3)
    assert stopped.status is lf.Status.LIMIT
    assert 1e-8 < total_cost(problem, stopped.x) / total_cost(problem, x) - 1 <= stopped.error


@pytest.mark.parametrize(
    ("size", "reason"),
    [
        (lf.Term(np.eye(4), loss="huber"), "not l1 on single rows"),
        (lf.Term(np.ones((2, 4)), loss="l1"), "single unknowns"),
        (lf.Term(sp.eye_array(4).tocsr()[[0, 0, 1]], loss="l1"), "more than one l1 row"),
    ],
)
def test_it_says_why_it_cannot_serve(size, reason):
    problem = lf.Problem({"fit": lf.Term(np.tri(5, 4), np.arange(5)), "size": size})
    with pytest.raises(lf.ProblemError, match=reason):
        lf.local().solve(problem, method=METHOD)
