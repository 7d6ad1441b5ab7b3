"""Lasso paths, against scikit-learn, celer and adelie.

adelie needs NumPy 1, so the peers run in the Python that `LASSO_PEERS_PYTHON` names, if it is set.
Those that are not installed there are left out.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import scipy.sparse as sp

import lsqfront as lf
from benchmarks import lasso_peers
from benchmarks.harness import Row, timed_sweep, unseen

GAP = 1e-6


def regression(rows, size, correlation=0.0, density=None, seed=0):
    """A twentieth of the lesser side are true coefficients; the noise is a third of the signal."""
    rng = np.random.default_rng(seed)
    if density:
        draw = rng.standard_normal
        A = sp.random_array((rows, size), density=density, rng=rng, data_sampler=draw).tocsr()
    else:
        A = rng.standard_normal((rows, size))
        for j in range(1, size if correlation else 0):
            A[:, j] = correlation * A[:, j - 1] + (1 - correlation**2) ** 0.5 * A[:, j]
    x, count = np.zeros(size), min(rows, size) // 20
    x[rng.choice(size, count, replace=False)] = rng.standard_normal(count)
    signal = A @ x
    return A, signal + signal.std() / 3 * rng.standard_normal(rows)


def _fastest_peer(A, b, weights):
    """Its name, its seconds and its worst gap."""
    with tempfile.TemporaryDirectory() as folder:
        lasso_peers.save(Path(folder), A, b, weights)
        python = os.environ.get("LASSO_PEERS_PYTHON", sys.executable)
        command = [python, lasso_peers.__file__, folder, str(GAP)]
        lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    found = (line.split(";") for line in lines.splitlines())
    return min(((name, float(t), float(gap)) for name, t, gap in found), key=lambda row: row[1])


def _path(solver, work, A, b, least, must=None):
    weights = 2 * np.abs(A.T @ b).max() * np.geomspace(1, least, 100)
    size = lf.Term(lf.ops.Identity(A.shape[1]), loss="l1")
    problem = lf.Problem({"fit": lf.Term(A, b), "size": size})

    def sweep(by):
        return timed_sweep(by, unseen(problem), "size", weights, set(weights), tol=GAP)

    remote, _, found = sweep(solver)
    seconds = min(sweep(lf.local())[0] for _ in range(3))
    gap = lasso_peers.worst_gap(A, b, weights, np.array([found[w] for w in weights]))
    peer, peer_seconds, peer_gap = _fastest_peer(A, b, weights)
    note = f"the errors are duality gaps; {remote:.2f} s through gRPC, with the upload"
    work = f"Lasso, {work}, 100 weights, in process"
    return Row(work, f"{peer}, the fastest", seconds, peer_seconds, gap, peer_gap, must, note)


def wide(solver):
    yield _path(solver, "1,000 × 10,000", *regression(1000, 10_000), 1e-2, must=1)


def tall(solver):
    yield _path(solver, "10,000 × 1,000", *regression(10_000, 1000), 1e-3, must=1)


def correlated(solver):
    work = "500 × 5,000, neighbouring columns correlated by 0.95"
    yield _path(solver, work, *regression(500, 5000, 0.95), 1e-2)


def sparse(solver):
    work = "sparse, 10,000 × 50,000"
    yield _path(solver, work, *regression(10_000, 50_000, density=1e-3), 2e-2)


CASES = {"wide": wide, "tall": tall, "correlated": correlated, "sparse": sparse}
