"""What a run has measured, and the ratios that follow."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field

KEYFOLD = "keyfold"
KEYFOLD_NO_WAIT = "keyfold, no wait"
INEXACT = "the default"  # keyfold itself, beside `exact=True`; it is no peer
YARDSTICK = "PyTorch's sum"  # it does other work, so it is shown but is never the fastest peer


@dataclass(frozen=True)
class Figure:
    label: str
    value: float
    unit: str  # "s", "B", "x" or ""


@dataclass
class Timing:
    name: str
    group: str
    verdict: str  # "ok", "inaccurate", "wrong", "failed" or "other work"
    seconds: float | None = None
    host_seconds: float | None = None  # until the call returned, without the wait for the device
    rounds: int = 0
    error: str = ""
    figures: list[Figure] = field(default_factory=list)

    @property
    def is_ours(self) -> bool:
        return self.group in (KEYFOLD, KEYFOLD_NO_WAIT)


@dataclass
class Result:
    family: str = ""
    case: str = ""
    workload: str = ""  # with the sizes that were run, which the seed and the scale may have moved
    timings: list[Timing] = field(default_factory=list)
    moved_bytes: int | None = None
    floor: float | None = None  # seconds; it is filled in at the end, when the bandwidth is best known
    figures: list[Figure] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # modules that are not installed

    @property
    def faults(self) -> list[Timing]:
        return [each for each in self.timings if each.is_ours and each.verdict != "ok"]

    def seconds(self, library: str | None = None) -> float | None:
        """keyfold's time through a library; by default through the slower one. A wrong result has none."""
        ours = [each for each in self.timings if each.group == KEYFOLD and library in (None, each.name)]
        if any(each.verdict != "ok" for each in ours):
            return None
        return max((each.seconds for each in ours if each.seconds), default=None)

    def fastest(self, group: str | None = None) -> Timing | None:
        """The fastest peer of a group, or of any."""
        peers = [
            each
            for each in self.timings
            if each.seconds
            and (
                each.group == group if group else not each.is_ours and each.group not in (YARDSTICK, INEXACT)
            )
        ]
        return min(peers, key=lambda each: each.seconds or 0, default=None)

    def ratio(self, library: str | None = None, group: str | None = None) -> float | None:
        """How many times faster than the fastest peer keyfold is."""
        ours, peer = self.seconds(library), self.fastest(group)
        return peer.seconds / ours if ours and peer and peer.seconds else None

    @property
    def share_of_floor(self) -> float | None:
        ours = self.seconds()
        return self.floor / ours if ours and self.floor else None

    @property
    def groups(self) -> list[str]:
        return list(dict.fromkeys(each.group for each in self.timings if each.seconds and not each.is_ours))


def geometric_mean(ratios: Iterable[float | None]) -> float | None:
    known = [ratio for ratio in ratios if ratio]
    return statistics.geometric_mean(known) if known else None
