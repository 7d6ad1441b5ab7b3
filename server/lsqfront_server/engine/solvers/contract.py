"""What every method gives the driver: a way to solve, or precondition, at given weights."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from dataclasses import dataclass

from lsqfront.arrays import Array
from lsqfront_server.engine.backend.refusals import Unsuited
from lsqfront_server.engine.problem.model import Model, RightHandSide
from lsqfront_server.engine.problem.products import products_of
from lsqfront_server.engine.problem.weights import Weights


class Sharing(enum.Enum):
    """How the points of a sweep share their work."""

    NONE = enum.auto()
    """Each point is cheap by itself: the driver calls `solve` and keeps no basis."""
    STARTS = enum.auto()
    """`at` is cheap and `solve` iterates: the driver starts it from the basis's projection."""
    FACTORS = enum.auto()
    """`at` is expensive: the driver calls it at a few weights, and grows a basis by `correct`."""
    GROWS = enum.auto()
    """`solve` iterates in a space of its own that serves all weights: the driver just calls it."""
    PATH = enum.auto()
    """`solve` starts from its own answer at the nearest weight: the driver visits them in turn."""

    @property
    def iterates(self) -> bool:
        return self in (Sharing.STARTS, Sharing.GROWS, Sharing.PATH)


@dataclass(frozen=True)
class Goal:
    """What one solve must deliver."""

    tol: float
    start: Array | None = None
    """A guess, which must not change. If it passes the check, return this very array as x."""
    needs_x: bool = True
    """If False, a method that gets costs and error without forming x may leave x out."""
    polish: bool = False
    """A single solve: a direct method refines each component to rounding level."""
    is_forced: bool = False
    """No other method follows, so this one persists where it would otherwise hand over."""
    first_order_tol: float = 0.0
    """What will do from a first-order method, where that is looser."""

    def accepts(self, answer: Answer) -> bool:
        return answer.error <= max(self.tol, self.first_order_tol * answer.is_first_order)

    def wants_multipliers(self, model: Model) -> bool:
        return self.needs_x and any(part.reports_multipliers for part in model.constraints)


@dataclass
class Answer:
    x: Array | None
    """Flat and float64. Nobody changes it afterwards."""
    error: float
    """A cautious estimate of `Model.relative_error`, true error against x. With losses, of the
    total cost's relative excess over its minimum.
    """
    costs: Array | None = None
    """Each term's cost, where the method has it cheaply or more accurately than `Model.costs`."""
    multipliers: tuple[Array | None, ...] = ()
    """One for each constraint; None is allowed where it does not report them."""
    conflicts: tuple[Array, ...] | None = None
    """For an infeasible problem, the conflicting row numbers of each constraint."""
    rank: int | None = None
    iterations: int = 0
    out_of_iterations: bool = False
    """A limit stopped it: the request's time or iterations, or the method's own patience."""
    message: str = ""
    method: str = ""
    """Filled in by the driver."""
    attempts: tuple[tuple[str, str], ...] = ()
    """From the driver too: the methods that were tried first, and why each gave way."""
    cost_errors: Array | None = None
    """The relative error of each cost, where the method measured it; NaN where not."""
    is_first_order: bool = False
    least_weights: Array | None = None
    """With losses, weights no larger than those given at which its dual bound holds as well."""


class System(ABC):
    """A method made ready at one set of weights: a factor, a hierarchy or a spectrum."""

    @abstractmethod
    def solve(self, rhs: RightHandSide, goal: Goal) -> Answer:
        """The least-norm minimiser, with an honest error. May raise `Unsuited`.

        An error above `goal.tol` sends the driver on to a sturdier method.
        """

    def correct(self, gradient: Array) -> tuple[Array, tuple[Array | None, ...]]:
        """The step and multipliers with H step + Cᵀ multipliers = gradient and C step = 0.

        `Sharing.FACTORS` needs it as accurate as one pass through the factor allows, and
        C step = 0 to rounding relative to the step. An iterative method may approximate it.
        """
        raise Unsuited("it has no preconditioner")

    def restoring_step(self, residuals: RightHandSide) -> Array | None:
        """The cheapest x with Cx = d and every b zero, to about a tenth; None if there is none."""
        return self.solve(residuals, Goal(tol=0.1)).x

    def solve_columns(self, gradients: Array) -> Array:
        """H⁺ times each column, as a new array, for a method that `takes_columns`.

        One pass through the factor will do, if that is known to leave under 1% of any error.
        """
        raise Unsuited("it takes one right-hand side at a time")

    @property
    def rank(self) -> int | None:
        """Of the stacked terms, where making this system showed it."""
        return None

    def residual_dof(self, term: int) -> float | None:
        """Observed rows minus the trace of the term's hat matrix, where structure gives it.

        It is computed without cancellation, since it tends to zero with the other weights.
        """
        return None

    @property
    def nbytes(self) -> int:
        """The memory that this system holds, for the cache."""
        return 0


class Method(ABC):
    """Work on one model that all weights share. The constructor may raise `Unsuited`."""

    sharing = Sharing.NONE
    takes_columns = False
    """Whether its systems have `solve_columns`, which serves many right-hand sides at once."""
    remembers = False
    """Whether earlier solves sway how it goes about one, by their starts, probes or failures.

    If so, and no method succeeds, it is tried again without them.
    """

    def __init__(self, model: Model) -> None:
        self.model = model

    @abstractmethod
    def at(self, weights: Weights) -> System:
        """Raises `Unsuited` for weights at which it cannot find the least-norm minimiser."""

    def is_expensive(self, many: bool) -> bool:
        """Whether its symbolic analysis shows that iteration is likely to be quicker."""
        return False

    def gram_product(self, term: int, x: Array) -> Array:
        """AᵀWA x for one term. The basis calls it once a vector; override it to be quicker."""
        return products_of(self.model)[term].gradient(x)[0]

    @property
    def nbytes(self) -> int:
        """The memory that this method holds, for the cache."""
        return 0
