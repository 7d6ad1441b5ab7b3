"""Thin, small and constrained images at the default `tol`, against direct solves."""

import math
from functools import partial

import numpy as np
import scipy.linalg
import scipy.sparse as sp
from threadpoolctl import threadpool_limits

import lsqfront as lf
from benchmarks.harness import AGREEMENT, Row, relative_error, timed, timed_sweep
from benchmarks.peers import FACTOR, PeerSweep, analyse, factor_per_weight, normal_equations
from lsqfront.models import restore_image

FEW = np.logspace(-3, 3, 20)


def described(work, shape, weights):
    count = "one weight" if len(weights) == 1 else f"{len(weights)} weights"
    return f"{work} {' × '.join(f'{side:,}' for side in shape)}, {count}"


def gappy(shape, share=0.3, **options):
    random = np.random.default_rng()
    waves = np.sin(np.indices(shape).sum(axis=0) / 23) + 0.1 * random.standard_normal(shape)
    return restore_image(waves, random.random(shape) < share, **options)


def banded_per_weight(problem, weights, sampled):
    """LAPACK's band Cholesky, with the short axis running fastest."""
    order = np.arange(problem.size).reshape(problem.shape).T.ravel()
    fit, smooth, pull, _ = normal_equations(problem)
    smooth, mask, pull = smooth[order][:, order], fit.diagonal()[order], pull[order]
    diagonals = [np.r_[smooth.diagonal(k), np.zeros(k)] for k in range(problem.shape[0] + 1)]
    band = np.asfortranarray(diagonals)

    def solve(weight):
        matrix = weight * band
        matrix[0] += mask
        return scipy.linalg.solveh_banded(matrix, pull, True, lower=True, check_finite=False)

    with threadpool_limits(1, "blas"):
        times, solutions = zip(*(timed(partial(solve, weight)) for weight in sampled), strict=True)
    name = f"`solveh_banded` per weight ({len(sampled)} timed, and scaled)"
    return PeerSweep(name, len(weights) * np.mean(times), [x[np.argsort(order)] for x in solutions])


def schur_per_weight(problem, weights, sampled):
    """A factor of the normal equations, and a solve for each row of the constraints."""
    fit, smooth, pull, _ = normal_equations(problem)
    (constraint,) = problem.constraints.values()
    rows, factor = constraint.C.to_sparse(), analyse(fit + smooth)

    def solve(weight):
        solved = factor(fit + weight * smooth)(np.column_stack([pull, rows.T.toarray()]))
        free, responses = solved[:, 0], solved[:, 1:]
        return free - responses @ np.linalg.solve(rows @ responses, rows @ free - constraint.d)

    with threadpool_limits(1, "blas"):
        times, solutions = zip(*(timed(partial(solve, weight)) for weight in sampled), strict=True)
    name = f"{FACTOR} and a Schur complement per weight ({len(sampled)} timed, and scaled)"
    return PeerSweep(name, len(weights) * np.mean(times), solutions)


def against(peer, solver, work, pose, weights=FEW):
    """At the default `tol`. `pose` makes a problem with fresh data, and the first is a warm-up."""
    timed_sweep(solver, pose(), "smooth", weights[:3])
    problem, sampled = pose(), weights[len(weights) * np.array([1, 2]) // 3]
    seconds, _, kept = timed_sweep(solver, problem, "smooth", weights, set(sampled))
    theirs = peer(problem, weights, sampled)
    error = max(map(relative_error, map(kept.get, sampled), theirs.solutions))
    must = 1 if problem.shape[0] == 1 or len(weights) == 1 else 2
    work = described(work, problem.shape, weights)
    return Row(work, theirs.name, seconds, theirs.seconds, error, None, must, AGREEMENT)


def shapes(solver):
    for shape in (1, 500_001), (2, 200_001), (7, 40_001), (16, 15_001), (61, 67):
        yield against(banded_per_weight, solver, "Inpainting", partial(gappy, shape))
    yield against(factor_per_weight, solver, "Inpainting", partial(gappy, (61, 67)))
    yield against(banded_per_weight, solver, "Inpainting", partial(gappy, (7, 150_001)), FEW[10:11])
    work, sparse = "Inpainting over 16 decades, 1% known,", partial(gappy, (499, 503), 0.01)
    yield against(factor_per_weight, solver, work, sparse, np.logspace(-8, 8, 33))


def variants(solver, shape=(301, 303)):
    def constrained(rows):
        equality = lf.Equality(rows, rows @ np.full(rows.shape[1], 0.1))
        return gappy(shape).extended(constraints={"c": equality})

    size = math.prod(shape)
    pins = sp.eye_array(size, format="csr")[:: size // 10]
    bands = sp.kron(sp.eye_array(7), np.ones((1, size // 7)))
    for peer, work, pose in (
        (schur_per_weight, "11 pinned pixels,", partial(constrained, pins)),
        (schur_per_weight, "a fixed mean,", partial(constrained, np.ones((1, size)))),
        (schur_per_weight, "7 fixed sums,", partial(constrained, bands)),
        (factor_per_weight, "gaps for each channel,", partial(gappy, (*shape, 3))),
        (factor_per_weight, "diagonals,", partial(gappy, shape, diagonals=True)),
    ):
        yield against(peer, solver, f"Inpainting with {work}", pose)


def spellings(solver, shape=(512, 512)):
    """A scaled operator, against the same problem with the scale in its weight."""

    def quickest(pose, weight):
        runs = [timed(partial(solver.solve, pose(), {"smooth": weight})) for _ in range(4)]
        return min(seconds for seconds, _ in runs)

    def doubled(problem):
        return problem.extended({"smooth": lf.Term(2 * problem.terms["smooth"].A)})

    problem = gappy(shape)
    x = solver.solve(doubled(problem), {"smooth": 1.0}).x
    error = relative_error(x, solver.solve(problem, {"smooth": 4.0}).x)
    ours, plain = quickest(lambda: doubled(gappy(shape)), 1.0), quickest(lambda: gappy(shape), 4.0)
    work = described("Inpainting with `2 * GridDifferences`,", shape, [1.0])
    yield Row(work, "lsqfront at four times the weight", ours, plain, error, None, 1 / 1.5)


CASES = {"shapes": shapes, "variants": variants, "spellings": spellings}
