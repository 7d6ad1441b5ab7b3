"""A small problem from the command line, from a cold start."""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Row, timed

COMMANDS = {
    "solve": "solve A.mtx b.csv",
    "sweep": "sweep A.mtx b.csv --weights 1e-3:1e3:20",
    "fit": "fit series.csv",
    "smooth": "smooth series.csv --column y --weight 10",
    "hovercraft": "hovercraft series.csv",
}
FILES = {
    "A.mtx": "%%MatrixMarket matrix array real general\n4 2\n1\n1\n1\n1\n0\n1\n2\n3\n",
    "b.csv": "1\n3\n2\n5\n",
    "series.csv": "t,y\n" + "".join(f"{5 * k},{k * k % 7}\n" for k in range(1, 13)),
}


def cold_start(solver, repeats=5):
    """The aim is 1.5 times a bare import plus half a second. `solver` is not used."""
    with tempfile.TemporaryDirectory() as folder:
        for name, text in FILES.items():
            Path(folder, name).write_text(text)

        def fastest(*arguments):
            def run():
                command = [sys.executable, *arguments]
                subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)

            return min(timed(run)[0] for _ in range(repeats))

        bare = fastest("-c", "import scipy.sparse.linalg")
        allowed = 1.5 * bare + 0.5
        for name, line in COMMANDS.items():
            yield Row(
                f"`lsqfront {name}` on a small file, cold start",
                "`import scipy.sparse.linalg`",
                fastest("-m", "lsqfront", *line.split()),
                bare,
                must=bare / allowed,
                note=f"allowed: {allowed:.2f} s",
            )


CASES = {"startup": cold_start}
