"""The reference in place of the CPU's kernels, for tests of the layers above them.

Derivatives and batches pose hundreds of different problems, and compiling a kernel for each takes many
minutes. `--all-cases` does that; `test_kernels_give_the_same_gradients` always does it for a spread.
"""

import numpy as np
import pytest

import reference
from comparison import host, widen
from keyfold.backends.cpu import backend
from keyfold.faults import BadData
from keyfold.problem import Fresh


def _keys(index, shape=None, dim=0):
    """The index with -1 for a dropped entry, broadcast to `shape` if that is given."""
    values = host(index.array).astype(np.int64)
    ignored = values == index.ignore
    values = np.where(values < 0, values + index.size * index.wrap, values)
    inside = (values >= 0) & (values < index.size)
    if (index.invalid != "skip" and not (inside | ignored).all()) or (
        index.ascends and (np.diff(values[inside]) < 0).any()
    ):
        raise BadData
    keys = np.where(inside & ~ignored, values, -1)
    return keys if shape is None else _spread(keys, shape, dim)


def _spread(array, shape, dim):
    return np.broadcast_to(reference._along(array, dim, len(shape)) if array.ndim == 1 else array, shape)


def _rows(array, index, dim=0):
    return host(array) if index is None else reference.take(array, _keys(index), dim=dim).value


def scatter(lib, problem, form, out, arg):
    dim, target, terms = problem.dim, problem.target, _rows(problem.src, problem.gather, problem.dim)
    keys = _keys(problem.index, terms.shape, dim)
    if problem.gather is not None:
        keys = np.where(_keys(problem.gather, terms.shape, dim) < 0, -1, keys)
    old = np.full_like(host(out), target.fill) if isinstance(target, Fresh) else host(target)
    found = reference.combine(
        old,
        reference._slots(old.shape, dim, keys),
        terms.ravel(),
        problem.reduce,
        problem.include_self,
        None if problem.weights is None else np.broadcast_to(host(problem.weights), terms.shape).ravel(),
        problem.omit_nan,
        None if arg is None else _spread(np.arange(terms.shape[dim]), terms.shape, dim).ravel(),
    )
    for array, expected in [(out, found)] if arg is None else zip((out, arg), found, strict=True):
        host(array)[...] = expected.value


def take(lib, problem, form, out):
    slots = reference._slots(problem.src.shape, problem.dim, _keys(problem.index, out.shape, problem.dim))
    src = host(problem.src)
    host(out)[...] = np.append(src, np.zeros(1, src.dtype))[slots].reshape(out.shape)


@np.errstate(all="ignore")
def dots(lib, problem, out):
    products = widen(_rows(problem.left, problem.index)) * widen(_rows(problem.right, problem.gather))
    kept = (_keys(problem.index) >= 0) & (problem.gather is None or _keys(problem.gather) >= 0)
    host(out)[...] = np.where(kept[:, None], products.sum(2), 0)


@pytest.fixture(autouse=True)
def plain_kernels(request, monkeypatch):
    """Acts on each test here that does not ask for `real_kernels`."""
    if "real_kernels" not in request.fixturenames and not request.config.getoption("--all-cases"):
        for function in (scatter, take, dots):
            monkeypatch.setattr(backend, function.__name__, function)


@pytest.fixture
def real_kernels():
    """Keeps the CPU's own kernels."""
