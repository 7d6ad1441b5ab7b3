import csv
from pathlib import Path

import numpy as np
import pytest

import lsqfront as lf
from tests.dense_curve import ill_posed

HOSTILE = '=1+1</script><img src=x onerror="window.hacked=1">$\\frac$'


def ridge(A, b, name="size"):
    return lf.Problem({"fit": lf.Term(A, b), name: lf.Term(np.eye(np.shape(A)[1]))})


def test_a_curve_that_bends_the_wrong_way_has_no_corner(solver):
    weights = np.logspace(-3, 3, 13)
    front = solver.sweep(ridge(np.eye(2), [0.6, 0.8]), "size", weights).front()
    expected = np.outer(1 / (1 + weights), [0.6, 0.8])
    np.testing.assert_allclose([point.x for point in front.points], expected, rtol=1e-10)
    assert front.knee.weights["size"] == 1
    assert "no corner" in front.knee_reason


@pytest.mark.parametrize(
    ("A", "b", "strength"),
    [
        (np.eye(2), [0.6, 0.8], "strong"),
        (np.diag([1, 1e-4]), [1, 1e-2], "weak"),
        ([[1, 0], [0, 1], [0, 0]], [0, 0, 1], "absent"),
    ],
)
def test_strength(local, A, b, strength):
    assert local.sweep(ridge(A, b), "size").front().strength == strength


def test_a_trade_matches_the_closed_form(local):
    """Here sqrt(fit) + sqrt(size) = 1, and sqrt(fit) = λ / (1 + λ)."""
    front = local.sweep(ridge(np.eye(2), [0.6, 0.8]), "size", [0, 0.1, 1, 10, np.inf]).front()
    miss = 0.5 * np.sqrt(1.1)
    for name, weight in (("fit", miss / (1 - miss)), ("size", (1 - miss) / miss)):
        trade = front.trade(name, 0.1, at=1)
        assert trade.given_up == pytest.approx(0.1)
        assert trade.gain == pytest.approx(1 - (1 - miss) ** 2 / 0.25, rel=1e-3)
        assert trade.weight == pytest.approx(weight, rel=1e-3)
    assert front.trade("fit", 100, at=1).given_up == pytest.approx(3)


def test_a_trade_starts_by_default_from_the_best_cost(local):
    curve = ill_posed(0)
    trade = local.sweep(curve.problem(), "size").front().trade("fit", 0.1)
    weight = curve.weight_where(curve.fit, 1.1 * curve.fit(0))
    assert trade.gain == pytest.approx(1 - curve.size(weight) / curve.size(0), rel=0.01)


def test_names_stay_text_in_tables_and_pictures(local, tmp_path):
    curve = ill_posed(0)
    front = local.sweep(ridge(curve.A, curve.b, HOSTILE), HOSTILE).front()
    front.to_csv(tmp_path / "front.csv")
    with (tmp_path / "front.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [float(row[f"'{HOSTILE}_cost"]) for row in rows] == list(front.costs[HOSTILE])
    assert list(front.to_frame()["fit_cost"]) == list(front.costs["fit"])
    linear, logarithmic = front.plot(tmp_path / "front.png").axes
    assert (linear.get_xscale(), logarithmic.get_xscale()) == ("linear", "log")
    assert linear.get_xlabel() == f"{HOSTILE} cost"
    labels = [text.get_text() for text in linear.get_legend().get_texts()]
    assert labels[:2] == ["weight 0", "weight inf"]
    assert labels[2].startswith("knee")
    assert "<img src=x" not in front._repr_html_()


def test_a_surface_is_drawn_with_its_third_cost_as_colour(local, tmp_path):
    problem = lf.models.restore_image(np.random.default_rng(0).random((12, 9)))
    front = local.sweep(problem, {"smooth": [0.1, 1], "size": [0.1, 1]}).front()
    dots = front.plot(tmp_path / "surface.png").axes[0].collections[0]
    np.testing.assert_array_equal(dots.get_array(), front.costs["fit"])


def test_a_saved_front_comes_back_whole(local, tmp_path):
    random = np.random.default_rng(0)
    image = np.outer(np.hanning(120), np.hanning(90)) + 0.1 * random.standard_normal((120, 90))
    problem = lf.models.restore_image(image, random.random(image.shape) < 0.5)
    front = local.sweep(problem, "smooth", [0, *np.logspace(-1, 3, 9), np.inf]).front()
    front.save(tmp_path / "front.lsq")
    loaded = lf.load(tmp_path / "front.lsq")
    assert loaded.table() == front.table()
    np.testing.assert_array_equal(loaded.previews, front.previews)
    np.testing.assert_array_equal(loaded.knee.x, front.knee.x)
    again = local.solve(loaded.problem, loaded.knee.weights)
    np.testing.assert_allclose(again.x, front.knee.x, atol=1e-7)
    assert [path.name for path in tmp_path.iterdir()] == ["front.lsq"]


def test_format_1_keeps_opening():
    front = lf.load(Path(__file__).parents[1] / "front_format_1.npz")
    np.testing.assert_array_equal(front.weights["size"], [0, 1, np.inf])
    np.testing.assert_allclose(front.costs["fit"], [0, 0.25, 1], atol=1e-15)
    np.testing.assert_allclose(front.points[1].x, [0.3, 0.4])
    np.testing.assert_array_equal(front.problem.terms["fit"].b, [0.6, 0.8])


def test_a_failed_save_leaves_the_old_file(local, tmp_path):
    from scipy.sparse.linalg import aslinearoperator

    path = tmp_path / "front.npz"
    path.write_text("old")
    front = local.sweep(ridge(aslinearoperator(np.eye(2)), [1, 2]), "size", [1]).front()
    with pytest.raises(lf.ProblemError, match="is code"):
        front.save(path)
    assert path.read_text() == "old"


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"version": 99}, "upgrade lsqfront"),
        ({"version": np.array([{}])}, "pickle"),
        ({}, "version"),
    ],
)
def test_other_files_are_refused(tmp_path, entries, message):
    np.savez(tmp_path / "other.npz", **entries)
    with pytest.raises(lf.ProblemError, match=message):
        lf.load(tmp_path / "other.npz")
