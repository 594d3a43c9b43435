"""Stand-ins for arrays, and their `Library`, for a call that is being recorded."""

import functools
from collections.abc import Callable
from typing import Any

from keyfold.arrays import Array, StandIn, is_array, library
from keyfold.arrays.layout import Layout, byte_range
from keyfold.prepared.recording import Recording, fields_of, is_record
from keyfold.prepared.symbols import Op, Unrecordable

# What these answer follows from the signature.
_QUERIES = {
    "dtype_of",
    "parse_dtype",
    "bincount_type",
    "sum_type",
    "device_of",
    "device_type",
    "is_traced",
    "bits",
}
_STEPS = {"empty", "empty_like", "full", "cast", "copy", "permute", "broadcast"}


def stand_in(recording: Recording, value: Any, source: str) -> Any:
    """`value`, which the Python expression `source` gives, with stand-ins for its arrays and integers."""
    if isinstance(value, int):
        return recording.input(value, source if type(value) is int else f"int({source})")
    if isinstance(value, tuple):
        return tuple(stand_in(recording, each, f"{source}[{place}]") for place, each in enumerate(value))
    if is_record(value):
        parts = (stand_in(recording, getattr(value, name), f"{source}.{name}") for name in fields_of(value))
        return named(recording, value.trusted(*parts), source)
    return named(recording, RecordedArray(recording, value, source), source) if is_array(value) else value


def named(recording: Recording, value: Any, source: str) -> Any:
    recording.sources[id(value)] = source, value
    return value


def _refuse(*_: Any, **__: Any) -> Any:
    raise Unrecordable


class RecordedArray(StandIn):
    def __init__(self, recording: Recording, real: Array, source: str) -> None:
        lib = library(real)
        self.real, self.ndim = real, real.ndim
        self.library = recording.libraries.setdefault(lib, RecordedLibrary(recording, lib))
        source = lib.HANDLE.format(source)
        found = recording.evaluate(source)
        handle = recording.input(id(found) if found is real else found, source)
        self.fields = lib.fields(real, handle, functools.partial(_read, recording))
        self.shape = self.fields.layout.shape

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.real)

    def __getitem__(self, where: Any) -> Any:
        return self.library.step(_sliced, self, _slices_as_tuples(where))

    def reshape(self, *shape: Any) -> Any:
        return self.library.step(type(self.real).reshape, self, *shape)

    __getattr__ = __array__ = __bool__ = __eq__ = __iter__ = __setitem__ = _refuse


def _read(recording: Recording, value: int, address: Any, function: int = 0, narrow: bool = False) -> Any:
    """`value`, which is the word at `address`, or else what the C `function` says of the object there."""
    if function:
        return recording.symbol(Op.ASK, function, address, value)
    return recording.symbol(Op.LOAD, address, 0xFFFF if narrow else -1, value)


def _slices_as_tuples(where: Any) -> tuple[Any, ...]:
    items = where if type(where) is tuple else (where,)
    return tuple((each.start, each.stop, each.step) if type(each) is slice else each for each in items)


def _sliced(array: Array, where: tuple[Any, ...]) -> Array:
    return array[tuple([slice(*each) if type(each) is tuple else each for each in where])]


class RecordedLibrary:
    def __init__(self, recording: Recording, lib: Any) -> None:
        self._recording, self._lib, self.step = recording, lib, recording.step

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(self._lib, name)
        if name in _STEPS:
            return functools.partial(self.step, function)
        return (
            (lambda *args, **options: function(*map(_real, args), **options))
            if name in _QUERIES
            else _refuse()
        )

    def adopt(self, value: Any, name: str, like: Any) -> Any:
        if (
            type(value) is not RecordedArray
            or self._lib.adopt(value.real, name, _real(like)) is not value.real
        ):
            raise Unrecordable
        self.address(value)
        return value

    def layout(self, array: Any) -> Layout:
        return _own(array).fields.layout

    def address(self, array: Any) -> int:
        fields = _own(array).fields
        if fields.room is not None and 0 not in array.shape and byte_range(fields.layout)[1] > fields.room:
            raise Unrecordable
        return fields.address

    def scalar(self, like: Any, value: Any, dtype: Any) -> Any:
        if self._lib.device_type(like.real) not in ("numpy", "cpu"):  # another stream could read it too early
            return self.full(like, (), value, dtype)
        return self.step(functools.partial(lambda made: made, self._lib.scalar(like.real, value, dtype)))

    def default_float(self) -> Any:
        dtype = self._lib.default_float()
        return dtype if self.step(lambda: self._lib.default_float() is dtype) else _refuse()

    def may_wait(self, array: Any, invalid: str) -> bool:
        if self.device_type(array) in ("numpy", "cpu") or invalid != "raise":
            return self._lib.may_wait(array.real, invalid)
        return bool(self.step(self._lib.may_wait, array, invalid))

    def check_writable(self, array: Any, name: str) -> None:
        self._lib.check_writable(array.real, name)
        if not array.fields.is_writable:
            raise Unrecordable

    def mark_written(self, array: Any) -> None:
        if self.device_type(array) != "numpy":
            self.step(self._lib.mark_written, array, writes=True)


def _own(array: Any) -> RecordedArray:
    return array if type(array) is RecordedArray else _refuse()


def _real(value: Any) -> Any:
    if type(value) in (list, tuple):
        return [_real(each) for each in value]
    return value.real if type(value) is RecordedArray else value
