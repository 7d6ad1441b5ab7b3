"""`lsqfront smooth` on series as agencies and instruments write them."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import lsqfront as lf

Y = np.random.default_rng(0).normal(size=24).cumsum().round(3)


def trend(y, weight):
    bends = np.diff(np.eye(len(y)), 2, axis=0)
    return np.linalg.solve(np.eye(len(y)) + weight * bends.T @ bends, y)


def save(header, *columns):
    rows = (",".join(map(str, row)) for row in zip(*columns, strict=True))
    Path("in.csv").write_text("\n".join([header, *rows]))


@pytest.mark.parametrize(
    "dates",
    [
        np.arange("2000-01", "2006-01", 3, dtype="M8[M]").astype("M8[D]"),
        [f"{2000 + k // 4}Q{k % 4 + 1}" for k in range(24)],
        [
            str(np.datetime64("2023-01-20") + np.timedelta64(k, "D")).replace("-", "")
            for k in range(24)
        ],
    ],
    ids=["quarterly", "quarters", "digits"],
)
def test_evenly_spaced_dates_give_the_hodrick_prescott_trend(run, dates):
    save("date,y", dates, Y)
    run("smooth in.csv --time date --weight 1600 -o out.csv --plot out.png")
    written = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert [row["date"] for row in written] == list(map(str, dates))
    assert_allclose([float(row["smoothed"]) for row in written], trend(Y, 1600))


def test_a_date_may_be_spread_over_columns(answer):
    save("year,month,y", 2000 + np.arange(24) // 12, 1 + np.arange(24) % 12, Y)
    found = answer("smooth in.csv --time year,month --weight 50")
    assert found["time_step"] == "month"
    assert_allclose(found["x"], trend(Y, 50))


def test_the_answer_keeps_the_file_s_order(answer):
    save("cm,y", range(24, 0, -1), Y)
    assert_allclose(answer("smooth in.csv --time cm --weight 5")["x"], trend(Y, 5))
    # Two readings at each position count as their mean, with twice the weight.
    save("cm,y", [*range(24, 0, -1), *range(1, 25)], [*Y + 1, *Y[::-1] - 1])
    found = answer("smooth in.csv --time cm --weight 10 --report page.html --save front.npz")
    assert_allclose(found["x"], [*trend(Y, 5), *trend(Y, 5)[::-1]])


def test_a_code_for_a_gap_is_named_and_then_left_out(answer, run):
    save("year,ppm", range(2000, 2010), [370, 372, -999.99, *range(376, 390, 2)])
    assert "--missing -999.99" in run("fit in.csv --y ppm --x year", code=2).stderr
    fitted = answer("fit in.csv --y ppm --x year --missing -999.99")
    assert fitted["parameters"]["year"]["value"] == pytest.approx(2)
    smoothed = answer("smooth in.csv --time year --weight 1 --missing -999.99")
    assert_allclose(smoothed["x"], range(370, 390, 2))


def test_an_empty_row_is_mentioned_where_it_would_change_the_spacing(run):
    Path("in.csv").write_text("t,y\n1,10\n2,20\n,\n4,40\n")
    assert "Line 4 holds no values" in run("smooth in.csv --column y --weight 1").stderr
    assert not run("smooth in.csv --time t --weight 1").stderr


def test_positions_may_be_zoned_dates_or_agree_to_rounding(solver):
    quarters = pd.date_range("2000", periods=24, freq="QS", tz="UTC")
    for positions in (quarters, list(quarters.date), pd.to_timedelta(range(24), "h")):
        x = solver.solve(lf.models.smooth(Y, positions=positions), {"smooth": 1600}).x
        assert_allclose(x, trend(Y, 1600))
    tenths = np.r_[np.arange(24) * 0.1, np.arange(24) / 10]
    x = solver.solve(lf.models.smooth(np.r_[Y + 1, Y - 1], positions=tenths), {"smooth": 1e-3}).x
    assert_allclose(x, np.tile(trend(Y, 5), 2))
