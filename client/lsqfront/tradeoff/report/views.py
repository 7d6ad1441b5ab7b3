"""What the page's pictures have in common.

A view lists its panels once, and gives named layers for the data and for each point. A panel
names the layers that it draws. Panels of one `group` zoom together.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from lsqfront.arrays import Array
from lsqfront.tradeoff.preview import Detail

Layers: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Kept:
    """All that is known of one point's answer."""

    x: Array | None
    values: Array
    """The drawn part of x, made real. It is reduced unless `x` is known."""
    detail: Detail | None = None
    is_opening: bool = False
    """The point at which the page opens is sent whole."""


@dataclass(frozen=True)
class Panel:
    title: str
    layers: Sequence[str]
    group: str
    labels: Sequence[str]
    kind: str = "series"
    """"image", "series" (ordered along the first axis), "plane" (equal scales) or "scatter"."""
    options: dict[str, Any] = field(default_factory=dict)


class View(ABC):
    notes: Sequence[str] = ()
    """What the reader must know of the pictures, such as which slice they show."""
    columns: Sequence[str] = ()
    """The names of the lines of each layer, where the reader picks one at a time."""

    @abstractmethod
    def panels(self) -> list[Panel]: ...

    @abstractmethod
    def layers(self, kept: Kept) -> Layers: ...

    def data(self) -> Layers:
        return {}
