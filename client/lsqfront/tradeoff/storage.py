"""A front on disk: a NumPy .npz archive with no pickles.

`version` is the format's number and `swept` the swept terms. `problem` and each `point_N` are
messages of the gRPC contract, whose arrays are the entries `array_N`. `preview_N` may be absent.
"""

from __future__ import annotations

import io
import zipfile
from typing import Any, BinaryIO, NoReturn

import numpy as np

from lsqfront import wire
from lsqfront.arrays import Array
from lsqfront.callback import Callback
from lsqfront.errors import ProblemError
from lsqfront.output import FilePath, atomic_path
from lsqfront.problem import Problem
from lsqfront.tradeoff.front import Front
from lsqfront.wire.schema import MESSAGES, is_beyond_first_release

VERSION = 2
"""It adds losses and limits, which a reader of format 1 would drop. Without them a file is of 1."""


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
    version = VERSION if is_beyond_first_release(front.problem) else 1
    entries: dict[str, Any] = {"version": version, "swept": np.array(front.swept)}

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
    with open(path, "rb") as file:
        try:
            with _intact_archive(file if file.seekable() else io.BytesIO(file.read())) as archive:
                return _read(archive)
        except Exception as error:  # zipfile, NumPy and protobuf share no base class.
            raise ProblemError(f"Cannot read {path} as a saved front: {error}") from error


def _intact_archive(file: BinaryIO) -> Any:
    """Checks every entry first: NumPy may stop short of a checksum, and a preview may be absent."""
    start = file.read(2)
    if start != b"PK" and not zipfile.is_zipfile(file):
        raise ProblemError("it is not a .npz archive." if start else "it is empty.")
    try:
        archive: Any = np.lib.npyio.NpzFile(file, allow_pickle=False)
        is_intact = _lists_all(archive.zip, file) and archive.zip.testzip() is None
    except Exception as error:
        raise ProblemError("it is cut short or damaged.") from error
    if not is_intact:
        raise ProblemError("it is damaged.")
    return archive


def _lists_all(archive: zipfile.ZipFile, file: BinaryIO) -> bool:
    """No checksum guards the list of entries, where damage can hide one or make it empty."""
    file.seek(archive.start_dir)
    end = file.read()
    count = int.from_bytes(end[end.rindex(b"PK\5\6") + 10 :][:2], "little")
    filled = [entry for entry in archive.infolist() if entry.file_size and entry.compress_size]
    names, places = {e.filename for e in filled}, {e.header_offset for e in filled}
    # The archive's last record counts no further than 0xFFFF.
    return len(names) == len(places) and count == min(len(names), 0xFFFF)


def _read(archive: Any) -> Front:
    if "version" in archive and (version := int(archive["version"])) > VERSION:
        raise ProblemError(f"its format, {version}, is newer than {VERSION}; upgrade lsqfront.")
    for name in ("version", "kind", "problem", "swept", "count"):
        if name not in archive:
            raise ProblemError(f"it is an archive of something else, with no {name!r}.")
    decoder = wire.Decoder(archive.__getitem__, _FunctionLeftBehind)

    def unpacked(name: str, kind: str) -> Any:
        message = MESSAGES[kind].FromString(archive[name].tobytes())
        size = message.ByteSize()
        message.DiscardUnknownFields()
        # A point may lose a newer remark about it, but a problem would become another.
        if name == "problem" and message.ByteSize() < size:
            raise ProblemError("its problem has parts from a newer version; upgrade lsqfront.")
        return decoder.read(message)

    count, names = int(archive["count"]), set(archive.files)
    points = tuple(unpacked(f"point_{index}", "Solution") for index in range(count))
    previews = (f"preview_{index}" for index in range(count))
    return Front(
        unpacked("problem", str(archive["kind"])),
        tuple(archive["swept"].tolist()),
        points,
        tuple(archive[name] if name in names else None for name in previews),
    )
