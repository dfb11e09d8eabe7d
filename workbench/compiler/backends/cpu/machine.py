"""LLVM, behind one class: what a processor is like, and how to compile for it."""

from dataclasses import dataclass
from functools import cache, cached_property

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Machine:
    triple: str
    cpu: str
    features: str

    def _has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def obstacle(self) -> str | None:
        """Why kernels are not made for it."""
        if "windows" in self.triple:
            return "kernels are not made on Windows"
        if self.triple.startswith(("aarch64", "arm64")) or (self._has("avx2") and self._has("fma")):
            return None
        return "kernels need a processor with AVX2 or NEON"

    @property
    def vector_bytes(self) -> int:
        return 64 if self._has("avx512dq") else 32 if self._has("avx2") else 16

    @property
    def registers(self) -> int:
        return 16 if self.vector_bytes == 32 else 32

    @cached_property
    def target(self) -> llvm.TargetMachine:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        return llvm.Target.from_triple(self.triple).create_target_machine(
            cpu=self.cpu, features=self.features, opt=2, reloc="pic", codemodel="small"
        )

    def _optimised(self, source: str) -> llvm.ModuleRef:
        """The generator has done CSE and hoisting, so only a few of LLVM's passes are worth it."""
        bits = 8 * self.vector_bytes
        attributes = f'nounwind "prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
        module = llvm.parse_assembly(
            f"{source}\nattributes #0 = {{ {attributes} }}", llvm.create_context()
        )
        module.triple, module.data_layout = self.triple, str(self.target.target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(self.target, llvm.PipelineTuningOptions(2)))
        return module

    def object_code(self, source: str) -> bytes:
        with self._optimised(source) as module:
            return bytes(self.target.emit_object(module))

    def assembly(self, source: str) -> str:
        with self._optimised(source) as module:
            return str(self.target.emit_assembly(module))


@cache
def host() -> Machine:
    triple = llvm.get_process_triple()
    features = (
        "" if "apple" in triple and "x86" not in triple else llvm.get_host_cpu_features().flatten()
    )
    return Machine(triple, llvm.get_host_cpu_name(), features)
