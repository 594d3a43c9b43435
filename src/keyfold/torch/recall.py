"""What has been made of the indices that a program has used lately, found again by their contents.

Neither a tensor's identity nor its version tells of a write through NumPy, and a layer that adds self-loops
makes its index anew on every call. Comparing an index costs a tenth of sorting it.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keyfold.arrays import tensors
from keyfold.torch import report

MOST_ENTRIES = 1 << 22  # of all that one cache keeps, at some 20 bytes each
MOST_KEPT = 256  # many edge types
_SAMPLES = 16


class _Kept(NamedTuple):
    contents: Tensor
    made: Any
    entries: int


class Cache:
    """For plain indices on the CPU. It keeps the latest `least`, however large they are.

    `measure` tells how many entries a result counts for, beside those of its index.
    """

    def __init__(self, least: int, measure: Callable[[Any], int]) -> None:
        self.least, self._measure = least, measure
        self.kept: dict[Hashable, _Kept] = {}  # the latest last

    def recall(self, make: Callable[..., Any], index: Tensor, *options: Hashable) -> Any:
        """`make(index, *options)` for the index as it is now. Nothing may write to the result."""
        entries = index.numel()
        # Not through NumPy, which would leave the program's tensor unable to be resized.
        samples = index.reshape(-1)[:: entries // _SAMPLES + 1].tolist()
        key = make, index.shape, index.dtype, options, *samples
        kept = self.kept.get(key)
        if kept is None or not torch.equal(kept.contents, index):
            with torch.inference_mode(False):  # training may use it next
                contents = tensors.copy(index)
                made = make(contents, *options)
            kept = _Kept(contents, made, entries + self._measure(made))
        with report.lock:
            is_new = self.kept.pop(key, None) is not kept
            self.kept[key] = kept
            while is_new and self._is_full():
                del self.kept[next(iter(self.kept))]
        return kept.made

    def _is_full(self) -> bool:
        held = sum(each.entries for each in self.kept.values())
        return len(self.kept) > (self.least if held > MOST_ENTRIES else MOST_KEPT)
