"""Passes, phases of them, and the one driver that runs a phase."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from workbench.compiler.cost import memory
from workbench.compiler.ir.dataflow import mark_activity
from workbench.compiler.ir.nodes import Region
from workbench.compiler.ir.prune import pruned
from workbench.compiler.ir.verify import verify
from workbench.compiler.rewrite.context import Context
from workbench.compiler.rewrite.decisions import Decision, switch
from workbench.compiler.rewrite.records import Stage

#: A phase may look at this many nodes for each that it starts with, and at so many more.
_VISITS_PER_NODE, _SPARE_VISITS = 60, 100_000

#: Its sites are the names of the passes. The tuner does not search it.
USE_PASS = switch("use_pass", "pass", "Run the pass, or leave it out.")


@dataclass(frozen=True)
class Pass:
    """A step of the pipeline. `run` returns a new region, or None if it has nothing to do."""

    name: str
    help: str
    run: Callable[[Region, Context], Region | None]
    decisions: tuple[Decision[Any], ...] = ()
    #: It is left out when phi-calculus is switched off.
    is_phi_calculus: bool = True
    #: A config may not switch it off.
    is_needed: bool = False
    #: What must still be done if a config does.
    otherwise: Callable[[Region, Context], Region | None] | None = None
    #: The user's rule, if it was made from one.
    origin: Any = None


class Phase(NamedTuple):
    """If it `repeats`, a pass runs only when none before it has anything to do, until none has."""

    passes: tuple[Pass, ...]
    repeats: bool = False


def drive(phase: Phase, region: Region, context: Context) -> Region | None:
    """The region after a phase, or None if no pass changed it."""
    passes = [x for x in phase.passes if context.settings.phi_calculus or not x.is_phi_calculus]
    due, unlisted, size = list(passes), list(passes), _size(region)
    budget, result = _SPARE_VISITS + _VISITS_PER_NODE * size, None
    while due:
        if (budget := budget - size) < 0 and phase.repeats:
            context.listener.noted("the rules on loops ran out of budget, and some were not tried")
            break
        each = due.pop(0)
        context.stage = each.name
        if (changed := _within_memory(each, region, context)) is not None:
            region = result = changed
            size, due = _size(region), list(passes) if phase.repeats else due
        if changed is not None or each in unlisted:
            context.listener.staged(Stage(each.name, region))
            unlisted = [x for x in unlisted if x is not each]
    return result


def _within_memory(each: Pass, region: Region, context: Context) -> Region | None:
    """What a pass makes, unless its defaults would hold far more in memory than JAX does.

    Each rewrite estimates its own memory. This is the check on the arrays that it really made.
    """
    if each.name in context.undone:
        return None
    before = context.listener.copy(), context.replaced, set(context.applied)
    if (changed := _run(each, region, context)) is None:
        return None
    largest = memory.largest_bytes(changed := settled(changed, context))
    is_needed = each.is_needed or each.otherwise or each.origin
    if largest <= max(memory.LITTLE_MEMORY, context.allowed_bytes) or is_needed:
        return changed
    is_asked = context.settings.decides(*(decision.name for decision in each.decisions))
    if is_asked or largest <= memory.largest_bytes(region):
        return changed
    vars(context.listener).update(vars(before[0]))
    context.replaced, context.applied = before[1:]
    context.undone += (each.name,)
    context.listener.noted(
        f"the pass '{each.name}' is left out, since it would make an array of "
        f"{largest / 2**20:,.0f} MiB, and the program as written needs far less"
    )
    return None


def _run(each: Pass, region: Region, context: Context) -> Region | None:
    is_set = not each.is_needed and context.settings.key(USE_PASS.name, each.name) is not None
    if not is_set or context.decide(USE_PASS, each.name, True):
        return each.run(region, context)
    context.listener.noted(f"the config switches off the pass '{each.name}'")
    return each.otherwise(region, context) if each.otherwise else None


def settled(region: Region, context: Context) -> Region:
    """What a pass made, as the next expects it: pruned, with activity, names and sites."""
    region = pruned(region)
    mark_activity(region)
    context.namer.name_all(region)
    if context.settings.strict:
        verify(region)
    return region


def _size(region: Region) -> int:
    return sum(1 for _ in region.walk())
