"""The element types, apart from any array library."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """One element type. There is one instance of each, so compare with `is`."""

    name: str
    kind: str  # as in NumPy: b, u, i, f or c
    itemsize: int
    digits: int  # binary digits that it holds exactly

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name.upper()

    @property
    def inexact(self) -> bool:
        return self.kind in "fc"

    @property
    def real(self) -> "DType":
        """The type of one part of a complex number; any other type is its own."""
        if self.kind != "c":
            return self
        return FLOAT32 if self.itemsize == 8 else FLOAT64

    def holds(self, value: int) -> bool:
        """Whether this integer type, or bool, has the value."""
        return (-(1 << self.digits) if self.kind == "i" else 0) <= value < 1 << self.digits


BOOL = DType("bool", "b", 1, 1)
UINT8 = DType("uint8", "u", 1, 8)
UINT16 = DType("uint16", "u", 2, 16)
UINT32 = DType("uint32", "u", 4, 32)
UINT64 = DType("uint64", "u", 8, 64)
INT8 = DType("int8", "i", 1, 7)
INT16 = DType("int16", "i", 2, 15)
INT32 = DType("int32", "i", 4, 31)
INT64 = DType("int64", "i", 8, 63)
FLOAT16 = DType("float16", "f", 2, 11)
BFLOAT16 = DType("bfloat16", "f", 2, 8)
FLOAT32 = DType("float32", "f", 4, 24)
FLOAT64 = DType("float64", "f", 8, 53)
COMPLEX64 = DType("complex64", "c", 8, 24)
COMPLEX128 = DType("complex128", "c", 16, 53)

BY_NAME = {dtype.name: dtype for dtype in list(globals().values()) if isinstance(dtype, DType)}


def keeps_kind(source: DType, target: DType) -> bool:
    """NumPy's `same_kind` rule: a cast may lose digits, but no sign, fraction or imaginary part."""
    return "buifc".index(source.kind) <= "buifc".index(target.kind)


def is_lossless(source: DType, target: DType) -> bool:
    if source is BFLOAT16 and target is FLOAT16:  # more digits, but less range
        return False
    return keeps_kind(source, target) and source.digits <= target.digits


def common_type(first: DType, second: DType) -> DType | None:
    """The narrowest type that holds the values of both, if there is one."""
    for dtype in (first, second, INT16, INT32, INT64, FLOAT32, FLOAT64, COMPLEX64, COMPLEX128):
        if is_lossless(first, dtype) and is_lossless(second, dtype):
            return dtype
    return None


def integer_like(dtype: DType) -> DType:
    """The signed type that holds its bits."""
    return BY_NAME[f"int{8 * dtype.itemsize}"]


def position_type(*limits: int) -> DType:
    """The type in which keyfold stores keys and positions up to these limits."""
    return INT32 if all(limit < 1 << 31 for limit in limits) else INT64


def number_type(count: int) -> DType:
    """The type in which `group_by` stores the numbers of so many groups."""
    return INT16 if count <= 1 << 15 else position_type(count - 1)
