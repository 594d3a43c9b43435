"""Makes `fork` wait for other threads to let go of every lock that a call in the child would need."""

import functools
import importlib
import logging  # noqa: F401  Its own hook must run after ours, since the threads that we wait for take its lock.
import os
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

locks: list[AbstractContextManager[Any]] = []  # that a fork takes, in this order; their owners add them
_calls: dict[int, threading.RLock] = {}  # for each thread, what it holds during a call
_forking = threading.RLock()
_held: list[ExitStack] = []
_imports: Any = importlib._bootstrap


def between_forks(function: Function) -> Function:
    """Without the GIL even an `lru_cache` has a lock, which a fork cannot take; so it awaits whole calls."""
    if "t" not in getattr(sys, "abiflags", ""):
        return function

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if (thread := threading.get_ident()) not in _calls:
            with _forking:
                _calls[thread] = threading.RLock()
        with _calls[thread]:
            return function(*args)

    return cast(Function, call)


def _being_imported() -> list[str]:
    """By other threads, as on their first call."""
    owners = {name: getattr(lock(), "owner", None) for name, lock in _imports._module_locks.copy().items()}
    ours = (name for name in owners if name.partition(".")[0] in ("keyfold", "ml_dtypes"))
    return [name for name in ours if owners[name] not in (None, threading.get_ident())]


def _take_all() -> None:
    while True:
        for name in _being_imported():
            _imports._lock_unlock_module(name)
        with ExitStack() as stack:  # let go again if an import has begun, which may need one of them
            stack.enter_context(_forking)
            known = len(locks)
            for lock in [*_calls.values(), *locks]:
                stack.enter_context(lock)
            if not _being_imported() and len(locks) == known:
                return _held.append(stack.pop_all())


def _resume() -> None:
    _held.pop().close()


def _resume_in_child() -> None:
    for name in _being_imported():  # since the instant before the fork, so it can start again
        del _imports._module_locks[name]
        sys.modules.pop(name, None)
    _resume()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take_all, after_in_parent=_resume, after_in_child=_resume_in_child)
