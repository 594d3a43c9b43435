"""Sorted scatter-add, and the other operators on whole rows."""

import numpy as np
import pytest
import torch

import keyfold as kf
import reference
from support import array, draw, draw_index


@pytest.mark.parametrize(
    ("width", "dtype", "vectors"),
    [
        (1, "float32", "across"),
        (31, "float32", "across"),
        (32, "float32", "along"),
        (2100, "bfloat16", "along"),
    ],
)
def test_sorted(npu, rng, width, dtype, vectors):
    entries = 3000 if vectors == "across" else 200
    old, value = draw(rng, (41, width), dtype), draw(rng, (entries, width), dtype)
    index = np.sort(draw_index(rng, entries, 41))
    assert f"lie {vectors}" in str(npu.run(kf.explain, kf.scatter_add_with_sorted_, old, value, index))
    npu.check(kf.scatter_add_with_sorted_, old, value, index)
    npu.check(kf.scatter_add_with_sorted, old, value, index)


@pytest.mark.parametrize(("width", "dtype", "entries"), [(3, "float16", 1500), (40, "int32", 200)])
def test_sorted_with_positions(npu, rng, width, dtype, entries):
    old, value = draw(rng, (11, width), dtype), draw(rng, (entries, width), dtype)
    index, pos = np.sort(draw_index(rng, entries, 11, "int32")), rng.permutation(entries).astype(np.int32)
    npu.check(kf.scatter_add_with_sorted_, old, value, index, pos)
    pos[7] = entries
    with pytest.raises(IndexError, match=r"pos\[7\]"):
        npu.run(kf.scatter_add_with_sorted_, old, value, index, pos)


@pytest.mark.parametrize("lengths", [[32, 32, 32], [31, 1, 1, 63], [33, 95], [0, 200, 0, 1], [1] * 70, [1]])
def test_runs_at_the_ends_of_chunks(npu, rng, lengths):
    index = np.repeat(np.arange(len(lengths)), lengths)
    old, value = draw(rng, (len(lengths), 32)), draw(rng, (len(index), 32))
    npu.check(kf.scatter_add_with_sorted_, old, value, index)


def test_a_long_run_keeps_the_promise(npu):
    value = np.full((30_000, 32), 2.0**-25, np.float32)
    value[0] = 1
    npu.check(kf.scatter_add_with_sorted_, np.zeros((2, 32), np.float32), value, np.zeros(30_000, np.int64))


def test_special_values(npu):
    old = np.repeat(array([-0.0, -0.0, 1, 1, 1, 0])[:, None], 32, 1)
    old[5] = np.array(0x7FA00001, np.int32).view(np.float32)  # an untouched output keeps even these bits
    index = np.repeat([0, 1, 2, 3, 4], 40)
    value = np.repeat(array([-0.0, 0, 1, 1, 1]), 40)
    value[[80, 120, 121, 199]] = np.inf, np.inf, -np.inf, np.nan
    npu.check(kf.scatter_add_with_sorted_, old, np.repeat(value[:, None], 32, 1), index)


@pytest.mark.parametrize("place", [1, 1024, 2999])
def test_an_unsorted_index_leaves_the_target_alone(npu, rng, place):
    old, index = draw(rng, (41, 1)), np.full(3000, 5)
    index[place:] = 4
    target = npu.put(old)
    with pytest.raises(ValueError, match=rf"not sorted: sorted_index\[{place}\]"):
        npu.run(kf.scatter_add_with_sorted_, target, draw(rng, (3000, 1)), index)
    reference.check(target, old)


def test_a_sorted_index_with_dropped_entries(npu, rng):
    old, value, index = draw(rng, (11, 32)), draw(rng, (200, 32)), np.sort(draw_index(rng, 200, 11))
    index[[0, 50, 51, 199]] = -1, 2**40, -(2**40), 11
    npu.check(kf.scatter_add_with_sorted_, old, value, index, invalid="skip")
    index[180] = 0
    npu.refuses(ValueError, "not sorted", kf.scatter_add_with_sorted_, old, value, index, invalid="skip")


@pytest.mark.parametrize(
    ("reduce", "include_self", "dtype"),
    [("mean", False, "int64"), ("prod", True, "complex64"), ("amin", True, "int8")],
)
def test_unsorted(npu, rng, reduce, include_self, dtype):
    old, src = draw(rng, (11, 300), dtype, reduce), draw(rng, (100, 300), dtype, reduce)
    npu.check(kf.index_reduce_, old, 0, draw_index(rng, 100, 11), src, reduce, include_self=include_self)


def test_the_last_row_wins(npu, rng):
    old, src = draw(rng, (2, 11, 40)), draw(rng, (2, 100, 40))
    npu.check(kf.scatter_, old, 1, np.broadcast_to(draw_index(rng, (1, 100, 1), 11), src.shape), src)


def test_a_few_rows(npu, rng):
    old, src = draw(rng, (500, 70), "float16"), draw(rng, (40, 70), "float16")
    npu.check(kf.index_add_, old, 0, draw_index(rng, 40, 500), src, alpha=0.3)


def test_groups_and_segments(npu, rng):
    src, index = draw(rng, (450, 37)), draw_index(rng, 450, 300)
    groups = npu.run(kf.group, index, 300)
    reference.check((groups.sorted_index, groups.pos, groups.offsets), reference.group(index, 300))
    reference.check(npu.run(kf.aggregate, src, groups), reference.aggregate(src, index, size=300))
    offsets = np.array([2, 2, 9, 400, 401, 440])
    expected = reference.aggregate(src, reference.index_of_segments(offsets, 450))
    reference.check(npu.run(kf.aggregate, src, npu.run(kf.segments, offsets)), expected)


def test_gather_is_checked_only_for_entries_in_a_group(npu, rng):
    src, gather, offsets = draw(rng, (9, 37)), rng.integers(0, 9, 50), np.array([2, 9, 45])
    expected = reference.aggregate(src, reference.index_of_segments(offsets, 50), gather=gather)
    groups = npu.run(kf.segments, offsets)
    gather[0] = 2**40
    reference.check(npu.run(kf.aggregate, src, groups, gather=gather), expected)
    gather[5] = 9
    with pytest.raises(IndexError, match=r"gather\[5\]"):
        npu.run(kf.aggregate, src, groups, gather=gather)


@pytest.mark.parametrize(("reduce", "width"), [("logsumexp", 40), ("amax", 5)])
def test_fused_messages(npu, rng, reduce, width):
    src, weights = draw(rng, (20, width)), draw(rng, 300)
    src[3, 1:3] = np.nan
    index, gather = draw_index(rng, 300, 12) - 1, rng.integers(-1, 21, 300)
    gather[5] = 2**40
    options = {"size": 10, "fill": 7, "nan": "omit", "return_arg": reduce == "amax", "invalid": "skip"}
    npu.check(kf.aggregate, src, index, reduce, gather=gather, weights=weights, **options)


def test_take(npu, rng):
    index = rng.integers(-1, 11, 100)
    npu.check(kf.take, draw(rng, (11, 37)), index, ignore_index=-1)
    npu.check(kf.take, draw(rng, (11, 37)), index[:1], ignore_index=-1)
    npu.check(kf.take, draw(rng, 11), index, ignore_index=-1)
    npu.check(kf.take, draw(rng, (0, 37)), index, invalid="skip")


def test_gradients_of_messages(npu, rng):
    index, gather, data = draw_index(rng, 50, 7), rng.integers(0, 9, 50), (draw(rng, (9, 150)), draw(rng, 50))
    incoming = draw(rng, (7, 150))
    src, weights = (each.requires_grad_() for each in npu.put(data))
    out = kf.aggregate(src, npu.put(index), size=7, gather=npu.put(gather), weights=weights)
    out.backward(npu.put(incoming))
    reference.check(src.grad, reference.aggregate(incoming, gather, size=9, gather=index, weights=data[1]))
    products = torch.from_numpy(incoming[index].astype(float) * data[0][gather])
    assert ((weights.grad.cpu() - products.sum(1)).abs() <= 1e-5 * products.abs().sum(1)).all()
