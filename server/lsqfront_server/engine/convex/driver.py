"""The sweep driver, with the methods that keep bounds."""

from __future__ import annotations

from lsqfront_server.engine.solvers.contract import Method
from lsqfront_server.engine.sweep.driver import Driver


class ConvexDriver(Driver):
    def _build(self, name: str) -> Method:
        if name == "active-set":
            from lsqfront_server.engine.convex.active_set import ActiveSet

            return ActiveSet(self.model)
        if name == "interior-point":
            from lsqfront_server.engine.convex.interior_point import InteriorPoint

            return InteriorPoint(self.model)
        return super()._build(name)
