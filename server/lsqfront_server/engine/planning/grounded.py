"""Sweeps terms that all ignore a constant, as on a graph, by grounding each component.

With one unknown of each component held at 0 the problem is nonsingular, so its weights share their
Cholesky factors. Its answer differs from the least-norm one by a constant on each component, and
taking means away never enlarges an error.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary, finalize

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from lsqfront.arrays import Array
from lsqfront.errors import ProblemError
from lsqfront.ops import Matrix
from lsqfront_server.engine.backend.extended import Pair, product
from lsqfront_server.engine.backend.norms import EPS, norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.planning.chain import Chain
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.products import error_within
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal, Method, System

MARGIN = 10
"""The grounded x is longer than the centred one, so it is found this much more accurately."""


class GroundedLaplacian(Method):
    takes_columns = True

    def __init__(self, model: Model, chain: type[Chain]) -> None:
        super().__init__(model)
        if model.constraints or not all(term.is_sparse_matrix for term in model.terms):
            raise Unsuited("it takes only sparse matrices, and no constraints")
        ones = Pair.of(np.ones(model.size))
        if any(product(term.matrix, ones).high.any() for term in model.terms):
            raise Unsuited("some row does not add up to exactly zero")
        rows = sp.vstack([term.matrix != 0 for term in model.terms], format="csr")
        links = sp.block_array([[None, rows.T], [sp.csr_array(rows.shape), None]], format="csr")
        labels = connected_components(links, directed=False)[1][: model.size]
        _, firsts, self._components, sizes = np.unique_all(labels)
        self._means = sp.csr_array(
            (1 / sizes[self._components], (self._components, np.arange(model.size)))
        )
        self.rank = model.size - sizes.size
        if not self.rank:
            raise Unsuited("the terms are zero")
        self.free = np.delete(np.arange(model.size), firsts)
        terms = [replace(term, operator=Matrix(term.matrix[:, self.free])) for term in model.terms]
        self.driver = chain(Model(self.rank, tuple(terms), memory_bytes=model.memory_bytes))
        try:
            _, self.cholesky = next(self.driver.methods(many=True, forced="cholesky"))
        except ProblemError as refusal:
            raise Unsuited(str(refusal)) from None
        if self.cholesky.is_expensive(many=True):
            raise Unsuited("iteration is quicker than its factors")
        self._grounded: WeakKeyDictionary[RightHandSide, RightHandSide] = WeakKeyDictionary()

    def at(self, weights: Weights) -> System:
        return _Grounded(self, weights)

    def grounded(self, rhs: RightHandSide) -> RightHandSide:
        """A copy for the driver, which would keep the original alive."""
        if rhs not in self._grounded:
            self._grounded[rhs] = replace(rhs)
            finalize(rhs, self.driver.forget, self._grounded[rhs])
        return self._grounded[rhs]

    def centred(self, free: Array) -> Array:
        x = np.zeros((self.model.size, *free.shape[1:]))
        x[self.free] = free
        return np.asarray(x - (self._means @ x)[self._components])

    @property
    def nbytes(self) -> int:
        return self.driver.nbytes + sum(12 * term.matrix.nnz for term in self.model.terms)


@dataclass(eq=False)
class _Grounded(System):
    method: GroundedLaplacian
    weights: Weights

    @property
    def rank(self) -> int:
        return self.method.rank

    def solve_columns(self, gradients: Array) -> Array:
        system = self.method.driver.system(self.method.cholesky, self.weights)
        return self.method.centred(system.solve_columns(gradients[self.method.free]))

    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        model, grounded = self.method.model, self.method.grounded(rhs)
        finer = Goal(goal.tol / MARGIN, polish=goal.polish)
        answer = self.method.driver.solve(
            self.weights, grounded, finer, many=True, forced="cholesky"
        )
        if answer.x is None:
            raise Unsuited("the terms ignore more than a constant, or nearly so")
        x = self.method.centred(answer.x)
        error = error_within(model, (answer.error + EPS * model.size**0.5) * norm(answer.x), x)
        return Answer(x, error, answer.costs, rank=self.rank, iterations=answer.iterations)
