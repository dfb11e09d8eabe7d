"""The derivation in the trace: its equations and their sizes, and what runs in its place."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import sympy

from workbench.compiler.ir.names import at_line
from workbench.compiler.rewrite.records import Record
from workbench.diagnostics.formulas.derivation import Gradient
from workbench.diagnostics.formulas.printing import Latex, Text
from workbench.diagnostics.formulas.steps import Step, Steps
from workbench.diagnostics.formulas.swell import sizes_of
from workbench.diagnostics.formulas.terms import NoFormula
from workbench.diagnostics.formulas.written import Written
from workbench.diagnostics.trace.loops import described, own_loops
from workbench.diagnostics.trace.sources import Sources

#: It shows the derivatives by so many arguments, or elements of small ones.
MOST_GRADIENTS = 6


def derivation_of(written: Written, record: Record, sources: Sources) -> dict[str, Any]:
    try:
        equations = written.equations
        gradients = list(islice(written.gradients(), MOST_GRADIENTS))
    except NoFormula as error:
        return {"why_none": str(error), "steps": [], "gradients": [], "runs": []}
    latex = Latex(equations.all.versions)
    return {
        "why_none": None,
        "steps": _steps(equations.steps, equations.all, latex, sources),
        "gradients": [_gradient(x, sources) for x in gradients],
        "runs": list(_runs(record, sources)),
    }


def _gradient(gradient: Gradient, sources: Sources) -> dict[str, Any]:
    changes = {change: x for x, change in gradient.changes.items()}
    latex = Latex(gradient.all.versions, changes, gradient.by)
    steps = _steps(gradient.steps, gradient.all, latex, sources)
    return {"by": Text().doprint(gradient.by), "steps": steps}


def _steps(shown: Sequence[Step], every: Steps, latex: Latex, sources: Sources) -> list[Any]:
    def equation(printer: sympy.printing.printer.Printer, step: Step) -> str:
        return f"{printer.doprint(step.left)} = {printer.doprint(step.right)}"

    sizes = sizes_of(every)
    return [
        {
            "role": step.role,
            "text": equation(Text(), step),
            "latex": equation(latex, step),
            "words": step.words,
            "source": sources.position(step.source),
            "size": sizes[step]._asdict(),
        }
        for step in shown
    ]


def _runs(record: Record, sources: Sources) -> Iterator[str]:
    for loop in own_loops(record):
        found, name = described(loop, record, sources), f"the loop{at_line(loop.source)}"
        if not found["closed"]:
            why = f" It uses no closed form, since {found['why']}." * bool(found["why"])
            yield f"The code that runs goes through the iterations of {name}.{why}"
        elif any("closed form" in step for step in found["done"]):
            rest = " It still iterates, with no derivative, for a part of it." * found["iterates"]
            yield f"The code that runs uses a closed form for {name}.{rest}"
        else:
            yield f"The code that runs does all the iterations of {name} at once."
