"""A zero gradient is no minimum where the cost curves downwards."""

import numpy as np
import pytest
from scipy.optimize import minimize_scalar

import lsqfront as lf
from tests.nonlinear.test_plateaus import KINDS, stated

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
w, y = np.array([100.0, 500, 1000, 5000]), np.array([109, 90.2, 59.9, 13.8])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
@pytest.mark.parametrize("start", [0, 1e-9, 1])
@pytest.mark.parametrize("slope", ["a * b", "a * b * d**2", "a * sinh(b)"])
def test_a_product_changes_its_sign(local, kind, scale, start, slope):
    first = {"a": start, "b": start, "c": 0} | ({"d": 1} if "d" in slope else {})
    problem = stated(kind, f"{slope} * w + c - y", first, {"w": w, "y": scale * y})
    solution = local.solve(problem)
    line = np.polyfit(w, scale * y, 1, full=True)[1].item()
    assert solution.costs["fit"] == pytest.approx(line, rel=1e-8, abs=0)
    assert solution.error < 1e-3


@pytest.mark.parametrize(
    "fields",
    [
        {"bounds": ({"a": 0}, None)},
        {"bounds": ({"a": 0}, {"b": 0})},
        {"constraints": {"opposite": lf.Equality([[1, 1, 0]])}},
    ],
)
def test_a_saddle_is_left_within_bounds_and_constraints(local, fields):
    start, data = dict.fromkeys("abc", 0), {"w": w, "y": y}
    solution = local.solve(lf.NonlinearProblem("a * b * w + c - y", start, data=data, **fields))
    assert solution.costs["fit"] == pytest.approx(np.polyfit(w, y, 1, full=True)[1].item())


@pytest.mark.parametrize("kind", KINDS)
def test_a_symmetric_start_is_left_although_the_jacobian_has_full_rank(local, kind):
    t = np.linspace(-6, 6, 61)
    twins = np.exp(-((t - 1.5) ** 2)) + np.exp(-((t + 1.5) ** 2))
    problem = stated(kind, "a * exp(-(t - m)**2) - y", {"a": 1, "m": 0}, {"t": t, "y": twins})
    best = minimize_scalar(
        lambda m: np.linalg.lstsq(np.exp(-((t[:, None] - m) ** 2)), twins)[1].item(), (1, 1.5, 2)
    )
    assert abs(local.solve(problem)["m"]) == pytest.approx(best.x, rel=1e-6)


def test_a_large_factorisation_leaves_zero(local):
    table = np.random.default_rng(0).random((200, 3))
    start = {"u": np.zeros(200), "v": np.zeros(3)}
    solution = local.solve(lf.NonlinearProblem("u[:, None] * v - y", start, data={"y": table}))
    assert solution.costs["fit"] == pytest.approx(np.sum(np.linalg.svdvals(table)[1:] ** 2))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("text", "best"), [("a**2 + 1", 0), ("(a - 3)**4 + 1", 3)])
def test_a_minimum_where_the_jacobian_vanishes_has_its_true_error(local, kind, text, best):
    solution = local.solve(stated(kind, text, {"a": 1}, {}))
    assert abs(solution["a"] - best) / max(best, 1) <= 2 * solution.error < 1e-2
