# mypy: allow-untyped-defs
"""Single elements of vectors on chip."""

import triton.language as tl

from keyfold.backends.triton.kernels.jit import device_function


@device_function
def span(start, LENGTH: tl.constexpr):
    """`LENGTH` places from `start`. One place is a scalar, which keeps its kernel off the vector unit."""
    return start if LENGTH == 1 else start + tl.arange(0, LENGTH)


@device_function
def elements_at(vectors, at):
    found = ()
    for part in tl.static_range(len(vectors)):
        found += (tl.extra.cann.extension.get_element(vectors[part], (at,)),)
    return found


@device_function
def with_element(vector, at, value):
    """The compiler does this in place, as one scalar store."""
    return tl.extra.cann.extension.insert_slice(vector, tl.full((1,), value, vector.dtype), (at,), (1,), (1,))
