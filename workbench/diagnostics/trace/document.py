"""The trace: what a compilation did, as plain JSON data. Every view reads this and nothing else."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from workbench.compiler.cost import estimate
from workbench.compiler.cost.target import Target
from workbench.compiler.frontend.python.source import is_own_file
from workbench.compiler.ir.dataflow import active_positions
from workbench.compiler.ir.names import spoken
from workbench.compiler.ir.nodes import Op, Program, Region, Value
from workbench.compiler.ir.printer import annotated, listing
from workbench.compiler.pipeline.compilation import SWEEPS, WHOLE, Compilation
from workbench.compiler.rewrite.records import Chosen, LoopRecord, SegmentRecord, Stage
from workbench.config import checked, decision_named
from workbench.diagnostics.trace.loops import described, own_loops
from workbench.diagnostics.trace.rewrites import rewrite_of
from workbench.diagnostics.trace.sources import Sources
from workbench.formats import TRACE_VERSION

FORMAT = "phi-workbench trace"

Trace = dict[str, Any]

#: Measuring a rewrite takes as long as its expression is large, so only this many are measured.
_MEASURED_REWRITES = 300
_MOST_REUSED = 12


def sources_of(compilation: Compilation) -> Sources:
    """Where `f` is a function of JAX's own, the nearest line is the one of ours that calls it."""
    found = (op.source for _, first in compilation.record.stages[:1] for op in first.walk())
    loops = (x.source for x in compilation.record.python_loops)
    return Sources(x for x in (*found, *loops) if x and not is_own_file(x.file))


def trace_of(compilation: Compilation, *, is_gradient: bool = True) -> Trace:
    context, record = compilation.context, compilation.record
    # After a failure none of the rewrites is in the running code.
    succeeded = compilation.failure is None
    rewrites = [*record.rewrites, *record.derivatives] if succeeded else []
    segments = record.segments if succeeded else []
    sources, helpers = sources_of(compilation), dict[Any, int]()
    numbers = {op: k for k, segment in enumerate(segments) for op in segment.ops}
    segmented = [
        Program(f"the body of {loop}" if loop else compilation.name, region)
        for loop, region in (record.regions if succeeded else [])
    ]
    return {
        "format": FORMAT,
        "version": TRACE_VERSION,
        "has_data": True,
        "name": compilation.name,
        "jax": jax.__version__,
        "backend": context.backend,
        "config": json.loads(checked(compilation.config).to_json()),
        "added": [x.added.name for x in compilation.pipeline.added],
        "failure": compilation.failure,
        "notes": [*record.notes, *(_unused_decisions(compilation) if succeeded else ())],
        "sources": sources.lines,
        "stages": list(_stages(compilation, sources)),
        "rules": {
            rule.name: {"title": rule.title, "statement": rule.statement}
            for rule in dict.fromkeys(rewrite.rule for rewrite in rewrites)
        },
        "rewrites": [
            rewrite_of(rewrite, sources, helpers, k < _MEASURED_REWRITES)
            for k, rewrite in enumerate(rewrites)
        ],
        "loops": [_loop(site, loop, sources) for site, loop in record.loops.items() if succeeded],
        "own_loops": [described(x, record, sources) for x in own_loops(record) if succeeded],
        "segments": [_segment(segment, sources) for segment in segments],
        "segmented": _lines(segmented, sources, numbers, context.target),
        "decisions": [_decision(chosen, sources) for chosen in record.decisions.values()],
        "code": _code(compilation, is_gradient),
        "scheduled_code": whole.source
        if (whole := compilation.lowered or compilation.scheduled)
        else None,
        "xla": None,
        "limits": None,
        "derivation": None,
        "kernels": None,
    }


def ir_text(trace: Trace, lines: Sequence[Mapping[str, Any]]) -> str:
    """A stage's lines as text, with the source beside them."""

    def quoted(position: int | None) -> str | None:
        source = None if position is None else trace["sources"][position]
        return f"{source['line']}: {source['text'].strip()}" if source else None

    return annotated((line["text"], quoted(line.get("source"))) for line in lines)


def fired(trace: Trace) -> list[str]:
    """The stages that changed the program, each once."""
    return list(dict.fromkeys(x["pass"] for x in trace["stages"] if x["lines"] is not None))


def _code(compilation: Compilation, is_gradient: bool) -> str | None:
    module = compilation.module
    if module is None or not is_gradient:
        return module.source if module else None
    active = active_positions(compilation.record.stages[0].body.params)
    numbers = active[0] if len(active) == 1 else active
    value = f"lambda *leaves: {module.entry}(*leaves)[0]"
    return f"{module.source}\n\nvalue_and_grad = jax.value_and_grad({value}, {numbers})\n"


def _unused_decisions(compilation: Compilation) -> list[str]:
    made = {chosen.set_by for chosen in compilation.record.decisions.values()}
    sited = (key for key in compilation.config.decisions if "@" in key and key not in made)
    unused = [key for key in sited if decision_named(key).site not in ("kernel", "pass")]
    return [f"the config sets {key}, but this program has no such decision" for key in unused]


def _decision(chosen: Chosen, sources: Sources) -> dict[str, Any]:
    return {
        "name": chosen.decision.name,
        "site": str(chosen.site),
        "source": sources.position(chosen.source),
        "operation": (chosen.at and not chosen.at.regions and spoken(chosen.at)) or None,
        "choice": chosen.value,
        "default": chosen.default,
        "choices": list(chosen.choices),
        "set_by": chosen.set_by,
        "seconds": [chosen.estimates.get(x) for x in chosen.choices] if chosen.estimates else None,
    }


def stages_of(compilation: Compilation) -> list[Stage]:
    """Those of the whole computation count only if its passes changed it."""
    is_shown, shown = {WHOLE: compilation.scheduled, SWEEPS: compilation.lowered}, []
    is_in = True
    for stage in compilation.record.stages:
        is_in = bool(is_shown.get(stage.name, is_in))
        shown += [stage] * is_in
    return shown


def _stages(compilation: Compilation, sources: Sources) -> Iterator[dict[str, Any]]:
    """The IR after each pass, or None for a pass that changed nothing."""
    helps = {each.name: each.help for each in compilation.pipeline.declared} | {
        "capture": "The function as JAX traced it, in SSA form.",
        WHOLE: "The value and gradient, captured again after differentiation.",
        SWEEPS: "The value and gradient as they run, with every call opened.",
    }
    last: Region | None = None
    before: list[str] = []
    for name, body in stages_of(compilation):
        programs, on = [Program(compilation.name, body)], compilation.context.target
        lines = None if body is last else _lines(programs, sources, {}, on)
        texts = before if lines is None else [line["text"] for line in lines]
        yield {
            "pass": name,
            "help": helps.get(name, ""),
            "lines": None if texts == before else lines,
        }
        last, before = body, texts


def _lines(
    programs: Sequence[Program], sources: Sources, segments: Mapping[Op, int], on: Target
) -> list[dict[str, Any]]:
    """A line leaves out what it does not have, since there are many."""
    lines, names = listing(programs)
    costs = {op: x for each in programs for op, x in estimate.by_operation(each.body, on).items()}
    total = sum(costs.values()) or 1
    defined = {
        value: [row, slot]
        for row, line in enumerate(lines)
        for slot, value in enumerate(line.defines)
    }
    entries = (
        {
            "text": text,
            "kind": kind,
            "source": sources.position(op.source) if op else None,
            "defines": [names(value) + "*" * value.active for value in defines] or None,
            "uses": [defined[value] for value in dict.fromkeys(uses) if value in defined] or None,
            "segment": segments.get(op) if op else None,
            "cost": round(costs.get(op, 0) / total, 5) or None if op else None,
        }
        for text, kind, op, defines, uses in lines
    )
    return [{key: x for key, x in entry.items() if x is not None} for entry in entries]


def _loop(site: str, loop: LoopRecord, sources: Sources) -> dict[str, Any]:
    return {
        "site": site,
        "source": sources.position(loop.source),
        "trips": loop.length,
        "closed": loop.closed,
        "state": dict(loop.state),
        "steps": list(loop.steps),
        "declined": dict(loop.reasons),
    }


def _segment(segment: SegmentRecord, sources: Sources) -> dict[str, Any]:
    def name(value: Value) -> str:
        return value.name or "a value"

    reused = sorted(segment.reuse, key=lambda each: -each[1])[:_MOST_REUSED]
    positions = (sources.position(op.source) for op in segment.ops)
    return {
        "label": segment.label,
        "site": str(segment.site),
        "within": segment.within and str(segment.within),
        "operations": len(segment.ops),
        "sources": sorted({position for position in positions if position is not None}),
        "inputs": list(map(name, segment.inputs)),
        "outputs": list(map(name, segment.outputs)),
        "reused": len(segment.reuse),
        "reuse": [[name(value), count] for value, count in reused],
        "boundary": segment.boundary,
        "declined": segment.declined,
        "split": segment.split,
        "merge": segment.merge,
        "swell": {key: size._asdict() for key, size in segment.swell._asdict().items()},
    }
