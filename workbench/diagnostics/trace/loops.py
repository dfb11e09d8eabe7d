"""The user's loops, each with what was done to it, and why no more was, in the user's terms."""

import re
from collections import Counter
from typing import Any, NamedTuple

from workbench.compiler.ir.nodes import Loop, Source
from workbench.compiler.rewrite.records import IS_KERNEL, LoopRecord, Record
from workbench.diagnostics.trace.sources import Sources

_IN_PART = "a part of its gradient is compiled to a kernel of the workbench's own"


class OwnLoop(NamedTuple):
    """A loop of the program. Its `records` are its own, and those of the loops made from it."""

    records: dict[str, LoopRecord]
    source: Source | None
    iterations: int | None
    #: The lines of its body; and those of them that also run outside it.
    lines: frozenset[Source]
    shared: frozenset[Source]


def own_loops(record: Record) -> list[OwnLoop]:
    """In the order of the source, an outer loop before those inside it."""
    found: dict[str, OwnLoop] = {}
    bodies = (body for name, body in record.stages if name in ("capture", "open calls", "reroll"))
    for body in list(dict.fromkeys(bodies))[:3]:
        everywhere = Counter(op.source for op in body.walk())
        for loop in (op for op in body.walk() if isinstance(op, Loop) and op.site not in found):
            inside = Counter(op.source for op in loop.body.walk())
            lines = frozenset(filter(None, inside))
            shared = frozenset(x for x in lines if inside[x] < everywhere[x])
            own = {loop.site: record.loops[loop.site]} if loop.site in record.loops else {}
            found[loop.site] = OwnLoop(own, loop.source, loop.length, lines, shared)
    for site, made in record.loops.items():
        for parent in [x for x in found.values() if x.source == made.source][:1]:
            parent.records.update({} if site in found else {site: made})
    return list(found.values())


def described(loop: OwnLoop, record: Record, sources: Sources) -> dict[str, Any]:
    first = next(iter(loop.records.values()), LoopRecord(None, None))
    steps = dict.fromkeys(_plainly(step) for own in loop.records.values() for step in own.steps)
    why_not = next(filter(None, (own.reasons.get("kernel") for own in loop.records.values())), None)
    if why_not:
        # Only one of its sweeps may have what stands in the way.
        steps = dict.fromkeys(_IN_PART if x == IS_KERNEL else x for x in steps)
    is_closed = bool(loop.records) and all(own.closed for own in loop.records.values())
    why = None if is_closed else first.first_reasons.get("close") or _why_left(first)
    by_xla = why_not and f"XLA runs it, and not a kernel of the workbench's, since {why_not}."
    advice = [by_xla, getattr(why, "advice", None)]
    positions = (sources.position(x) for x in loop.lines)
    return {
        "sites": list(loop.records),
        "source": sources.position(loop.source),
        "lines": sorted(x for x in positions if x is not None),
        "trips": loop.iterations,
        "closed": is_closed,
        "done": list(steps),
        "why": why,
        "advice": [] if is_closed else list(filter(None, advice)),
    }


def _plainly(step: str) -> str:
    if step == "vectorised":
        return "its iterations do not depend on one another, so they are all done at once"
    return re.sub(
        r"^(.*) closed by (\S+)$", r"a closed form gives \1, with no iterations (rule \2)", step
    )


def _why_left(record: LoopRecord) -> str | None:
    if not record.steps:
        return record.first_reasons.get("vectorise") or "no derivative goes through it"
    return None
