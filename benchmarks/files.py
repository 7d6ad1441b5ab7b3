"""Medium and large files through the command line from a cold start, beside a plain script."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.io
from PIL import Image

from benchmarks.harness import Row, relative_error, timed
from benchmarks.interfaces import raw_grid, scene, series

SMOOTH = """
import numpy as np, pandas as pd, scipy.linalg, scipy.sparse as sp
y = pd.read_csv("in.csv")["y"].to_numpy()
D = sp.diags_array([1.0, -2.0, 1.0], offsets=[0, 1, 2], shape=(len(y) - 2, len(y)))
H = 100 * D.T @ D + sp.eye_array(len(y))
x = scipy.linalg.solveh_banded([np.pad(H.diagonal(k), (k, 0)) for k in (2, 1, 0)], y)
pd.DataFrame({"y": y, "smoothed": x}).to_csv("peer.csv", index=False)
"""
FIT = """
import numpy as np, pandas as pd
table = pd.read_csv("in.csv")
y = table.pop("y")
x = np.linalg.lstsq(np.column_stack([np.ones(len(y)), table]), y)[0]
pd.DataFrame({"name": ["intercept", *table], "value": x}).to_csv("peer.csv", index=False)
"""
SOLVE = """
import numpy as np, scipy.io, scipy.sparse.linalg
A, b, D = (scipy.io.mmread(f"{name}.mtx", spmatrix=False) for name in "AbD")
options = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0}
factor = scipy.sparse.linalg.splu((A.T @ A + D.T @ D).tocsc(), **options)
np.save("peer.npy", factor.solve(A.T @ b))
"""
DENOISE = """
import numpy as np, scipy.fft
from PIL import Image
y = np.asarray(Image.open("in.png"), float)
down, across = (2 - 2 * np.cos(np.pi * np.arange(n) / n) for n in y.shape)
x = scipy.fft.idctn(scipy.fft.dctn(y) / (1 + down[:, None] + across))
Image.fromarray(x.round().astype(np.uint8)).save("peer.png")
"""
INPAINT = """
import numpy as np, pyamg, scipy.sparse as sp
from PIL import Image
y, known = (np.asarray(Image.open(name), float) for name in ("in.png", "known.png"))
down, across = (sp.eye(n - 1, n, 1) - sp.eye(n - 1, n) for n in y.shape)
H = sp.diags(known.ravel()) + sp.kronsum(across.T @ across, down.T @ down)
x = pyamg.ruge_stuben_solver(H.tocsr()).solve((known * y).ravel(), tol=1e-9, accel="cg")
Image.fromarray(x.reshape(y.shape).round().astype(np.uint8)).save("peer.png")
"""


def save_series(folder, rows, rng):
    pd.DataFrame({"t": np.arange(rows), "y": series(rows, rng)}).to_csv(
        folder / "in.csv", index=False
    )


def save_observations(folder, rows, rng):
    table = pd.DataFrame(rng.normal(size=(rows, 5)), columns=list("abcde")).round(6)
    table.assign(y=table.sum(axis=1).round(1)).to_csv(folder / "in.csv", index=False)


def save_matrices(folder, side, rng):
    A, b, D = raw_grid(side, rng)
    for name, matrix in zip("AbD", (A, b[:, None], D), strict=True):
        scipy.io.mmwrite(folder / f"{name}.mtx", matrix)


def save_images(folder, side, rng):
    image, known = scene(side, rng)
    Image.fromarray((128 + 70 * image).astype(np.uint8)).save(folder / "in.png")
    Image.fromarray(known).save(folder / "known.png")


READERS = {
    "csv": lambda path: pd.read_csv(path).iloc[:, 1],
    "npy": np.load,
    "png": lambda path: np.asarray(Image.open(path), float),
}
JOBS = {
    "smooth": (
        "a CSV file of {:,} rows",
        "smooth in.csv --column y --weight 100 -o ours.csv",
        ("pandas and `solveh_banded`", SMOOTH),
        save_series,
        (10_000, 1_000_000),
    ),
    "fit": (
        "a CSV file of {:,} rows and 6 columns",
        "fit in.csv -o ours.csv",
        ("pandas and `lstsq`", FIT),
        save_observations,
        (10_000, 500_000),
    ),
    "solve": (
        "Matrix Market files of a {}² grid",
        "solve A.mtx b.mtx --term smooth D.mtx 0 -o ours.npy",
        ("`mmread` and `splu`", SOLVE),
        save_matrices,
        (100, 600),
    ),
    "denoise": (
        "a noisy PNG of {}²",
        "image in.png --weight 1 -o ours.png",
        ("Pillow and a DCT", DENOISE),
        save_images,
        (300, 3000),
    ),
    "inpaint": (
        "a PNG of {}² with gaps",
        "image in.png --known known.png --weight 1 -o ours.png",
        ("Pillow and pyamg", INPAINT),
        save_images,
        (300, 1200),
    ),
}


def files(solver, names=tuple(JOBS)):
    """`solver` is not used."""
    rng = np.random.default_rng(0)
    for title, line, (peer, script), save, sizes in map(JOBS.get, names):
        for size, repeats in zip(sizes, (3, 1), strict=True):
            with tempfile.TemporaryDirectory() as name:
                folder = Path(name)
                save(folder, size, rng)
                ours = _fastest(repeats, folder, "-m", "lsqfront", *line.split())
                theirs = _fastest(repeats, folder, "-c", script)
                kind = line.rpartition(".")[2]
                answers = [READERS[kind](folder / f"{side}.{kind}") for side in ("ours", "peer")]
            work = f"`lsqfront {line.split()[0]}` on {title.format(size)}"
            yield Row(work, peer, ours, theirs, relative_error(*answers))


def _fastest(repeats, folder, *arguments):
    def run():
        command = [sys.executable, *arguments]
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)

    return min(timed(run)[0] for _ in range(repeats))


CASES = {"files": files}
