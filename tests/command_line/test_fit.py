import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose


def write(name, text):
    Path(name).write_text(text)


def values(result, field="value"):
    return {name: parameter[field] for name, parameter in result["parameters"].items()}


def test_fit_a_line(answer):
    write("data.csv", "=cmd,y\n0,1\n1,3\n9,\n2,2\n3,5\n")
    result = answer("fit data.csv -o out.csv --plot out.png")
    assert values(result) == pytest.approx({"intercept": 1.1, "=cmd": 1.1})
    assert values(result, "standard_error")["=cmd"] == pytest.approx((2.7 / 2 / 5) ** 0.5)
    assert (result["rows"], result["rows_left_out"]) == (4, 1)
    assert "\n'=cmd," in Path("out.csv").read_text()


def test_fit_a_polynomial(answer):
    write("data.csv", "t,h\n1,5\n2,16\n3,33\n")
    result = answer("fit data.csv --y h --degree 2 --no-intercept")
    assert values(result) == pytest.approx({"t": 2, "t^2": 3})


@pytest.mark.parametrize(
    "model", ["'Amount_left = a*exp(-k*t)'", "'a*exp(-k*t) - amount_left'", "'a*exp(-k*t)' --y 2"]
)
def test_fit_a_formula(answer, model):
    write("data.csv", "t,Amount left\n0,8\n1,4\n2,2\n3,1\n")
    result = answer(f"fit data.csv --formula {model} --start a=1e0 --start k=0.1")
    assert values(result) == pytest.approx({"a": 8, "k": np.log(2)})


def test_fit_a_moving_average(run, data):
    result = json.loads(run(f"fit '{data}/moving_average/uy_data.csv' --window 3 --json").stdout)
    assert_allclose(result["costs"]["fit"] ** 0.5, 2.488312734522067)
