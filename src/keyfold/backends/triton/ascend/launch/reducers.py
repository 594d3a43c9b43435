"""Describes a reduction and its target to kernels."""

from dataclasses import replace

from keyfold.backends.triton.ascend.kernels.reducers import (
    Summation,
)
from keyfold.backends.triton.ascend.launch.tiling import Ascend, Footprint
from keyfold.backends.triton.job import Job, dense
from keyfold.backends.triton.kernels.reducers import Target
from keyfold.backends.triton.launch.reducers import rule_for, target_for
from keyfold.core.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType

_MOST_HALVES = (1 << 31) - 1  # whose low halves an int64 can sum


def summation_for(job: Job, chip: Ascend, counts: bool = False) -> Summation:
    """With `counts`, states hold their number of terms."""
    widens = job.histogram and job.out.dtype is FLOAT64
    if job.src is None and job.out.dtype.kind != "c":
        word = dense(INT32 if job.entries < 1 << 31 else INT64, 0)
        job = replace(job, src=word, out=word)
    elif widens and job.src:
        job = _summed_exactly(job, job.src.dtype, chip)
    rule = rule_for(job, chip, counts)
    if widens and rule.kind == "halves":
        rule = replace(rule, divides=False)
    rounds = rule.kind in ("sum", "logsumexp") and rule.dtypes[0] is FLOAT32
    return Summation(**vars(rule), carries=(1 + rule.paired) * rounds, widens=widens)


def _summed_exactly(job: Job, weights: DType, chip: Ascend) -> Job:
    """The job whose state a float64 result is made from."""
    if weights.inexact:
        return replace(job, out=dense(FLOAT32, 0))
    if weights.digits + job.entries.bit_length() <= 63:
        return replace(job, out=dense(INT64, 0))
    if job.entries > _MOST_HALVES:
        raise TypeError(f"{chip.name} cannot sum 2**31 weights of type {weights} into float64; pass dtype=")
    return replace(job, out=dense(weights if weights.itemsize == 8 else INT64, 0), reduce="mean")


def whole_target(job: Job, rule: Summation) -> Target:
    """Of outputs that are all stored, the untouched ones with the bits that they had."""
    return target_for(replace(job, out=job.out._replace(dtype=INT64)) if rule.widens else job, True)


def output_footprint(job: Job, rule: Summation) -> Footprint:
    """Of finishing and writing outputs."""
    moved = job.out.dtype.itemsize * (2 if job.base else 1) + 8 * job.return_arg
    long_arithmetic = rule.widens or rule.kind == "halves"
    return Footprint(moved, 24 + 4 * rule.state_bytes + 64 * long_arithmetic)
