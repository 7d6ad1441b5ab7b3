"""Losses from end to end, in process and over gRPC, against answers in closed form."""

import asyncio
import re
from pathlib import Path

import grpc
import numpy as np
import pytest
from google.protobuf import json_format
from numpy.testing import assert_allclose

import lsqfront as lf
from lsqfront import aio, wire
from lsqfront.remote.endpoint import Endpoint, Stubs
from lsqfront.requests import SolveRequest
from lsqfront.v1 import service_pb2 as pb
from tests.service.test_wire import assert_same

READINGS = np.array([0.0, 1, 2, 3, 19])
# A cost within 1e-8 of its minimum puts x within about the root of that.
CLOSE = {"atol": 1e-3}


def location(**loss):
    return lf.Problem({"fit": lf.Term(np.ones((5, 1)), READINGS, **loss)})


def shrinkage(groups):
    size = lf.Term(lf.ops.Identity(4), weight=2, loss="l1", groups=groups)
    return lf.Problem({"fit": lf.Term(lf.ops.Identity(4), [3, 4, 0, 0]), "size": size})


def test_the_loss_and_its_scale_are_structure(solver):
    """So one solver, which keeps what it can, gives each its own answer."""
    cases = [
        ({}, 5, 250),
        ({"loss": "l1"}, 2, 21),
        ({"loss": "max"}, 9.5, 9.5),
        ({"loss": "huber", "loss_scale": 4}, 2.5, 125),
        ({"loss": "huber", "loss_scale": 6}, 3, 170),
    ]
    for loss, x, cost in cases:
        solution = solver.solve(location(**loss))
        assert_allclose(solution.x, [x], **CLOSE)
        assert solution.costs["fit"] == pytest.approx(cost, rel=1e-7)
        moved = solver.solve(location(**loss).with_data({"fit": 7 - READINGS}))
        assert_allclose(moved.x, [7 - x], **CLOSE)


def test_groups_are_structure(solver):
    together, apart = [2.4, 3.2, 0, 0], [2, 3, 0, 0]
    cases = (2, together), (None, apart), ([0, 1, 0, 1], apart), (list("aabb"), together)
    for groups, x in cases:
        assert_allclose(solver.solve(shrinkage(groups)).x, x, **CLOSE)
        assert_same(wire.decode(wire.encode(shrinkage(groups))), shrinkage(groups))


def test_asyncio_finds_the_median(server_address):
    async def solved():
        async with aio.connect(server_address) as solver:
            return await solver.solve(location(loss="l1"))

    assert_allclose(asyncio.run(solved()).x, [2], **CLOSE)


@pytest.mark.parametrize("colour", [[5.0], [3.0, 0, 4]])
def test_total_variation_lowers_an_edge_and_keeps_it_sharp(solver, colour):
    """Each side of 4 pixels moves by λ / 8 along the jump, whose length is 5."""
    is_right = np.tile(np.arange(8) >= 4, (6, 1))[..., None]
    problem = lf.models.restore_image((is_right * colour).squeeze(), penalty="tv")
    x = solver.solve(problem, {"smooth": 4}, tol=1e-8).x
    assert_allclose(x, (np.where(is_right, 0.9, 0.1) * colour).squeeze(), **CLOSE)


def test_a_step_keeps_its_height_however_the_samples_are_spaced(solver):
    places, y = np.array([7, 0.1, 0, 30]), np.array([6.0, 0, 0, 6])
    problem = lf.models.smooth(y, 1, positions=places, penalty="l1")
    assert_allclose(solver.solve(problem, {"smooth": 4}).x, [5, 1, 1, 5], **CLOSE)


def test_least_fuel_burns_once_and_least_peak_burns_throughout(solver):
    """The thrust of step t moves the craft by (10 − t) times itself at time 11."""
    fuel = solver.solve(lf.models.hovercraft([11], [[30, 40]], loss="l1"))
    assert_allclose(fuel["thrust"], [[3, 4]] + [[0, 0]] * 10, atol=1e-5)
    peak = solver.solve(lf.models.hovercraft([11], [[33, 44]], loss="max"))
    assert_allclose(peak["thrust"][:10], [[0.6, 0.8]] * 10, **CLOSE)
    assert [fuel.costs["fuel"], peak.costs["fuel"]] == pytest.approx([5, 1], rel=1e-7)


def test_a_nonlinear_problem_refuses_a_linear_term_with_a_loss():
    lasso = {"size": lf.Term(np.eye(1), loss="l1")}
    with pytest.raises(lf.ProblemError, match=r"'size'.*cannot have the loss 'l1'"):
        lf.NonlinearProblem("a - 1", {"a": 0.0}, terms=lasso)


def solved_by(server_address, request):
    with Endpoint(server_address).open(grpc) as channel:
        *_, last = Stubs(channel).streams["Solve"](request.SerializeToString())
    return pb.SolveResponse.FromString(last).solution


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"loss": "l2"}, "Unknown loss 'l2'"),
        ({"loss": ""}, "Unknown loss ''"),
        ({"loss_scale": np.nan}, "loss_scale must be one positive number"),
        ({"group_size": 0}, "at least 1"),
        ({"group_size": 2**63}, "do not divide"),
        ({"group_labels": {"values": [0, 1]}}, "2 labels for 4 rows"),
        ({"group_labels": {"values": [0, 0, 1, np.nan]}}, "no label at row 3"),
        ({"row_weights": {"values": [1, 2, 1, 1]}}, "A group has one weight"),
    ],
)
def test_the_server_names_a_bad_field(server_address, fields, complaint):
    request = wire.encode(SolveRequest(shrinkage(2)))
    term = request.problem.terms[1]
    term.MergeFrom(type(term)(**fields))
    with pytest.raises(grpc.RpcError) as refusal:
        solved_by(server_address, request)
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "Term 'size'" in refusal.value.details() and complaint in refusal.value.details()


def test_the_request_in_the_manual_finds_the_median(server_address):
    manual = (Path(__file__).parents[2] / "docs" / "protocol.md").read_text()
    text = re.search(r"## Losses.*?-d '(.*?)'", manual, re.DOTALL)[1]
    solution = solved_by(server_address, json_format.Parse(text, pb.SolveRequest()))
    assert_allclose(solution.x.values, [2], **CLOSE)
