"""Loops that stop early, by a `while` test or by a flag that freezes their state.

Either way the state is some step applied n times, for an n that the data decide. The iterations are
counted by a copy of the loop that is never differentiated, and the step goes to the closed forms.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

from workbench.compiler.analysis.loop_variables import State
from workbench.compiler.calculus.sides import Recurrence
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.constants import constant
from workbench.compiler.ir.dataflow import free_values, plain_flag
from workbench.compiler.ir.flatten import can_flatten, flattened
from workbench.compiler.ir.nodes import BOOL, INDEX, Branch, Carry, Loop, Op, Value
from workbench.compiler.ir.prune import live_carries
from workbench.compiler.passes.loops.transforms.building import LoopBuilder


class Test(NamedTuple):
    flag: Value
    wanted: bool


class Stepping(NamedTuple):
    """In the iterations of `loop` where all `tests` hold, the `frozen` carries do as in `step`.

    In the others they keep their values. `step` has the same carries as `loop`.
    """

    loop: Loop
    step: Loop
    tests: list[Test]
    frozen: list[Carry]
    #: The shape of the tests as each frozen carry sees them.
    views: list[tuple[int, ...]]

    @property
    def is_counted(self) -> bool:
        return bool(self.tests) or self.loop.length is None


def stepping_of(loop: Loop) -> Stepping:
    plain = Stepping(loop, loop, [], [], [])
    flat = _with_branches_flattened(loop)
    guarded = {carry: _guards(carry) for carry in flat.carries}
    active = [tests for carry, (tests, _) in guarded.items() if carry.entry.active]
    if not active or not active[0] or any(tests != active[0] for tests in active):
        return plain
    tests = active[0]
    frozen = [carry for carry, (own, _) in guarded.items() if own == tests]
    views = [shape for carry in frozen if carry.entry.active for shape in guarded[carry][1]]
    new_loop = LoopBuilder(Builder(), flat)
    new_loop.keep(flat.carries)
    new_loop.env |= {flag: new_loop.body.full(flag.type, wanted) for flag, wanted in tests}
    results = new_loop.compute(flat.body.results)
    new_loop.finish(results[: loop.carried], results[loop.carried :])
    step = new_loop.outer.ops[-1]
    assert isinstance(step, Loop)
    return Stepping(flat, step, tests, frozen, views)


def _with_branches_flattened(loop: Loop) -> Loop:
    def flatten(b: Builder, op: Op) -> list[Value] | None:
        return flattened(b, op) if isinstance(op, Branch) and can_flatten(op) else None

    if not any(isinstance(op, Branch) for op in loop.body.ops):
        return loop
    scratch = Builder()
    scratch.copy([loop], {}, flatten)
    flat = scratch.ops[-1]
    assert isinstance(flat, Loop)
    return flat


def _ungated(value: Value) -> Value:
    while op := value.made_by("gate"):
        value = op.args[1]
    return value


def _guards(carry: Carry) -> tuple[list[Test], list[tuple[int, ...]]]:
    """The tests that must hold for the carry to change, and their shapes."""
    tests, shapes, value = [], [], carry.next
    while op := value.made_by("select"):
        flag, *arms = op.args
        kept = [_ungated(arm) is carry.entry for arm in arms]
        if kept[0] == kept[1]:
            break
        shapes.append(flag.shape)
        tests.append(Test(*plain_flag(flag, kept[1])))
        value = arms[kept[0]]
    return tests, shapes


def counted(b: Builder, stepping: Stepping, shape: Sequence[int]) -> tuple[Value, Recurrence]:
    """How often the step is taken in each member, and the loop that counts that."""
    loop = stepping.loop
    detach = partial(b.emit, "stop_gradient")
    idles = _can_idle(stepping)
    new_loop = LoopBuilder(b, loop)
    inner = new_loop.body
    if idles:
        new_loop.carry(constant(True, BOOL), "again")
    new_loop.env |= {value: detach(value) for value in free_values(loop.body)}
    new_loop.keep(loop.carries, through=detach)
    count = new_loop.carry(b.broadcast(constant(0, INDEX), shape), "n")
    nexts = new_loop.compute([carry.next for carry in loop.carries])

    taken = constant(True, BOOL)
    for flag, wanted in stepping.tests:
        (own,) = new_loop.compute([flag])
        own = inner.reshape(
            own if wanted else inner.emit("not", own), shape if own.size > 1 else ()
        )
        taken = inner.emit("and", taken, own)
    nexts.append(inner.emit("add", count, inner.convert(taken, INDEX)))
    if not idles:
        return _count(new_loop, new_loop.finish(nexts, is_settled=True)[0], -1)

    # An iteration that changes nothing is repeated unchanged until the end, so the count can stop
    # there.
    changes = [taken]
    changes += [
        inner.emit("ne", new_loop.env[c.entry], new_loop.env.get(c.next, c.next))
        for c in _restless(stepping)
    ]
    changed = reduce(
        partial(inner.emit, "or"),
        (inner.emit("any", x, axes=tuple(range(len(x.shape)))) for x in changes),
    )
    nexts.append(inner.emit("add", new_loop.carry(constant(0, INDEX), "iteration"), 1))
    more = inner.emit("and", changed, inner.emit("lt", nexts[-1], loop.length or 0))
    return _count(new_loop, new_loop.finish([more, *nexts], length=None, is_settled=True)[0], -2)


def _count(new_loop: LoopBuilder, exits: list[Value], position: int) -> tuple[Value, Recurrence]:
    counting = new_loop.built()
    return exits[position], Recurrence(counting, [counting.carries[position]])


def _restless(stepping: Stepping) -> list[Carry]:
    """The carries that may change though the step is not taken, and that bear on the tests."""
    loop = stepping.loop
    state = State(loop)
    feeding = state.sources(*(flag for flag, _ in stepping.tests))
    live = live_carries(loop, {carry.exit for carry in feeding})
    return [
        c for c, alive in zip(loop.carries, live, strict=True) if alive and c not in stepping.frozen
    ]


def _can_idle(stepping: Stepping) -> bool:
    loop = stepping.loop
    return (
        loop.length is not None
        and not loop.reads
        and all(c.entry.type.is_plain for c in loop.carries)
    )
