"""Stand-ins for other libraries, over keyfold's operators."""

import importlib
import sys

_NAME = "torch_scatter"


def install() -> None:
    """Make `import torch_scatter`, and its submodules, give `keyfold.compat.torch_scatter`.

    Call it before anything imports the real package. PyG may have been imported already.
    """
    ours = f"{__name__}.{_NAME}"
    loaded = sys.modules.get(_NAME)
    if loaded is not None and loaded is not sys.modules.get(ours):
        raise RuntimeError("the real torch_scatter is already imported; call keyfold.compat.install() first")
    importlib.import_module(ours)
    for name, module in list(sys.modules.items()):
        if name == ours or name.startswith(f"{ours}."):
            sys.modules[_NAME + name.removeprefix(ours)] = module
    _tell_pyg()


def _tell_pyg() -> None:
    """PyG looks for the package once, and hands its modules `object` if that is absent."""
    flags = sys.modules.get("torch_geometric.typing")
    if flags is None or getattr(flags, "WITH_TORCH_SCATTER", True):
        return
    for name, module in list(sys.modules.items()):
        if name.startswith("torch_geometric.") and getattr(module, _NAME, None) is object:
            setattr(module, _NAME, sys.modules[_NAME])
    flags.WITH_TORCH_SCATTER = True  # type: ignore[attr-defined]
