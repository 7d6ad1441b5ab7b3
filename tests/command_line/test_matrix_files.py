import gzip

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

from lsqfront import ProblemError
from lsqfront.files.matrices import WRITABLE, read_array, write_array

A = np.array([[1.0, 0], [1, 1], [1, 2.5]])


def dense(matrix):
    return matrix.toarray() if sp.issparse(matrix) else matrix


@pytest.mark.parametrize("suffix", WRITABLE)
def test_what_is_written_reads_back(tmp_path, suffix):
    write_array(tmp_path / f"x{suffix}", A / 4)
    np.testing.assert_array_equal(dense(read_array(tmp_path / f"x{suffix}")), A / 4)


def test_complex_numbers_take_two_columns_of_a_table(tmp_path):
    write_array(tmp_path / "x.csv", np.array([1 + 2j, 3 - 4j]))
    assert (tmp_path / "x.csv").read_text().splitlines() == [
        "x real,x imaginary",
        "1.0,2.0",
        "3.0,-4.0",
    ]


def test_gzipped_matrix_market(tmp_path):
    text = b"%%MatrixMarket matrix coordinate real symmetric\n2 2 2\n1 1 4\n2 1 -1\n"
    (tmp_path / "a.mtx.gz").write_bytes(gzip.compress(text))
    assert dense(read_array(tmp_path / "a.mtx.gz")).tolist() == [[4, -1], [-1, 0]]


def test_archives(tmp_path):
    sp.save_npz(tmp_path / "sparse.npz", sp.csr_array(A))
    np.savez(tmp_path / "two.npz", left=A, right=A[0])
    scipy.io.savemat(tmp_path / "struct.mat", {"Problem": {"name": "p", "A": sp.csc_array(A)}})
    for name, part in [("sparse.npz", None), ("two.npz", "left"), ("struct.mat", None)]:
        np.testing.assert_array_equal(dense(read_array(tmp_path / name, part)), A)
    with pytest.raises(ProblemError, match="only 'left', 'right'"):
        read_array(tmp_path / "two.npz")


def test_pickles_are_not_loaded(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}], dtype=object))
    with pytest.raises(ProblemError, match="allow_pickle"):
        read_array(tmp_path / "objects.npy")


@pytest.mark.parametrize(
    "name", ["a.mtx", "a.mtx.gz", "a.npy", "a.npz", "a.mat", "a.xlsx", "a.xyz"]
)
def test_a_damaged_file_is_named(tmp_path, name):
    (tmp_path / name).write_text("not a matrix")
    with pytest.raises(ProblemError, match=name):
        read_array(tmp_path / name)


def test_an_unnamed_index_column_is_not_taken_for_data(tmp_path):
    (tmp_path / "a.csv").write_text(",u,v\n0,1,2\n1,3,4\n")
    with pytest.raises(ProblemError, match="first column has no name"):
        read_array(tmp_path / "a.csv")
    assert read_array(tmp_path / "a.csv", "v,u").tolist() == [[2, 1], [4, 3]]


def test_every_spelling_of_matrix_market(data):
    read = {path.stem: dense(read_array(path)) for path in (data / "matrix_market").glob("*.mtx")}
    pairs = [(name, f"{name}_general") for name in read if f"{name}_general" in read]
    pairs += [(name, "nist_ex1") for name in read if "nist_ex1_" in name]
    assert (len(read), len(pairs)) == (18, 8)
    for name, twin in pairs:
        np.testing.assert_array_equal(read[name], read[twin])


def test_suitesparse_structs(data):
    path = data / "rank_deficient" / "Maragal_2.mat"
    assert read_array(path).shape == (555, 350)
    assert read_array(path, usual="b").shape == (555, 1)
