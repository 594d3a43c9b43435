"""The peers of `Rows`. One that can only make a new array then adds it to the target, as a user would."""

from collections.abc import Callable
from typing import Any

import numpy as np

from keyfold.bench.workload import Call, Operands, peer
from keyfold.bench.workloads.counts import wide_index
from keyfold.bench.workloads.rows import Rows
from keyfold.core.reductions import REDUCTIONS

UFUNCS = {"sum": np.add, "mean": np.add, "prod": np.multiply, "amin": np.minimum, "amax": np.maximum}
_HALVES = ("float16", "bfloat16")


def _starter(w: Rows, a: Operands) -> Call:
    """Gives the array to reduce into."""
    if w.result == "new":
        src, shape = a.src, w.shape
        if a.xp is np:
            return lambda: np.zeros(shape, src.dtype)
        return (lambda: src.new_ones(shape)) if w.reduce == "prod" else lambda: src.new_zeros(shape)
    target = a.target
    if w.result == "in place":
        return lambda: target
    return target.copy if a.xp is np else target.clone


def _finisher(w: Rows, a: Operands) -> Callable[[Any], Any]:
    """Takes a new array of sums to the workload's result."""
    if w.result == "new":
        return lambda sums: sums
    add, target, in_place = a.xp.add, a.target, w.result == "in place"
    return lambda sums: add(sums, target, out=target if in_place else sums)


def _averaged(w: Rows, a: Operands, sums: Call) -> Call | None:
    """A sum as it is, and a mean as PyG makes it, which is faster than PyTorch's own."""
    if w.reduce != "mean":
        return sums if w.reduce == "sum" else None
    index, size, lined_up = a.index, w.size, _along_dim(w)
    ones = a.src.new_ones((), dtype=a.xp.float32).expand(w.entries)
    return lambda: sums().div_(
        ones.new_zeros(size).scatter_add_(0, wide_index(index), ones).clamp_(min=1).view(lined_up)
    )


def _along_dim(w: Rows) -> tuple[int, ...]:
    return tuple(-1 if axis == w.dim else 1 for axis in range(len(w.shape)))


def _is_matrix(w: Rows) -> bool:
    return len(w.row) == 1 and w.dim == 0


@peer(Rows, "index_add_", "torch", modes=True)
def _index_add(w: Rows, a: Operands) -> Call | None:
    start, dim, index, src = _starter(w, a), w.dim, a.index, a.src
    return _averaged(w, a, lambda: start().index_add_(dim, wide_index(index), src))


@peer(Rows, "scatter_add_", "torch", modes=True)
def _scatter_add(w: Rows, a: Operands) -> Call | None:
    # PyTorch's fast path for an expanded index takes only int64.
    start, dim, index, src = _starter(w, a), w.dim, a.index.view(_along_dim(w)), a.src
    return _averaged(w, a, lambda: start().scatter_add_(dim, index.long().expand_as(src), src))


@peer(Rows, "scatter_reduce_", "torch", modes=True)
def _scatter_reduce(w: Rows, a: Operands) -> Call | None:
    if w.reduce == "sum":
        return None
    start, dim, index, src, reduce = _starter(w, a), w.dim, a.index.view(_along_dim(w)), a.src, w.reduce
    with_self = reduce == "prod"
    return lambda: start().scatter_reduce_(
        dim, index.long().expand_as(src), src, reduce, include_self=with_self
    )


@peer(Rows, "index_reduce_", "torch", devices=("cuda", "npu"), modes=True)
def _index_reduce(w: Rows, a: Operands) -> Call | None:
    if w.reduce == "sum":
        return None
    start, dim, index, src, reduce = _starter(w, a), w.dim, a.index, a.src, w.reduce
    return lambda: start().index_reduce_(dim, wide_index(index), src, reduce, include_self=reduce == "prod")


@peer(Rows, "embedding_dense_backward", "torch", devices=("cuda", "npu"), group="deterministic")
def _embedding_backward(w: Rows, a: Operands) -> Call | None:
    if w.reduce not in ("sum", "mean") or not _is_matrix(w) or not a.src.is_floating_point():
        return None
    backward, finish = a.xp.ops.aten.embedding_dense_backward.default, _finisher(w, a)
    src, index, size, by_frequency = a.src, a.index, w.size, w.reduce == "mean"
    return lambda: finish(backward(src, wide_index(index), size, -1, by_frequency))


@peer(Rows, "np.ufunc.at", "numpy")
def _ufunc_at(w: Rows, a: Operands) -> Call | None:
    if w.route != "index" or w.dtype in _HALVES:  # NumPy has no fast loop for half precision
        return None
    start, reduce_at, index, src = _starter(w, a), UFUNCS[w.reduce].at, a.index, a.src
    facts, where = REDUCTIONS[w.reduce], (slice(None),) * w.dim + (index,)
    by_column = _is_matrix(w) and w.row[0] <= 16  # only the 1-D form is fast

    def call() -> np.ndarray:
        out = start()
        if facts.identity:
            out[...] = facts.identity
        if by_column:
            for column, terms in zip(out.T, src.T, strict=True):
                reduce_at(column, index, terms)
        else:
            reduce_at(out, where, src)
        if facts.divides:
            out /= np.maximum(np.bincount(index, minlength=w.size), 1).reshape(_along_dim(w))
        elif facts.selects:
            out[out == facts.identity] = facts.fill
        return out

    return call


@peer(Rows, "numpy-groupies", "numpy", needs="numpy_groupies", compiles=True)
def _groupies(w: Rows, a: Operands) -> Call | None:
    from numpy_groupies import aggregate_nb

    if w.route != "index" or w.dtype in _HALVES:
        return None
    assert aggregate_nb is not None
    finish, index, src, size, dim = _finisher(w, a), a.index, a.src, w.size, w.dim if w.row else None
    function: Any = w.reduce.removeprefix("a")
    fill = int(REDUCTIONS[w.reduce].fill)
    return lambda: finish(aggregate_nb(index, src, function, size, fill, dtype=src.dtype, axis=dim))


@peer(Rows, "jax segment_sum", "jax", devices=("cuda",), compiles=True)
def _segment_sum(w: Rows, a: Operands) -> Call | None:
    if w.reduce != "sum" or w.dim or w.result == "copy":
        return None
    jax, src, index, size, ascends = a.xp, a.src, a.index, w.size, w.route == "sorted"
    if w.result == "new":
        new = jax.jit(jax.ops.segment_sum, static_argnums=(2, 3))
        return lambda: new(src, index, size, ascends).block_until_ready()
    add = jax.jit(_add_in_jax, static_argnums=3, donate_argnums=0)  # donation is JAX's way to work in place
    target = jax.numpy.array(a.target, copy=True).block_until_ready()

    def call() -> Any:
        nonlocal target
        target = add(target, src, index, ascends).block_until_ready()
        return target

    return call


def _add_in_jax(target: Any, src: Any, index: Any, ascends: bool) -> Any:
    return target.at[index].add(src, indices_are_sorted=ascends)


def _prepared(w: Rows, a: Operands) -> tuple[Any, Any, Callable[[Any], Any]]:
    """32-bit offsets and positions, and the finisher. Empty groups are left out where that saves work."""
    offsets, pos = (a.xp.asarray(each, dtype=a.xp.int32) for each in (a.offsets, a.pos))
    filled = offsets[1:] > offsets[:-1]
    if w.result != "in place" or 2 * int(filled.sum()) > w.size:
        return offsets, pos, _finisher(w, a)
    target, touched = a.target, a.xp.where(filled)[0]

    def add_to_touched(sums: Any) -> Any:
        if a.xp is not np:
            return target.index_add_(0, touched, sums)
        target[touched] += sums
        return target

    return a.xp.concatenate([offsets[:-1][filled], offsets[-1:]]), pos, add_to_touched


@peer(Rows, "embedding_bag", "torch")
def _embedding_bag(w: Rows, a: Operands) -> Call | None:
    if w.route == "index" or w.reduce not in ("sum", "mean", "amax"):
        return None
    offsets, pos, finish = _prepared(w, a)
    bag, src, mode = a.xp.nn.functional.embedding_bag, a.src, w.reduce.removeprefix("a")
    return lambda: finish(bag(pos, src, offsets, mode=mode, include_last_offset=True))


def _matrix_values(w: Rows, a: Operands) -> Any:
    """What a matrix holds that sums or averages rows when it multiplies them."""
    counts = a.offsets[1:] - a.offsets[:-1]
    values = 1 / counts[a.sorted_index] if w.reduce == "mean" else a.xp.ones_like(a.pos)
    return a.xp.asarray(values, dtype=a.src.dtype)


@peer(Rows, "torch.sparse CSR", "torch", devices=("cpu", "cuda"))
def _torch_csr(w: Rows, a: Operands) -> Call | None:
    if w.route == "index" or w.reduce not in ("sum", "mean") or (a.src.is_cpu and w.dtype in _HALVES):
        return None
    torch, src = a.xp, a.src
    matrix = torch.sparse_csr_tensor(a.offsets.int(), a.pos.int(), _matrix_values(w, a), (w.size, w.entries))
    if w.result == "new":
        return lambda: matrix @ src
    target, out = a.target, a.target if w.result == "in place" else None
    return lambda: torch.addmm(target, matrix, src, out=out)


@peer(Rows, "torch.sparse CSR, reduce=", "torch", devices=("cpu",))
def _torch_csr_reduce(w: Rows, a: Operands) -> Call | None:
    if w.route == "index" or w.reduce == "prod":
        return None
    offsets, pos, finish = _prepared(w, a)
    torch, src, reduce = a.xp, a.src, w.reduce
    matrix = torch.sparse_csr_tensor(offsets, pos, src.new_ones(w.entries), (len(offsets) - 1, w.entries))
    return lambda: finish(torch.sparse.mm(matrix, src, reduce))


@peer(Rows, "SciPy CSR", "numpy", needs="scipy")
def _scipy_csr(w: Rows, a: Operands) -> Call | None:
    from scipy.sparse import csr_array  # type: ignore[import-untyped]

    if w.route == "index" or w.reduce not in ("sum", "mean") or w.dtype in _HALVES:
        return None
    offsets, pos, finish = _prepared(w, a)
    matrix, src = csr_array((_matrix_values(w, a), pos, offsets), (len(offsets) - 1, w.entries)), a.src
    return lambda: finish(matrix @ src)


@peer(Rows, "segment_reduce", "torch")
def _segment_reduce(w: Rows, a: Operands) -> Call | None:
    if w.route == "index":
        return None
    offsets, pos, finish = _prepared(w, a)
    torch, src, in_order, facts = a.xp, a.src, w.route == "sorted", REDUCTIONS[w.reduce]
    reduce, empty = w.reduce.removeprefix("a"), torch.where(offsets[1:] == offsets[:-1])[0]
    fills = len(empty) and (facts.selects or facts.divides)

    def call() -> Any:
        rows = src if in_order else src.index_select(0, pos)
        out = torch.segment_reduce(rows, reduce, offsets=offsets, unsafe=True)
        return finish(out.index_fill_(0, empty, facts.fill) if fills else out)

    return call
