"""The small operations that kernels use beside Python's own. Addresses are plain integers."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from keyfold.backends.cpu.codegen.convert import convert
from keyfold.backends.cpu.codegen.jit import primitive
from keyfold.backends.cpu.codegen.machine import LINE
from keyfold.backends.cpu.codegen.memory import Span, byte_pointer, load, store
from keyfold.backends.cpu.codegen.records import WORD, RecordType, words
from keyfold.backends.cpu.codegen.vector import Vector, call_llvm
from keyfold.core.dtypes import INT64

_INT = ir.IntType(32)


@primitive(types.int64)
def clamp(builder: Any, given: Any, value: Any, limit: Any) -> Any:
    """`value` if it is in `[0, limit]`, else `limit`."""
    return call_llvm(builder, "umin.i64", WORD, value, limit)


@primitive(types.boolean)
def within(builder: Any, given: Any, value: Any, stop: Any) -> Any:
    """Whether `0 <= value < stop`."""
    return builder.icmp_unsigned("<", value, stop)


@primitive(types.int64)
def pick(builder: Any, given: Any, condition: Any, chosen: Any, otherwise: Any) -> Any:
    """A conditional expression that does not become a branch."""
    choice = builder.select(condition, chosen, otherwise)
    choice.set_metadata("unpredictable", builder.module.add_metadata([]))
    return choice


@primitive(types.int64)
def bit_count(builder: Any, given: Any, value: Any) -> Any:
    return builder.ctpop(value)


@primitive(types.int64)
def bit_length(builder: Any, given: Any, value: Any) -> Any:
    return builder.sub(WORD(64), builder.ctlz(value, cgutils.false_bit))


@primitive(types.int64)
def trailing_zeros(builder: Any, given: Any, value: Any) -> Any:
    return builder.cttz(value, cgutils.false_bit)


@primitive(types.boolean)
def rarely(builder: Any, given: Any, condition: Any) -> Any:
    return call_llvm(builder, "expect.i1", condition.type, condition, condition.type(0))


@primitive(types.CPointer(types.int64))
def words_at(builder: Any, given: Any, address: Any) -> Any:
    return builder.inttoptr(address, WORD.as_pointer())


@primitive(types.int64)
def address_of(builder: Any, given: Any, record: Any) -> Any:
    return builder.ptrtoint(record, WORD)


def record_at(record: type) -> Callable[..., Any]:
    return primitive(RecordType(record))(lambda builder, given, at: builder.inttoptr(at, WORD.as_pointer()))


@primitive(types.none)
def prefetch(builder: Any, given: Any, address: Any) -> None:
    """A hint, which is harmless at any address."""
    call_llvm(
        builder, "prefetch.p0", ir.VoidType(), byte_pointer(builder, address, WORD(0)), *map(_INT, (0, 3, 1))
    )


def line_prefetcher(name: str, first: int = 0, step: int = 1) -> Callable[..., Any]:
    """A primitive `(record, address)` that asks for `record.variant.<name>` bytes, with no loop.

    `first` and `step` choose among their lines.
    """

    def ask(builder: Any, given: Any, record: Any, address: Any) -> None:
        for offset in range(first * LINE, getattr(given[0].variant, name), step * LINE):
            prefetch(builder, (), builder.add(address, WORD(offset)))

    return primitive(types.none)(ask)


@primitive(types.int64)
def call(builder: Any, given: Any, function: Any, *arguments: Any) -> Any:
    """Calls the kernel at an address. Kernels linked in this way do not multiply each other's variants."""
    signature = ir.FunctionType(WORD, [argument.type for argument in arguments])
    return builder.call(builder.inttoptr(function, signature.as_pointer()), arguments)


@primitive(lambda record, count: record)
def sibling(builder: Any, given: Any, record: Any, count: Any) -> Any:
    """The record that lies `count` records after this one."""
    return builder.gep(record, [builder.mul(count, WORD(words(given[0].record)))])


def atomic(operation: str, field: int) -> Callable[..., Any]:
    """A primitive `(record, value)` that updates the word at `field` and returns what it held."""

    def update(builder: Any, given: Any, record: Any, value: Any) -> Any:
        return builder.atomic_rmw(operation, builder.gep(record, [WORD(field)]), value, "seq_cst")

    return primitive(types.int64)(update)


def stack_record(record: type) -> Callable[..., Any]:
    """A primitive that gives an uninitialised record on the stack."""
    return primitive(RecordType(record))(
        lambda builder, given: cgutils.alloca_once(builder, WORD, words(record))
    )


def stack_words(count: int) -> Callable[..., Any]:
    """A primitive that gives the address of `count` uninitialised words on the stack."""

    def allocate(builder: Any, given: Any) -> Any:
        space = cgutils.alloca_once(builder, WORD, count)
        space.align = 64
        return builder.ptrtoint(space, WORD)

    return primitive(types.int64)(allocate)


def integer_reader(name: str) -> Callable[..., Any]:
    """A primitive `(record, address, offset)` that reads an integer of the type `record.variant.<name>`."""

    def read(builder: Any, given: Any, record: Any, address: Any, offset: Any) -> Any:
        access = getattr(given[0].variant, name)
        return convert(load(builder, access, Span(address, offset))[0], INT64).value

    return primitive(types.int64)(read)


def integer_writer(name: str) -> Callable[..., Any]:
    """The twin of `integer_reader`: `(record, address, offset, value)`."""

    def write(builder: Any, given: Any, record: Any, address: Any, offset: Any, value: Any) -> None:
        access = getattr(given[0].variant, name)
        store(builder, access, Span(address, offset), [convert(Vector(builder, value, INT64), access.dtype)])

    return primitive(types.none)(write)
