"""Checks a compiled kernel that keeps tables in shared memory."""

import ast
import re
import warnings
from typing import Any

from keyfold.core.errors import BadData

_ADDS = re.compile(r'elementwise_inline_asm "[^"]*shared\.add[^\n]*-> tensor<([\dx]+)x\w+, ([^\n]*?)> loc')

is_trusted = True  # until the IR of a kernel has failed to show that its tables are safe


class Replan(BadData):
    """The plan must be made again. As after bad data, nothing is written, and a replay starts afresh."""


def check_tables(binary: Any) -> None:
    global is_trusted
    if not adds_once(binary.asm.get("ttgir")):
        is_trusted = False
        warnings.warn(
            "keyfold cannot check the layouts in Triton's IR, so it keeps its tables in device memory, "
            "which is slower. TRITON_STORE_BINARY_ONLY has this effect.",
            RuntimeWarning,
            stacklevel=1,
        )
        raise Replan


def adds_once(ir: str | None) -> bool:
    """A layout that gave an element to two threads would add it twice. No Triton so far picks one here."""
    if ir is None or len(adds := _ADDS.findall(ir)) != ir.count("red.shared.add"):
        return False
    for shape, name in adds:
        layout = re.search(rf"^{re.escape(name)} = (.*)", ir, re.MULTILINE)
        if layout is None or _has_copies([int(length) for length in shape.split("x")], layout[1]):
            return False
    return True


def _has_copies(shape: list[int], layout: str) -> bool:
    fields = {name: ast.literal_eval(value) for name, value in re.findall(r"(\w+) = (\[[][\d, ]*\])", layout)}
    if {"sizePerThread", "threadsPerWarp", "warpsPerCTA"} <= fields.keys():
        spans = zip(
            fields["sizePerThread"], fields["threadsPerWarp"], fields["warpsPerCTA"], shape, strict=True
        )
        return any(each * threads * warps > length for each, threads, warps, length in spans)
    return "lane" not in fields or not all(any(basis) for bases in fields.values() for basis in bases)
