"""How inequalities and norm limits are stated, checked and given new data."""

import pickle

import numpy as np
import pytest

import lsqfront as lf
from tests.service.test_wire import assert_same, limited_problem

EYE = np.eye(4)
FIT = {"fit": lf.Term(EYE, np.arange(4.0))}


def stated(limit, **more):
    return lf.Problem(FIT, {"limit": limit}, **more).limits["limit"]


def test_constraints_are_kept_in_order_of_kind():
    problem = limited_problem()
    assert list(problem.equalities) == ["sum"]
    assert list(problem.limits) == ["band", "floor", "ball", "pairs", "labelled"]
    assert list(problem.constraints) == [*problem.equalities, *problem.limits]
    assert_same(pickle.loads(pickle.dumps(problem)), problem)


def test_sides_are_flat_read_only_copies():
    image = np.arange(4.0).reshape(2, 2)
    limit = stated(lf.Inequality(EYE, upper=image), shape=(2, 2))
    image[:] = 9
    assert limit.lower.tolist() == [-np.inf] and limit.upper.tolist() == [0, 1, 2, 3]
    assert not limit.lower.flags.writeable and not limit.upper.flags.writeable
    assert stated(lf.NormLimit(EYE, 1, centre=2)).centre.tolist() == [2, 2, 2, 2]


@pytest.mark.parametrize(
    ("given", "flat"),
    [
        ([1, 2], [1, 2, 1, 2, 1, 2]),
        ([[1], [2], [3]], [1, 1, 2, 2, 3, 3]),
        ([[1, 2], [3, 4], [5, 6]], [1, 2, 3, 4, 5, 6]),
    ],
)
def test_sides_on_a_trajectory_go_by_time(given, flat):
    dynamics = lf.ops.Dynamics(np.eye(2), np.eye(2), 2)
    limit = lf.Inequality(dynamics.outputs(np.eye(2)), upper=given)
    assert lf.Problem({}, {"wall": limit}).limits["wall"].upper.tolist() == flat


@pytest.mark.parametrize(
    ("groups", "labels"),
    [
        (None, [0, 0, 0, 0]),
        (2, [0, 0, 1, 1]),
        ([1, 0, 2, 0], [1, 0, 2, 0]),
        ([10**12, -3, 7, -3], [2, 0, 1, 0]),
        (["west", "east", "west", "north"], [2, 0, 2, 1]),
    ],
)
def test_groups_are_numbered_in_sorted_order(groups, labels):
    limit = stated(lf.NormLimit(EYE, 1, groups=groups))
    np.testing.assert_array_equal(limit.labels(), np.array(labels, np.int64), strict=True)
    assert limit.count == max(labels) + 1


@pytest.mark.parametrize(
    ("limit", "complaint"),
    [
        (lf.Inequality(EYE), "needs a lower or an upper"),
        (lf.Inequality(EYE, [0, 0, 2, 0], 1), "lower exceeds upper at row 2"),
        (lf.Inequality(EYE, [0, np.nan, 0, 0]), "lower holds NaN at row 1"),
        (lf.Inequality(EYE, upper=-np.inf), "upper holds -inf"),
        (lf.Inequality(EYE, [0, 1]), r"lower has shape \(2,\).*\(4,\)"),
        (lf.Inequality(EYE, 1j), "must be real"),
        (lf.Inequality(1j * EYE, 0), "real matrix"),
        (lf.Inequality(np.eye(3), 0), "3 columns"),
        (lf.NormLimit(EYE, None), "needs at_most"),
        (lf.NormLimit(EYE, [1, -1], groups=2), "-1.0 for group 1"),
        (lf.NormLimit(EYE, np.nan), "negative or NaN"),
        (lf.NormLimit(EYE, [1, 2, 3, 4]), "all rows are one group"),
        (lf.NormLimit(EYE, 1, centre=[np.inf] * 4), "centre holds inf"),
        (lf.NormLimit(EYE, 1, groups=3), "4 rows do not divide into groups of 3"),
        (lf.NormLimit(EYE, 1, groups=0), "at least 1"),
        (lf.NormLimit(EYE, 1, groups=[0, 1]), "2 labels for 4 rows"),
        (lf.NormLimit(EYE, 1, groups=[0, 1, np.nan, 1]), "no label at row 2"),
        (lf.NormLimit(EYE, 1, groups=["a", None, "b", "a"]), "all numbers or all text"),
    ],
)
def test_a_bad_limit_is_named(limit, complaint):
    with pytest.raises(lf.ProblemError, match=f"Constraint 'limit'.*{complaint}"):
        stated(limit)


def test_complex_and_nonlinear_problems_refuse_limits():
    limits = {"floor": lf.Inequality(EYE, 0)}
    with pytest.raises(lf.ProblemError, match="'floor' needs a problem with real"):
        lf.Problem(FIT, limits).with_data({"fit": 1j})
    with pytest.raises(lf.ProblemError, match="'floor': a nonlinear problem takes equalities"):
        lf.NonlinearProblem(np.sin, np.ones(4), constraints=limits)


def test_the_numbers_of_a_limit_are_data():
    problem = limited_problem()
    data = {"band": (None, 3), "floor": {"upper": 20}, "pairs": 2.5, "ball": {"centre": None}}
    other = problem.with_data(data)
    assert other.structure is problem.structure
    band, floor, ball, pairs, labelled = other.limits.values()
    assert (band.lower.tolist(), band.upper.tolist()) == ([-np.inf], [3])
    assert floor.lower is problem.limits["floor"].lower and floor.upper.tolist() == [20]
    assert (ball.at_most.tolist(), ball.centre, pairs.at_most.tolist()) == ([5], None, [2.5])
    assert labelled is problem.limits["labelled"]
    assert other.limits.items() <= other.constraints.items()
    assert_same(problem.with_right_hand_sides(other.right_hand_sides), other)
    assert lf.Problem(
        other.terms, other.constraints, (0, None), (3, 4), other.blocks
    ).structure.equals(problem.structure)
    assert_same(problem, limited_problem())


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        ({"band": 1}, r"pair \(lower, upper\)"),
        ({"band": {"lower": 5}}, "lower exceeds upper at row 0"),
        ({"ball": {"center": 0}}, "'at_most' and 'centre', not 'center'"),
    ],
)
def test_bad_data_for_a_limit_is_named(data, complaint):
    with pytest.raises(lf.ProblemError, match=f"Constraint '{next(iter(data))}'.*{complaint}"):
        limited_problem().with_data(data)
