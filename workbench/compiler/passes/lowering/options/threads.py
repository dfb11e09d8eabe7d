"""Whether a kernel's chunks and large loop nests are shared among threads."""

from dataclasses import replace

from workbench.compiler.passes.lowering.options.base import Draft, option
from workbench.compiler.rewrite import switch

THREADS = switch("kernel_threads", "loop", "Share a kernel's work among threads.", "tiling")


@option(THREADS, rank=0)
def _share_work(kernel: Draft) -> None:
    kernel.schedule = replace(kernel.schedule, is_threaded=kernel.decide(THREADS, True))
