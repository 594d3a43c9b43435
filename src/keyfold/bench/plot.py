"""One figure of a run: each case's ratio to its fastest peer, by family."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from keyfold.bench.report import Report, times

_WIN, _LOSS = "#2a6fb0", "#d1495b"
_MOST = 30  # greater ratios are drawn here, or a few would squeeze all the others
_TICKS = (0.01, 0.1, 0.3, 0.5, 1, 2, 3, 5, 10, _MOST)


def save(report: Report, path: Path) -> None:
    families, summaries = report.families(), report.summaries()
    names = [name for name in families if name in summaries]
    figure = Figure(figsize=(9, 1.4 + 0.3 * len(names)), dpi=150, layout="constrained")
    axes = figure.subplots()
    for row, name in enumerate(names):
        ratios = np.array([ratio for result in families[name] if (ratio := result.ratio())]).clip(0, _MOST)
        heights = row + np.linspace(-0.3, 0.3, len(ratios) + 2)[1:-1]
        axes.scatter(ratios, heights, s=18, c=np.where(ratios < 1, _LOSS, _WIN), alpha=0.75, linewidths=0)
        axes.vlines(min(summaries[name]["ratio"], _MOST), row - 0.38, row + 0.38, color="black", linewidth=2)
    axes.axvline(1, color="gray", linewidth=1)
    axes.set_xscale("log")
    shown = [min(ratio, _MOST) for result in report.results if (ratio := result.ratio())]
    low, high = axes.set_xlim(min([1, *shown]) / 1.3, max([3, *shown]) * 1.3)
    ticks = [tick for tick in _TICKS if low <= tick <= high]
    axes.set_xticks(ticks, [f"{tick:g}x" + " or more" * (tick == _MOST) for tick in ticks])
    axes.set_yticks(range(len(names)), [f"{name}   {times(summaries[name]['ratio'])}" for name in names])
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.minorticks_off()
    axes.grid(axis="x", alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("times as fast as the fastest peer (a dot is a case, a bar the geometric mean)")
    headline = f": headline {times(summaries['Headline']['ratio'])}" if "Headline" in summaries else ""
    figure.suptitle(f"keyfold against the fastest peer{headline}")
    axes.set_title(report.caption(), fontsize=9, parse_math=False)
    figure.savefig(path)
