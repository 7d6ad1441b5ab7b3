"""Sparse least squares, and the whole trade-off between its objectives."""

from typing import TYPE_CHECKING, Any

from lsqfront import models, ops
from lsqfront.errors import ProblemError, SolveError, SweepWarning
from lsqfront.in_process import local
from lsqfront.jobs import Job
from lsqfront.nonlinear import NonlinearProblem
from lsqfront.problem import Block, Equality, Problem, Term
from lsqfront.requests import Options
from lsqfront.rules import GCV, Auto, Budget, Discrepancy, Knee
from lsqfront.solution import Minimum, Progress, Solution, Status
from lsqfront.solver import Solver
from lsqfront.sweep import Sweep
from lsqfront.tradeoff.front import Front, Trade, load

if TYPE_CHECKING:
    from lsqfront.remote import ServerError, connect

__version__ = "0.2.0"

__all__ = [
    "GCV",
    "Auto",
    "Block",
    "Budget",
    "Discrepancy",
    "Equality",
    "Front",
    "Job",
    "Knee",
    "Minimum",
    "NonlinearProblem",
    "Options",
    "Problem",
    "ProblemError",
    "Progress",
    "ServerError",
    "Solution",
    "SolveError",
    "Solver",
    "Status",
    "Sweep",
    "SweepWarning",
    "Term",
    "Trade",
    "connect",
    "load",
    "local",
    "models",
    "ops",
]


def __getattr__(name: str) -> Any:
    # gRPC is slow to import, and work in this process does not need it.
    if name in ("connect", "ServerError"):
        from lsqfront import remote

        return getattr(remote, name)
    raise AttributeError(f"module 'lsqfront' has no attribute {name!r}")
