"""Turning small branches into phi nodes, so that segments and loop rules can see through them."""

from typing import Any

import sympy

from workbench.calculus.forms import Definition, Phi, Variable
from workbench.calculus.render import Spelled
from workbench.calculus.rules import rule
from workbench.coarsening import cost
from workbench.ir.analysis import free_values, operands, plain_flag
from workbench.ir.builder import Builder, Env, each_region, rewritten
from workbench.ir.nodes import BOOL, Branch, Loop, Op, Region, Shape, Value
from workbench.ir.ops import is_elementwise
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


def _test_of(select: Op, position: int) -> tuple[Value, bool, Shape]:
    """The flag that picks this operand, the value for which it does, and its shape there.

    The shape has no trailing ones, so that it is the same for every array with these lanes.
    """
    flag, wanted = plain_flag(select.args[0], position == 1)
    shape = select.args[0].shape
    while shape[-1:] == (1,):
        shape = shape[:-1]
    return flag, wanted, shape


def _keeps_rows(op: Op) -> bool:
    """Whether row i of its result depends only on row i of each operand."""
    if op.kind not in ("reshape", "broadcast", "slice", "concat", "reverse", "sum"):
        return False
    same_rows = len({x.shape[:1] for x in (*op.args, op.result)}) == 1
    return same_rows and 0 not in op.params.get("axes", ())


def _detaching_arm(op: Op) -> int | None:
    """The position of x in where(c, x, stop_gradient(x)), or in its mirror image."""
    for own, other in ((1, 2), (2, 1)) if op.kind == "select" else ():
        if (stopped := op.args[other].made_by("stop_gradient")) and stopped.args[0] is op.args[own]:
            return own
    return None


def _with_gates(region: Region) -> Region:
    """`vmap` writes the gates of a `cond` as selects. So may a user, who means more by them."""
    #: For each value, the tests without which its derivative counts for nothing.
    needs: dict[Value, frozenset[Any]] = dict.fromkeys(region.results, frozenset())
    for op in reversed(region.ops):
        if op.has_effects or any(x in needs and x.type.has_tangent for x in op.results):
            tests = needs[op.result] if is_elementwise(op) or _keeps_rows(op) else frozenset()
            tests = frozenset(t for t in tests if is_elementwise(op) or len(t[2]) <= 1)
            for k, arg in enumerate(() if op.kind == "stop_gradient" else operands(op)):
                own = tests | {_test_of(op, k)} if op.kind == "select" and k else tests
                needs[arg] = needs.get(arg, own) & own
    b, env = Builder(), Env()
    for op in region.ops:
        arm = _detaching_arm(op)
        if arm is not None and _test_of(op, arm) in needs.get(op.result, ()):
            flag, x = (env.get(arg, arg) for arg in (op.args[0], op.args[arm]))
            env[op.result] = b.emit("gate", flag if arm == 1 else b.emit("not", flag), x)
        else:
            b.copy([op], env)
    return b.finish(region.params, region.results, env)


def _run(region: Region, context: Context) -> Region | None:
    if any(_detaching_arm(op) for op in region.walk()):
        region = each_region(region, _with_gates)
    elif not any(isinstance(op, Branch) for op in region.walk()):
        return None

    def flatten(b: Builder, op: Op) -> list[Value] | None:
        if not isinstance(op, Branch) or not can_flatten(op):
            return None
        total = sum(cost.work(arm.ops, cost.machine("cpu")) for arm in op.regions)
        if not context.decide(FLATTEN, op.site, total <= _CHEAP, at=op):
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
