"""Has Inductor call keyfold where it would write an accumulating scatter of its own."""

import functools
import importlib

from keyfold.imports import AfterImport


@functools.cache
def install() -> None:
    """Once for the process: graphs that are compiled between two uses must be told apart too."""
    AfterImport("torch._inductor.compile_fx", lambda: importlib.import_module(f"{__name__}.hook").install())
