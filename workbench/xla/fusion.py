"""Which operations XLA puts in one kernel. A barrier on an edge keeps it from fusing there.

XLA counts sines and cosines as cheap, and copies them into each consumer. A loop that carries
tangents has one consumer for each tangent, so there they are cut by default.
"""

from functools import partial

from workbench import compat
from workbench.coarsening import cost
from workbench.ir.analysis import users
from workbench.ir.builder import Builder, Env, each_region, rewritten
from workbench.ir.fingerprint import fingerprint
from workbench.ir.nodes import Loop, Op, Region, Value
from workbench.ir.ops import SPECS, is_elementwise
from workbench.passes import Context, Decision, Pass
from workbench.passes.declare import switch

KEEP_SINES = switch(
    "keep_sines", "loop", "Compute sines once in a loop that carries tangents.", "fusion"
)
FUSE: Decision[str] = Decision(
    "fuse",
    "edge",
    ("auto", "cut", "duplicate"),
    "Leave the edge to XLA, store its value, or compute it again for this consumer.",
    "fusion",
)

_SMALLEST = 64
_MOST_EDGES = 12


def _kept(b: Builder, op: Op) -> list[Value] | None:
    return [b.emit("barrier", *b.append(op))] if op.kind in ("sin", "cos") else None


def _run(region: Region, context: Context) -> Region | None:
    # An older XLA drops these barriers, or if told to keep them, fails on one in a small loop.
    is_useless = context.backend == "cpu" and not compat.KEEPS_BARRIERS
    if is_useless or not any(op.kind == "forward" for op in region.walk()):
        return None
    region = rewritten(region)
    jacobians = [op.regions[1] for op in region.walk() if op.kind == "forward"]
    for loop in (op for jacobian in jacobians for op in jacobian.ops if isinstance(op, Loop)):
        has_sines = any(op.kind in ("sin", "cos") for op in loop.body.ops)
        if has_sines and context.decide(KEEP_SINES, loop.site, context.backend == "cpu", at=loop):
            loop.regions = [rewritten(loop.body, _kept)]
    return region


def _edges(context: Context, region: Region) -> Region:
    on, consumers = cost.machine(context.backend), users(region.ops)
    edges = [
        (cost.work([op], on) * len(consumers[op.result]), op, consumer)
        for op in region.ops
        if is_elementwise(op) and op.kind != "barrier" and op.result.size >= _SMALLEST
        for consumer in dict.fromkeys(consumers[op.result])
        if consumer.kind in SPECS
    ]
    edges = sorted(edges, key=lambda edge: -edge[0])[:_MOST_EDGES]
    chosen: dict[Op, dict[Value, str]] = {}
    for work, op, consumer in edges:
        choices = FUSE.choices[: 3 if len(set(consumers[op.result])) > 1 else 2]
        site, weight = fingerprint("edge", [op, consumer]), work / (edges[0][0] or 1)
        if (
            choice := context.decide(FUSE, site, "auto", choices=choices, weight=weight, at=op)
        ) != "auto":
            chosen.setdefault(consumer, {})[op.result] = choice

    b, env = Builder(), Env()

    def operand(value: Value, choice: str | None) -> Value:
        if choice != "duplicate" or value.op is None:
            return b.emit("barrier", env[value]) if choice else env.get(value, value)
        # With an input behind a barrier, XLA cannot see that this is the same work.
        args = [env.get(x, x) for x in value.op.args]
        k = max(range(len(args)), key=lambda k: (not args[k].is_const, args[k].size))
        args[k] = b.emit("barrier", args[k])
        return b.emit(value.op.kind, *args, **value.op.params)

    for op in region.ops:
        if op in chosen:
            args = [operand(x, chosen[op].get(x)) for x in op.args]
            env[op.result] = b.emit(op.kind, *args, **op.params)
        else:
            b.copy([op], env)
    return b.finish(region.params, region.results, env)


SINES = Pass("sines", "Cuts fusions that would repeat a sine.", _run, (KEEP_SINES,))
FUSION = Pass(
    "fusion",
    "Cuts edges, and duplicates producers.",
    lambda region, context: each_region(region, partial(_edges, context)),
    (FUSE,),
    is_phi_calculus=False,
)
