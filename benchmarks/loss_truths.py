"""Noisy problems with losses whose true x is known, for judging the rules that choose a weight."""

import numpy as np
from skimage import data, transform, util

import lsqfront as lf
from benchmarks.truths import KERNELS, SIGNALS, Trial, correlated_noise, gaussian_blur, photograph

SHAPES = SIGNALS | {
    "kinks": lambda t: np.interp(t, [0, 0.2, 0.35, 0.7, 1], [0, 1, 0.4, 1.5, 0]),
    "blocks": lambda t: np.sin(7 * np.floor(25 * t**1.5)),
}


def spoiled(random, values, sigma, outliers):
    """With noise, and a share of them replaced by numbers from anywhere in twice their range."""
    wild = random.uniform(-0.5, 1.5, values.shape) * np.ptp(values) + values.min()
    return np.where(random.random(values.shape) < outliers, wild, random.normal(values, sigma))


def image(random, name, sigma, share=1.0, blur=None, outliers=0.0, side=192, **losses):
    truth = photograph(name.removesuffix(" in colour"), side)
    if name.endswith(" in colour"):
        truth = util.img_as_float(getattr(data, name.split()[0])())[100:, 100:][:side, :side]
    psf, seen = blur and gaussian_blur(blur), truth
    if blur:
        seen = lf.ops.Convolution(truth.shape, psf).apply(truth.ravel()).reshape(truth.shape)
    known = random.random(truth.shape[:2]) < share
    losses = {"penalty": "tv"} | losses
    problem = lf.models.restore_image(spoiled(random, seen, sigma, outliers), known, psf, **losses)
    kind = "Outliers" if outliers else "Blurs" if blur else "Masks" if share < 1 else "Denoising"
    return Trial(
        kind, f"{name}, {sigma}, {share}, {blur}, {outliers}, {losses}", problem, truth, sigma
    )


def scan(random, name, side, views, noise):
    truth = transform.resize(photograph(name, 400), (side, side))
    truth *= np.hypot(*(np.indices(truth.shape) - side // 2)) < side / 2
    degrees = np.arange(views) * 180 / views
    rays = lf.models.tomography(np.zeros((views, side)), degrees, side).terms["fit"].A
    clean = rays.apply(truth.ravel()).reshape(views, side)
    sigma = noise * clean.max()
    problem = lf.models.tomography(random.normal(clean, sigma), degrees, side, penalty="tv")
    return Trial("Scans", f"{name}, {views} views, noise {noise}", problem, truth, sigma)


def series(random, name, size, sigma, order, correlation=0.0, outliers=0.0, **losses):
    truth = SHAPES[name](np.linspace(0, 1, size))
    samples = spoiled(
        random, truth + sigma * correlated_noise(random, size, correlation), 0, outliers
    )
    problem = lf.models.smooth(samples, order, **{"penalty": "l1"} | losses)
    name = f"{name}, {size}, {sigma}, order {order}, {correlation}, {outliers}, {losses}"
    return Trial("Outliers" if outliers else "Steps and kinks", name, problem, truth, sigma)


def lasso(random, rows, size, count, noise, correlation=0.0, outliers=0.0):
    """The noise is a share of the signal's size."""
    A = np.stack([correlated_noise(random, size, correlation) for _ in range(rows)])
    truth = random.standard_normal(size) * (random.permutation(size) < count)
    sigma = noise * np.std(A @ truth)
    fit = lf.Term(
        A, spoiled(random, A @ truth, sigma, outliers), loss="l1" if outliers else "squared"
    )
    problem = lf.Problem({"fit": fit, "size": lf.Term(lf.ops.Identity(size), loss="l1")})
    name = f"{rows} × {size}, {count} true, {noise}, {correlation}, {outliers}"
    return Trial("Outliers" if outliers else "Lasso", name, problem, truth, sigma, "size")


def integral_equation(random, kernel, name, noise, order):
    s, t = ((np.arange(count) + 0.5) / count for count in (150, 100))
    A, truth = KERNELS[kernel](s[:, None], t) / t.size, SHAPES[name](t)
    sigma = noise * np.sqrt(np.mean((A @ truth) ** 2))
    rough = lf.Term(lf.ops.Differences(t.size, order), loss="l1")
    problem = lf.Problem({"fit": lf.Term(A, random.normal(A @ truth, sigma)), "smooth": rough})
    return Trial("Ill-posed dense", f"{kernel}, {name}, {noise}", problem, truth, sigma)


L1, HUBER, ONLY_FIT = {"loss": "l1"}, {"loss": "huber"}, {"penalty": "squared"}
RECIPES = [
    (image, "camera", 0.02),
    (image, "coins", 0.05),
    (image, "moon", 0.1),
    (image, "brick", 0.2),
    (image, "astronaut in colour", 0.05),
    (image, "chelsea", 0.05, {"penalty": "huber"}),
    (image, "camera", 0.05, 0.3),
    (image, "astronaut", 0.01, 0.5),
    (image, "rocket", 0.1, 0.1),
    (image, "camera", 0.01, 1, 1.5),
    (image, "coins", 0.05, 1, 2),
    (image, "text", 0.003, 1, 1),
    (image, "coffee", 0.02, 1, 3, {"penalty": "huber"}),
    (scan, "shepp_logan_phantom", 96, 20, 0.01),
    (scan, "shepp_logan_phantom", 80, 90, 0.05),
    (scan, "camera", 80, 40, 0.01),
    (series, "staircase", 1000, 0.2, 1),
    (series, "staircase", 200, 0.5, 1),
    (series, "blocks", 3000, 0.3, 1),
    (series, "blocks", 2000, 0.2, 1, 0.6),
    (series, "kinks", 1000, 0.1, 2),
    (series, "kinks", 10_000, 0.5, 2),
    (series, "chirp", 2000, 0.2, 3),
    (series, "peaks", 500, 0.05, 2, {"penalty": "huber"}),
    (lasso, 100, 500, 8, 0.1),
    (lasso, 200, 1000, 30, 0.3),
    (lasso, 500, 100, 10, 1.0),
    (lasso, 300, 300, 20, 0.3, 0.9),
    (lasso, 80, 400, 5, 0.001),
    (lasso, 40, 10, 3, 0.5),
    (integral_equation, "bell", "staircase", 0.02, 1),
    (integral_equation, "gravity", "staircase", 0.003, 1),
    (integral_equation, "integral", "blocks", 0.01, 1),
    (integral_equation, "heat", "kinks", 0.01, 2),
    (image, "camera", 0.0, 1, None, 0.1, 128, L1),
    (image, "coins", 0.03, 1, None, 0.3, 128, L1),
    (image, "astronaut", 0.05, 1, None, 0.03, 128, HUBER),
    (image, "camera", 0.01, 1, 1.5, 0.1, 96, L1),
    (series, "sine", 1000, 0.1, 2, 0, 0.1, L1 | ONLY_FIT),
    (series, "chirp", 1000, 0.1, 2, 0, 0.05, HUBER | ONLY_FIT),
    (series, "staircase", 1000, 0.1, 1, 0, 0.1, L1),
    (series, "kinks", 500, 0.1, 2, 0, 0.2, HUBER),
    (lasso, 200, 60, 6, 0.3, 0, 0.1),
]


def trials(seed=0):
    for number, (make, *arguments) in enumerate(RECIPES):
        losses = arguments.pop() if isinstance(arguments[-1], dict) else {}
        yield make(np.random.default_rng([seed, number]), *arguments, **losses)
