"""Arithmetic on LLVM's portable vectors, written with Python's operators.

LLVM splits a vector of any length into the registers that the machine has. A vector of one lane is a
scalar. Half precision is held as its bits, and must be converted before any arithmetic.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from keyfold.core.dtypes import BOOL, DType, integer_like


def llvm_type(dtype: DType, lanes: int) -> Any:
    if dtype.kind == "f" and dtype.itemsize > 2:
        element = ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    else:
        element = ir.IntType(1 if dtype is BOOL else 8 * dtype.itemsize)
    return element if lanes == 1 else ir.VectorType(element, lanes)


def mangled(llvm: Any) -> str:
    return f"v{llvm.count}{mangled(llvm.element)}" if isinstance(llvm, ir.VectorType) else llvm.intrinsic_name


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}"), arguments)


def shuffle(builder: Any, first: Any, second: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(picks))(picks))


def _arithmetic(unsigned: str, signed: str = "", floating: str = "") -> Callable[["Vector", Any], "Vector"]:
    def operate(self: "Vector", other: Any) -> "Vector":
        name = {"f": floating, "i": signed or unsigned}.get(self.dtype.kind, unsigned)
        return self.holding(getattr(self.builder, name)(self.value, self.alike(other).value))

    return operate


def _comparison(relation: str) -> Callable[["Vector", Any], "Vector"]:
    def compare(self: "Vector", other: Any) -> "Vector":
        name = {"f": "fcmp_ordered", "i": "icmp_signed"}.get(self.dtype.kind, "icmp_unsigned")
        return self.holding(getattr(self.builder, name)(relation, self.value, self.alike(other).value), BOOL)

    return compare


class Vector:
    """A value in the function being compiled. A comparison gives a mask, whose type is BOOL."""

    def __init__(self, builder: Any, value: Any, dtype: DType) -> None:
        self.builder, self.value, self.dtype = builder, value, dtype
        self.lanes: int = getattr(value.type, "count", 1)

    @staticmethod
    def constant(builder: Any, number: Any, dtype: DType, lanes: int) -> "Vector":
        return Vector(builder, llvm_type(dtype, 1)(number), dtype).repeated(lanes)

    def repeated(self, lanes: int) -> "Vector":
        """This scalar in each of `lanes` lanes."""
        if lanes == 1:
            return self
        blank = ir.VectorType(self.value.type, 1)(None)
        single = self.builder.insert_element(blank, self.value, ir.IntType(32)(0))
        return self.holding(shuffle(self.builder, single, blank, [0] * lanes))

    def stretched(self, times: int) -> "Vector":
        """Each lane so many times over."""
        if self.lanes == 1:
            return self.repeated(times)
        picks = [lane // times for lane in range(self.lanes * times)]
        return self.holding(shuffle(self.builder, self.value, self.value, picks))

    def holding(self, value: Any, dtype: DType | None = None) -> "Vector":
        return Vector(self.builder, value, dtype or self.dtype)

    def alike(self, other: Any) -> "Vector":
        return (
            other
            if isinstance(other, Vector)
            else Vector.constant(self.builder, other, self.dtype, self.lanes)
        )

    __add__ = _arithmetic("add", floating="fadd")
    __sub__ = _arithmetic("sub", floating="fsub")
    __mul__ = _arithmetic("mul", floating="fmul")
    __truediv__ = _arithmetic("udiv", "sdiv", "fdiv")  # integers truncate
    __and__ = _arithmetic("and_")
    __or__ = _arithmetic("or_")
    __xor__ = _arithmetic("xor")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("lshr", "ashr")
    __lt__ = _comparison("<")
    __gt__ = _comparison(">")
    equals = _comparison("==")
    differs = _comparison("!=")  # false beside a NaN

    def is_nan(self) -> "Vector":
        return self.holding(self.builder.fcmp_unordered("uno", self.value, self.value), BOOL)

    def is_finite(self) -> "Vector":
        return self.apply("fabs") < math.inf

    def anywhere(self, lanes: int) -> "Vector":
        """Whether this mask is set in any of its first lanes."""
        packed, mask = ir.IntType(lanes), self.section(0, lanes)
        return self.holding(
            self.builder.icmp_unsigned("!=", self.builder.bitcast(mask.value, packed), packed(0))
        )

    def __invert__(self) -> "Vector":
        return self.holding(self.builder.not_(self.value))

    def branch(self, rare: Callable[[], "Vector"], usual: Callable[[], "Vector"]) -> "Vector":
        """As `choose` on one lane, but only the chosen value is computed."""
        outcomes = []
        with self.builder.if_else(self.value, likely=False) as branches:
            for branch, emit in zip(branches, (rare, usual), strict=True):
                with branch:
                    outcomes.append((emit(), self.builder.block))
        joined = self.builder.phi(outcomes[0][0].value.type)
        for outcome, block in outcomes:
            joined.add_incoming(outcome.value, block)
        return outcomes[0][0].holding(joined)

    def choose(self, chosen: Any, otherwise: Any) -> "Vector":
        """For each lane of this mask, one of two values. One of them may be a number."""
        model = chosen if isinstance(chosen, Vector) else otherwise
        return model.holding(
            self.builder.select(self.value, model.alike(chosen).value, model.alike(otherwise).value)
        )

    def apply(self, intrinsic: str, *others: Any) -> "Vector":
        """An LLVM intrinsic whose arguments and result are all of this type, such as "fabs"."""
        values = [self.value, *(self.alike(other).value for other in others)]
        name = f"{intrinsic}.{mangled(self.value.type)}"
        return self.holding(call_llvm(self.builder, name, self.value.type, *values))

    def cast(self, instruction: str, dtype: DType) -> "Vector":
        return self.holding(
            getattr(self.builder, instruction)(self.value, llvm_type(dtype, self.lanes)), dtype
        )

    def view(self, dtype: DType) -> "Vector":
        return self.cast("bitcast", dtype)

    def bits(self) -> "Vector":
        return self.view(integer_like(self.dtype))

    @staticmethod
    def joined(sections: Sequence["Vector"], lanes: int) -> "Vector":
        """The sections end to end, and then undefined lanes."""
        first = sections[0]
        values = [section.value for section in sections]
        values += [first.value.type(ir.Undefined)] * (lanes // first.lanes - len(values))
        while len(values) > 1:
            picks = list(range(2 * values[0].type.count))
            values = [
                shuffle(first.builder, *pair, picks) for pair in zip(values[::2], values[1::2], strict=True)
            ]
        return first.holding(values[0])

    @staticmethod
    def of(scalars: Sequence["Vector"]) -> "Vector":
        """One in each lane; or the only one, which may be a vector."""
        whole = scalars[0].repeated(len(scalars))
        for lane, each in enumerate(scalars[1:], 1):
            whole = whole.holding(whole.builder.insert_element(whole.value, each.value, ir.IntType(32)(lane)))
        return whole

    def parts(self, count: int) -> list["Vector"]:
        """The inverse of `of`."""
        picks = (self.builder.extract_element(self.value, ir.IntType(32)(lane)) for lane in range(count))
        return [self] if count == 1 else list(map(self.holding, picks))

    def section(self, start: int, lanes: int) -> "Vector":
        if lanes == self.lanes:
            return self
        return self.holding(shuffle(self.builder, self.value, self.value, list(range(start, start + lanes))))

    def padded(self, lanes: int) -> "Vector":
        """With zeros behind the first `lanes`."""
        if lanes == self.lanes:
            return self
        picks = [lane + self.lanes * (lane >= lanes) for lane in range(self.lanes)]
        return self.holding(shuffle(self.builder, self.value, self.value.type(None), picks))

    def halves(self) -> tuple["Vector", "Vector"]:
        """The even lanes and the odd lanes."""
        if self.lanes == 2:
            even, odd = (self.builder.extract_element(self.value, ir.IntType(32)(lane)) for lane in (0, 1))
        else:
            picks = (list(range(start, self.lanes, 2)) for start in (0, 1))
            even, odd = (shuffle(self.builder, self.value, self.value, each) for each in picks)
        return self.holding(even), self.holding(odd)

    def interleaved(self, odd: "Vector") -> "Vector":
        """The inverse of `halves`."""
        if self.lanes == 1:
            return self.holding(
                self.builder.insert_element(self.repeated(2).value, odd.value, ir.IntType(32)(1))
            )
        picks = [lane + side for lane in range(self.lanes) for side in (0, self.lanes)]
        return self.holding(shuffle(self.builder, self.value, odd.value, picks))
