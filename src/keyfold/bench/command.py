"""The options of `keyfold bench`, and its run."""

import argparse
import os
import re
import sys
from pathlib import Path

import numpy as np

from keyfold.bench.settings import Settings

_QUICK_SCALE = 1 / 8
_PIPED_WIDTH = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", choices=("cpu", "cuda", "npu"), default="cpu")
    add("--filter", type=_pattern, metavar="REGEX", help='run the cases whose "Family: case" it finds')
    add("--list", action="store_true", help="name the chosen cases, and run nothing")
    add(
        "--quick", action="store_true", help="smaller inputs, fewer rounds and, without --filter, fewer cases"
    )
    add("--seed", type=_count, default=0, help="draw other inputs, and move each size by up to a quarter")
    add("--scale", type=_factor, help="multiply the large sizes (default 1; 1/8 with --quick)")
    add("--threads", type=_count, help="for keyfold and its peers alike")
    add("--index", type=_own_index, metavar="FILE.npy", help="run on your own index, or 2 x N edge list")
    add("--peers", action="store_true", help="show every peer's time")
    add("--json", type=_output, metavar="FILE", help="write every measurement")
    add("--markdown", type=_output, metavar="FILE", help="write the tables")
    add("--csv", type=_output, metavar="FILE", help="write a line for each case")
    add("--plot", type=_output, metavar="FILE", help="draw the ratios (.png, .svg or .pdf)")


def run(args: argparse.Namespace) -> int:
    """The exit status is 1 if keyfold failed or gave a result outside its contract."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

    from keyfold.bench import measure, registry
    from keyfold.bench.inputs import Inputs
    from keyfold.bench.machine import Machine
    from keyfold.bench.report import Report

    if args.plot:  # now, so that a mistake does not waste the run
        from keyfold.bench import plot

        if args.plot.suffix not in (".png", ".svg", ".pdf"):
            sys.exit(f"keyfold bench: {args.plot} must end in .png, .svg or .pdf")

    scale = args.scale or (_QUICK_SCALE if args.quick else 1)
    settings = Settings(args.device, args.seed, scale, args.quick, args.index)
    cases = registry.select(settings, args.filter)
    if not cases:
        sys.exit(f"keyfold bench: no case matches {args.filter.pattern!r}; --list names them")
    if args.list:
        print("\n".join(case.title for case in cases))
        return 0
    try:
        machine = Machine(args.device, args.threads)
    except ValueError as error:
        sys.exit(f"keyfold bench: {error}")
    pace = measure.QUICK if args.quick else measure.FULL
    setup = measure.Setup(machine, Inputs(settings), pace)
    probe = min(1, 8 * scale)  # only a toy run reads too little to leave the cache
    bandwidth = machine.bandwidth(probe)

    results = []
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
    # Without auto_refresh no thread draws the bar while a call is timed.
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False, transient=True) as progress:
        task = progress.add_task("", total=len(cases))
        for done, case in enumerate(cases):
            progress.update(task, description=case.title, completed=done, refresh=True)
            if not case.family.headline and case.family is not cases[done - 1].family:
                setup.inputs.clear()
            results.append(case.measure(setup))

    setup.inputs.clear()
    bandwidth = max(bandwidth, machine.bandwidth(probe))  # twice, in case the machine was busy once
    for result in results:
        result.floor = result.moved_bytes and result.moved_bytes / bandwidth
    options = {"seed": args.seed, "scale": scale, "quick": args.quick}
    report = Report(machine.describe(), bandwidth, options, results)
    report.show(Console(width=None if sys.stdout.isatty() else _PIPED_WIDTH), args.peers)
    if args.json:
        args.json.write_text(report.json(), encoding="utf-8")
    if args.markdown:
        args.markdown.write_text(report.markdown(), encoding="utf-8")
    if args.csv:
        report.write_csv(args.csv)
    if args.plot:
        plot.save(report, args.plot)
    return int(any(result.faults for result in results))


def _pattern(text: str) -> re.Pattern:
    try:
        return re.compile(text, re.IGNORECASE)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _factor(text: str) -> float:
    if not 0 < float(text) < np.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)


def _output(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write {text}")
    return path


def _own_index(text: str) -> np.ndarray:
    """The index as one row, or as the two rows of an edge list."""
    try:
        index = np.lib.format.open_memmap(text, "r")
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {text} as a .npy file: {error}") from None
    if index.dtype.kind not in "iu" or not index.size:
        raise argparse.ArgumentTypeError(f"{text} must hold integers, got {index.size} of {index.dtype}")
    if not 0 <= index.min() <= index.max() < 2**31:
        raise argparse.ArgumentTypeError(f"{text} must lie in [0, 2**31), got [{index.min()}, {index.max()}]")
    rows = index if index.ndim == 2 and len(index) == 2 else index.reshape(1, -1)
    return np.array(rows, index.dtype.name)
