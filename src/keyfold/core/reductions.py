"""One table of facts about the reductions, which every back end reads."""

import math
from dataclasses import dataclass
from typing import Any

from keyfold.core.dtypes import (
    BOOL,
    COMPLEX64,
    COMPLEX128,
    FLOAT32,
    FLOAT64,
    INT64,
    UINT64,
    DType,
    is_lossless,
)

# 128 additions in float32 err by at most 7.7e-6 of the terms' magnitudes; the promise is 1e-5.
FLOAT32_TERMS = 128


@dataclass(frozen=True)
class Reduction:
    name: str
    identity: float  # for integers, an infinity stands for the end of the type's range
    merge: str  # the reduction that joins unfinished partial results
    fill: float = 0  # what an empty group gives by default
    on_bool: str | None = None  # the reduction that computes it in that type, if another does
    selects: bool = False  # the result is one of the terms, so nothing is rounded on the way
    compares: bool = False  # undefined for complex numbers
    divides: bool = False  # by the number of terms
    overwrites: bool = False  # the last term wins, whatever it is
    needs_floats: bool = False
    is_linear: bool = False  # a sum, perhaps divided afterwards
    is_own_state: bool = False  # more terms can join a finished result
    has_exponent: bool = False  # a partial result may leave the type's range although the whole does not
    is_internal: bool = False  # it only serves another, or a derivative on a back end that has it
    counts: bool = False  # the result is the number of terms
    deviates: bool = False  # it measures the terms' spread, and has a `ddof`
    takes_root: bool = False
    by_position: str = ""  # the reduction of the terms' positions that finds the winner
    ranks: bool = False  # it needs all terms at once, so partial results cannot be merged

    @property
    def is_statistic(self) -> bool:
        """Whether it makes only new arrays, and devices compose it from other problems."""
        return self.counts or self.deviates or self.ranks or bool(self.by_position)

    @property
    def picks(self) -> bool:
        """Whether a term wins by its value, and so has a position to return."""
        return self.selects and self.compares

    @property
    def can_be_exact(self) -> bool:
        return self.is_linear or self.selects or self.counts or self.ranks

    @property
    def wraps(self) -> bool:
        """Whether integer terms may wrap first, and give what wrapping last would."""
        return not (self.compares or self.divides or self.by_position)


_OF_REALS: dict[str, Any] = {"fill": math.nan, "compares": True, "needs_floats": True}
REDUCTIONS = {
    reduction.name: reduction
    for reduction in (
        Reduction("sum", 0, "sum", on_bool="amax", is_linear=True, is_own_state=True),
        Reduction("prod", 1, "prod", fill=1, on_bool="amin", is_own_state=True, has_exponent=True),
        Reduction("mean", 0, "sum", on_bool="amin", divides=True, is_linear=True),
        Reduction("amin", math.inf, "amin", selects=True, compares=True, is_own_state=True),
        Reduction("amax", -math.inf, "amax", selects=True, compares=True, is_own_state=True),
        Reduction("logsumexp", -math.inf, "logsumexp", fill=-math.inf, compares=True, needs_floats=True),
        Reduction("count", 0, "sum", counts=True),
        Reduction("var", math.nan, "var", deviates=True, **_OF_REALS),
        Reduction("std", math.nan, "var", deviates=True, takes_root=True, **_OF_REALS),
        Reduction("first", math.nan, "first", selects=True, by_position="amin"),
        Reduction("last", math.nan, "last", selects=True, by_position="amax"),
        Reduction("median", math.nan, "", ranks=True, **_OF_REALS),
        Reduction("quantile", math.nan, "", ranks=True, **_OF_REALS),
        # The two terms between which a quantile lies.
        Reduction("lower", math.nan, "", ranks=True, selects=True, is_internal=True),
        Reduction("higher", math.nan, "", ranks=True, selects=True, is_internal=True),
        Reduction("replace", 0, "replace", selects=True, overwrites=True),
        # Of complex terms: the greatest real part, and the sum of the imaginary parts that come with it.
        # Only a GPU's takes NaN, as the greatest or the least by its sign.
        Reduction("tally", -math.inf, "tally", is_internal=True),
    )
}
# What `reduce=` takes: in `aggregate`, and where there is a target of any type.
AGGREGATIONS = tuple(
    name for name, facts in REDUCTIONS.items() if not (facts.overwrites or facts.is_internal)
)
SCATTER_REDUCTIONS = tuple(
    name for name in AGGREGATIONS if not (REDUCTIONS[name].needs_floats or REDUCTIONS[name].is_statistic)
)
ALIASES = {"min": "amin", "max": "amax"}  # in `aggregate`


def on_type(reduce: str, result: DType) -> str:
    return (result is BOOL and REDUCTIONS[reduce].on_bool) or reduce


def term_type(reduce: str, result: DType, src: DType, weights: DType | None = None) -> DType:
    """The type to which `src` and `weights` are converted, and in which they are multiplied.

    The terms of an integer sum or product wrap in the result's type, which gives what wrapping last would.
    No other term loses anything by the conversion (64-bit integers aside). Floating ones are half precision
    only if they are merely compared or copied.
    """
    facts, fits = REDUCTIONS[reduce], weights is None and is_lossless(src, result)
    if facts.counts:  # only to tell which terms are NaN
        return src if weights is None else COMPLEX128 if "c" in (src.kind, weights.kind) else FLOAT64
    if not result.inexact:
        if fits or result is BOOL or facts.wraps:
            return result
        digits = max(result.digits, src.digits + (weights.digits if weights else 0))
        signed = any(dtype.kind == "i" for dtype in (result, src, weights or src))
        return INT64 if signed or digits <= INT64.digits else UINT64
    if facts.selects and fits:
        return result
    single, double = (COMPLEX64, COMPLEX128) if result.kind == "c" else (FLOAT32, FLOAT64)
    return single if all(is_lossless(dtype, single) for dtype in (result, src, weights or src)) else double


def accumulator_type(reduce: str, term: DType) -> DType:
    """The type in which any number of terms can be combined, in any order, within the accuracy promise."""
    if REDUCTIONS[reduce].selects or not term.inexact:
        return term
    return COMPLEX128 if term.kind == "c" else FLOAT64


def is_associative(reduce: str, term: DType) -> bool:
    """Whether the bits of the result are the same however the terms are bracketed."""
    return REDUCTIONS[reduce].selects or not term.inexact


def needs_hits(reduce: str, include_self: bool) -> bool:
    """Whether finishing an output takes the number of its terms, or at least whether it has any."""
    return REDUCTIONS[reduce].divides or REDUCTIONS[reduce].overwrites or not include_self


def fill_is_identity(reduce: str, fill: complex) -> bool:
    """Whether a new array may be treated as full of `fill` and included, which saves the hit counts."""
    same_sign = math.copysign(1, fill.real) == math.copysign(1, REDUCTIONS[reduce].identity)
    return not needs_hits(reduce, include_self=True) and fill == REDUCTIONS[reduce].identity and same_sign
