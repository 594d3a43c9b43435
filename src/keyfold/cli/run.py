"""Runs an unchanged script with keyfold behind PyTorch's operators and `torch_scatter`."""

import os
import runpy
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing import spawn
from typing import TYPE_CHECKING, Any

from keyfold import accelerate, compat

if TYPE_CHECKING:
    from keyfold.torch.acceleration import Acceleration


def run_script(script: str, args: Sequence[str], exact: bool = False) -> None:
    """Run `script` as `python script args` would, then report on standard error what keyfold took."""
    script = os.fspath(script)
    if not os.path.exists(script):
        raise SystemExit(f"keyfold run: there is no script {script!r}")
    argv, path, prepare = sys.argv, sys.path, spawn.get_preparation_data
    with _take_over(exact) as acceleration:
        sys.argv, sys.path = [script, *args], [os.path.dirname(os.path.realpath(script)), *path]
        try:
            runpy.run_path(script, run_name="__main__")
        finally:
            sys.argv, sys.path, spawn.get_preparation_data = argv, path, prepare
            print(acceleration, file=sys.stderr)


def _take_over(exact: bool) -> "Acceleration":
    compat.install()
    # A spawned worker imports the script afresh. It first unpickles these data, and so takes over too.
    prepare = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: {**prepare(name), "keyfold": _TakeOver(exact)}
    return accelerate(exact=exact)


@dataclass
class _TakeOver:
    exact: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return _take_over, (self.exact,)
