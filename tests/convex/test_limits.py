"""Limits on curves and trajectories, new data, and conflicts."""

import re
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import lsq_linear, nnls

import lsqfront as lf
from benchmarks.harness import relative_error
from benchmarks.limit_peers import Conic
from benchmarks.limits import by_clarabel, limited_flight, masses, staircase
from lsqfront.models import Limit
from tests.exact_bounds import rational, solve_definite


def failure(solver, problem, **options):
    with pytest.raises(lf.SolveError) as raised:
        solver.solve(problem, **options)
    return raised.value.solution


def test_a_closed_loop_agrees_with_a_condensed_bounded_fit(solver):
    A, B, plan = masses(horizon := 12)
    plan = lf.Problem(plan.terms, plan.constraints, blocks=plan.blocks).extended(
        bounds=lf.models.block_bounds(plan, input=(-0.5, 0.5))
    )
    powers = [np.linalg.matrix_power(A, k) for k in range(horizon + 1)]
    response = np.block(
        [[(s <= t) * powers[abs(t - s)] @ B for s in range(horizon)] for t in range(horizon)]
    )
    rows = np.vstack([response, 0.1**0.5 * np.eye(4 * horizon)])
    rng, state, limited = np.random.default_rng(0), np.zeros(12), 0
    for _ in range(40):
        state[6:] += rng.uniform(-0.6, 0.6, 6)
        inputs = solver.solve(plan.with_data({"start": state}))["input"]
        target = np.append(-np.vstack(powers[1:]) @ state, np.zeros(4 * horizon))
        expected = lsq_linear(rows, target, (-0.5, 0.5), method="bvls", tol=1e-14).x
        assert_allclose(inputs.ravel(), expected, atol=1e-8)
        limited += abs(inputs[0]).max() == 0.5
        state = A @ state + B @ inputs[0]
    assert limited > 20


def test_a_loop_that_rides_its_limits_on_states_and_rates(local):
    A, B = np.array([[1, 0.1], [0, 1]]), np.array([[0.005], [0.1]])
    limits = {
        "speed": Limit(-1, 1, output=[[0, 1]]),
        "jerk": Limit(-0.25, 0.25, on="input", rate=True),
    }
    plan = lf.models.trajectory(A, B, 30, state_cost=1, input_cost=0.01, limits=limits)
    plan, state = plan.extended(bounds=lf.models.block_bounds(plan, input=(-1, 1))), [-6.0, 0.0]
    for _ in range(45):
        problem = plan.with_data({"start": state})
        solution = local.solve(problem)
        assert relative_error(solution.x, Conic.of(problem).by_piqp(1e-11)) < 1e-6
        state = solution["state"][1]
    assert state[1] == pytest.approx(1, abs=1e-12)


def test_a_long_flight_at_limited_thrust(local):
    problem = limited_flight(600)
    thrust, limit = local.solve(problem)["thrust"], problem.limits["max_thrust"].at_most[0]
    lengths = np.linalg.norm(thrust, axis=1)
    assert lengths.max() == pytest.approx(limit, rel=1e-12)
    assert relative_error(thrust, by_clarabel(problem)[1]) < 1e-4


def test_a_sweep_within_limits_is_its_single_solves(local):
    problem = limited_flight(300, exact=False, share=0.5)
    front = list(local.sweep(problem, "miss"))
    assert all(point.status is lf.Status.SOLVED for point in front)
    for point in front[2::8]:
        assert relative_error(point.x, lf.local().solve(problem, point.weights).x) < 2e-8


@pytest.mark.parametrize("steps", [100, 5000])
def test_too_little_thrust_is_told_how_much_it_lacks(solver, steps):
    # Full thrust u covers u (1 + 2 + … + (T − 1)).
    reach = steps * (steps - 1) / 2
    problem = lf.models.hovercraft([steps], [[3 * reach, 4 * reach]], max_thrust=4.5)
    solution = failure(solver, problem)
    assert solution.status is lf.Status.INFEASIBLE
    assert len(solution.message) < 300
    lacking = re.search(r"loosen 'max_thrust' by ([\d.]+)\.$", solution.message)
    assert 0.5 <= float(lacking[1]) <= 0.51
    assert "'waypoints'" in solution.message
    assert "dynamics" not in solution.message


def test_a_conflict_among_many_waypoints_takes_few_steps(local):
    solution = failure(local, limited_flight(5000, share=0.3), max_iterations=30)
    assert solution.status is lf.Status.INFEASIBLE


def test_two_limits_in_conflict_are_both_named_and_a_third_is_not(local):
    limits = {
        "floor": lf.Inequality([[1, 1, 0]], lower=4),
        "disc": lf.NormLimit(np.eye(3)[:2], 2**0.5),
        "aside": lf.Inequality([[0, 0, 1]], upper=-1),
    }
    solution = failure(local, lf.Problem({"size": lf.Term(np.eye(3))}, limits))
    assert set(solution.conflicts) == {"floor", "disc"}
    assert "aside" not in solution.message
    assert solution.message.endswith("at least 2 for 'floor' or 1.41 for 'disc'.")


@pytest.mark.parametrize("steps", [10, 37])
def test_a_flight_just_out_of_reach_is_infeasible_and_leaves_no_trace(local, steps):
    least = 2 / (steps * (steps - 1))
    problem = lf.models.hovercraft([steps], [[1, 0]], max_thrust=1)
    for share in 0.999, 0.9, 0.5:
        weak = problem.with_data({"max_thrust": share * least})
        assert failure(local, weak).status is lf.Status.INFEASIBLE
    levers = np.arange(steps)[::-1]
    thrust = local.solve(problem.with_data({"max_thrust": 1.6 * least}))["thrust"]
    assert_allclose(thrust[:, 0], levers / (levers @ levers), atol=1e-12)


@pytest.mark.parametrize("seed", range(20))
def test_two_balls_apart_are_both_named(local, seed):
    rng = np.random.default_rng(seed)
    way, radii, gap = rng.normal(size=3), rng.uniform(0.1, 3, 2), 10 ** rng.uniform(-6, 1)
    centre = way * (radii.sum() + gap) / np.linalg.norm(way)
    balls = {"a": lf.NormLimit(np.eye(3), radii[0]), "b": lf.NormLimit(np.eye(3), radii[1], centre)}
    solution = failure(local, lf.Problem({"fit": lf.Term(np.eye(3), rng.normal(size=3))}, balls))
    assert set(solution.conflicts) == {"a", "b"}


@pytest.mark.filterwarnings("ignore::lsqfront.SweepWarning")
@pytest.mark.parametrize("steps", [30, 50, 200])
def test_a_plant_that_runs_away_is_not_infeasible(local, steps):
    limit = Limit(-1, 1, on="input")
    plan = lf.models.trajectory([[2]], [[1]], steps, start=[1.5], state_cost=1, limits=limit)
    (point,) = local.sweep(plan, "input", [1])
    assert point.status is not lf.Status.INFEASIBLE
    if point.status.ok:
        assert point["state"][-1] == pytest.approx(2.0 ** (steps - 1), rel=1e-6)


def test_limits_alone_give_the_nearest_point_to_zero(local):
    problem = lf.Problem({}, {"ball": lf.NormLimit(np.eye(2), 1, centre=[3, 4])})
    assert_allclose(local.solve(problem).x, [2.4, 3.2], rtol=1e-9)


def test_an_increasing_concave_fit_on_uneven_positions(local):
    t = np.sort(np.random.default_rng(0).uniform(0, 5, 300))
    y = np.log1p(t) + staircase(300) / 2
    ramps = np.column_stack([np.ones(300), -np.ones(300), np.minimum.outer(t, t[1:]) - t[0]])
    problem = lf.models.smooth(y, positions=t, monotone="increasing", curvature="concave")
    x = local.solve(problem, {"smooth": 0}).x
    assert relative_error(x, ramps @ nnls(ramps, y, maxiter=10_000)[0]) < 1e-8


def exact_differences(t, order):
    """Divided differences, times the factorial of their order."""
    D, t = rational(np.eye(t.size)), rational(t)
    for k in range(1, order + 1):
        D = (D[1:] - D[:-1]) * (k / (t[k:] - t[:-k]))[:, None]
    return D


def assert_exact_minimiser(problem, weight, D, x):
    """Solves on the face of x in rational arithmetic, and checks that face's signs."""
    lower, upper = problem.bounds or (-np.inf, np.inf)
    rows = problem.terms["smooth"].row_weights
    weighted = D.T if rows is None else D.T * rational(rows)
    hessian = rational(np.eye(x.size)) + Fraction(weight) * (weighted @ D)
    y, sides = rational(problem.terms["fit"].b), 1 * (x == upper) - 1 * (x == lower)
    exact, free = rational(x * abs(sides)), sides == 0
    exact[free] = solve_definite(hessian[free][:, free], (y - hessian @ exact)[free])
    assert (sides * (hessian @ exact - y) <= 0).all()
    assert ((exact >= lower) & (exact <= upper)).all()
    assert relative_error(x, exact.astype(float)) < 1e-8


@pytest.mark.parametrize(
    ("order", "weight", "bounds"),
    [(3, 1e8, (-0.6, 0.7)), (4, 1e11, (-0.6, 0.7)), (4, 1e2, (-0.6, 0.7)), (6, 1e6, None)],
)
def test_stiff_curves_on_uneven_positions(local, order, weight, bounds):
    rng = np.random.default_rng(order)
    t = np.sort(rng.choice(2**11, 24, replace=False)) / 64
    y = 2 * np.sin(t / 8) + rng.normal(size=24) / 5
    problem = lf.models.smooth(y, positions=t, order=order).extended(bounds=bounds)
    x = local.solve(problem, {"smooth": weight}).x
    assert_exact_minimiser(problem, weight, exact_differences(t, order), x)
