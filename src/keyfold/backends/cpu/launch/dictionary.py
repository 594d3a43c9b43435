"""Launches the coding of records, on the calling thread."""

import numpy as np
from numpy import ndarray

from keyfold.arrays import ndarrays
from keyfold.backends.cpu.kernels import dictionary as kernels
from keyfold.backends.cpu.kernels.dictionary import Coding, Lookup
from keyfold.backends.cpu.kernels.jobs import Strided, Tables
from keyfold.backends.cpu.launch.job import Run
from keyfold.backends.cpu.launch.numbering import SEED
from keyfold.prepared.symbols import power_below

_FIRST_CAPACITY, _MOST_RECORDS = 1 << 12, 1 << 31
_MOST_FIRST_WORDS = 1 << 20  # since one record may be a whole book
_SLOTS_PER_RECORD = 4  # at least, so that nine records in ten lie in their first slot


class Dictionary:
    """Of records of an even number of int64, each with a code that it keeps."""

    _known: ndarray
    _slots: ndarray
    _count: int

    def __init__(self, width: int) -> None:
        self._width = width
        self._clear(min(_FIRST_CAPACITY, power_below(_MOST_FIRST_WORDS // width)))

    @property
    def records(self) -> ndarray:
        """In the order of their codes."""
        return self._known[1 : self._count + 1]

    def encode(self, records: ndarray, gaps: ndarray | None, codes: ndarray) -> None:
        """Write each record's code as int32, or -1 in a gap. All three arrays are dense."""
        variant, reached, done = Coding(self._width == 2, gaps is not None), np.empty(2, np.int64), 0
        while done < len(records):
            if self._count == len(self._known) - 1:
                self._grow()
            bits = len(self._slots).bit_length() - 1
            job = Lookup(
                entries=len(records) - done,
                width=self._width,
                size=self._count,
                out=Strided(ndarrays.address(reached)),
                tables=Tables(ndarrays.address(self._slots), capacity=len(self._known) - 1, hash_bits=bits),
                records=ndarrays.address(records[done:]),
                missing=0 if gaps is None else ndarrays.address(gaps[done:]),
                codes=ndarrays.address(codes[done:]),
                known=ndarrays.address(self._known[1:]),
                seed=SEED,
            )
            call = Run(None)
            call.launch(call.job(kernels.encode, variant, 1, 1, job))
            done, self._count = done + int(reached[0]), int(reached[1])

    def _clear(self, capacity: int) -> None:
        self._known, self._count = np.empty((capacity + 1, self._width), np.int64), 0
        self._slots = np.full(_SLOTS_PER_RECORD * capacity, kernels.FREE, np.int32)

    def _grow(self) -> None:
        records = self.records
        if len(records) == _MOST_RECORDS:
            raise ValueError("a key may have at most 2**31 distinct labels")
        self._clear(2 * len(records))
        self.encode(records, None, np.empty(len(records), np.int32))
