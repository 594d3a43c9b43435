"""PyTorch's own operators under `accelerate()`, and `keyfold run`."""

import subprocess
import sys
import threading

import pytest
import torch
from calls import GRID, INDEX
from torch.testing import assert_close

import keyfold as kf
import support

OPERATORS = (
    "bincount",
    "scatter_add",
    "scatter_reduce",
    "index_add",
    "index_reduce",
    "index_put",
    "nn.functional.embedding",
)


def stalling_sum():
    """4992 from keyfold; PyTorch's bfloat16 sum of rows stalls at 256."""
    zeros, ones = torch.zeros(1, 2, dtype=torch.bfloat16), torch.ones(5000, 2, dtype=torch.bfloat16)
    return zeros.index_add(0, torch.zeros(5000, dtype=torch.int32), ones)[0, 0].item()


def test_it_starts_at_once_and_ends_with_its_last_user():
    plain = stalling_sum()
    assert plain != 4992
    outer = kf.accelerate()
    try:
        with kf.accelerate() as inner:
            assert stalling_sum() == 4992
        inner.close()
        assert stalling_sum() == 4992
    finally:
        outer.close()
    assert stalling_sum() == plain
    assert (outer.taken, inner.taken) == ({"index_add": 2}, {"index_add": 1})


def test_it_reaches_other_threads_and_inference_mode():
    with kf.accelerate() as report:
        thread = threading.Thread(target=torch.inference_mode()(stalling_sum))
        thread.start()
        thread.join()
    assert report.taken == {"index_add": 1}


def test_it_reaches_backward_passes():
    x = torch.ones(5, 2, requires_grad=True)
    rows = x[INDEX] + x.index_select(0, INDEX) + x.gather(0, GRID) + torch.nn.functional.embedding(INDEX, x)
    expected = torch.autograd.grad(rows.sum(), x, retain_graph=True)
    with kf.accelerate() as report:
        assert_close(torch.autograd.grad(rows.sum(), x), expected)
    names = {name.rstrip("_") for name in report.taken}
    assert names == {"_index_put_impl", "index_add", "scatter_add", "embedding_dense_backward"}


def test_the_report():
    x = torch.zeros(5)
    with kf.accelerate() as report:
        x.scatter_add_(0, INDEX, torch.ones(6))
        x[INDEX] = 1.0
    assert str(report).splitlines() == [
        "keyfold took 1 calls and handed back 1",
        "  took 1 x scatter_add_",
        "  handed back 1 x _index_put_impl_: it does not accumulate",
        "Operators for which torch.compile generates its own code are not routed, and not counted.",
    ]


def test_after_a_graph_break():
    @torch.compile(backend="eager")
    def function(index):
        return torch.bincount(index + 1) * 2

    with kf.accelerate() as report:
        assert function(INDEX).tolist() == [0, 4, 0, 6, 2]
    assert report.taken == {"bincount": 1}


ONES = torch.ones(3)
BAD = torch.tensor([0, 9, 1])
GOOD = torch.tensor([0, 2, 2])
REFUSED = {
    "scatter out of range": lambda x: x.scatter_add_(0, BAD, ONES),
    "row out of range": lambda x: x.index_add_(0, BAD, ONES),
    "negative row": lambda x: x.index_reduce_(0, -GOOD, ONES, "amax"),
    "put out of range": lambda x: x.index_put_((BAD,), ONES, accumulate=True),
    "other type": lambda x: x.index_add_(0, GOOD, ONES.half()),
    "narrow index": lambda x: x.scatter_add_(0, GOOD.short(), ONES),
    "0-d source": lambda x: x.scatter_add_(0, GOOD, ONES[0]),
    "0-d rows": lambda x: x.index_add_(0, GOOD, ONES[0]),
    "overlap": lambda x: x.index_add_(0, GOOD, x),
    "expanded target": lambda x: x[:1].expand(3).scatter_add_(0, GOOD, ONES),
    "bad dim": lambda x: x.scatter_add_(1, GOOD, ONES),
    "sum of rows": lambda x: x.index_reduce_(0, GOOD, ONES, "sum"),
    "unknown reduction": lambda x: x.scatter_reduce_(0, GOOD, ONES, "logsumexp"),
    "negative count": lambda x: torch.bincount(-GOOD),
    "count of rank 2": lambda x: torch.bincount(GRID),
    "count of bool": lambda x: torch.bincount(GOOD > 0),
    "out of another type": lambda x: torch.index_add(x, 0, GOOD, ONES, out=torch.empty(3, dtype=torch.int64)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_errors_are_pytorchs_and_nothing_is_written(name):
    with pytest.raises(Exception) as plain:
        REFUSED[name](torch.zeros(3))
    target = torch.zeros(3)
    with kf.accelerate(), pytest.raises(plain.type) as routed:
        REFUSED[name](target)
    assert str(routed.value).splitlines()[0] == str(plain.value).splitlines()[0]
    assert not target.any()


TAKEN = {
    "transposed": lambda x: x.T.index_add(1, INDEX, torch.ones(2, 6), alpha=2),
    "out": lambda x: torch.scatter_reduce(x, 0, GRID, torch.ones(6, 2), "mean", out=torch.empty(0)),
    "max": lambda x: x.scatter_reduce(0, GRID, torch.full((6, 2), 5.0), "max"),
    "negative": lambda x: x.index_put((-INDEX,), torch.ones(2), accumulate=True),
    "mask": lambda x: x.index_put((x[:, 0] > 5, torch.tensor([1])), torch.ones(2), accumulate=True),
    "columns": lambda x: torch.func.grad(lambda x: x[:, INDEX % 2].square().sum())(x),
    "beside its source": lambda x: x[:2].index_add_(0, torch.tensor([1, 1]), x[2:4]),
    "tangent": lambda x: torch.func.jvp(lambda x: x.clone().index_add_(0, INDEX[:5], x), (x,), (x,))[1],
    "integer weights": lambda x: torch.bincount(INDEX, INDEX.int(), 7),
}


@pytest.mark.parametrize("name", TAKEN)
def test_results_are_pytorchs(name):
    expected = TAKEN[name](torch.arange(10.0).view(5, 2))
    with kf.accelerate() as report:
        assert_close(TAKEN[name](torch.arange(10.0).view(5, 2)), expected, check_stride=True)
    assert report.taken
    assert not report.handed_back


@pytest.fixture(scope="module")
def op_db():
    # Importing it freezes PyTorch's global flags, which other tests must be able to set.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db


def outcome(op, sample):
    """What a sample gives: by the function, in place, and in the backward pass."""
    sample = sample.transform(
        lambda each: (
            each.detach().clone().requires_grad_(each.requires_grad)
            if isinstance(each, torch.Tensor)
            else each
        )
    )
    found = [op(sample.input, *sample.args, **sample.kwargs)]
    if op.inplace_variant:
        found.append(op.inplace_variant(sample.input.clone(), *sample.args, **sample.kwargs))
    leaves = [each for each in (sample.input, *sample.args) if getattr(each, "requires_grad", False)]
    if found[0].requires_grad:
        found += torch.autograd.grad(found[0], leaves, torch.ones_like(found[0]), allow_unused=True)
    return [each.to_dense() for each in found if each is not None]


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64], ids=str)
@pytest.mark.parametrize("device", ["cpu", *support.accelerators()])
@pytest.mark.parametrize("name", OPERATORS)
def test_pytorchs_own_samples(op_db, name, device, dtype):
    ops = [op for op in op_db if op.name == name and dtype in op.supported_dtypes(device)]
    if not ops:
        pytest.skip("PyTorch has no such operator for this type")
    for op in ops:
        samples = list(op.sample_inputs(device, dtype, dtype.is_floating_point and op.supports_autograd))
        expected = [outcome(op, sample) for sample in samples]
        with kf.accelerate() as report:
            assert_close([outcome(op, sample) for sample in samples], expected, equal_nan=True)
        assert report.taken
        assert [why for _, why in report.handed_back if "accumulate" not in why and "empty" not in why] == []


SCRIPT = """
import multiprocessing, sys
import torch, torch_scatter
import neighbour

def work():
    ones = torch.ones(5000, 2, dtype=torch.bfloat16)
    total = ones[:1].index_add(0, torch.zeros(5000, dtype=torch.int32), ones)
    print(total[0, 0].item(), torch_scatter.__name__, flush=True)

if __name__ == "__main__":
    print(sys.argv[1:], neighbour.WORD, flush=True)
    work()
    worker = multiprocessing.get_context("spawn").Process(target=work)
    worker.start()
    worker.join()
    sys.exit(3)
"""


def test_keyfold_run(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").write_text("WORD = 'found'")
    command = [sys.executable, "-m", "keyfold", "run", tmp_path / "train.py", "--help", "a b"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.splitlines() == [
        "['--help', 'a b'] found",
        *["4992.0 keyfold.compat.torch_scatter"] * 2,
    ]
    assert "took 1 x index_add" in done.stderr
    assert done.returncode == 3
