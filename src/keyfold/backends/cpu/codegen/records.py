"""Records of int64 that Python fills and kernels read by name.

A record is a dataclass of ints and other records. In a kernel it is a pointer, whose Numba type also
carries the variant: the facts that are fixed at compile time, read as `record.variant.name`. Kernels
may write only to a record whose class says that it `changes`.
"""

import functools
import hashlib
import operator
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.imputils import lower_cast, lower_getattr_generic, lower_setattr_generic
from numba.core.typing.templates import AttributeTemplate
from numba.extending import models, register_model

WORD = ir.IntType(64)


@functools.cache
def layout(record: type) -> dict[str, tuple[int, Any]]:
    """For each field, its offset in words and its type. The empty name marks the end."""
    places: dict[str, tuple[int, Any]] = {}
    offset = 0
    for field in fields(record):
        places[field.name] = offset, field.type
        offset += 1 if field.type is int else words(field.type)
    return places | {"": (offset, None)}


def words(record: Any) -> int:
    return layout(record)[""][0]


def offset_of(record: type, path: str) -> int:
    """Where a field such as "src.address" lies in the packed record."""
    name, _, rest = path.partition(".")
    offset, kind = layout(record)[name]
    return offset + offset_of(kind, rest) if rest else offset


def words_of(record: Any) -> tuple[int, ...]:
    return _words_of(record.__class__)(record)


@functools.cache
def _words_of(record: type) -> Callable[[Any], tuple[int, ...]]:
    def paths(record: type) -> list[str]:
        kinds = {name: kind for name, (_, kind) in layout(record).items() if name}
        inner = {
            name: [""] if kind is int else [f".{path}" for path in paths(kind)]
            for name, kind in kinds.items()
        }
        return [name + rest for name in kinds for rest in inner[name]]

    return operator.attrgetter(*paths(record))


class RecordType(types.Type):
    def __init__(self, record: Any, variant: Any = None) -> None:
        self.record, self.variant, self.size = record, variant, 8 * words(record)
        super().__init__(f"{record.__name__}[{variant}]")

    @property
    def mangling_args(self) -> tuple[str, tuple[()]]:
        return f"{self.record.__name__}_{hashlib.sha256(self.name.encode()).hexdigest()[:24]}", ()


@register_model(RecordType)
class _RecordModel(models.PrimitiveModel):
    def __init__(self, manager: Any, record_type: RecordType) -> None:
        super().__init__(manager, record_type, WORD.as_pointer())


class RecordFields(AttributeTemplate):
    key = RecordType

    def generic_resolve(self, owner: RecordType, name: str) -> Any:
        kind = layout(owner.record)[name][1]
        return types.int64 if kind is int else RecordType(kind)


def read_field(builder: Any, record: Any, pointer: Any, path: str) -> Any:
    value = builder.load(builder.gep(pointer, [WORD(offset_of(record, path))]))
    if not getattr(record, "changes", False):  # so that stores to arrays do not force it to be read again
        value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value


@lower_getattr_generic(RecordType)
def _get_field(context: Any, builder: Any, owner: RecordType, pointer: Any, name: str) -> Any:
    offset, kind = layout(owner.record)[name]
    if kind is int:
        return read_field(builder, owner.record, pointer, name)
    return builder.gep(pointer, [WORD(offset)])


@lower_setattr_generic(RecordType)
def _set_field(context: Any, builder: Any, signature: Any, args: Any, name: str) -> None:
    place = builder.gep(args[0], [WORD(offset_of(signature.args[0].record, name))])
    builder.store(context.cast(builder, args[1], signature.args[1], types.int64), place)


@lower_cast(RecordType, RecordType)
def _forget_variant(context: Any, builder: Any, source: RecordType, target: RecordType, pointer: Any) -> Any:
    return pointer
