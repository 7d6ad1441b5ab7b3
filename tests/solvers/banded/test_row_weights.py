"""Row weights on differences, and raw bands, against elimination with 200 digits."""

import math
from decimal import Decimal, localcontext

import numpy as np
import pytest
import scipy.sparse as sp

import lsqfront as lf
from lsqfront.ops import Diagonal, Differences, Identity

SIZE = 260


def exact(y, known, D, row_weights, weight):
    """x and its roughness. Weights of 1e-70 and 1e70 stand in for the limits."""
    with localcontext(prec=200):
        weight, D = Decimal(min(max(weight, 1e-70), 1e70)), sp.csr_array(D)
        rows = [
            dict(zip(D.indices[a:b].tolist(), map(Decimal, D.data[a:b]), strict=True))
            for a, b in zip(D.indptr, D.indptr[1:], strict=False)
        ]
        weighted = list(zip(map(Decimal, row_weights), rows, strict=True))
        upper = [{i: Decimal(float(w))} for i, w in enumerate(known)]
        x = [row[i] * Decimal(y[i]) for i, row in enumerate(upper)]
        for w, row in weighted:
            for i, j in ((i, j) for i in row for j in row if j >= i):
                upper[i][j] = upper[i].get(j, 0) + weight * w * row[i] * row[j]
        for i, row in enumerate(upper):
            for j in row.keys() - {i}:
                x[j] -= row[j] / row[i] * x[i]
                for k in (k for k in row if k >= j):
                    upper[j][k] = upper[j].get(k, 0) - row[j] / row[i] * row[k]
        for i, row in reversed(list(enumerate(upper))):
            x[i] = (x[i] - sum(entry * x[j] for j, entry in row.items() if j > i)) / row[i]
        roughness = sum(w * sum(v * x[j] for j, v in row.items()) ** 2 for w, row in weighted)
    return np.array(x, float), float(roughness)


def series(seed, share=0.7):
    rng = np.random.default_rng(seed)
    return rng, np.sin(np.arange(SIZE) / 20) + rng.normal(0, 0.2, SIZE), rng.random(SIZE) < share


def smoothing(y, known, D, row_weights=None):
    fit = lf.Term(Identity(SIZE), y, row_weights=known)
    return lf.Problem({"fit": fit, "smooth": lf.Term(D, row_weights=row_weights)})


def assert_right(found, x, roughness):
    assert np.linalg.norm(found.x - x) <= found.error * np.linalg.norm(x)
    assert found.error <= 1e-8
    assert found.costs["smooth"] == pytest.approx(roughness, rel=1e-5, abs=1e-30)


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("decades", [1, 10])
def test_weights_with_contrasts_and_breaks_are_right_at_every_weight(local, order, decades):
    rng, y, known = series(order)
    row_weights = 10 ** rng.uniform(-decades, 0, SIZE - order)
    row_weights[[40, 130, 131]] = 0
    D = Differences(SIZE, order)
    problem = smoothing(y, known, D, row_weights)
    for weight in 1e-30, 1e-3, 10, 1e6, 1e12, 1e25, math.inf:
        found = local.solve(problem, {"smooth": weight}, method="banded")
        assert_right(found, *exact(y, known, D.to_sparse(), row_weights, weight))


def test_a_sample_that_the_breaks_leave_free_gets_the_least_norm(local):
    _, y, known = series(0)
    scales = np.ones(SIZE - 1)
    scales[[99, 100]], known[100] = 0, False
    found = local.solve(smoothing(y, known, Diagonal(scales) @ Differences(SIZE)))
    assert found.x[100] == pytest.approx(0, abs=1e-8)


@pytest.mark.parametrize("kind", ["uneven", "alternating", "random"])
@pytest.mark.parametrize("share", [0.7, 1.0])
def test_a_raw_band_is_factored(local, kind, share):
    rng, y, known = series(5, share)
    D = Differences(SIZE, 2, np.cumsum(rng.uniform(0.5, 2, SIZE))).to_sparse()
    D.data = {"uneven": D.data, "alternating": abs(D.data), "random": rng.normal(size=D.nnz)}[kind]
    for weight in 1e-6, 1, 1e6:
        found = local.solve(smoothing(y, known, D), {"smooth": weight}, method="banded")
        assert_right(found, *exact(y, known, D, np.ones(SIZE - 2), weight))
