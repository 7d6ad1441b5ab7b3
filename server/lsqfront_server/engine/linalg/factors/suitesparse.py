"""Decides whether scikit-sparse is used. It is loaded by the first factor that asks."""

from __future__ import annotations

import ctypes
import re
from contextlib import suppress
from functools import cache

OLDEST = (0, 5)


def is_usable() -> bool:
    return not obstacle()


@cache
def obstacle() -> str:
    """Why scikit-sparse cannot be used, or nothing if it can."""
    try:
        import sksparse

        version = getattr(sksparse, "__version__", "of unknown version")
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST:
            return f"scikit-sparse {version} is too old: {OLDEST[0]}.{OLDEST[1]} or later is needed"
        from sksparse import amd, cholmod, spqr  # noqa: F401
    except Exception as error:  # A build for another NumPy raises ValueError, among others.
        if isinstance(error, ModuleNotFoundError) and error.name == "sksparse":
            return "scikit-sparse is absent"
        return f"scikit-sparse cannot be imported: {error}"
    # CHOLMOD reports each singular matrix on standard output, where a command's results go.
    with suppress(AttributeError, OSError):
        ctypes.CDLL(cholmod.__file__).SuiteSparse_config_printf_func_set(None)
    return ""
