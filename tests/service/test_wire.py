"""The contract and the codec, without a server."""

import dataclasses
import importlib
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from google.protobuf import descriptor_pb2, json_format, wrappers_pb2
from google.protobuf.message import DecodeError
from scipy.sparse.linalg import aslinearoperator

import lsqfront as lf
from lsqfront import ops, wire
from lsqfront.ops.base import Composition
from lsqfront.requests import Axis, ChooseRequest, SolveRequest, SweepRequest
from lsqfront.v1 import array_pb2, problem_pb2, service_pb2
from lsqfront.wire import chunks, schema

PROTO = Path(__file__).resolve().parents[2] / "proto"
needs_buf = pytest.mark.skipif(not shutil.which("buf"), reason="buf is not installed")
GRID = np.arange(12.0).reshape(3, 4)


def assert_same(left, right):
    if dataclasses.is_dataclass(left):
        assert type(left) is type(right)
        for field in dataclasses.fields(left):
            assert_same(getattr(left, field.name), getattr(right, field.name))
    elif isinstance(left, Mapping):
        assert list(left) == list(right)
        assert_same(tuple(left.values()), tuple(right.values()))
    elif isinstance(left, tuple):
        for pair in zip(left, right, strict=True):
            assert_same(*pair)
    elif sp.issparse(left):
        assert_same(left.toarray(), right.toarray())
    else:
        np.testing.assert_array_equal(left, right, strict=True)


def rich_problem():
    parts = [
        ops.GridDifferences((3, 4), diagonals=True),
        -2 * ops.Diagonal(GRID) @ ops.Identity(12),
        ops.Differences(12, 2, GRID.ravel() ** 2),
        ops.Convolution((3, 4), np.ones((1, 3)), "wrap"),
        ops.Rays((3, 4), [[0, 0]], [[2, 3]]),
        ops.Channels(ops.Identity(4), 3),
        ops.Lags(GRID.ravel(), 12),
    ]
    return lf.Problem(
        {
            "zeta": lf.Term(sp.eye_array(12), GRID.ravel(), 0.0, GRID.ravel() > 3),
            "alpha": lf.Term(ops.Stack(parts)),
        },
        {"sum": lf.Equality(np.ones((1, 12)), [1.0], multipliers=False)},
        bounds=(0, None),
        shape=(3, 4),
        blocks={"first": lf.Block(0), "rest": lf.Block(1, (11,))},
    )


def limited_problem():
    limits = {
        "ball": lf.NormLimit(ops.Identity(12), 5, centre=GRID),
        "pairs": lf.NormLimit(ops.Identity(12), np.arange(6), groups=2, multipliers=False),
        "band": lf.Inequality(ops.Differences(12), -1, np.arange(11)),
        "labelled": lf.NormLimit(GRID.T @ np.eye(3, 12), [1, np.inf], groups=list("abba")),
        "floor": lf.Inequality(sp.eye_array(12), GRID, multipliers=False),
    }
    return rich_problem().extended(constraints=limits)


def samples():
    problem = rich_problem()
    options = lf.Options(tol=1e-5, method="lsqr", x0=GRID, covariance=[(0, 1)], seed=3)
    return [
        problem,
        limited_problem(),
        lf.Problem({"complex": lf.Term([[1j, 2]], [[1, 2j]]), "empty": lf.Term(np.ones((0, 2)))}),
        lf.models.hovercraft([2, 5], [[1, 2], [3, 4]]),
        lf.NonlinearProblem(
            "b * (M @ a) - y", {"b": 1, "a": [1, 2]}, data={"y": 2, "M": sp.eye_array(2)}
        ),
        SolveRequest(problem, {"alpha": np.inf}, options),
        SweepRequest(problem, (Axis("alpha", [0, 1]),), solutions=False, delivered=[[0.0]]),
        ChooseRequest(problem, "zeta", lf.Knee()),
        ChooseRequest(problem, "zeta", lf.Auto(0.0, per_column=True)),
        ChooseRequest(problem, "zeta", lf.Budget("alpha", 0.0)),
        lf.Solution(None, lf.Status.LIMIT, {"b": 1.0, "a": 0.0}, {"b": np.nan}, np.inf, ""),
        lf.Solution(
            GRID,
            lf.Status.SOLVED,
            {},
            {},
            0.0,
            "dense",
            conflicts={"sum": np.array([0, 2])},
            rank=0,
            null_space=np.zeros((12, 0)),
            minima=(lf.Minimum(GRID, 0.0, 2),),
        ),
    ]


@pytest.mark.parametrize("storage", ["bytes", "numbers", "handles"])
def test_everything_survives_a_round_trip(storage):
    stored = {}

    def store(array):
        stored[str(len(stored))] = array.tobytes()
        return str(len(stored) - 1)

    for value in samples():
        message = schema.MESSAGES[type(value).__name__]()
        encoder = wire.Encoder(store if storage == "handles" else None, storage == "numbers")
        encoder.write(message, value)
        parsed = type(message).FromString(message.SerializeToString())
        assert_same(value, wire.decode(parsed, stored.__getitem__))


def test_every_field_and_operator_has_a_place_in_the_contract():
    for name, kind in schema.CLASSES.items():
        fields = {field.name for field in dataclasses.fields(kind)}
        client_only = {"jacobian"} if kind is lf.NonlinearProblem else set()
        assert {slot.attribute for slot in schema.slots(name)} == fields - client_only, name
    kinds = {*ops.Operator.__subclasses__(), *Composition.__subclasses__()} - {Composition}
    built_in = {kind for kind in kinds if "lsqfront." in kind.__module__}
    (operator,) = schema.slots("Operator")
    assert {schema.CLASSES[f.kind] for f in operator.fields.values()} == built_in - {ops.External}


@needs_buf
def test_the_committed_stubs_match_the_contract():
    command = ["buf", "build", "--exclude-source-info", "--as-file-descriptor-set", "-o", "-"]
    built = subprocess.run(command, cwd=PROTO, capture_output=True, check=True).stdout

    def without_json_names(node):
        if isinstance(node, dict):
            return {key: without_json_names(v) for key, v in node.items() if key != "jsonName"}
        return [without_json_names(item) for item in node] if isinstance(node, list) else node

    files = descriptor_pb2.FileDescriptorSet.FromString(built).file
    assert len(files) == len(list(PROTO.rglob("*.proto")))
    for file in files:
        stub = importlib.import_module(file.name.replace(".proto", "_pb2").replace("/", "."))
        committed = descriptor_pb2.FileDescriptorProto.FromString(stub.DESCRIPTOR.serialized_pb)
        left, right = (without_json_names(json_format.MessageToDict(f)) for f in (file, committed))
        assert left == right, "run proto/generate.sh"


def test_a_name_serves_one_constraint_of_any_kind():
    message = wire.encode(limited_problem())
    message.norm_limits[0].name = "sum"
    with pytest.raises(lf.ProblemError, match="Constraint 'sum': The name is used twice"):
        wire.decode(message)


def test_code_is_refused_with_advice():
    problem = lf.Problem({"fit": lf.Term(2 * ops.as_operator(aslinearoperator(GRID)))})
    with pytest.raises(lf.ProblemError, match=r"Term 'fit'.*is code.*lf\.local\(\)"):
        wire.encode(problem)


@pytest.mark.parametrize(
    ("array", "complaint"),
    [
        ({"data": b"1234567"}, "cannot have 7 bytes"),
        ({"values": [1], "shape": [10**12]}, "holds 1 entries"),
        ({"shape": [0, 2**63]}, "holds 0 entries"),
        ({"values": [1], "shape": [1] * 100}, "holds 1 entries"),
        ({"values": [1], "data": bytes(8)}, "only one of"),
        ({"values": [0.5], "dtype": "DTYPE_INT32"}, "not of that type"),
        ({"values": [1], "dtype": "DTYPE_COMPLEX128"}, "cannot have 8 bytes"),
        ({"data": b"\x02", "dtype": "DTYPE_BOOL"}, "0 and 1"),
        ({"dtype": 99}, "unknown dtype"),
        ({"handle": "elsewhere"}, "was not given"),
    ],
)
def test_malformed_arrays_are_named(array, complaint):
    term = {"name": "fit", "a": {"identity": {"size": 1}}, "b": array}
    with pytest.raises(lf.ProblemError, match=f"Term 'fit'.*{complaint}"):
        wire.decode(problem_pb2.Problem(terms=[term]))


def test_chunks_are_ordinary_messages_that_reassemble():
    array = np.arange(300_000.0)
    assembler = chunks.Assembler()
    for message in chunks.serialized_chunks({"x": array}):
        assert len(message) < 2 << 20
        assembler.add(service_pb2.UploadRequest.FromString(message).chunk)
    np.testing.assert_array_equal(assembler.take()["x"].view(float), array)
    with pytest.raises(lf.ProblemError, match="out of order"):
        assembler.add(array_pb2.Chunk(handle="x", size=16, offset=8, data=bytes(8)))


def test_a_chunk_is_read_as_protobuf_reads_it():
    def message(**fields):
        return service_pb2.UploadRequest(chunk=fields).SerializeToString()

    whole = message(handle="é", size=1 << 40, offset=300, data=bytes(range(200)))
    unknown = wrappers_pb2.DoubleValue(value=1).SerializeToString()
    for serialized in (b"", whole, message(data=b"abc") + message(size=3) + unknown):
        chunk = service_pb2.UploadRequest.FromString(serialized).chunk
        assert chunks.parse_chunk(serialized) == (
            chunk.handle,
            chunk.size,
            chunk.offset,
            chunk.data,
        )
    for length in range(1, len(whole)):
        with pytest.raises(DecodeError):
            chunks.parse_chunk(whole[:length])
