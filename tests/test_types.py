"""Every type of data and of index. Each pair costs a compiled kernel, so they meet the reductions in turn."""

import numpy as np
import pytest
import torch

import keyfold as kf
import reference
from support import INTEGERS, TYPES, array, draw, draw_index

PAIRS = {
    "bool": ("sum", "mean"),
    "int8": ("amax",),
    "uint8": ("prod", "amin"),
    "int16": ("mean",),
    "uint16": ("sum",),
    "int32": ("prod",),
    "uint32": ("mean",),
    "int64": ("amin",),
    "uint64": ("amax",),
    "float16": ("prod", "amin"),
    "bfloat16": ("mean",),
    "float64": ("amax",),
    "complex64": ("mean",),
    "complex128": ("sum", "prod"),
}


@pytest.mark.parametrize(("dtype", "reduce"), [(dtype, each) for dtype in PAIRS for each in PAIRS[dtype]])
def test_reductions(backend, rng, dtype, reduce):
    old, src = draw(rng, (7, 19), dtype, reduce), draw(rng, (40, 19), dtype, reduce)
    backend.check(kf.index_reduce, old, 0, draw_index(rng, 40, 7), src, reduce, include_self=reduce != "amin")


@pytest.mark.parametrize("dtype", ["bool", "uint16", "bfloat16", "float64", "complex128"])
def test_copies(backend, rng, dtype):
    old, index = draw(rng, 7, dtype), draw_index(rng, 20, 7)
    backend.check(kf.scatter, old, 0, index, draw(rng, 20, dtype))
    backend.check(kf.take, old, index)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_index_types(backend, rng, dtype):
    # The target is longer than a narrow index can say, so a value read with the wrong sign would be in range.
    index = draw_index(rng, 40, min(np.iinfo(dtype).max, 70_000), dtype)
    backend.check(kf.index_add_, draw(rng, 70_000), 0, index, draw(rng, 40))
    index[5] = -1 if np.iinfo(dtype).min else np.iinfo(dtype).max
    backend.check(kf.index_add_, draw(rng, 70_000), 0, index, draw(rng, 40), invalid="skip")


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("bool", "int32"),
        ("uint8", "int64"),
        ("int8", "bfloat16"),
        ("int32", "float64"),
        ("float32", "complex64"),
    ],
)
def test_a_source_that_casts_without_loss(backend, rng, source, target):
    backend.check(
        kf.index_add, draw(rng, (7, 3), target), 0, draw_index(rng, 9, 7), draw(rng, (9, 3), source)
    )


def _survives(source, target):
    """Whether the most demanding values of one type are values of the other."""
    if source == "bool":
        return True
    if source.startswith("complex") and not target.startswith("complex"):
        return False
    if np.dtype(source).kind in "iu":
        values = array([np.iinfo(source).min, np.iinfo(source).max], source)
    else:
        info = torch.finfo(getattr(torch, source))
        values = array([info.max, info.tiny * info.eps, 1 + info.eps], source)
    wide = reference.widen(values)
    with np.errstate(all="ignore"):
        return np.array_equal(reference.widen(wide.real.astype(target)), wide)


@pytest.mark.parametrize("source", TYPES)
def test_a_source_is_accepted_only_if_it_casts_without_loss(source):
    for target in TYPES:
        args = kf.index_add, np.zeros(1, target), 0, [0], np.zeros(1, source)
        if _survives(source, target):
            kf.explain(*args)
        else:
            with pytest.raises(TypeError, match=f"source of type {source} does not cast to {target}"):
                kf.explain(*args)


@pytest.mark.parametrize(
    ("dtype", "number", "stored"),
    [
        ("float32", 0.1, 0.1),
        ("float32", 2**24 + 1, 2**24),
        ("float32", 2**70, 2.0**70),
        ("bfloat16", 259, 260),
        ("float16", 1e5, np.inf),
        ("complex128", 1 + 2j, 1 + 2j),
        ("int64", 2**63 - 1, 2**63 - 1),
        ("int64", -3.0, -3),
        ("uint64", 2**64 - 1, 2**64 - 1),
        ("bool", 1, True),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
def test_python_numbers_take_the_targets_type(backend, dtype, number, stored):
    for src in (number, [number], [number, 0.0]):
        reference.check(backend.run(kf.scatter, np.zeros(1, dtype), 0, [0], src), array([stored], dtype))


@pytest.mark.parametrize(
    ("dtype", "number"),
    [
        ("int32", 0.5),
        ("int32", float("nan")),
        ("int8", 128),
        ("uint8", -1),
        ("int64", 2**63),
        ("int64", 2**70),
        ("bool", 2),
        ("float32", 1j),
    ],
)
def test_python_numbers_must_be_exact_for_an_integer_target(backend, dtype, number):
    with pytest.raises(TypeError, match=f"src = {number} is not a value of {dtype}"):
        backend.run(kf.scatter, np.zeros(2, dtype), 0, [0], number)
    with pytest.raises(TypeError, match=rf"src\[1\] = {number} is not a value of {dtype}"):
        backend.run(kf.scatter, np.zeros(2, dtype), 0, [0, 1], [1, number])
