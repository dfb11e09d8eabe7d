"""Keeping the NaN of an untaken arm of `where` out of the gradient (rule C2).

Reverse mode sends a zero into the arm that was not taken, and 0 * inf is NaN. This finds the
operations that matter only under some condition, and gates their inputs on it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from workbench.driver import Context, Pass
from workbench.ir.analysis import free_values, operands
from workbench.ir.builder import Builder, Env, each_region
from workbench.ir.nodes import BOOL, Branch, Loop, Op, Region, Shape, Value
from workbench.ir.table import (
    definition,
    is_elementwise,
    is_native,
    is_singular,
    linear_operands,
)


class _Condition(NamedTuple):
    """`test` is `wanted`. `views` are the shapes that it takes on the way back to a value."""

    test: Value
    wanted: bool
    views: tuple[tuple[str, Shape], ...] = ()

    @classmethod
    def on(cls, test: Value, wanted: bool) -> "_Condition":
        negation = test.made_by("not")
        return cls(negation.args[0], not wanted) if negation else cls(test, wanted)

    @property
    def shape(self) -> Shape:
        return self.views[-1][1] if self.views else self.test.shape

    def narrowed(self, shape: Shape) -> "_Condition":
        """For an operand that is broadcast: it matters if any element that it feeds does."""
        narrow = tuple(map(min, self.shape, shape)) if shape else ()
        return self if narrow == self.shape else self._replace(views=(*self.views, ("any", narrow)))

    def reshaped(self, result: Shape, operand: Shape) -> "_Condition":
        steps = (("broadcast", result), ("reshape", operand)) if self.shape else ()
        return self._replace(views=(*self.views, *steps))

    def built(self, b: Builder, env: Env) -> Value:
        x = env.get(self.test, self.test)
        x = x if self.wanted else b.emit("not", x)
        for step, shape in self.views:
            if step == "any":
                axes = tuple(k for k, n in enumerate(x.shape) if not shape or shape[k] != n)
                x = b.emit("any", x, axes=axes)
            x = b.broadcast(x, shape) if step == "broadcast" else b.reshape(x, shape)
        return x


Conditions = dict[_Condition, bool]
"""The conditions under which a value matters, and whether a risky operation lies on the way."""


def _is_nonlinear(op: Op) -> bool:
    """Whether its slope is NaN when an operand is."""
    entry = definition(op)
    scales = bool(entry.scales) and any(arg.is_const for arg in op.args)
    return not (scales or linear_operands(op) or entry.is_piecewise_linear)


def _handed_down(op: Op, position: int, conditions: Conditions, risky: bool) -> Conditions:
    """The conditions on an operand, from those on the result."""
    operand = op.args[position]
    found = {condition: exposed or risky for condition, exposed in conditions.items()}
    if definition(op).is_flagged and position:
        own = _Condition.on(op.args[0], position == 1)
        if op.kind == "gate":
            found = {c: exposed and c[:2] != own[:2] for c, exposed in found.items()}
        found.setdefault(own, False)
    if op.kind == "reshape":
        return {c.reshaped(op.result.shape, operand.shape): exposed for c, exposed in found.items()}
    if is_elementwise(op) or op.kind == "broadcast":
        return found
    return {c: exposed for c, exposed in found.items() if not c.shape}


def _followed(ops: Sequence[Op]) -> set[Op]:
    """The operations that conditions are handed down through.

    A gate on a large operand would be work, and in a loop a tape, that the program did not have.
    So one that is not elementwise is followed only if an infinite slope may lie in or behind it.
    """
    followed, exposed = set[Op](), set[Value]()
    for op in ops:
        if op.regions or op.is_pinned or len(op.results) != 1 or not op.result.active:
            continue
        if not all(x.type.is_plain for x in op.args):
            continue
        if is_singular(op) or not exposed.isdisjoint(op.args):
            exposed.add(op.result)
        widens = is_native(op) and definition(op).moves
        widens = widens and all(arg.size <= op.result.size for arg in op.args)
        if is_elementwise(op) or widens or op.result in exposed:
            followed.add(op)
    return followed


def _on_operands(op: Op) -> dict[Value, Conditions]:
    """A value that only one arm of a branch reads, or only a while loop, matters if that runs."""
    found: dict[Value, Conditions] = {}
    is_two_way = isinstance(op, Branch) and op.args[0].dtype == BOOL and not op.is_guard
    is_while = isinstance(op, Loop) and op.length is None
    for k, region in enumerate(op.regions):
        for value in free_values(region):
            is_private = (is_two_way or is_while) and value not in found
            found[value] = (
                {_Condition.on(op.args[0], is_while or k == 1): False} if is_private else {}
            )
    return found | {arg: {} for arg in op.args}


def _meet(known: dict[Value, Conditions], value: Value, own: Conditions) -> None:
    """A value matters only under the conditions that all its uses share."""
    known[value] = {c: own[c] or seen for c, seen in known.get(value, own).items() if c in own}


def _shielded(is_risky: Callable[[Op], bool], region: Region, _: str) -> Region | None:
    followed = _followed(region.ops)
    known: dict[Value, Conditions] = {result: {} for result in region.results}
    edges: dict[Op, dict[int, Conditions]] = {}
    for op in reversed(region.ops):
        if op not in followed:
            if op.has_effects or any(result.active for result in op.results):
                for value, own in _on_operands(op).items():
                    _meet(known, value, own)
            continue
        edges[op] = {}
        for position, arg in enumerate(op.args):
            if arg.active:
                edge = edges[op][position] = _handed_down(
                    op, position, known.get(op.result, {}), is_risky(op)
                )
                # A gate is needed where a condition is narrowed, so what lies beyond starts afresh.
                own = {
                    (n := c.narrowed(arg.shape)): exposed and n is c for c, exposed in edge.items()
                }
                _meet(known, arg, own)

    def gates(op: Op, position: int) -> list[_Condition]:
        arg = op.args[position]
        beyond = known[arg] if arg.op in edges else {}
        return [
            c for c, exposed in edges[op].get(position, {}).items() if exposed and c not in beyond
        ]

    changed: set[Value] = set()
    for op in region.ops:
        in_an_arm = op in edges and known.get(op.result)
        if in_an_arm and any(gates(op, k) or op.args[k] in changed for k in edges[op]):
            changed.add(op.result)
    return _rebuilt(region, changed, edges, gates) if changed else None


def _rebuilt(
    region: Region,
    changed: set[Value],
    edges: dict[Op, dict[int, Conditions]],
    gates: Callable[[Op, int], list[_Condition]],
) -> Region:
    """A condition may come from its own arm, so gated copies are made just before their use."""
    b = Builder()
    env: Env = {}
    gated: Env = {}

    def with_gates(op: Op) -> Value:
        b.source = op.source
        args = [gated.get(arg) or env.get(arg, arg) for arg in op.args]
        for position in edges[op]:
            for condition in gates(op, position):
                args[position] = b.emit("gate", condition.built(b, env), args[position])
        (result,) = b.append(replace(op, args=args, results=[op.result.fresh()]))
        if not result.is_const:
            result.name = result.name or op.result.name
        return result

    def catch_up(op: Op) -> None:
        stack = [arg for arg in operands(op) if arg in changed]
        while stack:
            value = stack[-1]
            assert value.op is not None
            waiting = [arg for arg in value.op.args if arg in changed and arg not in gated]
            if waiting:
                stack += waiting
            elif stack.pop() not in gated:
                gated[value] = with_gates(value.op)

    for op in region.ops:
        if op in edges and op.result not in changed and not changed.isdisjoint(op.args):
            catch_up(op)
            env[op.result] = with_gates(op)
        elif (
            op.regions
            and not changed.isdisjoint(operands(op))
            and any(x.active for x in op.results)
        ):
            catch_up(op)
            copied = b.copy([op], {x: gated.get(x) or env.get(x, x) for x in operands(op)})
            env |= {result: copied[result] for result in op.results}
        else:
            b.copy([op], env)
    return b.finish(region.params, region.results, env)


def _run(is_risky: Callable[[Op], bool], region: Region, context: Context) -> Region | None:
    def is_conditional(op: Op) -> bool:
        is_while = isinstance(op, Loop) and op.length is None
        return (op.kind in ("select", "branch") or is_while) and any(x.active for x in op.results)

    if not any(map(is_conditional, region.walk())):
        return None
    return each_region(region, partial(_shielded, is_risky))


# The first runs before anything is hoisted out of a loop, and so out of its arm. The second runs
# after loops are closed, since its many gates would hide their structure.
SHIELD_SINGULARITIES = Pass(
    "shield",
    "Gates the arms of `where` that may have an infinite slope.",
    partial(_run, is_singular),
)
SHIELD_PRODUCTS = Pass(
    "shield products",
    "Gates the arms of `where` that may hold NaN data.",
    partial(_run, _is_nonlinear),
)
