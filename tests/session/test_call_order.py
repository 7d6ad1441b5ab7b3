"""A solve does not depend on the calls before it, beyond `tol` and time."""

import numpy as np
import pytest

import lsqfront as lf
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg import budget
from lsqfront_server.engine.solvers.direct import cholesky, dense, kkt
from lsqfront_server.engine.solvers.krylov import least_norm, lsqr
from tests.method_cases import DIRECT, ITERATIVE, expected, true_error

CASES = {
    name: case
    for name, case in (ITERATIVE | {f"direct {k}": case for k, case in DIRECT.items()}).items()
    if "p0" in case.weights
}


def test_lanczos_takes_two_penalties_at_any_weights(local):
    case = ITERATIVE["lanczos"]
    for pair in (1, 1), (2, 2), (1, 1), (1, 3), (5, 1):
        weights = dict(zip(("p0", "p1"), pair, strict=True))
        assert true_error(case.run(local, weights), expected(case, weights)) < 1e-8


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_any_order_of_calls_gives_what_a_new_solver_does(local, case):
    rng = np.random.default_rng(0)
    calls = [({"p0": w}, method) for w in (0.0, 1e-2, 3e-2, 1e3) for method in (case.method, None)]
    if case.problem.bounds is not None or case.problem.size > 1000:
        calls = calls[2:]  # Their limits at 0 take seconds.
    alone = [case.run(lf.local(), weights, method=method) for weights, method in calls]
    for index in np.r_[rng.permutation(len(calls)), rng.permutation(len(calls))]:
        weights, method = calls[index]
        if rng.random() < 0.3:
            case.run(local, weights, method=method, max_iterations=int(rng.integers(1, 20)))
        solution = case.run(local, weights, method=method)
        assert solution.status is alone[index].status, calls[index]
        assert not solution.status.ok or true_error(solution, alone[index].x.ravel()) < 2e-8


def test_a_failure_with_other_data_is_not_held_against_a_solve(local, monkeypatch):
    case = ITERATIVE["uneven ridge"]
    with monkeypatch.context() as patch:
        patch.setattr(budget, "worthwhile_steps", lambda *_: 1)
        assert not case.run(local, {"p0": 1.0}).status.ok
    assert true_error(case.run(local), expected(case)) < 1e-8


def test_a_method_that_made_way_for_quicker_ones_is_tried_when_they_fail(local, monkeypatch):
    def refuse(*_):
        raise Unsuited("it is out of order")

    for kind in cholesky.Cholesky, dense.Dense, kkt.KKT, least_norm.LeastNorm, lsqr.LSQR:
        monkeypatch.setattr(kind, "at", refuse)
    case = ITERATIVE["cg"]
    solution = case.run(local, method=None)
    assert solution.method == "cg"
    assert true_error(solution, expected(case)) < 1e-8
