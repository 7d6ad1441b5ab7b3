"""A forked child solves by every method, though it has none of its parent's threads."""

import multiprocessing
import sys
import threading
import weakref

import numpy as np
import pytest
import scipy.sparse as sp

import lsqfront as lf
from lsqfront import ops
from lsqfront_server.engine.backend import pool, threads
from lsqfront_server.engine.linalg.factors import frontal, superlu
from tests import method_cases

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a fork is unsafe or impossible"),
    pytest.mark.filterwarnings("ignore:.*use of fork"),
]


def in_child(work):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(work()))
    child.start()
    sender.close()
    try:
        assert receiver.poll(120), "the child hangs"
        return receiver.recv()
    finally:
        child.kill()
        child.join()


def mesh(*grid):
    rows = ops.GridDifferences(grid).to_sparse()
    return method_cases.posed(sp.eye_array(rows.shape[1]), rows)


def test_every_method_with_a_new_solver_and_the_parents(local):
    ripples = np.sin(np.arange(300.0**2)).reshape(300, 300)
    threaded = [
        (mesh(16, 16, 16), "cholesky"),  # BLAS inside a kernel
        (mesh(120, 120), "cholesky"),  # The pool
        (lf.models.restore_image(ripples, psf=[[1, 2, 1]]), "dct"),  # scipy.fft
        (method_cases.dense(600, 400), "dense"),  # BLAS
    ]
    cases = [*method_cases.ITERATIVE.values(), *method_cases.DIRECT.values()]
    cases += [method_cases.Case(problem, method, {}) for problem, method in threaded]

    def solve_all(solver):
        return np.concatenate([case.run(solver).x.ravel() for case in cases])

    expected = solve_all(local)
    for found in *in_child(lambda: [solve_all(lf.local()), solve_all(local)]), solve_all(local):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.skipif(threads.THREADS < 2, reason="it needs two cores")
def test_a_child_has_threads_of_its_own():
    def meet():
        both = threading.Barrier(2, timeout=60)
        return sorted(threads.over_ranges(lambda *_: both.wait(), range(3)))

    assert meet() == in_child(meet) == [0, 1]


def test_work_is_done_and_let_go_where_no_thread_can_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threads, "_POOL", pool.Pool())
    monkeypatch.setattr(threading.Thread, "start", refuse)
    values = np.arange(4.0)
    assert threads.over_ranges(lambda a, b, x: x[a:b].sum(), [0, 2, 4], values) == [1, 5]
    kept = weakref.ref(values)
    del values
    assert kept() is None


@pytest.mark.parametrize("lock", [threads.global_compiler_lock, frontal._blas_turn])
def test_a_child_finds_no_lock_taken_by_another_thread(lock):
    is_taken = threading.Event()

    def hold(seconds=0.3):
        with lock:
            is_taken.set()
            return not threading.Event().wait(seconds)

    threading.Thread(target=hold).start()
    is_taken.wait()
    assert in_child(lambda: hold(0))


def test_a_child_solves_with_a_factor_that_a_background_thread_holds():
    matrix = sp.diags_array([1.0, 4.0, 2.0], offsets=[-1, 0, 1], shape=(50, 50), format="csc")
    factor = superlu.lu(matrix)
    np.testing.assert_allclose(in_child(lambda: factor.solve(matrix @ np.ones(50))), 1)


def test_a_child_solves_the_problem_that_another_thread_had_in_hand(local):
    case, is_busy, may_go_on = method_cases.ITERATIVE["cg"], threading.Event(), threading.Event()

    def pause(_):
        is_busy.set()
        may_go_on.wait()

    case.run(local, {"p0": 1.0})
    busy = threading.Thread(target=lambda: case.run(local, progress=pause))
    busy.start()
    is_busy.wait()
    try:
        assert in_child(lambda: case.run(local).status.ok)
    finally:
        may_go_on.set()
        busy.join()
