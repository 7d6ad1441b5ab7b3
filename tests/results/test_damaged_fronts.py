"""A saved front that has come to harm is refused by name, or else is still the same front."""

import io
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import lsqfront as lf
from lsqfront import wire

FORMAT_1 = Path(__file__).parents[1] / "front_format_1.npz"


def content(front):
    parts = (front.problem, *front.points)
    messages = [wire.encode(part).SerializeToString(deterministic=True) for part in parts]
    previews = [None if p is None else (p.shape, p.dtype, p.tobytes()) for p in front.previews]
    return front.swept, messages, previews


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """With entries too long for one read, which a checksum at their end would not guard."""
    problem = lf.models.restore_image(np.random.default_rng(0).random((100, 90)))
    path = tmp_path_factory.mktemp("saved") / "front.npz"
    with lf.local() as solver:
        solver.sweep(problem, "smooth", [1, 2]).front().save(path)
    return path


def test_no_changed_byte_gives_another_front(saved, tmp_path):
    whole, right = saved.read_bytes(), content(lf.load(saved))
    headers = (found.start() for found in re.finditer(b"PK[\1\3\5]|\x93NUMPY", whole))
    places = {at + k for at in headers for k in range(80)} | {*range(0, len(whole), 997)}
    path = tmp_path / "harmed.npz"
    path.write_bytes(whole)
    with path.open("r+b", buffering=0) as file:
        for place in sorted(places & {*range(len(whole))}):
            for change in (0x01, 0x08, 0xFF, 0):
                file.seek(place)
                file.write(bytes([whole[place] ^ change]))
                try:
                    assert not change or content(lf.load(path)) == right, (place, change)
                except lf.ProblemError as error:
                    assert re.search(r"harmed\.npz.*damaged", str(error)), (place, change)


def test_zeros_in_the_list_of_entries_give_no_other_front(saved, tmp_path):
    whole, right = saved.read_bytes(), content(lf.load(saved))
    for place in range(whole.index(b"PK\1\2"), len(whole)):
        (tmp_path / "harmed.npz").write_bytes(whole[:place] + bytes(8) + whole[place + 8 :])
        with suppress(lf.ProblemError):
            assert content(lf.load(tmp_path / "harmed.npz")) == right, place


def test_every_cut_is_named(tmp_path):
    whole = FORMAT_1.read_bytes()
    for size in range(2, len(whole), 7):
        (tmp_path / "cut.npz").write_bytes(whole[:size])
        with pytest.raises(lf.ProblemError, match=r"cut\.npz.*cut short"):
            lf.load(tmp_path / "cut.npz")


def archive(**changes):
    file = io.BytesIO()
    with np.load(FORMAT_1) as entries:
        changed = {name: change(entries[name]) for name, change in changes.items()}
        np.savez(file, **{k: v for k, v in (dict(entries) | changed).items() if v is not None})
    return file.getvalue()


UNKNOWN_FIELD = np.array([0xF8, 0x7F, 1], np.uint8)
OTHER_FILES = {
    "it is empty": b"",
    "not a .npz archive": b"weight,cost\n1,2\n",
    "something else": archive(problem=lambda _: None),
    "format, 3, is newer": archive(version=lambda _: 3, problem=lambda _: None),
    "parts from a newer version": archive(problem=lambda old: np.append(old, UNKNOWN_FIELD)),
    "point_3": archive(count=lambda _: 4),
}


@pytest.mark.parametrize("cause", OTHER_FILES)
def test_another_kind_of_file_is_named(tmp_path, cause):
    (tmp_path / "other.npz").write_bytes(OTHER_FILES[cause])
    with pytest.raises(lf.ProblemError, match=rf"other\.npz.*{cause}"):
        lf.load(tmp_path / "other.npz")
