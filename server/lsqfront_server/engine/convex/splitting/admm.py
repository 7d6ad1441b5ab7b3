"""Over-relaxed ADMM whose penalties rise in ramps."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.monitor import current
from lsqfront_server.engine.convex.splitting import gap
from lsqfront_server.engine.convex.splitting.basis import Basis, Rows, inner, rms
from lsqfront_server.engine.convex.splitting.blocks import DifferenceBlock, RowBlock
from lsqfront_server.engine.convex.splitting.form import Split
from lsqfront_server.engine.convex.splitting.gap import Candidate
from lsqfront_server.engine.convex.splitting.penalties import Penalties
from lsqfront_server.engine.convex.splitting.x_step import XStep

FIRST_RAMP, GROWTH = 10, 1.5
SINGLE_FROM = 50_000
TRACE = None


@dataclass
class Outcome:
    best: Candidate
    error: float
    iterations: int = 0


class Admm:
    def __init__(
        self, basis: Basis, split: Split, weights: Array, start: Array | None, tol: float
    ) -> None:
        self._basis, self.split, self.weights = basis, split, weights
        x, spread = _first_guess(basis, split)
        x = x if start is None else basis.inward(start)
        self._weigh_blocks()
        self._penalties = Penalties(split, weights, spread)
        is_single = x.size >= SINGLE_FROM and tol >= 1e-5 and self._is_moderate(x, spread)
        x = np.array(x, np.float32 if is_single else float, order="C")
        for block in split.blocks:
            block.start(x)
        self._step = XStep(basis, split, x, weights)
        self._length, self._is_cold = FIRST_RAMP, True
        self._is_denoising = any(s.rows.is_identity and s.target is not None for s in split.squares)

    @property
    def nbytes(self) -> int:
        return self._step.nbytes + sum(block.nbytes for block in self.split.blocks)

    def reweigh(self, weights: Array) -> None:
        """Moves to other weights, of which the same ones are positive."""
        blocks, before, self.weights = self.split.blocks, self.weights, weights
        term = self._penalties.lead.term
        ratio = float(weights[term] / before[term])
        for block in blocks:
            block.scale_dual(ratio)
        self._penalties.scale(ratio)
        self._weigh_blocks()
        if any(weights[square.term] != before[square.term] for square in self.split.squares):
            self._step = XStep(self._basis, self.split, self._step.x, weights)

    def run(self, tol: float, patience: int) -> Outcome:
        monitor, penalties, blocks = current(), self._penalties, self.split.blocks
        outcome, iterations, length = None, 0, self._length
        anchor = None if self._is_denoising else self._step.x.copy()
        while True:
            step, before = self._step, iterations
            step.set_penalties(penalties.values)
            for factor in penalties.ramp(length):
                if not monitor.step():
                    break
                for block, penalty in zip(blocks, penalties.values.tolist(), strict=True):
                    block.penalty = factor * penalty
                step.solve(factor)
                for block in blocks:
                    block.update(step.x, step.images.get(block))
                iterations += 1
            found = self._candidate()
            dual = self._dual_part(found.x, anchor) if iterations > before else math.inf
            rounding = gap.rounding_costs(self.split, len(self.weights), found.x)
            excess = found.gap + dual + 4 * float(np.finfo(found.x.dtype).eps) * found.total
            error = max(gap.relative_excess(found.total, excess), found.violation)
            if found.x.dtype == float and (found.costs <= 100 * rounding).all():
                error = found.violation
            if TRACE:
                TRACE(self, length, found, dual, error)
            has_risen = outcome is not None and found.total - found.gap > outcome.best.total
            if outcome is None or not error > outcome.error:
                outcome = Outcome(found, error)
            if not before and not self._is_cold:
                change = (error / (0.6 * tol)) ** 0.3
                self._length = max(round(length * min(max(change, 0.8), 1.4)), 6)
            penalties.adapt(found.gap, dual, has_risen)
            if error <= tol or monitor.is_stopped or iterations >= patience:
                break
            if not math.isfinite(found.total):
                break
            if found.x.dtype != float and self.weights @ rounding > 0.2 * tol * found.total:
                self._widen()
            anchor = None if anchor is None else found.x
            length = round(GROWTH * length)
        if self._is_cold:
            self._length, self._is_cold = max(round(length / GROWTH), FIRST_RAMP), False
        outcome.iterations = iterations
        return outcome

    def _candidate(self) -> Candidate:
        split, x = self.split, self._step.x
        found = gap.measured(split, self.weights, self._within_bounds(x.copy()))
        block, _ = max(zip(split.blocks, found.measures, strict=True), key=lambda p: p[1].gap)
        if isinstance(block, RowBlock) and block.rows.is_identity and not block.is_constraint:
            other = block.copy_of_x()
        elif isinstance(block, DifferenceBlock) and not block.sample()[0].any():
            means = x.mean(axis=tuple(range(1, x.ndim)), dtype=float, keepdims=True)
            other = np.full(x.shape, means, x.dtype)
        else:
            return found
        second = gap.measured(split, self.weights, self._within_bounds(other))
        return second if second.gap < found.gap else found

    def _within_bounds(self, x: Array) -> Array:
        if self.split.bounds is not None:
            lower, upper = map(self._basis.inward, self.split.bounds)
            np.clip(x, lower, upper, out=x)
        return x

    def _dual_part(self, x: Array, anchor: Array | None) -> float:
        residual, curvature = gap.dual_residual(self.split, self.weights, x), self._step.curvature
        if anchor is None and curvature.size <= x.shape[-1] and not np.ptp(curvature):
            return inner(residual, residual) / (2 * float(curvature.flat[0]))
        residual = self._basis.analyse(residual)
        proved = inner(residual / curvature, residual) / 2 if curvature.all() else math.inf
        if anchor is None:
            return proved
        move = self._basis.analyse(x - anchor)
        estimate = gap.CAUTION * inner(np.abs(move, out=move), np.abs(residual, out=residual))
        return min(proved, estimate)

    def _widen(self) -> None:
        for block in self.split.blocks:
            block.widen()
        self._step = XStep(self._basis, self.split, self._step.x.astype(float), self.weights)

    def _weigh_blocks(self) -> None:
        for block in self.split.blocks:
            block.weight = 1.0 if block.term is None else float(self.weights[block.term])

    def _is_moderate(self, x: Array, spread: float) -> bool:
        sizes = spread, *self._penalties.values, *self.weights[self.weights > 0]
        return all(1e-8 < size < 1e8 for size in sizes) and rms(x) < 100 * spread


def _first_guess(basis: Basis, split: Split) -> tuple[Array, float]:
    """A constant and one step of steepest descent on the first data, and the size of the step."""
    x = np.zeros(basis.shape)
    sources: list[tuple[Rows, Array | None, Array | None]]
    sources = [(s.rows, s.target, None) for s in split.squares]
    sources += [(b.rows, *b.data()) for b in split.blocks if isinstance(b, RowBlock)]
    for rows, target, weights in sources:
        if target is None or not target.any():
            continue
        direction = np.ones(basis.shape)
        for _ in range(2):
            image = rows.apply(direction)
            weighted = image if weights is None else image * weights
            if (energy := inner(image, weighted)) > 1e-20 * rows.stiffness * inner(
                direction, direction
            ):
                length = inner(weighted, target) / energy
                x += length * direction
                target = target - length * image
            direction = rows.adjoint(target if weights is None else target * weights)
        break
    return x, float(x.std()) or rms(x) or 1.0
