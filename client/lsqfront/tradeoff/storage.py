"""A front on disk: a NumPy .npz archive with no pickles.

`version` is the format's number and `swept` the swept terms. `problem` and each `point_N` are
messages of the gRPC contract, whose arrays are the entries `array_N`. `preview_N` may be absent.
"""

from __future__ import annotations

import zipfile
from typing import Any, NoReturn

import numpy as np
from google.protobuf.message import DecodeError

from lsqfront import wire
from lsqfront.arrays import Array
from lsqfront.callback import Callback
from lsqfront.errors import ProblemError
from lsqfront.output import atomic_path
from lsqfront.problem import Problem
from lsqfront.tradeoff.front import FilePath, Front
from lsqfront.wire.schema import MESSAGES

VERSION = 1


class _FunctionLeftBehind(Callback):
    """Stands for a residual that was Python code, which a file never holds."""

    def __init__(self, has_jacobian: bool) -> None:
        self._has_jacobian = has_jacobian

    @property
    def has_jacobian(self) -> bool:
        return self._has_jacobian

    def residuals(self, points: Array) -> NoReturn:
        raise ProblemError("A saved front holds no Python function; state the problem again.")

    def jacobian(self, x: Array) -> NoReturn:
        self.residuals(x)


def save_front(front: Front, path: FilePath) -> None:
    entries: dict[str, Any] = {"version": VERSION, "swept": np.array(front.swept)}

    def store(array: Array) -> str | None:
        if array.nbytes <= 1 << 16:
            return None
        name = f"array_{len(entries)}"
        entries[name] = array
        return name

    def packed(value: Any) -> Array:
        return np.frombuffer(wire.encode(value, store).SerializeToString(), np.uint8)

    entries["kind"] = "Problem" if isinstance(front.problem, Problem) else "NonlinearProblem"
    entries["problem"] = packed(front.problem)
    entries["count"] = len(front.points)
    for index, (point, likeness) in enumerate(zip(front.points, front.previews, strict=True)):
        entries[f"point_{index}"] = packed(point)
        if likeness is not None:
            entries[f"preview_{index}"] = likeness
    with atomic_path(path) as scratch, scratch.open("wb") as file:
        np.savez(file, **entries)


def load_front(path: FilePath) -> Front:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return _read(archive)
    except (KeyError, ValueError, TypeError, EOFError, zipfile.BadZipFile, DecodeError) as error:
        raise ProblemError(f"Cannot read {path} as a saved front: {error}") from error


def _read(archive: Any) -> Front:
    if (version := int(archive["version"])) > VERSION:
        raise ProblemError(f"its format, {version}, is newer than {VERSION}; upgrade lsqfront.")
    decoder = wire.Decoder(archive.__getitem__, _FunctionLeftBehind)

    def unpacked(name: str, kind: str) -> Any:
        return decoder.read(MESSAGES[kind].FromString(archive[name].tobytes()))

    count, names = int(archive["count"]), set(archive.files)
    points = tuple(unpacked(f"point_{index}", "Solution") for index in range(count))
    previews = (f"preview_{index}" for index in range(count))
    return Front(
        unpacked("problem", str(archive["kind"])),
        tuple(archive["swept"].tolist()),
        points,
        tuple(archive[name] if name in names else None for name in previews),
    )
