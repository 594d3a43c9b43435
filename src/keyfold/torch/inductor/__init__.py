"""Has Inductor call keyfold where it would write an accumulating scatter of its own."""

import functools
import importlib
import sys

import torch

from keyfold.imports import AfterImport

_COMPILER = "torch._inductor.compile_fx"


@functools.cache
def install() -> None:
    """Once for the process: graphs that are compiled between two uses must be told apart too."""
    has_compiled = _COMPILER in sys.modules
    AfterImport(_COMPILER, lambda: importlib.import_module(f"{__name__}.hook").install())
    if has_compiled:  # with no guard
        torch._dynamo.reset_code_caches()
