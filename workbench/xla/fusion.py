"""Keeping XLA from computing a sine again in every kernel that uses it.

XLA counts sines and cosines as cheap, and copies them into each consumer. A loop that carries
tangents has one consumer for each tangent.
"""

from workbench.ir.builder import Builder, rewritten
from workbench.ir.nodes import Loop, Op, Region, Value
from workbench.passes import Context, Pass
from workbench.passes.declare import switch

KEEP_SINES = switch("keep_sines", "loop", "Compute sines once in a loop that carries tangents.")


def _kept(b: Builder, op: Op) -> list[Value] | None:
    return [b.emit("barrier", *b.append(op))] if op.kind in ("sin", "cos") else None


def _run(region: Region, context: Context) -> Region | None:
    if not any(op.kind == "forward" for op in region.walk()):
        return None
    region = rewritten(region)
    jacobians = [op.regions[1] for op in region.walk() if op.kind == "forward"]
    for loop in (op for jacobian in jacobians for op in jacobian.ops if isinstance(op, Loop)):
        has_sines = any(op.kind in ("sin", "cos") for op in loop.body.ops)
        if has_sines and context.decide(KEEP_SINES, loop.site, context.backend == "cpu"):
            loop.regions = [rewritten(loop.body, _kept)]
    return region


FUSION = Pass("fusion", "Cuts fusions that would repeat costly work.", _run, (KEEP_SINES,))
