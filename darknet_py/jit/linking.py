"""Has Numba stop at plain LLVM code for each function, so that a kernel is optimised once, as a whole.

Left alone, Numba optimises and assembles every helper, and does so again inside each function that calls it.
"""

from types import SimpleNamespace
from typing import Any

from llvmlite import binding
from numba.core.codegen import CPUCodeLibrary
from numba.core.compiler import Compiler


class _Draft(CPUCodeLibrary):  # type: ignore[misc]
    """One function's code, which is never run."""

    codegen = SimpleNamespace(set_env=lambda name, environment: None)

    def add_llvm_module(self, module: binding.ModuleRef) -> None:
        self._final_module.link_in(module)

    def finalize(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0


class DraftCompiler(Compiler):  # type: ignore[misc]
    def __init__(self, typing_context: Any, target_context: Any, _: Any, *rest: Any) -> None:
        super().__init__(typing_context, target_context, _Draft(target_context.codegen(), "draft"), *rest)


def linked(draft: Any, machine: binding.TargetMachine) -> binding.ModuleRef:
    """With everything that it calls."""
    libraries = [draft]
    for library in libraries:
        if isinstance(library, _Draft):
            libraries += [other for other in dict.fromkeys(library._linking_libraries) if other not in libraries]
    module = binding.parse_assembly("")
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for library in libraries:
        module.link_in(library._final_module if library is draft else library._get_module_for_linking(), preserve=True)
    return module


def optimise(module: binding.ModuleRef, machine: binding.TargetMachine) -> None:
    """Loops of a constant length are unrolled. Unrolling the others would only spill their pointers."""
    tuning = binding.create_pipeline_tuning_options(speed_level=3)
    tuning.slp_vectorization = False  # kernels name their own vectors
    builder = binding.create_pass_builder(machine, tuning)
    inlining = binding.create_new_module_pass_manager()
    inlining.add_sroa_pass()
    inlining.add_instruction_combine_pass()
    inlining.add_simplify_cfg_pass()
    inlining.add_always_inliner_pass()
    inlining.add_global_dead_code_eliminate_pass()
    inlining.run(module, builder)
    for function in module.functions:
        if not function.is_declaration:
            builder.getFunctionPassManager().run(function, builder)
    tuning.loop_unrolling = False
    builder = binding.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
