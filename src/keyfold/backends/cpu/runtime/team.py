"""How a caller and its helper threads meet, without Python: waking a thread takes longer than many jobs."""

from dataclasses import dataclass
from typing import ClassVar

from keyfold.backends.cpu.codegen.primitives import address_of, atomic, call, record_at
from keyfold.backends.cpu.codegen.records import offset_of, words

# How often an idle helper gives way before it sleeps: about as long as Python takes between calls in a loop.
PATIENCE = 400


@dataclass
class Team:
    """A `Bed` for each helper follows it."""

    changes: ClassVar = True
    give_way: int  # the functions to let another thread have the core, and to take and to free a lock
    acquire: int
    release: int
    led: int = 0
    work: int = 0
    job: int = 0
    seats: int = 0  # how many more helpers may join the job
    finished: int = 0


@dataclass
class Bed:
    changes: ClassVar = True
    lock: int
    is_occupied: int


_swap_led, _swap_seats = (atomic("xchg", offset_of(Team, name)) for name in ("led", "seats"))
_add_seats, _add_finished = (atomic("add", offset_of(Team, name)) for name in ("seats", "finished"))
_swap_occupied, _bed_at = atomic("xchg", offset_of(Bed, "is_occupied")), record_at(Bed)
_BEDS, _BED = 8 * words(Team), 8 * words(Bed)


def lead(work: int, job: int, threads: int, team: Team) -> int:
    """Run a job with the helpers that turn up in time; alone, if another caller has them."""
    if _swap_led(team, 1):
        return call(work, job)
    team.work, team.job, team.finished = work, job, 0
    _swap_seats(team, threads - 1)
    for number in range(threads - 1):
        bed = _bed_at(address_of(team) + _BEDS + number * _BED)
        if bed.is_occupied and _swap_occupied(bed, 0):
            call(team.release, bed.lock)
    call(work, job)
    joined = threads - 1 - max(_swap_seats(team, 0), 0)
    while _add_finished(team, 0) < joined:
        call(team.give_way)
    return _swap_led(team, 0)


def serve(team: Team, number: int) -> int:
    """Take jobs while they keep coming, and sleep between. It never returns."""
    bed, idle = _bed_at(address_of(team) + _BEDS + number * _BED), 0
    call(team.acquire, bed.lock, 1)
    while bed.lock:
        if _add_seats(team, 0) > 0 and _add_seats(team, -1) > 0:
            call(team.work, team.job)
            _add_finished(team, 1)
            idle = 0
        elif idle < PATIENCE:
            call(team.give_way)
            idle += 1
        else:
            idle = _swap_occupied(bed, 1)
            call(team.acquire, bed.lock, 1)
    return 0
