"""Minimises Σₖ λₖ‖Aₖx − bₖ‖² on a grid where the cosine transform makes every Aₖ diagonal.

That holds for the identity, for differences along the axes, and for a symmetric blur with a
reflecting boundary (Ng, Chan and Tang, SIAM J. Sci. Comput. 21, 1999). Each frequency is then a
problem in one unknown, so every weight and limit is exact and the costs need no x.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import scipy.fft

from lsqfront.arrays import Array
from lsqfront.ops import Convolution, GridDifferences, Identity
from lsqfront.ops.convolution import fft_workers
from lsqfront_server.engine.backend.memory import require_fit
from lsqfront_server.engine.backend.norms import norm
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.weights import Weights
from lsqfront_server.engine.solvers.contract import Answer, Goal, System
from lsqfront_server.engine.solvers.grid.cosine import TRANSFORM_ERROR, Spectrum
from lsqfront_server.engine.solvers.tagged import TaggedMethod

if TYPE_CHECKING:
    from lsqfront_server.engine.solvers.grid.denoising import Denoiser

CHUNK = 65_536
"""Frequencies handled at a time, so that NumPy's temporaries stay in the cache. A grid of up to
this many cells starts no threads, and so does not load Numba."""
SMALL_MEAN = 1e-4
"""A mean this far below the data loses four digits in the transform, so it is summed exactly."""


@dataclass(frozen=True, eq=False)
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
        self._transforms: WeakKeyDictionary[RightHandSide, list[_Data | None]] = WeakKeyDictionary()
        self.denoisers: WeakKeyDictionary[RightHandSide, Denoiser] = WeakKeyDictionary()

    def cores_at(self, weights: Weights) -> System:
        return _Filter(self, weights)

    @property
    def nbytes(self) -> int:
        arrays = len(self.denoisers) + sum(spectrum.is_stored for spectrum in self.spectra)
        arrays += sum(data is not None for held in self._transforms.values() for data in held)
        return super().nbytes + 8 * self.cores.size * arrays

    def data(self, rhs: RightHandSide) -> list[_Data | None]:
        if rhs not in self._transforms:
            self._transforms[rhs] = [
                None if target is None else self._transformed(term, target)
                for term, target in enumerate(rhs.terms)
            ]
        return self._transforms[rhs]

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


class _Frequencies(NamedTuple):
    """A run of frequencies. The lists have an entry for each term: an array, or one number.

    A frequency takes its weights from the first lexicographic level that constrains it.
    """

    values: list[Any]
    """The singular values s."""
    weights: list[Any]
    curvatures: list[Any]
    """λs². A last entry, for ‖x‖², is 1 where no level constrains the frequency."""
    inverse: Array
    """One over the sum of the curvatures."""

    def unexplained(self, term: int) -> Array:
        """The share of a term's data that x leaves unfitted. It is 1 − λs² / Σλs², uncancelled."""
        return np.asarray(_sum(self.curvatures, but=term) * self.inverse)


class _Filtered(NamedTuple):
    """What a run of coefficients adds to the answer."""

    costs: Array
    size: float
    noise: float
    """The size of the data times their largest gain."""
    blur_error: float
    """A bound on what the uncertainty of a blur's spectrum does to the coefficients."""
    rank: int


class _Filter(System):
    def __init__(self, method: CosineTransform, weights: Weights) -> None:
        self._method = method
        self._levels = list(map(_centred, weights.lexicographic_levels()))

    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        answer = self._denoised(rhs, goal)
        return answer if answer and answer.error <= goal.tol else self._filtered(rhs, goal)

    def _denoised(self, rhs: RightHandSide, goal: Goal) -> Answer | None:
        """Twice as quick on a large grid, for ‖x − b‖², differences and ‖x‖² at finite weights."""
        method, model = self._method, self._method.cores
        given = [k for k, target in enumerate(rhs.terms) if target is not None]
        others = [k for k, t in enumerate(model.terms) if not isinstance(t.operator, Identity)]
        if model.size <= CHUNK or not len(self._levels) == len(given) == len(others) == 1:
            return None
        (weights,), (fit,), (smooth,) = self._levels, given, others
        differences = model.terms[smooth].operator
        if fit == smooth or not isinstance(differences, GridDifferences):
            return None
        fit_weight, stiffness = float(weights[fit]), float(weights[smooth])
        size_weight = float(np.delete(weights, [fit, smooth]).sum())
        if not 1e-100 * (stiffness + size_weight) < fit_weight < 1e100 * stiffness:
            return None
        if rhs not in method.denoisers:
            from lsqfront_server.engine.solvers.grid.denoising import Denoiser

            image = np.asarray(rhs.terms[fit]).reshape(method.grid)
            method.denoisers[rhs] = Denoiser(image, differences.spacing)
        denoiser = method.denoisers[rhs]
        found = denoiser.solve(fit_weight / stiffness, size_weight / stiffness)
        if not 1e-250 < found.size < math.inf:  # The kernel's sums of squares left the range.
            return None
        costs = np.full(len(model.terms), found.size)
        costs[fit], costs[smooth] = found.fit, found.roughness
        x = denoiser.cells(found.coefficients) if goal.needs_x or model.blocks else None
        error = _relative_error(model, found.error_bound, math.sqrt(found.size), x)
        return Answer(x, error, costs, rank=model.size)

    def _filtered(self, rhs: RightHandSide, goal: Goal) -> Answer:
        method, model = self._method, self._method.cores
        data, coefficients = method.data(rhs), np.empty(model.size)
        chunks = _over_chunks(lambda span: self._filter(span, data, coefficients[span]), model.size)
        costs, sizes, noises, blur_errors, ranks = zip(*chunks, strict=True)
        unreachable = [0.0 if given is None else given.unreachable for given in data]
        size = math.hypot(*sizes)
        bound = TRANSFORM_ERROR * (len(data) * max(noises) + size) + math.hypot(*blur_errors)
        x = method.cells(coefficients) if goal.needs_x or model.blocks else None
        error = _relative_error(model, bound, size, x)
        return Answer(x, error, np.sum([*costs, unreachable], axis=0), rank=sum(ranks))

    def residual_dof(self, term: int) -> float | None:
        model = self._method.cores
        sums = _over_chunks(lambda s: self._frequencies(s).unexplained(term).sum(), model.size)
        return float(model.terms[term].rows - model.size + sum(sums))

    def _filter(self, span: slice, data: list[_Data | None], out: Array) -> _Filtered:
        """Sets `out` to a run of the coefficients of x."""
        values, weights, curvatures, inverse = run = self._frequencies(span)
        spectra, first = self._method.spectra, int(span.start == 0)
        shares: list[Any] = [0.0] * len(data)
        noise, blur_error, costs = 0.0, 0.0, np.zeros(len(data))
        for k, given in enumerate(data):
            if given is not None:
                gain = weights[k] * values[k] * inverse
                sizes = np.abs(gain) if spectra[k].uncertainty else gain  # Only a blur has signs.
                largest = sizes[first:].max(initial=0.0)
                noise = max(noise, given.size * largest, first * given.mean_size * sizes[0])
                is_alone = data.count(None) == len(data) - 1
                shares[k] = np.multiply(gain, given.coefficients[span], out if is_alone else gain)
        out[:] = _sum(shares)
        size = norm(out)
        for k, given in enumerate(data):
            if given is None:
                misfit = values[k] * out if np.ndim(values[k]) else out
            else:
                # The term's own share is left out of both sides, since it would cancel.
                misfit = run.unexplained(k)
                misfit *= given.coefficients[span]
                if np.ndim(others := _sum(shares, but=k)):
                    misfit -= values[k] * others
            length = size if misfit is out else norm(misfit)
            costs[k] = length * length
            if uncertainty := spectra[k].uncertainty:
                response = weights[k] * inverse
                moved = norm(response * values[k] * out) + norm(response * misfit)
                blur_error = math.hypot(blur_error, uncertainty * moved)
        rank = out.size - int(np.count_nonzero(curvatures[-1]))
        return _Filtered(costs, size, float(noise), blur_error, rank)

    def _frequencies(self, span: slice) -> _Frequencies:
        spectra = self._method.spectra
        values = [s.values if isinstance(s.values, float) else s.values[span] for s in spectra]
        weights: list[Any] = [0.0] * len(values)
        curvatures: list[Any] = [0.0] * len(values)
        free: Any = 1.0
        for level in self._levels or [np.zeros(0)]:
            for k in np.flatnonzero(level):
                weights[k] = level[k] * free
                curvatures[k] = weights[k] * values[k] * values[k]
            total = np.broadcast_to(_sum(curvatures), span.stop - span.start)
            if any(isinstance(c, float) and c > 0 for c in curvatures) or total.min() > 0:
                return _Frequencies(values, weights, [*curvatures, 0.0], 1 / total)
            free = (total == 0).astype(float)
        return _Frequencies(values, weights, [*curvatures, free], 1 / (total + free))


def _relative_error(model: Model, bound: float, size: float, x: Array | None) -> float:
    """Beside the size of x, or of its smallest block."""
    if x is not None:
        size = min((norm(x[block]) for block in model.blocks), default=size)
    return 0.0 if bound == 0 else bound / size if 0 < size < math.inf else math.inf


def _over_chunks(work: Callable[[slice], Any], size: int) -> list[Any]:
    if size <= CHUNK:
        return [work(slice(0, size))]
    from lsqfront_server.engine.backend.threads import over_ranges

    return over_ranges(lambda *ends: work(slice(*ends)), [*range(0, size, CHUNK), size])


def _sum(parts: list[Any], but: int = -1) -> Any:
    """Of all the parts, or all but one, with no pass spent on adding zero."""
    kept = [part for k, part in enumerate(parts) if k != but and (np.ndim(part) or part)]
    return sum(kept[1:], kept[0]) if kept else 0.0


def _centred(weights: Array) -> Array:
    """The same ratios about a geometric mean of 1, where none overflows or underflows."""
    roots = np.sqrt(weights[weights > 0])
    if roots.size and roots.max() * 1e-200 > roots.min():
        raise Unsuited("the weights span more than 400 decades")
    return weights / roots.max() / roots.min() if roots.size else weights
