"""What a report holds. test_report.py shows that a browser draws it."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import convolve

import lsqfront as lf
from lsqfront.tradeoff.report import page
from tests.report_pages import Report

WEIGHTS = [0.01, 0.1, 1, 10, 100]


@pytest.fixture
def written(tmp_path):
    def write(front, *at, **options):
        front.report(tmp_path / "report.html", *at, **options)
        return Report(tmp_path / "report.html")

    return write


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape)


@pytest.mark.parametrize("as_solution", [True, False])
def test_it_opens_exactly_at_a_weight_that_was_not_swept(local, written, as_solution):
    problem = lf.models.smooth(noise(6000))
    front, chosen = (
        local.sweep(problem, "smooth", WEIGHTS).front(),
        local.solve(problem, {"smooth": 3}),
    )
    report = written(front, chosen if as_solution else 3)
    assert [point["weights"] for point in report.points[2:5]] == [["1"], ["3"], ["10"]]
    assert report.content["opening"] == report.content["chosen"] == 3
    assert_allclose(report.line(report.opening["layers"]["answer"])[1], chosen.x, atol=1e-6)


def test_it_opens_at_the_knee_and_a_swept_weight_is_not_doubled(local, written):
    front = local.sweep(lf.models.smooth(noise(50)), "smooth", WEIGHTS).front()
    knee = front.points.index(front.knee)
    assert [written(front).content[key] for key in ("opening", "knee", "chosen")] == [
        knee,
        knee,
        None,
    ]
    report = written(front, front.knee.weights["smooth"])
    assert [report.content[key] for key in ("opening", "knee", "chosen")] == [knee] * 3
    assert len(report.points) == len(WEIGHTS)


def test_a_weight_of_zero_is_the_sweep_s_limit(local, written):
    front = local.sweep(lf.models.smooth([1, np.nan, 3]), "smooth", WEIGHTS).front()
    report = written(front, 0)
    assert_allclose(report.line(report.opening["layers"]["answer"])[1], [1, 2, 3], rtol=1e-6)


def test_bad_arguments_are_named(local, written):
    front = local.sweep(lf.models.smooth(noise(50)), "smooth", WEIGHTS).front()
    for options, message in [
        ({"at": local.solve(lf.models.smooth(noise(9)))}, "another problem"),
        ({"at": -1}, "negative"),
        ({"at": {"fit": 1}}, "dict of weights"),
        ({"positions": [1, 2]}, "50 samples"),
        ({"positions": -np.arange(50)}, "rising"),
        ({"labels": "xy"}, "two names"),
    ]:
        with pytest.raises(lf.ProblemError, match=message):
            written(front, **options)


def test_a_series_has_its_true_positions_its_gaps_and_its_digits(local, written):
    positions, y = 1958 + np.cumsum(0.02 + noise(2284) ** 2 / 100), 1e9 + noise(2284)
    y[100:120] = np.nan
    problem = lf.models.smooth(y, positions=positions)
    report = written(local.sweep(problem, "smooth", [1e-6, 1e-4, 1e-2]).front())
    across, data = report.line(report.data["data"])
    assert_array_equal(across, positions)
    assert_allclose(data, y, rtol=0, atol=1e-5)
    for point in report.points:
        answer, residual = (report.line(point["layers"][n])[1] for n in ("answer", "residual"))
        assert_allclose(answer + residual, y, rtol=0, atol=1e-4)


def test_a_long_series_keeps_its_spike_its_oscillation_and_a_whole_window(local, written):
    y = (-1.0) ** np.arange(40_000)
    y[12_345], y[30_000:31_000] = 50, np.nan
    problem = lf.models.smooth(y)
    report = written(local.sweep(problem, "smooth", [1e-6, 1, 1e3]).front(), 1)
    across, answer = report.line(report.points[0]["layers"]["answer"])
    assert len(answer) < 5000
    spike = answer[across < 29_000].argmax()
    assert answer[spike] == pytest.approx(50, rel=1e-3)
    assert abs(across[spike] - 12_345) <= 20
    assert_allclose(np.abs(np.diff(answer[across < 10_000])[::2]), 2, rtol=1e-3)
    first, last = report.panels["Zoomed"]["options"]["range"][0]
    near = (across >= first) & (across <= last)
    assert_allclose(answer[near], y[int(first) : int(last) + 1], atol=1e-3)
    across, residual = report.line(report.points[2]["layers"]["residual"])
    assert np.nanmax(residual) > 40
    assert np.isnan(residual[(across > 30_020) & (across < 30_980)]).all()


def test_a_large_image_is_whole_where_chosen_and_has_a_whole_window_elsewhere(local, written):
    image, known = np.random.default_rng(0).random((2, 300, 520))
    problem = lf.models.restore_image(image, known > 0.2)
    report = written(local.sweep(problem, "smooth", [0.1, 1, 10], tol=1e-4).front(), 3)
    assert_array_equal(np.isnan(report.shades(report.data["data"][0], "Data")), known <= 0.2)
    assert report.image(report.opening["layers"]["answer"][0]).size == (520, 300)
    x = local.solve(problem, {"smooth": 0.1}, tol=1e-4).x
    (whole, near), (_, residual) = (report.points[0]["layers"][n] for n in ("answer", "residual"))
    assert (whole["x0"], whole["dx"]) == (1, 3)
    means = x[:, :519].reshape(100, 3, 173, 3).mean(axis=(1, 3))
    assert_allclose(report.shades(whole, "Answer")[:, :-1], means, atol=0.01)
    window = np.s_[near["y0"] : near["y0"] + 128, near["x0"] : near["x0"] + 128]
    assert_allclose(report.shades(near, "Answer"), x[window], atol=0.01)
    expected = np.where(known > 0.2, image - x, np.nan)[window]
    assert_allclose(report.shades(residual, "Residual"), expected, atol=0.01)


def test_the_zoom_starts_where_there_are_edges(local, written):
    image = noise(200, 400)
    image[150:190, 20:60] += 5
    report = written(local.sweep(lf.models.restore_image(image), "smooth", [1]).front())
    (left, right), (bottom, top) = report.panels["Answer, zoomed"]["options"]["range"]
    assert left < 20 < 60 < right and top < 150 < 190 < bottom


def test_the_residual_of_a_blur_is_against_the_blurred_answer(local, written):
    image, psf = np.random.default_rng(0).random((130, 300)), np.outer([1, 2, 1], [1, 2, 1]) / 16
    problem = lf.models.restore_image(image, psf=psf)
    report = written(local.sweep(problem, "smooth", [0.1, 1, 10]).front())
    for point, weight in zip(report.points, [0.1, 1, 10], strict=True):
        expected = image - convolve(local.solve(problem, {"smooth": weight}).x, psf)
        tile = point["layers"]["residual"][0]
        shown, top, left = report.shades(tile, "Residual"), int(tile["y0"]), int(tile["x0"])
        expected = expected[top:, left:][: len(shown), : shown.shape[1]]
        assert_allclose(shown, expected.clip(shown.min(), shown.max()), atol=0.01)
        assert shown.std() == pytest.approx(expected.std(), rel=0.02)


def test_a_scan_shows_its_sinogram_by_angle(local, written):
    sinogram = np.random.default_rng(0).random((12, 25))
    problem = lf.models.tomography(sinogram, 10 + 15 * np.arange(12), 16)
    report = written(local.sweep(problem, "smooth", WEIGHTS).front())
    (tile,) = report.data["data"]
    assert_allclose([tile["y0"], tile["dy"]], [10, 15])
    assert_allclose(report.shades(tile, "Data (sinogram)"), sinogram, atol=0.02)
    assert all("residual" in point["layers"] for point in report.points)


def test_a_long_path_has_its_waypoints_and_its_misses(local, written):
    problem = lf.models.hovercraft([3000, 9000], [[1, 2], [3, -1]], exact=False)
    front = local.sweep(problem, "fuel", [1e8, 1e10, 1e12]).front()
    report = written(front)
    assert_allclose(report.line(report.data["waypoints"]), [[1, 3], [2, -1]])
    for point, cost in zip(report.points, front.costs["miss"], strict=True):
        times, misses = report.line(point["layers"]["residual"])
        assert_allclose([*times, np.sum(misses**2)], [3000, 9000, cost], rtol=1e-5)


def test_a_general_matrix_shows_data_against_fitted_values(local, written):
    A, b = noise(30, 4), np.arange(30.0)
    problem = lf.Problem({"fit": lf.Term(A, b), "size": lf.Term(np.eye(4))})
    front = local.sweep(problem, "size", WEIGHTS).front()
    report = written(front)
    assert_allclose(report.line(report.opening["layers"]["fit"]), [A @ front.knee.x, b], atol=1e-5)


def test_rows_of_a_raw_identity_are_samples_of_x(local, written):
    fit = lf.Term(sp.eye_array(6, format="csr")[[4, 0, 2]], [5, 1, 3])
    problem = lf.Problem({"fit": fit, "smooth": lf.Term(np.diff(np.eye(6), axis=0))})
    report = written(local.sweep(problem, "smooth", WEIGHTS).front())
    assert_array_equal(report.line(report.data["data"])[1], [1, np.nan, 3, np.nan, 5, np.nan])


def test_complex_columns_are_real_and_imaginary_parts(local, written):
    y = noise(20, 10) + 1j * noise(10, 20).T
    report = written(local.sweep(lf.models.smooth(y), "smooth", WEIGHTS).front())
    column = report.content["columns"].index("x[:, 2], imaginary part")
    assert_allclose(report.line(report.data["data"], column)[1], y[:, 2].imag, atol=1e-6)
    assert "first 8 of 10" in report.notes


@pytest.mark.parametrize(
    ("image", "mode", "note"),
    [
        (noise(20, 30, 3), "RGB", "mean over the channels"),
        (np.where(noise(20, 30, 3) > 1, np.nan, 1 + noise(3)), "RGB", "mean over the channels"),
        (noise(5, 20, 30), "P", "slice [2, :, :]"),
        (noise(20, 60).view(complex), "P", "magnitude"),
    ],
)
def test_colour_volumes_and_complex_images(local, written, tmp_path, image, mode, note):
    local.sweep(lf.models.restore_image(image), "smooth", WEIGHTS).front().save(tmp_path / "f.npz")
    report = written(lf.load(tmp_path / "f.npz"))
    pictures = [report.image(point["layers"]["answer"][0]) for point in report.points]
    assert {(picture.size, picture.mode) for picture in pictures} == {((30, 20), mode)}
    assert note in report.notes
    assert "residual" in report.opening["layers"]


def test_a_nonlinear_fit_names_its_parameters(local, written):
    t = np.arange(5.0)
    problem = lf.NonlinearProblem(
        lambda x: x["a"] * np.exp(-x["k"] * t) - 2**-t,
        {"a": 1.0, "k": 0.5},
        terms={"size": lf.Term(np.eye(2))},
    )
    front = local.sweep(problem, "size", WEIGHTS).front()
    report = written(front)
    assert report.panels["Answer"]["options"]["names"] == ["a", "k"]
    residual = report.line(report.points[0]["layers"]["misfit"])[1]
    assert np.sum(residual**2) == pytest.approx(front.costs["fit"][0], rel=1e-5)


def test_costs_alone_and_unsolved_points(local, written, tmp_path):
    front = local.sweep(lf.models.smooth(noise(50)), "smooth", WEIGHTS, solutions=False).front()
    nothing = {"status": lf.Status.LIMIT, "costs": {"fit": np.nan, "smooth": np.nan}}
    for solved in (3, 0):
        unsolved = (replace(point, **nothing, error=np.inf) for point in front.points[solved:])
        cut = replace(front, points=(*front.points[:solved], *unsolved))
        report = written(cut)
        assert [point["linear"] != [None] for point in report.points].count(True) == solved
        assert report.points[-1]["verdict"].startswith("LIMIT")
        assert report.panels == {}
        assert len(cut.plot(tmp_path / "curve.png").axes[0].lines[0].get_xdata()) == solved
    assert "answer" in written(front, 1).opening["layers"]


def test_format_1_reports(written):
    report = written(lf.load(Path(__file__).parents[1] / "front_format_1.npz"))
    assert_allclose(report.line(report.points[1]["layers"]["answer"])[1], [0.3, 0.4], rtol=1e-6)


def test_a_page_with_little_room_holds_fewer_points(local, written, monkeypatch):
    monkeypatch.setattr(page, "STOPS_BYTES", 100_000)
    problem = lf.models.restore_image(noise(40, 40))
    axes = {"smooth": np.logspace(-2, 2, 12), "size": np.logspace(-2, 0, 9)}
    for front in (
        local.sweep(problem, axes),
        local.sweep(problem, "smooth", np.logspace(-2, 2, 99)),
    ):
        report = written(front.front())
        assert 10 < len(report.points) < 40
        assert sum(map(len, report.content["store"])) < 120_000
        assert all(point["layers"] for point in report.points)
        assert {"0.01", "100"} <= {point["weights"][0] for point in report.points}


def test_plots_mark_the_chosen_point_and_write_the_weights(local, tmp_path):
    problem = lf.models.restore_image(noise(12, 9) + 3)
    chosen = local.solve(problem, {"smooth": 0.3})
    for axes in local.sweep(problem, "smooth", WEIGHTS).front().plot(tmp_path / "a.png", 0.3).axes:
        (mark,) = (line for line in axes.lines if line.get_label() == "chosen, weight 0.3")
        assert_allclose(mark.get_xydata(), [[chosen.costs["smooth"], chosen.costs["fit"]]])
    surface = local.sweep(problem, {"smooth": [0, 1, 10], "size": [0.2, 2]}).front()
    mesh = surface.plot(tmp_path / "b.png", chosen).axes[0]
    assert sorted(text.get_text() for text in mesh.texts) == ["0", "0.2", "1", "10", "2"]
