"""What is composed of problems and PyTorch's operators runs on the chip, or is a clear `TypeError`."""

from functools import partial

import numpy as np
import pytest
import torch

import keyfold as kf
import reference
from keyfold import backends
from support import TORCH_CPU, array, draw, draw_index

NO_FLOAT64 = "no arithmetic for (float64|complex128)"


def _same_bits(npu, function, *args, **options):
    """As the CPU's kernels give, to which NumPy's arrays go."""
    expected = function(args[0].copy(), *args[1:], exact=True, **options)
    reference.check(npu.run(function, *args, exact=True, **options), expected)


def _wide(rng, shape, dtype="float32"):
    """Terms that an ordinary sum would round."""
    return (draw(rng, shape) * 2.0 ** rng.integers(-12, 12, shape)).astype(dtype)


@pytest.mark.parametrize(
    ("reduce", "dtype"), [("sum", "float32"), ("mean", "bfloat16"), ("sum", "complex64")]
)
def test_exact_sums(npu, rng, reduce, dtype):
    src, index = _wide(rng, (60, 2), dtype), draw_index(rng, 60, 7)
    src[:3, 0] = np.inf, np.nan, 2.0**40
    _same_bits(npu, kf.aggregate, src, index, reduce, size=7)


def test_exact_sums_of_other_forms(npu, rng):
    old, src, weights = _wide(rng, (200, 2)), _wide(rng, (60, 2)), _wide(rng, 60)
    index = draw_index(rng, 60, 7)
    _same_bits(npu, kf.aggregate, src, index, size=7, weights=weights)
    _same_bits(npu, kf.index_add_, old, 0, index, src)
    _same_bits(npu, kf.scatter_add, old[:7], 0, draw_index(rng, (60, 2), 7), src)
    _same_bits(npu, kf.bincount, index, weights, length=7, dtype=np.dtype("float32"))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, index: kf.aggregate(x, index, dtype="float64", exact=True),
        lambda x, index: kf.aggregate(x * 1j, index, weights=x, exact=True),
        lambda x, index: kf.bincount(index, x, dtype="float64", exact=True),
        lambda x, index: kf.bincount(index, index, exact=True),
        lambda x, index: kf.aggregate(index, index, "median", dtype="float64"),
        lambda x, index: kf.Accumulator(2, dtype="float64").add(x, index),
        lambda x, index: kf.Accumulator(2, dtype="float64", exact=True).add(x, index),
    ],
)
def test_what_needs_float64_is_refused(npu, call):
    with pytest.raises(TypeError, match=NO_FLOAT64):
        npu.run(call, array([1, 2, 3]), np.array([0, 1, 1]))


@pytest.mark.parametrize(
    ("reduce", "dtype", "exact"),
    [
        ("sum", "float16", False),
        ("mean", "float32", False),
        ("mean", "float32", True),
        ("mean", "int64", False),
        ("prod", "float32", False),
        ("amax", "float32", False),
        ("logsumexp", "float32", False),
    ],
)
def test_an_accumulator(npu, rng, reduce, dtype, exact):
    src, index = draw(rng, (63, 2), dtype, reduce), draw_index(rng, 63, 30)
    total, other = (kf.Accumulator(30, reduce, exact=exact, fill=0, dtype=dtype) for _ in range(2))
    for each, batch in (total, np.s_[:30]), (other, np.s_[30:60]), (total, np.s_[60:]):  # the last is sparse
        npu.run(each.add, src[batch], index[batch])
    total.merge(other)
    twin = partial(kf.aggregate, exact=True) if exact else reference.aggregate
    reference.check(total.result(), twin(src, index, reduce, size=30, fill=0, dtype=src.dtype))


def _gradients(put, function, *arrays):
    tensors = [each.requires_grad_() if each.is_floating_point() else each for each in put(arrays)]
    out = function(*tensors)
    (out * torch.arange(1.0, 3.0, device=out.device)).sum().backward()
    return [out.detach().cpu(), *(each.grad.cpu() for each in tensors if each.grad is not None)]


def _same_gradients(npu, function, *arrays):
    with backends.force("cpu"):
        expected = _gradients(TORCH_CPU.put, function, *arrays)
    torch.testing.assert_close(_gradients(npu.put, function, *arrays), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, index: kf.softmax(x, index, size=7),
        lambda x, w, index: kf.aggregate(x, index, "prod", size=7),
        lambda x, w, index: kf.aggregate(x, index, "amax", size=7, gather=index.flip(0), fill=0),
        lambda x, w, index: kf.aggregate(x, index, size=7, gather=index.flip(0), weights=w, exact=True),
        lambda x, w, index: kf.aggregate(x, index, "std", size=7, fill=0),
        lambda x, w, index: kf.cumsum(x, index),
    ],
    ids=["softmax", "prod", "gathered amax", "exact", "std", "cumsum"],
)
def test_gradients(npu, rng, function):
    _same_gradients(
        npu, function, draw(rng, (40, 2), "float32", "prod"), draw(rng, 40), draw_index(rng, 40, 7)
    )


@pytest.mark.parametrize(("reduce", "dim"), [("sum", 0), ("sum", 1), ("amax", 0), ("replace", 0)])
def test_gradients_by_an_index_for_each_element(npu, rng, reduce, dim):
    def function(old, index, src, factors):
        call = kf.scatter if reduce == "replace" else partial(kf.scatter_reduce, reduce=reduce)
        return call(old, dim, index, src) * factors

    shape = (5, 3, 2) if dim == 0 else (9, 5, 2)
    arrays = draw(rng, shape), draw_index(rng, (9, 3, 2), 5), draw(rng, (9, 3, 2)), draw(rng, shape)
    _same_gradients(npu, function, *arrays)


def test_group_by(npu, rng):
    keys, src = (
        (rng.integers(-3, 3, 60) << 40, array(rng.choice([np.nan, -0.0, 0, 1.5], 60))),
        draw(rng, (60, 2)),
    )
    groups, expected = npu.run(kf.group_by, *keys), kf.group_by(*keys)
    reference.check((*groups.keys, groups.offsets), (*expected.keys, expected.offsets))
    torch.testing.assert_close(
        npu.run(kf.aggregate, src, groups).cpu(), torch.from_numpy(kf.aggregate(src, expected))
    )


@pytest.mark.parametrize("reduce", ["count", "var", "std", "first", "last", "median", "quantile"])
@pytest.mark.parametrize("nan", ["propagate", "omit"])
def test_statistics(npu, rng, reduce, nan):
    src, index = draw(rng, (60, 2)) + 100, draw_index(rng, 60, 7)
    src[3, 0] = np.nan
    options = {"size": 7, "nan": nan} | ({"q": 0.3} if reduce == "quantile" else {})
    expected = torch.from_numpy(kf.aggregate(src, index, reduce, **options))
    torch.testing.assert_close(
        npu.run(kf.aggregate, src, index, reduce, **options).cpu(), expected, equal_nan=True
    )


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_running_sums(npu, rng, dtype):
    src, index = draw(rng, (60, 2), dtype), draw_index(rng, 60, 7)
    torch.testing.assert_close(npu.run(kf.cumsum, src, index).cpu(), torch.from_numpy(kf.cumsum(src, index)))


def test_an_accumulator_of_variances(npu, rng):
    src, index, total = draw(rng, (60, 2)), draw_index(rng, 60, 7), kf.Accumulator(7, "var")
    for batch in np.s_[:30], np.s_[30:]:
        npu.run(total.add, src[batch], index[batch])
    expected = torch.from_numpy(kf.aggregate(src, index, "var", size=7))
    torch.testing.assert_close(total.result().cpu(), expected, equal_nan=True)


def test_offsets_are_asserted_by_a_kernel(npu):
    assert npu.run(kf.segments, np.array([0, 2, 3]), invalid="assert").size == 2
    npu.refuses(ValueError, "ascend", kf.segments, np.array([0, 3, 2]), invalid="assert")
