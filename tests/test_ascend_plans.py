"""Plans for Ascend chips, and `keyfold explain`. tests/ascend takes the plans through Huawei's compiler."""

import re
import subprocess
import sys
import tomllib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton

import keyfold as kf
from keyfold.backends.triton.ascend import chips
from keyfold.backends.triton.ascend.chips import CHIPS
from keyfold.backends.triton.ascend.launch.index import sort_keys
from keyfold.backends.triton.dry_run import planning_for
from keyfold.backends.triton.runtime.recipe import Launch
from keyfold.cli.main import main

ROOT = Path(__file__).parents[1]
B1, B4, A950 = CHIPS["Ascend910B1"], CHIPS["Ascend910B4"], CHIPS["Ascend950PR_9599"]


def blank(*shape, dtype=torch.float32):
    """Stands for an array until `plan_of` makes it."""
    return SimpleNamespace(shape=shape, dtype=dtype)


def index(*shape):
    return blank(*shape, dtype=torch.int64)


def plan_of(chip, function, *args, **kwargs):
    with planning_for(chip):
        args = [torch.empty(arg.shape, dtype=arg.dtype) if hasattr(arg, "shape") else arg for arg in args]
        return kf.explain(function, *args, **kwargs).plan


def launches(plan):
    return [step for step in plan.recipe.steps if isinstance(step, Launch)]


@pytest.mark.parametrize(
    ("entries", "bins", "path", "programs"),
    [
        (4096, 256, "single", [1]),
        (2**24, 2049, "single", [1]),
        (2**24, 2048, "private", [48, 32]),
        (2**24, 2**20, "windows", [48]),
    ],
)
def test_the_paths_of_bincount(entries, bins, path, programs):
    plan = plan_of(B1, kf.bincount, index(entries), blank(entries), length=bins)
    assert (plan.strategy, [step.programs for step in plan.recipe.steps]) == (path, programs)
    assert bool(plan.recipe.workspace) == (path == "private")
    assert plan.recipe.checked_after == 1


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.int64])
def test_vectors_lie_along_rows_of_128_bytes(dtype):
    for size, along in ((128, True), (128 - dtype.itemsize, False)):
        arrays = [blank(rows, size // dtype.itemsize, dtype=dtype) for rows in (100, 5000)]
        plan = plan_of(B1, kf.scatter_add_with_sorted_, *arrays, index(5000))
        assert plan.strategy == "sorted"
        assert (launches(plan)[-1].args[-1].entries == 1) == along


CALLS = [
    (kf.bincount, (index(2**24), blank(2**24), 0), {"length": 1000}),
    (kf.scatter_add_with_sorted_, (blank(2**16, 8192), blank(2**20, 8192), index(2**20)), {}),
    (kf.scatter_add_with_sorted_, (blank(2**16, 3), blank(2**20, 3), index(2**20)), {}),
    (kf.scatter_reduce, (blank(4096, 4096), 0, index(4096, 4096), blank(4096, 4096), "mean"), {}),
]


@pytest.mark.parametrize(("function", "args", "kwargs"), CALLS)
def test_the_grid_follows_the_cores_and_the_order_does_not(function, args, kwargs):
    plans = [plan_of(chip, function, *args, **kwargs) for chip in (B1, B4)]
    assert [max(step.programs for step in launches(plan)) for plan in plans] == [48, 40]
    assert [step.args for step in launches(plans[0])] == [step.args for step in launches(plans[1])]


def test_tiles_grow_with_the_buffer():
    function, args, _ = CALLS[1]
    widths = [
        launches(plan_of(replace(B1, buffer_bytes=size * 1024), function, *args))[-1].args[-1].columns
        for size in (96, 192, 248)
    ]
    assert widths[0] < widths[1] < widths[2]


def test_the_workspace_of_sorted_rows_is_bounded():
    function, args, _ = CALLS[1]
    assert plan_of(B1, function, *args).recipe.workspace <= 720 * 8192 * 4


@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("reduce", ["sum", "prod", "mean", "amin", "amax"])
def test_a_mode_pays_only_for_what_it_needs(reduce, include_self):
    def plan(size, updates):
        args = blank(4096, size), 1, index(4096, updates), blank(4096, updates), reduce
        return plan_of(B1, kf.scatter_reduce_, *args, include_self=include_self)

    sparse = plan(64640, 1)
    assert (sparse.strategy, sparse.recipe.workspace, sparse.recipe.steps) == (
        "pairwise",
        0,
        launches(sparse),
    )
    assert plan(64640, 500).recipe.workspace == plan(10 * 64640, 500).recipe.workspace
    dense = plan(500, 500)
    assert dense.recipe.workspace == 0
    assert ("the table counts its hits" in dense.reasons) == (reduce == "mean" or not include_self)


DOUBLE = torch.float64


@pytest.mark.parametrize("chip", [B1, A950], ids=lambda chip: chip.name)
@pytest.mark.parametrize(
    ("function", "args", "kwargs"),
    [
        (kf.bincount, (index(9), blank(9, dtype=DOUBLE)), {"length": 5}),
        (kf.bincount, (index(9), blank(9, dtype=DOUBLE)), {"length": 5, "dtype": torch.float32}),
        (kf.bincount, (index(9), blank(9)), {"length": 5, "dtype": torch.complex128}),
        (kf.scatter_add_, (blank(5, dtype=DOUBLE), 0, index(9), blank(9)), {}),
        (kf.scatter, (blank(5, dtype=torch.complex128), 0, index(0), 1), {}),
        (kf.aggregate, (blank(9), index(9)), {"size": 5, "dtype": DOUBLE}),
        (kf.take, (blank(5, dtype=DOUBLE), index(9)), {}),
    ],
)
def test_float64_is_refused(chip, function, args, kwargs):
    with pytest.raises(TypeError, match=f"{chip.name} has no arithmetic for (float64|complex128)"):
        plan_of(chip, function, *args, **kwargs)


def test_integer_weights_beyond_an_exact_sum_are_refused():
    assert "built from its bits" in plan_of(B1, kf.bincount, index(9), index(9), length=5).reasons[-1]
    with pytest.raises(TypeError, match="2\\*\\*31 weights of type int64"):
        plan_of(B1, kf.bincount, index(2**31), index(2**31), length=5)


@pytest.mark.parametrize(
    ("name", "kib"), [("Ascend910B2C", 192), ("Ascend950PR_957b", 248), ("Ascend310P3", 0)]
)
def test_a_device_gets_the_facts_of_its_family(monkeypatch, name, kib):
    driver = SimpleNamespace(
        get_current_target=lambda: SimpleNamespace(arch=name),
        utils=SimpleNamespace(get_device_properties=lambda device: {"num_vectorcore": 28}),
    )
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=driver))
    if not kib:
        with pytest.raises(RuntimeError, match=name):
            chips.detect(torch.device("cpu", 0))
        return
    chip = chips.detect(torch.device("cpu", 0))
    assert (chip.name, chip.most_programs, chip.buffer_bytes) == (name, 28, kib * 1024)


@pytest.mark.parametrize("private", range(3))
def test_a_tensor_in_a_private_format_is_refused_before_any_launch(monkeypatch, private):
    driver = SimpleNamespace(
        get_current_target=lambda: SimpleNamespace(arch="Ascend910B1"),
        utils=SimpleNamespace(get_device_properties=lambda device: {"num_vectorcore": 48}),
    )
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=driver))
    old, keys, src = arrays = torch.zeros(3, 2), torch.tensor([0, 1]), torch.ones(2, 2)
    fractal_nz = arrays[private].data_ptr()
    formats = SimpleNamespace(get_npu_format=lambda tensor: 29 if tensor.data_ptr() == fractal_nz else 2)
    monkeypatch.setitem(sys.modules, "torch_npu", formats)
    with (
        planning_for(chips.detect(torch.device("cpu", 0))),
        pytest.raises(TypeError, match="private format 29"),
    ):
        kf.index_add_(old, 0, keys, src)
    assert not old.any()


def test_chunks_that_are_sorted_apart_merge_into_a_stable_sort():
    keys = torch.randint(9, (2 * 100,), generator=torch.Generator().manual_seed(0))
    in_order, order = torch.empty_like(keys), torch.empty_like(keys)
    sort_keys(keys, in_order, order, 2, 30)
    expected = keys.view(2, -1).sort(stable=True)
    assert in_order.equal(expected.values.flatten()) and order.equal(expected.indices.flatten())


def test_huaweis_packages_are_never_dependencies():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert not re.search("npu|ascend", str([project["dependencies"], project["optional-dependencies"]]))


def test_the_manual_shows_what_the_command_prints(capsys):
    shown = re.findall(
        r"^\$ keyfold (explain .*)\n((?:[^$`\n].*\n)+)", (ROOT / "docs/ascend.md").read_text(), re.M
    )
    assert len(shown) == 3
    for command, output in shown:
        assert main(command.split()) == 0
        assert capsys.readouterr().out.strip() == output.strip()


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("index_add --chip Ascend910B3 --input 9x500 --index 70 --dim -1", "single, on Ascend910B3"),
        ("index_reduce --chip H100 --input 9x500 --index 9000 --reduce amax", "back end: triton"),
        ("scatter --chip Ascend910B3 --input 9x500 --index 0x500", "plan: empty"),
        ("scatter_add_with_sorted --chip Ascend910B3 --input 9x64 --index 5x7 --pos", "plan: sorted"),
    ],
)
def test_other_commands(capsys, command, expected):
    assert main(["explain", *command.split()]) == 0
    assert expected in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("bincount --chip 310P --index 9 --length 5", "must be one of Ascend910B1, "),
        ("bincount --chip Ascend910B1 --index 9 --length -5", "length"),
        ("bincount --chip Ascend910B1 --index 9 --length 5 --weights float64", "no arithmetic for float64"),
        ("bincount --chip Ascend910B1 --index 9,9 --length 5", "lengths joined by x"),
        ("bincount --chip Ascend910B1 --index 99999999999x99999999999 --length 5", "too large"),
        ("bincount --chip Ascend910B1 --index 99999999999999999999999 --length 5", "too large"),
        ("scatter_add --chip Ascend910B1 --input 9x9 --index 9x9 --dim 2", "dim"),
    ],
)
def test_bad_commands(capsys, command, cause):
    with pytest.raises(SystemExit) as stopped:
        main(["explain", *command.split()])
    assert stopped.value.code
    assert cause in str(stopped.value) + capsys.readouterr().err


def test_the_command_allocates_nothing_large():
    """The arrays would take 9 TB."""
    command = "explain scatter_add --chip Ascend950PR_9599 --input 1000000x1000000 --index 100000x1000000"
    done = subprocess.run([sys.executable, "-m", "keyfold", *command.split()], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "72 vector cores" in done.stdout
