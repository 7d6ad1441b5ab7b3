"""Ctrl-C gets through a long call into a library, and leaves all as it should be."""

import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp

from lsqfront import ops
from lsqfront_server.engine.backend import background, forking, lapack
from lsqfront_server.engine.linalg.factors import frontal, suitesparse
from tests import method_cases
from tests.solvers.direct.common import assert_close

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it sends POSIX signals")
needs_suitesparse = pytest.mark.skipif(not suitesparse.is_usable(), reason="it needs scikit-sparse")


@pytest.fixture
def handed(monkeypatch):
    """Makes every call count as long, and lists those that go to the background."""
    calls, hand_over = [], background.hand_over
    monkeypatch.setattr(background, "LONG_SECONDS", -1)
    monkeypatch.setattr(background, "hand_over", lambda *a: calls.append(a) or hand_over(*a))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield calls
    signal.signal(signal.SIGINT, previous)


def mesh(*grid):
    rows = ops.GridDifferences(grid).to_sparse()
    return sp.csr_array(rows.T @ rows + sp.eye_array(rows.shape[1])).sorted_indices()


def test_the_caller_moves_on_while_the_call_is_unfinished(handed):
    may_end = threading.Event()

    def work():
        os.kill(os.getpid(), signal.SIGINT)
        may_end.wait(60)

    with pytest.raises(KeyboardInterrupt):
        background.call(1, work)
    assert len(forking.unfinished) == 1
    may_end.set()


def test_a_call_keeps_its_errors_and_numpy_settings(handed):
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        background.call(1, np.divide, 1.0, 0.0)


@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize("order", "CF")
def test_long_dense_calls_agree_with_scipy(handed, lower, order):
    random = np.random.default_rng(0)
    tall, side = random.standard_normal((12, 7)), random.standard_normal(7)
    definite, singular = (np.array(a, order=order) for a in (tall.T @ tall, tall @ tall.T))
    triangle = scipy.linalg.cholesky(definite + np.eye(7), lower=lower)
    calls = [
        ("dpotrf", definite),
        ("dposv", definite, side),
        ("dpstrf", singular, 1e-9),
        ("dsygst", definite, triangle),
        ("dtrtri", triangle),
    ]
    for name, *given in calls:
        ours, theirs = (
            getattr(m, name)(*given, lower=lower) for m in (lapack, scipy.linalg.lapack)
        )
        for one, other in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(one, other, atol=1e-12)
    assert lapack.dpotrf(-definite)[1] == 1
    values, vectors = lapack.eigh(definite)
    assert_close(vectors * values @ vectors.T, tall.T @ tall)
    left, values, right, _ = lapack.dgesvd(tall, full_matrices=False)
    assert_close(left * values @ right, tall)
    factor = np.linalg.cholesky(definite)
    assert_close(factor.T @ lapack.back_substituted(factor, tall.T.copy()), tall.T)
    assert len(handed) == len(calls) + 4


@needs_suitesparse
def test_long_orderings_and_qr_agree_with_scikit_sparse(handed):
    from sksparse.amd import amd

    matrix = mesh(7, 8).tocsc()
    for index_type in np.int32, np.int64:
        matrix.indices, matrix.indptr = (
            a.astype(index_type) for a in (matrix.indices, matrix.indptr)
        )
        assert np.array_equal(suitesparse.amd_order(matrix), amd(matrix))
    tall = sp.vstack([matrix, sp.eye_array(56)], format="csc")
    triangle, order = suitesparse.qr_triangle(tall, 1)
    assert not sp.tril(triangle, -1).nnz
    assert_close((triangle.T @ triangle).toarray(), (tall.T @ tall)[order][:, order].toarray())
    assert len(handed) == 3


REPEATED_FACTORS = """
import signal, numpy as np, psutil, scipy.sparse as sp, lsqfront as lf
from lsqfront_server.engine.backend import background
from lsqfront_server.engine.linalg.factors.superlu import lu
signal.signal(signal.SIGINT, signal.default_int_handler)
background.LONG_SECONDS = -1
assert background.is_needed(0)
rows, ones = lf.ops.GridDifferences((12, 12, 12)).to_sparse(), np.ones(12**3)
matrix = sp.csc_array(rows.T @ rows + sp.eye_array(12**3))
for factors in 8, 30:
    for _ in range(factors):
        solve = lu(matrix).solve
        assert abs(solve(matrix @ ones) - 1).max() <= 1e-10
    print(psutil.Process().memory_info().rss)
"""


def test_superlu_factors_from_the_background_are_freed():
    """In a process of its own. Among many threads, each new one gets the next of glibc's arenas,
    and each arena keeps the freed pages of one factor.
    """
    printed = subprocess.check_output([sys.executable, "-c", REPEATED_FACTORS], timeout=120)
    before, after = map(int, printed.split())
    assert after - before < 40e6  # Each holds 4 MB.


def test_an_interrupted_multifrontal_factor_stops_and_can_be_done_again(handed, monkeypatch):
    matrix, kernel, outcomes = mesh(20, 20), frontal.frontal_kernels.factor, []
    tree, was_left = frontal.Tree(matrix, np.arange(400)), threading.Event()

    def late(first, stop, *data):
        if first == 0 and not outcomes:
            outcomes.append(True)
            os.kill(os.getpid(), signal.SIGINT)
        was_left.wait(60)
        outcomes.append(kernel(first, stop, *data))
        return outcomes[-1]

    with monkeypatch.context() as patch:
        patch.setattr(frontal.frontal_kernels, "factor", late)
        with pytest.raises(KeyboardInterrupt):
            tree.factor(matrix.data)
        was_left.set()
        while forking.unfinished:
            time.sleep(0.01)
    assert not all(outcomes)
    assert_close(tree.factor(matrix.data).solve(matrix @ np.ones(400)), np.ones(400))


ENDLESS = """
import os, signal, sys, threading, numpy as np, scipy.sparse as sp
from lsqfront_server.engine.linalg.factors.superlu import lu
from lsqfront_server.engine.backend import background
square = np.ones((2000, 2000))
tangle = sp.random_array((40_000,) * 2, density=2e-4, format="csc", rng=0)
tangle += sp.eye_array(40_000)
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    {}
except KeyboardInterrupt:
    print("interrupted")
    sys.exit(7)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the exit waits for the call")
@pytest.mark.parametrize(
    "call", ["background.call(1, np.linalg.matrix_power, square, 2**9000)", "lu(tangle)"]
)
def test_a_process_exits_cleanly_in_mid_call(call):
    command = [sys.executable, "-W", "ignore", "-c", ENDLESS.format(call)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stdout, ended.stderr) == (7, "interrupted\n", "")


def test_an_interrupted_problem_is_prepared_afresh(local):
    case = method_cases.ITERATIVE["cg"]

    def interrupt(_):
        raise KeyboardInterrupt

    case.run(local, {"p0": 1.0})
    with pytest.raises(KeyboardInterrupt):
        case.run(local, progress=interrupt)
    assert not local._engine._cache
    assert method_cases.true_error(case.run(local), method_cases.expected(case)) < 1e-7
