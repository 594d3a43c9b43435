"""Stand-ins for other libraries, over keyfold's operators."""

import importlib
import sys

_NAME = "torch_scatter"


def install() -> None:
    """Make `import torch_scatter`, and its submodules, give `keyfold.compat.torch_scatter`.

    Call it before anything imports `torch_scatter`: PyG looks for it once, when PyG is imported.
    """
    ours = f"{__name__}.{_NAME}"
    loaded = sys.modules.get(_NAME)
    if loaded is not None and loaded is not sys.modules.get(ours):
        raise RuntimeError("the real torch_scatter is already imported; call keyfold.compat.install() first")
    importlib.import_module(ours)
    for name, module in list(sys.modules.items()):
        if name == ours or name.startswith(f"{ours}."):
            sys.modules[_NAME + name.removeprefix(ours)] = module
