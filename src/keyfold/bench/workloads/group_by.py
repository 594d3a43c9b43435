"""A table's statistics from its raw keys, and single statistics by a plain index."""

import importlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import keyfold as kf
from keyfold.bench.expected import Expected, close_to
from keyfold.bench.inputs import Inputs
from keyfold.bench.settings import Cases, Settings
from keyfold.bench.workload import Call, Operands, Workload, peer

_STATISTICS = ("count", "mean", "std")
_SCRAMBLE = 0x9E3779B97F4A7C15 - (1 << 64)  # odd, so no two keys become one


class Key(NamedTuple):
    kind: str  # "codes" from 0 on, "ids" from all of int64, "dates", short "words" or long "names"
    size: int
    pattern: str = "uniform"


@dataclass(frozen=True)
class Table(Workload):
    """The keys of each group, and its count, mean and deviation. A peer may give them in any order."""

    entries: int
    keys: tuple[Key, ...]

    libraries = ("numpy",)
    needs = ("pyarrow",)

    def draw(self, inputs: Inputs) -> dict[str, Any]:
        codes = (
            inputs.index(key.pattern, self.entries, key.size, row=row) for row, key in enumerate(self.keys)
        )
        return {"x": inputs.values((self.entries,), "float64")} | dict(zip(self.names, codes, strict=True))

    @property
    def names(self) -> list[str]:
        return [f"k{place}" for place in range(len(self.keys))]

    def columns(self, a: Operands) -> dict[str, Any]:
        """NumPy's arrays, but strings are Arrow's, as in pandas."""
        make: dict[str, Callable[[np.ndarray, int], Any]] = {
            "codes": lambda codes, _: codes,
            "ids": lambda codes, _: codes * _SCRAMBLE,
            "dates": lambda codes, _: (np.datetime64("2024-01-01") + codes).astype("M8[us]"),
            "words": lambda codes, size: _strings("{:x}", size).take(codes),
            "names": lambda codes, size: _strings("Customer {:x} Ltd", size).take(codes),
        }
        pairs = zip(self.names, self.keys, strict=True)
        return {name: make[key.kind](getattr(a, name), key.size) for name, key in pairs}

    def table(self, a: Operands) -> Any:
        return _arrow().table(self.columns(a) | {"x": a.x})

    def expected(self, a: Operands) -> list[Expected]:
        compute = importlib.import_module("pyarrow.compute")
        wanted = [("x", "count"), ("x", "mean"), ("x", "stddev", compute.VarianceOptions(ddof=1))]
        found = (
            self.table(a)
            .group_by(self.names)
            .aggregate(wanted)
            .select([*self.names, "x_count", "x_mean", "x_stddev"])
        )
        return [close_to(np.asarray(each), 1e-9, 1) for each in _in_order(lambda: found, self.names)]

    def keyfold(self, a: Operands) -> Call:
        columns = self.columns(a).values()

        def call() -> Any:
            groups = kf.group_by(*columns)
            keys, results = groups.keys, kf.aggregate(a.x, groups, _STATISTICS, ddof=1)
            names = [*self.names, *_STATISTICS]
            return _in_order(lambda: _arrow().table([*keys, *results], names), [])

        return call


def _arrow() -> Any:
    return importlib.import_module("pyarrow")


def _strings(form: str, size: int) -> Any:
    return _arrow().array((form.format(code * _SCRAMBLE % 2**36) for code in range(size)), "large_string")


class _Column:
    """One of a table's last three columns. It is made only if it is checked, and so is not timed."""

    def __init__(self, table: Callable[[], Any], keys: list[str], place: int) -> None:
        self._table, self._keys, self._place = table, keys, place

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        table = self._table()
        table = table.to_arrow() if hasattr(table, "to_arrow") else _arrow().table(table)
        table = table.sort_by([(key, "ascending") for key in self._keys]) if self._keys else table
        return np.nan_to_num(np.asarray(table.columns[self._place]), nan=-1)


def _in_order(table: Callable[[], Any], keys: list[str]) -> tuple[_Column, ...]:
    return tuple(_Column(table, keys, place) for place in (-3, -2, -1))


def _of_frames(w: Table, query: Call) -> Call:
    def call() -> Any:
        result = query()
        return _in_order(lambda: result, w.names)

    return call


@peer(Table, "DuckDB", "numpy", needs="duckdb")
def _duckdb(w: Table, a: Operands) -> Call:
    """From a table of its own, to Arrow."""
    connection, keys = importlib.import_module("duckdb").connect(), ", ".join(w.names)
    connection.execute(f"set threads = {kf.get_num_threads()}")
    connection.from_arrow(w.table(a)).create("data")
    query = f"select {keys}, count(x), avg(x), stddev_samp(x) from data group by {keys}"
    return _of_frames(w, lambda: connection.sql(query).to_arrow_table())


@peer(Table, "Polars", "numpy", needs="polars")
def _polars(w: Table, a: Operands) -> Call:
    polars = importlib.import_module("polars")
    frame, x = polars.from_arrow(w.table(a)).lazy(), polars.col("x")
    return _of_frames(
        w, lambda: frame.group_by(w.names).agg(polars.len(), mean=x.mean(), std=x.std()).collect()
    )


@peer(Table, "pandas", "numpy", needs="pandas")
def _pandas(w: Table, a: Operands) -> Call:
    frame = w.table(a).to_pandas()
    return _of_frames(w, lambda: frame.groupby(w.names, sort=False, as_index=False).x.agg(_STATISTICS))


@dataclass(frozen=True)
class Statistic(Workload):
    name: str  # "var", "median" or "cumsum"
    entries: int
    size: int
    width: int = 0  # of float32 rows; without it, single float64
    backward: bool = False

    needs = ("pandas",)

    @property
    def libraries(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("torch",) if self.backward else ("numpy", "torch")

    def draw(self, inputs: Inputs) -> dict[str, Any]:
        shape, dtype = ((self.entries, self.width), "float32") if self.width else ((self.entries,), "float64")
        return {"src": inputs.values(shape, dtype), "index": inputs.index("uniform", self.entries, self.size)}

    def expected(self, a: Operands) -> list[Expected]:
        frame = importlib.import_module("pandas").DataFrame(a.src.astype(float))
        groups, shape = frame.groupby(a.index), a.src.shape
        if self.backward:  # of the sum of the variances
            value = 2 * (frame - groups.transform("mean")) / groups.transform("count")
        elif self.name == "cumsum":
            value = groups.cumsum()
        else:
            value = groups.var(ddof=0) if self.name == "var" else groups.median()
            value, shape = value.reindex(range(self.size), fill_value=0), (self.size, *shape[1:])
        value = value.to_numpy().reshape(shape)
        return [close_to(value, 1e-5 if self.width else 1e-9, np.abs(value) + 1)]

    def keyfold(self, a: Operands) -> Call:
        options = {"size": self.size, "invalid": a.invalid}
        if self.name == "cumsum":
            return lambda: kf.cumsum(a.src, a.index, **options)
        return self.bound(a, lambda src: kf.aggregate(src, a.index, self.name, fill=0, **options))

    def bound(self, a: Operands, function: Callable[[Any], Any]) -> Call:
        if not self.backward:
            return lambda: function(a.src)
        leaf, ones = a.src.detach().requires_grad_(), a.src.new_ones((self.size, *a.src.shape[1:]))
        return lambda: a.xp.autograd.grad(function(leaf), leaf, ones)


@peer(Statistic, "numpy-groupies", "numpy", needs="numpy_groupies", compiles=True)
def _groupies(w: Statistic, a: Operands) -> Call | None:
    package = importlib.import_module("numpy_groupies")
    aggregate = package.aggregate_np if w.name == "median" else package.aggregate_nb
    options = {"axis": 0} if w.width else {"size": w.size}
    return None if w.backward else lambda: aggregate(a.index, a.src, w.name, **options)


@peer(Statistic, "flox", "numpy", needs="flox", compiles=True)
def _flox(w: Statistic, a: Operands) -> Call | None:
    flox = importlib.import_module("flox")
    groups = importlib.import_module("pandas").RangeIndex(w.size)  # which tells flox not to factorise
    if w.name == "cumsum":
        return lambda: flox.groupby_scan(a.src.T, a.index, func="nancumsum").T
    options = {"func": w.name, "expected_groups": groups, "fill_value": 0}
    return None if w.backward else lambda: flox.groupby_reduce(a.src.T, a.index, **options)[0].T


@peer(Statistic, "PyG", "torch", needs="torch_geometric")
def _pyg(w: Statistic, a: Operands) -> Call | None:
    if w.name == "cumsum":
        return None
    aggr = importlib.import_module("torch_geometric.nn.aggr")
    layer = aggr.VarAggregation() if w.name == "var" else aggr.QuantileAggregation(0.5)
    return w.bound(a, lambda src: layer(src, a.index, dim_size=w.size, dim=0))


def cases(s: Settings) -> Cases:
    if not s.on_host:
        return
    few, many, days = s.moved(100), s.scaled(10**6), Key("dates", s.moved(365))
    tables = {
        "few, 100 codes": [Key("codes", few)],
        "few, 100 ids": [Key("ids", few)],
        "few, 100 short strings": [Key("words", few)],
        "few, 100 long strings": [Key("names", few)],
        "some, 10000 codes sorted": [Key("codes", s.scaled(10**4), "sorted")],
        "some, 100000 ids": [Key("ids", s.scaled(10**5))],
        "some, 100000 short strings": [Key("words", s.scaled(10**5))],
        "some, 100000 long strings": [Key("names", s.scaled(10**5))],
        "many, a million codes": [Key("codes", many)],
        "many, a million ids": [Key("ids", many)],
        "many, a million ids zipf": [Key("ids", many, "zipf")],
        "compound, 3 x 50 codes": [Key("codes", 3), Key("codes", s.moved(50))],
        "compound, 100000 codes x 365 codes": [Key("codes", s.scaled(10**5)), days._replace(kind="codes")],
        "compound, 10000 ids x 365 dates": [Key("ids", s.scaled(10**4)), days],
    }
    for name, keys in tables.items():
        yield name, Table(s.entries(6_000_000), tuple(keys))


def statistics(s: Settings) -> Cases:
    for name, size in itertools.product(("var", "median", "cumsum"), (1000, 100_000)):
        yield f"{name}, {size} groups", Statistic(name, s.entries(2_000_000), s.scaled(size))
    rows = s.entries(200_000), s.scaled(10_000), s.moved(64)
    yield from ((f"{name}, rows", Statistic(name, *rows)) for name in ("var", "median", "cumsum"))
    yield "var, rows, forward and backward", Statistic("var", *rows, backward=True)
