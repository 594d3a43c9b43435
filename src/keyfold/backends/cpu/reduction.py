"""What both ways of reducing share: the operands as kernels see them, and the output's first contents."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from keyfold.arrays import Array, Library
from keyfold.backends.cpu.codegen.jit import compiled
from keyfold.backends.cpu.codegen.memory import Access
from keyfold.backends.cpu.kernels import finish
from keyfold.backends.cpu.kernels.jobs import Folding, Reader, Tables
from keyfold.backends.cpu.kernels.states import planes_of
from keyfold.backends.cpu.launch import BASE, Rules, access, job_template, reader, strided
from keyfold.backends.cpu.plan import Request, is_elementwise, lanes_for
from keyfold.form import Form, Operand


class Spec(NamedTuple):
    """All that a reduction's kernels depend on."""

    form: Form
    request: Request
    indices: tuple[tuple[Operand, Rules], ...]  # the digits of the key
    gather: tuple[Operand, Rules] | None = None
    fill: complex | None = None  # of a fresh output
    counts: bool = False  # there is no source: every term is 1


def readers_of(spec: Spec, elementwise: bool = False) -> list[Reader]:
    roles = ["first", *["digit"] * (len(spec.indices) - 1)]
    readers = [reader(*index, elementwise, role) for index, role in zip(spec.indices, roles, strict=True)]
    return [*readers, reader(*spec.gather, role="guard")] if spec.gather else readers


def terms_folding(spec: Spec, lanes: int, width: int, counter: Any) -> Folding:
    """The variant of a kernel that adds terms."""
    form, request = spec.form, spec.request
    return Folding(
        request.reduce,
        request.term,
        lanes,
        ragged=width % lanes != 0,
        counter=counter,
        omits_nan=request.omits_nan,
        with_position=request.with_position,
        src=None if spec.counts else access(form.src),
        weights=form.weights and access(form.weights),
        gather=spec.gather and Access(spec.gather[0].dtype, "any", spec.gather[0].swapped),
    )


def tables_of(folding: Folding, slots: int, pitch: int) -> Tables:
    # Room for a vector to read past the end, and an odd number of lines, so that tables spread over the cache.
    capacity = (slots + folding.lanes + 80) // 64 * 64
    return Tables(0, capacity * sum(plane.itemsize for plane in planes_of(folding)) | 64, capacity, pitch)


class Output:
    """Where the old values of the outputs come from.

    A kernel that visits every output reads them from the base, which for a fresh output is its fill.
    For any other, the output is first made a copy of the base and then updated in place.
    """

    def __init__(self, spec: Spec, visits_all: bool) -> None:
        form = spec.form
        self._spec, self.out = spec, form.out
        self.in_place = spec.request.in_place or not visits_all
        self._copies = self.in_place and not spec.request.in_place
        fill = Operand(form.out.dtype, 0, 0, 0, False, 0, 0)
        self.base = form.out if self.in_place else form.base or fill
        self._fills: dict[Library, Array] = {}

    def along_keys(self) -> None:
        """With one column, let vectors run along the keys instead."""
        self.out, self.base = (each._replace(column=each.entry) for each in (self.out, self.base))

    def writing(self, folding: Folding) -> Folding:
        out = access(self.out)
        out = out._replace(step="any") if out.step == "repeat" else out
        includes_self = self._spec.request.includes_self
        return folding._replace(out=out, base=access(self.base), includes_self=includes_self)

    def finisher(self, terms: Folding, columns: int | None, hashes: bool = False) -> int:
        """The kernel that writes out the tables of `terms`, whose rows have `columns`, or run along the keys."""
        form = self._spec.form
        elementwise = hashes and is_elementwise(form)
        lanes = terms.lanes if hashes else lanes_for(form, columns or 16, 16)
        folding = Folding(
            terms.reduce, terms.term, lanes, lanes > 1, terms.counter, False, terms.with_position
        )
        folding = folding._replace(wide=columns is not None, hashes=hashes, elementwise=elementwise)
        return compiled(finish.finish_tile, self.writing(folding)).address

    def template(self, readers: Sequence[Reader], **fields: Any) -> "array[int]":
        form = self._spec.form
        return job_template(
            readers,
            batch=form.batch,
            entries=form.entries,
            width=form.width,
            size=form.size,
            rows=form.rows,
            out=strided(self.out),
            base=strided(self.base),
            src=strided(form.src),
            weights=strided(form.weights),
            **fields,
        )

    def start(self, job: "array[int]", lib: Library, out: Array, out_address: int, base: Array) -> None:
        if self._spec.fill is not None:
            base = self._fills.get(lib)
            if base is None:  # of two threads that get here, one's fill stays, and both use it
                base = self._fills.setdefault(lib, lib.full(out, (), self._spec.fill, self.out.dtype))
        job[BASE] = out_address if self.in_place else lib.address(base)
        if self._copies:
            out[...] = base
