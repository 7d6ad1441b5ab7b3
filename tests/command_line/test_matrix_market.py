import bz2

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

from lsqfront import ProblemError
from lsqfront.files.matrices import read_array

REAL = "coordinate real general"


@pytest.fixture
def read(tmp_path):
    def read(kind, body):
        (tmp_path / "a.mtx").write_bytes(f"%%MatrixMarket matrix {kind}\n{body}".encode())
        matrix = read_array(tmp_path / "a.mtx")
        return (matrix.toarray() if sp.issparse(matrix) else matrix).tolist()

    return read


def test_fortran_exponents_reach_the_answer(answer, tmp_path):
    text = f"%%MatrixMarket matrix {REAL}\n2 2 2\n1 1 1.0D+03\n2 2 1.0D-02\n"
    (tmp_path / "A.mtx").write_text(text)
    assert answer("solve A.mtx 1")["x"] == pytest.approx([0.001, 100])


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("2.5d2", 250),
        ("-.5D-1", -0.05),
        ("1.0-100", 1e-100),
        ("-0.25+101", -2.5e100),
        ("+3.E+1", 30),
        ("7 % a dated remark: 1-2", 7),
        ("5 ", 5),
        ("-Inf\r\n", -np.inf),
    ],
)
def test_spellings_of_a_number(read, text, value):
    assert read(REAL, f"1 1 1\n% A remark.\n\n1 1 {text}") == [[value]]
    assert read("array real general", f"1 1\n{text}") == [[value]]
    assert read("array complex general", f"1 1\n1D0 {text}") == [[complex(1, value)]]


@pytest.mark.parametrize(
    "line",
    [
        *("2 2 1,5", "2,2,1", "2 2", "2 2 1 0", "2 2 1/3", "2 2 1.5x", "2 2 1.5.2", "2 2 1e"),
        *("2 2 0x10", "2 2 1_000", "2 2 1.0D 03", "2 2 3-4", "2 2.5 1", "2 2.5", "2 2 −1"),
        *("2 2 1\r1 2 3", "2 2 1\0", "3 1 1", "0 1 1", "-1 1 1", "end"),
    ],
)
def test_a_bad_entry_is_refused_by_its_line(read, line):
    with pytest.raises(ProblemError, match=r"a\.mtx.* [Ll]ine 6\b"):
        read(REAL, f"% A remark.\n2 2 2\n1 1 1\n\n{line}\n")


@pytest.mark.parametrize(
    ("kind", "body", "message"),
    [
        ("coordinate integer general", "2 2 2\n1 1 2.0\n\n2 2 2.5\n", "line 5 holds 2.5"),
        ("array integer general", "2 1\n1\n1e-1\n", "line 4 holds 0.1"),
        ("coordinate pattern general", "2 2 1\n1 1 5\n", "line 3 is '1 1 5'"),
        ("coordinate complex general", "2 2 1\n1 1 5\n", "line 3 .* an imaginary part"),
        ("array real general", "2 2\n1 2\n3 4\n", "line 3 is '1 2'"),
        (REAL, "2 2 1\n1 1 5\n\n2 2 6\n", "line 5 is past the 1 entries"),
        (REAL, "2 2 3\n1 1 5\n", "ends at line 3 with 1 of the 3"),
        (REAL, "2 2 1\n1 1 5\nEOF\n", "line 4 is 'EOF'"),
        (REAL, "2 2\n1 1 5\n", "line 2 must hold"),
        (f"{REAL} symmetric", "2 2 1\n1 1 5\n", "line 1"),
        ("array real symmetric", "2 2\n1\n2\n2\n3\n", "line 6 is past the 3"),
        ("array real symmetric", "2 2\n1\n2\n", "2 of the 3"),
        ("coordinate real symmetric", "2 3 1\n2 1 5\n", "is square"),
        ("coordinate real symmetric", "2 2 2\n2 1 5\n1 2 5\n", "line 4 .* one triangle"),
        ("coordinate pattern symmetric", "2 2 2\n1 2\n2 1\n", "line 4 .* one triangle"),
        ("coordinate real skew-symmetric", "2 2 2\n2 1 5\n1 2 -5\n", "line 4 .* one triangle"),
        ("coordinate complex hermitian", "2 2 2\n2 1 5 1\n1 2 5 -1\n", "line 4 .* one triangle"),
        ("coordinate real skew-symmetric", "2 2 2\n2 1 5\n2 2 1\n", "line 4 .* is zero"),
        ("array complex hermitian", "2 2\n1 0\n2 1\n3 1\n", "line 5 .* is real"),
        (REAL, "9 9 1000000000000\n1 1 5\n", "1 of the 1,000,000,000,000"),
        (REAL, "2000000000 2 1\n1 1 5\n", "claims a size of 2,000,000,000"),
        ("array real general", "1000000 1000000\n1\n", "1 of the 1,000,000,000,000"),
    ],
)
def test_a_body_must_match_its_header(read, kind, body, message):
    with pytest.raises(ProblemError, match=message):
        read(kind, body)


@pytest.mark.parametrize(
    ("kind", "body", "matrix"),
    [
        ("coordinate real symmetric", "2 2 2\n1 1 4\n1 2 5\n", [[4, 5], [5, 0]]),
        ("coordinate real skew-symmetric", "2 2 2\n1 1 0\n2 1 5\n", [[0, -5], [5, 0]]),
        ("array real skew-symmetric", "3 3\n1\n2\n3\n", [[0, -1, -2], [1, 0, -3], [2, 3, 0]]),
        ("array complex hermitian", "2 2\n1 0\n2 1\n3 0\n", [[1, 2 - 1j], [2 + 1j, 3]]),
        ("array integer general", "2 3\n1\n2\n3\n4\n5.0\n6e1\n", [[1, 3, 5], [2, 4, 60]]),
        (REAL, "1 2 2\n1 1 4\n1 1 5\n", [[9, 0]]),
        (REAL, "1 2 0", [[0, 0]]),
    ],
)
def test_layouts(read, kind, body, matrix):
    assert read(kind, body) == matrix


def test_a_long_file_is_checked_to_its_end(tmp_path):
    matrix = sp.random_array((300, 200), density=0.4, rng=np.random.default_rng(0))
    scipy.io.mmwrite(tmp_path / "a.mtx", matrix)
    lines = (tmp_path / "a.mtx").read_bytes().replace(b"E", b"D").splitlines(keepends=True)
    (tmp_path / "a.MTX.BZ2").write_bytes(bz2.compress(b"".join(lines)))
    assert (read_array(tmp_path / "a.MTX.BZ2") != matrix).nnz == 0
    lines[20_000] = b"1 1 0,5\n"
    (tmp_path / "a.mtx").write_bytes(b"".join(lines))
    with pytest.raises(ProblemError, match=r"line 20001 .* decimal points"):
        read_array(tmp_path / "a.mtx")
