"""The trace: what a compilation did, as plain JSON data. Every view reads this and nothing else."""

import json
import linecache
from typing import Any

import jax

from workbench.calculus.render import render
from workbench.calculus.rules import CATALOGUE
from workbench.ir.nodes import Source
from workbench.ir.printer import print_program
from workbench.passes import DECISIONS
from workbench.passes.records import LoopRecord, Rewrite, SegmentRecord
from workbench.pipeline.compilation import Compilation

FORMAT_VERSION = 1

Trace = dict[str, Any]


def trace_of(compilation: Compilation, code: str | None) -> Trace:
    context = compilation.context
    # After a failure none of the rewrites is in the running code.
    succeeded = compilation.failure is None
    rewrites = context.rewrites if succeeded else []
    return {
        "version": FORMAT_VERSION,
        "name": compilation.name,
        "jax": jax.__version__,
        "backend": context.backend,
        "config": json.loads(compilation.config.to_json()),
        "failure": compilation.failure,
        "notes": [*context.notes, *(_unused_decisions(compilation) if succeeded else ())],
        "stages": _stages(compilation),
        "rules": {
            name: {"title": CATALOGUE[name].title, "statement": CATALOGUE[name].statement}
            for name in dict.fromkeys(rewrite.rule.name for rewrite in rewrites)
        },
        "rewrites": list(map(_rewrite, rewrites)),
        "loops": [_loop(site, loop) for site, loop in context.loops.items() if succeeded],
        "segments": [_segment(segment) for segment in context.segments if succeeded],
        "decisions": [
            {
                "name": name,
                "site": site,
                "choice": choice,
                "default": default,
                "choices": list(choices),
                "group": DECISIONS[name].group,
                "help": DECISIONS[name].help,
            }
            for (name, site), (choice, default, choices, _) in context.decisions.items()
        ],
        "code": code,
        "scheduled_code": compilation.scheduled.source if compilation.scheduled else None,
    }


def _unused_decisions(compilation: Compilation) -> list[str]:
    made = {f"{name}@{site}" for name, site in compilation.context.decisions}
    unused = [
        key
        for key in compilation.config.decisions
        if "@" in key and key not in made and DECISIONS[key.partition("@")[0]].site != "kernel"
    ]
    return [f"the config sets {key}, but this program has no such decision" for key in unused]


def _stages(compilation: Compilation) -> list[dict[str, str]]:
    """The IR after each pass that changed it."""
    stages: list[dict[str, str]] = []
    for name, program in compilation.stages:
        text = print_program(program)
        if not stages or text != stages[-1]["ir"]:
            stages.append({"pass": name, "ir": text})
    return stages


def _source(source: Source | None) -> dict[str, Any] | None:
    if source is None:
        return None
    return {"file": source.file, "line": source.line, "text": linecache.getline(*source).strip()}


def _rewrite(rewrite: Rewrite) -> dict[str, Any]:
    def side(expr: Any) -> dict[str, str | None]:
        if isinstance(expr, str):
            return {"text": expr, "latex": None}
        formula = render(expr, rewrite.origins)
        return {"text": formula.text, "latex": formula.latex}

    return {
        "pass": rewrite.stage,
        "rule": rewrite.rule.name,
        "site": rewrite.site,
        "source": _source(rewrite.source),
        "before": side(rewrite.before),
        "after": side(rewrite.after),
    }


def _loop(site: str, loop: LoopRecord) -> dict[str, Any]:
    return {
        "site": site,
        "source": _source(loop.source),
        "trips": loop.length,
        "closed": loop.closed,
        "state": dict(loop.state),
        "steps": list(loop.steps),
        "declined": dict(loop.reasons),
    }


def _segment(segment: SegmentRecord) -> dict[str, Any]:
    return {
        "label": segment.label,
        "site": segment.site,
        "within": segment.within,
        "lines": sorted({source.line for source in segment.sources}),
        "inputs": [value.name for value in segment.inputs],
        "outputs": [value.name for value in segment.outputs],
        "boundary": segment.boundary,
        "declined": segment.declined,
        "swell": {key: size._asdict() for key, size in segment.swell._asdict().items()},
    }
