"""Calls and loops for code that cannot raise. Numba's own take twice the instructions, to pass errors on."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.callconv import BaseCallConv
from numba.core.imputils import lower_builtin
from numba.extending import models, register_model

from keyfold.backends.cpu.codegen.records import WORD

_BOUNDS = ir.ArrayType(WORD, 3)  # start, stop and step
_COUNTER = ir.LiteralStructType([WORD.as_pointer(), _BOUNDS])


class PlainCalls(BaseCallConv):
    """C's calling convention."""

    def get_function_type(self, result: Any, parameters: Any) -> Any:
        value_type = self.context.get_value_type
        return ir.FunctionType(value_type(result), list(map(value_type, parameters)))

    def decorate_function(self, function: Any, *details: Any, **more: Any) -> Any:
        return function

    def init_call_helper(self, builder: Any) -> None:
        pass

    def decode_arguments(self, builder: Any, parameters: Any, function: Any) -> Any:
        return function.args

    def return_value(self, builder: Any, value: Any) -> None:
        wanted = builder.function.ftype.return_type  # a truth comes as a byte
        builder.ret(value if value.type == wanted else builder.trunc(value, wanted))


class _Counter(types.SimpleIteratorType):
    pass


class _Range(types.SimpleIterableType):
    """As `range`, for a step over 0."""


_COUNTING = _Counter("counter", types.int64)
RANGE = _Range("ascending range", _COUNTING)
register_model(_Range)(lambda manager, kind: models.PrimitiveModel(manager, kind, _BOUNDS))
register_model(_Counter)(lambda manager, kind: models.PrimitiveModel(manager, kind, _COUNTER))


def new_range(context: Any, builder: Any, signature: Any, given: Any) -> Any:
    bounds = [WORD(0), *given] if len(given) == 1 else given
    return cgutils.pack_array(builder, [*bounds, WORD(1)][:3])


@lower_builtin("getiter", _Range)
def _start(context: Any, builder: Any, signature: Any, given: Any) -> Any:
    following = cgutils.alloca_once_value(builder, builder.extract_value(given[0], 0))
    return cgutils.make_anonymous_struct(builder, [following, given[0]])


@lower_builtin("iternext", _Counter)
def _advance(context: Any, builder: Any, signature: Any, given: Any) -> Any:
    following, stop, step = (builder.extract_value(given[0], place) for place in (0, [1, 1], [1, 2]))
    value = builder.load(following)
    builder.store(builder.add(value, step, flags=["nsw"]), following)
    return cgutils.make_anonymous_struct(builder, [value, builder.icmp_signed("<", value, stop)])
