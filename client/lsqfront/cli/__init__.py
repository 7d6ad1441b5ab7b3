"""The `lsqfront` command."""

import atexit
import gc
import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import numpy


def main() -> None:
    if not all(map(find_spec, ("click", "rich", "matplotlib", "imagecodecs", "polars"))):
        sys.exit(
            "The command line needs the client's extra. "
            "In the lsqfront checkout, run: pip install './client[cli]'"
        )
    # Walking the libraries' objects for garbage would take a tenth of a short command's time.
    gc.freeze()
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    for name in ("f2py", "testing"):
        _defer(name)
    from lsqfront.cli.app import app

    app(prog_name="lsqfront")


def _defer(name: str) -> None:
    """SciPy's import touches each of NumPy's submodules. These take a sixth of a short command."""
    path, stand_in = f"numpy.{name}", ModuleType(name)
    vars(stand_in)["__getattr__"] = lambda attribute: getattr(import_module(path), attribute)
    vars(numpy).setdefault(name, stand_in)
