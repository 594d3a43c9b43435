"""The method: check each contender's result, then time them in turns and take medians."""

import gc
import itertools
import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keyfold.bench.expected import Expected
from keyfold.bench.inputs import Inputs
from keyfold.bench.machine import Machine, to_host
from keyfold.bench.results import YARDSTICK, Result, Timing
from keyfold.bench.workload import Call, Contender, Operands, Workload, contenders

_MAX_COPIES = 2048
_SLOW = 2.5  # times the fastest of its group, beyond which a peer gets no second round
_LONG_CALL = 0.1  # seconds, beside which the extra cost of a first call cannot make a peer look slow
_VERDICTS = ("ok", "inaccurate", "wrong")


@dataclass(frozen=True)
class Pace:
    turn: float  # seconds for which a contender repeats its call: longer than the last one's threads spin
    least_rounds: int
    most_rounds: int
    budget: float  # seconds after which no round beyond the least is begun


FULL = Pace(0.04, 5, 15, 0.6)
QUICK = Pace(0.003, 3, 3, 0)


@dataclass
class Setup:
    """What the cases of a run share."""

    machine: Machine
    inputs: Inputs
    pace: Pace


@dataclass
class _Runner:
    contender: Contender
    timing: Timing
    calls: list[tuple[Operands, Call]] = field(default_factory=list)  # one for each copy of the inputs
    first_seconds: float = 0
    turns: list[tuple[float, float]] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return statistics.median(total for total, _ in self.turns) if self.turns else self.first_seconds


class _Copies:
    """The copies of a workload's operands, in any library. What they share stays shared."""

    def __init__(self, workload: Workload, setup: Setup, rotate: bool) -> None:
        self._machine, inputs = setup.machine, setup.inputs
        self._converted: dict[tuple[str, int, tuple], Any] = {}
        inputs.copy = 0
        self._drawn = [workload.draw(inputs)]
        self.moved_bytes = workload.moved_bytes(self.first("numpy"))
        wanted = -(-2 * self._machine.cache_bytes * inputs.settings.scale // (self.moved_bytes or math.inf))
        for inputs.copy in range(1, min(max(int(wanted), workload.copies), _MAX_COPIES) if rotate else 1):
            self._drawn.append(workload.draw(inputs))

    def __len__(self) -> int:
        return len(self._drawn)

    def first(self, library: str, invalid: str = "raise") -> Operands:
        return next(self.each(library, invalid))

    def each(self, library: str, invalid: str) -> Iterator[Operands]:
        xp = self._machine.module(library)
        for drawn in self._drawn:
            arrays = {name: self._convert(array, library) for name, array in drawn.items()}
            yield Operands(xp=xp, invalid=invalid, **arrays)

    def _convert(self, array: np.ndarray, library: str) -> Any:
        if library == "numpy":
            return array
        key = library, array.ctypes.data, (array.shape, array.strides)
        if key not in self._converted:
            source = self._convert(array, "torch") if library in ("cupy", "jax") else array
            self._converted[key] = self._machine.convert(source, library)
        return self._converted[key]


def compare(workload: Workload, setup: Setup, with_peers: bool = True) -> Result:
    result = Result(workload=repr(workload))
    machine = setup.machine
    if machine.device == "cuda":
        machine.module("torch").compiler.reset()  # past its limit of recompilations it would run eagerly
    copies = _Copies(workload, setup, rotate=True)
    result.moved_bytes = copies.moved_bytes
    expected = workload.expected(copies.first("numpy"))
    runners = []
    for contender in contenders(workload, machine.device):
        runner = _Runner(contender, Timing(contender.name, contender.group, "failed"))
        if not (with_peers or runner.timing.is_ours):
            continue
        if contender.missing:
            result.missing.append(contender.missing)
            continue
        _attempt(_check, runner, workload, copies, expected, machine)
        if runner.calls or runner.timing.error:
            runners.append(runner)
    _time_in_turns([runner for runner in runners if runner.calls], workload, setup, len(copies))
    for runner in runners:
        if runner.calls:
            timing = runner.timing
            timing.seconds, timing.rounds = runner.seconds, len(runner.turns) or 1
            if runner.turns and workload.reports_host_time and machine.device != "cpu":
                timing.host_seconds = statistics.median(host for _, host in runner.turns)
            _attempt(_add_figures, runner, workload, machine.device)
    result.timings = [runner.timing for runner in runners]
    return result


def bound_keyfold(workload: Workload, setup: Setup, library: str) -> Call:
    """keyfold's call on one copy of the inputs."""
    call = workload.keyfold(_Copies(workload, setup, rotate=False).first(library))
    assert call is not None
    return call


def _attempt(step: Callable[..., None], runner: _Runner, *args: Any) -> None:
    """A contender that raises is reported, and the run goes on: libraries refuse many types and modes."""
    try:
        with warnings.catch_warnings(action="ignore"), runner.contender.context():
            step(runner, *args)
    except Exception as error:
        runner.timing.verdict, runner.timing.error = "failed", f"{type(error).__name__}: {error}"
        runner.calls = []


def _check(
    runner: _Runner, workload: Workload, copies: _Copies, expected: list[Expected], machine: Machine
) -> None:
    contender = runner.contender
    operands = copies.each(contender.library, contender.invalid)
    first = next(operands)
    workload.reset(copies.first("torch") if contender.library == "jax" else first)  # JAX's are immutable
    machine.synchronize()
    call = contender.bind(workload, first)
    if call is None:
        return
    outcome: list[Any] = []
    runner.first_seconds = machine.time(lambda: outcome.append(call()))
    arrays = outcome[0] if isinstance(outcome[0], tuple) else outcome
    verdicts = [right.verdict(to_host(array)) for right, array in zip(expected, arrays, strict=True)]
    runner.timing.verdict = (
        "other work" if contender.group == YARDSTICK else max(verdicts, key=_VERDICTS.index)
    )
    runner.calls = [(first, call), *((a, contender.bind(workload, a) or call) for a in operands)]


def _time_in_turns(runners: list[_Runner], workload: Workload, setup: Setup, copies: int) -> None:
    pace = setup.pace
    rotation = itertools.cycle(range(copies))  # one for all, so that nobody finds another's inputs in cache

    def is_slow(runner: _Runner) -> bool:
        rivals = (each.seconds for each in runners if each.timing.group == runner.timing.group and each.calls)
        return not runner.timing.is_ours and runner.seconds > _SLOW * min(rivals)

    # The checked call of a peer that is slow beyond doubt stands as its one round.
    active = [
        runner
        for runner in runners
        if runner.contender.compiles or runner.first_seconds < _LONG_CALL or not is_slow(runner)
    ]
    collects = gc.isenabled()
    gc.disable()
    try:
        deadline = time.perf_counter() + pace.budget
        for number in range(pace.most_rounds):
            if number >= pace.least_rounds and time.perf_counter() > deadline:
                break
            for runner in active if number % 2 else reversed(active):
                _attempt(_take_turn, runner, workload, setup, rotation)
            active = [
                runner
                for runner in active
                if runner.calls and not is_slow(runner) and not _is_far_behind(runner, runners)
            ]
    finally:
        if collects:
            gc.enable()


def _is_far_behind(runner: _Runner, runners: list[_Runner]) -> bool:
    """Whether a peer takes long, and so much longer than keyfold that more rounds would tell nothing."""
    ours = [each.seconds for each in runners if each.timing.is_ours and each.calls]
    return runner.seconds > max(_LONG_CALL, 10 * max(ours, default=0))


def _take_turn(runner: _Runner, workload: Workload, setup: Setup, rotation: Iterator[int]) -> None:
    """Notes the median time of a call, with and without the wait for the device."""
    clock, synchronize = time.perf_counter, setup.machine.synchronize
    totals, hosts = [], []
    end, stop = 0.0, clock() + setup.pace.turn
    while end < stop:
        operands, call = runner.calls[next(rotation)]
        workload.before_call(operands)
        synchronize()
        start = clock()
        call()
        returned = clock()
        synchronize()
        end = clock()
        totals.append(end - start)
        hosts.append(returned - start)
    runner.turns.append((statistics.median(totals), statistics.median(hosts)))


def _add_figures(runner: _Runner, workload: Workload, device: str) -> None:
    runner.timing.figures = workload.figures(runner.calls[0][1], device)
