"""Inductor's graphs under `accelerate()`."""

import threading

import pytest
import torch
from calls import exhaustive
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import remove_noop_ops
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.testing import assert_close

import keyfold as kf
from keyfold.torch.inductor import ops, rewrite

FUSED, PLAIN = "compiled messages, fused", "compiled scatter"


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def graph(nodes=9, edges=40, width=3):
    torch.manual_seed(edges)
    return torch.randn(nodes, width), torch.randn(edges), *torch.randint(nodes - 1, (2, edges))


def across(index, like):
    return index[:, None].expand(-1, like.shape[1])


def heads(x, w, i, j):
    rows = x[:, None].repeat(1, 2, 1)
    return torch.zeros_like(rows).index_add(0, i, torch.stack([w, -w], 1)[..., None] * rows[j])


def masked(x, w, i, j):
    return torch.ops.aten._unsafe_masked_index_put_accumulate(x, w[:, None] > 0, [i], x[j])


def zeros(x):
    return torch.zeros_like(x)


# Each with the way that it is to be taken.
FORMS = {
    "index_add": (FUSED, lambda x, w, i, j: zeros(x).index_add(0, i, x[j] * w[:, None])),
    "negative": (FUSED, lambda x, w, i, j: zeros(x).index_put((-i,), x[j - 4], accumulate=True)),
    "gather": (FUSED, lambda x, w, i, j: zeros(x).scatter_add(0, across(i, x), x.gather(0, across(j, x)))),
    "embedding": (FUSED, lambda x, w, i, j: zeros(x).index_add(0, i, functional.embedding(j, x))),
    "columns": (FUSED, lambda x, w, i, j: x.new_zeros(3, 9).index_add(1, i, x.T.index_select(1, j))),
    "scalars": (FUSED, lambda x, w, i, j: x.new_zeros(9).index_add(0, i, w * x[:, 0][j])),
    "heads": (FUSED, heads),
    "mean": (FUSED, lambda x, w, i, j: zeros(x).index_reduce(0, i, x[j], "mean", include_self=False)),
    "weighted amax": (
        PLAIN,
        lambda x, w, i, j: zeros(x).index_reduce(0, i, x[j] * w[:, None], "amax", include_self=False),
    ),
    "a weight for each column": (PLAIN, lambda x, w, i, j: zeros(x).index_add(0, i, x[j] * x[0])),
    "a narrow source": (PLAIN, lambda x, w, i, j: zeros(x).index_add(0, i, w[:, None] * x[j].sin())),
    "zeros that take part": ("index_reduce", lambda x, w, i, j: zeros(x).index_reduce(0, i, x[j], "amax")),
    "alpha": ("index_add", lambda x, w, i, j: zeros(x).index_add(0, i, x[j], alpha=2)),
    "two weights": (FUSED, lambda x, w, i, j: zeros(x).index_add(0, i, w[:, None] * x[j] * x[i, :1])),
    "a divisor": (FUSED, lambda x, w, i, j: zeros(x).index_add(0, i, x[j] / w[:, None].exp() * x[i, :1])),
    "a dividend": (PLAIN, lambda x, w, i, j: zeros(x).index_add(0, i, w[:, None] / x[j].exp())),
    "a target": (FUSED, lambda x, w, i, j: x.index_add(0, i, x[j] * w[:, None])),
    "a computed target": (FUSED, lambda x, w, i, j: x.sin().index_put((-i,), x[j], accumulate=True)),
    "a target and built terms": ("index_add_", lambda x, w, i, j: x.index_add(0, i, x[j].sin())),
    "a target that is left out": (
        "scatter_reduce_",
        lambda x, w, i, j: x.scatter_reduce(0, across(i, x), x[j], "sum", include_self=False),
    ),
    "some columns": ("scatter_add", lambda x, w, i, j: zeros(x).scatter_add(0, i[:, None], x[j, :1])),
    "elements": ("scatter_add", lambda x, w, i, j: zeros(x).scatter_add(0, torch.stack([i, j, i], 1), x[j])),
    "one value": ("_index_put_impl_", lambda x, w, i, j: zeros(x).index_put((i,), x[0], accumulate=True)),
    "two indices": (
        "_index_put_impl_",
        lambda x, w, i, j: zeros(x).index_put((i, j % 3), w, accumulate=True),
    ),
    "masked": ("_index_put_impl_", masked),
    "scatter": ("scatter_", lambda x, w, i, j: x.scatter(0, across(i, x), 2, reduce="multiply")),
    "put": ("put_", lambda x, w, i, j: x.put(i, w, accumulate=True)),
}


def rewritten(function, inputs):
    steps = {op: each for op, each in select_decomp_table().items() if op not in ops.TWINS}
    traced = make_fx(function, steps, "fake")(*inputs)
    remove_noop_ops(traced.graph)
    rewrite.rewrite(traced.graph)
    traced.recompile()
    return traced


@pytest.mark.parametrize("name", FORMS)
def test_the_rewrite(name):
    way, function = FORMS[name]
    traced = rewritten(function, graph())
    assert not {node.target for node in traced.graph.nodes} & set(ops.TWINS)
    expected = function(*graph())
    with kf.accelerate() as report:
        assert_close(traced(*graph()), expected)
    assert report.taken == {way: 1}


@pytest.mark.parametrize("exact", [False, True])
def test_a_target_and_two_weights_out_of_range_are_rounded_once(backend, exact):
    if not backend.device:
        pytest.skip("NumPy has no compiler")
    x, w = torch.tensor([[2050], [2**-14]]).half(), torch.tensor([256, 128, 128, 4]).half()[:, None]
    inputs = [each.to(backend.device) for each in (x, w, torch.zeros(4).long(), torch.ones(4).long())]
    traced = rewritten(lambda x, w, i, j: x.index_add(0, i, x[j] * w * w / w.clamp(1, 2)), inputs)
    with kf.accelerate(exact=exact) as report:
        assert traced(*inputs).tolist() == [[2054], [2**-14]]  # 2053 and a little
    assert report.taken == {FUSED: 1}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_weights_do_not_overflow_where_the_terms_do_not(dtype):
    def spread(x, w, i):
        return zeros(x).index_add(0, i, x[i] / w), x.index_add(0, i, x[i] * w**-0.75 * w**-0.75)

    least = torch.full((2, 1), torch.finfo(dtype).tiny / 16, dtype=dtype)
    inputs = least.repeat(1, 2), least, torch.arange(2)
    traced, expected = rewritten(spread, inputs), spread(*inputs)
    with kf.accelerate():
        assert_close(traced(*inputs), expected)


def test_an_update_in_place_reads_its_inputs_as_they_were():
    target, index = torch.tensor([1.0, 0]), torch.tensor([0, 0, 1])
    with kf.accelerate():
        ops.WRITING_TWINS[torch.ops.aten.scatter_add.default](target, 0, index, target[0].expand(3))
        ops.WRITING_TWINS[torch.ops.aten.index_put.default](index, [index], index, True)
    assert (target.tolist(), index.tolist()) == ([3, 1], [0, 1, 1])


def pulled(function, x, w, i, j):
    x, w = x.requires_grad_(), w.requires_grad_()
    out = function(x, w, i, j)
    return out, torch.autograd.grad(out.square().sum(), (x, w), allow_unused=True, materialize_grads=True)


def test_one_gradient_in_20_runs_and_no_graph_from_before():
    function, sizes = FORMS["index_add"][1], (50, 20_000, 8)
    compiled = torch.compile(function)
    expected = pulled(compiled, *graph(*sizes))
    with kf.accelerate() as report:
        runs = [pulled(compiled, *graph(*sizes)) for _ in range(20)]
    assert report.taken == {FUSED: 40}
    assert len({gradients[0].numpy().tobytes() for _, gradients in runs}) == 1
    assert_close(runs[0], expected, rtol=1e-3, atol=1)
    with torch.compiler.set_stance("fail_on_recompile"):  # both graphs are kept
        pulled(compiled, *graph(*sizes))
        with kf.accelerate() as again:
            pulled(compiled, *graph(*sizes))
    assert again.taken == {FUSED: 2}


def test_exact_sums_in_another_thread_beside_the_programs_own_pass():
    def pool(x, index):
        return x.new_zeros(1, 1).index_add(0, index, x[index + torch.arange(3)])

    seen, found = [], []
    compiled = torch.compile(pool, options={"joint_custom_post_pass": seen.append})
    inputs = torch.tensor([[1e30], [1], [-1e30]]), torch.zeros(3, dtype=torch.int64)
    for exact in (True, False):
        with kf.accelerate(exact=exact):
            thread = threading.Thread(target=lambda: found.append(compiled(*inputs).item()))
            thread.start()
            thread.join()
    assert found == [1, 0]
    assert seen
    assert torch._inductor.config.joint_custom_post_pass is None


@exhaustive
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", [name for name in FORMS if name != "scatter"])  # it has no gradient
def test_each_form_compiles_with_no_atomic(name, dynamic):
    from torch._inductor.utils import run_and_get_code

    function = FORMS[name][1]
    expected = pulled(function, *graph())
    with kf.accelerate():
        found, sources = run_and_get_code(pulled, torch.compile(function, dynamic=dynamic), *graph())
    assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert sources
    assert not any("atomic_add" in source for source in sources)


@exhaustive
@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "GATConv"])
def test_pyg_layers_give_one_gradient(name):
    import torch_geometric

    layer = getattr(torch_geometric.nn, name)(8, 8)
    function, sizes = (lambda x, w, i, j: layer(x, torch.stack([i, j]))), (500, 20_000, 8)
    expected, compiled = pulled(function, *graph(*sizes)), torch.compile(function)
    with kf.accelerate() as report:
        runs = [pulled(compiled, *graph(*sizes)) for _ in range(20)]
    assert report.taken[FUSED] == 40
    assert len({gradients[0].numpy().tobytes() for _, gradients in runs}) == 1
    assert_close(runs[0], expected, rtol=1e-4, atol=1e-4)


@exhaustive
def test_an_embeddings_gradient_does_not_stall():
    table = torch.ones(2, 2, dtype=torch.bfloat16, requires_grad=True)
    with kf.accelerate() as report:
        torch.compile(functional.embedding)(torch.zeros(50, 100, dtype=torch.int64), table).sum().backward()
    assert table.grad.tolist() == [[4992, 4992], [0, 0]]
    assert report.taken == {"embedding_dense_backward": 1}


@exhaustive
def test_an_update_in_place_copies_nothing():
    def update(table, x, i):
        table.index_add_(0, i, x[i])

    (x, _, i, _), compiled = graph(), torch.compile(update)
    table, expected = torch.zeros(2, 1 << 16, 3)
    update(expected, x, i)
    with kf.accelerate():
        compiled(table.clone(), x, i)
        with torch.profiler.profile(profile_memory=True) as profiler:
            compiled(table, x, i)
    assert_close(table, expected)
    assert "aten::index_add_" in {event.name for event in profiler.events()}
    assert max(event.cpu_memory_usage for event in profiler.events()) < table.nbytes
