"""Structs and groups, in .mat files old and new and in HDF5."""

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

from lsqfront import ProblemError
from lsqfront.files.matrices import read_array

A = np.array([[1.0, 0], [1, 1], [1, 2.5]])
EYE = np.eye(2)


def save_v73(path, variables):
    """As MATLAB lays them out: column by column, behind a header of 512 bytes."""

    def stored(values):
        if np.iscomplexobj(values):
            return np.rec.fromarrays([values.real, values.imag], names="real,imag")
        return values.astype(np.uint8) if values.dtype == bool else values

    def put(group, name, value):
        if isinstance(value, dict):
            kind, item = "struct", group.create_group(name)
            for field in value.items():
                put(item, *field)
        elif isinstance(value, str):
            kind, item = "char", group.create_dataset(name, data=np.uint16([[*value.encode()]]).T)
        elif sp.issparse(value):
            kind, item = "double", group.create_group(name)
            item.attrs["MATLAB_sparse"], item["jc"] = np.uint64(value.shape[0]), value.indptr
            if value.nnz:
                item["data"], item["ir"] = stored(value.data), np.uint64(value.indices)
        elif np.size(value) == 0:
            kind, item = "double", group.create_dataset(name, data=np.uint64([0, 0]))
            item.attrs["MATLAB_empty"] = np.uint8(1)
        else:
            value = np.atleast_2d(value)
            kind = "logical" if value.dtype == bool else "double"
            item = group.create_dataset(name, data=stored(value.T))
        item.attrs["MATLAB_class"] = np.bytes_(kind)

    with h5py.File(path, "w", userblock_size=512) as file:
        for variable in {**variables, "#refs#": {"a": [1.0]}}.items():
            put(file, *variable)
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


def save_hdf5(path, variables, prefix=""):
    for name, value in variables.items():
        if isinstance(value, dict):
            save_hdf5(path, value, f"{prefix}{name}/")
        else:
            with h5py.File(path, "a") as file:
                file[prefix + name] = value


@pytest.fixture(params=[scipy.io.savemat, save_v73, save_hdf5])
def saved(request, run):
    """Saves the variables, and gives a function that puts the file's name into a line."""
    name, separator = ("f.h5", "/") if request.param is save_hdf5 else ("f.mat", ".")

    def saved(**variables):
        request.param(name, variables)
        return lambda line: line.replace(".", separator).replace("FILE", name)

    return saved


@pytest.mark.parametrize("answer", ["local"], indirect=True)
def test_arrays_come_from_one_struct(saved, run, answer):
    spelt = saved(
        train={"A": EYE, "b": [1.0, 2], "lower": [0.0, 3], "C": [[1.0, 0]], "d": [7.0]},
        test={"A": 2 * EYE, "upper": [0.0, 0], "prior": {"A": 4 * EYE, "b": [4.0, 8]}},
    )
    for line, x in {
        "FILE:train.A": [1, 2],
        "FILE:train --lower FILE --constraint FILE FILE": [7, 3],
        "FILE:test.A FILE:train.b": [0.5, 1],
        "FILE:test.prior.A FILE": [1, 2],
        "FILE:train --term prior FILE:test.prior FILE": [1, 2],
    }.items():
        assert answer(spelt(f"solve {line}"))["x"] == pytest.approx(x)
    for line, message in {
        "FILE": "'A' could be any of",
        "FILE:A FILE:b": "'train.A'",
        "FILE:test.A": "no array 'b' beside 'test.A'",
        "FILE:test.A FILE:b": "no array 'b' beside 'test.A'",
        "FILE:train --upper FILE": "no array 'upper' beside 'train.A'",
    }.items():
        assert spelt(message) in run(spelt(f"solve {line}"), 2).stderr


@pytest.mark.parametrize("b", [{"b": [1.0, 2]}, {"two": {"b": [1.0, 2]}}])
def test_a_lone_a_and_a_lone_b_are_no_pair(saved, run, b):
    spelt = saved(one={"A": EYE}, **b)
    assert "no array 'b' beside" in run(spelt("solve FILE"), 2).stderr


def test_text_and_empty_arrays_are_passed_over(saved, run):
    spelt = saved(title="abc", none=np.zeros((0, 0)), deep={"er": {"M": A}})
    assert "SOLVED" in run(spelt("solve FILE 1 --term again FILE 2")).stdout
    assert "name the TARGET" in run(spelt("solve FILE"), 2).stderr


@pytest.mark.parametrize("save", [scipy.io.savemat, save_v73])
def test_kinds_of_matlab_array(tmp_path, save):
    dense = {"real": A, "complex": A + 1j * A[::-1], "logical": A > 0, "zero": 0 * A}
    save(tmp_path / "f.mat", {"s": {name: sp.csc_array(M) for name, M in dense.items()}} | dense)
    for name, matrix in dense.items():
        np.testing.assert_array_equal(read_array(tmp_path / "f.mat", name), matrix)
        np.testing.assert_array_equal(read_array(tmp_path / "f.mat", f"s.{name}").toarray(), matrix)


@pytest.fixture
def file(tmp_path):
    with h5py.File(tmp_path / "f.h5", "w") as file:
        yield file


@pytest.fixture
def read(file, tmp_path):
    def read(part=None):
        file.close()
        return read_array(tmp_path / "f.h5", part)

    return read


def test_packed_values_and_fill_values(file, read):
    file["t"] = np.int16([10, -999, 30, -1])
    file["t"].attrs.update(scale_factor=[0.5], add_offset=100, _FillValue=-999, missing_value=-1)
    file["single"] = np.float32([1, 1e20])
    file["single"].attrs["missing_value"] = 1e20
    file["alias"] = h5py.SoftLink("/t")
    np.testing.assert_array_equal(read("/alias"), [105, np.nan, 115, np.nan])
    np.testing.assert_array_equal(read("single"), [1, np.nan])


@pytest.mark.parametrize(
    ("build", "notes"),
    [
        (sp.csr_array, {"encoding-type": "csr_matrix", "shape": A.shape}),
        (sp.csc_array, {"h5sparse_format": "csc", "h5sparse_shape": A.shape}),
    ],
)
def test_sparse_groups(file, read, build, notes):
    for name in ("data", "indices", "indptr"):
        file[f"X/{name}"] = getattr(build(A), name)
    file["X"].attrs.update(notes)
    np.testing.assert_array_equal(read().toarray(), A)


def test_indices_out_of_range_are_refused(tmp_path):
    parts = {"data": [1.0], "indices": [10**6], "indptr": [0, 1]}
    np.savez(tmp_path / "a.npz", format="csr", shape=(1, 2), **parts)
    with pytest.raises(ProblemError, match=r"a\.npz.*ind"):
        read_array(tmp_path / "a.npz")


@pytest.mark.parametrize("name", [None, "A", "soft", "raw", "virtual"])
def test_other_files_are_not_followed(file, read, tmp_path, name):
    save_hdf5(other := str(tmp_path / "other.h5"), {"A": A})
    file["A"], file["soft"] = h5py.ExternalLink(other, "A"), h5py.SoftLink("/A")
    file.create_dataset("raw", (2,), "f8", external=[(other, 0, 16)])
    layout = h5py.VirtualLayout(A.shape, "f8")
    layout[:] = h5py.VirtualSource(other, "A", A.shape)
    file.create_virtual_dataset("virtual", layout)
    with pytest.raises(ProblemError, match="kept in another file"):
        read(name)


def test_a_huge_empty_dataset_is_refused_only_when_it_is_picked(file, read):
    file.create_dataset("huge", (10**6, 10**6), "f8", chunks=(100, 100))
    file["A"] = A
    np.testing.assert_array_equal(read(), A)
    with pytest.raises(ProblemError, match="claims the shape"):
        read("huge")


@pytest.mark.parametrize("answer", ["local"], indirect=True)
def test_codes_for_gaps(saved, run, answer):
    spelt = saved(A=A, b=[1.0, -9999, 2], M=np.where(A == 2.5, -1, A), upper=[9.0, 1e20])
    np.save("b.npy", [1.0, -9999, 2])
    sp.save_npz("A.npz", sp.csr_array(np.where(A == 2.5, -9999, A)))
    for line, message in {
        spelt("FILE"): "--missing -9999",
        spelt("FILE") + " b.npy --missing -9999": "b.npy, entry (2): -9999 is a gap",
        spelt("FILE:M 1 --missing -1"): "entry (3, 2): -1 is a gap",
        "A.npz 1 --missing -9999": "entry (3, 2): -9999 is a gap",
    }.items():
        assert message in run(f"solve {line}", 2).stderr
    x = np.linalg.lstsq(A, [1, -9999, 2])[0]
    assert answer(spelt("solve FILE --missing none"))["x"] == pytest.approx(x)
    assert answer(spelt("solve FILE 1 --upper FILE"))["x"] == pytest.approx([1, 0], abs=1e-6)
    assert answer("solve A.npz 1")["status"] == "SOLVED"


@pytest.mark.parametrize(("fill", "unwritten"), [(-9999, np.nan), (0, 0), (1, 1)])
def test_what_was_never_written(file, read, fill, unwritten):
    file.create_dataset("A", (3,), "f8", fillvalue=fill)[:2] = 5
    np.testing.assert_array_equal(read(), [5, 5, unwritten])


def test_matlabs_and_octaves_arrays_under_another_name(tmp_path):
    save_v73(path := tmp_path / "f.h5", {"A": A, "S": sp.csc_array(A), "title": "abc"})
    with h5py.File(path, "a") as file:
        file["M/value"] = A.T
        file["M"].attrs["OCTAVE_NEW_FORMAT"] = 1
    for found in (read_array(path), read_array(path, "S").toarray(), read_array(path, "M/value")):
        np.testing.assert_array_equal(found, A)


def test_a_mat_file_of_text(run):
    np.savetxt("A.mat", A)
    assert "it is text" in run("solve A.mat 1", 2).stderr
