"""What writing does to a file's access, and what it says when it cannot write."""

import errno
import os
import resource
import stat
import struct
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import lsqfront as lf
from lsqfront.cli.pictures import draw_fit
from lsqfront.files import images, matrices
from lsqfront.output import atomic_path

FRONT = lf.load(Path(__file__).parents[1] / "front_format_1.npz")
X = np.random.default_rng(0).integers(0, 255, (12, 12), np.uint8)
WRITERS = {
    "front.npz": FRONT.save,
    "front.csv": FRONT.to_csv,
    "front.html": FRONT.report,
    "front.png": FRONT.plot,
    "front.pdf": FRONT.plot,
    "front.jpg": FRONT.plot,
    "fit.svg": lambda path: draw_fit(path, X[0], X[1], X[2], "x", "y"),
    **{f"x{end}": lambda path: matrices.write_array(path, X / 7) for end in matrices.WRITABLE},
    **{
        f"image{end}": lambda path: images.write_image(path, X, images.Picture(X))
        for end in (".png", ".tif", ".jpg", ".npy")
    },
}
USER, OTHER = 54321, 54322
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")

UNPRIVILEGED = f"""
import os, sys
from lsqfront.cli.app import app
from lsqfront.output import atomic_path
if os.geteuid() == 0:
    os.setgroups([{OTHER}]), os.setgid({USER}), os.setuid({USER})
if sys.argv[1] != "write":
    app()
try:
    with atomic_path(sys.argv[2]) as draft:
        draft.write_text(sys.argv[3])
except OSError as error:
    sys.exit(str(error))
"""


def unprivileged(folder, *arguments, **options):
    command = [sys.executable, "-c", UNPRIVILEGED, *arguments]
    return subprocess.run(command, cwd=folder, stderr=subprocess.PIPE, text=True, **options)


@pytest.fixture
def folder():
    """Unlike pytest's own, one that any user can reach and write to."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o777)
        yield Path(name).resolve()


def old_file(path, mode):
    path.write_text("old")
    path.chmod(mode)
    return path


def write(path, text="new"):
    with atomic_path(path) as draft:
        draft.write_text(text)


def access(path):
    facts = path.stat()
    return facts.st_uid, facts.st_gid, stat.S_IMODE(facts.st_mode)


@pytest.mark.parametrize("name", WRITERS)
def test_every_writer_keeps_the_mode(tmp_path, name):
    for mode in (0o600, 0o666):
        path = old_file(tmp_path / name, mode)
        os.utime(path, (0, 0))
        WRITERS[name](path)
        assert access(path)[2] == mode
        assert path.stat().st_size > 3 and path.stat().st_mtime > 0
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize("name", WRITERS)
def test_every_writer_notices_that_its_last_bytes_did_not_fit(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    # Not just one short, since a date in a file may change its compressed size.
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) - 20, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            WRITERS[name](path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert str(caught.value) == f"Cannot write {path}: File too large."
    assert path.read_bytes() == before
    assert os.listdir(tmp_path) == [name]


def test_a_new_file_follows_the_umask_and_its_draft_is_private(tmp_path):
    with atomic_path(tmp_path / "new") as draft:
        draft.write_text("secret")
        assert access(draft.parent)[2] & 0o077 == 0
    (tmp_path / "plain").touch()
    assert access(tmp_path / "new") == access(tmp_path / "plain")


@as_root
def test_root_keeps_the_owner_and_group(tmp_path):
    os.chown(path := old_file(tmp_path / "x", 0o440), USER, OTHER)
    write(path)
    assert (access(path), path.read_text()) == ((USER, OTHER, 0o440), "new")


@as_root
@pytest.mark.parametrize(
    ("kept", "text"),
    [
        ((USER, OTHER, 0o640), "new"),
        ((USER, 0, 0o640), "n"),
        ((OTHER, OTHER, 0o660), "much longer"),
        ((OTHER, OTHER, 0o620), "new"),
    ],
)
def test_a_user_keeps_an_owner_and_group_that_are_not_theirs(folder, kept, text):
    folder.chmod(0o1777)
    os.chown(path := old_file(folder / "x", kept[2]), *kept[:2])
    assert unprivileged(folder, "write", "x", text).stderr == ""
    assert (access(path), path.read_text(), os.listdir(folder)) == (kept, text, ["x"])


@pytest.mark.parametrize("kind", ["access", "default"])
def test_an_access_list_is_neither_lost_nor_gained(tmp_path, kind):
    path = old_file(tmp_path / "x", 0o640)
    entries = [(1, 7, -1), (2, 4, OTHER), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    listed = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path if kind == "access" else tmp_path, f"system.posix_acl_{kind}", listed)
    except (AttributeError, OSError):
        pytest.skip("this file system has no access lists")
    before = access(path), {name: os.getxattr(path, name) for name in os.listxattr(path)}
    write(path)
    assert (access(path), {name: os.getxattr(path, name) for name in os.listxattr(path)}) == before
    assert path.read_text() == "new"


def test_a_link_is_followed_and_its_own_name_gives_the_format(tmp_path):
    (link := tmp_path / "curve.svg").symlink_to("kept.bin")
    write(link)
    (tmp_path / "kept.bin").chmod(0o600)
    FRONT.plot(link)
    assert link.is_symlink() and access(link)[2] == 0o600
    assert "<svg" in (tmp_path / "kept.bin").read_text()


def test_a_named_pipe_is_written_to_and_read_from(tmp_path):
    os.mkfifo(pipe := tmp_path / "front.npz")
    with ThreadPoolExecutor() as pool:
        loaded = pool.submit(lf.load, pipe)
        FRONT.save(pipe)
    assert loaded.result().table() == FRONT.table()
    assert pipe.is_fifo()


def test_standard_output_keeps_its_order_in_a_pipe_or_a_file(tmp_path):
    script = "import lsqfront as lf, sys; print(1); lf.load(sys.argv[1]).to_csv('/dev/stdout')"
    FRONT.save(tmp_path / "front.npz")
    FRONT.to_csv(tmp_path / "front.csv")
    expected = b"1\n" + (tmp_path / "front.csv").read_bytes() + b"2\n"
    command = [sys.executable, "-c", f"{script}; print(2)", tmp_path / "front.npz"]
    assert subprocess.check_output(command) == expected
    with (tmp_path / "log").open("wb") as log:
        subprocess.run(command, stdout=log, check=True)
    assert (tmp_path / "log").read_bytes() == expected


@pytest.mark.parametrize(
    ("name", "code", "cause"),
    [
        ("folder", errno.EISDIR, "Is a directory"),
        ("absent/x", errno.ENOENT, "does not exist"),
        ("file/x", errno.ENOTDIR, "Not a directory"),
        ("loop", errno.ELOOP, "symbolic links"),
        ("x" * 300, errno.ENAMETOOLONG, "too long"),
    ],
)
def test_a_failure_names_the_path_and_the_cause(tmp_path, monkeypatch, name, code, cause):
    monkeypatch.chdir(tmp_path)
    Path("folder").mkdir()
    Path("file").touch()
    Path("loop").symlink_to("loop")
    with pytest.raises(OSError, match=f"^Cannot write {name}: .*{cause}") as caught:
        write(name)
    assert caught.value.errno == code
    assert sorted(os.listdir()) == ["file", "folder", "loop"]


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("write locked/x.csv new", "locked/x.csv"),
        ("write kept.csv new", "kept.csv"),
        ("solve empty.csv empty.csv -o kept.csv", "kept.csv"),
        ("solve empty.csv empty.csv -o hidden/x.csv", "hidden/x.csv"),
        ("sweep empty.csv empty.csv --save link.npz", "link.npz"),
        ("smooth empty.csv --report locked/x.html", "locked/x.html"),
        ("demo -o locked", "locked/image-curve.png"),
        ("demo -o locked/new", "locked/new"),
    ],
)
def test_a_protected_place_is_refused_before_any_work(folder, line, named):
    (folder / "locked").mkdir(0o555)
    (folder / "hidden").mkdir(0o000)
    (folder / "link.npz").symlink_to("locked/x.npz")
    (folder / "empty.csv").touch()
    kept = old_file(folder / "kept.csv", 0o444)
    result = unprivileged(folder, *line.split())
    assert result.returncode and f"Cannot write {named}: Permission denied" in result.stderr
    assert ".lsqfront-" not in result.stderr
    assert kept.read_text() == "old"


def test_a_command_sees_that_nothing_fits_before_any_work(folder):
    def no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    (folder / "empty.csv").touch()
    result = unprivileged(folder, "smooth", "empty.csv", "-o", "x.csv", preexec_fn=no_room)
    assert "Cannot write x.csv: File too large" in result.stderr
