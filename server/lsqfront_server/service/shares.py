"""Spreads a multistart or a sweep over several workers, and merges what the starts find."""

from __future__ import annotations

import itertools
from dataclasses import replace

from lsqfront import __version__
from lsqfront.nonlinear import NonlinearProblem, merge_starts
from lsqfront.solution import Status
from lsqfront.v1 import service_pb2 as pb
from lsqfront.wire import Decoder, Encoder, decode
from lsqfront.wire.chunks import Assembler, Parcel, loader, serialized_chunks
from lsqfront_server.service.jobs import Frame, Job, Kind
from lsqfront_server.service.validation import ValidatedRequest

LEAST_SHARE = 4
LEAST_RANGE = 16
"""Each range of a sweep makes factors of its own, which fewer points would not repay."""


def of_sweep(validated: ValidatedRequest, slots: int) -> list[Job]:
    """A job for each range of a linear sweep's given weights."""
    count = 1 if validated.job.small else min(slots, (validated.points or 0) // LEAST_RANGE)
    if count < 2:
        return [validated.job]
    return [replace(validated.job, part=(index, count)) for index in range(count)]


def of_multistart(validated: ValidatedRequest, slots: int) -> list[Job]:
    """A job for each share of the starts; the request's own job if there is nothing to split."""
    options = validated.request.options
    count = min(slots, options.starts // LEAST_SHARE)
    is_formula = validated.request.nonlinear_problem.HasField("formula")
    if count < 2 or not is_formula or validated.job.method != "Solve":
        return [validated.job]
    edges = [options.first_start + options.starts * i // count for i in range(count + 1)]
    return [replace(validated.job, starts=(a, b - a)) for a, b in itertools.pairwise(edges)]


def outline(validated: ValidatedRequest) -> NonlinearProblem:
    """A multistart's problem without its data, which is all that `merged` needs of it."""
    decoder = Decoder(validated.arrays.__getitem__)
    problem: NonlinearProblem = decoder.read(
        validated.request.nonlinear_problem, data={}, terms={}, constraints={}
    )
    return problem


def merged(
    validated: ValidatedRequest, problem: NonlinearProblem, answers: list[list[Frame]]
) -> list[Frame]:
    """The frames of one solution, from the frames of each share's."""
    solutions = []
    for frames in answers:
        assembler = Assembler()
        for frame in frames:
            response = pb.SolveResponse.FromString(frame.body)
            if frame.kind is Kind.CHUNK:
                assembler.add(response.chunk)
            else:
                solutions.append(decode(response.solution, loader(assembler.take())))
    best = merge_starts(solutions, problem)
    if validated.limit:  # The search is unfinished, whichever share was stopped.
        best = replace(best, status=Status.LIMIT, message=validated.limit)
    response, parcel = pb.SolveResponse(), Parcel()
    Encoder(parcel, not validated.request.delivery.raw_bytes).write(response.solution, best)
    chunks = [Frame(Kind.CHUNK, chunk) for chunk in serialized_chunks(parcel.arrays)]
    response.solution.server_version = __version__
    return [*chunks, Frame(Kind.SOLUTION, response.SerializeToString())]
