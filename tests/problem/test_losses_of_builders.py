"""The costs that the builders' losses state, against the formulas in plain NumPy."""

import tracemalloc

import numpy as np
import pytest

import lsqfront as lf
from lsqfront.losses import Loss

RNG = np.random.default_rng(0)


def cost(problem, name, x):
    term = problem.terms[name]
    columns = np.reshape(x, (problem.size, -1)).T
    targets = np.zeros((len(columns), 1)) if term.b is None else term.b.reshape(len(term.b), -1).T
    pairs = zip(columns, targets, strict=True)
    return sum(term.other_loss.cost(term.A.apply(v) - b, term.row_weights) for v, b in pairs)


def gradient_squares(x, axes):
    return sum(np.diff(x, axis=a, append=x.take([-1], axis=a)) ** 2 for a in range(axes))


@pytest.mark.parametrize("shape", [(7,), (5, 6), (1, 6), (6, 1), (4, 5, 6), (1, 1)])
def test_total_variation_sums_the_lengths_of_forward_differences(shape):
    x = RNG.normal(size=shape)
    lengths = np.sqrt(gradient_squares(x, len(shape)))
    problem = lf.models.restore_image(x, penalty="tv")
    assert cost(problem, "smooth", x) == pytest.approx(lengths.sum())
    problem = lf.models.restore_image(x, penalty="huber", penalty_scale=1.5)
    expected = np.where(lengths < 1.5, lengths**2, 3 * lengths - 2.25).sum()
    assert cost(problem, "smooth", x) == pytest.approx(expected)


@pytest.mark.parametrize("has_gaps", [False, True])
def test_colours_share_their_edges_unless_told_not_to(has_gaps):
    x = RNG.normal(size=(5, 6, 3))
    known, squares = RNG.random(x.shape) > 0.3 if has_gaps else None, gradient_squares(x, 2)
    shared = lf.models.restore_image(x, known, penalty="tv")
    apart = lf.models.restore_image(x, known, penalty="tv", shared_edges=False)
    assert shared.x_shape == apart.x_shape == x.shape
    assert cost(shared, "smooth", x) == pytest.approx(np.sqrt(squares.sum(axis=-1)).sum())
    assert cost(apart, "smooth", x) == pytest.approx(np.sqrt(squares).sum())


def test_a_scan_takes_a_penalty_and_a_loss():
    x, readings = RNG.normal(size=(6, 6)), RNG.normal(size=(4, 9))
    problem = lf.models.tomography(readings, [0, 40, 90, 130], 6, penalty="tv", loss="l1")
    assert cost(problem, "smooth", x) == pytest.approx(np.sqrt(gradient_squares(x, 2)).sum())
    assert cost(problem, "fit", 0 * x) == pytest.approx(abs(readings).sum())


def test_l1_on_uneven_positions_is_the_variation_of_the_curve_or_of_its_slope():
    places, x = RNG.random(12).cumsum(), RNG.normal(size=12)
    slopes, shuffle = np.diff(x) / np.diff(places), np.r_[RNG.permutation(12), 3]
    for order, varying in ((1, x), (2, slopes)):
        for rows in (slice(None), shuffle):
            problem = lf.models.smooth(x[rows], order, positions=places[rows], penalty="l1")
            assert cost(problem, "smooth", x[rows]) == pytest.approx(abs(np.diff(varying)).sum())


@pytest.mark.parametrize(("loss", "total"), [("l1", np.sum), ("max", np.max)])
def test_fuel_and_effort_act_on_the_length_at_each_step(loss, total):
    R = np.array([[2.0, 1], [1, 3]])
    flight = lf.models.hovercraft([5], [[1, 2]], loss=loss)
    steering = lf.models.trajectory(np.eye(2), np.eye(2), 5, input_cost=R, loss=loss)
    cases = (flight, "fuel", "thrust", np.eye(2)), (steering, "input", "input", R)
    for problem, term, block, metric in cases:
        x = RNG.normal(size=problem.size)
        u = problem.blocks[block].of(x)
        assert cost(problem, term, x) == pytest.approx(total(np.sqrt((u @ metric * u).sum(1))))


@pytest.mark.parametrize("unit", [1e-9, 1, 255])
def test_the_scales_of_huber_follow_the_data(unit):
    ramp = np.linspace(0, 50, 200)[:, None] * np.ones(100)
    image = unit * (ramp + RNG.normal(0, 0.1, ramp.shape))
    image[RNG.random(ramp.shape) < 0.3] = np.nan
    image[::40, ::20] = 1e6 * unit
    options = {"penalty": "huber", "loss": "huber"}
    terms = lf.models.restore_image(image, **options).terms
    assert terms["smooth"].loss_scale == pytest.approx(0.5 * unit, rel=0.05)
    assert 1 < terms["fit"].loss_scale / (0.1345 * unit) < 1.5
    places = RNG.permutation(5000) / 100
    y = unit * (places + RNG.normal(0, 0.1, 5000))
    terms = lf.models.smooth(y, 1, positions=places, **options).terms
    assert terms["fit"].loss_scale == pytest.approx(0.1345 * unit, rel=0.06)
    assert terms["smooth"].loss_scale == pytest.approx(unit, rel=0.05)


def test_many_outliers_do_not_pass_for_noise():
    y = np.where(RNG.random(20_000) < 0.25, RNG.uniform(-1e4, 1e4, 20_000), RNG.normal(size=20_000))
    assert 1 < lf.models.smooth(y, loss="huber").terms["fit"].loss_scale / 1.345 < 3


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: lf.models.restore_image(np.eye(3), penalty="l2"), "squared, tv, huber"),
        (lambda: lf.models.restore_image(np.eye(3), loss="tv"), "Unknown loss 'tv'"),
        (lambda: lf.models.smooth([1, 2, 3], penalty="l2"), "Unknown penalty"),
        (lambda: lf.models.smooth([1, 2, 3], loss_scale=2), "no effect on 'squared'"),
        (lambda: lf.models.smooth([1, 2], penalty="huber", penalty_scale=0), "penalty_scale must"),
        (lambda: lf.models.trajectory([[1]], [[1]], 3, input_cost=None, loss="l1"), "input_cost"),
    ],
)
def test_a_bad_option_is_named(build, message):
    with pytest.raises(lf.ProblemError, match=message):
        build()


def test_the_labels_of_an_image_take_no_more_memory_than_its_pixels():
    image = RNG.random((512, 512))
    tracemalloc.start()
    problem = lf.models.restore_image(image, penalty="tv")
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert problem.size == image.size and held < 2.1 * image.nbytes and peak < 3 * image.nbytes


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_lengths_are_right_across_blocks_and_at_any_size(unit):
    rows, kept = RNG.normal(size=(30_000, 3)), RNG.random((30_000, 3)) > 0.2
    for groups in (3, np.arange(rows.size) // 3):
        lengths = Loss("l1", groups=groups).lengths(unit * rows.ravel(), kept.ravel())
        np.testing.assert_allclose(lengths, unit * np.linalg.norm(rows * kept, axis=1), rtol=1e-14)
