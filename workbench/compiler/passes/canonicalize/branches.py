"""Turning small branches into phi nodes, so that segments and loop rules can see through them."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from workbench.compiler.calculus.rules import rule
from workbench.compiler.calculus.sides import Values
from workbench.compiler.cost import estimate
from workbench.compiler.cost.estimate import Estimate
from workbench.compiler.ir.builder import Builder, Env, each_region, if_rewritten
from workbench.compiler.ir.dataflow import operands, plain_flag
from workbench.compiler.ir.flatten import can_flatten, flattened
from workbench.compiler.ir.nodes import Branch, Op, Region, Shape, Value
from workbench.compiler.ir.table import following_axis, is_elementwise, is_native
from workbench.compiler.rewrite import Context, Pass, Transformation, switch

FLATTENED = rule("flatten", "branch as a phi", "if c then a else b = φ[c](a, b)")


def _test_of(select: Op, position: int) -> tuple[Value, bool, Shape]:
    """The flag that picks this operand, the value for which it does, and its shape there.

    The shape has no trailing ones, so that it is the same for every array with these members.
    """
    flag, wanted = plain_flag(select.args[0], position == 1)
    shape = select.args[0].shape
    while shape[-1:] == (1,):
        shape = shape[:-1]
    return flag, wanted, shape


def _keeps_rows(op: Op) -> bool:
    """Whether row i of its result depends only on row i of each operand."""
    if (
        not is_native(op)
        or op.kind == "dot"
        or len({x.shape[:1] for x in (*op.args, op.result)}) > 1
    ):
        return False
    return all(not x.shape or following_axis(op, k, 0) == 0 for k, x in enumerate(op.args))


def _detaching_arm(op: Op) -> int | None:
    """The position of x in where(c, x, stop_gradient(x)), or in its mirror image."""
    for own, other in ((1, 2), (2, 1)) if op.kind == "select" else ():
        if (stopped := op.args[other].made_by("stop_gradient")) and stopped.args[0] is op.args[own]:
            return own
    return None


def _with_gates(region: Region, _: str) -> Region | None:
    """`vmap` writes the gates of a `cond` as selects. So may a user, who means more by them."""
    if not any(map(_detaching_arm, region.ops)):
        return None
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


class Flattened(Transformation):
    switch = switch(
        "flatten", "branch", "Compute both arms and select, so the branch joins a segment."
    )
    op: Branch

    @cached_property
    def _arms(self) -> list[float]:
        return [estimate.work(arm.ops, self.context.target) for arm in self.op.regions]

    def concerns(self) -> bool:
        return isinstance(self.op, Branch) and can_flatten(self.op)

    def baseline(self) -> Estimate:
        return Estimate(max(self._arms) + self.context.target.launch)

    def estimate(self) -> Estimate:
        return Estimate(sum(self._arms))

    def build(self, b: Builder) -> list[Value]:
        if results := flattened(b, self.op):
            before = f"a branch with {len(self._arms)} arms, of which one runs"
            self.context.rewrote(FLATTENED, self.op, before, Values(results, self.op.results))
        return results


def _run(region: Region, context: Context) -> Region | None:
    def flatten(b: Builder, op: Op) -> Sequence[Value] | None:
        return Flattened(op, context).if_chosen(b)

    gated = each_region(region, _with_gates) if any(map(_detaching_arm, region.walk())) else None
    has_branches = any(isinstance(op, Branch) for op in region.walk())
    return (if_rewritten(gated or region, flatten) if has_branches else None) or gated


BRANCHES = Pass("branches", "Turns small branches into phi nodes.", _run, (Flattened.switch,))
