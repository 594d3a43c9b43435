"""Seeded inputs. They are made on the host, cheaply, and kept for the next case while there is room."""

import math
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from keyfold.arrays import ndarrays
from keyfold.bench.settings import Settings
from keyfold.core.dtypes import BY_NAME

OLD_VALUE = 1  # what a target holds before a checked call
_KEPT_BYTES = 3 << 29
_NOISE_PERIOD = 1_000_003  # a prime, so that rows of any width differ
_CACHE_LINE = 64


class Inputs:
    """Arrays by description. Those of another `copy` are other draws, at other addresses."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.copy = 0
        self._kept: dict[tuple, np.ndarray] = {}

    def clear(self) -> None:
        self._kept.clear()

    def index(self, pattern: str, entries: int, size: int, dtype: str = "int64", row: int = 1) -> np.ndarray:
        """Keys below `size`. `row` tells apart the indices of one case: in a graph, 0 is from and 1 is to."""

        def draw(rng: np.random.Generator) -> np.ndarray:
            if pattern == "own":
                assert self.settings.own is not None
                return self.settings.own[-1 if row else 0].astype(dtype)
            return _draw_keys(rng, pattern, entries, size).astype(dtype, copy=False)

        return self._keep((pattern, entries, size, dtype, row, self.copy), draw)

    def order(self, pattern: str, entries: int, size: int, row: int = 1) -> np.ndarray:
        """The stable argsort of the int64 `index` of the same description."""

        def draw(rng: np.random.Generator) -> np.ndarray:
            keys = self.index(pattern, entries, size, row=row)
            return np.sort(keys * entries + np.arange(entries)) % entries  # far quicker than a stable sort

        return self._keep(("order", pattern, entries, size, row, self.copy), draw)

    def values(self, shape: tuple[int, ...], dtype: str, role: str = "src") -> np.ndarray:
        """Numbers between -1 and 3, whose sums do not cancel and so show errors. Factors lie near 1."""
        count = math.prod(shape)

        def draw(rng: np.random.Generator) -> np.ndarray:
            noise = rng.uniform(-1, 3, min(count, _NOISE_PERIOD))
            if role == "factors":
                noise = 1 + (noise - 1) / 64
            elif not BY_NAME[dtype].inexact:
                noise *= 100
            noise, out = noise.astype(_native(dtype)), _empty(count, dtype)
            for start in range(0, count, noise.size):
                out[start : start + noise.size] = noise[: count - start]
            return out

        return self._keep((role, count, dtype, self.copy), draw).reshape(shape)

    def target(self, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        """An array to write to, with its pages mapped. All copies share it."""
        count = math.prod(shape)

        def draw(rng: np.random.Generator) -> np.ndarray:
            out = _empty(count, dtype)
            out[...] = OLD_VALUE
            return out

        return self._keep(("target", count, dtype), draw).reshape(shape)

    def _keep(self, key: tuple, draw: Callable[[np.random.Generator], np.ndarray]) -> np.ndarray:
        array = self._kept.pop(key, None)
        if array is None:
            array = draw(np.random.default_rng([self.settings.seed, zlib.crc32(repr(key).encode())]))
            if array.nbytes > 1 << 20:
                self._make_room(array.nbytes)
        if array.nbytes > 1 << 20 or key[0] == "target":  # small arrays are quicker to draw than to keep
            self._kept[key] = array
        return array

    def _make_room(self, needed: int) -> None:
        while self._kept and needed + sum(each.nbytes for each in self._kept.values()) > _KEPT_BYTES:
            del self._kept[next(iter(self._kept))]


def _draw_keys(rng: np.random.Generator, pattern: str, entries: int, size: int) -> np.ndarray:
    if pattern == "zipf":
        shares = 1 / np.arange(1, size + 1)
        keys = np.repeat(rng.permutation(size), rng.multinomial(entries, shares / shares.sum()))
        rng.shuffle(keys)
        return keys
    if pattern == "degrees":  # as in a graph of links: most nodes have a few, and some have thousands
        shares = rng.lognormal(0, 1.3, size)
        return rng.choice(size, entries, p=shares / shares.sum())
    keys = rng.integers(size, size=entries)
    if pattern == "hot":
        keys[rng.random(entries, np.float32) < 0.9] = rng.integers(size)
    elif pattern == "sorted":
        keys.sort()
    return keys


def _native(dtype: str) -> Any:
    return ndarrays.native(BY_NAME[dtype])


def _empty(count: int, dtype: str) -> np.ndarray:
    """An array that starts on a cache line, as PyTorch's do."""
    length = count * BY_NAME[dtype].itemsize
    raw = np.empty(length + _CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % _CACHE_LINE
    return raw[start : start + length].view(_native(dtype))
