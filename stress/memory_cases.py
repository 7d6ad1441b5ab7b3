"""A problem of every kind, at any size, with one size that fits in 300 MiB and one that cannot."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

import lsqfront as lf
from lsqfront.arrays import Array
from lsqfront.requests import AnyProblem


class Case(NamedTuple):
    build: Callable[[int], AnyProblem]
    sizes: tuple[int, int]
    tol: float = 1e-6


def _noise(*shape: int) -> Array:
    return np.random.default_rng(0).standard_normal(shape)


def _picture(*shape: int) -> Array:
    """Waves about zero, so that x ≥ 0 holds on half of it."""
    axes = np.meshgrid(*(np.linspace(0, 9, side) for side in shape), indexing="ij", sparse=True)
    return np.asarray(np.sin(sum(axes)) + 0.1 * _noise(*shape))


def _inpaint(side: int) -> lf.Problem:
    return lf.models.restore_image(_picture(side, side), _noise(side, side) > 0)


def _deblur(side: int) -> lf.Problem:
    taps = np.array([1, 4, 6, 4, 1]) / 16
    return lf.models.restore_image(_picture(side, side), psf=np.outer(taps, taps))


def _tomography(side: int) -> lf.Problem:
    return lf.models.tomography(_picture(30, side), np.arange(30) * 6, (side, side))


def _line_integrals(side: int) -> lf.Problem:
    starts, ends = np.random.default_rng(0).uniform(0, side, (2, 20 * side, 2))
    return lf.models.line_integrals(_noise(20 * side), starts, ends, (side, side))


def _moving_average(length: int) -> lf.Problem:
    return lf.models.moving_average(_noise(length), _picture(length), min(length // 200, 10_000))


def _hovercraft(steps: int, **losses: Any) -> lf.Problem:
    return lf.models.hovercraft(np.arange(1, 11) * (steps // 10), _noise(10, 2), **losses)


def _limited_hovercraft(steps: int) -> lf.Problem:
    problem, most = _hovercraft(steps), 900 / steps**2
    return problem.extended(bounds=lf.models.block_bounds(problem, thrust=(-most, most)))


def _trajectory(steps: int) -> lf.Problem:
    A, B = np.array([[0.9, 0.1], [0.0, 0.9]]), np.array([[0.0], [1.0]])
    return lf.models.trajectory(A, B, steps, start=[1, 1], state_cost=1.0, reference=[1.0, 0.0])


def _sparse(side: int) -> lf.Problem:
    edges = lf.ops.GridDifferences((side, side)).to_sparse()
    fit = lf.Term(sp.eye_array(side**2), _picture(side, side).ravel())
    return lf.Problem({"fit": fit, "smooth": lf.Term(edges)})


def _dense(columns: int) -> lf.Problem:
    return lf.Problem({"fit": lf.Term(_noise(4 * columns, columns), _picture(4 * columns))})


def _channels(count: int) -> lf.Problem:
    pairs = lf.ops.Channels(lf.ops.Differences(2, 1), count)
    return lf.Problem({"fit": lf.Term(pairs, _noise(count))})


def _beacons(count: int) -> lf.NonlinearProblem:
    positions = _noise(count, 3)
    return lf.models.beacons(positions, np.linalg.norm(positions - 0.5, axis=1), start=[0, 0, 0])


def _formula(size: int, **more: Any) -> lf.NonlinearProblem:
    data = {"y": np.exp(_picture(size))}
    return lf.NonlinearProblem("exp(x) - y", {"x": np.zeros(size)}, data=data, **more)


def _callable(size: int, **more: Any) -> lf.NonlinearProblem:
    y = np.exp(_picture(size))
    return lf.NonlinearProblem(
        lambda x: np.exp(x) - y, np.zeros(size), lambda x: sp.diags_array(np.exp(x)), **more
    )


def _positive(build: Callable[[int], lf.Problem]) -> Callable[[int], lf.Problem]:
    return lambda size: build(size).extended(bounds=(0, None))


def _denoise(side: int, **losses: Any) -> lf.Problem:
    return lf.models.restore_image(_picture(side, side), **losses)


def _colour(side: int) -> lf.Problem:
    return lf.models.restore_image(_picture(side, side, 3), colour=True)


def _volume(side: int) -> lf.Problem:
    return lf.models.restore_image(_picture(side, side, side), colour=False)


def _smooth(length: int, **losses: Any) -> lf.Problem:
    return lf.models.smooth(_picture(length), **losses)


CASES = {
    "denoise": Case(_denoise, (2400, 4000)),
    "denoise, bounded": Case(_positive(_denoise), (500, 1265)),
    "denoise, tv": Case(lambda n: _denoise(n, penalty="tv"), (1500, 3000), 1e-3),
    "inpaint": Case(_inpaint, (1500, 2600)),
    "inpaint, bounded": Case(lambda n: _inpaint(n).extended(bounds=(-1.05, None)), (500, 1800)),
    "deblur": Case(_deblur, (1500, 2800)),
    "deblur, bounded": Case(_positive(_deblur), (300, 1265)),
    "colour": Case(_colour, (1000, 2000)),
    "colour, bounded": Case(_positive(_colour), (300, 900)),
    "volume": Case(_volume, (165, 250)),
    "volume, bounded": Case(_positive(_volume), (50, 120)),
    "tomography": Case(_tomography, (200, 1000), 1e-3),
    "tomography, bounded": Case(_positive(_tomography), (100, 1000), 1e-3),
    "line_integrals": Case(_line_integrals, (200, 1300), 1e-3),
    "line_integrals, bounded": Case(_positive(_line_integrals), (100, 1300), 1e-3),
    "smooth": Case(_smooth, (1_500_000, 6_000_000)),
    "smooth, bounded": Case(_positive(_smooth), (200_000, 2_000_000)),
    "smooth, l1": Case(lambda n: _smooth(n, penalty="l1"), (100_000, 2_000_000)),
    "moving_average": Case(_moving_average, (300_000, 9_000_000)),
    "moving_average, bounded": Case(_positive(_moving_average), (20_000, 9_000_000)),
    "hovercraft": Case(_hovercraft, (1_000_000, 10_000_000)),
    "hovercraft, bounded": Case(_limited_hovercraft, (20_000, 500_000)),
    "hovercraft, l1": Case(lambda n: _hovercraft(n, loss="l1"), (1_000_000, 4_000_000)),
    "trajectory": Case(_trajectory, (300_000, 4_000_000)),
    "trajectory, bounded": Case(_positive(_trajectory), (30_000, 1_000_000)),
    "sparse": Case(_sparse, (500, 1300)),
    "sparse, bounded": Case(_positive(_sparse), (300, 1100)),
    "dense": Case(_dense, (1500, 3300)),
    "dense, bounded": Case(_positive(_dense), (1000, 3300)),
    "channels": Case(_channels, (200_000, 3_000_000)),
    "beacons": Case(_beacons, (300_000, 4_000_000)),
    "formula": Case(_formula, (500_000, 1_500_000)),
    "formula, bounded": Case(lambda n: _formula(n, bounds=(0, None)), (500_000, 1_500_000)),
    "callable": Case(_callable, (200_000, 1_500_000)),
    "callable, bounded": Case(lambda n: _callable(n, bounds=(0, None)), (200_000, 1_500_000)),
}
