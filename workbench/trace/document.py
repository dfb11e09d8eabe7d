"""The trace: what a compilation did, as plain JSON data. Every view reads this and nothing else."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import sympy

from workbench.calculus import marks
from workbench.calculus.render import Shown, render
from workbench.calculus.sides import Side
from workbench.calculus.swell import measure_side
from workbench.config import decision_named
from workbench.driver.records import Chosen, LoopRecord, Rewrite, SegmentRecord, Stage
from workbench.ir.analysis import active_positions
from workbench.ir.nodes import Op, Program, Region, Value
from workbench.ir.printer import annotated, listing
from workbench.pipeline.compilation import SWEEPS, WHOLE, Compilation
from workbench.trace.sources import Sources

FORMAT = "phi-workbench trace"
FORMAT_VERSION = 1

Trace = dict[str, Any]

#: Measuring a rewrite takes as long as its expression is large, so only this many are measured.
_MEASURED_REWRITES = 300
_MOST_REUSED = 12


def trace_of(compilation: Compilation, *, is_gradient: bool = True) -> Trace:
    context, record = compilation.context, compilation.record
    # After a failure none of the rewrites is in the running code.
    succeeded = compilation.failure is None
    rewrites = [*record.rewrites, *record.derivatives] if succeeded else []
    segments = record.segments if succeeded else []
    sources = Sources(op.source for _, first in record.stages[:1] for op in first.walk())
    numbers = {op: k for k, segment in enumerate(segments) for op in segment.ops}
    segmented = [
        Program(f"the body of {loop}" if loop else compilation.name, region)
        for loop, region in (record.regions if succeeded else [])
    ]
    return {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "name": compilation.name,
        "jax": jax.__version__,
        "backend": context.backend,
        "config": json.loads(compilation.config.to_json()),
        "failure": compilation.failure,
        "notes": [*record.notes, *(_unused_decisions(compilation) if succeeded else ())],
        "sources": sources.lines,
        "stages": list(_stages(compilation, sources)),
        "rules": {
            rule.name: {"title": rule.title, "statement": rule.statement}
            for rule in dict.fromkeys(rewrite.rule for rewrite in rewrites)
        },
        "rewrites": [
            _rewrite(rewrite, sources, k < _MEASURED_REWRITES) for k, rewrite in enumerate(rewrites)
        ],
        "loops": [_loop(site, loop, sources) for site, loop in record.loops.items() if succeeded],
        "segments": [_segment(segment, sources) for segment in segments],
        "segmented": _lines(segmented, sources, numbers),
        "decisions": [_decision(chosen, sources) for chosen in record.decisions.values()],
        "code": _code(compilation, is_gradient),
        "scheduled_code": whole.source
        if (whole := compilation.lowered or compilation.scheduled)
        else None,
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
    active = active_positions(compilation.record.stages[0].body.params)
    numbers = active[0] if len(active) == 1 else active
    value = f"lambda *leaves: {module.entry}(*leaves)[0]"
    return f"{module.source}\n\nvalue_and_grad = jax.value_and_grad({value}, {numbers})\n"


def _unused_decisions(compilation: Compilation) -> list[str]:
    made = {chosen.set_by for chosen in compilation.record.decisions.values()}
    sited = (key for key in compilation.config.decisions if "@" in key and key not in made)
    unused = [key for key in sited if decision_named(key).site != "kernel"]
    return [f"the config sets {key}, but this program has no such decision" for key in unused]


def _decision(chosen: Chosen, sources: Sources) -> dict[str, Any]:
    return {
        "name": chosen.decision.name,
        "site": str(chosen.site),
        "source": sources.position(chosen.source),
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
        lines = None if body is last else _lines([Program(compilation.name, body)], sources, {})
        texts = before if lines is None else [line["text"] for line in lines]
        yield {
            "pass": name,
            "help": helps.get(name, ""),
            "lines": None if texts == before else lines,
        }
        last, before = body, texts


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
    formulas = iter(render(*(x.formula() for x in sides if isinstance(x, Side))))
    before, after = (next(formulas) if isinstance(x, Side) else _as_given(x) for x in sides)

    def side(given: Any, own: Shown | str, other: Shown | str) -> dict[str, Any]:
        if isinstance(own, str):
            return {"text": own, "latex": None, "marked": None, "size": None}
        return {
            "text": own.text,
            "latex": marks.plain(own.latex),
            "marked": None if isinstance(other, str) else marks.marked(own.latex, other.latex),
            "size": measure_side(given)._asdict()
            if is_measured and isinstance(given, Side)
            else None,
        }

    return {
        "pass": rewrite.stage,
        "rule": rewrite.rule.name,
        "site": str(rewrite.site),
        "source": sources.position(rewrite.source),
        "before": side(rewrite.before, before, after),
        "after": side(rewrite.after, after, before),
    }


def _as_given(side: Any) -> Shown | str:
    """Words, or the SymPy expression that a pass of the user's reported."""
    return side if isinstance(side, str) else Shown(str(side), sympy.latex(side))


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
