"""Splits a model whose terms treat each channel apart into one model for each channel.

The channels may differ in row weights, bounds and data. Each gets a driver of its own, and so
the method that suits it and its own basis.
"""

from __future__ import annotations

import math
import weakref
from dataclasses import replace

import numpy as np

from lsqfront.arrays import Array, frozen
from lsqfront.ops import Channels, Identity
from lsqfront_server.engine.backend.monitor import LimitReached, current
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.operators.canonical import Tags
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.planning.chain import Chain
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal, Method, System


class SeparateChannels(Method):
    def __init__(self, model: Model, chain: type[Chain]) -> None:
        super().__init__(model)
        cores = [term.tags.core for term in model.terms if not isinstance(term.tags.core, Identity)]
        counts = {core.count if isinstance(core, Channels) else 0 for core in cores}
        if model.constraints or model.blocks or len(counts) != 1 or 0 in counts:
            raise Unsuited("it needs terms on the same channels, and no constraints or blocks")
        self.count = counts.pop()
        if self.count**2 > model.size:
            raise Unsuited("the channels are too many and too small to solve one by one")
        self.drivers = [chain(self._model_of(channel)) for channel in range(self.count)]
        self._rhs: weakref.WeakKeyDictionary[RightHandSide, list[RightHandSide]]
        self._rhs = weakref.WeakKeyDictionary()

    def at(self, weights: Weights) -> System:
        return _EachChannel(self, weights)

    @property
    def nbytes(self) -> int:
        held = sum(b.nbytes for whole in self._rhs for b in whole.terms if b is not None)
        return held + sum(driver.nbytes for driver in self.drivers)

    def rhs(self, whole: RightHandSide) -> list[RightHandSide]:
        if whole not in self._rhs:
            self._rhs[whole] = [
                RightHandSide(tuple(self.share(target, channel) for target in whole.terms))
                for channel in range(self.count)
            ]
            for driver, own in zip(self.drivers, self._rhs[whole], strict=True):
                weakref.finalize(whole, driver.forget, own)
        return self._rhs[whole]

    def share(self, values: Array | None, channel: int) -> Array | None:
        return None if values is None else frozen(values[channel :: self.count].copy())

    def _model_of(self, channel: int) -> Model:
        model, size = self.model, self.model.size // self.count
        terms = []
        for term in model.terms:
            whole = term.tags
            core = whole.core.operator if isinstance(whole.core, Channels) else Identity(size)
            tags = Tags(core, whole.scale, self.share(whole.row_scales, channel))
            weights = self.share(term.row_weights, channel)
            terms.append(WeightedOperator(term.name, tags.operator(), weights))
        own = slice(channel, None, self.count)
        bounds = model.bounds and (model.bounds[0][own].copy(), model.bounds[1][own].copy())
        memory_bytes = model.memory_bytes // self.count
        return Model(size, tuple(terms), bounds=bounds, memory_bytes=memory_bytes)


class _EachChannel(System):
    def __init__(self, method: SeparateChannels, weights: Weights) -> None:
        self._method, self._weights = method, weights

    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        method = self._method
        x = np.empty((method.model.size // method.count, method.count))
        costs, error, iterations, message = np.zeros(len(rhs.terms)), 0.0, 0, ""
        monitor = current()
        counted, limit = monitor.iterations, ""
        for channel, own in enumerate(method.rhs(rhs)):
            driver = method.drivers[channel]
            share = replace(goal, start=method.share(goal.start, channel), needs_x=True)
            monitor.iterations, monitor.limit = counted, ""  # Each channel has them all.
            try:
                answer = driver.solve(self._weights, own, share, many=not goal.polish)
            except LimitReached as stop:
                assert stop.answer is not None
                answer, limit = stop.answer, monitor.limit
            if answer.x is None:
                return Answer(None, math.inf, message=answer.message)
            if not answer.error <= goal.tol:
                message = f"in channel {channel}"
            x[:, channel] = answer.x
            costs += driver.model.costs(own, answer.x) if answer.costs is None else answer.costs
            error = float(np.max([error, answer.error]))
            iterations = max(iterations, answer.iterations)
        monitor.iterations, monitor.limit = counted + iterations * bool(monitor.depth), limit
        return Answer(x.ravel(), error, costs, iterations=iterations, message=message)
