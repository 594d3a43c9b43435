"""Tells whether there are long runs, before anything is written."""

from keyfold.backends.cpu.codegen.primitives import words_at
from keyfold.backends.cpu.kernels.jobs import Job
from keyfold.reductions import FLOAT32_TERMS


def find_long_runs(job: Job, task: int, worker: int) -> int:
    starts, share, longest = words_at(job.runs.starts), job.runs.count // job.status.tasks + 1, 0
    for run in range(task * share, min(task * share + share, job.runs.count)):
        longest = max(longest, starts[run + 1] - starts[run])
    if longest > FLOAT32_TERMS:
        job.status.long_runs = 1
    return 0
