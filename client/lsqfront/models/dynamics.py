"""Steering a linear system through targets, within limits."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lsqfront.arrays import Array, as_finite, as_real
from lsqfront.errors import ProblemError
from lsqfront.first_move import LAST_INPUT, first_name, open_first_move
from lsqfront.models.scales import scale_of
from lsqfront.models.trajectory_limits import Limit, as_constraint, covers_first_move
from lsqfront.ops.dynamics import Dynamics, as_matrices, as_times
from lsqfront.parts import Equality, Term
from lsqfront.problem import Block, Constraint, Problem, naming
from lsqfront.rows import per_time, reference_rows


@dataclass(frozen=True, eq=False)
class Target:
    """Asks that `output @ state` equal a row of `values` at each of `times`.

    `output` is a matrix, or a stack with one for each time; it defaults to the whole state.
    An exact target is a constraint. Any other is a term, with the default weight `weight`.
    """

    times: Any
    values: Any
    output: Any = None
    exact: bool = True
    weight: float = 1.0


def trajectory(
    A: Any,
    B: Any,
    steps: int,
    *,
    start: Any = 0.0,
    targets: Target | Mapping[str, Target] | None = None,
    state_cost: Any = None,
    input_cost: Any = 1.0,
    reference: Any = None,
    drift: Any = None,
    limits: Limit | Mapping[str, Limit] | None = None,
    last_input: Any = None,
    loss: str = "squared",
    loss_scale: float | None = None,
) -> Problem:
    """Steers sₜ₊₁ = A sₜ + B uₜ + drift from s₀ = `start`, for `steps` steps.

    The term `input` is Σ uₜᵀRuₜ, and `state` is Σ (sₜ − reference)ᵀQ(sₜ − reference) over times
    0 to `steps`. R is `input_cost` and Q is `state_cost`: each a number, a diagonal or a positive
    semidefinite matrix, or None for no such term. A, B, Q, R, `reference` and `drift` may have a
    first axis for time. Each target becomes a constraint or a term under its name; a lone one is
    named `targets`. The blocks are `state`, (steps + 1, n), and `input`, (steps, m).

    Each limit becomes a constraint under its name. With `last_input`, the input before time 0, a
    limit on the input's rate holds for the first move too, as the constraint `first <name>`.

    `loss` is that of `input`, and acts on the length √(uₜᵀRuₜ) at each step: "l1" is their sum,
    and "max" their peak. R sets the units, so the `loss_scale` of "huber" defaults to 1.
    """
    dynamics = Dynamics(A, B, steps)
    layout = dynamics.layout
    terms = {}
    if input_cost is not None:
        root = _square_root(input_cost, "input_cost", layout.steps, layout.inputs)
        terms["input"] = _effort(dynamics, root, loss, loss_scale, 1.0)
    elif loss != "squared":
        raise ProblemError(f"The loss {loss!r} needs an input_cost, on which it acts.")
    if state_cost is not None:
        root = _square_root(state_cost, "state_cost", layout.steps + 1, layout.states)
        outputs = dynamics.outputs(root)
        terms["state"] = Term(outputs, reference_rows(reference, outputs))
    elif reference is not None:
        raise ProblemError("A reference needs a state_cost, which prices the distance from it.")
    named = _by_name(targets or None, Target)
    return _steering(dynamics, ("state", "input"), terms, named, limits, start, drift, last_input)


def hovercraft(
    times: Any,
    waypoints: Any,
    exact: bool = True,
    max_thrust: Any = None,
    limits: Limit | Mapping[str, Limit] | None = None,
    *,
    loss: str = "squared",
    loss_scale: float | None = None,
) -> Problem:
    """Flies xₜ₊₁ = xₜ + vₜ, vₜ₊₁ = vₜ + uₜ from rest at 0 through a waypoint at each time.

    `waypoints` has a row for each time. The term `fuel` is Σ‖uₜ‖². The waypoints are the
    constraint `waypoints`, or the term `miss` if not `exact`. With T the latest time, the blocks
    `position` and `velocity` have shape (T + 1, dims), and `thrust` has shape (T, dims).

    The constraint `max_thrust` limits the thrust's length, by one number or one for each step.
    `limits` are as for `trajectory`, and may be on any of these blocks.

    With `loss="l1"`, `fuel` is Σ‖uₜ‖, and with "max" it is the largest ‖uₜ‖. For "huber",
    `loss_scale` defaults to the steady thrust that the hardest waypoint would need alone.
    """
    times = as_times(times)
    points = as_finite(waypoints, "waypoints")
    if points.ndim == 1:
        points = points[None] if len(times) == 1 else points[:, None]
    if points.ndim != 2 or len(points) != len(times) or points.size == 0:
        raise ProblemError(
            f"waypoints has shape {np.shape(waypoints)} but there are {len(times)} times; "
            f"give it shape ({len(times)}, dims)."
        )
    if times.max() == 0:
        raise ProblemError("Every time is 0, so there is no flight; add a later waypoint.")
    dims = points.shape[1]
    axes = np.eye(dims)
    A, B = np.kron([[1, 1], [0, 1]], axes), np.kron([[0], [1]], axes)
    dynamics = Dynamics(A, B, int(times.max()), groups=(dims, dims))
    steady = 2 * np.linalg.norm(points, axis=1) / np.maximum(times, 1.0) ** 2
    terms = {"fuel": _effort(dynamics, axes, loss, loss_scale, float(steady.max()))}
    targets = {
        "waypoints" if exact else "miss": Target(times, points, np.eye(dims, 2 * dims), exact)
    }
    limits = _by_name(limits, Limit)
    if max_thrust is not None:
        if "max_thrust" in limits:
            raise ProblemError("The name 'max_thrust' is taken; give that limit another.")
        limits["max_thrust"] = Limit(at_most=max_thrust, on="thrust")
    return _steering(dynamics, ("position", "velocity", "thrust"), terms, targets, limits)


def block_bounds(problem: Problem, **limits: tuple[Any, Any]) -> tuple[Array, Array]:
    """Bounds for `problem.extended`, from a pair (lower, upper) for each named block.

    `block_bounds(problem, thrust=(-1, 1))` limits every entry of the thrust. Each side is
    broadcast to the block's shape, and None means no bound. Other blocks keep their bounds.
    """
    lower, upper = (np.full(problem.size, side) for side in problem.bounds or (-np.inf, np.inf))
    for name, pair in limits.items():
        if name not in problem.blocks:
            raise ProblemError(f"No block named {name!r}; this problem has {list(problem.blocks)}.")
        block = problem.blocks[name]
        try:
            for side, given, default in zip((lower, upper), pair, (-np.inf, np.inf), strict=True):
                values = as_real(default if given is None else given, "A bound")
                side[block.span] = np.broadcast_to(values, block.shape).ravel()
        except (TypeError, ValueError):
            raise ProblemError(
                f"The bounds of {name!r} must be a pair (lower, upper) that fits {block.shape}."
            ) from None
    return lower, upper


def _effort(dynamics: Dynamics, root: Array, loss: Any, scale: Any, usual: float) -> Term:
    """A loss of the length of `root` times the input at each step."""
    width, scale = dynamics.layout.inputs, scale_of(loss, scale, "loss_scale", lambda: usual)
    groups = None if loss == "squared" or width == 1 else width
    return Term(dynamics.outputs(root, source="input"), None, 1.0, None, loss, scale, groups)


def _steering(
    dynamics: Dynamics,
    block_names: tuple[str, ...],
    terms: dict[str, Term],
    targets: Mapping[str, Target],
    limits: Limit | Mapping[str, Limit] | None,
    start: Any = 0.0,
    drift: Any = None,
    last_input: Any = None,
) -> Problem:
    layout = dynamics.layout
    whole_state = np.eye(layout.states)
    if drift is not None:
        drift = per_time(drift, "drift", layout.steps, layout.states).ravel()
    start = per_time(start, "start", 1, layout.states).ravel()
    constraints: dict[str, Constraint] = {
        "dynamics": Equality(dynamics, drift, multipliers=False),
        "start": Equality(dynamics.outputs(whole_state, [0]), start, multipliers=False),
    }

    def require_free(name: str, kind: str) -> None:
        if name in terms or name in constraints:
            raise ProblemError(f"The name {name!r} is taken; give that {kind} another.")

    for name, target in targets.items():
        require_free(name, "target")
        with naming(f"Target {name!r}"):
            output = whole_state if target.output is None else np.atleast_2d(target.output)
            outputs = dynamics.outputs(output, as_times(target.times))
            values = per_time(target.values, "values", outputs.count, outputs.C.shape[-2]).ravel()
        if target.exact:
            constraints[name] = Equality(outputs, values)
        else:
            terms[name] = Term(outputs, values, target.weight)
    for name, limit in _by_name(limits, Limit).items():
        require_free(name, "limit")
        with naming(f"Limit {name!r}"):
            constraints[name] = constraint = as_constraint(limit, dynamics, block_names)
        if last_input is not None and covers_first_move(limit, constraint):
            require_free(first_name(name), "limit")
            constraints[first_name(name)] = open_first_move(constraint)
    blocks = {
        name: Block(span.start, ((span.stop - span.start) // width, width))
        for name, span, width in zip(block_names, layout.spans, layout.widths, strict=True)
    }
    problem = Problem(terms, constraints, blocks=blocks)
    return problem if last_input is None else problem.with_data({LAST_INPUT: last_input})


def _by_name(given: Any, kind: type) -> dict[str, Any]:
    """Targets or limits. A lone one is named after the argument."""
    argument = f"{kind.__name__.lower()}s"
    named = {argument: given} if isinstance(given, kind) else {} if given is None else given
    if not isinstance(named, Mapping) or not all(isinstance(v, kind) for v in named.values()):
        raise ProblemError(
            f"{argument} must be an lf.models.{kind.__name__}, or a dict of them by name."
        )
    return dict(named)


def _square_root(cost: Any, what: str, count: int, width: int) -> Array:
    """F with FᵀF = cost, for each time if the cost varies."""
    matrix = as_real(cost, what)
    if matrix.ndim < 2:
        matrix = np.diag(per_time(matrix, what, 1, width)[0])
    matrix = as_matrices(matrix, what, count)
    if matrix.shape[-2:] != (width, width):
        raise ProblemError(f"{what} has shape {matrix.shape}; it must be {width} by {width}.")
    # A unit diagonal keeps small costs accurate beside large ones.
    units = np.sqrt(np.abs(np.diagonal(matrix, axis1=-2, axis2=-1)))[..., None, :]
    divisor = np.where(units > 0, units, 1.0)
    scaled = matrix / divisor / divisor.mT
    values, vectors = np.linalg.eigh(scaled)
    if np.abs(scaled - scaled.mT).max() > 1e-10 or values.min() < -1e-10:
        raise ProblemError(f"{what} must be symmetric and positive semidefinite.")
    values[values < 4 * width * np.finfo(float).eps] = 0.0
    return np.asarray(np.sqrt(values)[..., None] * vectors.mT * units)
