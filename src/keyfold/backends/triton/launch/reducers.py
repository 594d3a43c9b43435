"""Describes a reduction and its target to kernels."""

import math
import struct
from typing import Any

from keyfold.backends.triton.chip import Chip
from keyfold.backends.triton.kernels.jit import element_type
from keyfold.backends.triton.kernels.reducers import (
    Reducer,
    Target,
)
from keyfold.backends.triton.launch.views import view
from keyfold.backends.triton.runtime.recipe import Buffer, Slot
from keyfold.core.dtypes import COMPLEX64, FLOAT32, FLOAT64, INT32, INT64, DType
from keyfold.core.reductions import REDUCTIONS
from keyfold.core.spec import Spec

_KINDS = {
    "sum": "sum",
    "prod": "prod",
    "mean": "sum",
    "amin": "greatest",
    "amax": "greatest",
    "logsumexp": "logsumexp",
    "replace": "last",
    "tally": "tally",
}
_LAST_POSITION = (1 << 63) - 1


def reducer_for(spec: Spec, chip: Chip, counts: bool = False) -> Reducer:
    """With `counts`, states hold their number of terms whether or not any can be left out."""
    result = spec.out.dtype
    given = [operand.dtype for operand in (spec.src, spec.weights) if operand]
    facts = REDUCTIONS[spec.reduce]
    term = spec.term if spec.src else COMPLEX64 if result.kind == "c" else INT64
    if not chip.has_float64:
        refuse_float64(chip, result, *given)
        term = term if term.real is not FLOAT64 else COMPLEX64 if term.kind == "c" else FLOAT32
    kind = "halves" if facts.divides and not term.inexact else _KINDS[spec.reduce]
    if spec.exact:  # its products are taken in float64
        kind, term = "proof", FLOAT64 if result is FLOAT64 or spec.weights else term
    if term.inexact and term.itemsize == 2 and (kind != "last" or spec.omit_nan):
        term = FLOAT32
    counts = counts or spec.omit_nan or (spec.gather is not None and spec.gather.drops)
    state = _neutral_state(kind, term, spec.return_arg, chip) + [(INT64, 0)] * counts
    dtypes = tuple(dtype for dtype, _ in state)
    return Reducer(
        kind,
        element_type(term),
        term.kind == "c",
        facts.picks and facts.identity > 0,
        facts.divides,
        spec.return_arg,
        counts,
        spec.omit_nan,
        spec.include_self and kind != "last",
        kind == "logsumexp" and term is FLOAT32 and chip.has_rough_exp,
        dtypes,
        tuple(map(element_type, dtypes)),
        tuple(_bits(*part) for part in state),
    )


def refuse_float64(chip: Chip, *dtypes: DType) -> None:
    for dtype in dtypes:
        if dtype.real is FLOAT64:
            raise TypeError(f"{chip.name} has no arithmetic for {dtype}; convert the data or pass dtype=")


def _neutral_state(kind: str, term: DType, ranks: bool, chip: Chip) -> list[tuple[DType, Any]]:
    parts = 2 if term.kind == "c" else 1
    word = INT64 if term.real.itemsize == 8 else INT32
    wide = term.real if term.inexact else word
    # A partial product may leave the range of float32 although the whole does not.
    product = FLOAT64 if term.inexact and chip.has_float64 else wide
    states: dict[str, list[tuple[DType, Any]]] = {
        "sum": [(wide, -0.0 if term.inexact else 0)] * parts,
        "prod": [(product, 1), (product, 0)][:parts],
        "halves": [(INT64, 0)] * 2,
        "greatest": [(word, -(1 << word.digits))] + [(INT64, _LAST_POSITION)] * ranks,
        "last": [(INT64, -1), *[(term.real, 0)] * parts],
        "logsumexp": [(wide, -math.inf), (wide, 0)],
        "proof": [(FLOAT64, -0.0)] * (3 if term is FLOAT64 else 2),
        "tally": [(word, -(1 << word.digits)), (wide, 0)],
    }
    return states[kind]


def _bits(dtype: DType, value: Any) -> int:
    if dtype not in (FLOAT32, FLOAT64):
        return value
    return int.from_bytes(struct.pack("<f" if dtype is FLOAT32 else "<d", value), "little", signed=True)


def target_for(spec: Spec, writes_all: bool) -> Target:
    reads_base = spec.base is not None and (writes_all or spec.include_self)
    return Target(
        view(Slot.OUT, spec.out, spec.batch, spec.width),
        view(Slot.BASE, spec.base, spec.batch, spec.width) if spec.base and reads_base else None,
        Buffer(Slot.ARG, INT64) if spec.return_arg or spec.exact else None,
        spec.fill if writes_all and spec.base is None else None,
        writes_all,
    )
