"""The `Groups` of the indices that a program has used lately, found again by their contents.

Neither a tensor's identity nor its version tells of a write through NumPy, and a layer that adds self-loops
makes its index anew on every call. Comparing an index costs a tenth of sorting it.
"""

import ctypes
from typing import Any, NamedTuple

import torch
from torch import Tensor

import keyfold as kf
from keyfold.torch import report

MOST_ENTRIES = 1 << 22  # of all that are kept, at some 20 bytes each
LEAST_KEPT, MOST_KEPT = 4, 256  # both ends of a graph, with and without self-loops; many edge types
_SAMPLES = 16


class _Kept(NamedTuple):
    contents: Tensor
    groups: kf.Groups


_kept: dict[Any, _Kept] = {}  # the latest last
_memcmp = ctypes.CDLL("msvcrt" if hasattr(ctypes, "windll") else None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


def grouped(index: Tensor, size: int, wraps: bool = False) -> kf.Groups:
    """The `Groups` of a plain 1-D index as it is now. With `wraps`, negative values count from the end."""
    if not (index.is_cpu and report.is_on):  # on a device a comparison would have to wait
        return _group(index, size, wraps)
    index, entries = index.contiguous(), index.shape[0]
    key = entries, size, wraps, index.dtype, *index[:: entries // _SAMPLES + 1].tolist()
    kept = _kept.get(key)
    if kept is None or _memcmp(kept.contents.data_ptr(), index.data_ptr(), index.nbytes):
        with torch.inference_mode(False):  # training may use it next
            contents = index.clone()
            kept = _Kept(contents, _group(contents, size, wraps))
    with report.lock:
        is_new = _kept.pop(key, None) is None
        _kept[key] = kept
        while is_new and _is_full():
            del _kept[next(iter(_kept))]
    return kept.groups


def forget() -> None:
    _kept.clear()


def wrapped(index: Tensor, size: int) -> Tensor:
    return torch.where(index < 0, index + size, index)


def _group(index: Tensor, size: int, wraps: bool) -> kf.Groups:
    return kf.group(wrapped(index, size) if wraps else index, size, invalid="assert")


def _is_full() -> bool:
    held = sum(entries + size for entries, size, *_ in _kept)
    return len(_kept) > (LEAST_KEPT if held > MOST_ENTRIES else MOST_KEPT)
