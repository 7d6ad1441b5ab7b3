"""Noisy problems whose true x is known, for judging the rules that choose a weight."""

from dataclasses import dataclass

import numpy as np
import scipy.signal
from skimage import color, data, transform, util

import lsqfront as lf


@dataclass
class Trial:
    kind: str
    name: str
    problem: lf.Problem
    truth: np.ndarray
    sigma: float
    term: str = "smooth"

    def error(self, x):
        return float(np.linalg.norm(x - self.truth) / np.linalg.norm(self.truth))


def photograph(name, side=256):
    """The middle of one of scikit-image's pictures, at its own resolution, from 0 to 1."""
    image = util.img_as_float(getattr(data, name)())
    image = color.rgb2gray(image) if image.ndim == 3 else image
    top, left = (max(length - side, 0) // 2 for length in image.shape)
    return image[top : top + side, left : left + side]


def gaussian_blur(width):
    taps = np.exp(-0.5 * (np.arange(-int(3 * width), int(3 * width) + 1) / width) ** 2)
    return np.outer(taps, taps) / taps.sum() ** 2


def motion_blur(length, slope):
    along = np.linspace(-0.5, 0.5, 20 * length) * (length - 1)
    edges = np.arange(length + 1) - length / 2
    return np.histogram2d(slope * along, along, [edges, edges])[0] / along.size


def restoration(random, name, sigma, share=1.0, blur=None, side=256):
    truth, kind, psf = photograph(name, side), "Denoising" if share == 1 else "Masks", None
    seen = truth
    if blur is not None:
        kind = "Blurs"
        psf = motion_blur(*blur) if isinstance(blur, tuple) else gaussian_blur(blur)
        seen = lf.ops.Convolution(truth.shape, psf).apply(truth.ravel()).reshape(truth.shape)
    known = random.random(truth.shape) < share
    problem = lf.models.restore_image(random.normal(seen, sigma), known, psf)
    return Trial(kind, f"{name}, noise {sigma}, {share:.0%}, blur {blur}", problem, truth, sigma)


def scan(random, name, side, views, noise, arc=180):
    """The noise is a share of the largest reading."""
    truth = transform.resize(photograph(name, 400), (side, side))
    truth *= np.hypot(*(np.indices(truth.shape) - side // 2)) < side / 2
    degrees = np.arange(views) * arc / views
    rays = lf.models.tomography(np.zeros((views, side)), degrees, side).terms["fit"].A
    clean = rays.apply(truth.ravel()).reshape(views, side)
    sigma = noise * clean.max()
    problem = lf.models.tomography(random.normal(clean, sigma), degrees, side)
    return Trial("Scans", f"{name}, {views} views of {arc}°, noise {noise}", problem, truth, sigma)


SIGNALS = {
    "sine": lambda t: np.sin(4 * np.pi * t),
    "chirp": lambda t: np.sin(30 * t**2),
    "peaks": lambda t: sum(
        np.exp(-(((t - at) / width) ** 2)) for at, width in ((0.2, 0.02), (0.5, 0.1), (0.8, 0.04))
    ),
    "staircase": lambda t: np.array([0, 2, 1, 1.5, -1, 0.5, 0.5])[(6 * t).astype(int)],
    "growth": lambda t: np.exp(2 * t) + 0.3 * np.sin(25 * t),
}


def correlated_noise(random, size, correlation):
    """AR(1), of unit variance."""
    shocks = np.sqrt(1 - correlation**2) * random.standard_normal(size + 200)
    return scipy.signal.lfilter([1], [1, -correlation], shocks)[200:]


def series(random, name, size, sigma, correlation, order=2, gaps=0.0):
    truth = SIGNALS[name](np.linspace(0, 1, size))
    samples = truth + sigma * correlated_noise(random, size, correlation)
    samples[random.random(size) < gaps] = np.nan
    kind = "Signals, AR(1) noise" if correlation else "Signals, white noise"
    name = f"{name}, {size}, noise {sigma}, correlation {correlation}, order {order}"
    return Trial(kind, name, lf.models.smooth(samples, order), truth, sigma)


def _shaw(s, t):
    s, t = np.pi * (s - 0.5), np.pi * (t - 0.5)
    return ((np.cos(s) + np.cos(t)) * np.sinc(np.sin(s) + np.sin(t))) ** 2


def _heat(s, t):
    lag = np.maximum(s - t, 1e-9)
    return lag**-1.5 * np.exp(-1 / (4 * lag))


KERNELS = {
    "gravity": lambda s, t: (0.25**2 + (s - t) ** 2) ** -1.5,
    "shaw": _shaw,
    "heat": _heat,
    "string": lambda s, t: np.minimum(s, t) * (1 - np.maximum(s, t)),
    "integral": lambda s, t: 1.0 * (t <= s),
    "bell": lambda s, t: np.exp(-(((s - t) / 0.04) ** 2)),
}
"""Of integral equations of the first kind on [0, 1]."""


def integral_equation(random, kernel, name, noise, order, rows=300, columns=200):
    """The noise is a share of the readings' root mean square. Order 0 is ridge."""
    s, t = ((np.arange(count) + 0.5) / count for count in (rows, columns))
    A, truth = KERNELS[kernel](s[:, None], t) / columns, SIGNALS[name](t)
    sigma = noise * np.sqrt(np.mean((A @ truth) ** 2))
    penalty = lf.ops.Differences(columns, order) if order else lf.ops.Identity(columns)
    terms = {"fit": lf.Term(A, random.normal(A @ truth, sigma)), "smooth": lf.Term(penalty)}
    name = f"{kernel}, {name}, noise {noise}, order {order}"
    return Trial("Ill-posed dense", name, lf.Problem(terms), truth, sigma)


RECIPES = [
    (restoration, "camera", 0.01),
    (restoration, "astronaut", 0.02),
    (restoration, "coins", 0.05),
    (restoration, "coffee", 0.1),
    (restoration, "moon", 0.2),
    (restoration, "gravel", 0.02),
    (restoration, "text", 0.03),
    (restoration, "brick", 0.1),
    (restoration, "camera", 0.05, 0.3),
    (restoration, "chelsea", 0.01, 0.5),
    (restoration, "astronaut", 0.2, 0.5),
    (restoration, "rocket", 0.1, 0.1),
    (restoration, "coins", 0.02, 0.9),
    (restoration, "camera", 0.01, 1, 1.5),
    (restoration, "camera", 0.01, 1, 3),
    (restoration, "coins", 0.05, 1, 2),
    (restoration, "astronaut", 0.02, 1, 0.7),
    (restoration, "text", 0.2, 1, 1),
    (restoration, "coffee", 0.01, 1, (9, 0)),
    (restoration, "chelsea", 0.02, 1, (11, 0.6), 128),
    (restoration, "camera", 0.05, 1, (7, 1), 128),
    (restoration, "moon", 0.01, 0.6, 1.5, 128),
    (scan, "shepp_logan_phantom", 128, 30, 0.01),
    (scan, "shepp_logan_phantom", 96, 120, 0.05),
    (scan, "shepp_logan_phantom", 96, 45, 0.02, 120),
    (scan, "camera", 96, 60, 0.01),
    (scan, "astronaut", 64, 90, 0.003),
    (series, "sine", 500, 0.2, 0),
    (series, "chirp", 2000, 0.1, 0),
    (series, "peaks", 1000, 0.05, 0, 3),
    (series, "staircase", 1000, 0.1, 0, 1),
    (series, "staircase", 3000, 0.3, 0),
    (series, "growth", 200, 0.2, 0, 2, 0.2),
    (series, "sine", 1000, 0.3, 0.6),
    (series, "sine", 5000, 0.5, 0.8),
    (series, "chirp", 2000, 0.2, 0.3),
    (series, "chirp", 3000, 0.1, 0.8, 3),
    (series, "peaks", 2000, 0.1, 0.6, 2, 0.1),
    (series, "staircase", 2000, 0.2, 0.8),
    (series, "growth", 1000, 0.1, 0.5, 1),
    (integral_equation, "gravity", "sine", 0.01, 0),
    (integral_equation, "gravity", "growth", 0.001, 2),
    (integral_equation, "shaw", "peaks", 0.01, 0),
    (integral_equation, "heat", "peaks", 0.01, 1),
    (integral_equation, "string", "sine", 0.05, 0),
    (integral_equation, "integral", "staircase", 0.01, 1),
    (integral_equation, "bell", "chirp", 0.05, 0),
    (integral_equation, "bell", "peaks", 0.02, 2, 120, 200),
]


def trials(seed=0):
    for number, (make, *arguments) in enumerate(RECIPES):
        yield make(np.random.default_rng([seed, number]), *arguments)
