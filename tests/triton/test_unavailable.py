"""Where Triton cannot run, a call says why, with the one error that `accelerate()` may hand back on."""

import importlib.util
import sys
from types import SimpleNamespace

import pytest
import torch
import triton

import keyfold.backends.triton
from keyfold.backends import Unavailable
from keyfold.backends.triton.runtime import device, launcher
from keyfold.backends.triton.runtime.recipe import Launch

CUDA = torch.device("cuda", 0)
detect = device._detect.__wrapped__


def _import_again():
    spec = importlib.util.spec_from_file_location("again", keyfold.backends.triton.__file__)
    spec.loader.exec_module(importlib.util.module_from_spec(spec))


def test_no_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(Unavailable, match="need Triton, which cannot be imported"):
        _import_again()


@pytest.mark.parametrize("version", ["3.5.1", "3.10.0", "3.60.0", "4.0.0"])
def test_an_untested_version(monkeypatch, version):
    monkeypatch.setattr(triton, "__version__", version)
    with pytest.raises(Unavailable, match=f"but {version} is installed"):
        _import_again()


@pytest.mark.parametrize("version", ["3.6.0.post4", "3.7.1+git0123abc"])
def test_a_vendors_build_of_a_tested_version(monkeypatch, version):
    monkeypatch.setattr(triton, "__version__", version)
    _import_again()


@pytest.mark.parametrize(("interpreting", "where"), [(True, CUDA), (False, torch.device("cpu"))])
def test_kernels_never_get_the_addresses_of_another_memory(monkeypatch, interpreting, where):
    monkeypatch.setattr(device, "INTERPRETING", interpreting)
    with pytest.raises(Unavailable, match="TRITON_INTERPRET=1"):
        detect(where)


def _with_driver(monkeypatch, get_current_target):
    monkeypatch.setattr(device, "INTERPRETING", False)
    monkeypatch.setattr(device, "_driver_failure", device._driver_failure.__wrapped__)
    driver = SimpleNamespace(active=SimpleNamespace(get_current_target=get_current_target))
    monkeypatch.setattr(triton.runtime, "driver", driver)


def _raise(error):
    raise error


def test_no_driver(monkeypatch):
    _with_driver(monkeypatch, lambda: _raise(RuntimeError("Failed to find C compiler.")))
    with pytest.raises(Unavailable, match=r"cannot build its driver.*Failed to find C compiler"):
        detect(CUDA)


@pytest.mark.skipif(torch.version.hip is not None, reason="of NVIDIA's cards")
def test_an_old_card(monkeypatch):
    _with_driver(monkeypatch, lambda: None)
    facts = SimpleNamespace(name="Tesla P100", major=6, minor=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda where: facts)
    with pytest.raises(Unavailable, match=r"Tesla P100 has 6\.0"):
        detect(CUDA)


@pytest.mark.parametrize(
    ("error", "seen"), [(PermissionError("/cache"), Unavailable), (TypeError("bug"), TypeError)]
)
def test_a_cache_that_cannot_be_written_is_told_from_a_bug(monkeypatch, error, seen):
    monkeypatch.setattr(launcher, "source", lambda *specialised: None)
    monkeypatch.setattr(triton, "compile", lambda *args, **options: _raise(error))
    with pytest.raises(seen, match=str(error)):
        launcher._compiled(Launch(None, 1, (), False), 0, True)


@pytest.mark.parametrize(
    ("text", "is_refusal"), [("Failed to find C compiler.", True), ("illegal address", False)]
)
def test_a_launcher_that_cannot_be_built(monkeypatch, text, is_refusal):
    binary = SimpleNamespace(_init_handles=lambda: _raise(RuntimeError(text)))
    monkeypatch.setattr(launcher, "source", lambda *specialised: None)
    monkeypatch.setattr(triton, "compile", lambda *args, **options: binary)
    with pytest.raises(RuntimeError, match=text) as caught:
        launcher._compiled(Launch(None, 1, (), False), 0, True)
    assert (caught.type is Unavailable) == is_refusal
