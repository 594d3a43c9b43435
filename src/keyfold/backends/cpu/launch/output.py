"""What both ways of reducing share: the operands as kernels see them, and the output's first contents."""

from typing import Any, NamedTuple

from keyfold.backends.cpu.codegen.jit import compiled
from keyfold.backends.cpu.codegen.memory import Access
from keyfold.backends.cpu.kernels import finish
from keyfold.backends.cpu.kernels.emitter import planes_of
from keyfold.backends.cpu.kernels.jobs import Job, Tables, Variant
from keyfold.backends.cpu.launch.job import Run, access, strided
from keyfold.backends.cpu.launch.take import copy
from keyfold.backends.cpu.plan import copy_lanes
from keyfold.core.spec import Buffers, Operand, Spec


class Addresses(NamedTuple):
    out: int
    src: int
    base: int  # of the old values, or of one fill
    weights: int
    arg: int
    gather: int


def addresses_of(call: Run, spec: Spec, buffers: Buffers) -> Addresses:
    arrays = (getattr(buffers, name) for name in Addresses._fields)
    found = Addresses(*(0 if array is None else buffers.lib.address(array) for array in arrays))
    if spec.base:
        return found
    real, imaginary = spec.fill  # the parts of a complex64 share a word
    words = [real & 0xFFFFFFFF | imaginary << 32] if spec.out.dtype.name == "complex64" else [real, imaginary]
    return found._replace(base=call.constants(words))


def terms_variant(spec: Spec, lanes: int, ragged: bool, counter: Any) -> Variant:
    """The variant of a kernel that adds terms."""
    return Variant(
        spec.reduce,
        spec.term,
        lanes,
        ragged,
        counter=counter,
        omits_nan=spec.omit_nan,
        with_position=spec.return_arg,
        exact=spec.exact,
        formula=spec.formula,
        src=spec.src and access(spec.src),
        weights=spec.weights and access(spec.weights),
        gather=spec.gather and Access(spec.gather.operand.dtype, "any", spec.gather.operand.swapped),
    )


def tables_of(variant: Variant, slots: int, pitch: int) -> Tables:
    # Room for a vector to read past the end; an odd number of lines spreads tables over the cache.
    capacity = slots + (variant.lanes + 80) & -64
    return Tables(0, capacity * sum(plane.itemsize for plane in planes_of(variant)) | 64, capacity, pitch)


class Output:
    """Where the old values of the outputs come from.

    A kernel that visits every output reads them from the base. For any other, the output is first made a
    copy of the base, and then updated in place.
    """

    def __init__(self, call: Run, spec: Spec, at: Addresses, visits_all: bool) -> None:
        self._spec, self._at, self._rehearses = spec, at, call.rehearses
        self.out, self.base = spec.out, spec.base or Operand(spec.out.dtype)
        shape = spec.batch, spec.size, spec.width
        if spec.formula and not visits_all:
            copy(call, self.out, at.out, Operand(spec.out.dtype), call.constants([0, 0]), shape)
        elif not (visits_all or spec.in_place):
            if not spec.zeroed:
                copy(call, self.out, at.out, self.base, at.base, shape)
            self.base, self._at = spec.out, at._replace(base=at.out)

    def along_keys(self) -> None:
        """With one column, let vectors run along the keys instead."""
        self.out, self.base = (each._replace(column=each.entry) for each in (self.out, self.base))

    def writing(self, variant: Variant) -> Variant:
        out = access(self.out, written=True)
        return variant._replace(
            out=out,
            base=access(self.base),
            includes_self=self._spec.include_self,
            ddof=self._spec.ddof,
            formula=self._spec.formula,
            rehearses=self._rehearses,
        )

    def finisher(self, terms: Variant, columns: int | None, hashes: bool = False) -> int:
        """The kernel that writes out the tables of `terms`. Without `columns`, it runs along the keys."""
        lanes = terms.lanes if hashes else min(copy_lanes(self.out, self.base, columns or 16), 16)
        variant = terms.of_states._replace(
            lanes=lanes,
            ragged=lanes > 1,
            wide=columns is not None,
            hashes=hashes,
            elementwise=hashes and self._spec.is_elementwise,
        )
        return compiled(finish.finish_table, self.writing(variant))

    def job(self, **fields: Any) -> Job:
        spec, at = self._spec, self._at
        return Job(
            batch=spec.batch,
            entries=spec.entries,
            width=spec.width,
            size=spec.size,
            rows=spec.rows,
            out=strided(self.out, at.out),
            base=strided(self.base, at.base),
            src=strided(spec.src, at.src),
            weights=strided(spec.weights, at.weights),
            arg=at.arg,
            **fields,
        )
