"""However an operator is written, it keeps its structured method and the caller's answer."""

import numpy as np
import pytest
import scipy.sparse as sp

import lsqfront as lf
from lsqfront.ops import (
    Channels,
    Convolution,
    Diagonal,
    Differences,
    Dynamics,
    GridDifferences,
    Identity,
    Matrix,
    Stack,
)
from lsqfront.ops.base import as_operator
from lsqfront_server.engine.operators.canonical import tags_of
from lsqfront_server.engine.problem.lowering import Lowered
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.banded.method import Banded
from lsqfront_server.engine.solvers.contract import Goal
from lsqfront_server.engine.solvers.grid.dct import CosineTransform

GRID, SIZE = (14, 15), 210


def ramp(count):
    return np.linspace(0.5, 3, count) * (-1.0) ** np.arange(count)


SPELLINGS = {
    "doubled": lambda op: 2 * op,
    "negated": lambda op: -op,
    "nested": lambda op: 0.3 * Stack([-(7 * op)]),
    "after an identity": lambda op: op @ (3 * Identity(op.shape[1])),
    "before a sparse identity": lambda op: sp.eye_array(op.shape[0]) @ op,
    "by a constant diagonal": lambda op: Diagonal(np.full(op.shape[0], 1.7)) @ op,
    "on one channel": lambda op: Channels(5 * op, 1),
}
FITS = {
    "scaled": 3 * Identity(SIZE),
    "diagonal": Diagonal(ramp(SIZE)),
    "mask": Diagonal(ramp(SIZE) * (np.arange(SIZE) % 3 > 0)),
    "sparse identity": sp.eye_array(SIZE),
    "selection": 1.5 * sp.eye_array(SIZE, format="csr")[np.arange(300) ** 2 % SIZE],
}


def dense(operator):
    return as_operator(operator).to_sparse().toarray()


def term(operator, **more):
    rows = operator.shape[0]
    return lf.Term(operator, np.random.default_rng(rows).standard_normal(rows), **more)


def check(local, problem, method):
    """Against the dense optimality conditions of the operators as they were written."""
    found = local.solve(problem, method=method)
    terms = [(t.weight, dense(t.A), t.b) for t in problem.terms.values()]
    rows = [(dense(c.C), c.d) for c in problem.constraints.values()]
    C = np.vstack([np.zeros((0, problem.size))] + [C for C, _ in rows])
    H, g = sum(w * A.T @ A for w, A, _ in terms), sum(w * A.T @ b for w, A, b in terms)
    system = np.block([[H, C.T], [C, np.zeros((len(C),) * 2)]])
    exact = np.linalg.solve(system, np.concatenate([g, *(d for _, d in rows)]))
    x = exact[: problem.size]
    assert found.status is lf.Status.SOLVED
    assert np.linalg.norm(found.x.ravel() - x) <= 1e-8 * np.linalg.norm(x)
    costs = [np.sum((A @ x - b) ** 2) for _, A, b in terms]
    np.testing.assert_allclose(list(found.costs.values()), costs, rtol=1e-6)
    return found, exact[problem.size :]


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
@pytest.mark.parametrize("method", ["dct", "multigrid", "banded"])
def test_a_rewritten_penalty_keeps_its_method(local, spell, method):
    penalty = Differences(SIZE, 2) if method == "banded" else GridDifferences(GRID)
    terms = {"fit": term(Identity(SIZE)), "smooth": term(spell(penalty), weight=0.7)}
    check(local, lf.Problem(terms), method)


@pytest.mark.parametrize("fit", FITS.values(), ids=FITS)
@pytest.mark.parametrize("method", ["multigrid", "banded"])
def test_a_diagonal_or_selection_is_a_weighted_identity(local, fit, method):
    penalty = Differences(SIZE, 2) if method == "banded" else GridDifferences(GRID)
    check(local, lf.Problem({"fit": term(fit), "smooth": term(penalty)}), method)


def test_a_scaled_blur_keeps_the_cosine_transform(local):
    blur = Convolution(GRID, np.outer([1, 2, 1], [1, 3, 1]))
    terms = {"fit": term(-0.1 * blur), "smooth": term(2 * GridDifferences(GRID))}
    check(local, lf.Problem(terms), "dct")


@pytest.mark.parametrize("method", ["toeplitz", "ridge"])
def test_a_scaled_filter_or_dense_matrix_keeps_its_method(local, method):
    values = np.random.default_rng(0).normal(size=(40, 1200))
    fit = lf.ops.Lags(values.ravel(), 20) if method == "toeplitz" else lf.ops.Matrix(values)
    size = lf.Term(Identity(fit.shape[1]), np.zeros(fit.shape[1]))
    terms = {"fit": term(-0.3 * fit), "size": size}
    assert check(local, lf.Problem(terms), None)[0].method == method


@pytest.mark.parametrize("stencil", [[1, -0.9], [1, 1, 1], [1, -2 * np.cos(0.3), 1]])
def test_a_plain_band_gets_the_banded_method(local, stencil):
    order = len(stencil) - 1
    band = sp.diags_array(np.float64(stencil), offsets=range(order + 1), shape=(500 - order, 500))
    terms = {"fit": term(Identity(500)), "smooth": term(lf.ops.Matrix(band), weight=30)}
    assert check(local, lf.Problem(terms), None)[0].method == "banded"


def test_scaled_channels_are_split(local):
    smooth = 2 * Channels(-1.5 * GridDifferences((7, 10)), 3)
    check(local, lf.Problem({"fit": term(FITS["diagonal"]), "smooth": term(smooth)}), "channels")


def test_scaled_constraints_keep_riccati_and_their_multipliers(local):
    dynamics = Dynamics(np.array([[1, 0.1], [0, 1]]), np.array([[0], [0.1]]), 20)
    start, end = (dynamics.outputs(np.eye(2), [time]) for time in (0, 20))
    effort = dynamics.outputs(np.eye(1), source="input")
    written = {"dynamics": -3 * dynamics, "start": 0.1 * start, "end": Diagonal([2, -5]) @ end}
    constraints = {name: lf.Equality(C, term(C).b) for name, C in written.items()}
    found, z = check(local, lf.Problem({"effort": term(7 * effort)}, constraints), "riccati")
    np.testing.assert_allclose(np.concatenate(list(found.multipliers.values())), z, rtol=1e-6)


def test_terms_that_reach_a_limit_together_keep_their_ratio():
    one, other = term(Identity(SIZE)), lf.Term(3 * Identity(SIZE), ramp(SIZE))
    problem = lf.Problem({"one": one, "other": other, "smooth": lf.Term(GridDifferences(GRID))})
    lowered = Lowered(problem, 1 << 30)
    system = CosineTransform(lowered.model).at(Weights((0.0, 0.0, 0.0), frozenset({0, 1})))
    found = system.solve(lowered.rhs[0], Goal(1e-8))
    np.testing.assert_allclose(found.x, (one.b + 3 * other.b) / 10, atol=1e-13)


@pytest.mark.parametrize("order", [1, 2, 3, 7])
def test_a_raw_difference_matrix_is_lowered_to_differences(order):
    raw = sp.csr_array(-0.25 * np.diff(np.eye(40), order, axis=0))
    problem = lf.Problem({"fit": term(sp.eye_array(40)), "smooth": lf.Term(raw)})
    fit, smooth = Lowered(problem, 1 << 30).model.terms
    assert isinstance(fit.operator, Identity)
    assert isinstance(smooth.operator.operator, Differences)
    np.testing.assert_array_equal(dense(smooth.operator), raw.toarray())


def test_differences_that_were_rounded_apart_stay_a_matrix():
    raw = Matrix(sp.csr_array(0.1 * np.diff(np.eye(40), 3, axis=0)))
    assert tags_of(raw).core is raw


@pytest.mark.parametrize("factor", [0.0, 1e-200, 1e200])
def test_an_extreme_scale_stays_in_the_core(factor):
    operator = factor * Differences(5)
    assert tags_of(operator).core is operator


def test_the_canonical_form_is_the_same_operator():
    D, scales = Differences(6), Diagonal(ramp(5))
    nested = 2 * (scales @ (-D)) @ (Diagonal(ramp(6)) @ Stack([3 * Differences(7)]))
    for operator in nested, Channels(scales @ D, 2), Channels(scales, 3), Stack([2 * D, D]):
        np.testing.assert_allclose(dense(tags_of(operator).operator()), dense(operator))


@pytest.mark.parametrize("fit", FITS.values(), ids=FITS)
def test_the_residual_degrees_of_freedom_count_the_callers_rows(fit):
    A, D = dense(fit), dense(smooth := -2 * Differences(SIZE, 2))
    model = Lowered(lf.Problem({"fit": term(fit), "smooth": lf.Term(smooth)}), 1 << 30).model
    hat = A @ np.linalg.solve(A.T @ A + 5 * D.T @ D, A.T)
    dof = Banded(model).at(Weights((1.0, 5.0))).residual_dof(0)
    assert dof == pytest.approx(len(A) - np.trace(hat), rel=1e-9)


def test_raw_differences_without_a_fit_stay_matrices_for_the_methods_on_graphs():
    first, second = (Differences(SIZE, order).to_sparse() for order in (1, 2))
    problem = lf.Problem({"slopes": term(first), "smooth": lf.Term(second)})
    assert all(part.is_sparse_matrix for part in Lowered(problem, 1 << 30).model.terms)
