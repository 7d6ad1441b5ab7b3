"""Tomography and deblurring, against SciPy's iterative solvers and sparse factors.

An iterative peer is given the benefit of knowing the answer: it runs for just as many iterations as
bring its true error to the tolerance. In a sweep it starts from the solution at the next larger
weight.
"""

import contextlib
from functools import partial

import numpy as np
import pylops
import scipy.fft
import scipy.sparse as sp
from scipy.ndimage import convolve
from scipy.sparse.linalg import LinearOperator, cg, lsqr
from skimage.data import camera, shepp_logan_phantom
from skimage.transform import radon, resize

import lsqfront as lf
from benchmarks.harness import Row, relative_error, timed, timed_sweep
from benchmarks.peers import factor_per_weight

TOL = 1e-6
SAMPLED = [5, 15, 25, 35, 45]
"""The middles of five equal runs of the fifty weights."""
SCALED = "warm-started, timed on 5 of the weights and scaled"


class Normal:
    """(AᵀA + λDᵀD)x = Aᵀb, from SciPy alone."""

    def __init__(self, forward, backward, data, side):
        self.forward, self.backward = forward, backward
        self.data, self.right = data.ravel(), backward(data.ravel())
        step, same = sp.diags([-1.0, 1.0], [0, 1], (side - 1, side)), sp.eye(side)
        self.differences = sp.vstack([sp.kron(step, same), sp.kron(same, step)], format="csr")
        self.laplacian = (self.differences.T @ self.differences).tocsr()

    def matrix(self, weight):
        def product(x):
            return self.backward(self.forward(x)) + weight * (self.laplacian @ x)

        return LinearOperator(self.laplacian.shape, product, dtype=float)

    def reference(self, weight, near):
        """Shrinks the residual of a nearby x 300-fold, far below the tolerance."""
        matrix = self.matrix(weight)
        return near + cg(matrix, self.right - matrix @ near, rtol=3e-3)[0]

    def timed_cg(self, weight, start, reference):
        """Seconds without the watching, the error reached, and the iterations."""
        watched, errors = [], []

        def watch(x):
            seconds, error = timed(lambda: relative_error(x, reference))
            watched.append(seconds)
            errors.append(error)
            if error <= TOL:
                raise StopIteration

        def run():
            with contextlib.suppress(StopIteration):
                cg(self.matrix(weight), self.right, start, rtol=0, maxiter=5000, callback=watch)

        return timed(run)[0] - sum(watched), errors[-1], len(errors)

    def timed_lsqr(self, weight, start, iterations):
        """LSQR takes the same steps as CG on the normal equations, at its own price."""
        root, rows = weight**0.5, self.data.size
        scaled, transposed = root * self.differences, root * self.differences.T.tocsr()
        stacked = LinearOperator(
            (rows + scaled.shape[0], start.size),
            lambda x: np.concatenate([self.forward(x), scaled @ x]),
            lambda y: self.backward(y[:rows]) + transposed @ y[rows:],
            dtype=float,
        )
        data = np.concatenate([self.data, np.zeros(scaled.shape[0])])
        return timed(lambda: lsqr(stacked, data, 0, 0, 0, 0, iterations, x0=start))[0]


def compare(solver, problem, weights, normal, with_lsqr=False, share=1.0):
    """The fields of a row from our seconds on. Another peer takes `share` of CG's time."""
    keep = [weights[index + step] for index in SAMPLED for step in (0, 1)]
    seconds, first, kept = timed_sweep(solver, problem, "smooth", weights, keep, tol=TOL)
    errors, runs = [], []
    for index in SAMPLED:
        weight, start = weights[index], kept[weights[index + 1]].ravel()
        reference = normal.reference(weight, kept[weight].ravel())
        errors.append(relative_error(kept[weight], reference))
        runs.append(normal.timed_cg(weight, start, reference))
    peer = sum(run[0] for run in runs) * len(weights) / len(SAMPLED)
    if with_lsqr:
        share = normal.timed_lsqr(weight, start, runs[-1][2]) / runs[-1][0]
    return {
        "ours_seconds": seconds,
        "peer_seconds": peer * min(1, share),
        "ours_error": max(errors),
        "peer_error": max(run[1] for run in runs),
        "note": f"first point after {first:.1f} s",
    }


def scan(side, angles=90, turn=180):
    degrees = np.linspace(0, turn, angles, endpoint=False)
    sinogram = radon(resize(shepp_logan_phantom(), (side, side)), degrees).T
    sinogram += np.random.default_rng(0).normal(0, 0.01 * sinogram.max(), sinogram.shape)
    return sinogram, degrees, (side, side)


def scanned(*shape):
    """A problem, and its normal equations on a CSR matrix that is traced before any timing."""
    sinogram, degrees, grid = scan(*shape)
    matrix = lf.models.tomography(sinogram, degrees, grid).terms["fit"].A.to_sparse()
    normal = Normal(matrix.dot, matrix.T.tocsr().dot, sinogram, grid[0])
    return lf.models.tomography(sinogram, degrees, grid), normal


def warm_up(solver):
    solver.sweep(lf.models.tomography(*scan(112, 40)), "smooth", [30, 100]).front()
    image, psf = blurred_photograph(400)
    solver.solve(lf.models.restore_image(image, psf=psf))


def tomography(solver, side=256):
    warm_up(solver)
    problem, normal = scanned(side)
    yield Row(
        f"Tomography, {side}², 90 angles, 50 weights in 1…1e4",
        f"the faster of SciPy's CG and LSQR on the CSR matrix, {SCALED}",
        **compare(solver, problem, np.logspace(0, 4, 50), normal, with_lsqr=True),
        must=8,
    )


def fft_blur(psf, side):
    """The blur with a reflecting boundary, and its adjoint, on both cores."""
    reach = len(psf) // 2
    padded = (scipy.fft.next_fast_len(side + 2 * reach, real=True),) * 2
    gains = scipy.fft.rfft2(psf, padded)
    conjugate, inside = gains.conj(), np.s_[2 * reach : 2 * reach + side]

    def filtered(image, gains):
        return scipy.fft.irfft2(
            scipy.fft.rfft2(image, padded, workers=-1) * gains, padded, workers=-1
        )

    def forward(x):
        extended = np.pad(x.reshape(side, side), reach, "symmetric")
        return filtered(extended, gains)[inside, inside].ravel()

    def backward(y):
        spread = np.zeros(padded)
        spread[inside, inside] = y.reshape(side, side)
        spread = filtered(spread, conjugate)[: side + 2 * reach, : side + 2 * reach]
        for layers in (spread, spread.T):
            layers[reach : 2 * reach] += layers[:reach][::-1]
            layers[-2 * reach : -reach] += layers[-reach:][::-1]
        return spread[reach:-reach, reach:-reach].ravel()

    return forward, backward


def slanted_psf():
    rows, columns = np.mgrid[-7:8, -7:8]
    psf = np.exp(-((rows + columns - 1) ** 2) / 40 - (rows - columns) ** 2 / 8)
    return psf / psf.sum()


def blurred_photograph(side, psf=None):
    psf = slanted_psf() if psf is None else psf
    blurred = convolve(resize(camera(), (side, side)), psf)
    return blurred + np.random.default_rng(0).normal(0, 0.01, blurred.shape), psf


def blurred(side, psf=None):
    """A problem, and its normal equations on FFT operators."""
    image, psf = blurred_photograph(side, psf)
    return lf.models.restore_image(image, psf=psf), Normal(*fft_blur(psf, side), image, side)


def pylops_share(normal, side):
    """The time of PyLops's products over SciPy's. It pads with zeros, which spares it work."""
    psf, x = slanted_psf(), normal.right
    blur = pylops.signalprocessing.Convolve2D((side, side), psf, (len(psf) // 2,) * 2)
    products = lambda: blur.rmatvec(blur.matvec(x)), lambda: normal.backward(normal.forward(x))
    theirs, scipys = (min(timed(product)[0] for _ in range(3)) for product in products)
    return theirs / scipys


def deblurring(solver, side=1024):
    warm_up(solver)
    problem, normal = blurred(side)
    yield Row(
        f"Deblurring, {side}², asymmetric 15 × 15 blur, 50 weights in 1e-3…1e3",
        f"SciPy's CG on the faster of its own FFTs and PyLops, {SCALED}",
        **compare(
            solver, problem, np.logspace(-3, 3, 50), normal, share=pylops_share(normal, side)
        ),
        must=10,
    )


def single_solves(solver):
    warm_up(solver)
    motion = np.eye(11) / 11
    for work, (problem, normal), weight in (
        ("Deblurring, 131², asymmetric 15 × 15 blur", blurred(131), 1e-2),
        ("Deblurring, 509², asymmetric 15 × 15 blur", blurred(509), 1e-4),
        ("Deblurring, 301², diagonal motion of 11 pixels", blurred(301, motion), 1e-2),
        ("Tomography, 160², 200 angles", scanned(160, 200), 10),
        ("Tomography, 96², 45 angles within 90°", scanned(96, 45, 90), 3),
    ):
        ours, solution = timed(partial(solver.solve, problem, {"smooth": weight}, tol=TOL))
        reference = normal.reference(weight, solution.x.ravel())
        peer, peer_error, _ = normal.timed_cg(weight, np.zeros(problem.size), reference)
        errors = relative_error(solution.x, reference), peer_error
        note = f"by {solution.method}"
        yield Row(f"{work}, weight {weight:g}", "SciPy's CG", ours, peer, *errors, 1, note)


def small_sweeps(solver):
    """Images small enough that a factor for each weight is the best peer."""
    warm_up(solver)
    weights = np.logspace(-4, 2, 20)
    for work, side, psf in (
        ("asymmetric 15 × 15 blur", 61, None),
        ("diagonal motion of 11 pixels", 131, np.eye(11) / 11),
    ):
        problem, sampled = blurred(side, psf)[0], weights[[0, 10]].tolist()
        ours, _, kept = timed_sweep(solver, problem, "smooth", weights, sampled, tol=TOL)
        peer = factor_per_weight(problem, weights, sampled)
        error = max(map(relative_error, map(kept.get, sampled), peer.solutions))
        title = f"Deblurring, {side}², {work}, 20 weights in 1e-4…1e2"
        yield Row(title, peer.name, ours, peer.seconds, error, must=2)


CASES = {
    "tomography": tomography,
    "deblurring": deblurring,
    "single-solves": single_solves,
    "small-sweeps": small_sweeps,
}
