"""Auto is judged by the error of its x against a known truth, beside the best weight's."""

import io
import itertools

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
import scipy.sparse as sp
from PIL import Image

import lsqfront as lf
from benchmarks import truths


def excess(solver, problem, truth, weights, rule=None):
    chosen = solver.choose(problem, "smooth", rule or lf.Auto())
    best = min(np.linalg.norm(p.x - truth) for p in solver.sweep(problem, "smooth", weights))
    return np.linalg.norm(chosen.x - truth) / best, chosen


SERIES, IMAGES = np.logspace(-2, 10, 49), np.logspace(-3, 2, 21)


def noisy_sine(seed, correlation=0.6, size=1000):
    truth, random = np.sin(np.linspace(0, 12, size)), np.random.default_rng(seed)
    return truth, truth + 0.3 * truths.correlated_noise(random, size, correlation)


@pytest.mark.parametrize("name", truths.SIGNALS)
@pytest.mark.parametrize("correlation", [0, 0.4, 0.8])
def test_series(local, name, correlation):
    ratios, sigmas = [], []
    for seed in range(5):
        trial = truths.series(np.random.default_rng(seed), name, 2000, 0.2, correlation)
        ratio, chosen = excess(local, trial.problem, trial.truth, SERIES)
        ratios.append(ratio)
        sigmas.append(chosen.score)
    assert np.median(ratios) < 1.1
    assert np.median(sigmas) == pytest.approx(0.2, rel=0.15)


def test_correlation_is_found_and_reported(solver):
    truth, samples = noisy_sine(0)
    ratio, chosen = excess(solver, lf.models.smooth(samples), truth, SERIES)
    assert ratio < 1.1
    assert "correlation of 0.6" in chosen.message or "correlation of 0.5" in chosen.message


@pytest.mark.parametrize("kind", ["spikes", "growing", "uneven", "weights", "gaps", "raw"])
def test_series_as_they_really_come(local, kind):
    random, size = np.random.default_rng(1), 1500
    t = np.sort(random.uniform(0, size, size)) if kind == "uneven" else np.arange(size)
    truth, noise = np.sin(t / 60) + t / 300, 0.2 * random.standard_normal(size)
    scales = random.uniform(0.2, 5, size)
    noise *= {"growing": 3 * (t / size) ** 2, "weights": scales}.get(kind, 1)
    samples = truth + noise
    samples[random.random(size) < 0.02] += {"spikes": 3, "gaps": np.nan}.get(kind, 0)
    problem = lf.models.smooth(samples, 2, scales**-2 if kind == "weights" else None, t)
    if kind == "raw":
        truth, samples = noisy_sine(1, size=size)
        bends = sp.diags_array([2.0, -4, 2], offsets=[0, 1, 2], shape=(size - 2, size))
        problem = lf.Problem(
            {"fit": lf.Term(sp.eye_array(size), samples), "smooth": lf.Term(bends)}
        )
    assert excess(local, problem, truth, SERIES)[0] < 1.2


@pytest.mark.parametrize(
    "recipe",
    [
        ("coins", 0.05, 1, None),
        ("text", 0.03, 1, None),
        ("camera", 0.2, 1, None),
        ("camera", 0.05, 0.3, None),
        ("coins", 0.01, 1, 2),
        ("camera", 0.02, 1, (7, 0)),
    ],
)
def test_photographs(local, recipe):
    trial = truths.restoration(np.random.default_rng(0), *recipe, side=160)
    assert excess(local, trial.problem, trial.truth, IMAGES)[0] < 1.05


@pytest.mark.parametrize("kind", ["correlated", "colour", "own gaps", "volume", "surround"])
def test_images_as_they_really_come(local, kind):
    random, truth = np.random.default_rng(0), truths.photograph("moon", 150)
    if kind in ("colour", "own gaps"):
        truth = np.stack([truth, truth.T, 1 - truth], axis=-1)
    if kind == "volume":
        truth = np.stack([np.roll(truth[:40, :40], k, 0) for k in range(30)])
    noise = random.standard_normal(truth.shape)
    if kind == "correlated":
        noise = scipy.ndimage.gaussian_filter(noise, 0.8)
    image = truth + 0.05 * noise / noise.std()
    if kind == "own gaps":
        image[random.random(image.shape) < 0.2] = np.nan
    if kind == "surround":
        image, truth = (np.pad(each, 60, constant_values=truth.mean()) for each in (image, truth))
    ratio, chosen = excess(local, lf.models.restore_image(image), truth, IMAGES)
    assert ratio < 1.15
    assert chosen.score == pytest.approx(np.std(image - truth, where=image == image), rel=0.2)


@pytest.mark.parametrize("kind", ["jpeg", "filtered"])
@pytest.mark.parametrize(("name", "width"), [("camera", 1.5), ("camera", 3), ("moon", 2)])
def test_a_blur_with_noise_that_fades_with_frequency(local, name, width, kind):
    truth, psf = truths.photograph(name, 200), truths.gaussian_blur(width)
    noise = np.random.default_rng(0).standard_normal(truth.shape)
    noise = scipy.ndimage.gaussian_filter(noise, 1.0 * (kind == "filtered"))
    seen = scipy.ndimage.convolve(truth, psf) + 0.01 * noise / noise.std()
    if kind == "jpeg":
        Image.fromarray(np.uint8(255 * seen.clip(0, 1) + 0.5)).save(file := io.BytesIO(), "jpeg")
        seen = np.asarray(Image.open(file)) / 255
    problem = lf.models.restore_image(seen, psf=psf)
    assert excess(local, problem, truth, np.logspace(-4, 2, 25))[0] < 1.5


@pytest.mark.parametrize("correlation", [0.3, 0.6, 0.8])
def test_an_image_with_autoregressive_noise(local, correlation):
    truth = np.outer(np.hanning(128), np.hanning(128))
    found = []
    for noise in np.random.default_rng(0).standard_normal((5, 160, 160)):
        for axis in (0, 1):
            noise = scipy.signal.lfilter(
                [(1 - correlation**2) ** 0.5], [1, -correlation], noise, axis
            )
        problem = lf.models.restore_image(truth + 0.1 * noise[32:, 32:])
        ratio, chosen = excess(local, problem, truth, IMAGES)
        found.append((ratio, chosen.score))
    ratio, sigma = np.median(found, axis=0)
    assert ratio < 1.1
    assert sigma == pytest.approx(0.1, rel=0.25)


@pytest.mark.parametrize("noise", [0, 0.1, 0.2, 0.5])
def test_rounded_readings(local, noise):
    truth = 500 + 8 * np.sin(np.linspace(0, 10, 1000))
    readings = np.round(np.random.default_rng(0).normal(truth, noise))
    assert excess(local, lf.models.smooth(readings), truth, SERIES)[0] < 1.5


def test_under_bounds_each_column_has_its_own_trace(local):
    truth, samples = noisy_sine(0, correlation=0, size=400)
    problem = lf.models.smooth(np.c_[samples - 0.7, samples + 5]).extended(bounds=(0, None))
    chosen = local.choose(problem, "smooth", lf.Auto(per_column=True))
    alone = local.choose(lf.models.smooth(samples), "smooth", lf.Auto())
    assert np.linalg.norm(chosen.x[:, 1] - 5 - truth) < 1.3 * np.linalg.norm(alone.x - truth)


def test_a_scan(local):
    trial = truths.scan(np.random.default_rng(0), "shepp_logan_phantom", 40, 20, 0.02)
    assert excess(local, trial.problem, trial.truth, np.logspace(-1, 2, 13))[0] < 1.05


def test_ill_posed_problems_beat_cross_validation(local):
    ratios, weights = {lf.Auto(): [], lf.GCV(): []}, np.logspace(-7, 4, 34)
    for seed, names in enumerate(itertools.product(truths.KERNELS, truths.SIGNALS)):
        trial = truths.integral_equation(
            np.random.default_rng(seed), *names, 0.01, seed % 2, 80, 60
        )
        for rule, found in ratios.items():
            found.append(excess(local, trial.problem, trial.truth, weights, rule)[0])
    auto, gcv = map(np.array, ratios.values())
    assert np.median(auto) < 1.1
    assert np.mean(auto > 1.5) <= min(0.1, np.mean(gcv > 1.5) / 2)


def test_a_given_sigma_gives_the_minimum_of_the_unbiased_risk(solver):
    _, samples = noisy_sine(0, correlation=0, size=300)
    values, vectors = np.linalg.eigh((bends := np.diff(np.eye(300), 2, axis=0)).T @ bends)
    weights = np.logspace(0, 8, 4000)
    kept = 1 / (1 + weights[:, None] * values.clip(0))
    for sigma in (0.3, 1.5):
        risks = (1 - kept) ** 2 @ (vectors.T @ samples) ** 2 + 2 * sigma**2 * kept.sum(axis=1)
        chosen = solver.choose(lf.models.smooth(samples), "smooth", lf.Auto(sigma))
        assert chosen.weights["smooth"] == pytest.approx(weights[risks.argmin()], rel=0.1)
        assert chosen.score == pytest.approx(sigma)


def test_each_column_may_have_its_own_weight(solver):
    t, random = np.linspace(0, 1, 800)[:, None], np.random.default_rng(0)
    truth = np.sin(t * [4, 40, 200, 40])
    samples = truth + [0.5, 0.1, 0.02, 1] * random.standard_normal(truth.shape)
    chosen = solver.choose(lf.models.smooth(samples), "smooth", lf.Auto(per_column=True))
    for k, weight in enumerate(chosen.column_weights):
        problem = lf.models.smooth(samples[:, k])
        alone = solver.choose(problem, "smooth", lf.Auto()).weights["smooth"]
        assert 1 / 1.5 < weight / alone < 1.5
        expected = solver.solve(problem, {"smooth": weight}).x
        np.testing.assert_allclose(chosen.x[:, k], expected, atol=1e-7)
    assert chosen.costs["fit"] == pytest.approx(np.sum((chosen.x - samples) ** 2))
    assert solver.choose(lf.models.smooth(samples), "smooth", lf.Auto()).column_weights is None


def test_complex_noise_counts_both_parts(local):
    random, truth = np.random.default_rng(0), np.exp(1j * np.linspace(0, 20, 2000))
    samples = truth + 0.2 * (random.standard_normal((2000, 2)) @ [1, 1j]) / 2**0.5
    ratio, chosen = excess(local, lf.models.smooth(samples), truth, SERIES)
    assert ratio < 1.1
    assert chosen.score == pytest.approx(0.2, rel=0.1)


@pytest.mark.parametrize(
    "samples",
    [np.sin(np.arange(500) / 9), np.repeat([0.0, 2, 1], 100), np.ones(50), np.zeros(50), [1.0, 4]],
    ids=["sine", "steps", "constant", "zero", "two"],
)
def test_clean_data_are_left_alone_and_that_is_explained(solver, samples):
    chosen = solver.choose(lf.models.smooth(samples), "smooth", lf.Auto())
    np.testing.assert_allclose(chosen.x, samples, atol=1e-3)
    assert "unchanged" in chosen.message
    assert "sigma" in chosen.message


@pytest.mark.parametrize("rule", [lf.Auto(), lf.GCV(), lf.Knee(), lf.Discrepancy(0.1)], ids=repr)
def test_an_offset_moves_no_weight(local, rule):
    random = np.random.default_rng(0)
    image = random.normal(np.outer(np.hanning(60), np.hanning(70)), 0.1)
    known = random.random(image.shape) < 0.5
    plain, *others = (
        local.choose(lf.models.restore_image(image + offset, known), "smooth", rule)
        for offset in (0, 1e6, 1e7, -1e10, 1e12)
    )
    for other in others:
        assert other.weights["smooth"] == pytest.approx(plain.weights["smooth"], rel=0.02)
        assert other.costs["fit"] == pytest.approx(plain.costs["fit"], rel=0.01)


def test_no_noise_means_the_limit_at_zero(local):
    chosen = local.choose(lf.models.smooth([1, np.nan, 3, 9], order=1), "smooth", lf.Auto(0))
    np.testing.assert_allclose(chosen.x, [1, 2, 3, 9])


@pytest.mark.parametrize("unit", [1e-150, 1e150])
def test_units_move_no_weight(local, unit):
    _, samples = noisy_sine(0)
    plain, scaled = (
        local.choose(lf.models.smooth(samples * each), "smooth", lf.Auto()) for each in (1, unit)
    )
    assert scaled.weights["smooth"] == pytest.approx(plain.weights["smooth"], rel=0.01)


@pytest.mark.parametrize("sigma", [-1, np.nan, np.inf, 1e200, "wide", [1, 2]])
def test_a_bad_sigma_is_named(sigma):
    with pytest.raises(lf.ProblemError, match="sigma"):
        lf.Auto(sigma)
