"""The shared CG loop, on diagonal systems whose answers and eigenvalues are known."""

import numpy as np
import pytest

from lsqfront_server.engine.linalg.cg import (
    EigenvalueMemory,
    PlainIteration,
    conjugate_gradients,
    probe_smallest,
)
from lsqfront_server.engine.problem.model import Model

DIAGONAL = np.logspace(0, -4, 60)


def towards_ones(diagonal):
    relative_error = Model(diagonal.size, ()).relative_error
    return PlainIteration(diagonal.__mul__, np.copy, lambda x: diagonal * (1 - x), relative_error)


@pytest.mark.parametrize("unit", [1e-100, 1.0, 1e100])
def test_the_estimate_covers_the_error(unit):
    outcome = conjugate_gradients(towards_ones(unit * DIAGONAL), np.zeros(60), 1e-8)
    assert np.sqrt(np.mean((outcome.x - 1) ** 2)) <= outcome.error <= 1e-8
    assert outcome.smallest / unit == pytest.approx(1e-4, rel=0.01)


def test_a_good_start_is_returned_as_it_is():
    start = np.full(60, 1 + 1e-14)
    outcome = conjugate_gradients(towards_ones(DIAGONAL), start, 1e-8, smallest=1e-4)
    assert outcome.x is start
    assert outcome.iterations == 0


def test_running_out_of_iterations_is_reported():
    outcome = conjugate_gradients(towards_ones(DIAGONAL), np.zeros(60), 1e-8, max_iterations=5)
    assert outcome.out_of_iterations
    assert outcome.error > 1e-8


def test_a_probe_finds_an_eigenvalue_that_the_data_hide():
    diagonal = np.r_[np.linspace(1, 2, 50), 1e-10]
    noise = np.random.default_rng(0).standard_normal(51)
    assert probe_smallest(diagonal.__mul__, np.copy, noise) == pytest.approx(1e-10, rel=0.01)


def test_eigenvalues_are_recalled_only_nearby():
    memory = EigenvalueMemory()
    memory.record((1.0, 1.0), 0.5)
    memory.record((1.0, 20.0), 0.1)
    recalled = [memory.recall((1.0, weight)) for weight in (0.5, 5.0, 1e3, 0.0, np.inf)]
    assert recalled == [0.5, 0.1, None, None, None]
