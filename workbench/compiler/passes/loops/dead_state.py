"""Dropping the variables of a loop that nothing needs, and saying so."""

from workbench.compiler.calculus.rules import rule
from workbench.compiler.ir.names import is_users
from workbench.compiler.ir.nodes import Loop, Region
from workbench.compiler.ir.prune import pruned
from workbench.compiler.rewrite import Context

DEAD_STATE = rule("dead-state", "dead state", "a variable that no result depends on is dropped")


def without_dead_state(region: Region, context: Context) -> Region:
    loops = [op for op in region.walk() if isinstance(op, Loop)]
    live = pruned(region)
    kept = {c.entry for op in live.walk() if isinstance(op, Loop) for c in op.carries}
    for loop in loops:
        floats = (carry.entry for carry in loop.carries if carry.entry.type.has_tangent)
        if names := ", ".join(str(x.name) for x in floats if x not in kept and is_users(x.name)):
            context.rewrote(DEAD_STATE, loop, f"a loop that carries {names}", "one that does not")
            context.did(loop, f"{names} is dead, and is dropped")
    return live
