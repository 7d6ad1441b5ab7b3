"""Tomography and deblurring sweeps, against SciPy's warm-started iterative solvers.

A peer is given the benefit of knowing the answer: it runs for just as many iterations as bring
its true error to the tolerance, from the exact solution at the next larger weight.
"""

import contextlib

import numpy as np
import scipy.fft
import scipy.sparse as sp
from scipy.ndimage import convolve
from scipy.sparse.linalg import LinearOperator, cg, lsqr
from skimage.data import camera, shepp_logan_phantom
from skimage.transform import radon, resize

import lsqfront as lf
from benchmarks.harness import Row, relative_error, timed, timed_sweep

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


def compare(solver, problem, weights, normal, with_lsqr):
    """Our seconds and error, and the peer's."""
    keep = [weights[index + step] for index in SAMPLED for step in (0, 1)]
    seconds, _, kept = timed_sweep(solver, problem, "smooth", weights, keep, tol=TOL)
    errors, runs = [], []
    for index in SAMPLED:
        weight, start = weights[index], kept[weights[index + 1]].ravel()
        reference = normal.reference(weight, kept[weight].ravel())
        errors.append(relative_error(kept[weight], reference))
        runs.append(normal.timed_cg(weight, start, reference))
    peer = sum(run[0] for run in runs) * len(weights) / len(SAMPLED)
    if with_lsqr:
        peer *= min(1, normal.timed_lsqr(weight, start, runs[-1][2]) / runs[-1][0])
    return seconds, peer, max(errors), max(run[1] for run in runs)


def scan(side):
    degrees = np.linspace(0, 180, side * 90 // 256, endpoint=False)
    sinogram = radon(resize(shepp_logan_phantom(), (side, side)), degrees).T
    sinogram += np.random.default_rng(0).normal(0, 0.01 * sinogram.max(), sinogram.shape)
    return sinogram, degrees, (side, side)


def tomography(solver, side=256):
    solver.sweep(lf.models.tomography(*scan(112)), "smooth", [30, 100]).front()
    sinogram, degrees, shape = scan(side)
    matrix = lf.models.tomography(sinogram, degrees, shape).terms["fit"].A.to_sparse()
    transposed = matrix.T.tocsr()
    normal = Normal(matrix.dot, transposed.dot, sinogram, side)
    problem = lf.models.tomography(sinogram, degrees, shape)
    yield Row(
        f"Tomography, {side}², {len(degrees)} angles, 50 weights in 1…1e4",
        f"the faster of SciPy's CG and LSQR on the CSR matrix, {SCALED}",
        *compare(solver, problem, np.logspace(0, 4, 50), normal, with_lsqr=True),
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


def blurred_photograph(side):
    rows, columns = np.mgrid[-7:8, -7:8]
    psf = np.exp(-((rows + columns - 1) ** 2) / 40 - (rows - columns) ** 2 / 8)
    psf /= psf.sum()
    blurred = convolve(resize(camera(), (side, side)), psf)
    return blurred + np.random.default_rng(0).normal(0, 0.01, blurred.shape), psf


def deblurring(solver, side=1024):
    small, psf = blurred_photograph(256)
    solver.solve(lf.models.restore_image(small, psf=psf))
    image, psf = blurred_photograph(side)
    normal = Normal(*fft_blur(psf, side), image, side)
    problem = lf.models.restore_image(image, psf=psf)
    yield Row(
        f"Deblurring, {side}², asymmetric 15 × 15 blur, 50 weights in 1e-3…1e3",
        f"SciPy's CG on FFT operators, {SCALED}",
        *compare(solver, problem, np.logspace(-3, 3, 50), normal, with_lsqr=False),
        must=10,
    )


CASES = {"tomography": tomography, "deblurring": deblurring}
