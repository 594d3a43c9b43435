"""A plan takes no more memory than its inputs and result, or 64 MB, or the least that runs need."""

import itertools

import pytest
import torch

import keyfold as kf
from keyfold.arrays import unbroadcast
from keyfold.backends.triton.chip import H100, MI300
from keyfold.backends.triton.dry_run import planning_for
from keyfold.backends.triton.launch.reducers import reducer_for

FREE = 64_000_000
TYPES = torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.float64, torch.complex64


def _empty(dtype, *shape):
    return torch.empty(shape, dtype=dtype)


def _groups(size, entries):
    positions = torch.int32 if entries < 2**31 else torch.int64
    return kf.Groups.trusted(_empty(torch.int64, size + 1), *(_empty(positions, entries) for _ in range(2)))


# Each gives a call, and the bytes of its result unless it is in place.
def _rows(n, m, width, dtype, keys, reduce):
    options = {"size": m, "dtype": dtype, "return_arg": reduce == "amin"}
    result = m * width * (dtype.itemsize + 8 * options["return_arg"])
    return (kf.aggregate, _empty(dtype, n, width), _empty(keys, n), reduce), options, result


def _in_place(n, m, width, dtype, keys, reduce):
    return (
        (kf.index_reduce_, _empty(dtype, m, width), 0, _empty(keys, n), _empty(dtype, n, width), reduce),
        {},
        0,
    )


def _columns(n, m, width, dtype, keys, reduce):
    old, index, src = _empty(dtype, m, width), _empty(keys, n, width), _empty(dtype, n, width)
    return (kf.scatter_reduce, old, 0, index, src, reduce), {"invalid": "skip"}, old.nbytes


def _many_fibers(n, m, width, dtype, keys, reduce):
    fibers, entries = max(n // 50 // width, 1), 50 * width
    old = _empty(dtype, fibers, max(entries * m // n, 1))
    return (
        (kf.scatter_reduce_, old, 1, _empty(keys, fibers, entries), _empty(dtype, fibers, entries), reduce),
        {},
        0,
    )


def _messages(n, m, width, dtype, keys, reduce):
    options = {"gather": _empty(keys, n), "dtype": dtype}
    result = m * 16 * width * dtype.itemsize
    return (kf.aggregate, _empty(dtype, m, 16 * width), _groups(m, n), reduce), options, result


def _gathered(n, m, width, dtype, keys, reduce):
    options = {"gather": _empty(keys, n), "size": m, "dtype": dtype}
    return (
        (kf.aggregate, _empty(dtype, m, 2 * width), _empty(keys, n), reduce),
        options,
        2 * m * width * dtype.itemsize,
    )


def _broadcast(n, m, width, dtype, keys, reduce):
    old, src = _empty(dtype, m, 2 * width), _empty(dtype, 2 * width).expand(n, -1)
    return (kf.index_reduce_, old, 0, _empty(keys, n), src, reduce), {}, 0


def _sorted(n, m, width, dtype, keys, reduce):
    args = kf.scatter_add_with_sorted_, _empty(dtype, m, width), _empty(dtype, n, width), _empty(keys, n)
    return args, {"invalid": "skip" if reduce == "mean" else "raise"}, 0


def _counts(n, m, width, dtype, keys, reduce):
    weights = None if reduce == "mean" else _empty(dtype, n)
    out = torch.int64 if weights is None else dtype
    return (kf.bincount, _empty(keys, n), weights), {"length": m, "dtype": out}, m * out.itemsize


def _group(n, m, width, dtype, keys, reduce):
    return (kf.group, _empty(keys, n), m), {}, 8 * m + 2 * n * (4 if max(n, m) < 2**31 else 8)


def _bytes(values):
    parts = [part for each in values if isinstance(each, kf.Groups) for part in each._parts()[:2]]
    return sum(unbroadcast(each).nbytes for each in (*values, *parts) if isinstance(each, torch.Tensor))


def _taken(plan):
    return plan.recipe.workspace + plan.recipe.borrowed


@pytest.mark.parametrize(
    "make",
    [_rows, _in_place, _columns, _many_fibers, _messages, _gathered, _broadcast, _sorted, _counts, _group],
)
def test_many_shapes(request, rng, make):
    for _ in range(2000 if request.config.getoption("--all-cases") else 200):
        entries, width = int(2 ** rng.uniform(14, 33)), int(rng.choice([1, 1, 2, 3, 4, 5, 8, 16, 64, 300]))
        size = int(min(entries * 2 ** rng.uniform(*rng.choice([(-14, 0), (-3, 5)])), 2**31)) + 1
        dtype, keys = (
            TYPES[rng.integers(len(TYPES))],
            (torch.int32, torch.int64, torch.uint8)[rng.integers(3)],
        )
        reduce = str(rng.choice(["sum", "mean", "prod", *["amax", "amin"] * (not dtype.is_complex)]))
        if 128 * width * max(entries, size) > 2**44:
            continue
        with planning_for((H100, MI300)[rng.integers(2)]):
            args, options, result = make(entries, size, width, dtype, keys, reduce)
            plan = kf.explain(*args, **options).plan
        limit, spec = max(_bytes([*args, *options.values()]) + result, FREE), plan.spec
        case = entries, size, width, dtype, keys, reduce, plan.strategy
        assert _taken(plan) <= max(limit, _least(plan)), case
        blocks = spec.batch * spec.width // spec.fibers // 32 + 1
        assert len(plan.recipe.steps) <= 5 * blocks + 14 * 32 + 5, case


def _least(plan):
    """What runs always take: an order, offsets, a slice of the sort, and the pieces of 32 columns."""
    spec = plan.spec
    if plan.strategy not in ("sort", "sorted", "grouped") or spec.kind == "group":
        return 0
    entries = spec.fibers * spec.entries
    position, columns = 4 if entries < 2**31 else 8, min(spec.batch * spec.width // spec.fibers, 32)
    order = 0 if spec.groups else (position + 1.75) * entries + position * spec.fibers * spec.size
    return (
        order
        + entries * columns * sum(each.itemsize for each in reducer_for(spec, plan.chip).dtypes) / 127
        + 4096
    )


def _arithmetic(plan):
    """The second reason names a table's encoding."""
    return plan.reasons[1:], plan.strategy == "pairwise"


def test_the_order_of_additions_follows_neither_the_type_of_the_index_nor_strides(rng):
    cases = [(2**24, 900_000, 1, 1, torch.float32)]
    for _ in range(150):
        entries, fibers = ((int(2 ** rng.uniform(20, 28)), 1), (int(rng.integers(9, 64)), 2**17))[
            rng.integers(2)
        ]
        size = int(entries * 2 ** rng.uniform(-6, 4)) + 1
        cases.append((entries, size, fibers, int(rng.choice([1, 5])), TYPES[rng.integers(1, 3)]))
    for entries, size, fibers, width, dtype in cases:
        found = set()
        for keys, stored in itertools.product((torch.int16, torch.int32, torch.int64), (entries, 1)):
            with planning_for(H100):
                src, index = _empty(dtype, fibers, stored, width), _empty(keys, fibers, entries, 1)
                shape = fibers, entries, width
                args = _empty(dtype, fibers, size, width), 1, index.expand(shape), src.expand(shape)
                found.add(_arithmetic(kf.explain(kf.scatter_add, *args).plan))
        assert len(found) == 1, (entries, size, fibers, width, dtype)


def test_blocks_of_columns_fill_their_tiles():
    with planning_for(H100):
        index, src = _empty(torch.int32, 114_000_000), _empty(torch.float32, 233_000, 602)
        steps = kf.explain(kf.aggregate, src, index, gather=index, size=233_000).plan.recipe.steps
    blocks = [step.args for step in steps if str(step).startswith("reduce_runs")]
    assert len(blocks) > 1
    assert all(args[3].width.value >= args[-1].columns for args in blocks[:-1])


@pytest.mark.parametrize(
    ("reduce", "entries", "ratio"),
    list(itertools.product(["prod", "logsumexp", "amin"], [2**21, 2**27], [1e-4, 0.1, 1, 3])),
)
def test_float32_by_an_index_of_either_usual_type_is_no_exception(reduce, entries, ratio):
    for keys in torch.int32, torch.int64:
        with planning_for(H100):
            args, options, result = _rows(entries, int(ratio * entries), 1, torch.float32, keys, reduce)
            assert _taken(kf.explain(*args, **options).plan) <= max(_bytes(args) + result, FREE)


def test_counting_more_than_two_to_the_31_entries_takes_no_workspace():
    for entries in 2**31, 2**33 + 5, 2**42:
        with planning_for(H100):
            plan = kf.explain(kf.bincount, _empty(torch.uint8, entries), length=256).plan
        assert (plan.strategy, _taken(plan)) == ("private", 0)
        assert entries / plan.recipe.steps[-1].programs < 2**31  # a program counts in 32 bits
