"""Choosing a weight, turning the knob and sweeping a surface; dense sweeps against GCV tools."""

import numpy as np
import scipy.linalg

import lsqfront as lf
from benchmarks.harness import Row, relative_error, timed, timed_sweep, unseen
from benchmarks.images import TOL, WEIGHTS, known_pixels, scene


def inpainting(solver, side=1024):
    """Here the peer is our own sweep or solve, so a goal of 0.5× means at most twice its time."""
    known = known_pixels("30% known and a hole", (side, side))
    title = f"Inpainting {side}²"

    def fresh():
        return unseen(lf.models.restore_image(scene((side, side), None), known))

    problem = fresh()
    cold, _ = timed(lambda: solver.solve(problem, {"smooth": 0.37}, tol=TOL))
    problem = fresh()
    sweep, _, _ = timed_sweep(solver, problem, "smooth", WEIGHTS, tol=TOL)
    turns = [
        timed(lambda w=w: solver.solve(problem, {"smooth": w}, tol=TOL)) for w in (0.02, 0.37, 9)
    ]
    knob = np.median([seconds for seconds, _ in turns])
    yield Row(f"{title}, a new weight after a sweep", "our cold solve", knob, cold, must=3)

    budget = lf.Budget("smooth", turns[2][1].costs["smooth"])
    for rule in (lf.Auto(), lf.Knee(), lf.GCV(), lf.Discrepancy(0.05), budget):
        problem = fresh()
        seconds, chosen = timed(lambda p=problem, r=rule: solver.choose(p, "smooth", r, tol=TOL))
        work, note = (
            f"{title}, choose by {type(rule).__name__}",
            f"λ = {chosen.weights['smooth']:.3g}",
        )
        yield Row(work, "our 50-weight sweep", seconds, sweep, must=0.5, note=note)

    problem, grid = fresh(), {"smooth": np.logspace(-3, 3, 10), "size": np.logspace(-4, 0, 10)}
    seconds, _, _ = timed_sweep(solver, problem, grid, None, tol=TOL)
    yield Row(f"{title}, 10 × 10 surface", "our 50-weight sweep", seconds, sweep, must=0.25)


def dense(solver, size=2000):
    from pytikhonov import TikhonovFamily, gcvmin
    from sklearn.linear_model import RidgeCV

    random = np.random.default_rng(0)
    rows, weights = 3 * size // 2, np.logspace(-6, 2, 100)
    mixing = scipy.linalg.toeplitz(0.99 ** np.arange(size)) / 200
    A = random.standard_normal((rows, size)) @ mixing
    b = A @ random.standard_normal(size).cumsum() / 30 + 0.1 * random.standard_normal(rows)

    def ours(penalty):
        problem = lf.Problem({"fit": lf.Term(A, b), "size": lf.Term(penalty)})
        timed_sweep(solver, problem, "size", weights, tol=TOL)
        return solver.choose(problem, "size", lf.GCV(), tol=TOL)

    def row(work, peer, penalty, peer_seconds, peer_weight, peer_x):
        seconds, chosen = timed(lambda: ours(penalty))

        def error(x, weight):
            stacked = np.vstack([A, np.sqrt(weight) * penalty.to_sparse().toarray()])
            target = np.r_[b, np.zeros(penalty.shape[0])]
            rotated, triangle = scipy.linalg.qr_multiply(stacked, target)
            return relative_error(x, scipy.linalg.solve_triangular(triangle, rotated))

        weight = chosen.weights["size"]
        errors = error(chosen.x, weight), error(peer_x, peer_weight)
        note = f"λ = {weight:.3g}, peer's {peer_weight:.3g}"
        return Row(
            f"Dense {rows} × {size}, {work}, 100 weights and GCV",
            peer,
            seconds,
            peer_seconds,
            *errors,
            1,
            note,
        )

    # With this many weights, the SVD mode is several times quicker than the default.
    seconds, model = timed(lambda: RidgeCV(weights, fit_intercept=False, gcv_mode="svd").fit(A, b))
    yield row(
        "ridge",
        "scikit-learn RidgeCV, SVD mode",
        lf.ops.Identity(size),
        seconds,
        model.alpha_,
        model.coef_,
    )

    def family_sweep(penalty):
        family = TikhonovFamily(A, penalty, b)
        family.solve(weights)
        return gcvmin(family)

    differences = lf.ops.Differences(size)
    seconds, best = timed(lambda: family_sweep(differences.to_sparse().toarray()))
    yield row(
        "smoothness", "pytikhonov", differences, seconds, best["opt_lambdah"], best["x_lambdah"]
    )


CASES = {"inpainting": inpainting, "dense": dense}
