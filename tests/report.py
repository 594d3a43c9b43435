"""Runs each of the commands, even after one has failed, and copies all that they print to one file.

Usage: report.py FILE COMMAND...
"""

import subprocess
import sys


def main(path, *commands):
    with open(path, "wb", buffering=0) as report:

        def say(text):
            for file in report, sys.stdout.buffer:
                file.write(text)
                file.flush()

        statuses = []
        for command in commands:
            say(f"\n$ {command}\n".encode())
            with subprocess.Popen(
                command, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
            ) as step:
                while text := step.stdout.read1():
                    say(text)
            statuses.append(step.returncode)
        say(b"\n")
        for command, status in zip(commands, statuses, strict=True):
            say(f"{f'FAILED ({status})' if status else 'passed'}: {command}\n".encode())
    print(f"All of this is in {path}.")
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
