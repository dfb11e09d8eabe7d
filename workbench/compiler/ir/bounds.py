"""The most iterations that a while loop can have, from the counters in its test."""

from workbench.compiler.ir.constants import foldable, uniform
from workbench.compiler.ir.dataflow import conjuncts
from workbench.compiler.ir.nodes import Carry, Loop, Value
from workbench.runtime.checkpoints import MOST_ITERATIONS


def limits(loop: Loop) -> list[tuple[Carry, Value]]:
    """The counters that go up by one, each with the invariant that it must stay under."""
    inside = {*loop.body.params, *(x for op in loop.body.ops for x in op.results)}
    found = []
    for flag in conjuncts(loop.carries[0].next):
        test = flag.made_by("lt")
        step = test and test.args[0].made_by("add")
        if not test or not step or step.result.dtype.kind not in "iu":
            continue
        is_fixed = test.args[1] not in inside or any(
            c.entry is c.next is test.args[1] for c in loop.carries
        )
        for carry in loop.carries:
            rest = [x for x in step.args if x is not carry.entry]
            if carry.next is step.result and [uniform(x) for x in rest] == [1] and is_fixed:
                found.append((carry, test.args[1]))
    return found


def bound_of(loop: Loop) -> int:
    """It has no more iterations than this."""
    if loop.length is not None:
        return loop.length
    known = ((c.init, x) for c, x in limits(loop) if foldable(c.init) and foldable(x))
    counts = (max(1, int(limit.const) - int(start.const)) for start, limit in known)
    return min((*counts, MOST_ITERATIONS))
