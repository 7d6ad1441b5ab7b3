"""The planner sends each structure to a method that will not fill in or crawl."""

import numpy as np
import pytest
import scipy.sparse as sp

import lsqfront as lf
from lsqfront_server.engine.planning.planner import plan
from lsqfront_server.engine.problem.lowering import Lowered

SIZE = 8000
SCATTERED = sp.random_array((3 * SIZE, SIZE), density=5 / SIZE, rng=0, format="csr")
MESH = lf.ops.GridDifferences((20, 20, 20)).to_sparse()
SUM = sp.csr_array(np.ones((1, SIZE)))


def planned(*matrices, **more):
    terms = {f"term {k}": lf.Term(matrix) for k, matrix in enumerate(matrices)}
    return plan(Lowered(lf.Problem(terms, **more), 1 << 30).model)


def random_graph(degree):
    ends = np.random.default_rng(0).integers(SIZE, size=(2, degree * SIZE // 2))
    nodes = sp.eye_array(SIZE, format="csr")
    return nodes[ends[0]] - nodes[ends[1]]


def precedes(names, first, second):
    return names.index(first) < names.index(second)


@pytest.mark.parametrize(
    "matrices",
    [
        [SCATTERED],
        [sp.hstack([SCATTERED, np.ones((3 * SIZE, 1))])],
        [SCATTERED, SUM],
        [SCATTERED, np.ones((1, SIZE))],
        [2 * lf.ops.Matrix(SCATTERED), lf.ops.Differences(SIZE)],
        [random_graph(4)],
    ],
    ids=["plain", "intercept", "long row", "dense row", "operators", "graph"],
)
def test_a_random_pattern_is_iterated_before_it_is_factored(matrices):
    assert precedes(planned(*matrices), "cg", "cholesky")


def test_a_constraint_does_not_untangle_a_pattern():
    assert precedes(planned(SCATTERED, constraints={"sum": lf.Equality(SUM, [1])}), "cg", "kkt")


@pytest.mark.parametrize("matrices", [[MESH], [MESH, SUM], [sp.eye_array(SIZE)]])
def test_a_mesh_is_factored(matrices):
    assert precedes(planned(*matrices), "cholesky", "cg")


def test_a_dense_matrix_meets_no_sparse_factor():
    for matrix in (np.ones((400, 300)), sp.csr_array(np.tri(400, 300))):
        assert planned(matrix, lf.ops.Identity(300)) == ["cholesky", "least-norm", "dense"]


def test_a_grid_of_four_axes_is_iterated_before_it_is_factored():
    assert precedes(planned(lf.ops.GridDifferences((8, 8, 8, 8))), "cg", "cholesky")
    assert precedes(planned(lf.ops.GridDifferences((16, 1, 16, 16))), "cholesky", "cg")


@pytest.mark.parametrize("seed", range(3))
def test_a_random_graph_with_uneven_edges_needs_no_dense_factor(seed, nodes=1500):
    random, identity = np.random.default_rng(seed), sp.eye_array(nodes, format="csr")
    ring = [np.arange(nodes), np.arange(nodes) - 1]
    ends = np.hstack([random.integers(nodes, size=(2, 4 * nodes)), ring])
    scales = sp.diags_array(2.0 ** random.integers(-8, 8, ends.shape[1]))
    edges = scales @ (identity[ends[0]] - identity[ends[1]])
    laplacian, x = edges.T @ edges, random.integers(-99, 99, nodes).astype(float)
    terms = {"fit": lf.Term(edges, edges @ x), "smooth": lf.Term(laplacian, laplacian @ x)}
    solution = lf.local().solve(lf.Problem(terms))
    assert solution.method not in ("dense", "qr")
    assert np.linalg.norm(solution.x - (x - x.mean())) <= 1e-8 * np.linalg.norm(x)
