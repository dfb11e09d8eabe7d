"""LLVM's NVPTX target, behind one class: what a card is like, and how to compile for it."""

from dataclasses import dataclass
from functools import cached_property

import llvmlite.binding as llvm

from workbench.compiler.backends.cuda import toolkit
from workbench.compiler.backends.cuda.render import LIBDEVICE_PREFIX

_TRIPLE = "nvptx64-nvidia-cuda"
_OLDEST, _NEWEST_TARGET = 70, 80


@dataclass(frozen=True)
class Card:
    name: str
    #: Its compute capability, as 90 for 9.0.
    capability: int
    #: Its number among those that the driver shows.
    ordinal: int = 0
    #: Those that a thread is to use for the totals of a product, of the 255 that it may have.
    registers: int = 32

    @cached_property
    def obstacle(self) -> str | None:
        """Why kernels are not made for it."""
        if self.capability < _OLDEST:
            return "kernels need a card of compute capability 7.0 or more"
        if toolkit.libdevice() is None:
            return "CUDA's libdevice is not found: install nvidia-nvvm, or set CUDA_HOME"
        return None

    @cached_property
    def _target(self) -> llvm.TargetMachine:
        """The driver compiles PTX for any later card, and no later instruction would be used."""
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        cpu = f"sm_{_NEWEST_TARGET if self.capability >= _NEWEST_TARGET else _OLDEST}"
        return llvm.Target.from_triple(_TRIPLE).create_target_machine(cpu, "+ptx78", opt=2)

    def assembly(self, source: str) -> str:
        """PTX, with the functions that it calls from libdevice."""
        context = llvm.create_context()
        with llvm.parse_assembly(source, context) as module:
            module.triple, module.data_layout = _TRIPLE, str(self._target.target_data)
            if LIBDEVICE_PREFIX in source:
                if (path := toolkit.libdevice()) is None:
                    raise FileNotFoundError(self.obstacle)
                library = llvm.parse_bitcode(path.read_bytes(), context)
                library.triple, library.data_layout = module.triple, module.data_layout
                module.link_in(library)
            for x in (*module.functions, *module.global_variables):
                if not x.is_declaration and x.name != "kernel" and not x.name.startswith("llvm."):
                    x.linkage = "internal"
            module.verify()
            builder = llvm.create_pass_builder(self._target, _options())
            builder.getModulePassManager().run(module, builder)
            return str(self._target.emit_assembly(module))


def _options() -> llvm.PipelineTuningOptions:
    options = llvm.PipelineTuningOptions(2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    return options


H100 = Card("NVIDIA H100", 90)
