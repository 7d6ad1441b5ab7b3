"""Constraints that depend linearly on the others, and so stay out of the system at the knots."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from lsqfront.arrays import Array
from lsqfront.ops.dynamics import Outputs
from lsqfront_server.engine.backend.norms import EPS
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.solvers.contract import Answer
from lsqfront_server.engine.solvers.riccati.knots import KnotSystem
from lsqfront_server.engine.solvers.riccati.precision import Wide, definite_inverse
from lsqfront_server.engine.solvers.riccati.refinement import Refined
from lsqfront_server.engine.solvers.riccati.structure import Structure

MAX_COMPROMISED = 256
"""Each costs three solves, and together they make a dense system in long double."""
TARGETS_NAMED = 8


@dataclass(frozen=True, eq=False)
class DependentConstraints:
    structure: Structure
    system: KnotSystem
    active: Array
    """Marks the structure's rows that are in the system."""
    dependent: Array
    """The numbers of the dependent rows."""

    def gaps(self, refined: Refined, values: Array) -> tuple[Array, float]:
        """How far each row is from its value, or 0 where rounding explains it.

        Also the largest gap so explained, relative to the states, which counts as error.
        """
        rows, system = self.structure.rows[self.dependent], self.system
        if not len(rows):
            return np.zeros(0), 0.0
        if not np.isfinite(refined.vector).all():
            raise Unsuited("the states overflow")
        states = np.abs(system.path(refined.vector)[:, rows.C.shape[1] :])
        terms = rows.C * system.states(refined.vector, rows)
        sensitivity = system.states(refined.sensitivity, rows) + 8 * EPS * states[0]
        allowed = (64 * EPS * np.abs(terms) + np.abs(rows.C) * sensitivity).sum(axis=1)
        gaps = values[self.dependent] - terms.sum(axis=1)
        explained = np.abs(gaps) <= allowed
        sizes = np.abs(rows.C).sum(axis=1) * states.max()
        tolerated = (np.abs(gaps) / sizes)[explained & (gaps != 0)].max(initial=0)
        return np.where(explained, 0, gaps), float(tolerated)

    def compromise(self, gaps: Array, weights: Array) -> tuple[Array, float]:
        """The shifts of least weighted norm that make all values reachable, and their error."""
        rows, count = self.structure.rows, len(self.dependent)
        if count > MAX_COMPROMISED or not self.system.affords(3 * count):
            raise Unsuited("too many targets of infinite weight depend on others")
        relations = np.zeros((count, len(rows)), Wide)
        for relation, row in zip(relations, self.dependent, strict=True):
            relation[self.active] = self.system.combination(rows[row[None]], np.ones(1))
            relation[row] = -1
        if np.abs(relations[:, self.structure.is_constraint]).max(initial=0) > EPS:
            raise Unsuited("targets of infinite weight depend on constraints")
        weighted = np.divide(relations, weights, out=np.zeros_like(relations), where=weights > 0)
        inverse, inversion_error = definite_inverse(
            relations @ weighted.T, "the targets of infinite weight are ill-conditioned"
        )
        return weighted.T @ (inverse @ gaps), inversion_error

    def infeasible(self, gaps: Array) -> Answer:
        """Names the rows that miss, with those that they depend on."""
        rows, model = self.structure.rows, self.structure.model
        missed = self.dependent[gaps != 0]
        peaks = np.abs(rows.C).max(axis=1)
        # Unrelated factors keep the dependencies of two rows from cancelling.
        factors = np.random.default_rng(0).uniform(1, 2, len(missed))
        factors /= np.where(peaks[missed] > 0, peaks[missed], 1)
        involved = self.system.combination(rows[missed], factors)
        conflicting = np.zeros(len(rows), bool)
        conflicting[self.active] = np.abs(involved) * peaks[self.active] > 1e-12
        conflicting[missed] = True
        conflicts, names = [], []
        for index, part in enumerate(model.constraints, len(model.terms)):
            conflicts.append(np.flatnonzero(conflicting[self.structure.places.get(index, [])]))
            outputs = part.operator
            if isinstance(outputs, Outputs) and outputs.times is not None:
                entries = np.unique(conflicts[-1] // outputs.C.shape[-2])
                names += [f"{part.name}[{i}] at time {outputs.times[i]}" for i in entries]
        more = f" and {len(names) - TARGETS_NAMED} more" if len(names) > TARGETS_NAMED else ""
        message = (
            f"No inputs lead from the start through {', '.join(names[:TARGETS_NAMED])}{more}; "
            "move these targets, or make them soft with exact=False."
        )
        return Answer(None, math.inf, conflicts=tuple(conflicts), message=message)
