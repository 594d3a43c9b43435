"""Found by a process under `keyfold run` that imports `torch_scatter` before PyTorch."""

import importlib.util
import os
import sys

del sys.modules[__name__]
if importlib.util.find_spec("keyfold"):
    from keyfold import compat

    compat.install()
else:  # another environment's Python, which may have the real package
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    importlib.import_module(__name__)
