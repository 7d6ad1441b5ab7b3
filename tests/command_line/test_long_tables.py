"""Long files, with surprises far from both ends."""

import csv

import numpy as np
import pytest

from lsqfront import ProblemError
from lsqfront.files.tables import read_table
from lsqfront.files.writing import write_table

ROWS, MIDDLE = 50_000, 20_000
RNG = np.random.default_rng(0)
Y = RNG.normal(size=ROWS) * 10.0 ** RNG.integers(-20, 20, ROWS)
CLEAN = [f"{t},{y!r}" for t, y in enumerate(Y.tolist())]


@pytest.fixture
def table(tmp_path):
    def read(*lines):
        path = tmp_path / "table.csv"
        path.write_text("\n".join(lines) + "\n")
        return read_table(path)

    return read


def interrupted(*lines):
    return [*CLEAN[:MIDDLE], *lines, *CLEAN[MIDDLE:]]


SAVED_AS = {
    "clean": ["t,y", *CLEAN],
    "title and footnote": ["Pump 7", "", "t,y", *CLEAN, "", "Source: the log"],
    "many empty rows below": ["t,y", *CLEAN, *[","] * 1000],
    "a long footnote": ["t,y", *CLEAN, "", *(f"Note {k}," for k in range(1000)), *["#"] * 1000],
    "comments and empty rows": ["t,y", *interrupted("", " , ", '"",""', "# on, then off", "#")],
    "decimal commas": ["t;y", *(line.replace(",", ";").replace(".", ",") for line in CLEAN)],
    "aligned": ["t y", *(f"{t:6} {y!r:>25}" for t, y in enumerate(Y.tolist()))],
    "quoted": ['"","t","y"', *(f'"a, {t}","{t}",{y!r}' for t, y in enumerate(Y.tolist()))],
    "trailing separators": ["t,y", *(line + "," * (k % 3) for k, line in enumerate(CLEAN))],
    "a note of two lines": ["t,y,note", CLEAN[0] + ',"a\n1,2"', *CLEAN[1:]],
    "a thousands mark": ["t,y", *(line.replace("20000,", '"20,000.0",', 1) for line in CLEAN)],
}


@pytest.mark.parametrize("style", SAVED_AS)
def test_every_digit_of_every_row_is_read(table, style):
    found = table(*SAVED_AS[style])
    expected = np.column_stack([np.arange(ROWS), Y])
    np.testing.assert_array_equal(found.matrix(found.picked("t,y")), expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("5,", "line 20003, 'y': '' is a gap"),
        ("5", "line 20003, 'y': '' is a gap"),
        ("5,inf", "line 20003, 'y': 'inf' is not a finite"),
        ("5,12 kg", "line 20003, 'y': '12 kg'"),
        ("t,y", "line 20003, 'y': 'y'"),
        ("5,1,250.5", "line 20003 has 3 cells"),
        ('5,"2', "broken quoting"),
        ('5,"1"2', "line 20003 has broken quoting"),
    ],
)
def test_one_bad_row_is_named(table, line, message):
    with pytest.raises(ProblemError, match=message):
        found = table("t,y", *interrupted("", line))
        found.numbers(found.column("y"))


def test_a_total_is_found_above_many_empty_rows(table):
    with pytest.warns(UserWarning, match="Line 50002 is a total"):
        found = table("t,y", *CLEAN, "Total,7", *[","] * 1000)
    np.testing.assert_array_equal(found.numbers(found.column("y")), Y)


@pytest.mark.parametrize("usual", ['5,"1,250.125000000000000"', "5,1250.125000000000000,"])
def test_a_split_number_is_named_among_rows_with_as_many_commas(table, usual):
    with pytest.raises(ProblemError, match="line 20002 has 3 cells"):
        table("t,y", *[usual] * MIDDLE, "5,1,250.5", *[usual] * ROWS)


def test_extreme_numbers_and_gaps_are_written_exactly(tmp_path):
    values = np.array([5e-324, np.nan, 1.7976931348623157e308, -np.inf, np.inf, 0.1 + 0.2])
    write_table(tmp_path / "out.csv", ["x"], [values])
    with open(tmp_path / "out.csv", newline="") as file:
        written = [float(row["x"] or "nan") for row in csv.DictReader(file)]
    np.testing.assert_array_equal(written, values)


def test_gaps_keep_their_places(table):
    found = table("t,y", *interrupted("1,", "2,NaN", "3, n/a"))
    expected = np.insert(Y, MIDDLE, [np.nan] * 3)
    np.testing.assert_array_equal(found.numbers(found.column("y"), gaps=True), expected)


def test_a_doubtful_decimal_mark_is_not_guessed(table):
    found = table("t;y", *(f"{t};1.250" for t in range(100_000)))
    with pytest.raises(ProblemError, match="--decimal"):
        found.numbers(found.column("y"))


def test_what_is_written_is_read_back(tmp_path):
    labels = [f'"{t}", said he' for t in range(ROWS)]
    write_table(tmp_path / "out.csv", ["label", "y"], [labels, Y])
    found = read_table(tmp_path / "out.csv")
    assert found.column("label").cells == labels
    np.testing.assert_array_equal(found.numbers(found.column("y")), Y)


def test_a_row_may_hold_ten_thousand_numbers(table):
    rows = Y.reshape(5, -1)
    found = table(*(",".join(map(repr, row)) for row in rows.tolist()))
    np.testing.assert_array_equal(found.matrix(found.numeric_columns()), rows)
