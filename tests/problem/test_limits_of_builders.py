"""The constraints that the builders make of a `Limit`, or of a curve's shape."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import lsqfront as lf
from lsqfront.models import Limit
from lsqfront_server.engine.planning.sorted_series import sorted_series

STEPS = 5
OUTPUT = np.array([[1.0, -2.0], [0.0, 3.0]])


def steered(**more):
    return lf.models.trajectory(np.eye(3), np.ones((3, 2)), STEPS, **more)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, lambda s, u: s[1:]),
        ({"times": [4, 0], "output": [1, 0, -1]}, lambda s, u: s[[4, 0]] @ [1, 0, -1]),
        ({"rate": True}, lambda s, u: np.diff(s, axis=0)),
        ({"on": "input"}, lambda s, u: u),
        ({"on": "input", "rate": True, "times": [4, 2]}, lambda s, u: u[[4, 2]] - u[[3, 1]]),
        (
            {"on": "input", "rate": True, "output": OUTPUT},
            lambda s, u: np.diff(u, axis=0) @ OUTPUT.T,
        ),
    ],
)
def test_a_limit_measures_what_it_names(fields, expected):
    problem = steered(limits={"box": Limit(-1, 1, **fields), "ball": Limit(at_most=1, **fields)})
    x = np.random.default_rng(0).normal(size=problem.size)
    values = expected(problem.blocks["state"].of(x), problem.blocks["input"].of(x))
    for limit in problem.limits.values():
        assert_allclose(limit.operator.to_sparse() @ x, values.ravel())
    assert problem.limits["ball"].count == len(values)


def test_a_hovercraft_is_limited_by_block():
    speed = Limit(upper=[1, 2], on="velocity")
    problem = lf.models.hovercraft([3], [[1, 1]], max_thrust=[3, 2, 1], limits={"speed": speed})
    x = np.arange(float(problem.size))
    speed, thrust = problem.limits["speed"], problem.limits["max_thrust"]
    assert_allclose(speed.G @ x, problem.blocks["velocity"].of(x)[1:].ravel())
    assert_allclose(thrust.F @ x, problem.blocks["thrust"].of(x).ravel())
    assert (speed.upper.tolist(), thrust.at_most.tolist()) == ([1, 2] * 3, [3, 2, 1])


def test_the_first_move_follows_the_last_input():
    limits = {
        "slew": Limit([-1, -2], 3, on="input", rate=True),
        "jerk": Limit(at_most=4, on="input", rate=True, output=OUTPUT),
        "late": Limit(-1, 1, on="input", rate=True, times=[3, 4]),
    }
    problem = steered(limits=limits, last_input=[10, 20])
    assert set(problem.limits) == {*limits, "first slew", "first jerk"}
    assert_allclose(problem.limits["first slew"].right_hand_side, [[9, 18], [13, 23]])
    moved = problem.with_data({"last_input": [1, 1], "slew": {"upper": [5, 6]}})
    assert moved.structure is problem.structure
    assert_allclose(moved.limits["first slew"].right_hand_side, [[0, -1], [6, 7]])
    jerk = moved.limits["first jerk"]
    assert (jerk.at_most.tolist(), jerk.centre.tolist()) == ([4], [-1, 3])
    with pytest.raises(lf.ProblemError, match="Give 'last_input' with 'slew'"):
        problem.with_data({"slew": (-1, 1)})


@pytest.mark.parametrize(
    ("more", "complaint"),
    [
        ({"limits": {"a": Limit()}}, "Limit 'a': Give either"),
        ({"limits": {"a": Limit(0, 1, at_most=1)}}, "Give either"),
        ({"limits": {"a": Limit(0, on="thrust")}}, "'state', 'input', not 'thrust'"),
        ({"limits": {"a": Limit(0, output=[1, 0])}}, "2 columns; 'state' has 3"),
        ({"limits": {"a": Limit(0, rate=True, times=[0])}}, "times start at 1"),
        ({"limits": {"a": Limit(np.zeros((6, 3)))}}, r"shape \(3,\) or \(5, 3\)"),
        ({"limits": {"start": Limit(0)}}, "'start' is taken"),
        ({"limits": {"a": (0, 1)}}, "lf.models.Limit"),
        ({"limits": Limit(0), "last_input": 0}, "last_input moves nothing"),
        ({"limits": Limit(0, on="input", rate=True), "last_input": [1, 2, 3]}, "last_input has"),
    ],
)
def test_a_bad_limit_is_explained(more, complaint):
    with pytest.raises(lf.ProblemError, match=complaint):
        steered(**more)


def test_a_shape_holds_along_the_sorted_positions():
    positions = np.array([3.0, 0.0, 1.0, 3.0, 7.0])
    problem = lf.models.smooth(
        np.zeros(5), positions=positions, monotone="decreasing", curvature="convex"
    )
    for limits, x in (
        (problem.limits, positions**2),
        (sorted_series(problem).problem.limits, np.unique(positions) ** 2),
    ):
        assert_allclose(limits["monotone"].G @ x, [1, 4, 10])
        assert_allclose(limits["curvature"].G @ x, [2, 2])
        assert_allclose(limits["monotone"].right_hand_side, [[-np.inf], [0]])
        assert_allclose(limits["curvature"].right_hand_side, [[0], [np.inf]])
    assert sorted_series(problem.extended(constraints={"c": lf.Inequality(np.eye(5), 0)})) is None
    with pytest.raises(lf.ProblemError, match="'increasing' or 'decreasing', not True"):
        lf.models.smooth([1, 2], monotone=True)
