"""Keeping what an iteration leaves unused out of the gradient of a loop written in Python.

JAX unrolls such a loop, and never differentiates a value that is overwritten before it is read, or
that the last iteration computes for a next one. Reverse mode through a kept loop sends a zero back
through these values, and at a pole 0 * inf is NaN.
"""

from collections.abc import Collection, Iterable, Sequence
from functools import partial

from workbench.compiler.calculus.rules import rule
from workbench.compiler.ir.builder import Builder, Env, each_region, rewritten
from workbench.compiler.ir.constants import constant
from workbench.compiler.ir.dataflow import dependents, mark_activity, needs, operands
from workbench.compiler.ir.nodes import BOOL, Branch, Carry, Loop, Op, Region, Value
from workbench.compiler.ir.prune import pruned
from workbench.compiler.ir.table import is_elementwise, is_singular
from workbench.compiler.passes.canonicalize.shield import has_pole
from workbench.compiler.passes.loops.transforms.building import (
    LoopBuilder,
    copy_of,
    each_loop,
    is_open,
)
from workbench.compiler.rewrite import Context, Pass

LAST_VALUE = rule(
    "last-value", "last value", "a variable that a loop only overwrites is computed once, after it"
)
UNUSED_UPDATE = rule(
    "unused-update", "unused update", "the last iterations skip what no result depends on"
)

#: A value that is handed from variable to variable is followed for this many iterations.
_MOST_PEELED = 4


def _computing(loop: Loop, values: Sequence[Value]) -> Region:
    """A copy of the body that does only what `values` need, inside its branches too."""
    return pruned(rewritten(Region(loop.body.params, loop.body.ops, list(values))))


def _poles(loop: Loop, values: Sequence[Value]) -> int:
    """The operations on the way to `values` that may meet a pole in some iterations only."""
    body = _computing(loop, values)
    inside = [*body.params, *(x for op in body.walk() for r in op.regions for x in r.params)]
    varying = dependents(body.walk(), inside)
    active = (op for op in body.walk() if not op.regions and any(x.active for x in op.results))
    return sum(
        has_pole(op, varying) or (is_singular(op) and not is_elementwise(op)) for op in active
    )


def _is_at_risk(loop: Loop) -> bool:
    is_plain = not (loop.reads or loop.writes)
    return loop.is_pythons and is_plain and bool(_poles(loop, loop.body.results))


def _reads(loop: Loop, values: Sequence[Value]) -> set[Value]:
    """The parameters of the body that `values` depend on."""
    body = _computing(loop, values)
    used = needs(body.ops, body.results)
    return {old for old, new in zip(loop.body.params, body.params, strict=True) if new in used}


def _is_overwritten(b: Builder, env: Env, value: Value, old: set[Value]) -> Value | None:
    """A flag that is false where `value` is the variable's last value, which `old` depend on.

    None if it may be computed from that value in any other way.
    """
    if value not in old or (op := value.op) is None:
        return constant(value not in old, BOOL)
    is_choice = isinstance(op, Branch) or op.kind == "select"
    if not is_choice or op.args[0].size > 1 or op.args[0] in old:
        return None
    if op.kind == "select":
        then, otherwise = (_is_overwritten(b, env, x, old) for x in op.args[1:])
        test = b.reshape(env.get(op.args[0], op.args[0]), ())
        return then and otherwise and b.emit("select", test, then, otherwise)
    regions = []
    for arm in op.regions:
        inner, own = b.nested(), dict(env)
        inner.copy(arm.ops, own)
        result = arm.results[op.results.index(value)]
        if (flag := _is_overwritten(inner, own, result, old)) is None:
            return None
        regions.append(inner.finish([], [flag]))
    args, results = [env.get(x, x) for x in op.args], [Value(constant(True, BOOL).type)]
    return b.append(Branch(args=args, results=results, regions=regions, source=op.source))[0]


def _made_from(ops: Iterable[Op], found: set[Value]) -> set[Value]:
    """`found`, with all that depends on it added. The results of a branch are told apart."""
    for op in ops:
        if isinstance(op, Branch) and found.isdisjoint(op.args):
            for arm in op.regions:
                _made_from(arm.ops, found)
                found.update(x for x, y in zip(op.results, arm.results, strict=True) if y in found)
        elif not found.isdisjoint(operands(op)):
            found.update(op.results)
    return found


def _is_only_overwritten(loop: Loop, carry: Carry) -> bool:
    old = _made_from(loop.body.ops, {carry.entry})
    is_read = any(other.next in old for other in loop.carries if other != carry)
    return not is_read and bool(_is_overwritten(Builder(), {}, carry.next, old))


def _computed_afterwards(b: Builder, loop: Loop, carry: Carry) -> list[Value] | None:
    """The loop keeps the inputs of the last iteration that sets the variable, and not its value."""
    old = _made_from(loop.body.ops, {carry.entry})
    new = LoopBuilder(b, loop)
    new.keep(loop.carries)
    results = new.compute(loop.body.results)
    is_set = _is_overwritten(new.body, new.env, carry.next, old)
    assert is_set is not None
    body, read = new.body, _reads(loop, [carry.next]) - {carry.entry}
    inputs = [x for x in loop.body.params if x in read]
    if not all(x.type.is_plain for x in inputs):
        return None
    nexts = [body.emit("or", is_set, new.carry(constant(False, BOOL)))]
    nexts += [body.emit("select", is_set, new.env[x], new.carry(b.full(x.type, 0))) for x in inputs]
    exits, _ = new.finish([*results, *nexts])
    was_set, *kept = exits[loop.carried :]
    again = b.nested()
    env = {x: b.full(x.type, 0) for x in loop.body.params if x.type.is_plain}
    env |= {carry.entry: carry.init, **dict(zip(inputs, kept, strict=True))}
    last = _computing(loop, [carry.next])
    (value,) = again.inline(last, [env.get(x, x) for x in loop.body.params])
    arms = [Region([], [], [carry.init]), again.finish([], [value])]
    chosen = Branch(args=[was_set], results=[carry.exit.fresh()], regions=arms)
    exits[loop.carries.index(carry)] = b.append(chosen)[0]
    return exits[: loop.carried]


def _peeled(b: Builder, loop: Loop, used: Collection[int]) -> list[Value] | None:
    """The last iterations follow the loop, until the variables that are needed settle."""
    needed, length = [{loop.carries[k] for k in used}], loop.length or 0
    while len(needed) <= min(_MOST_PEELED + 1, length) and needed[-1] not in needed[:-1]:
        read = _reads(loop, [c.next for c in loop.carries if c in needed[-1]])
        needed.append({c for c in loop.carries if c.entry in read})
    count = needed.index(needed[-1])
    poles = {_poles(loop, [c.next for c in loop.carries if c in own]) for own in needed}
    if len(poles) == 1 or not 0 < count < len(needed) - 1:
        return None
    state = copy_of(b, loop, length=length - count)
    for _ in range(count):
        state = b.inline(loop.body, state)
    return state


def _without_last_updates(b: Builder, loop: Loop, used: Collection[int]) -> list[Value] | None:
    """In a while loop. An update that is not taken is then gated, like any arm of a branch."""
    wanted = [c.next for k, c in enumerate(loop.carries) if k in used and c.next.active]
    late = [c for k, c in enumerate(loop.carries) if k not in used and c.next.active]
    if _poles(loop, wanted) == _poles(loop, [*wanted, *(c.next for c in late)]):
        return None
    new = LoopBuilder(b, loop)
    new.keep(loop.carries)
    nexts = new.compute(loop.body.results)
    for k, carry in enumerate(loop.carries):
        if carry in late:
            nexts[k] = new.body.emit("select", nexts[0], nexts[k], new.env[carry.entry])
    return new.finish(nexts)[0]


def _sunk(context: Context, b: Builder, loop: Loop) -> list[Value] | None:
    if not _is_at_risk(loop):
        return None
    last = [c for c in loop.carries if c.next.active and _is_only_overwritten(loop, c)]
    others = [c.next for c in loop.carries if c not in last]
    for carry in last:
        has_own_pole = _poles(loop, [*others, carry.next]) > _poles(loop, others)
        if has_own_pole and (results := _computed_afterwards(b, loop, carry)):
            name = carry.entry.name or "a variable"
            context.rewrote(LAST_VALUE, loop, f"{name} in each iteration", f"{name} after the last")
            context.did(loop, f"{name} is computed once, after it")
            return results
    return None


def _frozen(context: Context, region: Region, _: str) -> Region | None:
    read = {*region.results, *(x for op in region.ops for x in operands(op))}

    def each(used: list[int], b: Builder, op: Op) -> list[Value] | None:
        if not (isinstance(op, Loop) and is_open(op) and _is_at_risk(op)):
            return None
        if results := (_without_last_updates if op.length is None else _peeled)(b, op, used):
            context.rewrote(UNUSED_UPDATE, op, "every update", "those that a result depends on")
            changed.append(op)
        return results

    b, env, changed = Builder(), Env(), list[Op]()
    for op in region.ops:
        used = [k for k, x in enumerate(op.results) if x in read]
        b.copy([op], env, partial(each, used), deep=False)
    return b.finish(region.params, region.results, env) if changed else None


def _run(region: Region, context: Context) -> Region | None:
    if not any(isinstance(op, Loop) and op.is_pythons for op in region.walk()):
        return None
    changed = None
    while found := each_loop(changed or region, partial(_sunk, context)):
        changed = pruned(found)
        mark_activity(changed)
    return each_region(changed or region, partial(_frozen, context)) or changed


UNUSED_VALUES = Pass(
    "unused values",
    "Keeps what an iteration of a Python loop leaves unused out of the derivative.",
    _run,
    is_needed=True,
)
