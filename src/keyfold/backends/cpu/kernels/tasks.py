"""How threads share out the tasks of a job."""

from keyfold.backends.cpu.codegen.flags import IEEE_MODE, OVERFLOW, swap_float_mode
from keyfold.backends.cpu.codegen.jit import shared
from keyfold.backends.cpu.codegen.primitives import (
    atomic,
    call,
    record_at,
    stack_record,
    stack_words,
)
from keyfold.backends.cpu.codegen.records import offset_of
from keyfold.backends.cpu.kernels.jobs import BLOCK, Cursor, Job, Status

new_cursor = stack_record(Cursor)
_status_at = record_at(Status)
new_block = stack_words(BLOCK)
note_highest = atomic("max", offset_of(Status, "highest"))
_claim = atomic("add", offset_of(Status, "claimed"))
_enlist = atomic("add", offset_of(Status, "workers"))


def run_jobs(address: int) -> int:
    """Run a job and those that follow it, up to the first that meets bad data. Gives whether one did."""
    while address:
        status = _status_at(address)
        if status.threads > 1:
            call(status.parallel, status.work, address, status.threads, status.team)
        else:
            call(status.work, address)
        if status.bad:
            return 1
        address = status.following
    return 0


def work(status: Status) -> int:
    """What each thread runs. A kernel is called with its job, its task and the number of its thread."""
    worker = _enlist(status, 1)
    # Some libraries make one thread flush subnormal numbers, and the bits would depend on who ran a task.
    mode = swap_float_mode(IEEE_MODE)
    while not status.bad:
        first = _claim(status, status.grain)
        if first >= status.tasks:
            break
        for task in range(first, min(first + status.grain, status.tasks)):
            call(status.kernel, status, task, worker)
    if swap_float_mode(mode) & OVERFLOW:
        status.overflowed = 1
    return 0


@shared
def place_cursor(job: Job, cursor: Cursor, task: int) -> int:
    """Fill in where a task works, and return the number of its slice."""
    split = job.split
    number = owner = column_tile = 0
    # Most of these are 1, and a division takes longer than a small task.
    if split.slices > 1:
        task, number = divmod(task, split.slices)
    if split.owners > 1:
        task, owner = divmod(task, split.owners)
    if split.tiles > 1:
        task, column_tile = divmod(task, split.tiles)
    cursor.batch = task * split.batches
    cursor.column = column_tile * split.tile_width
    cursor.columns = min(split.tile_width, job.width - cursor.column)
    cursor.owner, cursor.low = owner, owner * split.owned_keys
    cursor.owned = min(split.owned_keys, job.size - cursor.low)
    return number
