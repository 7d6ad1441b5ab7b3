import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import solve_discrete_are

import lsqfront as lf
from lsqfront.models import Target, trajectory
from tests.exact_dynamics import precise_solution

SLIDE, PUSH = np.array([[1.0, 1], [0, 1]]), np.array([[0.0], [1]])


def worst_block(problem, x, reference):
    spans = [block.span for block in problem.blocks.values()]
    return max(np.linalg.norm((x - reference)[s]) / np.linalg.norm(reference[s]) for s in spans)


def random_problem(seed, growth=1.0, varying=False, units=(1.0, 1.0, 1.0), **options):
    """Three states and two inputs, with exact and soft targets."""
    rng, steps, units = np.random.default_rng(seed), 23, np.array(units)
    stack = (steps,) * varying
    A = growth * np.linalg.qr(rng.normal(size=(*stack, 3, 3)))[0]
    B = rng.normal(size=(*stack, 3, 2))
    targets = {
        "stops": Target([steps, 9], rng.normal(size=(2, 2)), rng.normal(size=(2, 3)) / units),
        "gates": Target(
            [4, 0, 17, 4], rng.normal(size=4), rng.normal(size=(4, 1, 3)) / units, False
        ),
    }
    A, B = units[:, None] * A / units, units[:, None] * B
    options = {"input_cost": [[2, 1], [1, 3]]} | options
    return trajectory(A, B, steps, start=units * rng.normal(size=3), targets=targets, **options)


@pytest.mark.parametrize("varying", [False, True])
def test_operators_agree_with_their_matrices(varying):
    rng = np.random.default_rng(0)
    A, B = rng.normal(size=(5,) * varying + (3, 3)), rng.normal(size=(5,) * varying + (3, 2))
    dynamics = lf.ops.Dynamics(A, B, 5, groups=(1, 2))
    states, inputs = [rng.normal(size=3)], rng.normal(size=(5, 2))
    for t in range(5):
        states.append((A[t] if varying else A) @ states[t] + (B[t] if varying else B) @ inputs[t])
    x = np.concatenate([np.array(states)[:, :1], np.array(states)[:, 1:], inputs], axis=None)
    assert_allclose(dynamics @ x, 0, atol=1e-13)
    assert_allclose(dynamics.outputs(np.eye(3), [4]) @ x, states[4])
    for operator in (
        dynamics,
        dynamics.outputs(rng.normal(size=(3,) * varying + (2, 3)), [5, 0, 5]),
        dynamics.outputs(rng.normal(size=(6,) * varying + (1, 3))),
        dynamics.outputs(rng.normal(size=(5,) * varying + (4, 2)), source="input"),
    ):
        y, x = (rng.normal(size=size) for size in operator.shape)
        matrix = operator.to_sparse()
        assert_allclose(operator @ x, matrix @ x)
        assert_allclose(operator.adjoint(y), matrix.T @ y)
        assert operator.entries == matrix.nnz


def assert_matches_eighty_digits(solver, problem, error_limit):
    reporting = {name: lf.Equality(c.C, c.d) for name, c in problem.constraints.items()}
    problem, weights = problem.extended(constraints=reporting), {"input": 0.5, "gates": 7}
    solution = solver.solve(problem, weights, method="riccati")
    x, z = precise_solution(problem, weights)
    assert worst_block(problem, solution.x, x) <= solution.error < error_limit
    found = np.concatenate([solution.multipliers[name] for name in reporting])
    assert_allclose(found, z, atol=1e-11 * np.abs(z).max())
    for name, term in problem.terms.items():
        misfit = term.A @ x - (0 if term.b is None else term.b)
        assert solution.costs[name] == pytest.approx(misfit @ misfit, rel=1e-10)


@pytest.mark.parametrize("varying", [False, True], ids=["constant", "varying"])
@pytest.mark.parametrize("growth", [0.5, 1, 3])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"state_cost": [1, 0, 2]},
        {"state_cost": 1, "reference": [1, 2, 3], "drift": [0, 0.1, 0]},
        {"units": [1e-9, 1, 1e7]},
    ],
    ids=["inputs", "states", "tracking", "units"],
)
def test_matches_eighty_digits(local, varying, growth, options):
    problem = random_problem(1, growth, varying, **options)
    assert_matches_eighty_digits(local, problem, 1e-11)


@pytest.mark.parametrize("varying", [False, True], ids=["constant", "varying"])
def test_extreme_weights_are_solved_or_refused(local, varying):
    problem = random_problem(2, varying=varying, state_cost=1)
    axes = {"state": [1e-16, 1, 1e8, 1e16], "gates": [1e-16, 1e16]}
    with pytest.warns(lf.SweepWarning):
        points = list(local.sweep(problem, axes, method="riccati"))
    for point in points:
        assert point.status.ok or point.weights["state"] > 1
        if point.status.ok:
            x = precise_solution(problem, dict(point.weights))[0]
            assert worst_block(problem, point.x, x) <= point.error


def test_long_regulator_follows_the_steady_state_gain(solver):
    A, Q = np.array([[1.5, 1], [0, 0.9]]), np.array([[2, 1], [1, 2]])
    solution = solver.solve(trajectory(A, PUSH, 100_000, start=[1, -1], state_cost=Q))
    P = solve_discrete_are(A, PUSH, Q, np.eye(1))
    gain = np.linalg.solve(1 + PUSH.T @ P @ PUSH, PUSH.T @ P @ A)
    assert solution.method == "riccati"
    assert_allclose(solution["input"], -solution["state"][:-1] @ gain.T, atol=1e-12)
    assert sum(solution.costs.values()) == pytest.approx([1, -1] @ P @ [1, -1], rel=1e-12)


def test_unstable_system_with_only_a_far_target(local):
    solution = local.solve(trajectory([[2]], [[1]], 5000, start=1, targets=Target([5000], [0])))
    # The cheapest way to hold an unstable pole mirrors it into the unit circle.
    assert_allclose(solution["state"][:, 0], 0.5 ** np.arange(5001), atol=1e-15)
    assert solution.costs["input"] == pytest.approx(3, rel=1e-13)


def test_unit_mass_front_has_its_closed_form(solver):
    goal = Target([10], [1], output=[1, 0], exact=False)
    problem = trajectory(SLIDE, [[0.5], [1]], 10, targets={"miss": goal})
    points = {point.weights["input"]: point for point in solver.sweep(problem, "input")}
    levers = np.arange(9.5, 0, -1)
    assert len(points) > 10
    for weight, point in points.items():
        share = 1 / (levers @ levers + weight)
        assert_allclose(point["input"][:, 0], share * levers, rtol=1e-10)
        miss = 1 if weight == np.inf else weight * share
        assert point.costs["miss"] == pytest.approx(miss**2, rel=1e-10, abs=1e-28)
    assert points[0].costs == pytest.approx({"input": 1 / 332.5, "miss": 0})
    assert points[np.inf].costs == pytest.approx({"input": 0, "miss": 1})


@pytest.mark.parametrize("varying", [False, True], ids=["constant", "varying"])
def test_targets_that_depend_on_earlier_ones(local, varying):
    A = np.tile(SLIDE, (12, 1, 1)) if varying else SLIDE

    def through(position, exact=True):
        outputs = np.array([[[1, 0]], [[0, 1]], [[1, 0]], [[1, 0]]])
        return trajectory(
            A, PUSH, 12, targets=Target([6, 6, 7, 12], [1, 2, position, 0], outputs, exact)
        )

    assert_allclose(local.solve(through(3))["state"][[6, 7, 12], 0], [1, 3, 0], atol=1e-12)
    with pytest.raises(lf.SolveError) as raised:
        local.solve(through(6))
    assert raised.value.solution.conflicts["targets"].tolist() == [0, 1, 2]
    # The three targets share the gap of 3 equally.
    nearest = local.solve(through(6, exact=False), {"targets": np.inf}, method="riccati")
    assert_allclose(nearest["state"][6], [2, 3])
    assert nearest.costs["targets"] == pytest.approx(3)


def test_a_mode_that_no_input_moves(local):
    turn = np.array([[0.6, -0.8], [0.8, 0.6]])

    def ending_at(modes):
        A, goal = turn @ np.diag([1, 0.9]) @ turn.T, Target([20], [turn @ modes])
        return trajectory(A, turn[:, :1], 20, start=turn[:, 1], targets=goal)

    assert_allclose(local.solve(ending_at([1, 0.9**20]))["input"], 1 / 20)
    with pytest.raises(lf.SolveError, match=r"targets\[0\] at time 20"):
        local.solve(ending_at([1, 0.2]))


def test_weak_inputs_still_reach_mixed_outputs(local):
    A, B = np.eye(4) + 1e-5 * np.eye(4, k=1), 1e-5 * np.eye(4)[:, 3:]
    mixing = np.random.default_rng(3).normal(size=(4, 4))
    problem = trajectory(A, B, 10**5, targets=Target([10**5], [mixing[:, 0]], mixing))
    assert_allclose(local.solve(problem)["state"][-1], [1, 0, 0, 0], atol=1e-11)


def test_weighted_rows_and_varying_costs(local):
    rng = np.random.default_rng(4)
    problem = random_problem(4, state_cost=rng.uniform(size=(24, 1, 1)) * np.eye(3))
    size = problem.size
    near = lf.Term(lf.ops.Identity(size), rng.normal(size=size), 1, rng.integers(0, 3, size))
    gates = problem.terms["gates"]
    gates = lf.Term(gates.A, gates.b, row_weights=[1, 0, 2, 3])
    problem = problem.extended(terms={"near": near, "gates": gates})
    solution = local.solve(problem, method="riccati")
    assert worst_block(problem, solution.x, precise_solution(problem)[0]) <= solution.error


def test_general_methods_take_over_for_other_terms(solver):
    problem = random_problem(5)
    problem = problem.extended(terms={"sum": lf.Term(np.ones((1, problem.size)), [1])})
    solution = solver.solve(problem)
    assert solution.method != "riccati"
    assert worst_block(problem, solution.x, precise_solution(problem)[0]) < 1e-8


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"A": np.ones((2, 3))}, "A must be square"),
        ({"A": np.ones((4, 2, 2))}, "a stack of 5"),
        ({"B": [[np.nan], [1]]}, "B holds NaN"),
        ({"steps": 0}, "at least 1"),
        ({"start": [1, 2, 3]}, "start has shape"),
        ({"state_cost": [[1, 2], [2, 1]]}, "positive semidefinite"),
        ({"input_cost": -1}, "positive semidefinite"),
        ({"reference": [1, 1]}, "needs a state_cost"),
        ({"targets": Target([6], [[1, 1]])}, "Target 'targets': times holds 6"),
        ({"targets": Target([5], [1], output=[1, 0, 0])}, "3 columns"),
        ({"targets": {"start": Target([5], 0)}}, "'start' is taken"),
        ({"targets": [(5, 1)]}, "must be an lf.models.Target"),
    ],
)
def test_bad_input_is_explained(changes, words):
    with pytest.raises(lf.ProblemError, match=words):
        trajectory(**{"A": SLIDE, "B": PUSH, "steps": 5} | changes)
