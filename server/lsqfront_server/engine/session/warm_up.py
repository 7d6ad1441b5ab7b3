"""Small requests that between them run the compiled kernels, the most used first."""

from __future__ import annotations

import gc
import math
from collections.abc import Iterator

import numpy as np
import scipy.sparse as sp

from lsqfront import models, ops
from lsqfront.arrays import Array
from lsqfront.nonlinear import NonlinearProblem
from lsqfront.problem import Problem, Term
from lsqfront.requests import Axis, ChooseRequest, Options, Request, SolveRequest, SweepRequest
from lsqfront.rules import Auto
from lsqfront_server.engine.session.engine import Engine


def samples() -> Iterator[Request]:
    yield _sweep(_gappy(320, 320))
    yield _sweep(_as_matrices(_gappy(150, 150)))
    yield _sweep(models.restore_image(_ripples(260, 260)))
    yield _sweep(models.smooth(_ripples(300)))
    yield _sweep(models.restore_image(_ripples(260, 260), psf=[[1, 2, 1]]))
    yield _sweep(models.restore_image(_ripples(230, 230), psf=[[0.1, 0.2, 0.7]]), "cg")
    scan = models.tomography(_ripples(60, 72), np.arange(60) * 3, (72, 72))
    yield SolveRequest(scan, {"smooth": 1e3}, Options(tol=1e-3))
    yield _sweep(models.smooth(_ripples(300, 8)))
    yield SolveRequest(models.smooth(_ripples(300)), {"smooth": 1e16})
    yield _sweep(models.hovercraft(np.arange(2, 602), _ripples(600), exact=False), term="miss")
    yield SolveRequest(_as_matrices(_gappy(20, 20)).extended(bounds=(0, None)))
    yield from _limited()
    yield from _total_variation()
    yield _sweep(models.smooth(_ripples(300), penalty="l1"))
    yield SolveRequest(models.hovercraft([30], [[3, 4]], loss="l1"))
    yield SolveRequest(models.hovercraft([1000], [[3, 4]], loss="l1"))
    yield from _plain_matrices()
    yield from _lassos()
    yield ChooseRequest(models.smooth(_ripples(3000) + np.arange(3000) / 100), "smooth", Auto())
    yield SolveRequest(NonlinearProblem("sinh(x) - 1, diff(x)", {"x": np.full(2500, 0.5)}))
    in_threes = "sinh(x) - 1, norm(1 + diff(x, axis=0), axis=1) - sqrt(3)"
    yield SolveRequest(NonlinearProblem(in_threes, {"x": np.full((2500, 3), 0.5)}))
    for thickness in (1, 2, 4, 8, 12):
        yield _sweep(_gappy(thickness, 230))


def solve_sample(request: Request) -> None:
    for _ in Engine().run(request):
        pass
    gc.collect()  # Sessions hold cycles.


def _limited() -> Iterator[Request]:
    for weight in 1.0, 1e16:
        yield SolveRequest(models.smooth(_ripples(300), curvature="convex"), {"smooth": weight})
    for most in 0.02, 1e-3:
        yield SolveRequest(models.hovercraft([30], [[3, 4]], max_thrust=most))
    plan = models.trajectory([[0.9]], [[1.0]], 9, start=[9.0], state_cost=1)
    plan = plan.extended(bounds=models.block_bounds(plan, input=(-1, 1)))
    yield SweepRequest(plan, (Axis("input", [1, 1]),))


def _total_variation() -> Iterator[Request]:
    """In single precision and in double, with each kind of block."""
    for side in 230, 70:
        image = _ripples(side, side)
        problem = models.restore_image(image, image < 0.3, penalty="tv").extended(bounds=(0, None))
        yield SolveRequest(problem, options=Options(tol=0.1))


def _plain_matrices() -> Iterator[Request]:
    random = np.random.default_rng(0)
    scattered = sp.random_array((20_000, 2000), density=3e-3, rng=random)
    for matrix in scattered, scattered.T, random.standard_normal((1500, 400)):
        yield SolveRequest(Problem({"fit": Term(matrix, _ripples(matrix.shape[0]))}))
    edges = ops.GridDifferences((120, 120)).to_sparse()
    mesh = {"fit": Term(ops.Identity(120**2), _ripples(120**2, 8)), "smooth": Term(edges)}
    yield SolveRequest(Problem(mesh), options=Options(method="cholesky"))


def _lassos() -> Iterator[Request]:
    size = Term(ops.Identity(400), loss="l1")
    random = np.random.default_rng(0)
    for matrix in random.random((500, 400)), sp.random_array((500, 400), density=0.01, rng=random):
        problem = Problem({"fit": Term(matrix, _ripples(500)), "size": size})
        yield SweepRequest(problem, (Axis("size", [0.1, 0.2, 0.3, 0.4]),))


def _ripples(*shape: int) -> Array:
    return np.asarray(np.sin(np.arange(math.prod(shape)))).reshape(shape)


def _gappy(*shape: int) -> Problem:
    return models.restore_image(_ripples(*shape), _ripples(*shape) < 0.3)


def _as_matrices(problem: Problem) -> Problem:
    terms = problem.terms.items()
    return Problem({n: Term(t.A.to_sparse(), t.b, t.weight, t.row_weights) for n, t in terms})


def _sweep(problem: Problem, method: str | None = None, term: str = "smooth") -> Request:
    axis = Axis(term, [1, 1.5, 2, 3])
    return SweepRequest(problem, (axis,), options=Options(tol=1e-6, method=method))
