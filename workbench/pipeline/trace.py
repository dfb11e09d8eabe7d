"""The trace: what a compilation did, as plain JSON data. Every view reads this and nothing else."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from workbench.calculus import marks
from workbench.calculus.render import render
from workbench.coarsening.swell import measure_side
from workbench.ir.analysis import active_positions
from workbench.ir.nodes import Op, Program, Value
from workbench.ir.printer import annotated, listing
from workbench.passes import DECISIONS
from workbench.passes.records import LoopRecord, Rewrite, SegmentRecord
from workbench.pipeline.compilation import Compilation
from workbench.pipeline.order import declared
from workbench.pipeline.sources import Sources

FORMAT = "phi-workbench trace"
FORMAT_VERSION = 1

Trace = dict[str, Any]

#: Measuring a rewrite takes as long as its expression is large, so only this many are measured.
_MEASURED_REWRITES = 300
_MOST_REUSED = 12


def trace_of(compilation: Compilation, *, is_gradient: bool = True) -> Trace:
    context = compilation.context
    # After a failure none of the rewrites is in the running code.
    succeeded = compilation.failure is None
    rewrites, segments = (context.rewrites, context.segments) if succeeded else ([], [])
    sources = Sources(op.source for _, first in compilation.stages[:1] for op in first.body.walk())
    numbers = {op: k for k, segment in enumerate(segments) for op in segment.ops}
    segmented = [
        Program(f"the body of {loop}" if loop else compilation.name, region)
        for loop, region in (context.segmented if succeeded else [])
    ]
    return {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "name": compilation.name,
        "jax": jax.__version__,
        "backend": context.backend,
        "config": json.loads(compilation.config.to_json()),
        "failure": compilation.failure,
        "notes": [*context.notes, *(_unused_decisions(compilation) if succeeded else ())],
        "sources": sources.lines,
        "stages": list(_stages(compilation, sources)),
        "rules": {
            rule.name: {"title": rule.title, "statement": rule.statement}
            for rule in dict.fromkeys(rewrite.rule for rewrite in rewrites)
        },
        "rewrites": [
            _rewrite(rewrite, sources, k < _MEASURED_REWRITES) for k, rewrite in enumerate(rewrites)
        ],
        "loops": [_loop(site, loop, sources) for site, loop in context.loops.items() if succeeded],
        "segments": [_segment(segment, sources) for segment in segments],
        "segmented": _lines(segmented, sources, numbers),
        "decisions": [
            {
                "name": name,
                "site": site,
                "source": sources.position(chosen.source),
                "choice": chosen.value,
                "default": chosen.default,
                "choices": list(chosen.choices),
            }
            for (name, site), chosen in context.decisions.items()
        ],
        "code": _code(compilation, is_gradient),
        "scheduled_code": compilation.scheduled.source if compilation.scheduled else None,
        "xla": None,
        "limits": None,
    }


def ir_text(trace: Trace, lines: Sequence[Mapping[str, Any]]) -> str:
    """A stage's lines as text, with the source beside them."""

    def quoted(position: int | None) -> str | None:
        source = None if position is None else trace["sources"][position]
        return f"{source['line']}: {source['text'].strip()}" if source else None

    return annotated((line["text"], quoted(line.get("source"))) for line in lines)


def _code(compilation: Compilation, is_gradient: bool) -> str | None:
    module = compilation.module
    if module is None or not is_gradient:
        return module.source if module else None
    active = active_positions(compilation.stages[0].program.body.params)
    numbers = active[0] if len(active) == 1 else active
    value = f"lambda *leaves: {module.entry}(*leaves)[0]"
    return f"{module.source}\n\nvalue_and_grad = jax.value_and_grad({value}, {numbers})\n"


def _unused_decisions(compilation: Compilation) -> list[str]:
    made = {f"{name}@{site}" for name, site in compilation.context.decisions}
    unused = [
        key
        for key in compilation.config.decisions
        if "@" in key and key not in made and DECISIONS[key.partition("@")[0]].site != "kernel"
    ]
    return [f"the config sets {key}, but this program has no such decision" for key in unused]


def _stages(compilation: Compilation, sources: Sources) -> Iterator[dict[str, Any]]:
    """The IR after each pass, or None for a pass that changed nothing."""
    helps = {each.name: each.help for each in declared()} | {
        "capture": "The function as JAX traced it, in SSA form.",
        "whole computation": "The value and gradient, captured again after differentiation.",
    }
    last: Program | None = None
    before: list[str] = []
    for name, program in compilation.stages:
        lines = None if program is last else _lines([program], sources, {})
        texts = before if lines is None else [line["text"] for line in lines]
        yield {
            "pass": name,
            "help": helps.get(name, ""),
            "lines": None if texts == before else lines,
        }
        last, before = program, texts


def _lines(
    programs: Sequence[Program], sources: Sources, segments: Mapping[Op, int]
) -> list[dict[str, Any]]:
    """A line leaves out what it does not have, since there are many."""
    lines, names = listing(programs)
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
        }
        for text, kind, op, defines, uses in lines
    )
    return [{key: x for key, x in entry.items() if x is not None} for entry in entries]


def _rewrite(rewrite: Rewrite, sources: Sources, is_measured: bool) -> dict[str, Any]:
    sides = rewrite.before, rewrite.after
    before, after = (x if isinstance(x, str) else render(x, rewrite.origins) for x in sides)

    def side(expr: Any, own: Any, other: Any) -> dict[str, Any]:
        if isinstance(own, str):
            return {"text": own, "latex": None, "marked": None, "size": None}
        return {
            "text": own.text,
            "latex": marks.plain(own.latex),
            "marked": None if isinstance(other, str) else marks.marked(own.latex, other.latex),
            "size": measure_side(expr)._asdict() if is_measured else None,
        }

    return {
        "pass": rewrite.stage,
        "rule": rewrite.rule.name,
        "site": rewrite.site,
        "source": sources.position(rewrite.source),
        "before": side(rewrite.before, before, after),
        "after": side(rewrite.after, after, before),
    }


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
        "site": segment.site,
        "within": segment.within,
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
