"""Keeping XLA from computing a sine again for each tangent that a loop carries.

It counts sines and cosines as cheap, and copies them into each of their users. A barrier stops it.
"""

from workbench.cost import estimate
from workbench.driver import Context, Pass, switch
from workbench.ir.analysis import users
from workbench.ir.builder import Builder, rewritten
from workbench.ir.nodes import Loop, Op, Region, Value

KEEP_SINES = switch(
    "keep_sines", "loop", "Compute sines once in a loop that carries tangents.", "fusion"
)


def _is_sine(op: Op) -> bool:
    return op.kind in ("sin", "cos")


def _kept(b: Builder, op: Op) -> list[Value] | None:
    return [b.emit("barrier", *b.append(op))] if _is_sine(op) else None


def _with_sines(region: Region) -> list[Loop]:
    jacobians = (op.regions[1] for op in region.walk() if op.kind == "forward")
    loops = (op for jacobian in jacobians for op in jacobian.ops if isinstance(op, Loop))
    return [loop for loop in loops if any(map(_is_sine, loop.body.ops))]


def _run(region: Region, context: Context) -> Region | None:
    # An XLA that drops barriers fails on one in a small loop, if it is told to keep them.
    if not _with_sines(region) or not (on := context.target).facts["keeps_barriers"]:
        return None
    region, is_changed = rewritten(region), False
    for loop in _with_sines(region):
        sines, trips = list(filter(_is_sine, loop.body.ops)), estimate.trips(loop)
        is_one = estimate.value_sweep(loop, on).may_be_one_kernel(on)
        once = estimate.work(sines, on) + len(sines) * (on.inlined_launch if is_one else on.launch)
        # Each user is copied in turn into those of its own.
        used_by = users(loop.body.ops)
        again = sum((1 + len(used_by[op.result])) * estimate.work([op], on) for op in sines)
        if context.pays(KEEP_SINES, loop.site, trips * again, trips * once, loop):
            loop.regions, is_changed = [rewritten(loop.body, _kept)], True
    return region if is_changed else None


SINES = Pass("sines", "Cuts fusions that would repeat a sine.", _run, (KEEP_SINES,))
