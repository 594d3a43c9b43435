"""Adds the rewrite to each of Inductor's compilations, and keeps its graphs apart in every cache."""

import inspect
import sys
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import tls
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.virtualized import V

from keyfold.torch import report
from keyfold.torch.inductor import ops, rewrite


class _Rewrite(CustomGraphPass):
    """Runs after the program's own passes. Its `uuid` is part of the key of each cache on disk."""

    def __init__(self, earlier: Any) -> None:
        self._earlier = list(earlier) if isinstance(earlier, list | tuple) else [earlier] * bool(earlier)

    def __call__(self, graph: torch.fx.Graph) -> None:
        for each in self._earlier:
            each(graph)
        rewrite.rewrite(graph)

    def uuid(self) -> Any:
        earlier = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self._earlier]
        files = tuple(sorted(map(str, Path(__file__).parent.glob("*.py"))))
        return None if None in earlier else (*earlier, get_hash_for_files(files))


def install() -> None:
    module: Any = sys.modules["torch._inductor.compile_fx"]
    original = module.compile_fx
    signature = inspect.signature(original)

    def compile_fx(*arguments: Any, **options: Any) -> Any:
        _guard()
        call = signature.bind(*arguments, **options)
        if report.is_on:
            _add_rewrite(call.arguments)
        return original(*call.args, **call.kwargs)

    compile_fx.__signature__ = signature  # type: ignore[attr-defined]
    module.compile_fx = compile_fx


def _guard() -> None:
    """Have Dynamo use this graph only while keyfold is as it is now, on or off."""
    if tracer := getattr(tls, "current_tx", None):
        source = AttrSource(tracer.import_source(report.__name__), "is_on")
        install_guard(source.make_guard(GuardBuilder.CONSTANT_MATCH))


def _add_rewrite(arguments: dict[str, Any]) -> None:
    patches = arguments.get("config_patches") or {}

    def setting(name: str) -> Any:
        return patches.get(name, getattr(config, name))

    # Before the graph is cut in two, so that no message is saved for the backward pass.
    name = "joint_custom_post_pass" if setting("use_joint_graph_passes") else "post_grad_custom_pre_pass"
    if isinstance(setting(name), _Rewrite):  # `compile_fx` calls itself
        return
    if V.aot_compilation is True:
        if not patches:
            report.handed_back("AOTInductor", "its packages run without Python")
        return
    with config.patch(patches):
        table = arguments.get("decompositions") or select_decomp_table()
    arguments["decompositions"] = {op: steps for op, steps in table.items() if op not in ops.TWINS}
    arguments["config_patches"] = {**patches, name: _Rewrite(setting(name))}
