import numpy as np
import pytest
import scipy.fft
from skimage import data

import lsqfront as lf
from benchmarks.truths import gaussian_blur
from tests.dense_curve import DenseCurve, best_weight


def both(solver, problem, term):
    """The knee's weight from `choose`, which a front must share; and the front."""
    chosen, front = solver.choose(problem, term, lf.Knee()), solver.sweep(problem, term).front()
    assert front.knee.weights[term] == pytest.approx(chosen.weights[term], rel=1e-3)
    assert front.knee_reason in chosen.message
    return chosen.weights[term], front


def test_shrinkage_has_its_knee_where_the_chord_is_parallel(solver):
    problem = lf.Problem({"fit": lf.Term(np.eye(2), [0.6, 0.8]), "size": lf.Term(3 * np.eye(2))})
    weight, front = both(solver, problem, "size")
    assert weight == pytest.approx(1 / 9)
    assert "chord" in front.knee_reason


@pytest.mark.parametrize("name", ["camera", "coins", "brick"])
def test_a_wiggle_in_a_photographs_curve_is_not_its_knee(local, name):
    image = np.random.default_rng(0).normal(getattr(data, name)() / 255, 0.02)
    roughness = sum(np.sum(np.diff(image, axis=axis) ** 2) for axis in (0, 1))
    weight, front = both(local, lf.models.restore_image(image), "smooth")
    assert weight == pytest.approx(image.var() * image.size / roughness, rel=1e-6)
    assert "chord" in front.knee_reason


@pytest.mark.parametrize("noise", [0.05, 1e-4])
@pytest.mark.parametrize("rows", [300, 1100])
def test_the_corner_beyond_a_long_flat_arm_is_found(local, rows, noise):
    t = np.linspace(0, 1, rows)
    A = np.exp(-(((t[:, None] - t[::2]) / 0.04) ** 2))
    b = np.random.default_rng(0).normal(A @ np.sin(7 * t[::2]), noise)
    curve = DenseCurve(A, b, np.eye(rows // 2))
    weight, front = both(local, curve.problem(), "size")
    assert weight == pytest.approx(best_weight(lambda w: -curve.curvature(w), -8, 1), rel=0.05)
    assert "corner of the L" in front.knee_reason


def test_a_blur_has_the_corner_of_its_closed_form(local):
    truth, psf = data.camera()[::4, ::4] / 255, gaussian_blur(2)
    blur = lf.ops.Convolution(truth.shape, psf)
    seen = np.random.default_rng(0).normal(blur.apply(truth.ravel()), 0.01).reshape(truth.shape)
    waves = np.pi * np.arange(128) / 128
    gain = np.cos(np.outer(waves, np.arange(-6, 7))) @ psf.sum(axis=0)
    bends = np.add.outer(*[4 * np.sin(waves / 2) ** 2] * 2).ravel()[1:]
    curve = DenseCurve.__new__(DenseCurve)
    curve.s, curve.outside = np.outer(gain, gain).ravel()[1:] / np.sqrt(bends), 0.0
    curve.beta = scipy.fft.dctn(seen, norm="ortho").ravel()[1:]
    weight, _ = both(local, lf.models.restore_image(seen, psf=psf), "smooth")
    assert weight == pytest.approx(best_weight(lambda w: -curve.curvature(w), -2, -1), rel=0.02)


def test_no_trade_off_has_no_knee(local):
    problem = lf.Problem({"fit": lf.Term(np.eye(3, 2), [0, 0, 1]), "size": lf.Term(np.eye(2))})
    with pytest.raises(lf.SolveError, match=r"INFEASIBLE.*no trade-off"):
        local.choose(problem, "size", lf.Knee())
    assert local.sweep(problem, "size").front().knee is None
