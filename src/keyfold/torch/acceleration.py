"""Turns keyfold on behind a whole program, for as long as any use of `accelerate()` lasts."""

import weakref
from contextlib import ExitStack
from typing import Self

from keyfold.core import settings
from keyfold.torch import groupings, inductor, pyg, report, routing

_undo = ExitStack()


class Acceleration:
    """One use of `accelerate()`. It lasts until `close()`, or to the end of its `with` block.

    `taken` counts the calls that keyfold ran, by operator. `handed_back` counts those that it left to
    PyTorch, by operator and reason. `str()` gives both as a report.
    """

    def __init__(self, exact: bool) -> None:
        self._use = use = report.Use(exact)
        self.exact, self.taken, self.handed_back = exact, use.taken, use.handed_back
        with report.lock:
            _set_uses(*report.uses, use)
        weakref.finalize(self, _abandon, use).atexit = False

    def close(self) -> None:
        """End this use. PyTorch's own kernels return when no other use remains."""
        _end(self._use)

    def __enter__(self) -> Self:
        self._use.awaits_close = False
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __str__(self) -> str:
        return str(self._use)


def _end(use: report.Use) -> None:
    with report.lock:
        _set_uses(*(each for each in report.uses if each is not use))


def _abandon(use: report.Use) -> None:
    """A use that nobody can close stays on, unless a later one took its place, as in a cell run twice."""
    with report.lock:
        use.awaits_close = False
        if use in report.uses and any(each.awaits_close for each in report.uses[report.uses.index(use) :]):
            _end(use)


def _set_uses(*uses: report.Use) -> None:
    was_on = report.is_on
    report.uses, report.is_on = uses, bool(uses)
    settings.all_exact = any(use.exact for use in uses)
    if not uses:
        _undo.close()
    elif not was_on:
        try:
            _undo.callback(groupings.cache.kept.clear)
            routing.install(_undo)
            pyg.install(_undo)
            inductor.install()
        except BaseException:
            _set_uses()
            raise
