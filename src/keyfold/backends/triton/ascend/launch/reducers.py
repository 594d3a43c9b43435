"""Describes a reduction and its target to kernels."""

from dataclasses import replace

from keyfold.backends.triton.ascend.kernels.reducers import (
    Summation,
)
from keyfold.backends.triton.ascend.launch.tiling import Ascend, Footprint
from keyfold.backends.triton.kernels.reducers import Target
from keyfold.backends.triton.launch.reducers import reducer_for, target_for
from keyfold.core.dtypes import FLOAT32, FLOAT64, INT64, DType, position_type
from keyfold.core.reductions import term_type
from keyfold.core.spec import Spec, dense

_MOST_HALVES = (1 << 31) - 1  # whose low halves an int64 can sum


def summation_for(spec: Spec, chip: Ascend, counts: bool = False) -> Summation:
    """With `counts`, states hold their number of terms."""
    widens = spec.kind == "histogram" and spec.out.dtype is FLOAT64
    if spec.src is None and spec.out.dtype.kind != "c":
        word = position_type(spec.entries)
        spec = _into(replace(spec, src=dense(word)), word)
    elif widens and spec.src:
        spec = _summed_exactly(spec, spec.src.dtype, chip)
    reducer = reducer_for(spec, chip, counts)
    if widens and reducer.kind == "halves":
        reducer = replace(reducer, divides=False)
    rounds = reducer.kind in ("sum", "logsumexp") and reducer.dtypes[0] is FLOAT32
    return Summation(**vars(reducer), carries=(1 + reducer.paired) * rounds, widens=widens)


def _summed_exactly(spec: Spec, weights: DType, chip: Ascend) -> Spec:
    """The spec whose state a float64 result is made from."""
    if weights.inexact:
        return _into(spec, FLOAT32)
    if weights.digits + spec.entries.bit_length() <= 63:
        return _into(spec, INT64)
    if spec.entries > _MOST_HALVES:
        raise TypeError(f"{chip.name} cannot sum 2**31 weights of type {weights} into float64; pass dtype=")
    return _into(replace(spec, reduce="mean"), weights if weights.itemsize == 8 else INT64)


def _into(spec: Spec, dtype: DType) -> Spec:
    assert spec.src
    return replace(spec, out=dense(dtype), term=term_type(spec.reduce, dtype, spec.src.dtype))


def whole_target(spec: Spec, reducer: Summation) -> Target:
    """Of outputs that are all stored, the untouched ones with the bits that they had."""
    return target_for(replace(spec, out=spec.out._replace(dtype=INT64)) if reducer.widens else spec, True)


def output_footprint(spec: Spec, reducer: Summation) -> Footprint:
    """Of finishing and writing outputs."""
    moved = spec.out.dtype.itemsize * (2 if spec.base else 1) + 8 * spec.return_arg
    long_arithmetic = reducer.widens or reducer.kind == "halves"
    return Footprint(moved, 24 + 4 * reducer.state_bytes + 64 * long_arithmetic)
