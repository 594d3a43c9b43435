"""The parameters of CANN's own test tables, which lie outside the project. `--all-cases` runs every one."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import keyfold as kf
import reference

CASES = Path(os.environ.get("CANN_CASES", ""))
SMALL = 5000  # elements: what the interpreter can afford
SLAB = 2**22  # terms that the reference reduces at once


def pytest_generate_tests(metafunc):
    if not CASES.is_file():
        metafunc.parametrize("case", [pytest.param(None, marks=pytest.mark.skip(reason="no outside cases"))])
        return
    cases = [json.loads(line) | {"seed": seed} for seed, line in enumerate(CASES.read_text().splitlines())]
    if not metafunc.config.getoption("--all-cases"):
        cases = [case for case in cases if case["max_numel"] <= SMALL][::12]
    metafunc.parametrize("case", cases, ids=lambda case: f"{case['seed']}-{case['op']}")


def _draw(rng, case, name, limit=None):
    shape, dtype, bounds = case["shapes"][name], np.dtype(case["dtypes"][name]), case["value_ranges"][name]
    if isinstance(bounds, dict):
        values = rng.normal(rng.uniform(*bounds["mean"]), rng.uniform(*bounds["std"]), shape)
        return np.asarray(values if reference.is_inexact(dtype) else values.astype(np.int64)).astype(dtype)
    if reference.is_inexact(dtype):
        share = rng.random(shape, np.float32)
        return np.asarray(bounds[0] * (1 - share) + bounds[1] * share).astype(dtype)
    values = rng.integers(*bounds, shape, endpoint=True)
    return np.asarray(values if limit is None else np.clip(values, 0, limit - 1)).astype(dtype)


def _check_bincount(backend, rng, case):
    dtype = case["dtypes"].get("out")
    args = _draw(rng, case, "self"), _draw(rng, case, "weights"), case["minlength"]
    backend.check(kf.bincount, *args, dtype=dtype and np.dtype(dtype))


def _check_elements(backend, rng, case):
    old = _draw(rng, case, "self")
    index = _draw(rng, case, "index", (old.shape or (1,))[case["dim"]])
    src = _draw(rng, case, "src") if "src" in case["shapes"] else _draw(rng, case, "value").item()
    if not isinstance(src, np.ndarray) and not reference.is_inexact(old.dtype):
        src = (
            np.array(int(src)).astype(old.dtype).item()
        )  # keyfold refuses a scalar that it would have to cut
    if case["reduce"] == "none":
        backend.check(kf.scatter, old, case["dim"], index, src)
    else:
        reduce = {"add": "sum", "mul": "prod"}[case["reduce"]]
        backend.check(
            kf.scatter_reduce, old, case["dim"], index, src, reduce, include_self=case["include_self"]
        )


def _check_rows(backend, rng, case):
    old, src = _draw(rng, case, "self"), _draw(rng, case, "src")
    index = _draw(rng, case, "index", len(old))
    pos = np.argsort(index, axis=None, kind="stable").reshape(index.shape).astype(index.dtype)
    result = backend.run(kf.scatter_add_with_sorted, old, src, index.ravel()[pos], pos)
    assert result.shape == old.shape
    result, old, src = result.reshape(len(old), -1), old.reshape(len(old), -1), src.reshape(index.size, -1)
    step = max(SLAB // index.size, 1)
    for start in range(0, old.shape[1], step):
        slab = np.s_[:, start : start + step]
        reference.check(result[slab], reference.index_add(old[slab], 0, index.ravel(), src[slab]))


CHECKS = {
    "bincount": _check_bincount,
    "scatter_add_rows": _check_rows,
    "scatter_add_with_sorted": _check_rows,
}


def test_case(backend, case):
    if backend.interpreted and case["max_numel"] > SMALL:
        pytest.skip("too large for the interpreter")
    CHECKS.get(case["op"], _check_elements)(backend, np.random.default_rng(case["seed"]), case)
