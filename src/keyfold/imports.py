"""Acts on a module when the program imports it. `keyfold run` loads this file before keyfold itself."""

from __future__ import annotations  # that process may be an older Python

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class AfterImport:
    """Calls `action` at once if the module `name` is loaded, or else when its import ends."""

    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self._name, self._action = name, action
        if sys.modules.get(name) is None:
            sys.meta_path.insert(0, self)
        else:
            action()

    def cancel(self) -> None:
        # Another thread's import may be walking the list, and would skip a finder if this one left it.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self not in sys.meta_path:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                spec.loader = spec.loader and _Loader(spec.loader, self._finish)  # type: ignore[assignment]
                return spec
        return None

    def _finish(self) -> None:
        if self in sys.meta_path:
            self.cancel()
            self._action()


class _Loader:
    def __init__(self, loader: Any, finish: Callable[[], None]) -> None:
        self._loader, self._finish = loader, finish

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._finish()
