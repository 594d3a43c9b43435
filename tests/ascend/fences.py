"""Memory between pages of no access."""

import ctypes
import mmap

_GUARD = 1 << 20  # bytes on either side of an array; more than any tile
_libc = ctypes.CDLL(None)


class Fenced:
    """A copy of some memory with a fence at its start or end: a load or store past it ends the process."""

    def __init__(self, address, length, at_end):
        inside = -(-length // mmap.PAGESIZE) * mmap.PAGESIZE
        self._pages = mmap.mmap(-1, inside + 2 * _GUARD, mmap.MAP_PRIVATE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._pages)) + _GUARD
        for fence in (start - _GUARD, start + inside):
            assert _libc.mprotect(ctypes.c_void_p(fence), ctypes.c_size_t(_GUARD), 0) == 0
        self.address, self._length = start + (inside - length) * at_end, length
        ctypes.memmove(self.address, address, length)

    def read(self):
        return ctypes.string_at(self.address, self._length)
