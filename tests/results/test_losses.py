"""Fronts whose costs are not squares."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import lsqfront as lf
from tests.report_pages import Report
from tests.service.test_wire import assert_same

WEIGHTS = [0, 0.25, 0.5, 1.5, 2.5, 4, 8, np.inf]
# Entry k goes from its datum to 0 as the weight passes k + 1.
POLYGON = lf.Problem(
    {
        "fit": lf.Term(np.eye(3), [4, 2, 1], row_weights=[1, 2, 3], loss="l1"),
        "size": lf.Term(np.eye(3), loss="l1"),
    }
)


@pytest.fixture(scope="module")
def polygon():
    with lf.local() as solver:
        return solver.sweep(POLYGON, "size", WEIGHTS).front()


def test_a_polygon_repeats_its_vertices(polygon):
    assert_allclose(polygon.costs["fit"], [0, 0, 0, 4, 8, 11, 11, 11], atol=1e-6)
    assert_allclose(polygon.costs["size"], [7, 7, 7, 3, 1, 0, 0, 0], atol=1e-6)
    assert polygon.table()["exchange_rate"] == WEIGHTS
    assert polygon.strength == "strong" and polygon.knee.weights["size"] == 1.5


def test_a_trade_follows_the_edge_of_a_polygon(polygon):
    trade = polygon.trade("fit", 0.5, at=1.5)
    assert [trade.given_up, trade.gain, trade.weight] == pytest.approx([0.5, 1 / 3, 2], rel=1e-5)
    assert polygon.trade("size", 1, at=2.5).gain == pytest.approx(0.25, rel=1e-5)


def test_the_summary_takes_no_root_and_names_the_plateaus(polygon):
    text = polygon.summary()
    assert "the fit cost goes from 0 to 11 and the size cost from 7 to 0" in text
    assert "misses the data by 0.667 on average" in text
    assert "Up to weight 0.5 the costs" in text and "From weight 4 the costs" in text
    assert "root" not in text and "times smaller" not in text


def test_log_axes_leave_out_costs_that_are_only_error(polygon, tmp_path):
    _, log = polygon.plot(tmp_path / "front.png", at=1.75).axes
    assert_allclose(log.lines[0].get_xydata(), [[3, 4], [1, 8]], rtol=1e-6)
    polygon.report(tmp_path / "front.html")
    assert len(Report(tmp_path / "front.html").points) == len(WEIGHTS)


@pytest.mark.parametrize(("y", "strength"), [([5, 5, 5], "absent"), ([0, 1, 0], "strong")])
@pytest.mark.parametrize("offset", [0, 1e6])
def test_an_offset_neither_makes_nor_hides_a_trade_off(local, y, strength, offset):
    problem = lf.models.smooth(np.add(y, offset), 1, penalty="l1", loss="l1")
    front = local.sweep(problem, "smooth", [0.1, 0.2, 1, 2], tol=1e-4).front()
    assert front.strength == strength


def test_only_a_front_that_needs_it_is_saved_in_format_2(polygon, tmp_path):
    squared = lf.load(Path(__file__).parents[1] / "front_format_1.npz")
    for front, version in ((polygon, 2), (squared, 1)):
        front.save(tmp_path / "front.npz")
        with np.load(tmp_path / "front.npz") as entries:
            assert entries["version"] == version
        assert_same(lf.load(tmp_path / "front.npz").problem, front.problem)


def test_format_2_keeps_opening():
    front = lf.load(Path(__file__).parents[1] / "front_format_2.npz")
    fit, size = front.problem.terms.values()
    assert (fit.loss, fit.loss_scale, size.loss) == ("huber", 10, "l1")
    assert size.groups.tolist() == [0, 0, 1] and list(front.problem.limits) == ["cap"]
    assert front.weights["size"].tolist() == [0, 2, np.inf]
    assert_allclose(front.costs["size"], [5.5, 4, 0], atol=1e-3)
    assert_allclose(front.points[1].x, [2.4, 3.2, 0], atol=1e-3)
