"""Numba's compiler, cut down to the passes that kernels need, with one that applies the variant."""

from typing import Any

from numba.core import ir, typed_passes, untyped_passes
from numba.core.compiler import CompilerBase
from numba.core.compiler_machinery import FunctionPass, PassManager, register_pass
from numba.core.ir_utils import build_definitions, get_definition, guard


@register_pass(mutates_CFG=False, analysis_only=False)
class ApplyVariant(FunctionPass):
    """Replaces `record.variant`, where `record` is an argument, and its attributes by constants.

    The branches that a variant does not take are then pruned before they cost any time to compile.
    """

    _name = "keyfold_apply_variant"

    def __init__(self) -> None:
        FunctionPass.__init__(self)

    def run_pass(self, state: Any) -> bool:
        function = state.func_ir

        def variant_of(value: Any) -> Any:
            if isinstance(value, ir.Expr) and value.op == "getattr" and value.attr == "variant":
                return state.args[get_definition(function, value.value).index].variant
            return None

        for block in function.blocks.values():
            for assignment in block.find_insts(ir.Assign):
                value = assignment.value
                if variant_of(value) is not None:
                    assignment.value = ir.Const(None, value.loc)
                elif isinstance(value, ir.Expr) and value.op == "getattr":
                    variant = variant_of(guard(get_definition, function, value.value))
                    if variant is not None:
                        assignment.value = ir.Const(getattr(variant, value.attr), value.loc)
        function._definitions = build_definitions(function.blocks)
        return True


class KernelCompiler(CompilerBase):
    def define_pipelines(self) -> list[Any]:
        manager = PassManager("keyfold")
        for step in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            untyped_passes.IRProcessing,
            ApplyVariant,
            untyped_passes.DeadBranchPrune,
            untyped_passes.ReconstructSSA,
            typed_passes.NopythonTypeInference,
            typed_passes.PreLowerStripPhis,
            typed_passes.IRLegalization,
            typed_passes.AnnotateTypes,
            typed_passes.NativeLowering,
            typed_passes.NoPythonBackend,
        ):
            manager.add_pass(step)
        manager.finalize()
        return [manager]
