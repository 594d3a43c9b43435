"""The kernel that spreads, over the shapes that it treats apart, and its exponential."""

import numpy as np
import pytest
import torch

import keyfold as kf
from keyfold.arrays import tensors
from keyfold.compat import torch_scatter
from keyfold.prepared.calls import forget
from support import draw, draw_index


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize(
    ("shape", "dim"), [((1500,), 0), ((700, 3), 0), ((2, 300, 8), 1), ((3, 600), 1), ((9, 300), 0)]
)
def test_shapes_with_dropped_entries(backend, rng, shape, dim, log):
    index = draw_index(rng, shape[dim], 8) - 1
    backend.check(kf.softmax, draw(rng, shape), index, dim=dim, log=log, ignore_index=-1)


@pytest.mark.parametrize("shape", [(50, 3), (20, 300)])
def test_an_index_for_each_element(rng, shape):
    src, index = torch.tensor(draw(rng, shape)), torch.tensor(draw_index(rng, shape, 4))
    columns = [kf.softmax(*pair) for pair in zip(src.T, index.T, strict=True)]
    assert torch.equal(torch_scatter.scatter_softmax(src, index, 0), torch.stack(columns, 1))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_exponential_over_its_whole_range(dtype):
    """Beside a 0, so small a term leaves the sum at 1, and its share is its power."""
    facts = np.finfo(dtype)
    terms = np.linspace(np.log(facts.smallest_subnormal) - 3, np.log(facts.eps) - 1, 20_000, dtype=dtype)
    shares = kf.softmax(np.stack([terms, np.zeros_like(terms)]), [0, 0])[0]
    powers = np.exp(terms.astype(np.longdouble))
    assert (abs(shares - powers) <= 2 * facts.eps * powers + facts.smallest_subnormal).all()


def test_the_gradient_has_the_same_bits_when_it_is_differentiable(rng):
    src, grad = (torch.tensor(draw(rng, (300, 5))) for _ in range(2))
    out = kf.softmax(src.requires_grad_(), draw_index(rng, 300, 9) - 1, ignore_index=-1)
    (composed,), (fused,) = (torch.autograd.grad(out, src, grad, create_graph=each) for each in (True, False))
    assert composed.requires_grad
    assert torch.equal(composed, fused)


@pytest.mark.parametrize("log", [False, True])
def test_the_result_may_be_written_before_the_backward_pass(log):
    src = torch.tensor([1.0, 2, 3], requires_grad=True)
    (found,) = torch.autograd.grad(kf.softmax(src, [0, 0, 0], log=log).mul_(2)[0], src)
    (right,) = torch.autograd.grad(2 * (src.log_softmax if log else src.softmax)(0)[0], src)
    torch.testing.assert_close(found, right)


@pytest.mark.parametrize(("given", "copies"), [((4, 50, 1, 1), 0), ((1, 50, 3, 2), 0), ((4, 50, 3, 1), 1)])
def test_a_broadcast_index_is_copied_only_if_its_axes_do_not_merge(rng, monkeypatch, given, copies):
    src, index = torch.tensor(draw(rng, (4, 50, 3, 2))), torch.tensor(draw_index(rng, given, 5))
    expected, copied = torch_scatter.scatter_softmax(src, index.expand(src.shape).clone(), 1, 5), []
    forget()
    monkeypatch.setattr(tensors, "copy", lambda array: copied.append(array) or array.contiguous())
    assert torch.equal(torch_scatter.scatter_softmax(src, index, 1, 5), expected)
    assert len(copied) == copies


@pytest.mark.filterwarnings("error")
def test_a_logarithm_beyond_half_precision_is_silent():
    assert kf.softmax(np.float16([20, -65504]), [0, 0], log=True).tolist() == [0, -np.inf]
