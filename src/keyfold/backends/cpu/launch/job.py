"""What every launch shares: describing arrays to kernels, scratch memory, and running jobs."""

from collections.abc import Sequence
from typing import Any

from keyfold.backends.cpu.codegen.jit import compiled
from keyfold.backends.cpu.codegen.memory import Access
from keyfold.backends.cpu.codegen.records import offset_of, words_of
from keyfold.backends.cpu.kernels import tasks
from keyfold.backends.cpu.kernels.jobs import Job, Reader, Split, Status, Strided
from keyfold.backends.cpu.runtime.pool import team_for
from keyfold.backends.cpu.runtime.threads import thread_count
from keyfold.core import settings
from keyfold.core.errors import BadData
from keyfold.core.spec import Operand
from keyfold.prepared.recording import effects
from keyfold.prepared.symbols import ceil_div, greatest, least

Words = list[int]


class Run:
    """The memory of one call, and in place the jobs that will write once all else is done."""

    def __init__(
        self, device: Any, in_place: bool = False, is_whole: bool = True, rehearses: bool = False
    ) -> None:
        self.is_whole, self.rehearses, self.threads = is_whole, rehearses, thread_count(device)
        self.owners: list[Any] = []
        self._device, self._in_place, self._effects = device, in_place, effects.get()
        self._writes: list[Words] = []
        self.launched: list[int] = []

    def scratch(self, size: int) -> int:
        return self._kept(*self._effects.memory(size))

    def constants(self, words: Sequence[int]) -> int:
        return self._kept(*self._effects.words(words))

    def _kept(self, owner: Any, address: int) -> int:
        self.owners.append(owner)
        return address

    def job(
        self, kernel: Any, variant: Any, count: int, threads: int, job: Job, readers: Sequence[Reader] = ()
    ) -> Words:
        """A job of `count` tasks, as kernels read it."""
        job.status = Status(compiled(tasks.work), highest=job.status.highest)
        if count:
            job.status.kernel, job.status.tasks = compiled(kernel, variant), count
            job.status.threads = threads = 1 if threads == 1 else least(threads, count)
            job.status.grain = greatest(count // (64 * threads), 1)
            if threads > 1:
                job.status.parallel, job.status.team = settings.current.get().team or team_for(
                    self._device, self.threads
                )
        job.readers, job.reader = len(readers), readers[0] if readers else Reader()
        return [word for record in (job, *readers[1:]) for word in words_of(record)]

    def attempt(self, job: Words) -> int | None:
        """Run a job, and give its address; None if it met bad data."""
        address = self.constants(job)
        return None if self._effects.call(compiled(tasks.run_jobs), address) else address

    def launch(self, job: Words) -> int:
        if (address := self.attempt(job)) is None:
            raise BadData
        self.launched.append(address)
        return address

    def status(self, address: int, name: str) -> int:
        return self.word(address + 8 * offset_of(Status, name))

    def word(self, address: int) -> int:
        return self._effects.load(address)

    def write(self, job: Words) -> int:
        """As `launch`, for a job that writes the output."""
        if not self._in_place:
            return self.launch(job)
        self._writes.append(job)
        return 0

    def write_all(self) -> None:
        """In one call of machine code, which Ctrl-C cannot divide."""
        following = 0
        for job in reversed(self._writes):
            job[offset_of(Status, "following")] = following
            following = self.constants(job)
        if self._writes and self._effects.call(compiled(tasks.run_jobs), following, writes=True):
            raise BadData


def strided(operand: Operand | None, address: int) -> Strided:
    return Strided(address, operand.batch, operand.entry, operand.column) if operand else Strided()


def access(operand: Operand, written: bool = False) -> Access:
    repeats = not written and operand.column == 0
    step = "unit" if operand.column == operand.dtype.itemsize else "repeat" if repeats else "any"
    return Access(operand.dtype, step, operand.swapped)


def sliced(entries: int, slices: int, **fields: int) -> Split:
    length = greatest(ceil_div(entries, slices), 1)
    return Split(1 if slices == 1 else greatest(ceil_div(entries, length), 1), length, **fields)
