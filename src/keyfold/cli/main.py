"""The `keyfold` command. Each subcommand imports what it needs only when it runs."""

import argparse
from collections.abc import Sequence

from keyfold.bench import command as bench
from keyfold.cli import demo, explain, run


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="keyfold", description="Reproducible, fast scatter operators.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("demo", help="three checked and timed jobs on Python's standard library")
    command.set_defaults(action=lambda args: demo.run())

    command = commands.add_parser("bench", help="time keyfold beside its peers")
    bench.add_arguments(command)
    command.set_defaults(action=bench.run)

    command = commands.add_parser("explain", help="print the plan of a call on a named chip, with no device")
    explain.add_arguments(command)
    command.set_defaults(action=explain.run)

    command = commands.add_parser(
        "run", help="run a Python program with PyTorch's scatters routed to keyfold"
    )
    run.add_arguments(command)
    command.set_defaults(action=run.run)

    args = parser.parse_args(argv)
    return args.action(args) or 0
