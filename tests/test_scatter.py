"""What the scatter family, the index family and `scatter_add_with_sorted` compute, for any shape."""

import numpy as np
import pytest
import torch

import keyfold as kf
import reference
from support import array, draw, draw_index


@pytest.mark.parametrize(
    ("reduce", "with_self", "without_self"),
    [
        ("sum", [5, 2, 11], [4, 2, 8]),
        ("prod", [3, 2, 36], [3, 2, 12]),
        ("mean", [5 / 3, 2, 11 / 3], [2, 2, 4]),
        ("amin", [1, 2, 2], [1, 2, 2]),
        ("amax", [3, 2, 6], [3, 2, 6]),
    ],
)
def test_worked_example(backend, reduce, with_self, without_self):
    args = array([1, 2, 3]), 0, np.array([0, 2, 0, 2]), array([1, 2, 3, 6]), reduce
    for function in (kf.scatter_reduce, kf.scatter_reduce_, kf.index_reduce, kf.index_reduce_):
        assert backend.run(function, *args).tolist() == pytest.approx(with_self)
        assert backend.run(function, *args, include_self=False).tolist() == pytest.approx(without_self)


@pytest.mark.parametrize("dim", [0, 1, 2, -1, -3])
def test_every_axis(backend, rng, dim):
    old, shape = draw(rng, (3, 4, 5)), [3, 4, 5]
    shape[dim] = 9
    src = draw(rng, shape)
    for function in (kf.scatter, kf.scatter_, kf.scatter_add, kf.scatter_add_):
        backend.check(function, old, dim, draw_index(rng, shape, old.shape[dim]), src)
    for function in (kf.index_add, kf.index_add_):
        backend.check(function, old, dim, draw_index(rng, 9, old.shape[dim]), src)


@pytest.mark.parametrize("function", [kf.scatter, kf.scatter_add_])
@pytest.mark.parametrize("shape", [(2, 7, 3), (3, 2, 5), (1, 1, 1)])
def test_an_index_smaller_than_src_and_input(backend, rng, function, shape):
    backend.check(function, draw(rng, (3, 4, 5)), 1, draw_index(rng, shape, 4), draw(rng, (4, 8, 6)))


def test_lanes_that_do_not_merge(backend, rng):
    old, src = draw(rng, (3, 3, 4, 3, 3)), draw(rng, (4, 4, 6, 4, 4))
    for function in (kf.scatter_add, kf.scatter_add_):
        backend.check(function, old, 2, draw_index(rng, (2, 2, 5, 2, 2), 4), src)


def test_a_new_result_is_not_the_input(backend):
    old = backend.put(array([1, 2]))
    for function in (kf.scatter, kf.scatter_add, kf.index_add):
        function(old, 0, [], [])[0] = 9
    kf.scatter_add_with_sorted(old, [], [])[0] = 9
    assert old.tolist() == [1, 2]


@pytest.mark.parametrize("function", [kf.scatter, kf.scatter_add_, kf.index_add, kf.index_add_])
@pytest.mark.parametrize("dim", [0, -1])
def test_zero_dimensional_arrays(backend, function, dim):
    backend.check(function, array(1), dim, np.array(0), array(2))
    backend.check(function, array(1), dim, np.array([0, 0]), array([2, 3]))
    backend.check(function, array([1, 2]), dim, np.array(1), array(2))


@pytest.mark.parametrize("reduce", ["sum", "mean"])
@pytest.mark.parametrize(("old", "src"), [((3, 2), (0, 2)), ((0, 2), (0, 2)), ((3, 0), (4, 0))])
def test_empty_arrays(backend, rng, reduce, old, src):
    old, src = draw(rng, old), draw(rng, src)
    for function in (kf.scatter_reduce, kf.scatter_reduce_):
        backend.check(function, old, 0, np.zeros(src.shape, int), src, reduce, include_self=False)
    for function in (kf.index_reduce, kf.index_reduce_):
        backend.check(function, old, 0, np.zeros(len(src), int), src, reduce, include_self=False)


def test_an_empty_index_of_any_shape_changes_nothing(backend, rng):
    backend.check(kf.scatter_add, draw(rng, (3, 2)), 1, np.zeros((5, 0, 7), int), draw(rng, 4))
    backend.check(kf.scatter, array(3), 0, np.zeros(0, int), 1)


def test_lists_and_scalars(backend):
    old = array([[1, 2], [3, 4]])
    backend.check(kf.scatter_add, old, 0, [[1, 0], [1, 1]], [[0.1, 2], [3, 4]])
    backend.check(kf.scatter_, old, 1, [[1], [0]], 0.1)
    backend.check(kf.index_add, old, 0, (1, 1), True)
    backend.check(kf.index_add, old, np.int8(1), range(2), np.float64(0.1))
    backend.check(kf.scatter_add_with_sorted_, old, 2, [0, 0, 1])
    reference.check(backend.run(kf.index_add, old, 0, [], []), old)


def test_lists_alone_give_an_ndarray():
    result = kf.scatter_add([1.0, 2.0], 0, [1, 1], [3, 4])
    assert type(result) is np.ndarray
    reference.check(result, np.array([1.0, 9.0]))


def test_the_target_picks_the_library():
    src, index = array([1, 2, 3]), np.array([0, 1, 1])
    src.flags.writeable = False
    result = kf.index_add(torch.zeros(2), 0, index.astype(">i4"), src[::-1])
    assert type(result) is torch.Tensor and result.tolist() == [3, 3]
    result = kf.index_add(array([0, 0]), 0, torch.tensor(index), torch.tensor(src))
    assert type(result) is np.ndarray and result.tolist() == [1, 5]
    assert type(kf.index_add([0.0, 0.0], 0, index, torch.tensor(src))) is torch.Tensor
    assert type(kf.aggregate(torch.tensor(src), index)) is torch.Tensor
    assert type(kf.aggregate(src, torch.tensor(index))) is np.ndarray
    assert type(kf.aggregate([1, 2, 3], torch.tensor(index))) is torch.Tensor


def test_a_conjugate_view_is_read_as_its_values():
    src = torch.tensor([1j, 2j]).conj()
    assert kf.index_add(src, 0, [0, 0], src).tolist() == [-4j, -2j]
    assert kf.index_add(np.zeros(1, np.complex64), 0, [0, 0], src).tolist() == [-3j]
    assert kf.aggregate(src.imag, [0, 0]).tolist() == [-3]


def test_subclasses_are_written_through(tmp_path):
    mapped = np.memmap(tmp_path / "table", np.float32, "w+", shape=3)
    assert kf.index_add_(mapped, 0, [2, 2], 1) is mapped
    assert mapped.tolist() == [0, 0, 2]
    parameter = torch.nn.Parameter(torch.zeros(3))
    with torch.no_grad():
        assert kf.index_add_(parameter, 0, [2, 2], 1) is parameter
    assert parameter.tolist() == [0, 0, 2]


@pytest.mark.parametrize(
    ("dtype", "alpha"),
    [("float32", -0.1), ("float32", 0), ("bfloat16", 0.1), ("int32", -3), ("complex64", 2 - 1j)],
)
def test_alpha(backend, rng, dtype, alpha):
    old, src = draw(rng, (5, 3), dtype), draw(rng, (20, 3), dtype)
    backend.check(kf.index_add, old, 0, draw_index(rng, 20, 5), src, alpha=alpha)


def test_skip_drops_entries_and_does_not_count_them(backend, rng):
    old, src = draw(rng, (5, 3)), draw(rng, (30, 3))
    index = rng.choice([-(2**63), -6, -1, 0, 2, 4, 5, 2**32, 2**32 + 1, 2**63 - 1], (30, 3))
    backend.check(kf.scatter, old, 0, index, src, invalid="skip")
    backend.check(kf.scatter_reduce_, old, 0, index, src, "mean", include_self=False, invalid="skip")
    backend.check(kf.index_reduce, old, 0, index[:, 0].copy(), src, "mean", invalid="skip")
    backend.check(kf.index_add_, old[:0], 0, index[:, 0].copy(), src, invalid="skip")


def test_assert_passes_a_good_index(backend, rng):
    backend.check(kf.index_add_, draw(rng, 5), 0, draw_index(rng, 30, 5), draw(rng, 30), invalid="assert")


@pytest.mark.parametrize("row", [(), (3,), (2, 20)])
@pytest.mark.parametrize("shape", [(), (12,), (3, 4), (2, 0)])
def test_sorted_index_of_any_rank(backend, rng, shape, row):
    index = np.sort(draw_index(rng, shape, 6), axis=None).reshape(shape)
    old, value = draw(rng, (6, *row)), draw(rng, (*shape, *row))
    backend.check(kf.scatter_add_with_sorted, old, value, index)
    backend.check(kf.scatter_add_with_sorted_, old, value.reshape(index.size, *row), index)
    backend.check(kf.scatter_add_with_sorted, old, value, index, rng.permutation(index.size).reshape(shape))


def test_pos_may_repeat_and_leave_out_rows(backend, rng):
    index = np.sort(draw_index(rng, 30, 6))
    backend.check(
        kf.scatter_add_with_sorted, draw(rng, (6, 3)), draw(rng, (4, 3)), index, rng.integers(1, 4, 30)
    )


def test_skip_drops_padding_of_sorted_index_and_pos(backend, rng):
    index, pos = np.array([-1, 0, 0, 2, 2, 7, -1, -1]), np.array([0, 1, -1, 9, 3, 2, 1, 0])
    backend.check(
        kf.scatter_add_with_sorted_, draw(rng, (3, 3)), draw(rng, (4, 3)), index, pos, invalid="skip"
    )


WRITES = {
    "scatter_": lambda target: kf.scatter_(target, 0, [[1, 1, 1]], 1),
    "scatter_add_ on a part": lambda target: kf.scatter_add_(target, 0, [[1]], 1),
    "scatter_reduce_": lambda target: kf.scatter_reduce_(target, 0, [[1, 1, 1]], 1, "amax"),
    "index_add_ on a view": lambda target: kf.index_add_(target[1], 0, [1], 1),
    "index_add_ on a 0-d view": lambda target: kf.index_add_(target[1, 1, ...], 0, [0], 1),
    "index_reduce_": lambda target: kf.index_reduce_(target, 0, [1], 1, "mean"),
    "scatter_add_with_sorted_": lambda target: kf.scatter_add_with_sorted_(target, 1, [1]),
    "at": lambda target: kf.at(target, ([1], [1]), 1),
    "at on a view": lambda target: kf.at(target[:, :2], ([1], [1]), 1),
    "bincount": lambda target: kf.bincount([1], out=target[0]),
}


@pytest.mark.parametrize("write", WRITES)
def test_every_write_bumps_the_version_counter(backend, write):
    target = backend.put(np.zeros((3, 3), np.float32))
    before = getattr(target, "_version", None)
    WRITES[write](target)
    assert target.any()
    assert before is None or target._version > before


def test_reading_bumps_no_version_counter():
    old, index, src = torch.zeros(3), torch.tensor([1, 1]), torch.ones(2)
    kf.index_add(old, 0, index, src)
    kf.scatter_add(old, 0, index, src)
    assert (old._version, index._version, src._version) == (0, 0, 0)
