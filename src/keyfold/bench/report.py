"""A run's results as tables, for a terminal or Markdown, and as JSON."""

import csv
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from keyfold.bench.registry import HEADLINE
from keyfold.bench.results import KEYFOLD, KEYFOLD_NO_WAIT, Figure, Result, Timing, geometric_mean

_CASE_COLUMNS = ("case", "NumPy", "PyTorch", "fastest peer", "its time", "ratio", "floor", "share", "notes")
_SUMMARY_COLUMNS = ("family", "cases", "NumPy", "PyTorch", "ratio", "lowest", "under 1x", "notes")
_WORDS = ("case", "family", "fastest peer", "notes")
_LEGEND = (
    "NumPy and PyTorch: keyfold through each. Ratio: the fastest peer's time over the slower of the two. "
    "Share: the floor over the same."
)


@dataclass(frozen=True)
class Report:
    machine: dict[str, Any]
    bandwidth: float
    options: dict[str, Any]
    results: list[Result]

    def families(self) -> dict[str, list[Result]]:
        """The results of each family that could run."""
        ran = (result for result in self.results if result.timings or result.figures)
        return {name: list(results) for name, results in itertools.groupby(ran, lambda each: each.family)}

    def summaries(self) -> dict[str, dict[str, Any]]:
        """The geometric means of each family that has peers, and of the headline's families together."""
        sets = self.families()
        if set(HEADLINE) <= set(sets):
            sets["Headline"] = [result for name in HEADLINE for result in sets[name]]
        return {name: _summary(results) for name, results in sets.items() if any(r.ratio() for r in results)}

    def caption(self) -> str:
        machine, options = self.machine, self.options
        threads = f", {machine['threads']} threads" if machine["device"] == "cpu" else ""
        return (
            f"{machine['name']}{threads}, reading {self.bandwidth / 1e9:.1f} GB/s; "
            f"seed {options['seed']}, scale {options['scale']:g}"
        )

    def footnotes(self) -> list[str]:
        lines = [_LEGEND, f"{self.caption()}."]
        lines.append(
            ", ".join(f"{name} {version}" for name, version in self.machine["versions"].items()) + "."
        )
        if missing := sorted({name for result in self.results for name in result.missing}):
            lines.append(f"Not installed, and left out: {', '.join(missing)}.")
        failures = {
            f"{_label(timing)} failed: {timing.error.splitlines()[0][:200]}": None
            for result in self.results
            for timing in result.timings
            if timing.error
        }
        return [*lines, *failures]

    def tables(self, every_peer: bool = False) -> Iterator[tuple[str, list[tuple[str, ...]]]]:
        """Titles, with rows of which the first is the header. Columns with nothing in them are left out."""
        tables = {
            name: [_CASE_COLUMNS, *(_case_row(result, every_peer) for result in results)]
            for name, results in self.families().items()
        }
        if summaries := self.summaries():
            tables["Geometric means"] = [
                _SUMMARY_COLUMNS,
                *itertools.starmap(_summary_row, summaries.items()),
            ]
        for title, rows in tables.items():
            columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
            yield title, list(zip(*columns, strict=True))

    def show(self, console: Console, every_peer: bool) -> None:
        for title, (header, *rows) in self.tables(every_peer):
            columns = [
                Column(name) if name in _WORDS else Column(name, justify="right", no_wrap=True)
                for name in header
            ]
            table = Table(*columns, title=title, title_justify="left", box=box.SIMPLE_HEAD, show_edge=False)
            for row in rows:
                table.add_row(*(Text(cell, "red" if "(loss)" in cell else "") for cell in row))
            console.print(table, "")
        console.print("\n".join(self.footnotes()), markup=False, highlight=False)

    def markdown(self) -> str:
        blocks = []
        for title, (header, *rows) in self.tables():
            rule = tuple("---" if name in _WORDS else "--:" for name in header)
            cells = [header, rule, *(map(_escaped, row) for row in rows)]
            blocks += [f"### {title}", "\n".join(f"| {' | '.join(row)} |" for row in cells)]
        return "\n\n".join([*blocks, *map(_escaped, self.footnotes())]) + "\n"

    def write_csv(self, path: Path) -> None:
        """A line for each case, with the cells of the tables."""
        with path.open("w", encoding="utf-8", newline="") as file:
            rows = (
                (result.family, *_case_row(result, False))
                for each in self.families().values()
                for result in each
            )
            csv.writer(file, lineterminator="\n").writerows([("family", *_CASE_COLUMNS), *rows])

    def json(self) -> str:
        cases = [
            asdict(result) | {"ratio": result.ratio(), "share_of_floor": result.share_of_floor}
            for result in self.results
        ]
        head = {"machine": self.machine, "bandwidth": self.bandwidth, "options": self.options}
        return json.dumps(head | {"summary": self.summaries(), "cases": cases}, indent=1) + "\n"


def _summary(results: list[Result]) -> dict[str, Any]:
    ratios = [ratio for result in results if (ratio := result.ratio())]
    groups = dict.fromkeys(group for result in results for group in result.groups if group != "peers")
    return {
        "cases": len(ratios),
        "numpy": geometric_mean(result.ratio("numpy") for result in results),
        "torch": geometric_mean(result.ratio("torch") for result in results),
        "ratio": geometric_mean(ratios),
        "lowest": min(ratios),
        "losses": sum(ratio < 1 for ratio in ratios),
        "faults": sum(bool(result.faults) for result in results),
        "against": {group: geometric_mean(each.ratio(group=group) for each in results) for group in groups},
    }


def _summary_row(name: str, summary: dict[str, Any]) -> tuple[str, ...]:
    notes = [f"{times(ratio)} {group}" for group, ratio in summary["against"].items() if ratio]
    if summary["faults"]:
        notes.append(f"{summary['faults']} left out, where keyfold is at fault")
    ratios = (times(summary[key]) for key in ("numpy", "torch", "ratio", "lowest"))
    return name, str(summary["cases"]), *ratios, str(summary["losses"]), "; ".join(notes)


def _case_row(result: Result, every_peer: bool) -> tuple[str, ...]:
    ours = {each.name.replace("dask", "numpy"): each for each in result.timings if each.group == KEYFOLD}
    peer, ratio, share = result.fastest(), result.ratio(), result.share_of_floor
    return (
        result.case,
        *(
            _marked(duration(ours[name].seconds), ours[name]) if name in ours else ""
            for name in ("numpy", "torch")
        ),
        _marked(peer.name, peer) if peer else "",
        duration(peer.seconds) if peer else "",
        times(ratio) + (" (loss)" if ratio and ratio < 1 else ""),
        duration(result.floor),
        f"{share:.0%}" if share else "",
        "; ".join(_notes(result, every_peer)),
    )


def _notes(result: Result, every_peer: bool) -> Iterator[str]:
    yield from map(_figure, result.figures)
    peer = result.fastest()
    for group in result.groups:
        if peer and group != peer.group and (ratio := result.ratio(group=group)):
            yield f"{times(ratio)} {group}"
    for timing in result.timings:
        if timing.group == KEYFOLD_NO_WAIT:
            yield _marked(f"{timing.name} {duration(timing.seconds)}", timing)
        if timing.is_ours and timing.host_seconds:
            yield f"host {duration(timing.host_seconds)}"
        if timing.is_ours and peer:
            for ours, theirs in zip(timing.figures, peer.figures, strict=False):
                yield f"{_figure(ours)} against {_amount(theirs)}, {times(theirs.value / ours.value)}"
    if every_peer:
        peers = sorted((each for each in result.timings if not each.is_ours), key=lambda t: t.seconds or 1e9)
        yield from (
            _marked(f"{each.name} {duration(each.seconds)}", each) for each in peers if each is not peer
        )


def _label(timing: Timing) -> str:
    return f"keyfold ({timing.name})" if timing.is_ours else timing.name


def _marked(text: str, timing: Timing) -> str:
    return text if timing.verdict == "ok" else f"{text} ({timing.verdict})".lstrip()


def _figure(figure: Figure) -> str:
    return f"{figure.label} {_amount(figure)}"


def _amount(figure: Figure) -> str:
    show: Any = {"s": duration, "B": lambda value: decimal(round(value)), "x": times, "": str}[figure.unit]
    return show(figure.value)


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*|<>\[\]&])", r"\\\1", text)


def _three_digits(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def times(ratio: float | None) -> str:
    return f"{_three_digits(ratio)}x" if ratio else ""


def duration(seconds: float | None) -> str:
    if not seconds:
        return ""
    unit, factor = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{_three_digits(seconds * factor)} {unit}"
