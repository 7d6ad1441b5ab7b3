"""Problems with bounds, against SciPy, Clarabel and PIQP."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
from scipy.ndimage import gaussian_filter
from scipy.optimize import Bounds, lsq_linear, minimize, nnls
from scipy.sparse.linalg import splu

import lsqfront as lf
from benchmarks.harness import Row, relative_error, timed, timed_sweep, unseen
from benchmarks.signals import series

PEER_TOL = 1e-11
"""Looser than this, the peers' errors in x are far above our default tolerance."""
MAX_REFLECTIVE_STEPS = 100


@dataclass
class Plain:
    """A problem at one set of weights, as the matrices that the peers take."""

    A: sp.csr_array
    b: np.ndarray
    C: sp.csc_array
    d: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    @staticmethod
    def of(problem, weights):
        def filled(target, operator):
            return np.zeros(operator.shape[0]) if target is None else target

        rows, targets = [], []
        for name, term in problem.terms.items():
            each = np.ones(term.A.shape[0]) if term.row_weights is None else term.row_weights
            roots = np.sqrt(weights.get(name, term.weight) * each)
            rows.append((sp.diags_array(roots) @ term.A.to_sparse())[roots > 0])
            targets.append((roots * filled(term.b, term.A))[roots > 0])
        parts = problem.constraints.values()
        C = sp.vstack([sp.csr_array((0, problem.size)), *(part.C.to_sparse() for part in parts)])
        d = np.concatenate([[], *(filled(part.d, part.C) for part in parts)])
        bounds = (np.broadcast_to(side, problem.size).copy() for side in problem.bounds)
        return Plain(sp.vstack(rows).tocsr(), np.concatenate(targets), C.tocsc(), d, *bounds)

    def lsq_linear(self):
        bounds = (self.lower, self.upper)
        options = {"tol": 1e-15, "lsmr_tol": "auto", "max_iter": MAX_REFLECTIVE_STEPS}
        return lsq_linear(self.A, self.b, bounds, **options).x

    def piqp(self):
        import piqp  # Not at the top: the tests share this module, and run without the peers.

        solver = piqp.SparseSolver()
        for setting in ("eps_abs", "eps_rel", "eps_duality_gap_abs", "eps_duality_gap_rel"):
            setattr(solver.settings, setting, PEER_TOL)
        # PIQP misreads a matrix whose indices are not sorted.
        P, C = (sp.csc_matrix(matrix).sorted_indices() for matrix in (self.A.T @ self.A, self.C))
        solver.setup(P, -(self.A.T @ self.b), C, self.d, x_l=self.lower, x_u=self.upper)
        solver.solve()
        return solver.result.x.copy()

    def clarabel(self):
        import clarabel

        settings = clarabel.DefaultSettings()
        settings.verbose = False
        settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = PEER_TOL
        eye, limits = sp.eye_array(self.lower.size, format="csr"), np.r_[-self.lower, self.upper]
        finite = np.isfinite(limits)
        rows = sp.csc_matrix(sp.vstack([self.C, sp.vstack([-eye, eye]).tocsr()[finite]]))
        cones = [clarabel.ZeroConeT(self.d.size), clarabel.NonnegativeConeT(int(finite.sum()))]
        P, q = sp.csc_matrix(sp.triu(self.A.T @ self.A)), -(self.A.T @ self.b)
        solver = clarabel.DefaultSolver(P, q, rows, np.r_[self.d, limits[finite]], cones, settings)
        return np.array(solver.solve().x)

    def reference(self, near):
        """SuperLU's answer on the face that `near` lies on, if it is optimal there."""
        low, high = near.ravel() == self.lower, near.ravel() == self.upper
        free, x = ~(low | high), np.select([low, high], [self.lower, self.upper])
        A, C, z = self.A[:, free], self.C[:, free], np.zeros(self.d.size)
        factor = splu(sp.block_array([[A.T @ A, C.T], [C, None]], format="csc"))
        for _ in range(4):
            gradient = self.A.T @ (self.A @ x - self.b) + self.C.T @ z
            step = factor.solve(np.r_[-gradient[free], self.d - self.C @ x])
            x[free] += step[: free.sum()]
            z += step[free.sum() :]
        slip = 1e-10 * np.abs(gradient).max()
        pulls_away = (gradient[low] < -slip).any() or (gradient[high] > slip).any()
        if pulls_away or relative_error(np.clip(x, self.lower, self.upper), x) > 1e-10:
            raise RuntimeError("the answer lies on the wrong face")
        return x


def compare(solver, work, build, size, weights, peers):
    solver.solve(build(max(size // 8, 20)), weights)
    problem = unseen(build(size))
    seconds, solution = timed(lambda: solver.solve(problem, weights))
    plain = Plain.of(problem, weights)
    reference = plain.reference(solution.x)
    for peer in peers:
        peer_seconds, x = timed(getattr(plain, peer.lower()))
        errors = relative_error(solution.x, reference), relative_error(x, reference)
        must = 5 if peer == "lsq_linear" else None
        yield Row(work, peer, seconds, peer_seconds, *errors, must=must)


def boxed_fit(size):
    rng, offsets = np.random.default_rng(0), [0, 1, 2, round(size**0.5)]
    band = sp.diags_array([rng.normal(size=size - k) for k in offsets], offsets=offsets)
    A = sp.vstack([band, 0.3 * sp.eye_array(size)])
    return lf.Problem({"fit": lf.Term(A, rng.normal(size=2 * size))}, bounds=(0, 1))


def spectrum(rows, columns):
    """Overlapping peaks, and a noisy mixture of a few of them."""
    rng = np.random.default_rng(0)
    A = np.exp(-(((np.linspace(0, 1, rows)[:, None] - np.linspace(0, 1, columns)) / 0.02) ** 2))
    amounts = rng.random(columns) * (rng.random(columns) < 0.03)
    return A, A @ amounts + rng.normal(scale=0.01, size=rows)


def dark_image(side):
    rng = np.random.default_rng(0)
    scene = gaussian_filter(rng.normal(size=(side, side)), side / 40)
    noisy = np.maximum(scene / scene.std(), 0) + rng.normal(scale=0.2, size=scene.shape)
    known = rng.random(scene.shape) < 0.3
    known[side // 3 : side // 2, side // 3 : side // 2] = False
    return lf.models.restore_image(noisy, known).extended(bounds=(0, None))


def limited_hovercraft(steps):
    times = np.linspace(0, steps, 11).astype(int)[1:]
    turns = np.arange(1, 11)
    waypoints = (steps / 10) ** 2 * np.column_stack([np.sin(turns), 1 - np.cos(turns)])
    problem = lf.models.hovercraft(times, waypoints)
    limit = np.full(problem.size, np.inf)
    limit[problem.blocks["thrust"].span] = 2.2
    return problem.extended(bounds=(-limit, limit))


def box(solver, size=30_000):
    work = f"A sparse fit of {size:,} unknowns within [0, 1]"
    yield from compare(solver, work, boxed_fit, size, {}, ["lsq_linear", "Clarabel", "PIQP"])


def inpainting(solver, side=160):
    work, peers = f"Non-negative inpainting, {side}²", ["lsq_linear", "Clarabel", "PIQP"]
    yield from compare(solver, work, dark_image, side, {"smooth": 1.0}, peers)


def inpainting_sweep(solver, side=256):
    weights, problem = np.logspace(-2, 2, 20), dark_image(side)
    checked = weights[[0, 10, -1]].tolist()
    timed_sweep(solver, dark_image(32), "smooth", checked)
    seconds, _, ours = timed_sweep(solver, problem, "smooth", weights, keep=checked)
    peer_seconds, errors = 0.0, []
    for weight, x in ours.items():
        plain = Plain.of(problem, {"smooth": weight})
        (taken, theirs), reference = timed(plain.piqp), plain.reference(x)
        peer_seconds += taken * weights.size / len(checked)
        errors.append((relative_error(x, reference), relative_error(theirs, reference)))
    work = f"Non-negative inpainting, {side}², 20 weights"
    peer = "PIQP for each weight (3 timed, and scaled)"
    yield Row(work, peer, seconds, peer_seconds, *np.max(errors, axis=0), must=2)


def thrust(solver, steps=10_000):
    work = f"Hovercraft with limited thrust, T = {steps:,}"
    yield from compare(solver, work, limited_hovercraft, steps, {}, ["Clarabel", "PIQP"])


def dense(solver):
    rng = np.random.default_rng(0)
    positive, wide = rng.random((2000, 1000)), rng.random((300, 2000))
    mixed = [
        A @ (rng.random(A.shape[1]) < 0.1) + rng.normal(scale=0.1, size=len(A))
        for A in (positive, wide)
    ]
    cases = {
        "2000 × 1000, Gaussian": (rng.normal(size=(2000, 1000)), rng.normal(size=2000)),
        "2000 × 1000, positive": (positive, mixed[0]),
        "2000 × 1000, overlapping peaks": spectrum(2000, 1000),
        "300 × 2000, fitted exactly": (wide, mixed[1]),
    }
    solver.solve(lf.Problem({"fit": lf.Term(*spectrum(600, 300))}, bounds=(0, None)))
    for name, (A, b) in cases.items():
        problem = lf.Problem({"fit": lf.Term(A, b)}, bounds=(0, None))
        seconds, solution = timed(lambda problem=problem: solver.solve(problem))
        peer_seconds, (x, _) = timed(lambda A=A, b=b: nnls(A, b, maxiter=10**5))
        row = Row(f"Dense non-negative fit, {name}", "nnls", seconds, peer_seconds, must=1)
        if len(A) < A.shape[1]:
            row.note = "ours is the fit of least norm, and the peer's is any fit"
        else:
            row.ours_error, row.note = relative_error(solution.x, x), "our distance from the peer"
        yield row


def curve(solver, size=100_000):
    def build(size):
        return lf.models.smooth(series(size)).extended(bounds=(-0.8, 0.8))

    for weight in 1e2, 1e6:
        work = f"Smoothing {size:,} samples within two bounds, weight {weight:g}"
        yield from compare(solver, work, build, size, {"smooth": weight}, ["PIQP"])


def blurred_image(side):
    rng = np.random.default_rng(0)
    scene = np.maximum(gaussian_filter(rng.normal(size=(side, side)), 3), 0)
    bell = np.exp(-(np.arange(-5, 6) ** 2) / 8)
    psf = np.outer(bell, bell) * rng.uniform(1, 1.2, (11, 11))
    psf /= psf.sum()
    blurred = lf.ops.Convolution(scene.shape, psf).apply(scene.ravel() / scene.max())
    noisy = blurred.reshape(scene.shape) + rng.normal(scale=0.01, size=scene.shape)
    return lf.models.restore_image(noisy, psf=psf).extended(bounds=(0, None))


def deblurring(solver, side=176, weight=1e-5):
    solver.solve(blurred_image(side // 2), {"smooth": 1.0})
    problem = blurred_image(side)
    seconds, solution = timed(lambda: solver.solve(problem, {"smooth": weight}))
    blur, y, D = problem.terms["fit"].A, problem.terms["fit"].b, problem.terms["smooth"].A

    def cost(x):
        misfit, slopes = blur.apply(x) - y, D.apply(x)
        gradient = blur.adjoint(misfit) + weight * D.adjoint(slopes)
        return (misfit @ misfit + weight * slopes @ slopes) / 2, gradient

    settings = {"jac": True, "bounds": Bounds(0), "options": {"ftol": 0, "gtol": 0, "maxcor": 5}}
    peer_seconds, peer = timed(lambda: minimize(cost, y.clip(0), method="L-BFGS-B", **settings))
    yield Row(
        f"Non-negative deblurring, {side}², weight {weight:g}",
        "L-BFGS-B, until it stalls",
        seconds,
        peer_seconds,
        peer_error=relative_error(peer.x, solution.x),
        must=1,
        note="the peer's error is its distance from ours",
    )


CASES = {
    "dense": dense,
    "bounded curve": curve,
    "non-negative deblurring": deblurring,
    "box": box,
    "non-negative inpainting": inpainting,
    "non-negative sweep": inpainting_sweep,
    "limited thrust": thrust,
}
