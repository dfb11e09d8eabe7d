"""Each kernel of ours in the trace: its lines, its schedule, its loop nest and its code."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from itertools import groupby
from typing import Any

from workbench.compiler.backends.call import KernelCall
from workbench.compiler.backends.cpu.kernel import Kernel
from workbench.compiler.backends.cuda.kernel import CudaKernel
from workbench.compiler.backends.kernel.chunks import Chunks
from workbench.compiler.backends.kernel.ir import Block, Node, blocks_of
from workbench.compiler.backends.llvm.listings import Listing, assembly_listing, llvm_listing
from workbench.compiler.ir.nodes import Loop, Opaque, Region
from workbench.compiler.pipeline.compilation import Compilation
from workbench.compiler.rewrite.records import Record
from workbench.diagnostics.trace.sources import Sources
from workbench.diagnostics.trace.views import counted

MOST_KERNELS, _MOST_LINES = 8, 2000
_MEMORY = {"load": "load", "store": "store", "call": "call", "library": "call"}


def kernels_of(compilation: Compilation, sources: Sources) -> list[dict[str, Any]]:
    """Each is generated again, with its source lines."""
    ops = compilation.body.walk() if compilation.lowered else ()
    calls = [op for op in ops if isinstance(op, Opaque) and isinstance(op.apply, KernelCall)]
    return [_kernel(op.apply, compilation, sources) for op in calls[:MOST_KERNELS]]


def _kernel(call: KernelCall, compilation: Compilation, sources: Sources) -> dict[str, Any]:
    context = compilation.context.fork(compilation.config)
    context.listener = record = Record()
    region, schedule = call.planned(context)
    parts = list(_parts(region))
    kernel = call.generated((region, schedule), is_located=True)
    assert kernel.located is not None
    body, lines = kernel.located

    def listed(listing: Listing) -> dict[str, Any]:
        shown = listing[:_MOST_LINES]
        return {
            "text": "\n".join(text for text, _ in shown),
            "sources": [sources.position(source) for _, source in shown],
            "length": len(listing),
        }

    covered = {sources.position(op.source) for op in call.region.walk()}
    return {
        "sources": sorted(x for x in covered if x is not None),
        "decisions": [f"{name}@{site}" for name, site in record.decisions],
        **_processor(kernel),
        "width": schedule.width,
        "scratch_bytes": kernel.scratch_bytes,
        "parts": parts,
        "nest": listed(list(_nest(body, ""))),
        "llvm": listed(llvm_listing(kernel.source, lines)),
        "assembly": listed(assembly_listing(kernel.source, lines, kernel.machine.assembly)),
    }


def _processor(kernel: Kernel | CudaKernel) -> dict[str, Any]:
    """A CUDA kernel's registers and spills are known only if `ptxas` is installed."""
    if isinstance(kernel, Kernel):
        return {"processor": kernel.machine.cpu}
    resources = kernel.resources()
    launch = kernel.grid._asdict() | (resources._asdict() if resources else {})
    return {"processor": kernel.machine.name, "launch": launch}


def _parts(region: Region) -> Iterator[dict[str, Any]]:
    """The batches that it cuts into chunks, and the loops that it runs, with those inside them."""
    for op in region.ops:
        inside = [x for own in op.regions for x in _parts(own)]
        if isinstance(op, Chunks):
            yield {"kind": "chunks", "inside": inside, "size": op.size} | asdict(op.chunking)
        elif isinstance(op, Loop):
            yield {
                "kind": "loop",
                "inside": inside,
                "iterations": op.length,
                "is_reversed": op.reverse,
                "stored_bytes": sum(array.type.nbytes for array, _ in op.writes),
            }
        else:
            yield from inside


def _nest(block: Block, indent: str) -> Iterator[tuple[str, Any]]:
    """A row for each statement, and for what each source line has in the code between them."""
    for is_statement, nodes in groupby(block.nodes, lambda x: bool(blocks_of(x))):
        if is_statement:
            for node in nodes:
                for k, inner in enumerate(blocks_of(node)):
                    yield indent + _heading(node, inner, k), node.source
                    yield from _nest(inner, indent + "  ")
            continue
        by_line: dict[Any, list[Node]] = {}
        for x in filter(_kind, nodes):
            by_line.setdefault(x.source, []).append(x)
        for source, own in by_line.items():
            counts = ", ".join(counted(n, kind) for kind, n in Counter(map(_kind, own)).items())
            lanes = sorted({y.lanes for x in own for y in (x.args[1:] if x.op == "store" else [x])})
            width = f", on {'up to ' * (len(lanes) > 1)}{lanes[-1]} lanes" * (lanes[-1] > 1)
            yield indent + counts + width, source


def _kind(x: Node) -> str:
    """It is empty for the arithmetic of addresses and tests."""
    is_arithmetic = x.dtype.kind == "f" and x.op not in ("exit", "merge")
    return _MEMORY.get(x.op, "operation" * is_arithmetic)


def _heading(node: Node, block: Block, arm: int) -> str:
    if node.op == "branch":
        return f"in case {arm}:"
    count, carried = block.params[0].attribute, len(block.params) - 1
    if node.op == "parallel":
        return f"{count:,} times, on any thread:"
    how = f"{count:,} times" if count else "while its test holds"
    return how + f", carrying {counted(carried, 'value')}" * bool(carried) + ":"
