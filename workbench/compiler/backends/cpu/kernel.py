"""A region of the tensor IR as one call of machine code."""

from dataclasses import dataclass

from workbench.compiler.backends.cpu.loading import MOST_THREADS, load, with_handler
from workbench.compiler.backends.cpu.machine import Machine
from workbench.compiler.backends.cpu.render import render
from workbench.compiler.backends.kernel.lower import lowered
from workbench.compiler.backends.kernel.memory import placed
from workbench.compiler.backends.kernel.schedule import Schedule
from workbench.compiler.backends.llvm.kernel import Generated
from workbench.compiler.backends.llvm.module import Module
from workbench.compiler.ir.nodes import Region, Source


@dataclass(eq=False)
class Kernel(Generated):
    machine: Machine

    @classmethod
    def of(
        cls,
        region: Region,
        schedule: Schedule,
        machine: Machine,
        cores: int,
        is_located: bool = False,
    ) -> "Kernel":
        """`region` is spent. The `cores` have no bearing on the results."""
        operands, results = [x.type for x in region.params], [x.type for x in region.results]
        body, constants, _ = lowered(region, schedule)
        scratch, nodes = placed(body), list(body.walk())
        shared = (x.attribute[0].params[0].attribute for x in nodes if x.op == "parallel")
        threads = min(cores, MOST_THREADS, max(shared, default=1))
        count = len(operands) + len(constants) + len(results)
        lines = list[Source]()
        module = Module(scratch, threads, lines if is_located else None)
        source = with_handler(
            render(body, module, count, is_linux="linux" in machine.triple),
            count + 1,
            threads,
        )
        nbytes, located = scratch.nbytes(threads), (body, lines) if is_located else None
        return cls(source, operands, constants, results, nbytes, len(nodes), located, machine)

    def load(self) -> str:
        return load(self.source, self.machine)
