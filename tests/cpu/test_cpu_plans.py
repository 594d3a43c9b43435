"""What the CPU's planner promises, for any number of cores."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import keyfold as kf
from support import REDUCTIONS


def _untouched(shape, dtype="float32"):
    """An array whose pages are never faulted in, since `explain` reads none."""
    return np.empty(shape, dtype)


def _rows_plan(entries, width, size, reduce="sum", dtype="float32"):
    arrays = (
        _untouched((size, width), dtype),
        0,
        _untouched(entries, "int64"),
        _untouched((entries, width), dtype),
    )
    return kf.explain(kf.index_reduce_, *arrays, reduce).plan


def _elements_plan(entries, width, size, reduce="sum", dtype="float32"):
    index, src = _untouched((entries, width), "int64"), _untouched((entries, width), dtype)
    return kf.explain(kf.scatter_reduce_, _untouched((size, width), dtype), 0, index, src, reduce).plan


@pytest.mark.parametrize(("size", "strategy"), [(100, "slices"), (500_000, "runs")])
def test_narrow_grouped_rows_are_streamed_unless_the_table_is_large(size, strategy):
    groups = kf.group(np.arange(500_000) % size)
    assert kf.explain(kf.aggregate, _untouched((500_000, 16)), groups).plan.strategy == strategy


lengths = st.floats(0, 20).map(lambda power: int(2**power))


@given(
    lengths,
    st.integers(1, 80),
    lengths,
    st.sampled_from(REDUCTIONS[:3]),
    st.sampled_from([_rows_plan, _elements_plan]),
)
def test_the_order_never_sees_the_thread_count(set_threads, entries, width, size, reduce, planner):
    seen = set()
    for count in (1, 2, 7, 16, 192):
        set_threads(count)
        plan = planner(entries, width, size, reduce)
        seen.add((plan.strategy, plan.order))
        assert plan.strategy == "runs" or plan.schedule.slices == plan.order.slices
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("planner", "entries", "width", "size"),
    [
        (_rows_plan, 2**24, 1, 1),
        (_rows_plan, 2**24, 1, 1000),
        (_rows_plan, 2**24, 1, 2**20),
        (_rows_plan, 2**22, 3, 2**17),
        (_rows_plan, 2**22, 16, 2**17),
        (_rows_plan, 2**20, 128, 1),
        (_rows_plan, 2**20, 128, 2**16),
        (_rows_plan, 2**20, 2, 2**26),
        (_elements_plan, 4096, 4096, 4096),
        (_elements_plan, 2**22, 4, 100),
    ],
)
@pytest.mark.parametrize("reduce", ["sum", "amax"])
def test_large_calls_have_work_for_many_cores(set_threads, planner, entries, width, size, reduce):
    set_threads(16)
    plan = planner(entries, width, size, reduce)
    schedule = plan.schedule
    tiles = width if schedule.transposed else -(-width // schedule.tile_width)
    assert schedule.threads == 16
    assert schedule.slices * schedule.owners * tiles >= (8 if plan.strategy == "hash" else 16)


def test_small_calls_stay_on_the_callers_thread(set_threads):
    set_threads(16)
    assert _rows_plan(4096, 1, 256).schedule.threads == 1


def test_the_three_paths_of_bincount():
    def path(entries, bins):
        return kf.explain(
            kf.bincount, _untouched(entries, "int64"), _untouched(entries, "f8"), length=bins
        ).plan.strategy

    assert [path(4096, 256), path(2**22, 256), path(2**16, 2**22)] == ["table", "slices", "direct"]
