"""A `Groups` means what its index means, wherever an index goes."""

import copy
import pickle

import numpy as np
import pytest
import torch

import keyfold as kf
import reference
from support import array, draw, draw_index


def _shown(groups):
    return groups.sorted_index, groups.pos, groups.offsets


def test_what_it_shows(backend):
    groups = backend.run(kf.group, np.array([2, 0, 2, 0], np.uint8), 4)
    assert [each.tolist() for each in _shown(groups)] == [[0, 0, 2, 2], [1, 3, 0, 2], [0, 2, 2, 4, 4]]
    assert all(backend.owns(each) for each in _shown(groups))
    assert (groups.size, repr(groups)) == (4, "Groups(size=4, entries=4)")


@pytest.mark.parametrize(("entries", "size"), [(0, 0), (0, 3), (1, 1), (700, 1), (700, 300), (700, 70_000)])
def test_the_sort_is_stable(forced, rng, entries, size):
    index = draw_index(rng, entries, max(size, 1))
    reference.check(_shown(forced.run(kf.group, index, size)), reference.group(index, size))


@pytest.mark.parametrize(
    "options", [{"invalid": "skip"}, {"invalid": "skip", "size": 3}, {"ignore_index": -1}]
)
def test_dropped_entries_are_absent(backend, options):
    index = np.array([4, -1, 0, 2, -1, 0])
    reference.check(_shown(backend.run(kf.group, index, **options)), reference.group(index, **options))


def test_what_segments_show(backend):
    groups = backend.run(kf.segments, np.array([1, 3, 3, 4], np.int32))
    assert [each.tolist() for each in _shown(groups)] == [[0, 0, 2], [1, 2, 3], [0, 2, 2, 3]]
    nothing = backend.run(kf.segments, np.array([0]))
    assert [each.tolist() for each in _shown(nothing)] == [[], [], [0]]
    assert backend.run(kf.aggregate, array([1, 2]), nothing).shape == (0,)


def test_segments_far_from_zero(backend):
    start = 2**50  # no array of this length can be made
    groups = backend.run(kf.segments, start + np.array([0, 0, 2]))
    assert [each.tolist() for each in _shown(groups)] == [[1, 1], [start, start + 1], [0, 0, 2]]


@pytest.mark.parametrize("make", [kf.group, kf.group_by, kf.segments])
def test_it_is_immutable_and_owns_its_arrays(backend, make):
    given = backend.put(np.array([0, 1, 1, 4]))
    groups = make(given)
    before = [each.tolist() for each in _shown(groups)]
    given[1:] = 0
    for each in _shown(groups):
        if backend.device:
            each.zero_()
        else:
            with pytest.raises(ValueError, match="WRITEABLE"):
                each.flags.writeable = True
    for name in ("size", "pos", "offsets", "sorted_index", "other"):
        with pytest.raises(AttributeError):
            setattr(groups, name, 0)
    assert [each.tolist() for each in _shown(groups)] == before


@pytest.mark.parametrize("make", [kf.group, kf.group_by, kf.segments])
def test_it_can_be_pickled_and_copied(backend, make):
    groups = backend.run(make, np.array([0, 1, 1, 4]))
    for twin in (pickle.loads(pickle.dumps(groups)), copy.deepcopy(groups)):
        reference.check(_shown(twin), _shown(groups))


def _uses(rng):
    """Calls with a place for an index of 12 entries into 5 groups."""
    old, src, flat = draw(rng, (7, 3)), draw(rng, (12, 3)), draw(rng, 12)
    other = rng.integers(0, 7, 12)
    return {
        "scatter": lambda index: (kf.scatter, (flat[:7], 0, index, flat), {}),
        "scatter_reduce_": lambda index: (kf.scatter_reduce_, (flat[:7], 0, index, flat, "mean"), {}),
        "index_add": lambda index: (kf.index_add, (old, 0, index, src), {}),
        "index_reduce_": lambda index: (
            kf.index_reduce_,
            (old.T, 1, index, src.T, "amax"),
            {"include_self": False},
        ),
        "aggregate": lambda index: (kf.aggregate, (src, index, "amax"), {"size": 6, "return_arg": True}),
        "ignore_index": lambda index: (kf.aggregate, (src, index), {"size": 6, "ignore_index": 2}),
        "messages": lambda index: (kf.aggregate, (old, index), {"size": 5, "gather": other, "weights": flat}),
        "gather": lambda index: (kf.aggregate, (old, other, "mean"), {"size": 7, "gather": index}),
        "softmax": lambda index: (kf.softmax, (src, index), {}),
        "bincount": lambda index: (kf.bincount, (index, flat, 6), {}),
        "joint table": lambda index: (kf.bincount, ((other, index),), {"length": (7, 5)}),
        "pos": lambda index: (kf.scatter_add_with_sorted, (old, old, np.sort(other), index), {}),
    }


@pytest.mark.parametrize("use", _uses(np.random.default_rng(0)))
@pytest.mark.parametrize("kind", ["group", "group_by", "segments"])
def test_it_stands_for_its_index(backend, rng, kind, use):
    if kind == "group":
        index = np.array([2, -1, 0, 2, 4, 2, 0, -1, 1, 2, 4, 0])
        groups = backend.run(kf.group, index, invalid="skip")
    elif kind == "group_by":
        index = np.array([2, -1, 0, 2, 4, 2, 0, -1, 1, 3, 4, 0])
        groups = backend.run(kf.group_by, np.where(index < 0, np.nan, index * 1e9))
    else:
        # Only the rows of a source may go on past the last offset; another index may not.
        offsets = np.array([1, 3, 4, 9, 9, 12 if use in ("gather", "joint table", "pos") else 10])
        index, groups = reference.index_of_segments(offsets, 12), backend.run(kf.segments, offsets)
    call = _uses(rng)[use]
    function, args, kwargs = call(backend.put(index))
    twin = getattr(reference, function.__name__.rstrip("_"))
    expected = twin(*backend.put(args), **kwargs)
    function, args, kwargs = call(groups)
    reference.check(backend.run(function, *args, **kwargs), expected)


def test_it_serves_take_at_and_a_sorted_scatter(backend):
    groups, src = backend.run(kf.group, np.array([2, -1, 0]), invalid="skip"), backend.put(array([1, 2, 4]))
    assert kf.take(src, groups).tolist() == [4, 0, 1]
    assert kf.scatter_add_with_sorted(src, src, groups).tolist() == [5, 2, 5]
    assert kf.scatter_add_with_sorted(src, src, groups.sorted_index, groups.pos).tolist() == [5, 2, 5]
    kf.at(src, groups, [10, 20, 30])  # a dropped entry is not the index -1
    assert src.tolist() == [31, 2, 14]
    kf.at(src, backend.run(kf.segments, np.array([0, 2])), [10, 20, 30])
    assert src.tolist() == [61, 2, 14]


def test_gather_may_be_padded_where_entries_were_dropped(forced):
    for groups in (
        forced.run(kf.group, np.array([0, -1]), ignore_index=-1),
        forced.run(kf.segments, np.array([0, 1])),
    ):
        assert forced.run(kf.aggregate, array([1, 2]), groups, gather=np.array([1, -1])).tolist() == [2]


def test_its_size_is_the_default(backend):
    groups = backend.run(kf.group, np.array([1, 1]), 4)
    assert (
        kf.bincount(groups).tolist()
        == backend.run(kf.aggregate, array([1, 1]), groups).tolist()
        == [0, 2, 0, 0]
    )
    assert kf.bincount(groups, ignore_index=1).tolist() == [0, 0, 0, 0]
    assert kf.group(groups).size == 4
    assert kf.group(groups, 5).offsets.tolist() == [0, 0, 2, 2, 2, 2]


def test_a_fixed_graph(forced, rng):
    src, weights, index, gather = (
        draw(rng, (9, 20)),
        draw(rng, 400),
        draw_index(rng, 400, 9),
        draw_index(rng, 400, 9),
    )
    targets, sources = forced.run(kf.group, index, 9), forced.run(kf.group, gather, 9)
    expected = reference.aggregate(src, index, size=9, gather=gather, weights=weights)
    for _ in range(2):
        reference.check(forced.run(kf.aggregate, src, targets, gather=sources, weights=weights), expected)


def test_segments_serve_sources_of_several_lengths(forced):
    groups = forced.run(kf.segments, np.array([1, 2, 3]))
    for src in (array([1, 2, 4]), array([1, 2, 4, 8, 16]), array([1, 2, 4])):
        assert forced.run(kf.aggregate, src, groups).tolist() == [2, 4]


def test_it_crosses_libraries():
    assert kf.aggregate(torch.tensor([1.0, 2.0]), kf.group([1, 0])).tolist() == [2, 1]
    assert kf.aggregate(array([1, 2]), kf.group(torch.tensor([1, 0]))).tolist() == [2, 1]


def test_nothing_is_remembered_by_an_arrays_identity(backend):
    index, src = backend.put(np.array([0, 1, 1])), backend.put(array([1, 2, 4]))
    assert kf.aggregate(src, index).tolist() == [1, 6]
    (index.data if backend.device else index)[1] = 0  # no version counter sees this
    assert kf.aggregate(src, index).tolist() == [3, 4]


@pytest.mark.parametrize("dtype", ["int32", ">i8", "uint8"])
def test_the_constructor_is_segments(backend, dtype):
    offsets = backend.put(np.array([0, 2, 3, 6], dtype))
    groups = kf.Groups(offsets)
    offsets[1] = 0
    assert backend.run(kf.aggregate, array([1, 2, 3, 4, 5, 6]), groups).tolist() == [3, 3, 15]


@pytest.mark.parametrize(
    ("parts", "error", "message"),
    [
        (([0, 3, 2],), ValueError, r"offsets\[2\] = 2"),
        (([0.0, 1.0],), TypeError, "offsets must hold integers"),
        (([0, 2], None, None, 1), ValueError, "end at 2, not at 1"),
        (([0, 2], [0, 1]), TypeError, "an order and an index"),
        (([0, 1, 2], [0, 1], [1, 0]), ValueError, "do not agree"),
        (([0, 2], [1, 0], [0, 0]), ValueError, "do not agree"),
        (([0, 2], [0, 0], [0, 0]), ValueError, "do not agree"),
        (([0, 2], [0, 9], [0, 0]), ValueError, "do not agree"),
        (([0, 3], [0, 1], [0, 0]), ValueError, "do not agree"),
        (([0, 1], [0, 1], [0, 7]), ValueError, "do not agree"),
        (([1, 2], [0, 1], [0, 0]), ValueError, "do not agree"),
    ],
)
def test_a_pickle_that_is_no_grouping_is_refused(backend, parts, error, message):
    class Stored:
        def __reduce__(self):
            return kf.Groups, tuple(backend.put(np.array(p)) if isinstance(p, list) else p for p in parts)

    with pytest.raises(error, match=message):
        pickle.loads(pickle.dumps(Stored()))


def test_a_pickle_holds_no_stale_memory(backend):
    groups = backend.run(kf.group, np.array([1, -1, 0, -1]), ignore_index=-1)
    groups._order[2:] = 12345
    assert groups.__reduce__()[1][1].tolist() == [2, 0, 0, 0]
    assert pickle.loads(pickle.dumps(groups)).pos.tolist() == [2, 0]
