"""Mutated requests, taken through the checks of the front end and the decoder of a worker."""

from __future__ import annotations

import math
from collections.abc import Iterator
from random import Random
from typing import Any

import numpy as np
import scipy.sparse as sp
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

import lsqfront as lf
from lsqfront import ops
from lsqfront.callback import PythonCallback
from lsqfront.requests import Axis, ChooseRequest, SolveRequest, SweepRequest
from lsqfront.wire import Decoder, Encoder
from lsqfront.wire.schema import MESSAGES
from lsqfront_server.service.inspection import Inspection, points, unknowns
from lsqfront_server.service.limits import Limits
from stress.fuzz import JOB_BYTES

LIMITS = Limits(unknowns=200_000_000, memory_bytes=JOB_BYTES, cache_bytes=0)

_FUNCTION = PythonCallback(np.sin, None, {}, (4,), {})
_COUNTS = [*range(8), 33, 1000, 10**5, 10**6, 10**8, 2**31, 2**32, 10**12, 2**63, 2**64 - 1]
_NUMBERS = [0, -0.0, 1, -1, 0.5, 2, 3, 5e-324, 1e-200, 1e9, 1e18, 1e200, 1.7e308, -1.7e308]
_WORDS = ["", "fit", "size", "a", "y", "wrap", "input", "state", "huber", "sampled", "lsqr", "é\0"]
_SCALARS: dict[int, list[Any]] = {
    FieldDescriptor.TYPE_UINT64: _COUNTS,
    FieldDescriptor.TYPE_DOUBLE: [*_NUMBERS, math.inf, -math.inf, math.nan],
    FieldDescriptor.TYPE_STRING: _WORDS,
    FieldDescriptor.TYPE_BOOL: [False, True],
    FieldDescriptor.TYPE_ENUM: list(range(8)),
    FieldDescriptor.TYPE_BYTES: [fill * n for fill in (b"\0", b"\xff") for n in (1, 4, 8, 16, 32)],
}


def _valid_requests() -> Iterator[Any]:
    line = np.arange(1.0, 5.0)
    square = line.reshape(2, 2)
    operators = [
        square.reshape(1, 4) * 1j,
        sp.eye_array(4),
        -2 * ops.Diagonal(line) @ ops.Identity(4),
        ops.Stack((ops.Identity(4), ops.GridDifferences((2, 2), diagonals=True))),
        ops.Differences(4, 2, line),
        ops.Convolution((2, 2), square, "wrap"),
        ops.Rays((2, 2), np.zeros((1, 2)), np.ones((1, 2))),
        ops.Channels(ops.Identity(2), 2),
        ops.Lags(line, 4),
        ops.Dynamics(np.eye(1), np.eye(1), 2),
        ops.Outputs(np.eye(1), 2, (1,), 1, times=np.array([0, 2])),
    ]
    for operator in operators:
        yield SolveRequest(lf.Problem({"fit": lf.Term(operator)}))
    plain = lf.Problem({"fit": lf.Term(ops.Identity(4), line), "size": lf.Term(ops.Identity(4))})
    yield SolveRequest(plain, {"size": 2}, lf.Options(tol=1e-5, x0=line, covariance=[(0, 1)]))
    yield SweepRequest(plain, (Axis("size", [0, 1]),), {"fit": 2}, delivered=[[0.0]])
    for rule in (lf.Auto(0.1), lf.Knee(), lf.GCV(), lf.Discrepancy(0.1), lf.Budget("size", 1)):
        yield ChooseRequest(plain, "size", rule)
    terms = {"fit": lf.Term(ops.Identity(4), line, row_weights=line)}
    constraints = {"sum": lf.Equality(np.ones((1, 4)), [1])}
    yield SolveRequest(lf.Problem(terms, constraints, (0, line), (2, 2), {"a": lf.Block(1, (2,))}))
    limits = {
        "band": lf.Inequality(ops.Differences(4), -1, line[1:]),
        "pairs": lf.NormLimit(ops.Identity(4), 3, line, groups=2),
        "labelled": lf.NormLimit(ops.Identity(4), [4, 5], groups=[0, 1, 1, 0]),
    }
    yield SolveRequest(lf.Problem(terms, limits))
    losses = {
        "robust": lf.Term(ops.Identity(4), line, loss="huber", loss_scale=0.5),
        "pairs": lf.Term(ops.Identity(4), row_weights=[1, 1, 2, 0], loss="l1", groups=2),
        "peak": lf.Term(ops.Differences(4), loss="max", groups=[0, 1, 0]),
    }
    yield SolveRequest(lf.Problem(losses))
    data = {"y": line, "M": ops.Identity(4)}
    yield SolveRequest(lf.NonlinearProblem("M @ a - y", {"a": line}, data=data, region=(0, 9)))
    yield SolveRequest(lf.NonlinearProblem(np.sin, line, sparsity=sp.eye_array(4), bounds=(0, 9)))


def _parts(message: Any) -> list[Any]:
    """A message and every message within it."""
    parts = [message]
    for part in parts:
        for field, value in part.ListFields():
            if field.message_type and not field.message_type.GetOptions().map_entry:
                parts.extend(value if field.is_repeated else [value])
    return parts


class Requests:
    """Changes a few fields of a valid request, and one time in five its bytes too."""

    def __init__(self) -> None:
        self._valid = []
        self._spares: dict[str, list[Any]] = {}
        for request in _valid_requests():
            for plain in (False, True):
                message = MESSAGES[type(request).__name__]()
                Encoder(plain=plain).write(message, request)
                message.delivery.raw_bytes = not plain
                self._valid.append(message)
                for part in _parts(message):
                    self._spares.setdefault(type(part).__name__, []).append(part)

    def mutated(self, random: Random) -> tuple[str, bytes]:
        valid = random.choice(self._valid)
        message = type(valid)()
        message.CopyFrom(valid)
        for part in random.choices(_parts(message), k=random.randint(1, 3)):
            if part.DESCRIPTOR.fields:
                self._change(part, random.choice(part.DESCRIPTOR.fields), random)
        data = bytearray(message.SerializeToString(deterministic=True))
        if data and random.random() < 0.2:
            place = random.randrange(len(data))
            data[place : place + random.choice((1, 1, 1, 0, 8))] = random.randbytes(1)
        return type(message).__name__, bytes(data)

    def feed(self, given: tuple[str, bytes]) -> bool:
        try:
            message = MESSAGES[given[0]].FromString(given[1])
        except DecodeError:
            return False
        stored = dict.fromkeys(Inspection.of(message, LIMITS).handles, np.zeros(32, np.uint8))
        told = unknowns(message, stored), points(message, stored)
        request = Decoder(stored.__getitem__, lambda _: _FUNCTION, LIMITS.inspect).read(message)
        if told != (found := (request.problem.size, getattr(request, "count", 1))):
            raise AssertionError(f"The front end sized it as {told}, not {found}.")
        return True

    def _change(self, part: Any, field: Any, random: Random) -> None:
        value = getattr(part, field.name)
        if random.random() < 0.1:
            part.ClearField(field.name)
        elif field.message_type is None:
            scalar = random.choice(_SCALARS[field.type])
            if not field.is_repeated:
                setattr(part, field.name, scalar)
            elif value and random.random() < 0.7:
                value[random.randrange(len(value))] = scalar
            else:
                value.append(scalar)
        elif field.message_type.GetOptions().map_entry:
            value[random.choice(_WORDS)] = random.choice(_SCALARS[FieldDescriptor.TYPE_DOUBLE])
        else:
            spare = random.choice(self._spares[field.message_type.name])
            (value.add() if field.is_repeated else value).CopyFrom(spare)
