"""What both ways of reducing share: the operands as kernels see them, and the output's first contents."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from keyfold.backends.cpu.codegen.jit import compiled
from keyfold.backends.cpu.codegen.memory import Access
from keyfold.backends.cpu.kernels import finish
from keyfold.backends.cpu.kernels.jobs import Reader, Tables, Variant
from keyfold.backends.cpu.kernels.states import planes_of
from keyfold.backends.cpu.launch.copy import Copy
from keyfold.backends.cpu.launch.job import (
    ARG,
    BASE,
    OUT,
    SRC,
    WEIGHTS,
    Rules,
    access,
    job_template,
    reader,
    strided,
)
from keyfold.backends.cpu.plan import Request, copy_lanes, is_elementwise
from keyfold.core.layout import Form, Operand


class Spec(NamedTuple):
    """All that a reduction's kernels depend on."""

    form: Form
    request: Request
    indices: tuple[tuple[Operand, Rules], ...]  # the digits of the key
    gather: tuple[Operand, Rules] | None = None
    gather_is_sorted: bool = False
    counts: bool = False  # there is no source: every term is 1


def readers_of(spec: Spec, elementwise: bool = False) -> list[Reader]:
    roles = ["first", *["digit"] * (len(spec.indices) - 1)]
    readers = [reader(*index, elementwise, role) for index, role in zip(spec.indices, roles, strict=True)]
    return [*readers, reader(*spec.gather, role="guard")] if spec.gather else readers


def terms_variant(spec: Spec, lanes: int, width: int, counter: Any) -> Variant:
    """The variant of a kernel that adds terms."""
    form, request = spec.form, spec.request
    return Variant(
        request.reduce,
        request.term,
        lanes,
        ragged=width % lanes != 0,
        counter=counter,
        omits_nan=request.omits_nan,
        with_position=request.with_position,
        src=None if spec.counts else access(form.src),
        weights=form.weights and access(form.weights),
        gather_is_sorted=spec.gather_is_sorted,
        gather=spec.gather and Access(spec.gather[0].dtype, "any", spec.gather[0].swapped),
    )


def tables_of(variant: Variant, slots: int, pitch: int) -> Tables:
    # Room for a vector to read past the end; an odd number of lines spreads tables over the cache.
    capacity = (slots + variant.lanes + 80) // 64 * 64
    return Tables(0, capacity * sum(plane.itemsize for plane in planes_of(variant)) | 64, capacity, pitch)


# The addresses, or 0, of the source, the weights, the output, its old values (or one fill) and the positions.
Arrays: TypeAlias = tuple[int, int, int, int, int]


class Output:
    """Where the old values of the outputs come from.

    A kernel that visits every output reads them from the base. For any other, the output is first made a
    copy of the base, and then updated in place.
    """

    def __init__(self, spec: Spec, visits_all: bool, threads: int) -> None:
        form = spec.form
        self._spec, self._copy = spec, None
        self.out, self.base = form.out, form.base or Operand(form.out.dtype, 0, 0, 0, False, 0, 0)
        if not (visits_all or spec.request.in_place):
            self._copy = Copy(self.out, self.base, form.batch, form.size, form.width, threads)
            self.base = form.out

    def along_keys(self) -> None:
        """With one column, let vectors run along the keys instead."""
        self.out, self.base = (each._replace(column=each.entry) for each in (self.out, self.base))

    def writing(self, variant: Variant) -> Variant:
        out, includes_self = access(self.out, written=True), self._spec.request.includes_self
        return variant._replace(out=out, base=access(self.base), includes_self=includes_self)

    def finisher(self, terms: Variant, columns: int | None, hashes: bool = False) -> int:
        """The kernel that writes out the tables of `terms`. Without `columns`, it runs along the keys."""
        elementwise = hashes and is_elementwise(self._spec.form)
        lanes = terms.lanes if hashes else min(copy_lanes(self.out, self.base, columns or 16), 16)
        variant = Variant(
            terms.reduce,
            terms.term,
            lanes,
            ragged=lanes > 1,
            counter=terms.counter,
            with_position=terms.with_position,
            wide=columns is not None,
            hashes=hashes,
            elementwise=elementwise,
        )
        return compiled(finish.finish_table, self.writing(variant))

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

    def start(self, job: "array[int]", arrays: Arrays) -> None:
        job[SRC], job[WEIGHTS], job[OUT], job[BASE], job[ARG] = arrays
        if self._copy:
            self._copy(job[OUT], job[BASE])
            job[BASE] = job[OUT]
