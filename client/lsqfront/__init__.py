"""Sparse least squares, and the whole trade-off between its objectives."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lsqfront import models, ops
    from lsqfront.errors import ProblemError, SolveError, SweepWarning
    from lsqfront.in_process import local
    from lsqfront.jobs import Job
    from lsqfront.limits import Inequality, NormLimit
    from lsqfront.nonlinear import NonlinearProblem
    from lsqfront.parts import Equality, Term
    from lsqfront.problem import Block, Problem
    from lsqfront.remote import ServerError, connect
    from lsqfront.requests import Options
    from lsqfront.rules import GCV, Auto, Budget, Discrepancy, Knee
    from lsqfront.solution import Explanation, Minimum, Progress, Solution, Status
    from lsqfront.solver import Solver
    from lsqfront.sweep import Sweep
    from lsqfront.tradeoff.front import Front, Trade, load

__version__ = "0.2.0"

__all__ = [
    "GCV",
    "Auto",
    "Block",
    "Budget",
    "Discrepancy",
    "Equality",
    "Explanation",
    "Front",
    "Inequality",
    "Job",
    "Knee",
    "Minimum",
    "NonlinearProblem",
    "NormLimit",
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

_NAMES_BY_MODULE = {
    "errors": "ProblemError SolveError SweepWarning",
    "in_process": "local",
    "jobs": "Job",
    "limits": "Inequality NormLimit",
    "nonlinear": "NonlinearProblem",
    "parts": "Equality Term",
    "problem": "Block Problem",
    "remote": "ServerError connect",
    "requests": "Options",
    "rules": "GCV Auto Budget Discrepancy Knee",
    "solution": "Explanation Minimum Progress Solution Status",
    "solver": "Solver",
    "sweep": "Sweep",
    "tradeoff.front": "Front Trade load",
}


def __getattr__(name: str) -> Any:
    # SciPy and gRPC are slow to import, so each name loads when it is first used.
    if name in ("models", "ops"):
        return import_module(f"lsqfront.{name}")
    for module, names in _NAMES_BY_MODULE.items():
        if name in names.split():
            return globals().setdefault(name, getattr(import_module(f"lsqfront.{module}"), name))
    raise AttributeError(f"module 'lsqfront' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
