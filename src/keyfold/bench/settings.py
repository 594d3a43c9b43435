"""What a run is asked to do, and the sizes that follow from it."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

_DEVICE_FACTOR = 4

Cases: TypeAlias = Iterator[tuple[str, Any]]  # each case's name and workload


@dataclass(frozen=True, eq=False)
class Settings:
    device: str = "cpu"
    seed: int = 0
    scale: float = 1
    quick: bool = False
    own: np.ndarray | None = None  # the user's index: one row, or the two rows of an edge list

    @property
    def on_host(self) -> bool:
        return self.device == "cpu"

    def moved(self, listed: int) -> int:
        """A listed size, moved by up to a quarter. Equal sizes move alike, so cases still share inputs."""
        if not self.seed:
            return listed
        return max(1, round(listed * random.Random(f"{self.seed} {listed}").uniform(0.75, 1.25)))

    def scaled(self, listed: int) -> int:
        return max(1, round(self.moved(listed) * self.scale))

    def entries(self, listed: int) -> int:
        return self.scaled(listed) * (1 if self.on_host else _DEVICE_FACTOR)
