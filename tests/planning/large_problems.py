"""Families of random problems of 250 to 20,000 unknowns, one or more for each fast method.

Each problem has a term "fit", and most have a term "penalty" whose weight varies. Kernels and
spacings are binary fractions, so `to_sparse` gives each operator's matrix without rounding.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp

import lsqfront as lf
from lsqfront import ops
from tests.planning.reference import Objective, bounded_minimiser, minimiser


@dataclass
class Case:
    problem: lf.Problem
    exponents: tuple[float, float] = (0, 0)
    """The penalty's weight lies between these powers of ten."""
    fit_is: str | None = None
    """For the limit 0: "definite" if the fit fixes x, or "exact" if its rows are independent."""
    unpenalised: np.ndarray | None = None
    """A basis of the penalty's null space, which gives the limit at infinity."""
    null_space: np.ndarray | None = None
    """A basis of the directions that no term sees."""
    iterate: bool = False
    """Whether the reference should iterate."""
    _known: dict = field(default_factory=dict, init=False)

    @property
    def limits(self):
        return [0.0] * bool(self.fit_is) + [np.inf] * (self.unpenalised is not None)

    @cached_property
    def terms(self):
        terms = self.problem.terms.items()
        return {name: Objective(t.A.to_sparse(), t.b, t.row_weights) for name, t in terms}

    def expected(self, weight, guess=None):
        """The minimiser, as columns. With bounds, `guess` only shortens the search."""
        if weight not in self._known:
            self._known[weight] = self._minimiser(weight, guess)
        return self._known[weight]

    def _minimiser(self, weight, guess):
        problem, fit = self.problem, self.terms["fit"]
        weights = problem.default_weights | {"penalty": weight}
        terms = [(weights[k], term) for k, term in self.terms.items() if 0 < weights[k] < np.inf]
        equalities = [Objective(c.C.to_sparse(), c.d) for c in problem.constraints.values()]
        if self.null_space is not None:
            equalities.append(Objective(self.null_space.T))
        if weight == np.inf:
            basis = self.unpenalised
            reduced = [(w, term.on(basis)) for w, term in terms]
            return basis @ minimiser(reduced, [rows.on(basis) for rows in equalities])[0]
        if weight == 0 and self.fit_is == "exact":
            seen = np.flatnonzero(fit.row_weights)
            equalities.append(Objective(fit.A[seen], fit.b[seen]))
            terms = [(1.0, self.terms.get("penalty") or Objective(sp.eye_array(problem.size)))]
        if problem.bounds is not None:
            return bounded_minimiser(terms, equalities, *problem.bounds, guess.ravel())
        return minimiser(terms, equalities, self.iterate)[0]


def denoising(rng, cells=None, columns=1):
    grid = _grid(rng, cells or _between(rng, 250, 12_000))
    penalty = _grid_differences(rng, grid)
    problem = _posed(ops.Identity(penalty.shape[1]), _field(rng, grid, columns), penalty)
    return Case(problem, (-4, 8), "definite", _constants(problem))


def inpainting(rng, cells=None, columns=1):
    grid = _grid(rng, cells or _between(rng, 1000, 12_000))
    penalty, size = _grid_differences(rng, grid), int(np.prod(grid))
    weights = _row_weights(rng, grid)
    problem = _posed(ops.Identity(size), _field(rng, grid, columns), penalty, weights)
    return Case(problem, (-6, 7), "exact", _constants(problem))


def photograph(rng, cells, is_weighted=False):
    """No gaps and moderate weights, so that the reference is quick at any size."""
    grid = _grid(rng, cells, axes=2)
    weights = rng.uniform(0.2, 2, np.prod(grid)) if is_weighted else None
    penalty = ops.GridDifferences(grid)
    return Case(_posed(ops.Identity(penalty.shape[1]), _field(rng, grid), penalty, weights))


def colour_inpainting(rng):
    grid, count = _grid(rng, _between(rng, 500, 3000), axes=2), int(rng.integers(2, 5))
    weights = np.column_stack([_row_weights(rng, grid) for _ in range(count)]).ravel()
    penalty = ops.Channels(ops.GridDifferences(grid), count)
    problem = _posed(ops.Identity(weights.size), _field(rng, grid, count).ravel(), penalty, weights)
    return Case(problem, (-4, 5), "exact", np.tile(np.eye(count), (np.prod(grid), 1)))


def symmetric_blur(rng, cells=None):
    grid = _grid(rng, cells or _between(rng, 300, 3000), axes=2)
    taps = np.array([[1, 2, 1], [1, 6, 1], [5, 6, 5]][rng.integers(3)])
    blur = ops.Convolution(grid, np.outer(taps, taps) / taps.sum() ** 2)
    problem = _posed(blur, _field(rng, grid), ops.GridDifferences(grid))
    return Case(problem, (-6, 5), None, _constants(problem))


def skewed_blur(rng, cells=None, taps=(3, 8)):
    grid = _grid(rng, cells or _between(rng, 400, 4000), axes=2)
    boundary = rng.choice(["reflect", "mirror", "nearest", "wrap", "constant"])
    blur = ops.Convolution(grid, rng.integers(1, 9, rng.integers(*taps, 2)) / 256, str(boundary))
    problem = _posed(blur, _field(rng, grid), ops.GridDifferences(grid))
    return Case(problem, (-2, 1), None, _constants(problem), iterate=True)


def blurred_volume(rng):
    grid = tuple(rng.integers(14, 20, 3))
    blur = ops.Convolution(grid, rng.integers(1, 9, (3, 3, 3)) / 128)
    problem = _posed(blur, _field(rng, grid), ops.GridDifferences(grid))
    return Case(problem, (-2, 1), None, _constants(problem), iterate=True)


def few_rays(rng):
    side = int(rng.integers(20, 32))
    angles = rng.uniform(0, 2 * np.pi, (2, int(side**2 * rng.uniform(0.1, 0.3))))
    angles[1] = angles[0] + np.pi + rng.uniform(-0.7, 0.7, angles.shape[1])
    ends = side * (0.5 + 0.8 * np.stack([np.cos(angles), np.sin(angles)], axis=-1))
    rays = ops.Rays((side, side), *ends)
    b = _observed(rng, rays.to_sparse(), _field(rng, rays.grid))
    problem = _posed(rays, b, ops.GridDifferences(rays.grid))
    are_independent = np.linalg.cond(rays.to_sparse().toarray()) < 1e4
    return Case(problem, (-4, 5), "exact" if are_independent else None, _constants(problem))


def smoothing(rng, size=None, columns=1):
    size, order = size or _between(rng, 250, 20_000), int(rng.integers(1, 4))
    weights = _row_weights(rng, (size,), hole=40) if rng.random() < 0.6 else None
    b = _field(rng, (size,), columns)
    problem = _posed(ops.Identity(size), b, ops.Differences(size, order), weights)
    return Case(problem, (-4, 10), "exact", np.vander(np.arange(size) - size // 2, order) * 1.0)


def filter_fit(rng):
    window = _between(rng, 250, 400)
    series = np.convolve(rng.standard_normal(window * int(rng.integers(3, 7))), rng.random(4))
    lags = ops.Lags(series, window)
    b = _observed(rng, lags.to_sparse(), _field(rng, (window,)))
    problem = _posed(lags, b, ops.Differences(window))
    return Case(problem, (-3, 7), "definite", _constants(problem))


def waypoints(rng):
    """A point mass passes near a few positions, with little thrust."""
    steps = _between(rng, 100, 3000)
    drag = rng.choice([1.0, 1 - 2.0**-6])
    dynamics = ops.Dynamics([[1, 1 / 8], [0, drag]], [[1 / 128], [1 / 8]], steps, (1, 1))
    times = np.sort(rng.choice(np.arange(10, steps, 10), int(rng.integers(2, 9)), replace=False))
    problem = _steered(rng, dynamics, dynamics.outputs([[1, 0]], times))
    return Case(problem, (-3, 7), "exact")


def tracking(rng):
    """A stable system, which may vary in time, follows a signal at every step."""
    steps, states, inputs = _between(rng, 100, 2000), rng.integers(2, 5), rng.integers(1, 3)
    A = 0.95 * np.linalg.qr(rng.standard_normal((rng.choice([1, steps]), states, states)))[0]
    dynamics = ops.Dynamics(A.squeeze(), rng.standard_normal((states, inputs)), steps)
    outputs = dynamics.outputs(rng.standard_normal((1, states)))
    return Case(_steered(rng, dynamics, outputs), (-4, 4))


def tall_dense(rng, columns=1):
    size = _between(rng, 250, 350)
    A = _dense(rng, int(size * rng.uniform(1.2, 2)), size, 10 ** rng.uniform(0, 4))
    b = _observed(rng, A, _field(rng, (size,), columns))
    problem = _posed(A, b, ops.Differences(size).to_sparse())
    return Case(problem, (-8, 4), "definite", _constants(problem))


def wide_ridge(rng):
    size = _between(rng, 300, 600)
    A = _dense(rng, int(size * rng.uniform(0.1, 0.5)), size, 10 ** rng.uniform(0, 3))
    b = _observed(rng, A, rng.standard_normal(size))
    return Case(_posed(A, b, ops.Identity(size)), (-8, 3), "exact")


def scattered_ridge(rng, size=None):
    size = size or _between(rng, 1500, 6000)
    A = _scattered(rng, 3 * size, size)
    problem = _posed(A, _observed(rng, A, rng.standard_normal(size)), ops.Identity(size))
    return Case(problem, (-4, 4), "definite", iterate=True)


def scattered_smooth(rng, size=None):
    size = size or _between(rng, 1500, 5000)
    A = _scattered(rng, 3 * size, size)
    problem = _posed(A, _observed(rng, A, _field(rng, (size,))), ops.Differences(size))
    return Case(problem, (-3, 2), "definite", _constants(problem), iterate=True)


def wide_smooth(rng):
    size = _between(rng, 1100, 1400)
    A = _scattered(rng, size // 8, size, each=40)
    problem = _posed(A, _observed(rng, A, _field(rng, (size,))), ops.Differences(size))
    return Case(problem, (-3, 4), "exact", _constants(problem))


def underdetermined(rng):
    size = _between(rng, 400, 10_000)
    A = _local(rng, size, size)[rng.random(size) < 0.6]
    return Case(_posed(A, rng.standard_normal(A.shape[0])), fit_is="exact")


def rankings(rng):
    """Differences between random pairs, which leave a constant open."""
    size = _between(rng, 1200, 1600)
    ends = np.hstack(
        [[np.arange(1, size), np.arange(size - 1)], rng.integers(size, size=(2, 6 * size))]
    )
    A = _incidence(size, *ends)
    problem = _posed(A, _observed(rng, A, rng.standard_normal(size)))
    return Case(problem, null_space=_constants(problem))


def graph(rng):
    """Noisy differences on a mesh, with a penalty on curvature: neither sees a constant."""
    A = ops.GridDifferences(_grid(rng, _between(rng, 300, 1000), axes=2)).to_sparse()
    problem = _posed(A, rng.standard_normal(A.shape[0]), A.T @ A)
    return Case(problem, (-4, 3), "definite", null_space=_constants(problem))


def mesh(rng, cells=None, columns=1):
    """Plain sparse matrices, with no operator to show their structure."""
    grid = _grid(rng, cells or _between(rng, 300, 8000), axes=2)
    D = ops.GridDifferences(grid).to_sparse()
    size = D.shape[1]
    A = sp.diags_array(rng.uniform(0.1, 2, size)) + 0.01 * D.T @ D
    order = rng.permutation(size)
    problem = _posed(A[:, order], _field(rng, grid, columns), D[:, order])
    return Case(problem, (-4, 6), "definite", _constants(problem))


def constrained(rng):
    size = _between(rng, 300, 6000)
    A, C = _local(rng, 2 * size, size), _local(rng, size, size)[:: rng.integers(3, 30)]
    problem = _posed(A, rng.standard_normal(2 * size), ops.Differences(size).to_sparse())
    rows = lf.Equality(C, rng.standard_normal(C.shape[0]))
    return Case(problem.extended(constraints={"rows": rows}), (-4, 6), "definite")


def constrained_twins(rng):
    """Sparse constraints, and columns that are copies of others."""
    size, twins = _between(rng, 1200, 5000), int(rng.integers(1, 6))
    copied = rng.choice(size, twins, replace=False)
    order = np.r_[:size, copied]
    A, C = _local(rng, 2 * size, size)[:, order], _local(rng, size, size)[::7][:, order]
    rows = lf.Equality(C, rng.standard_normal(C.shape[0]))
    problem = _posed(A, rng.standard_normal(2 * size)).extended(constraints={"rows": rows})
    null_space = _incidence(size + twins, copied, size + np.arange(twins)).T
    return Case(problem, null_space=null_space)


def bounded_image(rng):
    family = [denoising, inpainting, skewed_blur][rng.integers(3)]
    return _bounded(rng, family(rng, _between(rng, 400, 1500)), (-2, 1))


def bounded_dense(rng):
    return _bounded(rng, tall_dense(rng), (-6, 0))


def bounded_curve(rng):
    size = _between(rng, 1100, 5000)
    problem = _posed(ops.Identity(size), _field(rng, (size,)), ops.Differences(size, 2))
    return _bounded(rng, Case(problem), (0, 6))


def _posed(A, b, penalty=None, row_weights=None):
    penalties = {} if penalty is None else {"penalty": lf.Term(penalty)}
    return lf.Problem({"fit": lf.Term(A, b, row_weights=row_weights), **penalties})


def _bounded(rng, case, exponents):
    level = np.abs(case.problem.terms["fit"].b).mean()
    problem = case.problem.extended(bounds=(0.0, rng.choice([level, np.inf])))
    return replace(case, problem=problem, exponents=exponents, fit_is=None, unpenalised=None)


def _steered(rng, dynamics, outputs):
    layout = dynamics.layout
    effort = dynamics.outputs(np.eye(layout.inputs), source="input")
    start = dynamics.outputs(np.eye(layout.states), [0])
    return lf.Problem(
        _posed(outputs, _field(rng, outputs.shape[:1]), effort).terms,
        {
            "dynamics": lf.Equality(dynamics),
            "start": lf.Equality(start, rng.standard_normal(layout.states)),
        },
        blocks={
            f"block {k}": lf.Block(span.start, (span.stop - span.start,))
            for k, span in enumerate(layout.spans)
        },
    )


def _between(rng, least, most):
    return int(least * (most / least) ** rng.random())


def _grid(rng, cells, axes=None):
    """Uneven sides. A volume has fewer cells, as the reference's factor fills in."""
    axes = axes or (3 if cells < 4000 and rng.random() < 0.4 else 2)
    shares = rng.uniform(0.7, 1.3, axes)
    return tuple(int(side) for side in np.ceil(cells ** (shares / shares.sum())))


def _grid_differences(rng, grid):
    if rng.random() < 0.25:
        return ops.GridDifferences(grid, spacing=2.0 ** rng.integers(-2, 3, len(grid)))
    return ops.GridDifferences(grid, diagonals=len(grid) == 2 and rng.random() < 0.3)


def _field(rng, grid, columns=1):
    """Flat: waves, a step and noise, around zero. Columns differ in size."""
    places = np.indices(grid).reshape(len(grid), -1).T / grid
    waves = np.sin(places @ rng.uniform(5, 25, (len(grid), columns)) + rng.uniform(0, 6, columns))
    noise = 10 ** rng.uniform(-3, 0) * rng.standard_normal(waves.shape)
    values = waves + 0.5 * (places[:, :1] > rng.random()) + noise
    return values[:, 0] if columns == 1 else values * 10 ** rng.uniform(-3, 3, columns)


def _row_weights(rng, grid, hole=np.inf):
    """Scattered gaps and one hole, and sometimes uneven weights on the rest."""
    weights = (rng.random(grid) < rng.uniform(0.1, 0.9)) * 1.0
    weights[tuple(slice(n // 4, n // 4 + int(min(hole, n // 3))) for n in grid)] = 0
    return (weights * 10 ** rng.uniform(-1, 1, grid) ** rng.choice([0, 1])).ravel()


def _constants(problem):
    return np.ones((problem.terms["fit"].A.shape[1], 1))


def _observed(rng, A, x):
    b = A @ x
    return b + 10 ** rng.uniform(-4, 0) * b.std(axis=0) * rng.standard_normal(b.shape)


def _dense(rng, rows, columns, condition):
    left, _, right = np.linalg.svd(rng.standard_normal((rows, columns)), full_matrices=False)
    return left * np.geomspace(1, 1 / condition, len(right)) @ right


def _scattered(rng, rows, columns, each=6):
    """A random pattern, whose factor fills in. No column of a tall one is empty."""
    places = rng.permutation(rows * each) % columns
    entries = rng.standard_normal(rows * each)
    return sp.csr_array((entries, (np.arange(rows).repeat(each), places)), shape=(rows, columns))


def _local(rng, rows, columns):
    """A few entries near the diagonal in each row, and a larger one on it for full rank."""
    centres = np.arange(rows) * columns // rows
    places = (
        centres[:, None] + np.c_[np.zeros(rows, int), rng.integers(1, 20, (rows, 3))]
    ) % columns
    entries = rng.uniform(-1, 1, (rows, 4)) + np.array([3, 0, 0, 0])
    return sp.csr_array(
        (entries.ravel(), (np.arange(rows).repeat(4), places.ravel())), shape=(rows, columns)
    )


def _incidence(size, starts, ends):
    nodes = sp.eye_array(size, format="csr")
    return nodes[starts] - nodes[ends]
