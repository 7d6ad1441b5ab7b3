import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp

import lsqfront as lf
from tests.dense_curve import DenseCurve, best_weight, ill_posed

SHAPES = [(0, 60, 40), (1, 60, 40), (2, 40, 60), (3, 400, 260)]


@pytest.mark.parametrize(("seed", "rows", "columns"), SHAPES)
@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
def test_rules_match_the_svd(local, seed, rows, columns, convert):
    curve = ill_posed(seed, rows, columns)
    problem, budget = curve.problem(convert), curve.size(1e-3)
    expected = {
        lf.GCV(): best_weight(curve.gcv),
        lf.Knee(): best_weight(lambda w: -curve.curvature(w), -7, 0),
        lf.Discrepancy(1e-2): curve.weight_where(curve.fit, rows * 1e-4),
        lf.Budget("size", budget): 1e-3,
        lf.Budget("fit", curve.fit(0.05)): 0.05,
    }
    for rule, weight in expected.items():
        chosen = local.choose(problem, "size", rule)
        assert chosen.weights["size"] == pytest.approx(weight, rel=0.01), rule
        np.testing.assert_allclose(chosen.x, curve.x(chosen.weights["size"]), atol=1e-7)
        if isinstance(rule, lf.Budget):
            assert chosen.costs[rule.term] <= rule.at_most


def test_choice_follows_the_units(solver):
    curve = ill_posed(0)
    scaled = DenseCurve(1e9 * curve.A, 1e-7 * curve.b, 1e-4 * curve.L)
    chosen = solver.choose(scaled.problem(), "size", lf.GCV())
    assert chosen.weights["size"] == pytest.approx(1e26 * best_weight(curve.gcv), rel=0.01)
    assert chosen.score == pytest.approx(scaled.gcv(chosen.weights["size"]), rel=1e-6)


def test_gcv_with_a_constraint_matches_the_reduced_problem(local):
    curve = ill_posed(0)
    C = np.random.default_rng(5).standard_normal((3, 40))
    free = scipy.linalg.null_space(C)
    reduced = DenseCurve(curve.A @ free, curve.b, np.eye(37))
    problem = curve.problem().extended(constraints={"level": lf.Equality(C)})
    chosen = local.choose(problem, "size", lf.GCV())
    assert chosen.weights["size"] == pytest.approx(best_weight(reduced.gcv), rel=0.01)


def test_gcv_with_an_estimated_trace_is_close_and_repeatable():
    random = np.random.default_rng(0)
    gains = np.logspace(0, -3, 20_000)
    b = gains * random.standard_normal(gains.size) + 0.03 * random.standard_normal(gains.size)
    identity = lf.ops.Identity(gains.size)
    problem = lf.Problem({"fit": lf.Term(sp.diags_array(gains), b), "size": lf.Term(identity)})

    def gcv(weight):
        left = weight / (gains**2 + weight)
        return np.sum((left * b) ** 2) / left.sum() ** 2

    first, second = (lf.local().choose(problem, "size", lf.GCV()) for _ in range(2))
    assert first.weights["size"] == pytest.approx(best_weight(gcv, -4, -2), rel=0.02)
    assert first.weights == second.weights


def test_gcv_does_not_cancel_at_tiny_weights(solver):
    terms = {"fit": lf.Term([[1, 0, 1], [0, 2, 0]], [1, 3]), "size": lf.Term(np.eye(3))}
    chosen = solver.choose(lf.Problem(terms), "size", lf.GCV())
    assert chosen.weights["size"] == 0
    assert chosen.score == pytest.approx(26 / 9, rel=1e-6)
    np.testing.assert_allclose(chosen.x, [0.5, 1.5, 0.5], atol=1e-10)


def shrinkage():
    """x = b / (1 + λ), with ‖b‖ = 1."""
    return lf.Problem({"fit": lf.Term(np.eye(2), [0.6, 0.8]), "size": lf.Term(np.eye(2))})


def test_a_rule_that_cannot_be_met_gives_the_range(solver):
    with pytest.raises(lf.SolveError, match=r"INFEASIBLE.*to 8: it runs from 0 to 1\.") as caught:
        solver.choose(shrinkage(), "size", lf.Discrepancy(2.0))
    assert caught.value.solution.weights["size"] == np.inf


@pytest.mark.parametrize(
    ("rule", "weight"),
    [(lf.Budget("size", 5), 0), (lf.Budget("fit", 5), np.inf), (lf.Budget("size", 0.25), 1)],
)
def test_a_budget_is_spent_only_where_it_helps(local, rule, weight):
    assert local.choose(shrinkage(), "size", rule).weights["size"] == pytest.approx(weight, 1e-5)


def test_discrepancy_counts_only_observed_pixels(local):
    random = np.random.default_rng(0)
    image = np.outer(np.hanning(90), np.hanning(70)) + 0.05 * random.standard_normal((90, 70))
    known = random.random(image.shape) < 0.4
    chosen = local.choose(lf.models.restore_image(image, known), "smooth", lf.Discrepancy(0.05))
    assert np.sum((chosen.x - image)[known] ** 2) == pytest.approx(known.sum() * 0.05**2, 1e-5)


@pytest.mark.parametrize("rule", ["gcv", lf.Budget("nothing", 1), lf.GCV(fit="size")])
def test_a_bad_rule_is_named(local, rule):
    with pytest.raises(lf.ProblemError, match=r"rule must be|'nothing'|'size'"):
        local.choose(shrinkage(), "size", rule)


def test_the_sharpest_of_several_corners_is_chosen(local):
    gains, b = np.array([1e3, 30, 1, 1e-3, 1e-6]), np.array([3e2, 1e2, 30, 0.1, 0.1])
    problem = lf.Problem({"fit": lf.Term(np.diag(gains), b), "size": lf.Term(np.eye(5))})
    weights = np.logspace(-14, 8, 8000)[:, None]
    fit = np.log(np.sum((weights * b / (gains**2 + weights)) ** 2, axis=1))
    size = np.log(np.sum((gains * b / (gains**2 + weights)) ** 2, axis=1))
    across, up = np.gradient(fit), np.gradient(size)
    bends = (across * np.gradient(up) - up * np.gradient(across)) / np.hypot(across, up) ** 3
    peaks = (bends[1:-1] > np.maximum(bends[:-2], bends[2:])) & (bends[1:-1] > 0.01)
    assert peaks.sum() > 1
    chosen = local.choose(problem, "size", lf.Knee(), method="cg")
    assert chosen.weights["size"] == pytest.approx(weights[bends.argmax(), 0], rel=0.05)
