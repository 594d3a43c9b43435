"""Fuses the messages of PyTorch Geometric's layers, once the program has imported it."""

from contextlib import ExitStack

from keyfold.imports import AfterImport
from keyfold.torch.pyg import patches


def install(undo: ExitStack) -> None:
    patched = undo.enter_context(ExitStack())
    undo.callback(AfterImport("torch_geometric.nn", lambda: patches.apply(patched)).cancel)
