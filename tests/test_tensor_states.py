"""Tensors without their memory, inference tensors, and a default device that is not the call's."""

import pytest
import torch

import keyfold as kf
from keyfold.compat import torch_scatter

CALLS = [
    lambda target, index, src: kf.index_add_(target, 0, index, src),
    lambda target, index, src: kf.scatter_reduce_(target, 0, index, src, "amax"),
    lambda target, index, src: kf.at(target, index, src),
    lambda target, index, src: kf.bincount(index, src, out=target),
]


def operands():
    return torch.zeros(4), torch.tensor([0, 1, 1, 3]), torch.ones(4)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize(
    ("view", "kept"), [(slice(4), 0), (slice(4), 3), (slice(4, 8), 7), (slice(0, 8, 2), 6)]
)
def test_a_storage_that_was_freed_or_shrunk(call, position, view, kept):
    args = list(operands())
    args[position] = args[position].repeat(2)[view]
    args[position].untyped_storage().resize_(kept * args[position].itemsize)
    with pytest.raises(ValueError, match="was freed or shrunk"):
        call(*args)


def test_a_storage_that_is_just_large_enough():
    src = torch.ones(8)[::2]
    src.untyped_storage().resize_(7 * 4)
    assert kf.aggregate(src, [0, 0, 1, 1]).tolist() == [2, 2]


def test_a_freed_storage_beside_numpy_or_in_backward():
    _, index, src = operands()
    result = kf.aggregate(src.requires_grad_(), index)
    index.untyped_storage().resize_(0)
    for call in (lambda: kf.aggregate(src.detach().numpy(), index), result.sum().backward):
        with pytest.raises(ValueError, match="was freed or shrunk"):
            call()


@pytest.mark.parametrize("call", CALLS)
def test_an_inference_tensor_is_written_only_in_inference_mode(call):
    with torch.inference_mode():
        target, index, src = operands()
    with pytest.raises(RuntimeError, match="is an inference tensor"):
        call(target, index, src)
    assert not target.any()
    with torch.inference_mode():
        call(target, index, src)
    assert target.any()


@pytest.mark.parametrize(
    "call",
    [
        lambda src, index: kf.aggregate(src, index, "amax", fill=-1e9),
        lambda src, index: kf.aggregate(src, kf.group(index), weights=[1, 2, 3, 4]),
        lambda src, index: kf.aggregate(src, kf.segments(index), "prod"),
        lambda src, index: kf.index_add(src, 0, index, -1e9),
        lambda src, index: kf.softmax(src, index),
        lambda src, index: torch_scatter.scatter_max(src, index)[0],
    ],
)
def test_the_default_device_is_not_used(call):
    def run():
        result = call(src, index)
        return result.tolist(), torch.autograd.grad(result.sum(), src)[0].tolist()

    src, index = torch.ones(4, dtype=torch.float16, requires_grad=True), operands()[1]
    with torch.device("meta"):
        under_meta = run()
    assert under_meta == run()
