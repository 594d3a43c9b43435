"""The signature of a call: its types, ranks and options, as conditions in Python's own syntax."""

import itertools
import sys
from collections.abc import Callable, Sequence
from types import EllipsisType, NoneType
from typing import Any

import numpy as np

from keyfold.arrays import is_array, library
from keyfold.core import settings
from keyfold.core.dtypes import DType
from keyfold.prepared.recording import Recording, fields_of, is_record
from keyfold.prepared.stand_ins import named, stand_in
from keyfold.prepared.symbols import LIMIT, Unrecordable


class Signature:
    """`conditions` hold for just the calls that differ from this one in lengths, strides and contents.

    They also bind the `leaves`, which are the arrays, the integers and each `Groups`.
    """

    def __init__(self, name_of: Callable[[Any], str], args: Sequence[Any]) -> None:
        self._name_of, self._args, self._numbers = name_of, args, itertools.count()
        self.leaves: dict[str, Any] = {}
        self.conditions: list[str] = []
        self._builders = [self._walk(value, f"a{place}") for place, value in enumerate(args)]
        self.arrays = [value for value in self.leaves.values() if is_array(value)]
        if not self.arrays or settings.current.get().explains:
            raise Unrecordable
        self.conditions += library(self.arrays[0]).state_conditions(name_of)
        self.conditions.append(f"{name_of(settings)}.threads == {settings.threads}")
        self.conditions.append(f"{name_of(settings)}.all_exact is {settings.all_exact}")
        self.conditions.append(f"current() == {name_of(settings.current.get())}")

    def stand_ins(self, recording: Recording) -> list[Any]:
        recording.variables.update(self.leaves)
        recording.blocks[0].parameters.extend(self.leaves)
        return [build(recording) for build in self._builders]

    def _walk(self, value: Any, source: str) -> Callable[[Recording], Any]:
        """Adds the conditions on a value, and gives what makes its stand-in."""
        kind, name_of = type(value), self._name_of
        if kind in (NoneType, bool, EllipsisType, DType, type) or kind.__name__ == "dtype":
            self.conditions.append(f"{source} is {name_of(value)}")
            return lambda _: value
        name = source if source.isidentifier() else f"b{next(self._numbers)}"
        self.conditions.append(
            f"type({source if name == source else f'{name} := {source}'}) is {name_of(kind)}"
        )
        if (
            isinstance(value, int | np.integer)
            and not isinstance(value, np.timedelta64)
            and -LIMIT < value < LIMIT
        ):
            self.conditions.append(f"{-LIMIT} < {name} < {LIMIT}")
            self.leaves[name] = value
            return lambda recording: recording.input(int(value), name if kind is int else f"int({name})")
        if isinstance(value, str | int | float | complex | np.number | np.dtype):
            # -0.0 equals 0.0, and NaN nothing.
            by_text = isinstance(value, complex | np.inexact) or (
                isinstance(value, float) and not abs(value) > 0
            )
            self.conditions.append(
                f"repr({name}) == {repr(value)!r}" if by_text else f"{name} == {name_of(value)}"
            )
            return lambda _: value
        if is_array(value):
            self.conditions += library(value).conditions(value, name, name_of) or _unrecordable()
            self.leaves[name] = value
            return lambda recording: stand_in(recording, value, name)
        if kind is tuple or kind is getattr(sys.modules.get("torch"), "Size", None):
            self.conditions.append(f"len({name}) == {len(value) if len(value) <= 8 else _unrecordable()}")
            items = [self._walk(each, f"{name}[{place}]") for place, each in enumerate(value)]
            return lambda recording: tuple(build(recording) for build in items)
        if kind is not slice and not is_record(value):
            raise Unrecordable
        fields = ("start", "stop", "step") if kind is slice else fields_of(value)
        parts = [self._walk(getattr(value, each), f"{name}.{each}") for each in fields]
        if not hasattr(kind, "trusted"):
            return lambda recording: kind(*(build(recording) for build in parts))
        self.leaves[name] = value  # it keeps what has been derived from it
        return lambda recording: named(recording, value.trusted(*(build(recording) for build in parts)), name)


def _unrecordable() -> Any:
    raise Unrecordable
