"""The solutions that stand for what a job had no time or memory to find."""

from __future__ import annotations

from collections.abc import Iterator

from lsqfront import __version__
from lsqfront.nonlinear import FIT
from lsqfront.requests import pending_points
from lsqfront.solution import unsolved
from lsqfront.v1 import service_pb2 as pb
from lsqfront.wire import Encoder, decode
from lsqfront_server.service.jobs import Frame, Kind
from lsqfront_server.service.validation import ValidatedRequest


def limit_frames(validated: ValidatedRequest, message: str) -> Iterator[Frame]:
    """One with the status LIMIT for each point that the client lacks."""
    request = validated.request
    is_linear = request.HasField("problem")
    weights = {} if is_linear else {FIT: 1.0}
    for term in (request.problem if is_linear else request.nonlinear_problem).terms:
        weights[term.name] = term.weight if term.HasField("weight") else 1.0
    weights |= request.weights if validated.job.method == "Solve" else request.fixed
    for swept in (
        _pending(validated) if validated.job.method == "Sweep" and validated.points else [{}]
    ):
        response, point = pb.SolveResponse(), weights | swept
        Encoder().write(response.solution, unsolved(point, point, list(swept), message))
        response.solution.server_version = __version__
        yield Frame(Kind.SOLUTION, response.SerializeToString())


def _pending(validated: ValidatedRequest) -> Iterator[dict[str, float]]:
    request, load = validated.request, validated.arrays.__getitem__
    axes = [decode(axis, load) for axis in request.axes]
    delivered = list(validated.delivered)
    if request.HasField("delivered") and (given := decode(request.delivered, load)).ndim == 2:
        delivered += map(tuple, given.tolist())
    for point in pending_points(axes, delivered):
        yield {axis.term: weight for axis, weight in zip(axes, point, strict=True)}
