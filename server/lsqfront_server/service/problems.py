"""The problems that a worker keeps decoded, so that new data spares it their operators."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from cachetools import LRUCache

from lsqfront.arrays import Array, frozen
from lsqfront.callback import Callback
from lsqfront.parts import Term
from lsqfront.problem import Problem, naming
from lsqfront.requests import AnyProblem
from lsqfront.wire import Decoder
from lsqfront.wire.schema import part_messages
from lsqfront_server.engine.session.cache import MAX_DATA_SETS
from lsqfront_server.service.jobs import PROBLEMS_KEPT, Job
from lsqfront_server.service.limits import Limits


@dataclass
class _Kept:
    """The problems of one structure, by `Job.problem_key`. The latest comes last."""

    nbytes: int
    """Of the first, with its operators."""
    problems: dict[str, AnyProblem] = field(default_factory=dict)
    sides: dict[str, Array] = field(default_factory=dict)
    """By handle, the bytes of each array of data of the latest."""

    @property
    def total_bytes(self) -> int:
        others = [p for p in self.problems.values() if isinstance(p, Problem)][1:]
        data = (getattr(part, name) for p in others for part in p.parts for name in part.DATA)
        sides = {id(side): side for side in data}
        return self.nbytes + sum(side.nbytes for side in sides.values() if side is not None)


class DecodedProblems:
    """Their keys differ from token to token, so no token gets at another's."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._kept: LRUCache[str, tuple[_Kept, int]]
        self._kept = LRUCache(max(limits.cache_bytes // 2, 1), lambda entry: entry[1])

    def clear(self) -> None:
        self._kept.clear()

    def request(
        self,
        job: Job,
        message: Any,
        fetch: Callable[[str], Array],
        callback: Callable[[bool], Callback],
    ) -> Any:
        """Decodes the job's request, fetching only the uploads that the worker lacks."""
        kept = self._kept.get(job.structure_key, (None, 0))[0]
        arrays = dict(kept.sides) if kept else {}

        def load(handle: str) -> Array:
            if handle not in arrays:
                arrays[handle] = frozen(fetch(handle))
            return arrays[handle]

        decoder = Decoder(load, callback, self._limits.inspect)
        if kept is None:
            request = decoder.read(message)
            kept = _Kept(len(job.request) + sum(array.nbytes for array in arrays.values()))
        else:
            problem = kept.problems.get(job.problem_key) or self._with_data(kept, message, decoder)
            request = decoder.read(message, problem=problem)
        if getattr(request.problem, "callback", None) is None:
            kept.sides = {h: arrays[h] for h in _side_handles(message.problem) if h in arrays}
            self._keep(job, kept, request.problem)
        return request

    def _with_data(self, kept: _Kept, message: Any, decoder: Decoder) -> Problem:
        """It refuses whatever decoding the whole would."""
        known, sides = next(iter(kept.problems.values())), []
        assert isinstance(known, Problem)
        for part, (_, sent, data) in zip(known.parts, part_messages(message.problem), strict=True):
            structure = {f.name: getattr(part, f.name) for f in fields(part) if f.name not in data}
            with naming(f"{'Term' if isinstance(part, Term) else 'Constraint'} {sent.name!r}"):
                sides.append(decoder.read(sent, **structure).right_hand_side)
        problem = known.with_right_hand_sides(sides)
        self._limits.inspect(problem)
        return problem

    def _keep(self, job: Job, kept: _Kept, problem: AnyProblem) -> None:
        others = [pair for pair in kept.problems.items() if pair[0] != job.problem_key]
        kept.problems = dict([*others[1 - MAX_DATA_SETS :], (job.problem_key, problem)])
        room = self._kept.maxsize
        if kept.total_bytes > room:
            kept.problems = {job.problem_key: problem}
        # A problem too large for the cache stays on alone: its next request is the likeliest.
        size = min(max(kept.total_bytes, room / PROBLEMS_KEPT), room)
        self._kept[job.structure_key] = kept, int(size)


def _side_handles(problem: Any) -> list[str]:
    return [getattr(part, name).handle for _, part, data in part_messages(problem) for name in data]
