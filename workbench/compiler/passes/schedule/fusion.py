"""Which operations XLA puts in one kernel. A barrier on an edge keeps it from fusing there."""

from functools import partial

from workbench.compiler.cost import estimate
from workbench.compiler.ir.builder import Builder, Env, each_region
from workbench.compiler.ir.dataflow import users
from workbench.compiler.ir.nodes import Op, Region, Value
from workbench.compiler.ir.sites import fingerprint
from workbench.compiler.ir.table import definition, is_elementwise, is_native
from workbench.compiler.passes.schedule.axes import ranked
from workbench.compiler.rewrite import Context, Decision, Pass

FUSE: Decision[str] = Decision(
    "fuse",
    "edge",
    ("auto", "cut", "duplicate"),
    "Leave the edge to XLA, store its value, or compute it again for this consumer.",
    "fusion",
)

_SMALLEST = 64
_MOST_EDGES = 12


def _edges(context: Context, region: Region, _: str) -> Region | None:
    on, consumers, exact = context.target, users(region.ops), ranked(region.ops)
    edges = [
        (estimate.work([op], on) * len(consumers[op.result]), op, consumer)
        for op in region.ops
        if is_elementwise(op) and op.kind != "barrier" and op.result.size >= _SMALLEST
        for consumer in dict.fromkeys(consumers[op.result])
        if is_native(consumer)
    ]
    edges = sorted(edges, key=lambda edge: -edge[0])[:_MOST_EDGES]
    chosen: dict[Op, dict[Value, str]] = {}
    for work, op, consumer in edges:
        may_duplicate = len(set(consumers[op.result])) > 1 and op.result not in exact
        choices = FUSE.choices[: 3 if may_duplicate else 2]
        site, weight = fingerprint("edge", [op, consumer]), work / (edges[0][0] or 1)
        traits = {
            "users": len(set(consumers[op.result])),
            "consumer cost": definition(consumer).cost,
            "consumer shrinks": op.result.size / consumer.result.size,
        }
        choice = context.decide(
            FUSE, site, "auto", choices=choices, weight=weight, at=op, traits=traits
        )
        if choice in choices[1:]:
            chosen.setdefault(consumer, {})[op.result] = choice
    if not chosen:
        return None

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
            b.source = op.source
            args = [operand(x, chosen[op].get(x)) for x in op.args]
            env[op.result] = b.emit(op.kind, *args, **op.params)
        else:
            b.copy([op], env)
    return b.finish(region.params, region.results, env)


FUSION = Pass(
    "fusion",
    "Cuts edges, and duplicates producers.",
    lambda region, context: each_region(region, partial(_edges, context)),
    (FUSE,),
    is_phi_calculus=False,
)
