"""A prepared call gives the ordinary call's bits and errors, whatever has changed since it was recorded."""

import contextlib
import gc
import operator
import threading
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import keyfold as kf
import reference
from keyfold.core import settings as call_settings
from keyfold.prepared import calls
from keyfold.prepared.calls import forget, prepared
from keyfold.prepared.symbols import greatest, least, power_below, power_of_two
from support import draw, draw_index


@pytest.fixture(autouse=True)
def afresh():
    forget()
    for each in calls.everything:
        each._patience = 1


@contextlib.contextmanager
def ordinary():
    """Nothing is recorded under settings that no other call shares."""
    with call_settings.changed(most_threads=next(_UNSEEN)):
        yield


_UNSEEN = iter(range(10_000, 10**9))


def _misses():
    return sum(sum(each.memory.misses.values()) for each in calls.everything)


def _in_place(function):
    return lambda target, *args, **options: (function(target, *args, **options), target)[1]


# Each gives a call on `n` entries and `size` outputs.
CALLS = {
    "bincount": lambda d, n, size: (kf.bincount, [d.index(n, size)], {}),
    "weights": lambda d, n, size: (kf.bincount, [d.index(n, size), d.data(n), size], {}),
    "joint": lambda d, n, size: (kf.bincount, [(d.index(n, size), d.index(n, 3))], {"length": (size, 3)}),
    "batches": lambda d, n, size: (kf.bincount, [d.index((3, n), size)], {"length": size, "dim": 1}),
    "mean": lambda d, n, size: (kf.aggregate, [d.data(n), d.index(n, size), "mean"], {}),
    "arg": lambda d, n, size: (
        kf.aggregate,
        [d.data((n, 3)), d.index(n, size), "amax"],
        {"return_arg": True},
    ),
    "rows": lambda d, n, size: (kf.aggregate, [d.data((n, 32)), d.index(n, size)], {"size": size}),
    "messages": lambda d, n, size: (
        kf.aggregate,
        [d.data((size, 32)), d.groups(n, size)],
        {"gather": d.groups(n, size), "weights": d.data(n)},
    ),
    "segments": lambda d, n, size: (kf.aggregate, [d.data((n, 2)), d.segments(n, size)], {}),
    "padding": lambda d, n, size: (
        kf.take,
        [d.data((size, 5)), d.index(n, size + 1) - 1],
        {"ignore_index": -1},
    ),
    "at": lambda d, n, size: (_in_place(kf.at), [d.data(size), d.index(n, size) - size // 2, 0.5], {}),
    "grid": lambda d, n, size: (
        _in_place(kf.at),
        [d.data((size, 3)), (d.index(n, size), d.index(n, 3)), d.data(n)],
        {},
    ),
    "index_add_": lambda d, n, size: (
        kf.index_add_,
        [d.data((size, 32)), 0, d.index(n, size), d.data((n, 32))],
        {},
    ),
    "sorted": lambda d, n, size: (
        kf.scatter_add_with_sorted_,
        [d.data((size, 4)), d.data((n, 4)), np.sort(d.index(n, size))],
        {},
    ),
    "scatter": lambda d, n, size: (
        kf.scatter,
        [d.data((2, size)), 1, d.index((2, n), size), d.data((2, n))],
        {},
    ),
    "group": lambda d, n, size: (lambda index: kf.group(index).pos, [d.index(n, size)], {}),
}


class Data:
    def __init__(self, place, rng):
        self.data, self.index = (
            lambda shape: draw(rng, shape),
            lambda shape, size: draw_index(rng, shape, size),
        )
        self.groups = lambda n, size: place.run(kf.group, self.index(n, size), size)
        self.segments = lambda n, size: place.run(kf.segments, np.sort(rng.integers(0, n + 1, size + 1)))


def _compare(place, name, rng, entries, size):
    function, args, options = CALLS[name](Data(place, rng), entries, size)
    with ordinary():
        expected = place.run(function, *args, **options)
    with call_settings.changed(insists=True):
        found = place.run(function, *args, **options)
    for pair in zip(found, expected, strict=True) if type(found) is tuple else [(found, expected)]:
        np.testing.assert_array_equal(*map(reference.bits, pair))


@pytest.mark.parametrize("name", CALLS)
def test_any_lengths_give_the_same_bits(backend, rng, name):
    top = 6 if backend.interpreted else 17
    for _ in range(6 if backend.interpreted else 40):
        entries, size = (int(2 ** rng.uniform(-1, top)) for _ in range(2))
        _compare(backend, name, rng, entries, size + 1)


@pytest.mark.parametrize("name", CALLS)
def test_new_lengths_seldom_leave_the_tape(backend, rng, name):
    count, low = (12, 40) if backend.interpreted else (100, 3000)
    made = [
        CALLS[name](Data(backend, rng), *map(int, rng.uniform([low, 20], [1.2 * low, 30])))
        for _ in range(count)
    ]
    forget()
    for function, args, options in made:
        backend.run(function, *args, **options)
    assert _misses() <= (10 if backend.interpreted else 20)


def test_both_outcomes_of_a_comparison_are_replayed():
    seen = []

    @prepared
    def compare(a, b):
        seen.append(None)
        return 1 if 8 * a.shape[0] > 7 * b.shape[0] else 2

    pairs = [(np.ones(5), np.ones(3)), (np.ones(3), np.ones(5))] * 3
    assert [compare(*pair) for pair in pairs] == [1, 2] * 3
    seen.clear()
    assert [compare(*pair) for pair in pairs] == [1, 2] * 3
    assert not seen


def _recorded(call):
    for _ in range(3):
        before = _misses()
        call()
    assert _misses() == before


def test_bad_arguments_after_good_ones(backend):
    target, index, src = backend.put((np.zeros(3), np.array([0, 2]), np.ones(2)))
    _recorded(lambda: kf.index_add_(target, 0, index, src))
    for error, args in [
        (IndexError, (target, 0, index + 1, src)),
        (IndexError, (target, 1, index, src)),
        (IndexError, (target[:2], 0, index, src)),
        (ValueError, (target, 0, index, target)),
        (ValueError, (backend.put(np.broadcast_to(np.zeros(1), 3)), 0, index, src)),
        (TypeError, (target, 0.0, index, src)),
        (TypeError, (target, False, index, src)),
    ]:
        with pytest.raises(error):
            kf.index_add_(*args)
    assert target.tolist() == [3, 0, 3]
    assert kf.index_add_(target, 0, index, target[1:]).tolist() == [3, 0, 6]


def test_an_array_that_has_become_read_only():
    target, index = np.zeros(3), np.array([0, 2])
    _recorded(lambda: kf.at(target, index, 1))
    target.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        kf.at(target, index, 1)


def test_numbers_that_compare_equal_are_told_apart():
    src, index = np.ones(1), np.zeros(1, int)
    for fill in [0.0, -0.0, 0, float("nan"), 1.0, True, np.float32(-0.0), 2**62] * 3:
        reference.check(kf.aggregate(src, index, size=2, fill=fill)[1:], np.array([fill], float))


def test_huge_integers():
    src, index = np.ones(2), np.array([0, -(2**63)])
    _recorded(lambda: kf.aggregate(src, index, size=2, ignore_index=-(2**63)))
    _recorded(lambda: kf.aggregate(src, index, size=2, invalid="skip"))
    for size in (2**60, 2**63, 2**64):
        with pytest.raises((MemoryError, ValueError, OverflowError)):
            kf.aggregate(src, index, size=size, invalid="skip")


def test_pytorchs_modes_are_part_of_the_signature():
    src, index = torch.ones(2, dtype=torch.int32), torch.tensor([0, 0])
    _recorded(lambda: kf.aggregate(src, index, "mean", size=1))
    torch.set_default_dtype(torch.float64)
    try:
        assert kf.aggregate(src, index, "mean", size=1).dtype is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)

    def total(src):
        return kf.aggregate(src, index, size=1)

    leaf = torch.ones(2, requires_grad=True)
    _recorded(lambda: total(leaf.detach()))
    with torch.no_grad():
        _recorded(lambda: total(leaf))
    assert total(leaf).requires_grad
    assert total(leaf.detach()._neg_view()).item() == -2
    assert torch.func.jvp(total, (leaf.detach(),), (torch.ones(2),))[1].item() == 2
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(total(forward_ad.make_dual(torch.ones(2), torch.ones(2)))).tangent == 2
    shrunk = torch.ones(2)
    shrunk.untyped_storage().resize_(4)
    with pytest.raises(ValueError, match="freed or shrunk"):
        total(shrunk)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_tracers_see_a_call_that_was_recorded(pre_dispatch):
    index, src = torch.tensor([1, 1]), torch.ones(2)

    def program(src):
        return kf.index_add_(kf.aggregate(src, index, size=2), 0, index, src)

    _recorded(lambda: program(src))
    assert make_fx(program, pre_dispatch=pre_dispatch)(src)(2 * src).tolist() == [0, 8]
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert program(src).shape == (2,)
    with pytest.raises(NotImplementedError), pytest.warns(DeprecationWarning):
        torch.jit.trace(program, src)


@pytest.mark.parametrize(
    "last",
    [
        lambda x, index: kf.aggregate(x, index, size=2),
        lambda x, index: kf.bincount(index, x, out=torch.zeros(2)).relu(),
    ],
)
def test_a_checkpoint_sees_each_call_once(last):
    for _ in range(4):
        leaf = torch.ones(2, requires_grad=True)
        checkpoint(lambda x: last(x * 2, torch.tensor([1, 1])), leaf, use_reentrant=False).sum().backward()
        assert leaf.grad.tolist() == [2, 2]


def test_a_recording_keeps_no_array_alive():
    gc.disable()
    try:
        for _ in range(4):
            index, out = np.zeros(5, int), np.zeros(3, int)
            made = kf.aggregate(index, index), kf.bincount(index, out=out)
            alive = [weakref.ref(each) for each in (index, *made)]
            del index, out, made
            assert not any(each() is not None for each in alive)
    finally:
        gc.enable()


def test_the_problems_of_a_call_that_cannot_be_recorded_are():
    src, index = np.ones(3), np.zeros(3, int)
    _recorded(lambda: kf.softmax(src, index))


def test_a_numpy_integer_means_the_same_on_every_call():
    target, index, src = np.zeros(1, complex), np.zeros(1, int), np.full(1, np.inf, complex)
    for _ in range(3):
        assert kf.index_add(target, 0, index, src, alpha=np.int64(1))[0] == np.inf


def test_each_write_bumps_the_version():
    target, index = torch.zeros(2), torch.tensor([1])
    for count in range(1, 5):
        kf.index_add_(target, 0, index, target.new_ones(1))
        assert (target._version, target[1]) == (count, count)


def test_threads_that_record_replay_and_forget_at_once(rng):
    cases = [(draw_index(rng, n, 50), n) for n in rng.integers(1, 50_000, 60)]
    failures = []

    def work(forgets):
        for index, n in cases * 2:
            failures.extend([n] * (not np.array_equal(kf.bincount(index), np.bincount(index))))
            if forgets and n % 5 == 0:
                forget()

    threads = [threading.Thread(target=work, args=(number == 0,)) for number in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert not failures


def test_many_signatures_take_bounded_memory(monkeypatch):
    monkeypatch.setattr(calls, "MOST_SIGNATURES", 4)
    target, index = np.zeros(1), np.zeros(1, int)
    for value in np.repeat(np.arange(40.0), 3).tolist():
        kf.at(target, index, value)
    assert target[0] == 3 * 780 and all(len(each.memory.tapes) <= 5 for each in calls.everything)


OPERATIONS = [
    *(operator.add, operator.sub, operator.mul, operator.and_, operator.or_, least, greatest),
    lambda a, b: a // (b or 1),
    lambda a, b: a % (b or 1),
    lambda a, b: power_of_two(a) + power_below(b),
    lambda a, b: abs(a) - b.bit_length(),
    lambda a, b: a if a <= b else -b,
    lambda a, b: (a == 3) + (a != b) + (b < 2),
]
numbers = st.integers(-9, 9) | st.integers(-(2**64), 2**64)


@settings(max_examples=100)
@given(
    st.lists(st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 9), st.integers(0, 9)), max_size=6),
    st.lists(st.tuples(numbers, numbers), min_size=8, max_size=8),
)
def test_a_tape_computes_as_python_does(program, inputs):
    def compute(array, a, b):
        values = [a, b, array.shape[0], 5]
        for operation, first, second in program:
            values.append(operation(values[first % len(values)], values[second % len(values)]))
        return tuple(values)

    replayed, array = prepared(compute), np.zeros(7)
    calls.everything.pop()
    for pair in [(1, 2), (1, 2), *inputs, *inputs]:
        assert replayed(array, *pair) == compute(array, *pair)
