"""The work on a composed operator is in step with its description, however it is nested."""

import itertools
from dataclasses import dataclass, field

import numpy as np
import pytest

import lsqfront as lf
from lsqfront import ops
from lsqfront_server.engine.backend.extended import Pair
from lsqfront_server.engine.operators import residuals
from lsqfront_server.engine.operators.part import WeightedOperator

pytestmark = pytest.mark.timeout(120)

WRAPPERS = {
    "stack": lambda op: ops.Stack([op]),
    "first": lambda op: ops.Stack([op, 0 * ops.Identity(op.shape[1])]),
    "last": lambda op: ops.Stack([0 * ops.Identity(op.shape[1]), op]),
    "left": lambda op: op @ ops.Identity(op.shape[1]),
    "right": lambda op: ops.Identity(op.shape[0]) @ op,
    "scaled": lambda op: -op,
    "channels": lambda op: ops.Channels(op, 1),
}
SIGNS = np.array([1.0, -1.0, 1.0, 1.0])
DATA = np.array([3.0, 1.0, 4.0, 2.0])


def nested(operator, wrappers, depth):
    for wrap in itertools.islice(itertools.cycle(wrappers), depth):
        operator = wrap(operator)
    return operator


def ridge(operator):
    return lf.Problem({"fit": lf.Term(ops.Identity(4), DATA), "size": lf.Term(operator)})


@pytest.mark.parametrize(
    "wrappers",
    [
        *([wrap] for wrap in WRAPPERS.values()),
        [WRAPPERS[name] for name in ("stack", "left", "channels", "scaled", "right")],
        [lambda op: op @ op],
    ],
    ids=[*WRAPPERS, "mixed", "squared"],
)
def test_thirty_levels_solve_sweep_choose_and_fit(solver, wrappers):
    operator = nested(ops.Diagonal(SIGNS), wrappers, 30)
    problem = ridge(operator)
    np.testing.assert_allclose(solver.solve(problem).x, DATA / 2)
    for point in solver.sweep(problem, "size", [0.1, 1, 3, 9]):
        np.testing.assert_allclose(point.x, DATA / (1 + point.weights["size"]))
    chosen = solver.choose(problem, "size", lf.Knee())
    np.testing.assert_allclose(chosen.x, DATA / (1 + chosen.weights["size"]))
    given = {"A": operator, "y": problem.terms["size"].A @ DATA}
    fit = lf.NonlinearProblem("A @ x - y", {"x": np.ones(4)}, data=given)
    np.testing.assert_allclose(solver.solve(fit).x, DATA)


def test_a_power_of_a_complex_operator_is_that_of_its_matrix(local):
    turns = np.exp(1j * np.arange(4.0))
    problem = lf.Problem(
        {"fit": lf.Term(nested(ops.Diagonal(turns), [lambda op: op @ op], 23), DATA)}
    )
    np.testing.assert_allclose(local.solve(problem).x, DATA * np.exp(-(2**23) * 1j * np.arange(4)))


def test_a_power_with_no_affordable_matrix_is_refused():
    with pytest.raises(lf.ProblemError, match="reuses its parts"):
        nested(ops.Convolution((10**4, 10**4), np.ones((3, 3))), [lambda op: op @ op], 30)


def test_a_few_repeats_keep_their_structure():
    blur = ops.Convolution((9,), [1, 2, 1])
    assert isinstance(ops.as_operator(ops.Stack([2 * blur @ blur] * 500)), ops.Stack)


@dataclass(frozen=True, eq=False)
class Counted(ops.Diagonal):
    calls: list = field(default_factory=list)

    def apply(self, x):
        self.calls.append(x)
        return super().apply(x)

    adjoint = apply


@pytest.mark.parametrize(
    ("wrappers", "depth"),
    [
        ([lambda op: ops.Channels(op, 2**16)], 1),
        ([lambda op: ops.Channels(op, 2)], 16),
        ([lambda op: ops.Channels(op, 2), WRAPPERS["stack"]], 32),
    ],
)
def test_many_small_channels_are_multiplied_together(wrappers, depth):
    leaf, x = Counted(SIGNS), np.random.default_rng(0).random(4 * 2**16)
    operator, expected = nested(leaf, wrappers, depth), SIGNS.repeat(2**16) * x
    assert np.array_equal(operator.apply(x), expected)
    assert np.array_equal(operator.adjoint(x), expected)
    assert np.array_equal(
        residuals.image(WeightedOperator("", operator), Pair.of(x)).high, expected
    )
    assert len(leaf.calls) < 100


def test_a_ray_along_many_outer_faces_is_traced_once():
    rays = ops.Rays((1,) * 30 + (3,), [[-0.5, 0.5] * 15 + [-1]], [[-0.5, 0.5] * 15 + [3]])
    np.testing.assert_allclose(rays.to_sparse().toarray(), np.full((1, 3), 2.0**-30))


def test_a_ray_along_many_inner_faces_counts_every_cell():
    assert ops.Rays((2,) * 20, [[0.5] * 19 + [-1]], [[0.5] * 19 + [2]]).entries >= 2**20
