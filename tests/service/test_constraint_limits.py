"""Inequalities and norm limits from end to end, in process and over gRPC."""

import asyncio
import re
from pathlib import Path

import grpc
import numpy as np
import pytest
from google.protobuf import json_format
from numpy.testing import assert_allclose
from scipy.optimize import isotonic_regression, lsq_linear

import lsqfront as lf
from lsqfront import aio, wire
from lsqfront.models import Limit
from lsqfront.remote.endpoint import Endpoint, Stubs
from lsqfront.requests import SolveRequest
from lsqfront.v1 import service_pb2 as pb
from tests.report_pages import Report
from tests.service.test_wire import assert_same

EYE = np.eye(6)
POINT = np.array([3.0, -2.0, 3.0, 4.0, 0.3, 0.4])


def projection():
    """Of POINT: two entries on an interval, and two pairs on discs."""
    terms = {"fit": lf.Term(EYE, POINT), "size": lf.Term(EYE, weight=0)}
    limits = {
        "discs": lf.NormLimit(EYE[2:], 1, groups=["a", "a", "b", "b"]),
        "box": lf.Inequality(EYE[:2], -1, 1),
    }
    return lf.Problem(terms, limits)


def projected(point):
    pairs = point[2:].reshape(2, 2)
    lengths = np.linalg.norm(pairs, axis=1, keepdims=True)
    return np.append(point[:2].clip(-1, 1), pairs / np.maximum(lengths, 1))


def test_a_projection_has_its_multipliers(solver):
    solution = solver.solve(projection())
    assert_allclose(solution.x, [1, -1, 0.6, 0.8, 0.3, 0.4], rtol=1e-7)
    assert_allclose(solution.multipliers["box"], [2, -1], rtol=1e-6)
    assert_allclose(solution.multipliers["discs"], [4, 0], atol=1e-6)


def test_new_numbers_move_the_limits(solver):
    problem = projection()
    solver.solve(problem)
    data = {"box": (None, [2, 0]), "discs": {"at_most": [np.inf, 1], "centre": [0, 0, 0.3, 2.4]}}
    assert_allclose(solver.solve(problem.with_data(data)).x, [2, -2, 3, 4, 0.3, 1.4], rtol=1e-7)
    points = np.column_stack([POINT, -0.4 * POINT])
    x = solver.solve(problem.with_data({"fit": points})).x
    assert_allclose(x.T, [projected(point) for point in points.T], rtol=1e-7)


def test_asyncio_finds_the_nearest_point_of_a_ball(server_address):
    async def solved(problem):
        async with aio.connect(server_address) as solver:
            return await solver.solve(problem)

    ball = {"ball": lf.NormLimit(np.eye(2), 1, centre=[3, 4])}
    problem = lf.Problem({"size": lf.Term(np.eye(2))}, ball)
    assert_allclose(asyncio.run(solved(problem)).x, [2.4, 3.2], rtol=1e-7)


def test_a_conflict_names_its_rows_and_groups(solver):
    far = {"far": lf.Inequality(EYE[[0, 5]], lower=[0, 2])}
    with pytest.raises(lf.SolveError, match="INFEASIBLE") as failure:
        solver.solve(projection().extended(constraints=far))
    conflicts = failure.value.solution.conflicts
    assert {name: rows.tolist() for name, rows in conflicts.items()} == {"far": [1], "discs": [1]}


def test_a_front_keeps_its_limits(solver, tmp_path):
    sweep = solver.sweep(projection(), "size", [0, 1.5, 9, np.inf])
    for point in sweep:
        assert_allclose(point.x, projected(POINT / (1 + point.weights["size"])), atol=1e-7)
    sweep.front().save(tmp_path / "front.npz")
    front = lf.load(tmp_path / "front.npz")
    assert_same(front.problem, projection())
    front.report(tmp_path / "front.html")
    assert len(Report(tmp_path / "front.html").points) == 4
    chosen = solver.choose(front.problem, "size", lf.Budget("size", 0.3825))
    assert_allclose(chosen.x, POINT / 10, rtol=1e-3)


@pytest.mark.parametrize(
    ("part", "field", "values", "complaint"),
    [
        ("inequalities", "lower", [0, 0, 0], "'box': lower has 3 entries; it needs 1 or 2"),
        ("inequalities", "upper", [-5], "'box': lower exceeds upper"),
        ("norm_limits", "centre", [1], "'discs': centre has 1 entries; it needs 4"),
        ("norm_limits", "at_most", [-1], "'discs': at_most is -1"),
    ],
)
def test_bad_numbers_are_refused_on_a_known_structure(
    server_address, part, field, values, complaint
):
    request = wire.encode(SolveRequest(projection()))
    with Endpoint(server_address).open(grpc) as channel:
        solve = Stubs(channel).streams["Solve"]
        list(solve(request.SerializeToString()))
        array = getattr(getattr(request.problem, part)[0], field)
        array.CopyFrom(type(array)(values=values))
        with pytest.raises(grpc.RpcError) as refusal:
            list(solve(request.SerializeToString()))
    assert complaint in refusal.value.details()


def test_the_request_in_the_manual_finds_its_point(server_address):
    manual = (Path(__file__).parents[2] / "docs" / "protocol.md").read_text()
    text = re.search(r"## Constraints.*?-d '(.*?)'", manual, re.DOTALL)[1]
    request = json_format.Parse(text, pb.SolveRequest())
    with Endpoint(server_address).open(grpc) as channel:
        *_, last = Stubs(channel).streams["Solve"](request.SerializeToString())
    assert_allclose(pb.SolveResponse.FromString(last).solution.x.values, [0.8, 0.6], rtol=1e-7)


def test_a_hovercraft_spreads_the_thrust_that_it_lacks(solver):
    # x₃ = 2u₀ + u₁. Without the limit, a distance of 5 takes thrusts of 2 and 1.
    flight = solver.solve(lf.models.hovercraft([3], [[3, 4]], max_thrust=1.8))
    assert_allclose(flight["thrust"], np.outer([1.8, 1.4, 0], [0.6, 0.8]), atol=1e-7)
    assert_allclose(flight.multipliers["max_thrust"], [1, 0, 0], atol=1e-6)


def test_a_controller_keeps_to_its_rate_from_the_last_input(solver):
    A, B, steps = np.array([[1, 0.1], [0, 1]]), np.array([[0.0], [0.1]]), 12
    slew = {"slew": Limit(-0.2, 0.2, on="input", rate=True)}
    plan = lf.models.trajectory(A, B, steps, state_cost=100, limits=slew, last_input=0)

    def residuals(state, last, changes):
        inputs, states = last + np.cumsum(changes), [state]
        for move in inputs:
            states.append(A @ states[-1] + B[:, 0] * move)
        return np.append(10 * np.array(states), inputs)

    state, last = np.array([1.0, 0.0]), 0.5
    for _ in range(8):
        inputs = solver.solve(plan.with_data({"start": state, "last_input": last}))["input"][:, 0]
        free = residuals(state, last, np.zeros(steps))
        effects = np.column_stack([residuals(state, last, e) - free for e in np.eye(steps)])
        changes = lsq_linear(effects, -free, (-0.2, 0.2), method="bvls", tol=1e-14).x
        assert_allclose(inputs, last + np.cumsum(changes), atol=1e-7)
        state, last = A @ state + B[:, 0] * inputs[0], inputs[0]


def test_a_monotone_smooth_at_no_weight_is_isotonic_regression(solver):
    random = np.random.default_rng(0)
    positions = random.integers(0, 40, 150)
    y = random.normal(-np.sqrt(positions))
    problem = lf.models.smooth(y, positions=positions, monotone="decreasing")
    _, index, counts = np.unique(positions, return_inverse=True, return_counts=True)
    means = np.bincount(index, y) / counts
    expected = isotonic_regression(means, weights=counts, increasing=False).x[index]
    solution = solver.solve(problem, {"smooth": 0})
    assert_allclose(solution.x, expected, atol=1e-7)
    assert_allclose(solution.costs["fit"], np.sum((y - expected) ** 2))


def test_an_increasing_convex_smooth_is_a_sum_of_hinges(local):
    t = np.linspace(-1, 2, 40)
    y = np.random.default_rng(0).normal(t**2, 0.3)
    problem = lf.models.smooth(y, positions=t, monotone="increasing", curvature="convex")
    basis = np.column_stack([np.ones(40), np.maximum(t[:, None] - t[:-1], 0)])
    stacked = np.vstack([basis, 0.01 * problem.terms["smooth"].A.to_sparse() @ basis])
    lower = np.append(-np.inf, np.zeros(39))
    fit = lsq_linear(stacked, np.pad(y, (0, 38)), (lower, np.inf), method="bvls", tol=1e-14)
    assert_allclose(local.solve(problem, {"smooth": 1e-4}).x, basis @ fit.x, atol=1e-7)
