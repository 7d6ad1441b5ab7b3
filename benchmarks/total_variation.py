"""Sweeps of total variation, against scikit-image and PyProximal at equal cost."""

import time
import tracemalloc
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import scipy.fft
from skimage import color, data, restoration, transform

import lsqfront as lf
from benchmarks.harness import Row, timed, timed_sweep
from benchmarks.truths import gaussian_blur, photograph

TOL, COUNT = 1e-4, 30
SPREAD = [4, 14, 25]
"""The middle weight of each third of the sweep, at which the peer is timed."""
PEER_SECONDS = 60
"""For one weight. A peer that stops here is credited with having finished."""


@dataclass
class Work:
    problem: lf.Problem
    best: float
    """The weight of least error against the truth, to within a factor of 1.5."""

    @property
    def weights(self):
        return self.best * np.logspace(-1, 1, COUNT)

    def cost(self, x, weight):
        fit, x = self.problem.terms["fit"], np.asarray(x, float).reshape(self.problem.shape)
        squares = (fit.A.apply(x.ravel()) - fit.b) ** 2
        down, across = (np.diff(x, axis=k, append=x.take([-1], k)) for k in (0, 1))
        shares = 1 if fit.row_weights is None else fit.row_weights
        return np.sum(shares * squares) + weight * np.sqrt(down**2 + across**2).sum()

    def least(self, solver, weight):
        x = solver.solve(self.problem, {"smooth": weight}, tol=TOL / 20).x
        return self.cost(x, weight)


def picture(side):
    if side <= 512:
        return transform.resize(photograph("camera", 512), (side, side))
    scene = color.rgb2gray(np.hstack(data.stereo_motorcycle()[:2]))
    tiles = [photograph(name, 512) for name in ("camera", "astronaut")]
    whole = np.vstack([np.hstack(tiles), transform.resize(scene[:, 300:1300], (512, 1024))])
    return np.tile(whole, (side // 1024,) * 2)


def noisy(side):
    image = np.random.default_rng(0).normal(picture(side), 0.08)
    return Work(lf.models.restore_image(image, penalty="tv"), 0.11)


def gappy(side):
    rng = np.random.default_rng(0)
    image, known = rng.normal(picture(side), 0.03), rng.random((side, side)) < 0.3
    return Work(lf.models.restore_image(image, known, penalty="tv"), 0.02)


def blurred(side):
    psf = gaussian_blur(2)
    image = lf.ops.Convolution((side, side), psf).apply(picture(side).ravel()).reshape(side, side)
    image = np.random.default_rng(0).normal(image, 0.01)
    return Work(lf.models.restore_image(image, psf=psf, penalty="tv"), 0.0015)


def scanned(side):
    truth, degrees = transform.resize(data.shepp_logan_phantom(), (side, side)), np.arange(30) * 6.0
    rays = lf.models.tomography(np.zeros((30, side)), degrees, side).terms["fit"].A
    readings = rays.apply(truth.ravel()).reshape(30, side)
    readings = np.random.default_rng(0).normal(readings, 0.01 * readings.max())
    return Work(lf.models.tomography(readings, degrees, side, penalty="tv"), 8 * side / 256)


def our_sweep(solver, make, side):
    """The work, our seconds, our worst excess, and the least costs at the peer's weights."""
    solver.solve(make(256).problem, tol=1e-2)  # Loads the kernels.
    work = make(side)
    kept = work.weights[SPREAD].tolist()
    seconds, _, found = timed_sweep(solver, work.problem, "smooth", work.weights, kept, tol=TOL)
    least = [work.least(solver, weight) for weight in kept]
    excess = max(work.cost(found[w], w) / cost - 1 for w, cost in zip(kept, least, strict=True))
    return work, seconds, excess, least


def by_chambolle(image, weight, steps):
    return restoration.denoise_tv_chambolle(image, weight / 2, eps=0, max_num_iter=steps)


def by_bregman(image, weight, steps):
    return restoration.denoise_tv_bregman(image, 2 / weight, steps, eps=1e-30)


def fewest_steps(denoise, work, weight, least):
    """The seconds and the excess of the first run to reach `TOL`, among ever longer ones.

    Neither denoiser can be watched or resumed. The time is cut back to where it passed `TOL`.
    """
    image = work.problem.terms["fit"].b.reshape(work.problem.shape).astype(np.float32)
    steps, before = 8, None
    while True:
        seconds, x = timed(lambda steps=steps: denoise(image, weight, steps))
        excess = work.cost(x, weight) / least - 1
        if excess <= TOL and before:
            return seconds / 3 ** (np.log(TOL / excess) / np.log(before / excess)), TOL
        if excess <= TOL or 3 * seconds > PEER_SECONDS or (before and excess > 0.95 * before):
            return seconds, excess
        steps, before = 3 * steps, excess


def denoising(solver):
    work, seconds, excess, least = our_sweep(solver, noisy, 1024)
    times, errors = [], []
    for weight, cost in zip(work.weights[SPREAD], least, strict=True):
        runs = [fewest_steps(each, work, weight, cost) for each in (by_chambolle, by_bregman)]
        spent, error = min(runs, key=lambda run: (max(run[1], TOL), run[0]))
        times.append(spent), errors.append(error)
    yield Row(
        "Denoising 1024², 30 weights",
        "scikit-image, the faster of Chambolle and Bregman in float32; 3 weights, scaled",
        seconds,
        COUNT * np.mean(times),
        excess,
        max(errors),
        must=20,
        note="the peer was stopped short of 1e-4" if max(errors) > TOL else "",
    )


class PrimalDual:
    """PyProximal's Chambolle-Pock method. Where the fit has an exact proximal map, it uses that."""

    def __init__(self, work, balance, ray_share=0.0):
        import pylops
        import pyproximal

        self.work, fit, shape = work, work.problem.terms["fit"], work.problem.shape
        self.K, self.norm = pylops.Gradient(shape, kind="forward"), 8**0.5
        self.balance = balance
        self.fit, self.stacked = pyproximal.Box(), None
        if isinstance(fit.A, lf.ops.Rays):
            A = fit.A.to_sparse()
            gain = self.norm / np.sqrt((A.T @ (A @ np.ones(A.shape[1]))).max()) * ray_share
            self.K = pylops.VStack([self.K, pylops.MatrixMult(gain * A)])
            self.norm *= 1.01 * max(
                ray_share, 1.1
            )  # Rays and differences peak at opposite frequencies.
            self.stacked = pyproximal.L2(b=gain * fit.b, sigma=2 / gain**2)
        else:
            self.fit.prox = _exact_map(fit, shape)

    def run(self, weight, state, least):
        """The seconds to come within `TOL`, the steps, the excess, and x with its dual."""
        import pyproximal

        size = self.work.problem.size
        cost = pyproximal.L21(2, sigma=weight)
        if self.stacked:
            cost = pyproximal.VStack([cost, self.stacked], nn=[2 * size, self.stacked.b.size])
        tau, mu = self.balance / weight / self.norm, weight / self.balance / self.norm
        steps, excess, spent, began = 0, np.inf, 0.0, time.perf_counter()

        def watch(*now):
            nonlocal steps, excess, spent, began, state
            steps, spent, state = steps + 1, spent + time.perf_counter() - began, now
            if steps % (1 + steps // 20) == 0:
                excess = self.work.cost(now[0], weight) / least - 1
            if excess <= TOL or spent > PEER_SECONDS:
                raise StopIteration
            began = time.perf_counter()

        options = {"y0": state[1], "niter": 10**6, "callback": watch, "callbacky": True}
        with suppress(StopIteration):
            pyproximal.optimization.primaldual.PrimalDual(
                self.fit, cost, self.K, state[0], tau, mu, **options
            )
        return spent, steps, excess, state

    def warm_run(self, solver, index, least):
        """From its own answer at the next heavier weight, with the dual scaled to match."""
        earlier, before, weight = self.work.weights[[index + 2, index + 1, index]]
        x = solver.solve(self.work.problem, {"smooth": earlier}, tol=TOL).x.ravel()
        x, y = self.run(before, (x, np.zeros(self.K.shape[0])), self.work.least(solver, before))[-1]
        return self.run(weight, (x, y * weight / before), least)[:3]


def _exact_map(fit, shape):
    """The proximal map of the squared misfit of a mask, or of a blur by the cosine transform."""
    if isinstance(fit.A, lf.ops.Identity):
        known, seen = 2.0 * fit.row_weights, 2.0 * fit.row_weights * fit.b
        return lambda x, tau: (x + tau * seen) / (1 + tau * known)

    def forward(x):
        return scipy.fft.dctn(x.reshape(shape), norm="ortho", workers=-1)

    ones = scipy.fft.idctn(np.ones(shape), norm="ortho").ravel()
    gains = forward(fit.A.apply(ones))
    seen, known = 2 * gains * forward(fit.b), 2 * gains**2
    return lambda x, tau: scipy.fft.idctn(
        (forward(x) + tau * seen) / (1 + tau * known), norm="ortho", workers=-1
    ).ravel()


def against_primal_dual(solver, name, make, side, steps):
    """`steps` has the peer's settings at each weight: the best on a grid of powers of two."""
    work, seconds, excess, least = our_sweep(solver, make, side)
    each = zip(steps, SPREAD, least, strict=True)
    runs = [PrimalDual(work, *own).warm_run(solver, index, cost) for own, index, cost in each]
    times, counts, errors = zip(*runs, strict=True)
    yield Row(
        f"{name}, 30 weights",
        "PyProximal's primal-dual, warm-started, stopped by the true cost; 3 weights, scaled",
        seconds,
        COUNT * np.mean(times),
        excess,
        max(errors),
        must=5,
        note=f"the peer takes {', '.join(map(str, counts))} steps",
    )


def inpainting(solver):
    steps = [(0.003,), (0.006,), (0.012,)]
    yield from against_primal_dual(solver, "Inpainting 512², 30% known", gappy, 512, steps)


def deblurring(solver):
    yield from against_primal_dual(solver, "Deblurring 512²", blurred, 512, [(0.012,)] * 3)


def tomography(solver):
    steps = [(0.006, 1.0), (0.006, 1.0), (0.012, 1.0)]
    yield from against_primal_dual(solver, "A scan of 30 views, 256²", scanned, 256, steps)


def large_image(_):
    """NumPy's peak allocation, from before the image is made until its answer is in hand."""
    lf.local().solve(noisy(256).problem)
    tracemalloc.start()
    work = noisy(4096)
    tracemalloc.reset_peak()
    seconds, solution = timed(lambda: lf.local().solve(work.problem, {"smooth": work.best}))
    peak = tracemalloc.get_traced_memory()[1] / solution.x.nbytes
    tracemalloc.stop()
    image = work.problem.terms["fit"].b.reshape(solution.x.shape).astype(np.float32)
    peer, x = timed(lambda: restoration.denoise_tv_chambolle(image, work.best / 2))
    yield Row(
        "Denoising 4096², one weight, in process",
        "scikit-image's Chambolle in float32, stopped by its own looser rule",
        seconds,
        peer,
        solution.error,
        work.cost(x, work.best) / work.cost(solution.x, work.best) - 1,
        note=f"our peak memory is {peak:.1f} times the image's float64 size, itself included",
    )


CASES = {
    "denoising": denoising,
    "inpainting": inpainting,
    "deblurring": deblurring,
    "tomography": tomography,
    "large": large_image,
}
