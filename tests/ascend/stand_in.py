"""Stands in for a chip: CPU tensors go through its plans, its compiler and the lowered code."""

import ctypes
import re
import sys
from collections import Counter

import hosting
import torch
from fences import Fenced
from lowering import Lowering

import support
from keyfold.arrays import tensors
from keyfold.backends.triton.runtime import launcher
from keyfold.backends.triton.runtime.recipe import Buffer, Launch, Multiple, Slot
from keyfold.core import settings
from keyfold.prepared.calls import forget

tally = Counter({"kernel variants lowered": 0, "run on the CPU": 0})
failures = []  # of assertions that no test has asked for
_kernels = {}


class AssertionOnDevice(Exception):
    """A kernel's `device_assert` failed."""


class StandIn(support.Backend):
    def failure_on_device(self, function, args, kwargs):
        try:
            self.run(function, *args, **kwargs)
        except AssertionOnDevice as failure:
            return failures.pop() and str(failure)
        return None


class Variant:
    """A kernel that has passed the compiler."""

    def __init__(self, step, chip):
        lowering = Lowering(step, chip)
        self.name, self.linalg, self.buffer_bytes = (
            step.kernel.__name__,
            lowering.linalg,
            lowering.buffer_bytes(),
        )
        assert not re.search("sync_block_lock|atomic", self.linalg), (
            f"{self.name} makes the cores wait in turn"
        )
        self.on_host = None


def variant_of(step, chip):
    key = chip.name, launcher.specialise(step, True), step.asserts
    if key not in _kernels:
        _kernels[key] = Variant(step, chip)
        tally["kernel variants lowered"] += 1
    return _kernels[key]


def lower(recipe, chip):
    """Compile every launch, and hold it to the share of the buffer that the plan gave it."""
    steps = [step for step in recipe.steps if isinstance(step, Launch)]
    shares = [each.buffer_bytes for each in recipe.tilings] if hasattr(recipe, "tilings") else None
    for step, share in zip(steps, shares or [chip.buffer_bytes] * len(steps), strict=True):
        used = variant_of(step, chip).buffer_bytes
        assert used <= share <= chip.buffer_bytes, (
            f"{step} takes {used} bytes of buffer; its plan says {share}"
        )


def _span(tensor):
    if not tensor.numel():
        return 0
    reach = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (reach + 1) * tensor.itemsize


def _launch(step, chip, addresses, spans):
    """Run twice, with other fences and programs in the opposite order, which must change nothing."""
    variant = variant_of(step, chip)
    if variant.on_host is None:
        variant.on_host = hosting.HostKernel(variant.linalg, variant.name)
        tally["run on the CPU"] += 1
    args = []
    for _, leaf in launcher.leaves(step.args):
        if type(leaf) is Buffer:
            in_workspace = leaf.slot == Slot.WORKSPACE
            length = leaf.length * leaf.dtype.itemsize if in_workspace else spans[leaf.slot]
            args.append((addresses[leaf.slot] + leaf.offset, length))
        elif type(leaf) in (int, Multiple):
            args.append(getattr(leaf, "value", leaf))
    results = []
    for backwards in (False, True):
        copies = {arg: Fenced(*arg, backwards) for arg in args if type(arg) is tuple}
        values = [ctypes.c_void_p(copies[arg].address) if arg in copies else arg for arg in args]
        variant.on_host.run(range(step.programs)[:: -1 if backwards else 1], values)
        results.append({place: copy.read() for place, copy in copies.items()})
    if hosting.failed_assertions:
        hosting.failed_assertions.clear()
        failures.append(variant.name)
        raise AssertionOnDevice(variant.name)
    assert results[0] == results[1], f"what {variant.name} writes depends on the order of its programs"
    for (address, length), content in results[0].items():
        ctypes.memmove(address, content, length)


def summary():
    most = max((variant.buffer_bytes for variant in _kernels.values()), default=0)
    return ", ".join(f"{count} {what}" for what, count in tally.items()) + f"; at most {most} bytes of buffer"


def _follow_torch_npu(monkeypatch):
    """Calls wait as on a chip, and keyfold fails where it relies on what torch_npu lacks."""
    may_wait, to, assert_async = tensors.may_wait, torch.Tensor.to, torch._assert_async

    def is_here():
        return settings.current.get().backend == "triton"

    def checked_to(tensor, *args, **options):
        result = to(tensor, *args, **options)
        widens = result.dtype in (torch.float64, torch.complex128) and result.dtype is not tensor.dtype
        by_keyfold = sys._getframe(1).f_globals["__name__"].startswith("keyfold")
        assert not (widens and by_keyfold and is_here()), "torch_npu would silently give float32"
        return result

    def checked_assert(*args):
        assert not is_here(), "torch_npu would wait"
        assert_async(*args)

    def waits(array, invalid):
        return may_wait(array, invalid) and (invalid == "raise" or not is_here())

    monkeypatch.setattr(tensors, "may_wait", waits)
    monkeypatch.setattr(tensors, "device_type", lambda array: "npu" if is_here() else "cpu")
    monkeypatch.setattr(torch.Tensor, "to", checked_to)
    monkeypatch.setattr(torch, "_assert_async", checked_assert)


def install(monkeypatch):
    start = launcher._start

    def lowered(recipe, chip, device, workspace, numbers, sets, *rest):
        lower(recipe, chip)
        spans = [0, 4, *(0 if array is None else _span(array) for array in sets[0])]

        def launch(step, own, addresses, _):
            _launch(launcher.bound(step, own), chip, addresses, spans)

        monkeypatch.setattr(launcher, "launch", launch)
        start(recipe, chip, device, workspace, numbers, sets, *rest)

    forget()
    _follow_torch_npu(monkeypatch)
    monkeypatch.setattr(launcher, "_start", lowered)
    monkeypatch.setattr(launcher, "_runner", lambda *_: None)  # `lower` has compiled every step
