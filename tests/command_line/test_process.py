"""The command as a real process."""

import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

from lsqfront.cli.progress import showing
from lsqfront.solution import Progress

ROOT = Path(__file__).resolve().parents[2]
COMMAND = [sys.executable, "-m", "lsqfront"]


@pytest.mark.parametrize("arguments", ["--help", "image --help", "solve A.csv b.csv"])
def test_small_jobs_load_no_heavy_library(run, arguments):
    command = [sys.executable, "-X", "importtime", "-m", "lsqfront", *arguments.split()]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "click" in loaded
    assert not loaded & {"numba", "matplotlib", "grpc", "pandas", "rich", "PIL"}


def test_a_terminal_shows_progress_and_ctrl_c_stops_cleanly(tmp_path):
    np.save(tmp_path / "in.npy", np.random.default_rng(0).random((400, 400)))
    screen, terminal = pty.openpty()
    with subprocess.Popen(
        [*COMMAND, "image", "in.npy", "--weights", "1:1e3:99999", "-o", "out.npy"],
        cwd=tmp_path,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        os.close(terminal)
        shown = b""
        while b"/99999" not in shown:
            shown += os.read(screen, 4096)
        process.send_signal(signal.SIGINT)
    os.close(screen)
    assert process.returncode == -signal.SIGINT
    assert shown.rfind(b"\x1b[?25h") > shown.rfind(b"\x1b[?25l"), "the cursor must be visible"
    assert [path.name for path in tmp_path.iterdir()] == ["in.npy"]


def test_progress_names_the_stage_and_its_iteration(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with showing("Sweeping", 3) as line:
        line.arrived("smooth = 10")
        line.on_progress(Progress("cg", 17))
    assert re.search(r"1/3.*smooth = 10 cg, iteration 17", capsys.readouterr().err)


def test_an_absent_server_is_named(run):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        assert address in run(f"solve A.csv b.csv --server {address}", code=1).stderr


@pytest.mark.parametrize("page", ["tables", "fitting", "matrix-files", "image-files"])
def test_the_manual_s_commands_run(tmp_path, page):
    manual = (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", manual, re.DOTALL):
        command = ["bash", "-ec"] if language == "sh" else [sys.executable, "-c"]
        subprocess.run([*command, block], cwd=tmp_path, env=os.environ | {"PATH": path}, check=True)
    assert all((tmp_path / name).exists() for name in re.findall(r" -o (\S+)", manual))


def test_the_container_s_health_check_follows_its_server(server_address):
    (check,) = re.findall(r"^HEALTHCHECK .* CMD (.*)", (ROOT / "Dockerfile").read_text(), re.M)
    program, *arguments = json.loads(check)
    command = [Path(sys.executable).with_name(program), *arguments]
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        for address, code in [(server_address, 0), (f"127.0.0.1:{reserved.getsockname()[1]}", 1)]:
            assert subprocess.call(command, env=os.environ | {"LSQFRONT_LISTEN": address}) == code


def test_the_two_packages_agree():
    full, client = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "client")
    )
    shared = {*client["dependencies"], *client["optional-dependencies"]["cli"]}
    assert shared <= set(full["dependencies"])


def test_kernels_compile_once_and_the_pause_is_explained(tmp_path):
    np.savetxt(tmp_path / "series.csv", np.sin(np.arange(50_000) / 100))

    def remarks(**environment):
        command = [*COMMAND, "smooth", "series.csv", "--weight", "10", "-o", "out.csv"]
        options = {"cwd": tmp_path, "env": os.environ | environment, "text": True}
        return subprocess.run(command, capture_output=True, check=True, **options).stderr

    assert "Compiling" in remarks(NUMBA_CACHE_DIR=str(tmp_path / "cache"))
    assert remarks(NUMBA_CACHE_DIR=str(tmp_path / "cache")) == ""
