"""Python runs this at the start of each process under `keyfold run`.

It imports neither keyfold nor PyTorch. A process may never need them, or may first have to set the
variables that they read, such as `OMP_NUM_THREADS`.
"""

import functools
import importlib.util
import inspect
import os
import subprocess
import sys
from importlib.machinery import PathFinder
from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_RUN = os.environ.get("KEYFOLD_RUN", "")  # the first process's id, then "exact" if it is
_hooks: list[Any] = []


def _take_over() -> None:
    for hook in _hooks:
        hook.cancel()
    if importlib.util.find_spec("keyfold") is None:
        _say(f"{sys.executable} has no keyfold, so process {os.getpid()} runs without it")
        return
    from keyfold.cli.run import take_over

    first, *options = _RUN.split()
    take_over(first == str(os.getpid()), "exact" in options)


def _say(message: str) -> None:
    print(f"keyfold run: {message}", file=sys.stderr)


def _cover_children() -> None:
    """A program may give its child an environment of its own, or change the one that it hands on."""
    start = subprocess.Popen.__init__
    signature = inspect.signature(start)

    @functools.wraps(start)
    def __init__(*arguments: Any, **options: Any) -> None:
        call = signature.bind(*arguments, **options)
        given = call.arguments.get("env")
        names = {os.fsdecode(name): value for name, value in (os.environ if given is None else given).items()}
        path = os.fsdecode(names.get("PYTHONPATH", ""))
        if path.split(os.pathsep)[0] != _FOLDER or "KEYFOLD_RUN" not in names:
            path = os.pathsep.join(filter(None, [_FOLDER, path]))
            call.arguments["env"] = {"KEYFOLD_RUN": _RUN, **names, "PYTHONPATH": path}
        if _shuts_out(call.arguments["args"]):
            _say("a Python that is started with -E, -I or -S runs without keyfold")
        start(*call.args, **call.kwargs)

    subprocess.Popen.__init__ = __init__  # type: ignore[method-assign]


def _shuts_out(command: Any) -> bool:
    if not (isinstance(command, list | tuple) and command):
        return False
    program, *words = map(os.fsdecode, command)
    for word in words if os.path.basename(program).startswith("python") else ():
        flags = word[1:].partition("W")[0].partition("X")[0].partition("m")[0].partition("c")[0]
        if word.startswith("-") and set(flags) & set("EIS"):
            return True
        if not word.startswith("-") or flags != word[1:]:
            break
    return False


def _run(spec: Any) -> Any:
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if _RUN:
    _imports = _run(PathFinder.find_spec("imports", [os.path.join(_FOLDER, os.pardir, os.pardir)]))
    _cover_children()
    # Whichever comes first. An import of PyTorch from within keyfold would find keyfold half made.
    for _name in ("torch", "keyfold"):
        if not _hooks or _hooks[-1] in sys.meta_path:  # unless a .pth file has imported it already
            _hooks.append(_imports.AfterImport(_name, _take_over))

# This file hides any other of its name.
_others = [folder for folder in sys.path if os.path.abspath(folder) != _FOLDER]
if _hidden := PathFinder.find_spec("sitecustomize", _others):
    sys.modules["sitecustomize"] = _run(_hidden)
