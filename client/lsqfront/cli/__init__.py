"""The `lsqfront` command."""

import atexit
import gc
import sys
from importlib.util import find_spec


def main() -> None:
    if not all(map(find_spec, ("click", "rich", "matplotlib", "imagecodecs", "orjson"))):
        sys.exit(
            "The command line needs the client's extra. "
            "In the lsqfront checkout, run: pip install './client[cli]'"
        )
    # Walking the libraries' objects for garbage would take a tenth of a short command's time.
    gc.freeze()
    atexit.register(gc.freeze)
    from lsqfront.cli.app import app

    app(prog_name="lsqfront")
