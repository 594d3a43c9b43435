"""Every family and case. A case is only a description: nothing is built until it is measured."""

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from keyfold.bench import cores, resources
from keyfold.bench.measure import Setup, compare
from keyfold.bench.results import Result
from keyfold.bench.settings import Cases, Settings
from keyfold.bench.sweep import power, sweep
from keyfold.bench.workload import is_installed
from keyfold.bench.workloads import (
    everyday,
    graphs,
    group_by,
    group_once,
    programs,
    row_peers,  # noqa: F401  (it enters the peers of Rows)
)
from keyfold.bench.workloads.batches import Batches
from keyfold.bench.workloads.chunked import Chunked
from keyfold.bench.workloads.counts import Counts, SmallCounts
from keyfold.bench.workloads.elements import Elements, SparseUpdate
from keyfold.bench.workloads.exact import ExactCounts, ExactRows
from keyfold.bench.workloads.fused import GridAt, Grouping, JointTable, Softmax
from keyfold.bench.workloads.messages import HeadMessages, Messages
from keyfold.bench.workloads.rows import Rows, SmallRows
from keyfold.bench.workloads.stand_in import StandIn
from keyfold.core.reductions import SCATTER_REDUCTIONS

_QUICK_CASES = 2


@dataclass(frozen=True)
class Family:
    name: str
    cases: Callable[[Settings], Cases]
    measure: Callable[[Any, Setup], Result] = compare
    headline: bool = False
    quick: bool = False  # `--quick` samples it, as it does the headline's
    default: bool = True  # without this, it runs only if the filter names it


@dataclass(frozen=True)
class Case:
    family: Family
    name: str
    workload: Any

    @property
    def title(self) -> str:
        return f"{self.family.name}: {self.name}"

    def measure(self, setup: Setup) -> Result:
        needs = [*getattr(self.workload, "needs", ())]
        if getattr(self.workload, "dtype", None) == "bfloat16":
            needs.append("ml_dtypes")
        missing = [name for name in needs if not is_installed(name)]
        result = Result(missing=missing) if missing else self.family.measure(self.workload, setup)
        return replace(result, family=self.family.name, case=self.name)


def _counts(s: Settings) -> Cases:
    entries = s.entries(2**24)
    yield "256 bins uint8 (pixels)", Counts(entries, min(s.moved(256), 256), index_type="uint8")
    yield "256 bins int64", Counts(entries, s.moved(256))
    yield "361 bins hot (confusion matrix)", Counts(entries, s.moved(361), "hot")
    yield "2048 bins int32", Counts(entries, s.moved(2048), index_type="int32")
    yield "50257 bins zipf (tokens)", Counts(entries, s.scaled(50257), "zipf")
    yield "2^20 bins", Counts(entries, s.scaled(2**20))


def _weighted_counts(s: Settings) -> Cases:
    tables = {"1000": s.moved(1000), "2^20": s.scaled(2**20)}
    for bins, pattern, dtype in itertools.product(
        tables, ("uniform", "hot", "sorted"), ("float32", "float64")
    ):
        yield f"{bins} bins {pattern} {dtype}", Counts(s.entries(2**24), tables[bins], pattern, dtype=dtype)


def _rows_case(s: Settings, entries: int, width: int, size: int, *traits: str) -> tuple[str, Rows]:
    pattern, dtype, reduce = traits
    name = f"{power(entries)}x{width} into {power(size)} {pattern} {dtype} {reduce}"
    result = "in place" if reduce == "sum" else "new"
    return name, Rows(s.entries(entries), (s.moved(width),), s.scaled(size), pattern, dtype, reduce, result)


def _rows(s: Settings) -> Cases:
    for traits in itertools.product(
        ("uniform", "zipf", "hot"), ("float32", "bfloat16"), ("sum", "mean", "amax")
    ):
        yield _rows_case(s, 2**20, 128, 2**16, *traits)
    for use, (name, rows) in [
        ("points", _rows_case(s, 2**22, 16, 2**17, "uniform", "float32", "sum")),
        ("points", _rows_case(s, 2**22, 3, 2**17, "uniform", "float32", "sum")),
        ("embedding gradient", _rows_case(s, 2**14, 4096, 50257, "zipf", "bfloat16", "sum")),
        ("expert combine", _rows_case(s, 2**15, 2048, 2**12, "uniform", "bfloat16", "sum")),
    ]:
        yield f"{name} ({use})", rows


def _prepared(name: str, rows: Rows) -> Cases:
    if rows.reduce == "sum":
        yield f"{name}, sorted", replace(rows, route="sorted")
        yield f"{name}, sorted with pos", replace(rows, route="pos")
    yield f"{name}, Groups", replace(rows, route="Groups", result="new")


def _sorted_rows(s: Settings) -> Cases:
    for name, rows in _rows(s):
        yield from _prepared(name, rows)


def _exact(s: Settings) -> Cases:
    for name, counts in _weighted_counts(s):
        if counts.pattern != "sorted":
            yield name, ExactCounts(**vars(counts))
    for name, rows in _rows(s):
        if rows.reduce != "amax" and rows.pattern != "hot":
            yield name, ExactRows(**vars(rows))


def _elements(s: Settings) -> Cases:
    shape = s.entries(4096), s.moved(4096)
    for dim, reduce in itertools.product((0, 1), ("sum", "amax", "replace")):
        yield f"4096x4096 dim {dim} {reduce}", Elements(shape, dim, reduce)


def _sparse_update(s: Settings) -> Cases:
    shape = s.moved(4096), s.scaled(64640)
    for dtype, reduce, with_self in itertools.product(
        ("float32", "float16"), SCATTER_REDUCTIONS, (True, False)
    ):
        name = f"{dtype} {reduce} {'with' if with_self else 'without'} self"
        yield name, SparseUpdate(shape, 1, reduce, with_self, dtype)


def _small_calls(s: Settings) -> Cases:
    rows = SmallRows(s.moved(10556), (s.moved(64),), s.moved(2708))
    yield "4096 counts into 256 bins", SmallCounts(s.moved(4096), s.moved(256))
    yield "10556x64 into 2708", rows
    yield "10556x64 into 2708, Groups", replace(rows, route="Groups", result="new")
    yield "1 count (all overhead)", SmallCounts(1, 1)
    yield "1 row (all overhead)", replace(rows, entries=1, size=1)


def _everyday(s: Settings) -> Cases:
    for library in ("numpy", "torch") if s.on_host else ("torch",):
        for name, digits in itertools.product(everyday.CALLS[library], range(2, 7)):
            entries = s.moved(10**digits) if digits < 5 else s.scaled(10**digits)
            yield f"{library} {name}, 10^{digits}", everyday.Everyday(library, name, entries)


def _messages(graph: Messages) -> Cases:
    for route in ("index", "Groups", "segments"):
        yield f"messages, {route}, forward", replace(graph, route=route)
        yield f"messages, {route}, forward and backward", replace(graph, route=route, gradients=("src",))


def _fused(s: Settings) -> Cases:
    graph = Messages(s.entries(2**22), s.scaled(2**17), s.moved(128))
    yield from _messages(graph)
    # Half the edges, because the eager peers hold four arrays of messages at once here.
    learned = replace(graph, edges=s.entries(2**21), route="Groups", gradients=("src", "weights"))
    yield "2^21 messages, Groups, forward and backward with the weights' gradient", learned
    yield "2^19 messages, 8 heads of 8", HeadMessages(s.entries(2**19), s.scaled(2**15), 8, 8)
    yield "edge softmax, 8 heads", Softmax(graph.edges, s.moved(8), graph.nodes)
    yield "edge softmax, 8 heads, forward and backward", Softmax(graph.edges, s.moved(8), graph.nodes, True)
    yield "group, 2^22 into 2^17", Grouping(graph.edges, graph.nodes)
    yield "joint table of two uint8 masks", JointTable(s.entries(2**24), s.moved(19))
    yield "at, 2^22 points on a 1024x1024 grid", GridAt(s.entries(2**22), s.moved(1024))


def _stand_in(s: Settings) -> Cases:
    rows = s.entries(2**20), (s.moved(64),), s.scaled(2**16)
    for function in ("scatter_sum", "scatter_mean", "scatter_max", "segment_sum_coo", "segment_max_coo"):
        yield f"{function}, 2^20x64", StandIn(function, *rows)
    for function in ("segment_sum_csr", "segment_mean_csr", "segment_max_csr"):
        yield f"{function}, 2^20x64", StandIn(function, *rows)
    for function in ("scatter_sum", "scatter_max"):
        yield f"{function}, 2^24 scalars", StandIn(function, s.entries(2**24), (), s.scaled(2**16))


def _dask(s: Settings) -> Cases:
    if s.on_host:
        entries = s.entries(2**26)
        yield "2^26 counts into 50257 zipf", Chunked(entries, s.scaled(50257), "zipf", "count")
        yield "2^26 counts into 256", Chunked(entries, s.moved(256), "uniform", "count")
        for reduce in ("sum", "mean", "amax"):
            yield f"2^26 into 1000 {reduce}", Chunked(entries, s.moved(1000), "uniform", reduce)
        rows = Chunked(s.entries(2**22), s.moved(1000), "uniform", "mean", (s.moved(16),))
        yield "2^22x16 into 1000 mean", rows


def _accumulator(s: Settings) -> Cases:
    shapes = {
        "2^22 into 1000": (s.entries(2**22), (), s.moved(1000)),
        "2^18x64 into 50257": (s.entries(2**18), (s.moved(64),), s.scaled(50257)),
    }
    for (name, shape), exact in itertools.product(shapes.items(), (False, True)):
        yield f"{name} in 32 batches{', exact' * exact}", Batches(*shape, 32, exact)


def _start_up(s: Settings) -> Cases:
    yield "bincount", "kf.bincount(index)"
    yield "index_add_", "kf.index_add_(out, 0, index, src)"


def _many_cores(s: Settings) -> Cases:
    if not s.on_host:
        return
    scalars, million = s.entries(2**24), s.scaled(2**20)
    yield "counts, 2048 bins", Counts(scalars, s.moved(2048))
    yield "counts, 50257 bins zipf", Counts(scalars, s.scaled(50257), "zipf")
    yield "counts, 2^20 bins", Counts(scalars, million)
    yield "weighted counts, 2^20 bins", Counts(scalars, million, dtype="float32")
    yield "weighted counts, 2^20 bins hot", Counts(scalars, million, "hot", dtype="float32")
    for entries, width, size in ((2**20, 128, 2**16), (2**22, 16, 2**17), (2**22, 3, 2**17)):
        name, rows = _rows_case(s, entries, width, size, "uniform", "float32", "sum")
        yield name, rows
        yield f"{name}, sorted", replace(rows, route="sorted")
    for dim, reduce in itertools.product((0, 1), ("sum", "replace")):
        yield f"4096x4096 dim {dim} {reduce}", Elements((s.entries(4096), s.moved(4096)), dim, reduce)
    yield "2^22 scalars replace", Elements((s.entries(2**22),), 0, "replace")
    yield "2^20x4 full index sum", Elements((s.entries(2**20), s.moved(4)), 0)
    yield "at, 2^22 points on a 1024x1024 grid", GridAt(s.entries(2**22), s.moved(1024))
    yield "edge softmax, 8 heads", Softmax(s.entries(2**22), s.moved(8), s.scaled(2**17))
    yield "group, 2^22 into 2^17", Grouping(s.entries(2**22), s.scaled(2**17))
    yield "group, 2^22 into 2^20", Grouping(s.entries(2**22), million)
    yield "2^21 messages x64", Messages(s.entries(2**21), s.scaled(2**17), s.moved(64))


def _growth(s: Settings) -> Cases:
    yield "counts from 2^23", Counts(s.entries(2**23), s.moved(2048))
    yield "weighted counts from 2^23", Counts(s.entries(2**23), s.scaled(2**20), dtype="float32")
    yield "rows from 2^18x128", Rows(s.entries(2**18), (s.moved(128),), s.scaled(2**16))
    yield "rows from 2^22x3", Rows(s.entries(2**22), (s.moved(3),), s.scaled(2**17))


def _memory(s: Settings) -> Cases:
    yield "2^20 bins weighted", Counts(s.entries(2**24), s.scaled(2**20), dtype="float32")
    yield _rows_case(s, 2**20, 128, 2**16, "hot", "bfloat16", "mean")
    yield _rows_case(s, 2**22, 3, 2**17, "uniform", "float32", "sum")
    yield "4096x4096 dim 0 sum", Elements((s.entries(4096), s.moved(4096)), 0)
    yield "sparse mean without self", SparseUpdate((s.moved(4096), s.scaled(64640)), 1, "mean", False)
    yield "2^22 messages", Messages(s.entries(2**22), s.scaled(2**17), s.moved(128))


def _own_index(s: Settings) -> Cases:
    assert s.own is not None
    entries, size, index_type = s.own.shape[1], int(s.own.max()) + 1, s.own.dtype.name
    yield "counts", Counts(entries, size, "own", index_type)
    yield "weighted counts", Counts(entries, size, "own", index_type, "float32")
    for width, dtype, reduce in [
        *((width, "float32", "sum") for width in (3, 16, 128)),
        (128, "bfloat16", "sum"),
        (128, "float32", "mean"),
        (128, "float32", "amax"),
    ]:
        name, result = f"rows x{width} {dtype} {reduce}", "in place" if reduce == "sum" else "new"
        rows = Rows(entries, (width,), size, "own", dtype, reduce, result, index_type=index_type)
        yield name, rows
        yield from _prepared(name, replace(rows, index_type="int64"))
    if len(s.own) == 2:
        yield from _messages(Messages(entries, size, 128, "own"))
        yield from graphs.on_graph("graph", entries, size, "own", s)


FAMILIES = (
    Family("Counts", _counts, headline=True),
    Family("Weighted counts", _weighted_counts, headline=True),
    Family("Rows", _rows, headline=True),
    Family("Sorted rows", _sorted_rows, headline=True),
    Family("Elements", _elements, headline=True),
    Family("Sparse update", _sparse_update, quick=True),
    Family("Small calls", _small_calls, quick=True),
    Family("Everyday", _everyday),
    Family("Exact sums", _exact),
    Family("Fused", _fused),
    Family("Graphs", graphs.cases),
    Family("Group by", group_by.cases),
    Family("Statistics", group_by.statistics),
    Family("Group once", group_once.cases),
    Family("Programs", programs.cases),
    Family("torch_scatter", _stand_in),
    Family("Dask", _dask),
    Family("Accumulator", _accumulator),
    Family("Start-up", _start_up, resources.start_up),
    Family("First calls", lambda s: iter([("twenty", None)] * s.on_host), resources.first_calls),
    Family(f"{cores.CORES} cores", _many_cores, cores.scaling),
    Family("Growth", _growth, resources.growth),
    Family("Memory", _memory, resources.extra_memory),
    Family("Sweep", sweep, default=False),
)
OWN_INDEX = Family("Own index", _own_index, quick=True)
HEADLINE = tuple(family.name for family in FAMILIES if family.headline)


def select(settings: Settings, pattern: re.Pattern | None = None) -> list[Case]:
    """The cases whose title, "Family: case", the pattern finds; without one, the default run."""
    chosen = []
    for family in FAMILIES if settings.own is None else (OWN_INDEX,):
        cases = [Case(family, *case) for case in family.cases(settings)]
        if settings.device == "npu":  # Ascend has no float64
            cases = [case for case in cases if getattr(case.workload, "dtype", None) != "float64"]
        if not (family.default or (pattern and family.name.lower() in pattern.pattern.lower())):
            continue
        if pattern:
            chosen += [case for case in cases if pattern.search(case.title)]
        elif not settings.quick:
            chosen += cases
        elif family.headline or family.quick:
            chosen += cases[:: -(-len(cases) // _QUICK_CASES)]
    return chosen
