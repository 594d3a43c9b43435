"""What the planner picks for a GPU. Nothing here runs a kernel."""

from dataclasses import replace

import pytest
import torch

import keyfold as kf
from keyfold import backends
from keyfold.backends.triton.chip import H100, MI300, force_chip
from keyfold.backends.triton.runtime import launcher
from keyfold.backends.triton.runtime.recipe import Launch
from keyfold.core.dtypes import INT16, INT32, INT64, UINT8


def data(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype)


def index(*shape, dtype=torch.int64):
    return torch.empty(shape, dtype=dtype)


def groups(size, entries):
    return kf.Groups.trusted(
        index(size + 1), index(entries, dtype=torch.int32), index(entries, dtype=torch.int32)
    )


def plan(function, *args, chip=H100, **options):
    with backends.force("triton"), force_chip(chip):
        return kf.explain(function, *args, **options).plan


def steps(plan):
    return [str(step).split()[0] for step in plan.recipe.steps]


RADIX_PASS = ["count_digits", "sum_counts", "move_entries"]
CALLS = {
    "counts": lambda n, **o: plan(kf.bincount, index(n), length=256, **o),
    "tokens": lambda n, **o: plan(kf.bincount, index(n), length=50257, **o),
    "many bins": lambda n, **o: plan(kf.bincount, index(n), length=2**20, **o),
    "weights": lambda n, **o: plan(kf.bincount, index(n), data(n), length=1000, **o),
    "points": lambda n, **o: plan(kf.aggregate, data(n, 3), index(n), size=2**16, **o),
    "rows": lambda n, **o: plan(kf.index_add_, data(4096, 32), 0, index(n), data(n, 32), **o),
    "sorted": lambda n, **o: plan(kf.scatter_add_with_sorted, data(4096, 32), data(n, 32), index(n), **o),
    "groups": lambda n, **o: plan(kf.aggregate, data(n, 32), groups(4096, n), **o),
    "elements": lambda n, **o: plan(kf.scatter_add, data(512, 4096), 1, index(512, n // 512), 1, **o),
}


@pytest.mark.parametrize(
    ("name", "strategy", "launches"),
    [
        ("counts", "private", ["zero_", "fill_table"]),
        ("tokens", "private", ["zero_", "fill_table"]),
        ("many bins", "atomic", ["zero_", "fill_table"]),
        ("weights", "private", ["zero_", "fill_table", "fill_table", "finish_cells"]),
        ("points", "atomic", ["zero_", "fill_table", "fill_table", "finish_cells"]),
        ("rows", "sort", [*RADIX_PASS * 2, "find_offsets", *["reduce_pieces"] * 3, "reduce_runs"]),
        ("sorted", "sorted", ["read_keys", "find_offsets", *["reduce_pieces"] * 3, "reduce_runs"]),
        ("groups", "grouped", [*["reduce_pieces"] * 3, "reduce_runs"]),
        ("elements", "owned", ["fill_own_tables"]),
    ],
)
def test_large_calls(name, strategy, launches):
    chosen = CALLS[name](2**22)
    assert (chosen.strategy, steps(chosen)) == (strategy, launches)


@pytest.mark.parametrize("bins", [512, 1000, 4096])
def test_tables_fit_a_card_with_little_shared_memory(bins):
    small = replace(H100, table_bytes=38 * 1024)
    launches = plan(kf.bincount, index(2**20), length=bins, chip=small).recipe.steps
    assert 0 < max(getattr(step, "shared_bytes", 0) for step in launches) <= 39 * 1024


def test_small_calls_are_one_launch():
    assert steps(CALLS["counts"](4096)) == ["fill_own_tables"]
    assert steps(plan(kf.index_add, data(2708, 64), 0, index(10556), data(10556, 64))) == ["fill_own_tables"]


@pytest.mark.parametrize("name", CALLS)
def test_a_new_length_compiles_nothing(name):
    def variants(entries):
        launches = [step for step in CALLS[name](entries).recipe.steps if isinstance(step, Launch)]
        return {(launcher.specialise(step, True), tuple(launcher.options(step).items())) for step in launches}

    lengths = [2**22 + 8192 * k for k in (1, 7, 300)] if name == "elements" else [2**22, 2**22 + 1, 7654321]
    first, *others = map(variants, lengths)
    assert all(each == first for each in others)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("entries", [4096, 2**22])
def test_the_arithmetic_is_the_same_on_every_gpu(name, entries):
    def arithmetic(chip):
        chosen = CALLS[name](entries, chip=chip)
        return chosen.reasons[1:], chosen.strategy == "pairwise"  # the second reason names a table's encoding

    chips = replace(H100, cores=1), replace(H100, table_bytes=36 * 1024), MI300
    assert all(arithmetic(chip) == arithmetic(H100) for chip in chips)


@pytest.mark.parametrize(
    ("size", "dtype"), [(256, UINT8), (65536, INT16), (65537, INT32), (2**31 + 1, INT64)]
)
def test_pytorch_sorts_keys_in_the_narrowest_type(size, dtype):
    chosen = plan(
        kf.aggregate, data(2**20, 1, dtype=torch.uint8), index(2**20), "prod", size=size, chip=MI300
    )
    assert chosen.recipe.steps[1].args[0].dtype is dtype


@pytest.mark.parametrize(
    ("size", "passes"), [(1, 1), (512, 1), (513, 2), (2**18, 2), (2**18 + 1, 3), (2**31 - 1, 4)]
)
def test_the_radix_sort_takes_only_the_bits_that_keys_have(size, passes):
    chosen = plan(kf.aggregate, data(2**20, 1, dtype=torch.uint8), index(2**20), "prod", size=size)
    assert steps(chosen).count("move_entries") == passes


def test_a_card_with_little_shared_memory_has_pytorch_sort():
    assert "sort_keys" in steps(CALLS["rows"](2**22, chip=replace(H100, table_bytes=38 * 1024)))


@pytest.mark.parametrize("reduce", ["sum", "prod", "mean", "amin", "amax"])
@pytest.mark.parametrize("entries", [1, 100, 5000])
def test_a_sparse_update_costs_nothing_of_the_targets_size(reduce, entries):
    def cost(size):
        args = data(16, size), 1, index(16, entries), data(16, entries), reduce
        recipe = plan(kf.scatter_reduce_, *args, include_self=False).recipe
        return recipe.workspace, [str(step) for step in recipe.steps]

    assert cost(2**17) == cost(2**24)


def test_rows_take_no_memory_of_the_terms_size():
    assert CALLS["rows"](2**22).recipe.workspace < 18 * 2**22
