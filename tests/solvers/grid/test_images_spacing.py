"""Pixels of unequal sides, against matrices built from the definition."""

import itertools

import numpy as np
import pytest
import scipy.fft
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.sparse.linalg import spsolve

import lsqfront as lf
from lsqfront.wire.codec import decode, encode


def laplacian(grid, spacing, diagonals=False):
    total = 0
    for step in itertools.product((-1, 0, 1), repeat=len(grid)):
        crossed = np.array(spacing)[np.nonzero(step)]
        if crossed.size == 1 or (diagonals and crossed.size):
            neighbours = sp.eye_array(1)
            for side, move in zip(grid, step, strict=True):
                neighbours = sp.kron(neighbours, sp.eye_array(side, k=move))
            links = sp.csr_array(neighbours) / np.mean(crossed**2)
            total = total + sp.diags_array(links.sum(axis=1)) - links
    return total


@pytest.mark.parametrize("diagonals", [False, True])
def test_the_operator_divides_by_the_spacing(diagonals):
    grid, spacing = (3, 4, 2), (4.0, 0.5, 1.0)
    operator = lf.ops.GridDifferences(grid, diagonals, spacing)
    matrix, random = operator.to_sparse().toarray(), np.random.default_rng(0)
    assert_allclose(matrix.T @ matrix, laplacian(grid, spacing, diagonals).toarray(), atol=1e-14)
    x, y = random.random(24), random.random(len(matrix))
    assert_allclose(operator.apply(x), matrix @ x)
    assert_allclose(operator.adjoint(y), matrix.T @ y)
    assert decode(encode(lf.Problem({"t": lf.Term(operator)}))).terms["t"].A.spacing == spacing
    if not diagonals:
        waves = operator.spectrum() * scipy.fft.dctn(x.reshape(grid))
        assert_allclose(scipy.fft.idctn(waves).ravel(), matrix.T @ matrix @ x)


@pytest.mark.parametrize(
    ("grid", "spacing", "diagonals", "share", "method"),
    [
        ((6, 15, 16), (5, 1, 2), False, 1, "dct"),
        ((6, 15, 16), (5, 1, 1), False, 0.3, "multigrid"),
        ((7, 15, 16), (1e-6, 3e-5, 2e-5), False, 0.3, "multigrid"),
        ((16, 1, 15, 7), (20, 3, 20, 400), True, 0.3, "multigrid"),
        ((40, 45), (1, 30), False, 0.3, "multigrid"),
        ((3, 200, 2), (3, 0.5, 2), True, 0.3, "multigrid"),
    ],
)
def test_spacing_stays_on_the_grid_methods(grid, spacing, diagonals, share, method):
    random = np.random.default_rng(0)
    image, known = random.random(grid), random.random(grid) < share
    problem = lf.models.restore_image(image, known, None, diagonals, colour=False, spacing=spacing)
    weight, gram = 3 * min(spacing) ** 2, laplacian(grid, spacing, diagonals)
    x = spsolve(sp.diags_array(known.ravel() * 1.0) + weight * gram, (known * image).ravel())
    with lf.local() as solver:
        found = solver.solve(problem, {"smooth": weight})
    assert found.method == method
    assert found.iterations < 40
    assert np.linalg.norm(found.x.ravel() - x) < 1e-8 * np.linalg.norm(x)
    assert_allclose(found.costs["smooth"], x @ gram @ x, rtol=1e-6)


def test_a_large_volume_damps_a_wave_by_its_length():
    grid, spacing = np.array((40, 64, 64)), np.array((3.0, 0.5, 2.0))
    z, y, x = (np.cos(3 * np.pi * (np.arange(side) + 0.5) / side) for side in grid)
    image = np.einsum("i,j,k", z, y, x)
    bend = np.sum((2 * np.sin(1.5 * np.pi / grid) / spacing) ** 2)
    with lf.local() as solver:
        found = solver.solve(lf.models.restore_image(image, spacing=spacing), {"smooth": 7})
    assert found.method == "dct"
    assert_allclose(found.x, image / (1 + 7 * bend), atol=1e-12)
    assert_allclose(found.costs["smooth"], bend * np.sum(found.x**2))


def test_slopes_and_multipliers_follow_the_spacing():
    grid, spacing, random = (20, 30), (0.1, 0.4), np.random.default_rng(0)
    image, guide = random.random(grid), random.random(600)
    differences, gram = lf.ops.GridDifferences(grid, spacing=spacing), laplacian(grid, spacing)
    rows = np.vstack([np.eye(1, 600), random.random(600)])
    problem = lf.models.restore_image(image).extended(
        {"smooth": lf.Term(differences, differences @ guide)},
        constraints={"held": lf.Equality(rows, [2.0, 3.0])},
    )
    system = np.block([[np.eye(600) + gram, rows.T], [rows, np.zeros((2, 2))]])
    expected = np.linalg.solve(system, np.r_[image.ravel() + gram @ guide, 2, 3])
    with lf.local() as solver:
        found, dense = (solver.solve(problem, method=name) for name in ("multigrid", "dense"))
    assert_allclose(found.x.ravel(), expected[:600], atol=1e-7)
    assert_allclose(found.multipliers["held"], dense.multipliers["held"], rtol=1e-6)


@pytest.mark.parametrize("spacing", [(1, 2, 3), (0, 1), (-1, 1), (np.nan, 1), (1e200, 1), "ab"])
def test_a_bad_spacing_is_named(spacing):
    with pytest.raises(lf.ProblemError, match="spacing"):
        lf.models.restore_image(np.ones((4, 5)), spacing=spacing)
