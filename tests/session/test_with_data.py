"""New data on a structure that a solver knows."""

import gc
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.optimize import lsq_linear
from scipy.sparse.linalg import LinearOperator, spsolve

import lsqfront as lf
from lsqfront import ops
from lsqfront.requests import SolveRequest
from lsqfront_server.engine import Engine
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.convex.newton import choice
from lsqfront_server.engine.linalg.factors import cholesky
from lsqfront_server.engine.planning import planner
from lsqfront_server.engine.solvers import catalogue
from lsqfront_server.engine.solvers.contract import Method

SIDE = 40
SIZE = SIDE * SIDE
D = ops.GridDifferences((SIDE, SIDE)).to_sparse()
A2, B2 = np.array([[1, 0.1], [0, 1]]), np.array([[0], [0.1]])


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape)


def grid(b):
    return lf.Problem({"fit": lf.Term(sp.eye_array(SIZE), b), "smooth": lf.Term(D.copy())})


def smoothed(b, weight=1.0):
    return spsolve((sp.eye_array(SIZE) + weight * D.T @ D).tocsc(), b)


def assert_close(x, expected):
    assert np.shape(x) == np.shape(expected)
    assert np.linalg.norm(x - expected) <= 1e-7 * np.linalg.norm(expected)


@pytest.fixture
def set_ups(monkeypatch):
    """Lists each method that is prepared, and each time that one is made ready at weights."""
    events, build = [], catalogue.build

    def counting(name, model) -> Method:
        events.append(name)
        method = build(name, model)
        at = method.at
        method.at = lambda weights: (events.append("at"), at(weights))[1]
        return method

    monkeypatch.setattr(catalogue, "build", counting)
    return events


@pytest.mark.parametrize(
    "derive", [lambda p, b: p.with_data({"fit": b}), lambda p, b: grid(b)], ids=["shared", "equal"]
)
def test_new_data_makes_no_new_factor(local, set_ups, derive):
    problem = grid(normal(0, SIZE))
    local.solve(problem)
    assert set_ups.count("at") == 1
    set_ups.clear()
    for b in (normal(1, SIZE), 1e6 + normal(2, SIZE), normal(3, SIZE, 2), 1j * normal(4, SIZE)):
        solution = local.solve(derive(problem, b))
        assert_close(solution.x, smoothed(b.real) + 1j * smoothed(b.imag))
    assert set_ups == []
    assert_close(local.solve(problem).x, smoothed(normal(0, SIZE)))


@pytest.fixture
def analyses(monkeypatch):
    """Lists the size of each pattern that is analysed."""
    sizes, analyse = [], cholesky._elimination
    monkeypatch.setattr(
        cholesky, "_elimination", lambda *given: sizes.append(given[0].shape[0]) or analyse(*given)
    )
    return sizes


def test_new_row_weights_need_no_new_analysis(local, analyses, backend):
    b = normal(0, SIZE)
    for seed in range(3):
        weights = np.exp(normal(seed, D.shape[0]))
        problem = grid(b).extended({"smooth": lf.Term(D, row_weights=weights)})
        normal_matrix = sp.eye_array(SIZE) + D.T @ sp.diags_array(weights) @ D
        assert_close(local.solve(problem).x, spsolve(normal_matrix.tocsc(), b))
    assert analyses == [SIZE]


def refuse(_):
    raise Unsuited("not in this test")


@pytest.mark.parametrize("is_planned", [False, True])
def test_newton_steps_share_one_analysis(local, analyses, monkeypatch, is_planned):
    made, symbolic, plan = [], choice.Symbolic, planner.plan
    monkeypatch.setattr(choice, "Symbolic", lambda *given: made.append("own") or symbolic(*given))
    monkeypatch.setattr(
        planner, "plan", lambda *given: made.append(len(given[0].terms)) or plan(*given)
    )
    monkeypatch.setattr(choice.Factors, "is_quick", not is_planned)
    monkeypatch.setattr(choice, "Dense", refuse)
    b = normal(0, SIZE)
    problem = grid(b).extended(bounds=(0, None))
    solution = local.solve(problem, {"smooth": 30}, method="interior-point")
    gradient = solution.x + 30 * D.T @ (D @ solution.x) - b
    assert abs(np.minimum(solution.x, gradient)).max() < 1e-8
    assert solution.iterations > 5
    assert (made.count("own"), analyses.count(SIZE)) == (not is_planned, is_planned)
    assert len(made) - made.count("own") <= 1 + is_planned


def test_a_series_in_any_order_shares_its_reduction(local, set_ups):
    positions = np.random.default_rng(0).integers(0, 900, 1500)
    problem = lf.models.smooth(normal(0, 1500), positions=positions)
    local.solve(problem)
    set_ups.clear()
    solution = local.solve(problem.with_data({"fit": normal(1, 1500)}))
    assert set_ups == []
    fresh = lf.local().solve(lf.models.smooth(normal(1, 1500), positions=positions))
    assert_close(solution.x, fresh.x)
    assert solution.costs == pytest.approx(fresh.costs)


def test_matrices_that_differ_in_one_entry_share_nothing(local):
    matrix, b = normal(0, 90, 30), normal(1, 90)
    for entry in range(4):
        matrix[7, entry] += 1
        solution = local.solve(lf.Problem({"fit": lf.Term(matrix, b)}))
        assert_close(solution.x, np.linalg.lstsq(matrix, b)[0])


def test_an_operator_that_is_code_is_never_taken_for_the_same(local):
    scale = np.array([1.0, 2.0])
    operator = LinearOperator((2, 2), lambda x: scale * x, lambda y: scale * y, dtype=float)
    for _ in range(2):
        assert_close(local.solve(lf.Problem({"fit": lf.Term(operator, [2, 2])})).x, 2 / scale)
        scale *= 2


def test_tenants_share_nothing(set_ups):
    engine, problem = Engine(), grid(normal(0, SIZE))
    for tenant in ("one", "two", "one"):
        list(engine.run(SolveRequest(problem.with_data({})), tenant=tenant))
    assert set_ups.count("at") == 2


def test_sweeps_and_choices_of_two_data_sets_can_interleave(solver):
    first, second, weights = normal(0, SIZE), normal(1, SIZE), np.geomspace(0.1, 10, 6)
    problem = grid(first)
    sweeps = [
        solver.sweep(p, "smooth", weights) for p in (problem, problem.with_data({"fit": second}))
    ]
    for points in zip(*sweeps, strict=True):
        for point, b in zip(points, (first, second), strict=True):
            assert_close(point.x, smoothed(b, point.weights["smooth"]))
    chosen = solver.choose(problem.with_data({"fit": 2 * second}), "smooth", lf.Budget("fit", 900))
    assert np.sum((chosen.x - 2 * second) ** 2) == pytest.approx(900, rel=1e-3)


def test_threads_share_a_structure(solver):
    problem = grid(normal(0, SIZE))

    def solve(seed):
        return solver.solve(problem.with_data({"fit": normal(seed, SIZE)}), {"smooth": 2}).x

    with ThreadPoolExecutor(4) as pool:
        for seed, x in enumerate(pool.map(solve, range(12))):
            assert_close(x, smoothed(normal(seed, SIZE), 2))


def test_bounds_hold_for_data_at_any_offset(local):
    stacked = np.vstack([np.eye(30), np.diff(np.eye(30), axis=0)])
    problem = lf.models.smooth(normal(0, 30), order=1).extended(bounds=(0, 1000))
    for b in (normal(1, 30), 1000 + normal(2, 30), normal(3, 30), 500 + normal(4, 30)):
        expected = lsq_linear(stacked, np.r_[b, np.zeros(29)], (0, 1000), "bvls", 1e-14).x
        assert_close(local.solve(problem.with_data({"fit": b})).x, expected)


def test_a_control_loop_follows_the_riccati_feedback(solver):
    cost = np.eye(2)
    for _ in range(20):
        gain = np.linalg.solve(1 + B2.T @ cost @ B2, B2.T @ cost @ A2)
        cost = np.eye(2) + A2.T @ cost @ (A2 - B2 @ gain)
    problem, state = lf.models.trajectory(A2, B2, 20, state_cost=1), np.array([1.0, -2.0])
    for _ in range(12):
        problem = problem.with_data({"start": state})
        move = solver.solve(problem)["input"][0]
        assert_close(move, -gain @ state)
        state = A2 @ state + B2 @ move


def test_memory_does_not_grow_with_the_calls(local):
    problem, held = grid(normal(0, SIZE)), []
    tracemalloc.start()
    try:
        for seed in range(60):
            local.solve(problem.with_data({"fit": normal(seed, SIZE)}))
            if seed in (9, 59):
                gc.collect()
                held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert held[1] - held[0] < 5 * 8 * SIZE


def _with_gaps(image):
    image[1, 2, ...] = np.nan
    return image


def _with_channel_gap(image):
    image[1, 2, 0] = np.nan
    return image


def _steering(reference=1.0, drift=None):
    return lf.models.trajectory(A2, B2, 5, state_cost=[4, 9], reference=reference, drift=drift)


@pytest.mark.parametrize(
    ("build", "name", "shape"),
    [
        (lf.models.restore_image, "fit", (4, 5)),
        (lf.models.restore_image, "fit", (4, 1)),
        (lf.models.restore_image, "fit", (4, 5, 3)),
        (lambda y: lf.models.restore_image(y, psf=np.ones((3, 3))), "fit", (4, 5)),
        (lambda y: lf.models.restore_image(_with_gaps(y)), "fit", (4, 5, 3)),
        (lambda y: lf.models.restore_image(_with_channel_gap(y)), "fit", (4, 5, 3)),
        (lambda y: lf.models.tomography(y, [0, 50, 100], 4), "fit", (3, 6)),
        (lambda y: lf.models.smooth(_with_gaps(y[..., None]).reshape(-1)), "fit", (12, 3)),
        (lambda y: lf.models.hovercraft([2, 5, 9], y), "waypoints", (3, 2)),
        (lambda y: lf.models.hovercraft([2, 5, 9], y, exact=False), "miss", (3, 1)),
        (lambda y: _steering(reference=y), "reference", (6, 2)),
        (lambda y: _steering(reference=y), "reference", (2,)),
        (lambda y: _steering(drift=y), "dynamics", (2,)),
    ],
)
def test_values_are_read_as_their_builder_reads_them(build, name, shape):
    problem, values = build(normal(0, *shape)), normal(1, *shape)
    expected = build(values)  # It may punch gaps in the values.
    changed = problem.with_data({name: values.ravel() if shape == (12, 3) else values})
    assert changed.structure is problem.structure
    assert changed.x_shape == expected.x_shape
    for found in (changed, pickle.loads(pickle.dumps(changed))):
        for pair in zip(found.right_hand_sides, expected.right_hand_sides, strict=True):
            np.testing.assert_array_equal(*pair, strict=True)


def test_both_problems_keep_their_own_data():
    problem, b = grid(np.ones(SIZE)), np.full(SIZE, 2.0)
    changed = problem.with_data({"fit": b})
    b[:] = 3
    assert (problem.terms["fit"].b == 1).all() and (changed.terms["fit"].b == 2).all()
    assert changed.terms["smooth"].A is problem.terms["smooth"].A
    assert changed.with_data({"fit": None}).terms["fit"].b is None


IMAGE = lf.models.restore_image(np.ones((4, 5)))
TWICE = lf.Problem({"a": lf.Term([[1]])}, {"a": lf.Equality([[1]])})


@pytest.mark.parametrize(
    ("problem", "data", "message"),
    [
        (IMAGE, {"fitt": 1}, "No term or constraint 'fitt'; this problem has 'fit', 'smooth'"),
        (IMAGE, np.ones(20), "dict by name"),
        (
            IMAGE,
            {"fit": np.ones((5, 4))},
            r"Term 'fit'.*\(5, 4\); give it shape \(4, 5\) or \(20,\)",
        ),
        (IMAGE, {"fit": _with_gaps(np.ones((4, 5)))}, r"NaN or masked at \[1, 2\].*no gap"),
        (IMAGE, {"fit": np.ma.masked_equal(np.eye(4, 5), 1)}, r"NaN or masked at \[0, 0\]"),
        (IMAGE, {"fit": np.full((4, 5), np.inf)}, "holds inf"),
        (IMAGE, {"fit": "text"}, "not an array of numbers"),
        (IMAGE, {"fit": np.ones((20, 2)), "size": np.ones((20, 3))}, "number of columns"),
        (IMAGE.extended(bounds=(0, 1)), {"fit": 1j}, "Bounds need real data"),
        (_steering(), {"start": [1, 2, 3]}, r"Constraint 'start'.*\(2,\)"),
        (_steering(), {"state": np.ones((6, 2))}, "name it 'reference'"),
        (
            lf.models.tomography(np.ones((3, 6)), [0, 9, 70], 4),
            {"fit": np.ones((6, 3))},
            r"\(3, 6\)",
        ),
        (TWICE, {"a": [1]}, "both a term and a constraint"),
    ],
)
def test_bad_data_is_refused(problem, data, message):
    with pytest.raises(lf.ProblemError, match=message):
        problem.with_data(data)
