import gzip

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

from lsqfront import ProblemError
from lsqfront.files.matrices import read_array


def cards(kind, sizes, formats, *lines, targets=None):
    """A file's text. Without `targets` its second line is Rutherford-Boeing's, one number short."""
    totals = [len(lines), 1, 1, 1] + ([1] if targets else [])
    header = [
        f"{'A title':72}KEY",
        "".join(f"{n:14}" for n in totals),
        f"{kind:14}" + "".join(f"{n:14}" for n in (*sizes, 0)),
        "".join(f"{form:{width}}" for form, width in zip(formats, (16, 16, 20, 20), strict=False)),
    ]
    return "\n".join([*header, *([targets] if targets else []), *lines]) + "\n"


def triangle(kind, form, *values):
    """The entries (2, 1) and (3, 2)."""
    return cards(kind, (3, 3, 2), ("(4I1)", "(2I1)", form), "1233", "23", *values)


@pytest.fixture
def read(tmp_path):
    def read(text, part=None):
        (tmp_path / "a.rb").write_text(text)
        return sp.coo_array(read_array(tmp_path / "a.rb", part)).toarray()

    return read


@pytest.mark.parametrize(
    ("form", "lines", "values"),
    [
        ("(2D9.2)", ["-1.50D+01-2.00D 00"], [-15, -2]),
        ("(1P,2E9.2)", [" 1.50E+01 2.00E-01"], [15, 0.2]),
        ("(1P2F9.2)", ["    15.00     2.00"], [1.5, 0.2]),
        ("(2F5.2)", ["  150   25"], [1.5, 0.25]),
        ("(2(1X,E9.2))", ["  1.50-100  2.00+100"], [1.5e-100, 2e100]),
        ("(E9.2)", [" 1.50E+01 surplus", " 2.00E+00"], [15, 2]),
    ],
)
def test_fortran_formats(read, form, lines, values):
    np.testing.assert_allclose(read(triangle("RUA", form, *lines)), np.diag(values, -1), rtol=1e-15)


@pytest.mark.parametrize(
    ("kind", "form", "lines", "below", "above"),
    [
        ("RSA", "(2F4.1)", [" 1.5 2.0"], [1.5, 2], [1.5, 2]),
        ("rza", "(2F4.1)", [" 1.5 2.0"], [1.5, 2], [-1.5, -2]),
        ("isa", "(2I3)", [" -7  8"], [-7, 8], [-7, 8]),
        ("PSA", "", [], [1, 1], [1, 1]),
        ("PUA", "", [], [1, 1], [0, 0]),
        ("CHA", "(3F4.1)", [" 1.0 2.0 3.0", " 4.0"], [1 + 2j, 3 + 4j], [1 - 2j, 3 - 4j]),
    ],
)
def test_types(read, kind, form, lines, below, above):
    expected = np.diag(below, -1) + np.diag(above, 1)
    np.testing.assert_array_equal(read(triangle(kind, form, *lines)), expected)


def test_what_scipy_writes(tmp_path):
    matrix = sp.csc_array(np.random.default_rng(0).normal(size=(13, 13)))
    scipy.io.hb_write(tmp_path / "a.hb", matrix)
    (tmp_path / "a.rua.gz").write_bytes(gzip.compress((tmp_path / "a.hb").read_bytes()))
    assert (read_array(tmp_path / "a.rua.gz") != matrix).nnz == 0


def test_right_hand_sides(run, answer, read, tmp_path):
    formats = "(3I2)", "(3I2)", "(2F4.1)", "(3F5.1)"
    matrix = "RRA", (2, 2, 2), formats, " 1 2 3", " 1 2", " 2.0 4.0"
    full = cards(
        *matrix, "  2.0  8.0  6.0", "  4.0", "  9.0  9.0  9.0", "  9.0", targets="FG   2 0"
    )
    (tmp_path / "a.rra").write_text(full)
    np.testing.assert_allclose(answer("solve a.rra")["x"], [[1, 3], [2, 1]])
    sparse = cards(*matrix, " 1 2", " 2", "  8.0", targets="M    1 1")
    assert read(sparse, "b").tolist() == [[0], [8]]
    (tmp_path / "a.rra").write_text(cards(*matrix))
    assert "name the TARGET" in run("solve a.rra", 2).stderr


GOOD = triangle("RSA", "(2F4.1)", " 1.5 2.0")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GOOD.replace("RSA", "RSE"), "line 3 .* assembled"),
        (GOOD.replace(" 1.5 2.0\n", ""), "ends at line 6"),
        (GOOD.replace(" 2.0", ""), "line 7 .* not 2 numbers"),
        (GOOD.replace("2.0", "2,0"), "line 7 .* not 2 numbers"),
        (GOOD + " 3.0\n", "goes on after line 7"),
        (GOOD.replace("1233", "1234"), "column pointers"),
        (GOOD.replace("\n23", "\n24"), "row indices"),
        (GOOD.replace("\n23", "\n21"), r"\(1, 2\) .* one triangle"),
        (GOOD.replace("(2F4.1)", ""), "line 4 lacks"),
        (GOOD.replace("(4I1)", "(9999(99999I1))"), "too many fields"),
        (cards("RUA", (10**12, 1, 1), ["(4I1)"] * 3), "claims a size"),
        (cards("RUA", (1, 10**12, 10**12), ["(4I1)"] * 3, "1111"), "ends at line 5"),
    ],
    ids=lambda value: value if len(value) < 40 else "",
)
def test_damage_is_named(read, text, message):
    with pytest.raises(ProblemError, match=message):
        read(text)


@pytest.mark.parametrize(("name", "norm"), [("illc1033", 10302.3152), ("illc1850", 16200.6437)])
def test_the_least_squares_collection(data, answer, name, norm):
    path = data / "lsq" / f"{name}.rra"
    twin = scipy.io.mmread(path.with_suffix(".mtx.gz"), spmatrix=False)
    assert (read_array(path) != twin).nnz == 0
    assert np.linalg.norm(answer(f"solve {path}")["x"]) == pytest.approx(norm, rel=1e-8)
