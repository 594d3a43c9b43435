"""How a caller and its helper threads meet, without Python: waking a thread takes longer than many jobs."""

from dataclasses import dataclass
from typing import ClassVar

from keyfold.backends.cpu.codegen.primitives import atomic, call
from keyfold.backends.cpu.codegen.records import offset_of

# How often an idle helper gives way before it sleeps: about as long as Python takes between calls in a loop.
PATIENCE = 400


@dataclass
class Team:
    changes: ClassVar = True
    work: int  # the functions to run a job, and to let another thread have the core
    give_way: int
    led: int = 0
    job: int = 0
    seats: int = 0  # how many more helpers may join the job
    finished: int = 0


_swap_led, _swap_seats = (atomic("xchg", offset_of(Team, name)) for name in ("led", "seats"))
_add_seats, _add_finished = (atomic("add", offset_of(Team, name)) for name in ("seats", "finished"))


def lead(team: Team, job: int, helpers: int) -> int:
    """Run a job with the helpers that turn up in time; alone, if another caller has them."""
    if _swap_led(team, 1):
        return call(team.work, job)
    team.job, team.finished = job, 0
    _swap_seats(team, helpers)
    call(team.work, job)
    joined = helpers - max(_swap_seats(team, 0), 0)
    while _add_finished(team, 0) < joined:
        call(team.give_way)
    return _swap_led(team, 0)


def serve(team: Team) -> int:
    idle = 0
    while idle < PATIENCE:
        if _add_seats(team, 0) > 0 and _add_seats(team, -1) > 0:
            call(team.work, team.job)
            _add_finished(team, 1)
            idle = 0
        else:
            call(team.give_way)
            idle += 1
    return 0
