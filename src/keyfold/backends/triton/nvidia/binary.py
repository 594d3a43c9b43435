"""Readies a compiled kernel that keeps tables in shared memory."""

import ast
import re
from typing import Any

from triton.compiler import make_backend

_ADDS = re.compile(r'elementwise_inline_asm "[^"]*shared\.add[^\n]*-> tensor<([\dx]+)x\w+, ([^\n]*?)> loc')


def reserve_shared(binary: Any, extra: int) -> None:
    """Ask for `extra` bytes of shared memory beyond the compiler's own, before the kernel is loaded."""
    refuse_copies(binary.asm["ttgir"])
    binary.metadata = binary.metadata._replace(shared=-(-binary.metadata.shared // 16) * 16 + extra)
    binary.packed_metadata = make_backend(binary.metadata.target).pack_metadata(binary.metadata)


def refuse_copies(ir: str) -> None:
    """A layout that gave an element to two threads would add it twice. No Triton so far picks one here."""
    adds = _ADDS.findall(ir)
    if len(adds) != len(re.findall(r'elementwise_inline_asm "[^"]*shared\.add', ir)):
        raise RuntimeError("keyfold cannot read this version of Triton's IR")
    for shape, name in adds:
        layout = re.search(rf"^{re.escape(name)} = (.*)", ir, re.MULTILINE)
        if layout is None or _has_copies([int(length) for length in shape.split("x")], layout[1]):
            raise RuntimeError(
                f"this version of Triton lays out a tile of {shape} in a way keyfold cannot use"
            )


def _has_copies(shape: list[int], layout: str) -> bool:
    fields = {name: ast.literal_eval(value) for name, value in re.findall(r"(\w+) = (\[[][\d, ]*\])", layout)}
    if "sizePerThread" in fields:
        spans = zip(
            fields["sizePerThread"], fields["threadsPerWarp"], fields["warpsPerCTA"], shape, strict=True
        )
        return any(each * threads * warps > length for each, threads, warps, length in spans)
    return "lane" not in fields or not all(any(basis) for bases in fields.values() for basis in bases)
