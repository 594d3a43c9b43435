"""`keyfold demo`: three jobs on the text of Python's standard library, checked and timed beside NumPy."""

import collections
import re
import statistics
import sysconfig
import textwrap
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

import keyfold as kf

_WORD = re.compile(rb"[A-Za-z]+")
_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
_WIDTH = 32
_REPEATS = 5


@dataclass(frozen=True)
class Job:
    title: str
    call: partial  # of one of keyfold's operators
    rival_name: str
    rival: Callable[[], np.ndarray]
    is_right: Callable[[np.ndarray], bool]
    finding: Callable[[np.ndarray], str]


def run(root: Path | None = None) -> int:
    """Returns 1 if a result is wrong."""
    root = root or Path(sysconfig.get_path("stdlib"))
    files = [path.relative_to(root) for path in sorted(root.rglob("*.py"))]
    texts = {
        file: _WORD.findall((root / file).read_bytes().lower())
        for file in files
        if _NOT_THE_LIBRARY.isdisjoint(file.parts)
    }
    print(f"{sum(map(len, texts.values())):,} words in {len(texts):,} files of Python's standard library.")
    print(
        f"Threads: {kf.get_num_threads()}. A kernel's first call compiles it; later runs find it in a cache."
    )
    verdicts = [_show(job) for job in _jobs(texts)]
    return int(not all(verdicts))


def _show(job: Job) -> bool:
    print(f"\n{job.title}: kf.{job.call.func.__name__}", flush=True)
    print(textwrap.indent(str(kf.explain(job.call.func, *job.call.args, **job.call.keywords)), "  "))
    result = job.call()
    right = job.is_right(result) and result.tobytes() == job.call().tobytes()
    print(f"  {job.finding(result)}")
    print("  checked: right, and the same bits twice" if right else "  checked: WRONG")
    turns = [[timeit.timeit(call, number=1) for call in (job.call, job.rival)] for _ in range(_REPEATS)]
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    print(
        f"  keyfold {ours * 1e3:.2f} ms, {job.rival_name} {theirs * 1e3:.2f} ms: {theirs / ours:.1f}x as fast"
    )
    return right


def _jobs(texts: dict[Path, list[bytes]]) -> Iterator[Job]:
    tally = collections.Counter(word for text in texts.values() for word in text)
    numbers = {word: number for number, word in enumerate(tally)}
    words, files = [word.decode() for word in tally], list(texts)
    tokens = np.array([numbers[word] for text in texts.values() for word in text])
    yield Job(
        "Word counts",
        partial(kf.bincount, tokens),
        "np.bincount",
        partial(np.bincount, tokens),
        lambda counts: counts.tolist() == list(tally.values()),
        lambda counts: (
            "most common: " + ", ".join(f"{words[k]} {counts[k]:,}" for k in np.argsort(-counts)[:5])
        ),
    )

    incoming = np.random.default_rng(0).random((len(tokens), _WIDTH), np.float32)
    exact = np.stack([np.bincount(tokens, column) for column in incoming.T], axis=1)  # in float64

    def error(gradient: np.ndarray) -> float:
        return (
            np.abs(gradient - exact) / exact
        ).max()  # the terms are positive: their sum is their magnitude

    add_at = partial(_reduce_at, np.add, tokens, incoming, len(words))
    yield Job(
        f"Gradient of a {len(words):,} x {_WIDTH} float32 embedding table",
        partial(kf.aggregate, incoming, tokens, size=len(words)),
        "np.add.at",
        add_at,
        lambda gradient: error(gradient) <= 1e-5,
        lambda gradient: f"largest relative error: {error(gradient):.1e} (np.add.at: {error(add_at()):.1e})",
    )

    lengths = np.array([len(word) for word in words])[tokens]
    file_of = np.repeat(np.arange(len(files)), [len(text) for text in texts.values()])
    yield Job(
        "Longest word of each file",
        partial(kf.aggregate, lengths, file_of, "amax", size=len(files)),
        "np.maximum.at",
        partial(_reduce_at, np.maximum, file_of, lengths, len(files)),
        lambda longest: longest.tolist() == [max(map(len, text), default=0) for text in texts.values()],
        lambda longest: f"the longest of all has {longest.max()} letters, in {files[longest.argmax()]}",
    )


def _reduce_at(ufunc: np.ufunc, index: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    out = np.zeros((size, *values.shape[1:]), values.dtype)
    ufunc.at(out, index, values)
    return out
