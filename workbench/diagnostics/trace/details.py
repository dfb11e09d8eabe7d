"""The parts of a trace that take long to make: what XLA made of the program, and other limits."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from workbench.compiler.pipeline.compilation import Compilation
from workbench.compiler.rewrite.records import SegmentRecord
from workbench.config import checked

LIMITS = (4, 10, 25, 60, 200, 1000, 5000)

_LONGEST_CONSTANT = 300


def swell_of(segments: Sequence[SegmentRecord]) -> dict[str, int]:
    """The sizes of all the segments together, once they are simplified."""
    primals = [segment.swell.primal_after for segment in segments]
    derivatives = [segment.swell.derivative_after for segment in segments]
    return {
        "segments": len(segments),
        "primal_tree": sum(size.tree for size in primals),
        "primal_dag": sum(size.dag for size in primals),
        "derivative_tree": sum(size.tree for size in derivatives),
        "derivative_dag": sum(size.dag for size in derivatives),
    }


def limit_curve(compilation: Compilation) -> list[dict[str, int]]:
    """The swell that the passes which make segments leave, run again at each of several limits."""
    config, start, points = checked(compilation.config), compilation.simplified, []
    for limit in sorted({*LIMITS, config.segment_limit}) if start else ():
        own = compilation
        if start and limit != config.segment_limit:
            (own := start.fork(replace(config, segment_limit=limit))).apply(own.pipeline.derivative)
        points.append({"limit": limit, **swell_of(own.record.segments)})
    return points


def computations(hlo: str) -> str:
    """Optimised HLO without its tables of files and frames, and what refers to them."""
    start = max(hlo.find("\n%"), 0) or max(hlo.find("\nENTRY"), 0)
    return re.sub(r", metadata=\{[^}]*\}", "", hlo[start:]).strip()


def xla_of(stablehlo: str, hlo: str) -> dict[str, Any]:
    hlo = computations(hlo)
    fusions = re.findall(
        r"%([\w.-]+) = (\(.*?\)|\S+) fusion\(.*?kind=k(\w+), calls=%([\w.-]+)", hlo
    )
    return {
        "stablehlo": _shortened(stablehlo),
        "hlo": _shortened(hlo),
        "fusions": [dict(zip(("name", "type", "kind", "calls"), x, strict=True)) for x in fusions],
    }


def _shortened(text: str) -> str:
    """A constant's digits can fill megabytes."""
    return "\n".join(
        f"{x[:_LONGEST_CONSTANT]} …" if len(x) > _LONGEST_CONSTANT and "constant" in x[:200] else x
        for x in text.splitlines()
    )
