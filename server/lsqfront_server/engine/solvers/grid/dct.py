"""Minimises Σₖ λₖ‖Aₖx − bₖ‖² on a grid where the cosine transform makes every Aₖ diagonal.

That holds for the identity, for differences along the axes, and for a symmetric blur with a
reflecting boundary (Ng, Chan and Tang, SIAM J. Sci. Comput. 21, 1999). Each frequency is then a
problem in one unknown, so every weight and limit is exact and the costs need no x.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
import scipy.fft

from lsqfront.arrays import Array
from lsqfront.ops import Convolution, GridDifferences, Identity
from lsqfront.ops.convolution import fft_workers
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.backend.norms import norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.operators.part import WeightedOperator
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal, System
from lsqfront_server.engine.solvers.grid.cosine import TRANSFORM_ERROR, Spectrum
from lsqfront_server.engine.solvers.tagged import TaggedMethod

if TYPE_CHECKING:
    from lsqfront_server.engine.solvers.grid.denoising import Denoiser

CHUNK = 65_536
"""Frequencies handled at a time, so that NumPy's temporaries stay in the cache. A grid of up to
this many cells loads no compiled kernels and starts no threads."""
SMALL_MEAN = 1e-4
"""A mean this far below the data loses four digits in the transform, so it is summed exactly."""


@dataclass(frozen=True)
class _Data:
    """A term's right-hand side in the cosine basis."""

    coefficients: Array
    size: float
    """What the transform's rounding error is relative to."""
    mean_size: float
    """The same, for the first coefficient."""
    unreachable: float = 0.0
    """The part of the cost that no x changes."""


class CosineTransform(TaggedMethod):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        model = self.cores
        gridded = GridDifferences, Convolution
        grids = {term.operator.grid for term in model.terms if isinstance(term.operator, gridded)}
        if model.constraints or len(grids) != 1:
            raise Unsuited("it needs terms on one grid, and no constraints")
        require_fit(8 * model.size * (2 * len(model.terms) + 2), model.memory_bytes, "the spectra")
        self.grid = grids.pop()
        self.spectra = list(map(Spectrum, model.terms))
        self._denoisers: WeakKeyDictionary[RightHandSide, Denoiser] = WeakKeyDictionary()
        self._transforms: WeakKeyDictionary[RightHandSide, list[_Data | None]] = WeakKeyDictionary()

    def cores_at(self, weights: Weights) -> System:
        return _Filter(self, weights)

    @property
    def nbytes(self) -> int:
        arrays = len(self._denoisers) + sum(spectrum.is_stored for spectrum in self.spectra)
        arrays += sum(data is not None for held in self._transforms.values() for data in held)
        return super().nbytes + 8 * self.cores.size * arrays

    def data(self, rhs: RightHandSide) -> list[_Data | None]:
        if rhs not in self._transforms:
            self._transforms[rhs] = [
                None if target is None else self._transformed(term, target)
                for term, target in enumerate(rhs.terms)
            ]
        return self._transforms[rhs]

    def denoiser(self, rhs: RightHandSide, fit: int, smooth: int) -> Denoiser:
        from lsqfront_server.engine.solvers.grid.denoising import Denoiser

        if rhs not in self._denoisers:
            differences = self.cores.terms[smooth].operator
            assert isinstance(differences, GridDifferences)
            image = np.asarray(rhs.terms[fit]).reshape(self.grid)
            self._denoisers[rhs] = Denoiser(image, differences.spacing)
        return self._denoisers[rhs]

    def cells(self, coefficients: Array) -> Array:
        """The inverse transform, which may overwrite its input."""
        options = {"norm": "ortho", "overwrite_x": True, "workers": fft_workers(coefficients.size)}
        return np.asarray(scipy.fft.idctn(coefficients.reshape(self.grid), **options)).ravel()

    def _forward(self, cells: Array) -> Array:
        workers = fft_workers(cells.size)
        coefficients = scipy.fft.dctn(cells.reshape(self.grid), norm="ortho", workers=workers)
        return np.asarray(coefficients).ravel()

    def _transformed(self, term: int, target: Array) -> _Data:
        operator = self.cores.terms[term].operator
        if isinstance(operator, GridDifferences):
            # With D = U S Vᵀ, the coefficients are Uᵀb = S⁻¹VᵀDᵀb.
            inverse = np.r_[0.0, 1 / np.asarray(self.spectra[term].values)[1:]]
            coefficients = inverse * self._forward(adjoint := operator.adjoint(target))
            rest = norm(target - operator.apply(self.cells(inverse * coefficients)))
            return _Data(
                coefficients, norm(target) + inverse.max() * norm(adjoint), 0.0, rest * rest
            )
        coefficients, size = self._forward(target), norm(target)
        if abs(coefficients[0]) >= SMALL_MEAN * size:
            return _Data(coefficients, size, size)
        # Heavy smoothing leaves only the mean, however small it is.
        coefficients[0] = math.fsum(target) / math.sqrt(target.size)
        return _Data(coefficients, size, abs(coefficients[0]))


class _Filter(System):
    def __init__(self, method: CosineTransform, weights: Weights) -> None:
        self._method = method
        self._levels = list(map(_centred, weights.lexicographic_levels()))

    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        answer = self._denoised(rhs, goal)
        return answer if answer and answer.error <= goal.tol else self._general(rhs, goal)

    def residual_dof(self, term: int) -> float | None:
        def unexplained(span: slice) -> float:
            *_, stiffness, inverse = self._eigenvalues_over(span)
            return float(np.sum(_others(dict(enumerate(stiffness)), term) * inverse))

        model = self._method.cores
        return model.terms[term].rows - model.size + sum(_over_chunks(unexplained, model.size))

    def _denoised(self, rhs: RightHandSide, goal: Goal) -> Answer | None:
        """Twice as quick, for ‖x − b‖², differences and ‖x‖² at finite weights."""
        method, terms = self._method, self._method.cores.terms
        roles = _fit_and_smooth(terms, rhs)
        if method.cores.size <= CHUNK or len(self._levels) != 1 or roles is None:
            return None
        (weights,), (fit, smooth) = self._levels, roles
        fit_weight, stiffness = float(weights[fit]), float(weights[smooth])
        size_weight = float(np.delete(weights, roles).sum())
        if not 1e-100 * (stiffness + size_weight) < fit_weight < 1e100 * stiffness:
            return None
        denoiser = method.denoiser(rhs, fit, smooth)
        found = denoiser.solve(fit_weight / stiffness, size_weight / stiffness)
        if not 1e-250 < found.size < math.inf:  # The kernels' sums of squares left the range.
            return None
        costs = np.full(len(terms), found.size)
        costs[fit], costs[smooth] = found.fit, found.roughness
        x = denoiser.cells(found.coefficients) if goal.needs_x or method.cores.blocks else None
        error = self._relative(found.error_bound, math.sqrt(found.size), x)
        return Answer(x, error, costs, rank=method.cores.size)

    def _general(self, rhs: RightHandSide, goal: Goal) -> Answer:
        method, model = self._method, self._method.cores
        data, coefficients = method.data(rhs), np.empty(model.size)
        chunks = _over_chunks(lambda span: self._filter(span, data, coefficients[span]), model.size)
        costs, sizes, noises, blur_errors, ranks = zip(*chunks, strict=True)
        unreachable = [0.0 if given is None else given.unreachable for given in data]
        size = math.hypot(*sizes)
        error_bound = TRANSFORM_ERROR * (len(data) * max(noises) + size) + math.hypot(*blur_errors)
        x = method.cells(coefficients) if goal.needs_x or model.blocks else None
        error, total = self._relative(error_bound, size, x), np.sum([*costs, unreachable], axis=0)
        return Answer(x, error, total, rank=sum(ranks))

    def _relative(self, error_bound: float, size: float, x: Array | None) -> float:
        if x is not None:
            size = min((norm(x[block]) for block in self._method.cores.blocks), default=size)
        return 0.0 if error_bound == 0 else error_bound / size if 0 < size < math.inf else math.inf

    def _filter(
        self, span: slice, data: list[_Data | None], coefficients: Array
    ) -> tuple[Array, float, float, float, int]:
        """Sets a run of coefficients. Returns their costs, norm, noise, blur error and rank.

        The noise is the data's size times its largest gain. The blur error bounds what the
        uncertainty of a blur's spectrum may do to the coefficients.
        """
        values, weights, stiffness, inverse = self._eigenvalues_over(span)
        shares, noise, blur_error, costs = {}, 0.0, 0.0, np.zeros(len(data))
        for k, given in enumerate(data):
            if given is not None:
                gain = weights[k] * values[k] * inverse
                shares[k] = gain * given.coefficients[span]
                if span.start == 0:
                    noise, gain = max(noise, given.mean_size * abs(gain[0])), gain[1:]
                noise = max(noise, given.size * _largest(gain))
        coefficients[:] = _others(shares, -1)
        size = norm(coefficients)
        for k, given in enumerate(data):
            misfit = (
                values[k] * coefficients if given is None and np.ndim(values[k]) else coefficients
            )
            if given is not None:
                # The term's own share is left out of both sides, since it would cancel.
                misfit = _others(dict(enumerate(stiffness)), k) * inverse * given.coefficients[span]
                if len(shares) > 1:
                    misfit -= values[k] * _others(shares, k)
            length = size if misfit is coefficients else norm(misfit)
            costs[k] = length * length
            if uncertainty := self._method.spectra[k].uncertainty:
                response = weights[k] * inverse
                moved = norm(response * values[k] * coefficients) + norm(response * misfit)
                blur_error = math.hypot(blur_error, uncertainty * moved)
        return (
            costs,
            size,
            noise,
            blur_error,
            coefficients.size - int(np.count_nonzero(stiffness[-1])),
        )

    def _eigenvalues_over(self, span: slice) -> tuple[list[Any], list[Any], list[Any], Array]:
        """For a run of frequencies: the terms' singular values s, weights λ and λs², and 1 / Σλs².

        A frequency takes its weights from the first level that constrains it. A last λs²,
        that of ‖x‖², is 1 where no level does.
        """
        spectra = self._method.spectra
        values = [s.values if isinstance(s.values, float) else s.values[span] for s in spectra]
        weights: list[Any] = [0.0] * len(values)
        stiffness: list[Any] = [0.0] * len(values)
        total = np.zeros(span.stop - span.start)
        free: Any = 1.0
        for level in self._levels:
            for k in np.flatnonzero(level):
                weights[k] = level[k] * free
                stiffness[k] = weights[k] * values[k] * values[k]
                total += stiffness[k]
            free = 0.0 if total.min() > 0 else (total == 0).astype(float)
        return values, weights, [*stiffness, free], 1 / (total + free)


def _fit_and_smooth(
    terms: tuple[WeightedOperator, ...], rhs: RightHandSide
) -> tuple[int, int] | None:
    """The only term with data and the only differences, if all but those are identities."""
    given = [k for k, target in enumerate(rhs.terms) if target is not None]
    others = [k for k, term in enumerate(terms) if not isinstance(term.operator, Identity)]
    if len(given) != 1 or len(others) != 1 or given == others:
        return None
    return (given[0], others[0]) if isinstance(terms[others[0]].operator, GridDifferences) else None


def _over_chunks(work: Callable[[slice], Any], size: int) -> list[Any]:
    if size <= CHUNK:
        return [work(slice(0, size))]
    from lsqfront_server.engine.backend.threads import over_ranges

    return over_ranges(lambda *ends: work(slice(*ends)), [*range(0, size, CHUNK), size])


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
