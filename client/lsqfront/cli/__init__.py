"""The `lsqfront` command."""

from lsqfront.cli.app import main

__all__ = ["main"]
