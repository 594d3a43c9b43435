"""Runs an unchanged program with keyfold behind PyTorch's operators and `torch_scatter`.

The program gets an interpreter of its own, with `startup/` on its path. Every Python process that inherits
the environment then runs the `sitecustomize` there, which calls `take_over`.
"""

import argparse
import multiprocessing.util
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from keyfold import accelerate, compat
from keyfold.core import settings

_STARTUP = str(Path(__file__).with_name("startup"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--exact", action="store_true", help="round every sum and mean correctly")
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="SCRIPT is a module, as in python -m"
    )
    parser.add_argument("program", nargs=argparse.PARSER, metavar="SCRIPT", help="and its arguments")


def run(args: argparse.Namespace) -> int:
    """Become `python SCRIPT ARGS`."""
    if not (args.is_module or os.path.exists(args.program[0])):
        raise SystemExit(f"keyfold run: there is no script {args.program[0]!r}")
    if find_spec("torch") is None:
        raise SystemExit("keyfold run: PyTorch is not installed")
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise SystemExit("keyfold run: it needs PYTHONPATH and site, which -E, -I and -S turn off")
    command = [sys.executable, *_interpreter_options(), *["-m"] * args.is_module, *args.program]
    environment = {
        **os.environ,
        "KEYFOLD_RUN": f"{os.getpid()}{' exact' * args.exact}",
        "PYTHONPATH": os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")])),
    }
    if os.name == "nt":  # where `exec` does not wait
        return subprocess.call(command, env=environment)
    os.execve(sys.executable, command, environment)


def _interpreter_options() -> list[str]:
    """Those of `python -u -m keyfold run`."""
    options = sys.orig_argv[1 : -len(sys.argv)]
    if options and sys.orig_argv[-len(sys.argv)] == "keyfold":
        options[-1] = options[-1].removesuffix("m")
    return [option for option in options if option != "-"]


def take_over(is_first: bool, exact: bool) -> None:
    """Turn keyfold on for the rest of this process, and report on standard error when it ends."""
    if find_spec("torch") is None:  # the program has started another environment's Python
        settings.all_exact = exact
        return
    compat.install()
    acceleration = accelerate(exact=exact).__enter__()
    own = os.getpid()

    def report() -> None:
        is_idle = not (acceleration.taken or acceleration.handed_back)
        if os.getpid() == own and is_first:
            sys.stderr.write(f"{acceleration}\n")
        elif not (is_idle or multiprocessing.current_process().daemon):  # as each worker of a DataLoader is
            sys.stderr.write(f"In process {os.getpid()}, {acceleration}\n")

    def start_counting(_: object) -> None:
        acceleration.taken.clear()
        acceleration.handed_back.clear()
        # A process that `multiprocessing` forks ends without `atexit`. This runs in no other process.
        multiprocessing.util.Finalize(None, report, exitpriority=-1)

    start_counting(None)
    multiprocessing.util.register_after_fork(acceleration, start_counting)
