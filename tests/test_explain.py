"""`explain` tells the back end, the plan and the reasons, and runs nothing."""

import contextlib
import dataclasses

import numpy as np
import pytest

import keyfold as kf
import reference
from keyfold import backends
from keyfold.backends import Inapplicable
from support import draw, draw_index

CALLS = {
    kf.scatter: lambda x, index: (x, 0, index[:, None], 1),
    kf.scatter_: lambda x, index: (x, 0, index[:, None], 1),
    kf.scatter_add: lambda x, index: (x, 0, index[:, None], 1),
    kf.scatter_add_: lambda x, index: (x, 0, index[:, None], 1),
    kf.scatter_reduce: lambda x, index: (x, 0, index[:, None], 1, "mean"),
    kf.scatter_reduce_: lambda x, index: (x, 0, index[:, None], 1, "mean"),
    kf.index_add: lambda x, index: (x, 0, index, x),
    kf.index_add_: lambda x, index: (x, 0, index, x),
    kf.index_reduce: lambda x, index: (x, 0, index, x, "amax"),
    kf.index_reduce_: lambda x, index: (x, 0, index, x, "amax"),
    kf.scatter_add_with_sorted: lambda x, index: (x, x, index),
    kf.scatter_add_with_sorted_: lambda x, index: (x, x, index),
    kf.aggregate: lambda x, index: (x, index),
    kf.take: lambda x, index: (x, index),
    kf.softmax: lambda x, index: (x, index),
    kf.at: lambda x, index: (x, (index, index), 1),
    kf.bincount: lambda x, index: (index,),
    kf.group: lambda x, index: (index,),
}


@pytest.mark.parametrize("function", CALLS, ids=lambda function: function.__name__)
def test_every_operator(backend, rng, function):
    old = draw(rng, (3, 3))
    target = backend.put(old)
    explanation = kf.explain(function, *CALLS[function](target, backend.put(np.array([0, 2, 2]))))
    assert explanation.backend == backend.kernels
    assert explanation.reasons
    for part in (backend.kernels, explanation.plan.strategy, *explanation.reasons):
        assert part in str(explanation)
    reference.check(target, old)
    assert getattr(target, "_version", 0) == 0


def test_a_plan_is_frozen_and_follows_from_shapes_alone(backend, rng):
    old, src = backend.put((draw(rng, (50, 8)), draw(rng, (5000, 8))))
    indices = draw_index(rng, 5000, 50), np.zeros(5000, int), np.full(5000, -7)
    plans = [kf.explain(kf.index_add, old, 0, backend.put(index), src).plan for index in indices]
    assert plans[0] == plans[1] == plans[2]
    with pytest.raises(dataclasses.FrozenInstanceError):
        plans[0].strategy = "other"


def test_a_broadcast_index_is_planned_as_rows(backend, rng):
    old, src, index = draw(rng, (50, 64)), draw(rng, (5000, 64)), draw_index(rng, 5000, 50)
    as_rows = backend.run(kf.explain, kf.index_add, old, 0, index, src)
    expanded = backend.run(
        kf.explain, kf.scatter_add, old, 0, np.broadcast_to(index[:, None], src.shape), src
    )
    assert expanded.plan == as_rows.plan


def test_each_strategy_can_be_forced(forced, rng):
    old, src, index = draw(rng, (11, 37)), draw(rng, (450, 37)), np.sort(draw_index(rng, 450, 11))
    calls = [
        (kf.index_add, old, 0, index, src),
        (kf.index_add_, old, 0, index[:40], src[:40]),
        (kf.index_add, old.astype(int), 0, index, src.astype(int)),
        (kf.index_reduce, old, 0, index, src, "amax"),
        (kf.scatter_add, old.T, 1, np.repeat(index[None], 37, 0), src.T),
        (kf.scatter_add_with_sorted, old, src, index),
        (kf.index_add, old, 0, forced.run(kf.group, index), src),
        (kf.bincount, index),
        (kf.bincount, index, src[:, 0]),
    ]
    chosen = []
    for call in calls:
        with contextlib.suppress(Inapplicable):
            chosen.append(forced.run(kf.explain, *call).plan.strategy)
    assert set(chosen) == {forced.strategy} if forced.strategy else len(chosen) == len(calls)


def test_a_forced_strategy_that_cannot_apply_raises(backend):
    target, index = backend.put(np.zeros((3, 2))), np.zeros((1000, 2), int)
    strategy = {"cpu": "runs", "triton": "pairwise"}[backend.kernels]
    with backends.force(backend.kernels, strategy), pytest.raises(Inapplicable, match=strategy):
        backend.run(kf.scatter_add_, target, 0, index, 1)
    assert not target.any()


def test_the_keys_of_segments_are_no_part_of_the_plan(backend, rng):
    explanation = backend.run(
        kf.explain, kf.take, draw(rng, (2, 3)), backend.run(kf.segments, np.array([0, 2, 5]))
    )
    assert explanation.plan.strategy == "take"


def test_bad_arguments_raise_and_leave_later_calls_running():
    with pytest.raises(ValueError, match="reduce must be one of"):
        kf.explain(kf.aggregate, [1.0], [0], "mode")
    with pytest.raises(TypeError, match="one of keyfold's operators"):
        kf.explain(np.bincount, [0])
    assert kf.bincount([1]).tolist() == [0, 1]
