"""Minimises Σₖ λₖ‖Aₖx − bₖ‖² on a grid where the cosine transform makes every Aₖ diagonal.

That holds for the identity, for differences along the axes, and for a symmetric blur with a
reflecting boundary (Ng, Chan and Tang, SIAM J. Sci. Comput. 21, 1999). Each frequency is then a
problem in one unknown, so every weight and limit is exact and the costs need no x.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import scipy.fft

from lsqfront.arrays import Array
from lsqfront.ops import Identity
from lsqfront.ops.convolution import Convolution, fft_workers
from lsqfront.ops.grid import GridDifferences
from lsqfront_server.engine.method import Answer, Goal, Method, System, Unsuited
from lsqfront_server.engine.model import EPS, Model, Part, Targets, norm
from lsqfront_server.engine.weights import Weights

CHUNK = 65_536
"""Frequencies handled at a time, so that NumPy's temporaries stay in the cache."""
TRANSFORM_ERROR = 8 * EPS
"""Of a fast transform, relative to the norm of its input."""


@dataclass(frozen=True)
class _Spectrum:
    """A term's operator in the cosine basis, with the term's uniform row weight."""

    values: Array | float
    row_weight: float
    uncertainty: float = 0.0
    """The absolute error of a value. Zero means that each is right to rounding."""


@dataclass(frozen=True)
class _Data:
    """A term's right-hand side in the cosine basis."""

    waves: Array
    size: float
    """What the transform's rounding error is relative to."""
    mean_size: float
    """The same, for the first wave."""
    unreachable: float = 0.0
    """The part of the cost that no x changes."""


class CosineTransform(Method):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        gridded = GridDifferences, Convolution
        grids = {term.operator.grid for term in model.terms if isinstance(term.operator, gridded)}
        if model.constraints or len(grids) != 1:
            raise Unsuited("it needs terms on one grid, and no constraints")
        if 8 * model.size * (2 * len(model.terms) + 2) > model.memory_bytes:
            raise Unsuited("the spectra would not fit in memory")
        self.grid = grids.pop()
        row_weights = [_uniform_row_weight(term) for term in model.terms]
        self.spectra = list(map(_spectrum, model.terms, row_weights))
        self._data: WeakKeyDictionary[Targets, list[_Data | None]] = WeakKeyDictionary()

    def at(self, weights: Weights) -> System:
        return _Filter(self, weights)

    @property
    def nbytes(self) -> int:
        arrays = sum(np.ndim(spectrum.values) for spectrum in self.spectra)
        arrays += sum(data is not None for held in self._data.values() for data in held)
        return 8 * self.model.size * arrays

    def data(self, targets: Targets) -> list[_Data | None]:
        if targets not in self._data:
            self._data[targets] = [
                None if target is None else self._transformed(term, target)
                for term, target in enumerate(targets.terms)
            ]
        return self._data[targets]

    def cells(self, waves: Array) -> Array:
        """The inverse transform, which may overwrite its input."""
        options = {"norm": "ortho", "overwrite_x": True, "workers": fft_workers(waves.size)}
        return np.asarray(scipy.fft.idctn(waves.reshape(self.grid), **options)).ravel()

    def _waves(self, cells: Array) -> Array:
        workers = fft_workers(cells.size)
        waves = scipy.fft.dctn(cells.reshape(self.grid), norm="ortho", workers=workers)
        return np.asarray(waves).ravel()

    def _transformed(self, term: int, target: Array) -> _Data:
        operator = self.model.terms[term].operator
        if isinstance(operator, GridDifferences):
            # With D = U S Vᵀ, the waves are Uᵀb = S⁻¹VᵀDᵀb.
            inverse = np.r_[0.0, 1 / np.asarray(self.spectra[term].values)[1:]]
            waves = inverse * self._waves(pull := operator.adjoint(target))
            rest = norm(target - operator.apply(self.cells(inverse * waves)))
            return _Data(waves, norm(target) + inverse.max() * norm(pull), 0.0, rest * rest)
        waves, size = self._waves(target), norm(target)
        if abs(waves[0]) >= 1e-4 * size:
            return _Data(waves, size, size)
        # Heavy smoothing leaves only the mean, however small it is.
        waves[0] = math.fsum(target) / math.sqrt(target.size)
        return _Data(waves, size, abs(waves[0]))


class _Filter(System):
    def __init__(self, method: CosineTransform, weights: Weights) -> None:
        self._method = method
        row_weights = np.array([spectrum.row_weight for spectrum in method.spectra])
        self._tiers = [_centred(_centred(tier) * row_weights) for tier in weights.tiers()]

    def solve(self, targets: Targets, goal: Goal) -> Answer:
        method, model = self._method, self._method.model
        data = method.data(targets)
        waves, costs = np.zeros(model.size), np.zeros(len(data))
        noise, doubt, rank = 0.0, 0.0, model.size
        for span, values, weights, stiffness, inverse in self._chunks():
            rank -= int(np.count_nonzero(stiffness[-1]))
            shares = {}
            for k, given in enumerate(data):
                if given is not None:
                    gain = weights[k] * values[k] * inverse
                    shares[k] = gain * given.waves[span]
                    waves[span] += shares[k]
                    if span.start == 0:
                        noise, gain = max(noise, given.mean_size * abs(gain[0])), gain[1:]
                    noise = max(noise, given.size * _largest(gain))
            for k, given in enumerate(data):
                misfit = waves[span] if given is None else _others(shares, k)
                misfit = misfit if np.ndim(values[k]) == 0 else values[k] * misfit
                if given is not None:
                    # The term's own share is left out of both sides, since it would cancel.
                    rest = _others(dict(enumerate(stiffness)), k) * inverse
                    misfit = misfit - rest * given.waves[span]
                costs[k] += misfit @ misfit
                if uncertainty := method.spectra[k].uncertainty:
                    moved = np.abs(misfit) + np.abs(values[k] * waves[span])
                    doubt = math.hypot(doubt, uncertainty * norm(weights[k] * inverse * moved))
        for k, given in enumerate(data):
            costs[k] += 0.0 if given is None else given.unreachable
            costs[k] *= method.spectra[k].row_weight

        size = norm(waves)
        slip = TRANSFORM_ERROR * (len(data) * noise + size) + doubt
        x = method.cells(waves) if goal.needs_x or model.blocks else None
        if x is not None and model.blocks:
            size = min(norm(x[block]) for block in model.blocks)
        error = 0.0 if slip == 0 else slip / size if 0 < size < math.inf else math.inf
        return Answer(x, error, costs, rank=rank)

    def freedom(self, term: int) -> float | None:
        model = self._method.model
        if not self._method.spectra[term].row_weight:
            return 0.0
        unexplained = sum(
            float(np.sum(_others(dict(enumerate(stiffness)), term) * inverse))
            for *_, stiffness, inverse in self._chunks()
        )
        return model.terms[term].rows - model.size + unexplained

    def _chunks(self) -> Iterator[tuple[slice, list[Any], list[Any], list[Any], Array]]:
        """For each run of frequencies: the terms' values, weights and stiffnesses, and 1 / Σ.

        A frequency takes its weights from the first tier that constrains it. A last stiffness,
        that of ‖x‖², is 1 where no tier does.
        """
        size, spectra = self._method.model.size, self._method.spectra
        for start in range(0, size, CHUNK):
            span = slice(start, min(start + CHUNK, size))
            values = [s.values if isinstance(s.values, float) else s.values[span] for s in spectra]
            weights: list[Any] = [0.0] * len(values)
            stiffness: list[Any] = [0.0] * len(values)
            total = np.zeros(span.stop - start)
            free: Any = 1.0
            for tier in self._tiers:
                for k in np.flatnonzero(tier):
                    weights[k] = tier[k] * free
                    stiffness[k] = weights[k] * values[k] * values[k]
                    total += stiffness[k]
                free = 0.0 if total.min() > 0 else (total == 0).astype(float)
            yield span, values, weights, [*stiffness, free], 1 / (total + free)


def _others(parts: dict[int, Any], term: int) -> Any:
    """The sum of all parts but one, with no pass spent on adding zero."""
    kept = [part for k, part in parts.items() if k != term and (np.ndim(part) or part)]
    return sum(kept[1:], kept[0]) if kept else 0.0


def _largest(values: Array) -> float:
    return float(max(values.max(initial=0.0), -values.min(initial=0.0)))


def _centred(weights: Array) -> Array:
    """The same ratios about a geometric mean of 1, where none overflows or underflows."""
    roots = np.sqrt(weights[weights > 0])
    if roots.size and roots.max() * 1e-200 > roots.min():
        raise Unsuited("the weights span more than 400 decades")
    return weights / roots.max() / roots.min() if roots.size else weights


def _uniform_row_weight(term: Part) -> float:
    weights = term.row_weights
    if weights is None or weights.size == 0:
        return 1.0
    if weights.min() != weights.max():
        raise Unsuited(f"the rows of {term.name!r} differ in weight")
    return float(weights[0])


def _spectrum(term: Part, row_weight: float) -> _Spectrum:
    operator = term.operator
    if isinstance(operator, Identity):
        return _Spectrum(1.0, row_weight)
    if isinstance(operator, GridDifferences) and not operator.diagonals:
        return _Spectrum(np.sqrt(operator.spectrum()).ravel(), row_weight)
    if isinstance(operator, Convolution) and operator.is_cosine_diagonal(4 * EPS):
        total = float(np.abs(operator.kernel).sum())
        if 1e-40 < total < 1e40:
            values = _blur_eigenvalues(operator).ravel()
            values[np.abs(values) <= 2 * EPS * total] = 0
            return _Spectrum(values, row_weight, TRANSFORM_ERROR * total)
    raise Unsuited(f"the cosine transform does not make {term.name!r} diagonal")


def _blur_eigenvalues(blur: Convolution) -> Array:
    """Reflection makes the grid periodic at twice its size, where the kernel's FFT is real."""
    values = blur.kernel
    for side in blur.grid:
        taps = len(values)
        wrapped = np.zeros((2 * side, *values.shape[1:]))
        np.add.at(wrapped, (np.arange(taps) - taps // 2) % (2 * side), values)
        waves = scipy.fft.rfft(wrapped, axis=0, workers=fft_workers(wrapped.size))
        values = np.moveaxis(waves[:side].real, 0, -1)
    return np.ascontiguousarray(values)
