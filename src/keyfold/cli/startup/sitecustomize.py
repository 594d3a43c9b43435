"""Python runs this at the start of each process under `keyfold run`.

It imports neither keyfold nor PyTorch. A process may never need them, or may first have to set the
variables that they read, such as `OMP_NUM_THREADS`.
"""

from __future__ import annotations  # a child may be an older Python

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
_SPAWN = inspect.signature(lambda path, argv, env, **options: None)  # not every Python can tell it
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


def _with_folder(path: Any) -> str:
    folders = os.fsdecode(path).split(os.pathsep) if path else []
    return os.pathsep.join([_FOLDER, *(folder for folder in folders if folder != _FOLDER)])


def _covered(environment: Any) -> Any:
    if environment is None:  # the process's own
        return None
    names = {os.fsdecode(name): value for name, value in environment.items()}
    return {"KEYFOLD_RUN": _RUN, **names, "PYTHONPATH": _with_folder(names.get("PYTHONPATH"))}


def _keep_variables() -> None:
    """Whatever the program does to `os.environ`, the environment that children inherit leads here."""
    put, unset = os.putenv, os.unsetenv

    def putenv(name: Any, value: Any, /) -> None:
        put(name, _with_folder(value) if os.fsdecode(name) == "PYTHONPATH" else value)

    def unsetenv(name: Any, /) -> None:
        if os.fsdecode(name) == "PYTHONPATH":
            put(name, _FOLDER)
        elif os.fsdecode(name) != "KEYFOLD_RUN":
            unset(name)

    os.putenv, os.unsetenv = putenv, unsetenv


def _cover(owner: Any, name: str, command: str) -> None:
    """For a function that can start a program with an environment of its own."""
    start = getattr(owner, name)
    signature = inspect.signature(start) if owner is not os else _SPAWN

    @functools.wraps(start)
    def covered(*arguments: Any, **options: Any) -> Any:
        call = signature.bind(*arguments, **options)
        call.arguments["env"] = _covered(call.arguments.get("env"))
        if _shuts_out(call.arguments[command]):
            _say("a Python that is started with -E, -I or -S runs without keyfold")
        return start(*call.args, **call.kwargs)

    setattr(owner, name, covered)


def _shuts_out(command: Any) -> bool:
    if not (isinstance(command, (list, tuple)) and command):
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
    _keep_variables()
    _cover(subprocess.Popen, "__init__", "args")
    for _name in {"execve", "posix_spawn", "posix_spawnp"} & set(dir(os)):
        _cover(os, _name, "argv")
    # Whichever comes first. An import of PyTorch from within keyfold would find keyfold half made.
    for _name in ("torch", "keyfold"):
        if not _hooks or _hooks[-1] in sys.meta_path:  # unless a .pth file has imported it already
            _hooks.append(_imports.AfterImport(_name, _take_over))

# This file hides any other of its name.
_others = [folder for folder in sys.path if os.path.abspath(folder) != _FOLDER]
if _hidden := PathFinder.find_spec("sitecustomize", _others):
    sys.modules["sitecustomize"] = _run(_hidden)
