"""The `lsqfront` command."""

import sys
from importlib.util import find_spec


def main() -> None:

    if not all(map(find_spec, ("click", "rich", "matplotlib", "imagecodecs"))):
        sys.exit(
            "The command line needs the client's extra. "
            "In the lsqfront checkout, run: pip install './client[cli]'"
        )
    from lsqfront.cli.app import app

    app(prog_name="lsqfront")
