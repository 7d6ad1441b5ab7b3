"""What travels, and what is shared, when only a problem's data changes."""

import asyncio

import grpc
import numpy as np
import pytest
import scipy.sparse as sp

import lsqfront as lf
from lsqfront import aio, wire
from lsqfront.remote import packing
from lsqfront.remote.endpoint import Endpoint, Stubs
from lsqfront.requests import SolveRequest
from lsqfront.v1 import service_pb2 as pb
from lsqfront.wire.chunks import content_hash, loader
from stress.metrics import Metrics
from tests.servers import TOKENS, shared_server
from tests.service.test_wire import assert_same, limited_problem

module_server, server = shared_server("--workers", 1)
SCALES = np.linspace(1, 2, 40_000)
MATRIX = sp.diags_array(SCALES, format="csr")
MATRIX_BYTES = MATRIX.data.nbytes + MATRIX.indices.nbytes + MATRIX.indptr.nbytes


def scaled(b):
    """Its x is the mean of b and SCALES, over SCALES."""
    return lf.Problem({"fit": lf.Term(MATRIX, b), "prior": lf.Term(MATRIX, SCALES)})


def test_only_new_data_travels_and_each_token_sends_its_own(server):
    metrics = Metrics()
    metrics.address = server.metrics

    def moved(solve, problem):
        before = [metrics.counter(f"{kind}_bytes") for kind in ("uploaded", "fetched")]
        x = solve(problem).x
        np.testing.assert_allclose(x, (problem.terms["fit"].b / SCALES + 1) / 2, rtol=1e-7)
        after = [metrics.counter(f"{kind}_bytes") for kind in ("uploaded", "fetched")]
        return np.subtract(after, before).tolist()

    async def awaited(problem):
        async with aio.connect(server.address, token=TOKENS["first"]) as solver:
            return await solver.solve(problem)

    problem, side = scaled(2 * SCALES), SCALES.nbytes
    assert moved(server.first.solve, problem) == 2 * [MATRIX_BYTES + side]
    assert moved(server.first.solve, problem.with_data({"fit": 3 * SCALES})) == 2 * [side]
    assert moved(server.first.solve, scaled(4 * SCALES)) == 2 * [side]
    changed = problem.with_data({"fit": 5 * SCALES})
    assert moved(lambda p: asyncio.run(awaited(p)), changed) == 2 * [side]
    assert moved(server.second.solve, changed) == 2 * [MATRIX_BYTES + side]


def test_only_the_new_side_of_a_limit_travels(server):
    metrics = Metrics()
    metrics.address = server.metrics
    band = {"band": lf.Inequality(MATRIX, -SCALES, 7 * SCALES)}
    problem = scaled(9 * SCALES).extended(constraints=band)
    server.first.explain(problem)
    before = [metrics.counter(f"{kind}_bytes") for kind in ("uploaded", "fetched")]
    x = server.first.solve(problem.with_data({"band": {"upper": 1.5 * SCALES}})).x
    after = [metrics.counter(f"{kind}_bytes") for kind in ("uploaded", "fetched")]
    np.testing.assert_allclose(x, 1.5, rtol=1e-7)
    assert np.subtract(after, before).tolist() == 2 * [SCALES.nbytes]


def test_a_structure_is_hashed_once(monkeypatch):
    hashed = []
    monkeypatch.setattr(packing, "content_hash", lambda a: hashed.append(a) or content_hash(a))
    packer, problem = packing.Packer(), scaled(2 * SCALES)
    packer.packed(problem)
    hashed.clear()
    packer.packed(changed := problem.with_data({"fit": 3 * SCALES}))
    assert [id(array) for array in hashed] == [id(changed.terms["fit"].b)]


def test_the_pieces_of_a_packed_problem_make_the_whole():
    packer, problem = packing.Packer(), limited_problem()
    for use in range(packing.INLINE_USES + 2):
        problem = problem.with_data({"zeta": use, "band": {"upper": use}, "ball": use})
        pieces, arrays = packer.packed(problem)
        message = pb.SolveRequest.FromString(b"".join(pieces))
        assert_same(wire.decode(message.problem, loader(arrays)), problem)


@pytest.mark.parametrize(
    "b", [{"values": [1, 2, 3]}, {"values": [1, np.nan]}, {"values": [1], "scalar": True}]
)
def test_bad_data_is_refused_alike_whether_or_not_the_structure_is_known(server_address, b):
    matrix = np.random.default_rng(len(b["values"])).normal(size=(2, 2))
    good = wire.encode(SolveRequest(lf.Problem({"fit": lf.Term(matrix, [1, 2])})))
    bad = pb.SolveRequest.FromString(good.SerializeToString())
    bad.problem.terms[0].b.CopyFrom(type(bad.problem.terms[0].b)(**b))
    refusals = []
    with Endpoint(server_address).open(grpc) as channel:
        solve = Stubs(channel).streams["Solve"]
        for _ in range(2):
            with pytest.raises(grpc.RpcError) as refusal:
                list(solve(bad.SerializeToString()))
            refusals.append(refusal.value.details())
            assert list(solve(good.SerializeToString()))
    assert refusals[0] == refusals[1] and "'fit'" in refusals[0]
