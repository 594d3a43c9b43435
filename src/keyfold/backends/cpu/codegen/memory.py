"""Loads and stores of vectors, at any alignment, stride and byte order."""

from typing import Any, NamedTuple

from llvmlite import ir

from keyfold.backends.cpu.codegen.convert import convert
from keyfold.backends.cpu.codegen.machine import MASKS_EVERY_TYPE
from keyfold.backends.cpu.codegen.records import WORD
from keyfold.backends.cpu.codegen.vector import Vector, call_llvm, llvm_type, mangled
from keyfold.core.dtypes import BOOL, INT32, INT64, UINT8, DType

Number = list[Vector]  # one vector, or the real and the imaginary part
_BYTE = ir.IntType(8)
_UNALIGNED = ir.IntType(32)(1)


class Access(NamedTuple):
    """What a kernel knows of an array at compile time."""

    dtype: DType
    step: str = "unit"  # between lanes: "unit", "repeat" (stride 0) or "any"
    swapped: bool = False
    period: int = 1  # lanes that share each element


class Cover(NamedTuple):
    """Covers the active elements by whole `vectors` of `lanes`, of which the last two overlap.

    A mask would slow every load. Some elements are then computed twice, to the same bits, and the lanes
    that no vector fills are undefined.
    """

    vectors: int
    lanes: int


class Span(NamedTuple):
    """`lanes` elements from `address + offset`, `stride` bytes apart. Only the first `active` exist."""

    address: Any
    offset: Any
    lanes: int = 1
    stride: Any = None  # needed only for the step "any"
    active: Any = None  # None if all do
    cover: "Cover | None" = None  # how to reach them without a mask


def held_type(dtype: DType) -> DType:
    """The type of the vectors that `load` gives."""
    return UINT8 if dtype is BOOL else dtype.real


def converted(number: Number, dtype: DType) -> Number:
    parts = [convert(part, held_type(dtype)) for part in number]
    return [*parts, parts[0].alike(0)] if dtype.kind == "c" and len(parts) == 1 else parts


def byte_pointer(builder: Any, address: Any, offset: Any) -> Any:
    # An offset from a pointer, not a sum of integers, is what LLVM's loop analyses understand.
    return builder.gep(builder.inttoptr(address, _BYTE.as_pointer()), [offset])


def load(builder: Any, access: Access, span: Span) -> Number:
    if access.step == "repeat" and span.lanes > 1:
        return [part.repeated(span.lanes) for part in load(builder, access, Span(span.address, span.offset))]
    if (times := min(access.period, span.lanes)) > 1:
        few = load(builder, access._replace(period=1), Span(span.address, span.offset, span.lanes // times))
        return [part.stretched(times) for part in few]
    if span.cover:
        pieces = [load(builder, access, piece) for piece in _pieces(builder, access, span)]
        return [Vector.joined(parts, span.lanes) for parts in zip(*pieces, strict=True)]
    dtype = held_type(access.dtype)
    place = _Place(builder, access, span)
    whole = _in_machine_order(Vector(builder, place.load(), dtype), access)
    if access.dtype is BOOL:
        whole = convert(whole.differs(0), UINT8)
    return list(whole.halves()) if access.dtype.kind == "c" else [whole]


def store(builder: Any, access: Access, span: Span, number: Number) -> None:
    if span.cover:
        for place, piece in enumerate(_pieces(builder, access, span)):
            store(builder, access, piece, [part.section(place * piece.lanes, piece.lanes) for part in number])
        return
    whole = number[0] if len(number) == 1 else number[0].interleaved(number[1])
    _Place(builder, access, span).store(_in_machine_order(whole, access).value)


def _pieces(builder: Any, access: Access, span: Span) -> list[Span]:
    assert span.cover
    count, lanes = span.cover
    stride = WORD(access.dtype.itemsize) if access.step == "unit" else span.stride
    starts = [*(WORD(place * lanes) for place in range(count - 1)), builder.sub(span.active, WORD(lanes))]
    return [
        Span(span.address, builder.add(span.offset, builder.mul(start, stride)), lanes, stride)
        for start in starts
    ]


def _in_machine_order(x: Vector, access: Access) -> Vector:
    return x.bits().apply("bswap").view(x.dtype) if access.swapped and x.dtype.itemsize > 1 else x


class _Place:
    """The memory behind a span, as one LLVM vector in which a complex number takes two lanes."""

    def __init__(self, builder: Any, access: Access, span: Span) -> None:
        self.builder, self.span = builder, span
        dtype, parts = held_type(access.dtype), 2 if access.dtype.kind == "c" else 1
        count = span.lanes * parts
        self.type = llvm_type(dtype, count)
        self.pointer = builder.bitcast(
            byte_pointer(builder, span.address, span.offset), self.type.as_pointer()
        )
        self.scattered = access.step != "unit" and span.lanes > 1
        self.masked = self.scattered or (span.active is not None and span.lanes > 1)
        if not self.masked:
            return

        def listed(numbers: list[int], dtype: DType) -> Vector:
            return Vector(builder, llvm_type(dtype, count)(numbers), dtype)

        lane = [position // parts for position in range(count)]
        active = Vector(builder, WORD(span.lanes) if span.active is None else span.active, INT64)
        self.mask = (listed(lane, INT32) < convert(active.apply("smin", count), INT32).repeated(count)).value
        if self.scattered:
            start = Vector(builder, builder.add(span.address, span.offset), INT64).repeated(count)
            within = listed([position % parts * dtype.itemsize for position in range(count)], INT64)
            addresses = (
                start + within + listed(lane, INT64) * Vector(builder, span.stride, INT64).repeated(count)
            )
            self.pointer = builder.inttoptr(
                addresses.value, ir.VectorType(self.type.element.as_pointer(), count)
            )

    def load(self) -> Any:
        return self._access(
            lambda: self.builder.load(self.pointer, align=1),
            lambda: self._masked(
                "gather", "load", self.type, self.pointer, _UNALIGNED, self.mask, self.type(None)
            ),
        )

    def store(self, value: Any) -> None:
        self._access(
            lambda: self.builder.store(value, self.pointer, align=1),
            lambda: self._masked(
                "scatter", "store", ir.VoidType(), value, self.pointer, _UNALIGNED, self.mask
            ),
        )

    def _masked(self, scattered: str, contiguous: str, result: Any, *arguments: Any) -> Any:
        if self.scattered:
            name = f"masked.{scattered}.{mangled(self.type)}.v{self.type.count}p0"
        else:
            name = f"masked.{contiguous}.{mangled(self.type)}.p0"
        return call_llvm(self.builder, name, result, *arguments)

    def _access(self, plain: Any, masked: Any) -> Any:
        if not self.masked:
            return plain()
        if self.scattered or MASKS_EVERY_TYPE:
            return masked()
        # Here a mask may cost a branch for each lane, so only the end of a row gets one.
        builder, outcomes = self.builder, []
        with builder.if_else(builder.icmp_signed("<", self.span.active, WORD(self.span.lanes))) as branches:
            for branch, emit in zip(branches, (masked, plain), strict=True):
                with branch:
                    outcomes.append((emit(), builder.block))
        if isinstance(outcomes[0][0].type, ir.VoidType):
            return None
        result = builder.phi(self.type)
        for outcome in outcomes:
            result.add_incoming(*outcome)
        return result
