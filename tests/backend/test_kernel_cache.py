"""A compiled kernel is reused until anything that went into it changes."""

import os
import subprocess
import sys

HELPERS = """
from typing import NamedTuple
from lsqfront_server.engine.backend.threads import inlined, kernel
SHIFT, SCALE = 1, 2
class Span(NamedTuple):
    start: int
    stop: int
@kernel
def outer(x):
    return inner(x)
@inlined
def inner(x):
    return x + 100
def unrelated():
    return 0
"""
KERNELS = """
from lsqfront_server.engine.backend.threads import kernel
from sample import helpers
from sample.helpers import SHIFT, Span, outer
@kernel
def total(span):
    return outer(span.stop) * helpers.SCALE + SHIFT
print(total(Span(start=3, stop=4)), "reused" if total.stats.cache_hits else "compiled")
"""


def runner(folder, **environment):
    (folder / "sample").mkdir()
    (folder / "sample" / "kernels.py").write_text(KERNELS)
    environment = os.environ | {"NUMBA_CACHE_DIR": ""} | environment

    def run(helpers):
        (folder / "sample" / "helpers.py").write_text(helpers)
        command = [sys.executable, "-B", "-c", "import sample.kernels"]
        return subprocess.check_output(command, cwd=folder, env=environment, text=True).strip()

    return run


def test_a_change_in_another_file_recompiles_only_what_it_bears_on(tmp_path):
    run = runner(tmp_path)
    assert run(HELPERS) == "209 compiled"
    assert run("# A comment.\n" + HELPERS.replace("return 0", "return 1")) == "209 reused"
    assert run(HELPERS.replace("x + 100", "x - 100")) == "-191 compiled"
    assert run(HELPERS.replace("1, 2", "5, 2")) == "213 compiled"
    assert run(HELPERS.replace("1, 2", "1, 3")) == "313 compiled"
    swapped = HELPERS.replace("start: int\n    stop: int", "stop: int\n    start: int")
    assert run(swapped) == "209 compiled"


def test_a_cache_elsewhere_is_kept_true_and_survives_damage(tmp_path):
    run = runner(tmp_path, NUMBA_CACHE_DIR=str(tmp_path / "cache"))
    assert run(HELPERS) == "209 compiled"
    assert run(HELPERS.replace("x + 100", "x + 200")) == "409 compiled"
    assert run(HELPERS) == "209 reused"
    for index in (tmp_path / "cache").rglob("*.nbi"):
        index.write_bytes(b"")
    assert run(HELPERS) == "209 compiled"


def test_kernels_run_with_nowhere_to_keep_them(tmp_path):
    blocked = str(tmp_path / "sample" / "__pycache__")
    run = runner(tmp_path, HOME=blocked, XDG_CACHE_HOME=blocked)
    (tmp_path / "sample" / "__pycache__").touch()  # A file stops even root from writing there.
    assert run(HELPERS) == "209 compiled"
