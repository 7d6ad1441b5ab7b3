"""The sweep driver, with the methods that keep bounds and other limits."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from lsqfront_server.engine.planning.planner import Case
from lsqfront_server.engine.solvers.contract import Method
from lsqfront_server.engine.sweep.driver import Driver

if TYPE_CHECKING:
    from lsqfront_server.engine.convex.method import Workspace


class ConvexDriver(Driver):
    @property
    def nbytes(self) -> int:
        return super().nbytes + (self._workspace.nbytes if "_workspace" in vars(self) else 0)

    @cached_property
    def _workspace(self) -> Workspace:
        from lsqfront_server.engine.convex.method import Workspace

        return Workspace(self.model)

    def _build(self, name: str) -> Method:
        model = self.model
        if name == "active-set" and model.constraints and Case(model, False).has_entries:
            name = "interior-point"  # Its polish is an active-set method, and keeps equalities.
        if name == "active-set":
            from lsqfront_server.engine.convex.bounds.active_set import ActiveSet

            return ActiveSet(self.model)
        if name == "splitting":
            from lsqfront_server.engine.convex.splitting.method import Splitting

            return Splitting(model)
        if name == "coordinate-descent":
            from lsqfront_server.engine.convex.lasso.method import CoordinateDescent

            return CoordinateDescent(model)
        if name in ("interior-point", "piqp", "clarabel", "ldl"):
            from lsqfront_server.engine.convex.method import Conic

            return Conic(self.model, lambda: self._workspace, name)
        return super()._build(name)
