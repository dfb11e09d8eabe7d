"""How a GPU's threads are grouped in blocks."""

from dataclasses import replace

from workbench.compiler.backends.cuda.card import Card
from workbench.compiler.backends.cuda.kernel import threads_of
from workbench.compiler.passes.lowering.options.base import Draft, option
from workbench.compiler.rewrite import Decision

BLOCK: Decision[int] = Decision(
    "kernel_block",
    "loop",
    (32, 64, 128, 256, 512, 1024),
    "The threads in a block of a CUDA kernel. Over 256, each may have fewer registers.",
    "tiling",
)

#: A block runs on one multiprocessor, and a large card has about half as many of those.
_FEWEST_BLOCKS, _USUAL_BLOCK = 256, 128


@option(BLOCK, rank=0, on=(Card,))
def _group_threads(kernel: Draft) -> None:
    block, threads = BLOCK.choices[0], threads_of(kernel.region)
    if threads > block:
        wanted = min(threads // _FEWEST_BLOCKS, _USUAL_BLOCK)
        block = kernel.decide(BLOCK, max((n for n in BLOCK.choices if n <= wanted), default=block))
    kernel.schedule = replace(kernel.schedule, block=block)
