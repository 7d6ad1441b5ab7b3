"""Arrays named on the command line."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from lsqfront.cli.arguments import Input
from lsqfront.files import matrices
from lsqfront.files.reading import suffix
from lsqfront.files.rows import TableFormat


@dataclass(frozen=True)
class Source:
    """An array on the command line: a number, FILE, or FILE:NAME for a part of a file."""

    path: Path | None
    part: str | None = None
    number: float = 0.0

    def read(self, usual: str, form: TableFormat) -> Any:
        if self.path is None:
            return self.number
        return matrices.read_array(self.path, self.part, usual, form)

    @property
    def is_archive(self) -> bool:
        return self.path is not None and suffix(self.path) in matrices.ARCHIVES


class SourceType(click.ParamType):
    name = "file"

    def convert(self, value: Any, param: Any, ctx: Any) -> Source:
        if not os.path.exists(value):
            for colon in re.finditer(":", value):
                if os.path.isfile(file := value[: colon.start()]):
                    return Source(Input().convert(file, param, ctx), value[colon.end() :])
            try:
                return Source(None, number=float(value))
            except ValueError:
                pass
        return Source(Input().convert(value, param, ctx))
