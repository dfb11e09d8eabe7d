"""A batch of loops, or one loop, as one launch on a GPU."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from workbench.compiler.backends.cuda import driver, toolkit
from workbench.compiler.backends.cuda.card import Card
from workbench.compiler.backends.cuda.render import WARP, Grid, render
from workbench.compiler.backends.kernel.chunks import Chunks
from workbench.compiler.backends.kernel.layout import along
from workbench.compiler.backends.kernel.lower import lowered
from workbench.compiler.backends.kernel.memory import ALIGNMENT, placed
from workbench.compiler.backends.kernel.schedule import Schedule
from workbench.compiler.backends.llvm.kernel import Generated
from workbench.compiler.backends.llvm.module import Module
from workbench.compiler.ir.nodes import Region, Source

#: A kernel's parameters take at most 4 KiB.
MOST_BUFFERS = 512


def threads_of(region: Region) -> int:
    """One for each run of its chunks, or else one for all of it."""
    return next((op.runs for op in region.ops if isinstance(op, Chunks)), 1)


@dataclass(eq=False)
class CudaKernel(Generated):
    machine: Card
    grid: Grid
    #: For each operand, constant and result, its axes from the outermost; or None, if row-major.
    orders: list[list[int] | None]

    @classmethod
    def of(
        cls, region: Region, schedule: Schedule, card: Card, is_located: bool = False
    ) -> "CudaKernel":
        """`region` is spent. The size of a block has no bearing on the results."""
        operands, results = [x.type for x in region.params], [x.type for x in region.results]
        threads = threads_of(region)
        grid = Grid(threads, min(schedule.block or WARP, threads + -threads % WARP))
        body, constants, innermost = lowered(region, schedule)
        if (count := len(innermost) + 1) > MOST_BUFFERS:
            raise ValueError(f"it has {count} buffers, and CUDA passes at most {MOST_BUFFERS}")
        scratch, lines = placed(body), list[Source]()
        module = Module(scratch, threads, lines if is_located else None)
        source = render(body, module, grid, len(operands) + len(constants), len(results))
        types = zip([*operands, *(x.type for x in constants), *results], innermost, strict=True)
        return cls(
            source,
            operands,
            constants,
            results,
            max(grid.scratch_bytes(scratch.shared), ALIGNMENT),
            sum(1 for _ in body.walk()),
            (body, lines) if is_located else None,
            card,
            grid,
            [None if axis is None else along(x.shape, axis, 1).order for x, axis in types],
        )

    @cached_property
    def ptx(self) -> str:
        return self.machine.assembly(self.source)

    def resources(self) -> toolkit.Resources | None:
        return toolkit.resources(self.ptx, self.machine.capability)

    def load(self) -> str:
        return driver.register(self.ptx, self.grid, len(self.orders) + 1, self.machine.ordinal)

    def layouts(self) -> dict[str, Any]:
        """XLA transposes an array if it must."""
        count = len(self.operands) + len(self.constants)
        return {
            "input_layouts": self.orders[:count],
            "output_layouts": [*self.orders[count:], None],
        }
