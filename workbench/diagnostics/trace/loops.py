"""The user's loops, each with what was done to it, and why no more was, in the user's terms."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from itertools import takewhile
from typing import Any, NamedTuple

from workbench.compiler.frontend.iterations import PythonLoop
from workbench.compiler.ir.names import place_of
from workbench.compiler.ir.nodes import Branch, Loop, Op, Opaque, Region, Source
from workbench.compiler.ir.table import is_arithmetic
from workbench.compiler.pipeline.compilation import SWEEPS, WHOLE
from workbench.compiler.rewrite.records import IS_KERNEL, LoopRecord, Record
from workbench.diagnostics.trace.sources import Sources

_IN_PART = "a part of its gradient is compiled to a kernel of the workbench's own"


_UNROLLED = "it is unrolled, since Python runs it while the function is traced"
_IN_A_CALL = "it is left to JAX, since it is inside a call that has its own derivative rule"
_IN_PART_CLOSED = "a loop with no derivative is left, such as to count the iterations"
#: The stages at which the program's loops first appear.
_EARLY = "capture", "open calls", "reroll"


class OwnLoop(NamedTuple):
    """A loop of the program. Its `records` are its own, and those of the loops made from it."""

    records: dict[str, LoopRecord]
    source: Source | None
    iterations: int | None
    #: The lines of its body; and those of them that also run outside it.
    lines: frozenset[Source]
    shared: frozenset[Source]
    #: What there is to say of it beside its records.
    remark: str | None = None

    @property
    def anchors(self) -> set[Source | None]:
        """The lines that the IR's loops for it have."""
        return {self.source, *(x.source for x in self.records.values())}


def own_loops(record: Record) -> list[OwnLoop]:
    """In the order of the source. A `for` or a `while` is one, whatever it has become."""
    found: dict[Any, OwnLoop] = {
        x.source: OwnLoop({}, x.source, x.iterations, frozenset(x.lines), frozenset(), _UNROLLED)
        for x in record.python_loops
    }
    seen, bodies = set[str](), dict.fromkeys(x.body for x in record.stages if x.name in _EARLY)
    for k, body in enumerate(list(bodies)[:3]):
        everywhere = Counter(op.source for op in body.walk())
        for op in (op for op in body.walk() if op.site not in seen):
            if isinstance(op, Loop):
                seen.add(op.site)
                _add(found, op, record, everywhere, is_captured=not k)
            elif isinstance(op, Opaque) and op.holds_loop and not (k or is_arithmetic(op)):
                hidden = OwnLoop({}, op.source, None, frozenset(), frozenset(), _IN_A_CALL)
                found.setdefault(op.source, hidden)
    for site, made in record.loops.items():
        for parent in [x for x in found.values() if made.source in x.anchors][:1]:
            parent.records.update({} if site in seen else {site: made})
    places = [x.source or Source("", 0) for x in found.values()]
    files = [x.file for x in places]
    order = sorted(range(len(places)), key=lambda k: (files.index(files[k]), places[k].line))
    return [list(found.values())[k] for k in order]


def _add(
    found: dict[Any, OwnLoop], loop: Loop, record: Record, uses: Counter[Any], *, is_captured: bool
) -> None:
    """It joins the statements of Python's that it comes from, if any. `uses` counts each line."""
    inside = Counter(op.source for op in loop.body.walk())
    lines = frozenset(filter(None, inside))
    own = {loop.site: record.loops[loop.site]} if loop.site in record.loops else {}
    nest = [loop.source] * (loop.is_pythons and loop.source in found)
    nest = nest if nest or is_captured else _rolled_up(loop, lines, record)
    for statement in nest:
        others = " and ".join(place_of(x) for x in nest if x and x != statement)
        remark = f"it is joined with the loop on {others}, as one" if others else None
        found[statement] = found[statement]._replace(remark=remark)
        found[statement].records.update(own)
    if not nest:
        shared = frozenset(x for x in lines if inside[x] < uses[x])
        found[loop.site] = OwnLoop(own, loop.source, loop.length, lines, shared)


def _rolled_up(loop: Loop, lines: frozenset[Source], record: Record) -> list[Source | None]:
    """The nest of Python's loops whose iterations it has, or all but the first and the last."""
    around = {x.source: x for x in record.python_loops if lines <= x.lines}
    paths = ([*(around[k] for k in x.around if k in around), x] for x in around.values())
    nests = [path[k:] for path in paths for k in range(len(path))]

    def distance(nest: list[PythonLoop]) -> float:
        iterations = math.prod(max(n or 1 for n in x.counts) for x in nest)
        return abs(math.log(iterations / (loop.length or 1)))

    return [x.source for x in min(nests, key=distance, default=[])]


def described(loop: OwnLoop, record: Record, sources: Sources) -> dict[str, Any]:
    first = next(iter(loop.records.values()), LoopRecord(None, None))
    steps = dict.fromkeys(_plainly(step) for own in loop.records.values() for step in own.steps)
    steps |= dict.fromkeys(filter(None, [loop.remark]))
    why_not = next(filter(None, (own.reasons.get("kernel") for own in loop.records.values())), None)
    if why_not:
        # Only one of its sweeps may have what stands in the way.
        steps = dict.fromkeys(_IN_PART if x == IS_KERNEL else x for x in steps)
    is_closed = bool(loop.records) and all(own.closed for own in loop.records.values())
    is_running = not is_closed or not _still_running(record).isdisjoint(loop.records)
    steps |= {_IN_PART_CLOSED: None} if is_closed and is_running else {}
    why = (
        None
        if is_closed or not loop.records
        else first.first_reasons.get("close") or _why_left(first)
    )
    by_xla = why_not and f"XLA runs it, and not a kernel of the workbench's, since {why_not}."
    advice = [by_xla, getattr(why, "advice", None)]
    positions = (sources.position(x) for x in loop.lines)
    return {
        "sites": list(loop.records),
        "source": sources.position(loop.source),
        "lines": sorted(x for x in positions if x is not None),
        "trips": loop.iterations,
        "closed": is_closed,
        "iterates": is_running,
        "done": list(steps),
        "why": why,
        "advice": [] if is_closed else list(filter(None, advice)),
    }


def _still_running(record: Record) -> set[str]:
    """The sites of the loops in the differentiated program, other than for a check that fails."""
    last = takewhile(lambda x: x.name not in (WHOLE, SWEEPS), record.stages)
    loops = (op for _, body in list(last)[-1:] for op in _usual(body) if isinstance(op, Loop))
    return {op.site for op in loops}


def _usual(region: Region) -> Iterator[Op]:
    for op in region.ops:
        if not (isinstance(op, Loop) and op.is_fallback and op.length is not None):
            yield op
            is_guard = isinstance(op, Branch) and op.is_guard
            yield from (x for inner in op.regions[is_guard:] for x in _usual(inner))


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
