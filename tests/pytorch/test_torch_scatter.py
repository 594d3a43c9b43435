"""The stand-in for torch_scatter, against loops that say what each function means."""

import io
import itertools
import math
import subprocess
import sys
import types
from inspect import signature

import pytest
import torch
from calls import GRID, INDEX, SORTED, some, with_gradients
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

from keyfold import compat
from keyfold.compat import torch_scatter as ts

NAN, INF = math.nan, math.inf
T = torch.tensor
INDPTR = T([0, 2, 2, 5, 6, 6])  # the offsets of SORTED, for five groups

MEANINGS = {
    "sum": lambda terms: terms.sum(),
    "add": lambda terms: terms.sum(),
    "mul": lambda terms: terms.prod(),
    "mean": lambda terms: terms.mean(),
    "min": lambda terms: terms.min(),
    "max": lambda terms: terms.max(),
    "logsumexp": lambda terms: terms.logsumexp(0),
    "std": lambda terms: ((terms - terms.mean()).square().sum() / (max(len(terms) - 1, 1) + 1e-6)).sqrt(),
}
SEGMENT = ("sum", "add", "mean", "min", "max")
CALLABLES = [name for name in ts.__all__ if callable(getattr(ts, name))]


def draw(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(len(shape)))


def looped(how, src, index, dim, size):
    """The values and the first position of each, given an index of the shape of `src`."""
    src, index = src.movedim(dim, -1), index.expand_as(src).movedim(dim, -1)
    values = src.new_full((*src.shape[:-1], size), how == "mul")
    arg = torch.full(values.shape, src.shape[-1])
    for *lane, key in itertools.product(*map(range, values.shape)):
        members = (index[*lane,] if lane else index) == key
        row = src[*lane,] if lane else src
        if members.any():
            values[*lane, key] = MEANINGS[how](row[members])
            arg[*lane, key] = (members & (row == values[*lane, key])).int().argmax()
    values, arg = values.movedim(-1, dim), arg.movedim(-1, dim)
    return (values, arg) if how in ("min", "max") else values


def values_of(result):
    return result[0] if isinstance(result, tuple) else result


@pytest.mark.parametrize("how", MEANINGS)
@pytest.mark.parametrize(
    ("shape", "index", "dim", "lined_up"),
    [
        ((6,), INDEX, -1, INDEX),
        ((2, 6, 3), INDEX, 1, INDEX[:, None]),
        ((6, 2), GRID, 0, GRID),
        ((2, 6, 3), GRID.T, -2, GRID.T[..., None]),
        ((6, 2), INDEX[:, None].int(), 0, INDEX[:, None]),
        ((6, 2), T([3]), 0, T([3])),
    ],
)
def test_scatter(how, shape, index, dim, lined_up):
    src, function = draw(*shape), getattr(ts, f"scatter_{how}")
    assert_close(function(src, index, dim), looped(how, src, lined_up, dim, 4))
    assert_close(function(src, index, dim, None, 5), looped(how, src, lined_up, dim, 5))
    if how not in ("logsumexp", "std"):
        assert_close(ts.scatter(src, index, dim, None, 5, how), values_of(looped(how, src, lined_up, dim, 5)))


@pytest.mark.parametrize("how", SEGMENT)
@pytest.mark.parametrize(
    ("shape", "index", "indptr"),
    [
        ((6, 2), SORTED, INDPTR.int()),
        ((2, 6, 3), SORTED[None], INDPTR[None]),
        ((2, 6, 3), torch.stack([SORTED, SORTED + 1]), torch.stack([INDPTR, T([0, 0, 2, 2, 5, 6])])),
    ],
)
def test_segments(how, shape, index, indptr):
    src, dim = draw(*shape), index.ndim - 1
    expected = looped(how, src, index[..., None], dim, 5)
    assert_close(getattr(ts, f"segment_{how}_coo")(src, index, None, 5), expected)
    assert_close(getattr(ts, f"segment_{how}_csr")(src, indptr), expected)
    assert_close(ts.segment_coo(src, index, None, 5, how), values_of(expected))
    assert_close(ts.segment_csr(src, indptr, None, how), values_of(expected))
    rows = values_of(expected).gather(dim, index[..., None].expand_as(src))
    assert_close(ts.gather_coo(values_of(expected), index), rows)
    assert_close(ts.gather_csr(values_of(expected), indptr), rows)


def test_entries_outside_the_offsets():
    src, indptr = torch.arange(8.0).view(2, 4), T([[1, 2, 3], [2, 2, 4]])
    values, arg = ts.segment_max_csr(src, indptr)
    assert (values.tolist(), arg.tolist()) == ([[1, 2], [0, 7]], [[1, 2], [4, 3]])
    assert ts.gather_csr(values, indptr, torch.full((2, 4), 9.0)).tolist() == [[9, 1, 2, 9], [9, 9, 7, 7]]


@pytest.mark.parametrize("index", [INDEX, GRID])
def test_softmax(index):
    src, lined_up = draw(6, 2) + 1000, ts.utils.broadcast(index, draw(6, 2), 0)
    logs = src - looped("logsumexp", src, lined_up, 0, 4).gather(0, lined_up)
    assert_close(ts.scatter_log_softmax(src, index, 0, 1e-12, 5), logs)
    assert_close(ts.scatter_softmax(src, index, 0), logs.exp())


@pytest.mark.parametrize("index", [T([0, 0, 1, 1]), T([[0, 1], [0, 1], [1, 0], [1, 0]])])
@pytest.mark.parametrize(("log", "nothing", "half"), [(False, 0, 0.5), (True, -INF, -math.log(2))])
def test_softmax_of_only_minus_infinity(index, log, nothing, half):
    src = T([[-INF] * 2] * 2 + [[1, 1]] * 2, dtype=torch.float64, requires_grad=True)
    found = (ts.scatter_log_softmax if log else ts.scatter_softmax)(src, index, 0)
    assert_close(found, T([[nothing] * 2] * 2 + [[half] * 2] * 2, dtype=src.dtype))
    found.backward(torch.arange(8.0).view(4, 2))
    assert src.grad[:2].tolist() == [[0, 0]] * 2
    assert src.grad[3].tolist() == pytest.approx([1 if log else 0.5] * 2)


def test_a_logarithm_near_zero_keeps_its_digits():
    src, index = T([[0, 0], [-50, -50]], dtype=torch.float64), T([[0, 1], [0, 1]])
    found = [
        -ts.scatter_log_softmax(src, index, 0)[0, 0],
        -ts.scatter_log_softmax(src, index[:, 0], 0)[0, 0],
        ts.scatter_logsumexp(src, index, 0)[0, 0],
        ts.scatter_logsumexp(src[1:], index[1:], 0, src.new_zeros(2, 2))[0, 0],
    ]
    assert torch.stack(found).tolist() == pytest.approx([math.exp(-50)] * 4, rel=1e-12, abs=0)


def test_sums_keep_the_type_of_the_source():
    src = T([200, 100], dtype=torch.uint8)
    assert_close(ts.scatter_sum(src, T([0, 0])), T([44], dtype=torch.uint8))


@pytest.mark.parametrize(
    ("name", "expected", "arg"),
    [
        ("scatter_sum", [6, 2, 4], None),
        ("scatter_mul", [6, 2, 4], None),
        ("scatter_mean", [3, 2, 4], None),
        ("scatter_max", [3, 2, 2], [1, 3, 3]),
        ("scatter_min", [1, 2, 2], [0, 3, 3]),
        ("scatter_logsumexp", [math.log(math.e + math.e**2 + math.e**3), 2, 2 + math.log(2)], None),
        ("scatter_std", [2, math.sqrt(2), math.sqrt(2)], None),
        ("segment_mean_coo", [3, 2, 4], None),
        ("segment_max_coo", [3, 2, 2], [1, 3, 3]),
        ("segment_sum_csr", [4, 0, 2], None),
        ("segment_min_csr", [1, 0, 2], [0, 3, 2]),
    ],
)
def test_out(name, expected, arg):
    out, index = torch.full((3,), 2.0), T([0, 2, 2, 3] if "csr" in name else [0, 0, 2])
    result = getattr(ts, name)(
        T([1.0, 3.0, 2.0]), index, out=out, **({} if "csr" in name else {"dim_size": 9})
    )
    assert values_of(result) is out
    assert_close(out, T(expected, dtype=out.dtype))
    assert arg is None or result[1].tolist() == arg


def test_min_and_max_skip_nan_and_keep_infinities():
    values, arg = ts.scatter_max(T([NAN, 1, NAN, -INF, -INF]), T([0, 0, 1, 2, 2]))
    assert (values.tolist(), arg.tolist()) == ([1, 0, -INF], [1, 5, 3])
    assert ts.scatter_logsumexp(T([-INF, -INF]), T([1, 1])).tolist() == [0, -INF]


@pytest.mark.parametrize(
    "function",
    [lambda x: ts.scatter(x, T([0, 0]), reduce="max"), lambda x: ts.segment_min_csr(x, T([0, 2]))[0]],
)
def test_the_first_of_tied_elements_takes_the_gradient(function):
    src = T([3.0, 3.0], requires_grad=True)
    function(src).backward()
    assert src.grad.tolist() == [1, 0]


def test_the_gradient_of_a_product_at_zero():
    src = T([2.0, 0.0, 3.0], requires_grad=True)
    ts.scatter_mul(src, T([0, 0, 0])).backward()
    assert src.grad.tolist() == [0, 6, 0]


def test_integer_means():
    src, index = T([-1, -2, 1, 2, -2, -2]), T([0, 0, 1, 1, 2, 2])
    assert ts.scatter_mean(src, index).tolist() == [-2, 1, -2]
    assert ts.segment_mean_coo(src, index).tolist() == [-1, 1, -2]
    assert ts.segment_mean_coo(src, index, T([0, 1, -1])).tolist() == [-1, 2, -2]
    assert ts.scatter_mean(src, index, out=T([0, 1, -1])).tolist() == [-2, 2, -3]
    assert ts.segment_mean_csr(src, T([0, 2, 4, 6, 6])).tolist() == [-1, 1, -2, 0]


def test_biased_std():
    assert_close(ts.scatter_std(T([1.0, 3.0]), T([0, 0]), unbiased=False), T([1.0]))


@pytest.mark.parametrize(
    ("dtype", "scales"),
    [(torch.float32, [1e20, 1e-25, 1, 1e38, 2e-38]), (torch.float64, [1e200, 1e-200, 1, 5e307, 3e-308])],
    ids=str,
)
def test_std_of_terms_whose_squares_are_out_of_range(dtype, scales):
    scales, index = T(scales, dtype=dtype), torch.arange(5).repeat_interleave(3)
    src = (scales[:, None] * T([1, 2, 3])).flatten().requires_grad_()
    found = ts.scatter_std(src, index)
    assert_close(found, scales, rtol=1e-5, atol=0)
    assert_close(
        torch.autograd.grad(found.sum(), src)[0], T([-0.5, 0, 0.5] * 5, dtype=dtype), rtol=0, atol=1e-5
    )


def test_std_with_an_out_of_another_magnitude():
    src, out = T([1e-25, 3e-25, 1e30, 1e30, 1e20, 3e20]), T([4.0, 1e-20, 1])
    ts.scatter_std(src, T([0, 0, 1, 1, 2, 2]), out=out)
    assert_close(out, T([2, 1e-10, math.sqrt(2) * 1e20]), rtol=1e-5, atol=0)


@pytest.mark.parametrize("how", SEGMENT)
def test_empty_inputs(how):
    src, index = torch.zeros(0, 2, requires_grad=True), T([], dtype=torch.int64)
    assert (
        ts.scatter(src, index, 0, reduce=how).shape == ts.segment_csr(src, index, reduce=how).shape == (0, 2)
    )
    out = ts.segment_coo(src, index, dim_size=3, reduce=how)
    assert out.tolist() == [[0, 0]] * 3
    assert torch.autograd.grad(out.sum(), src)[0].shape == (0, 2)
    assert ts.gather_csr(src, index).shape == ts.gather_coo(out, index).shape == (0, 2)


BATCHED = T([[0, 2, 5], [1, 1, 6]])
FUNCTIONS = {
    "sum": lambda x: ts.scatter_sum(x, INDEX),
    "mul": lambda x: ts.scatter_mul(x, GRID.T, 1, x[:, :5].clone()),
    "mean": lambda x: ts.scatter_mean(x, INDEX, 1, x[:, :5].clone()),
    "max": lambda x: ts.scatter_max(x, GRID.T, dim_size=5)[0],
    "min": lambda x: ts.scatter_min(x, INDEX, 1, x[:, :5] * 0.9)[0],
    "coo": lambda x: ts.gather_coo(ts.segment_mean_coo(x, SORTED[None]), SORTED[None]),
    "csr": lambda x: ts.gather_csr(ts.segment_csr(x, BATCHED, reduce="max"), BATCHED),
    "softmax": lambda x: ts.scatter_softmax(x, GRID.T) + ts.scatter_log_softmax(x, INDEX),
    "logsumexp": lambda x: ts.scatter_logsumexp(x, GRID.T, 1, x[:, :5].clone()),
    "std": lambda x: ts.scatter_std(x, INDEX),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients(name):
    inputs = (draw(2, 6).requires_grad_(),)
    assert gradcheck(FUNCTIONS[name], inputs, check_forward_ad=True)
    assert gradgradcheck(FUNCTIONS[name], inputs, fast_mode=True)


@pytest.mark.parametrize("name", some(FUNCTIONS, "max", "csr", "coo"))
def test_compiled(name):
    inputs = (draw(2, 6).requires_grad_(),)
    torch.compiler.reset()
    compiled = torch.compile(FUNCTIONS[name], backend="aot_eager", fullgraph=True, dynamic=True)
    assert_close(with_gradients(compiled, inputs), with_gradients(FUNCTIONS[name], inputs))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", CALLABLES)
def test_scripted_and_saved(name):
    function, file = getattr(ts, name), io.BytesIO()
    torch.jit.save(torch.jit.script(function), file)
    module = torch.jit.load(io.BytesIO(file.getvalue()))
    defaults = function.__defaults__  # which a saved function loses

    def loaded(src, index):
        return module(src, index, *defaults)

    src = draw(5 if "gather" in name else 6).requires_grad_()
    index = INDPTR if "csr" in name else SORTED
    assert_close(loaded(src, index), function(src, index))
    assert_close(torch.jit.trace(function, (src, index))(src * 2, index), function(src * 2, index))
    assert_close(*(with_gradients(lambda x, f=f: values_of(f(x, index)), [src]) for f in (loaded, function)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "name", [name for name in CALLABLES if "dim_size" in signature(getattr(ts, name)).parameters]
)
def test_a_trace_follows_a_size(name):
    def function(src, index, nodes):
        return getattr(ts, name)(src, index, dim_size=nodes.size(0))

    traced, file = torch.jit.trace(function, (draw(6), SORTED, torch.empty(4))), io.BytesIO()
    torch.jit.save(traced, file)
    inputs = draw(6), SORTED + 2, torch.empty(7)
    for each in (traced, torch.jit.load(io.BytesIO(file.getvalue()))):
        assert_close(each(*inputs), function(*inputs))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_script_keeps_a_write_to_out():
    @torch.jit.script
    def function(src, index):
        out = torch.zeros(4)
        ts.scatter_add(src, index, 0, out)
        return out * 2

    for _ in range(3):  # TorchScript optimises after the first calls
        assert function(torch.ones(6), INDEX).tolist() == [4, 0, 6, 2]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, out: ts.scatter_max(x, T([0, 9, 1]), out=out), IndexError, r"index\[1\] = 9"),
        (lambda x, out: ts.scatter_sum(x, T([0, -1, 1])), IndexError, r"index\[1\] = -1"),
        (lambda x, out: ts.scatter_sum(x, T([0, 1]), out=out), ValueError, "does not broadcast"),
        (lambda x, out: ts.scatter_sum(x, x, out=out), TypeError, "integers"),
        (lambda x, out: ts.scatter_sum(x.double(), T([0, 1, 1]), out=out), TypeError, "without loss"),
        (lambda x, out: ts.scatter(x, T([0, 1, 1]), reduce="amax"), ValueError, "reduce must be"),
        (lambda x, out: ts.segment_coo(x, T([0, 1, 1]), reduce="mul"), ValueError, "reduce must be"),
        (lambda x, out: ts.segment_coo(x, T([1, 0, 1]), out), ValueError, "not sorted"),
        (lambda x, out: ts.segment_coo(x.expand(2, 3), T([[0, 0, 1], [1, 0, 1]])), ValueError, "sorted"),
        (lambda x, out: ts.segment_csr(x, T([0, 2, 1, 3]), out), ValueError, "ascend"),
        (lambda x, out: ts.segment_csr(x, T([0, 1, 2, 4]), out), ValueError, "only 3 entries"),
        (lambda x, out: ts.segment_csr(x, T([0, 3]), out), ValueError, "out must have shape"),
        (lambda x, out: ts.segment_csr(x, torch.zeros(0, 2, dtype=torch.int64)), ValueError, "axes"),
        (lambda x, out: ts.segment_csr(x.expand(2, 3), T([[0, 4], [2, 3]])), ValueError, "within"),
        (lambda x, out: ts.gather_csr(x, T([0, 3]), out), ValueError, "1 segments"),
        (lambda x, out: ts.gather_csr(x, T([0, 1, 2, -3])), ValueError, "ascend"),
        (lambda x, out: ts.gather_coo(x, T([0, 1, 3]), out), IndexError, r"index\[2\] = 3"),
        (lambda x, out: ts.scatter_softmax(x.long(), T([0, 1, 1])), ValueError, "floating"),
    ],
)
def test_bad_input(call, error, message):
    out = torch.zeros(3)
    with pytest.raises(error, match=message):
        call(torch.ones(3), out)
    assert not out.any()


@pytest.mark.parametrize("name", ["mean", "max", "min", "logsumexp"])
@pytest.mark.parametrize("index", [T([[70, 3, 70], [0, 99, 5]]), T([70, 3, 70])], ids=["elements", "rows"])
def test_a_few_updates_of_a_large_out(monkeypatch, name, index):
    def outcome():
        torch.manual_seed(0)
        src, old = (torch.randn(2, length, dtype=torch.float64, requires_grad=True) for length in (3, 100))
        out = old.clone()
        found = getattr(ts, f"scatter_{name}")(src, index, out=out)
        return out, found, torch.autograd.grad(out.square().sum(), (src, old))

    found = outcome()
    monkeypatch.setattr(ts._touched, "_OUTPUTS_AN_ENTRY", 100)
    torch.testing.assert_close(found, outcome())


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_they_need_no_memory_for_the_other_outputs(reduce):
    out = torch.zeros(1 << 20)
    with torch.profiler.profile(profile_memory=True) as profiler:
        ts.scatter(T([2.0, 2.0]), T([7, 7]), out=out, reduce=reduce)
    assert max(event.cpu_memory_usage for event in profiler.events()) in range(1, 1000)
    assert out.sum() == out[7] == 2


def test_install_refuses_to_follow_the_real_module(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_scatter", types.ModuleType("torch_scatter"))
    with pytest.raises(RuntimeError, match="already imported"):
        compat.install()


PYG = """
import sys
import keyfold.compat
from keyfold.compat import torch_scatter as ours
assert "torch_scatter" not in sys.modules
keyfold.compat.install()
keyfold.compat.install()
import torch, torch_scatter, torch_scatter.composite.std
from torch_scatter.scatter import scatter_sum
from torch_scatter.utils import broadcast
assert torch_scatter is ours and callable(torch_scatter.scatter) and torch_scatter.__version__ == "2.1.2"

import torch_geometric as pyg
from torch_geometric.nn import aggr
from torch_geometric.utils._scatter import scatter_argmax
assert pyg.typing.WITH_TORCH_SCATTER

def results():
    torch.manual_seed(0)
    x = torch.randn(6, 3, dtype=torch.float64, requires_grad=True)
    index, ptr = torch.tensor([0, 0, 2, 2, 2, 3]), torch.tensor([0, 2, 2, 5, 6])
    edges = pyg.EdgeIndex(torch.stack([index.flip(0), index]), sparse_size=(6, 6), sort_order="col")
    pools = [aggr.MaxAggregation(), aggr.MinAggregation(), aggr.MeanAggregation(), aggr.SoftmaxAggregation()]
    found = [pool(x, ptr=ptr) for pool in pools] + [pyg.utils.softmax(x, ptr=ptr)]
    found += [pyg.nn.SAGEConv(3, 2, aggr=how).double()(x, edges) for how in ("max", "min")]
    gradients = [torch.autograd.grad(each.square().sum(), x) for each in found]
    return found, gradients, [scatter_argmax(x[:, 0], each)[[0, 2, 3]] for each in (index, edges[1])]

with_it = results()
pyg.typing.WITH_TORCH_SCATTER = False
torch.testing.assert_close(with_it, results())
"""


def test_pyg_gives_the_same_results_with_it_installed():
    subprocess.run([sys.executable, "-c", PYG], check=True)


def test_it_reaches_a_pyg_that_was_imported_first():
    imports = "import keyfold.compat\n"
    program = PYG.replace(imports, f"import torch_geometric\n{imports}", 1)
    subprocess.run([sys.executable, "-c", program], check=True)
