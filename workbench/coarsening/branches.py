"""Turning small branches into phi nodes, so that segments and loop rules can see through them."""

import sympy

from workbench.calculus.forms import Definition, Phi, Variable
from workbench.calculus.render import Spelled
from workbench.calculus.rules import rule
from workbench.coarsening import cost
from workbench.ir.analysis import free_values
from workbench.ir.builder import Builder, rewritten
from workbench.ir.nodes import BOOL, Branch, Loop, Op, Region, Value
from workbench.passes import Context, Pass
from workbench.passes.declare import switch

FLATTEN = switch(
    "flatten", "branch", "Compute both arms and select, so the branch joins a segment."
)
FLATTENED = rule("flatten", "branch as a phi", "if c then a else b = φ[c](a, b)")

#: Both arms are computed if together they cost no more than this many nanoseconds on a CPU.
_CHEAP = 60


def can_flatten(branch: Branch) -> bool:
    """An arm with a loop in it might never end for the data that the other arm is for."""
    loops = any(isinstance(op, Loop) for arm in branch.regions for op in arm.walk())
    plain = all(result.type.is_plain for result in branch.results)
    return plain and not (branch.is_pinned or branch.is_guard or loops)


def flattened(b: Builder, branch: Branch) -> list[Value]:
    """Each arm reads its inputs through gates, so one that is not taken passes no derivative."""
    (index,) = branch.args
    if index.dtype == BOOL:
        tests = [b.emit("not", index), index]
    else:
        tests = [b.emit("eq", index, k) for k in range(len(branch.regions))]
    merged: list[Value] = []
    for test, arm in zip(tests, branch.regions, strict=True):
        gates = {x: b.emit("gate", test, x) for x in free_values(arm) if x.type.has_tangent}
        env = b.copy(arm.ops, gates)
        results = [env.get(result, result) for result in arm.results]
        merged = (
            [b.emit("select", test, *pair) for pair in zip(results, merged, strict=True)]
            if merged
            else results
        )
    return merged


def _run(region: Region, context: Context) -> Region | None:
    if not any(isinstance(op, Branch) for op in region.walk()):
        return None

    def flatten(b: Builder, op: Op) -> list[Value] | None:
        if not isinstance(op, Branch) or not can_flatten(op):
            return None
        total = sum(cost.work(arm.ops, cost.machine("cpu")) for arm in op.regions)
        if not context.decide(FLATTEN, op.site, total <= _CHEAP):
            return None
        results = flattened(b, op)
        arms = [Spelled.out(arm.results[0]) for arm in reversed(op.regions)]
        before = Phi(Spelled.out(op.args[0]), *arms) if len(arms) == 2 else sympy.Tuple(*arms[::-1])
        context.rewrote(
            FLATTENED, op, before, Definition(Variable.of(results[0]), Spelled.out(results[0]))
        )
        return results

    return rewritten(region, flatten)


BRANCHES = Pass("branches", "Turns small branches into phi nodes.", _run, (FLATTEN,))
