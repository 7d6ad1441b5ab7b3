"""Keeps compiled kernels on disk, under a fingerprint of all that was compiled into them.

Numba notices a change to a kernel's own file only, and not to a helper or constant from another.
Its one documented hook, NUMBA_CACHE_LOCATOR_CLASSES, holds for the whole process and is newer
than 0.61. So this extends its cache class, whose key takes any signature.
"""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba import types
from numba.core.caching import FunctionCache


def cached(dispatcher: Any) -> Any:
    """In place of `cache=True`. With no folder to write to, each process compiles for itself."""
    with suppress(RuntimeError):
        dispatcher._cache = _Cache(dispatcher)
    return dispatcher


class _Cache(FunctionCache):
    def __init__(self, dispatcher: Any) -> None:
        super().__init__(getattr(dispatcher, "py_func", dispatcher))
        self._dispatcher = dispatcher

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(self._key(sig), target_context)
        except (AttributeError, ImportError, EOFError, pickle.UnpicklingError, OSError):
            with suppress(OSError):  # It is damaged, or names a class that has since gone.
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):
            super().save_overload(self._key(sig), data)

    def _key(self, sig: Any) -> tuple[Any, str]:
        package = self._dispatcher.__module__.partition(".")[0]
        facts = _Facts(lambda module: module.startswith((package, "lsqfront")))
        text = "\n".join(facts.of((self._dispatcher, sig)))
        return sig, hashlib.sha256(text.encode()).hexdigest()


class _Facts:
    """Describes code as it is loaded, since the files may have been replaced meanwhile."""

    def __init__(self, is_ours: Callable[[str], bool]) -> None:
        self._is_ours = is_ours
        self._seen: set[FunctionType] = set()

    def of(self, value: Any) -> Iterator[str]:
        match value:
            case None | int() | float() | complex() | str() | bytes() | np.generic() | np.dtype():
                yield repr(value)
            case np.ndarray():
                yield from self.of((value.dtype, value.shape, value.tobytes()))
            case tuple() | list():
                yield f"{len(value)} {getattr(value, '_fields', '')}"
                for item in value:
                    yield from self.of(item)
            case dict():
                yield from self.of(sorted(value.items()))
            case set() | frozenset():
                yield from sorted(map(repr, value))
            case types.BaseTuple():  # A named tuple's type does not say which field is where.
                yield from self.of((getattr(value, "fields", ()), getattr(value, "types", ())))
            case types.ExternalFunction():
                yield f"{value.symbol} {value.sig}"
            case types.Type():
                yield str(value)
            case CodeType():
                yield from self.of((value.co_code, value.co_names, value.co_consts))
            case FunctionType() if self._is_ours(value.__module__):
                yield from self._of_function(value)
            case _ if hasattr(value, "__wrapped__") and self._is_ours(value.__module__):
                yield from self.of((value.__wrapped__, getattr(value, "targetoptions", None)))
            case _:
                name = getattr(value, "__name__", type(value).__name__)
                yield f"{name} {getattr(value, '_fields', '')}"

    def _of_function(self, function: FunctionType) -> Iterator[str]:
        yield function.__qualname__
        if function in self._seen:
            return
        self._seen.add(function)
        names = sorted(set(_names(function.__code__)))
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        yield from self.of((function.__code__, function.__defaults__, cells))
        scopes = [function.__globals__]
        for scope in scopes:
            for value in (scope[name] for name in names if name in scope):
                if not (isinstance(value, ModuleType) and self._is_ours(value.__name__)):
                    yield from self.of(value)
                elif all(vars(value) is not known for known in scopes):
                    scopes.append(vars(value))


def _names(code: CodeType) -> Iterator[str]:
    """The globals and attributes that it reads, in nested functions too."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
