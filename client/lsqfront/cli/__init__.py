"""The `lsqfront` command."""

import atexit
import gc
import sys
from importlib.util import find_spec

OBJECTS_BETWEEN_COLLECTIONS = 50_000


def main() -> None:
    if not all(map(find_spec, ("click", "rich", "matplotlib", "imagecodecs", "orjson"))):
        sys.exit(
            "The command line needs the client's extra. "
            "In the lsqfront checkout, run: pip install './client[cli]'"
        )
    # Walking the libraries' objects for garbage would take a fifth of a short command's time.
    gc.freeze()
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    from lsqfront.cli.app import app

    app(prog_name="lsqfront")
