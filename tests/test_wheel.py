"""The wheel runs outside the checkout with only NumPy and Numba, even where it can write nothing."""

import importlib.metadata
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PROGRAM = """
import importlib.util, multiprocessing, sys
import numpy as np
import keyfold as kf

assert kf.__file__.startswith(sys.argv[1]), kf.__file__
assert not any(importlib.util.find_spec(name) for name in ("torch", "triton", "ml_dtypes", "dask", "rich"))
kf.set_num_threads(2)
keys = np.arange(3 << 20) % 3
print(kf.bincount(keys).tolist(), kf.aggregate(np.float16([1, 2, 4]), [1, 0, 1]).tolist())
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply_async(kf.bincount, (keys,)).get(timeout=300).tolist())
"""
OUTPUT = "[1048576, 1048576, 1048576] [2.0, 5.0]\n[1048576, 1048576, 1048576]\n"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True
    )
    (path,) = folder.iterdir()
    return path


@pytest.fixture
def site(wheel, tmp_path):
    """A folder of packages with the wheel and what it requires, and nothing else."""
    site = tmp_path / "site"
    zipfile.ZipFile(wheel).extractall(site)
    for name in ("numpy", "numba", "llvmlite"):
        distribution = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in distribution.files} - {".."}:
            (site / top).symlink_to(distribution.locate_file(top))
    return site


def _run(site, home):
    environment = {"PYTHONPATH": str(site), "HOME": str(home), "PATH": os.defpath}
    return subprocess.check_output(
        [sys.executable, "-S", "-c", PROGRAM, site], cwd=site.parent, env=environment, text=True
    )


def test_it_is_pure_python_and_requires_two_packages(wheel, site):
    assert wheel.name.endswith("-py3-none-any.whl")
    others = [path.name for path in (site / "keyfold").rglob("*") if path.is_file() and path.suffix != ".py"]
    assert "py.typed" in others and not [name for name in others if name.endswith((".so", ".o", ".pyc"))]
    requirements = map(Requirement, importlib.metadata.Distribution.at(next(site.glob("keyfold-*"))).requires)
    assert {each.name for each in requirements if not each.marker} == {"numpy", "numba"}


def test_it_runs_and_a_second_process_compiles_nothing(site, tmp_path):
    def compiled():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.o")}

    assert _run(site, tmp_path) == OUTPUT
    first = compiled()
    assert _run(site, tmp_path) == OUTPUT
    assert first and compiled() == first


def test_it_runs_where_no_cache_can_be_written(site, tmp_path):
    # Permissions would not stop root, but nobody can make a folder where a file is.
    for package in (site / "keyfold").rglob("__init__.py"):
        package.with_name("__pycache__").touch()
    home = tmp_path / "home"
    home.touch()
    assert _run(site, home) == OUTPUT
    assert not list(tmp_path.rglob("*.o"))
