"""What the user's config pins, and whether a candidate still follows it."""

from workbench.compiler.passes import order
from workbench.compiler.passes.schedule.tiling import TILE, TILED, UNROLL
from workbench.compiler.rewrite import Pass
from workbench.compiler.rewrite.pipeline import Declared
from workbench.compiler.rewrite.records import IS_KERNEL, Chosen, Record
from workbench.config import Config

#: The keys of the config that are in effect. Each has its loop, if it is a decision on loops, since
#: other sites come and go with choices that leave a pin on all of them in effect.
Held = frozenset[tuple[str, str]]


def pinned_by(base: Config) -> set[str]:
    return {*base.decisions, *["segment_limit"] * base.sets_segment_limit}


def needs_coarsening(base: Config) -> bool:
    """Whether it pins anything that `coarsen=False` would cancel."""
    pipeline = order.current()
    others: list[Pass | Declared] = [*pipeline.passes(pipeline.schedule), *pipeline.last]
    kept = {x.name for each in others for x in each.decisions}
    kept |= {f"use_pass@{each.name}" for each in others}
    return any(kept.isdisjoint((key, key.partition("@")[0])) for key in pinned_by(base))


def held_in(record: Record, base: Config) -> Held:
    found = {
        (x.set_by, str(x.site) if x.decision.site == "loop" else "")
        for x in record.decisions.values()
        if x.set_by is not None and x.set_by in base.decisions and _is_followed(x, record)
    }
    has_limit = base.sets_segment_limit and bool(record.segments)
    return frozenset([*found, *[("segment_limit", "")] * has_limit])


def _is_followed(chosen: Chosen, record: Record) -> bool:
    """A pass may read a choice, and then find that another decision has ruled it out."""
    loop = record.loops.get(chosen.site)
    if chosen.decision is TILE and chosen.value:
        return any(x.rule is TILED and x.site == chosen.site for x in record.rewrites)
    if loop and chosen.decision is UNROLL and IS_KERNEL in loop.steps:
        return False
    if loop and chosen.value is True and chosen.decision.name in loop.reasons:
        return False
    return chosen.value in chosen.choices


def cancelled(wanted: Held, held: Held) -> str | None:
    """A message that names the pins which are `wanted` and not `held`, if there are any."""
    keys = sorted({key for key, _ in wanted - held})
    return f"it would cancel the config's {', '.join(keys)}" if keys else None
