from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse as sp

from lsqfront_server.engine.backend import extended
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.linalg.factors import cholesky
from tests.solvers.direct.common import assert_close, grid_differences

fractions = np.vectorize(Fraction)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("kind", ["dense", "sparse", "compiled"])
def test_extended_products_have_thirty_digits(monkeypatch, kind, transposed):
    monkeypatch.setattr(extended, "_COMPILED_FROM", 0 if kind == "compiled" else np.inf)
    monkeypatch.setattr(extended, "_CHUNK", 100)
    rng = np.random.default_rng(0)
    A = rng.standard_normal((30, 30)) * 10.0 ** rng.integers(-9, 9, (30, 30))
    x = extended.Pair.of(rng.standard_normal(30)) + 1e-20 * rng.standard_normal(30)
    found = extended.product(A if kind == "dense" else sp.csr_array(A), x, transposed)
    A = A.T if transposed else A
    exact = fractions(A) @ (fractions(x.high) + fractions(x.low))
    missed = exact - fractions(found.high) - fractions(found.low)
    assert (abs(missed) < 1e-30 * (abs(A) @ abs(x.high))).all()


@pytest.fixture(params=["band", "multifrontal"])
def factors(request, backend, monkeypatch):
    if request.param == "multifrontal":
        monkeypatch.setattr(cholesky, "_LARGE", 0)


def gram(kind):
    if kind == "random":
        rows = sp.random_array((500, 400), density=0.008, rng=0)
    else:
        rows = sp.block_diag(
            [grid_differences(side) for side in {"grid": [22], "pieces": [9, 2, 15]}[kind]]
        )
    return sp.csr_array(rows.T @ rows)


@pytest.mark.parametrize("kind", ["grid", "pieces", "random"])
def test_factors_agree_with_dense_algebra(factors, kind):
    G = gram(kind)
    identity = sp.eye_array(G.shape[0])
    analysis = cholesky.Analysis(G, identity)
    rhs = np.random.default_rng(0).standard_normal((G.shape[0], 2))
    for matrix in (analysis.pattern.combine([3.0, 0.5]), 2 * identity):
        factor = analysis.factor(matrix)
        assert_close(factor.solve(rhs), np.linalg.solve(matrix.toarray(), rhs))
        assert np.log(factor.pivots()).sum() == pytest.approx(
            np.linalg.slogdet(matrix.toarray())[1]
        )
    units = np.arange(1.0, G.shape[0] + 1)
    assert_close(analysis.factor(sp.diags_array(units)).pivots(), units)


def test_a_wide_band_solves_many_columns():
    matrix = gram("random") + sp.eye_array(400)
    rhs = np.random.default_rng(0).standard_normal((400, 50))
    assert_close(cholesky.factorize(matrix).solve(rhs), np.linalg.solve(matrix.toarray(), rhs))


@pytest.mark.parametrize("kind", ["grid", "random"])
def test_the_fill_is_predicted_exactly(backend, kind):
    matrix = gram(kind) + sp.eye_array(gram(kind).shape[0])
    analysis = cholesky.Analysis(matrix, least_fill=True)
    order = cholesky.minimum_degree_order(analysis.pattern.structure)
    triangle = np.linalg.cholesky(matrix.toarray()[np.ix_(order, order)])
    assert analysis.entries == np.count_nonzero(triangle)


def test_factors_refuse_what_they_cannot_do(factors):
    G = gram("grid")
    analysis = cholesky.Analysis(G)
    with pytest.raises(cholesky.NotDefinite):
        analysis.factor(G - 0.5 * sp.eye_array(G.shape[0]))
    with pytest.raises(ValueError, match="outside the analysed pattern"):
        analysis.factor(G @ G)
    with pytest.raises(Unsuited, match="MiB"):
        analysis.require_fit(1000)


def test_quasi_definite_factors(backend):
    matrix = sp.csr_array([[2.0, 0, 1], [0, 1, 1], [1, 1, -1e-3]])
    assert_close(matrix @ cholesky.factorize(matrix, True).solve(np.ones(3)), np.ones(3))
