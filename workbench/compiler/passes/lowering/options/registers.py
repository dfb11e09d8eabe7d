"""Which of a kernel's arrays are held in registers, with their operations unrolled."""

from dataclasses import replace

from workbench.compiler.backends.cpu.machine import Machine
from workbench.compiler.backends.cuda.card import Card
from workbench.compiler.backends.kernel.arithmetic import COSTS
from workbench.compiler.backends.kernel.chunks import Chunks
from workbench.compiler.backends.kernel.elements import AFFINE
from workbench.compiler.backends.kernel.layout import natural
from workbench.compiler.backends.kernel.side_by_side import side_by_side
from workbench.compiler.ir.nodes import Loop, Region, kind_of
from workbench.compiler.passes.lowering.options.base import MOST_CODE, Draft, option
from workbench.compiler.rewrite import Decision

UNROLL: Decision[int] = Decision(
    "kernel_unroll",
    "loop",
    (1, 2, 4, 8, 16, 32),
    "The most vectors in an array that a kernel holds in registers.",
    "codegen",
)

#: The vectors of an array in registers. Only a loop's state gains much from being there.
_MOST_UNROLLED, _LOOP_FREE_UNROLLED = 16, 4


@option(UNROLL, rank=3, on=(Machine, Card))
def _fill_registers(kernel: Draft) -> None:
    """The default is as much as LLVM compiles quickly."""
    width = kernel.schedule.width
    kernel.region = side_by_side(kernel.region, width)
    most = _MOST_UNROLLED if isinstance(kernel.at, Loop) else _LOOP_FREE_UNROLLED
    most = UNROLL.choices[-1] if kernel.schedule.block else most
    choices = (n for n in UNROLL.choices[::-1] if n <= most)
    fitting = (n for n in choices if _code(kernel.region, width, n) <= MOST_CODE)
    kernel.schedule = replace(kernel.schedule, unrolled=kernel.decide(UNROLL, next(fitting, 1)))


def _code(region: Region, width: int, unrolled: int, chunks: Chunks | None = None) -> float:
    """About its instructions, with arrays of up to `unrolled` vectors in registers."""
    total = 0.0
    for op in region.ops:
        inside = op if isinstance(op, Chunks) else chunks
        total += sum(_code(x, width, unrolled, inside) for x in op.regions)
        if op.regions or op.kind in AFFINE:
            continue
        x = max((*op.args, *op.results), key=lambda own: own.size)
        lanes = chunks.chunking.lanes if chunks and x in chunks.axes else 0
        vectors = -(-x.size // lanes) if lanes else natural(x.shape, width).vectors
        copies = (vectors if vectors <= unrolled else 2) * max(lanes // width, 1)
        total += copies * COSTS.get(kind_of(op), 4 if op.kind == "dot" else 1)
    return total
