"""A rewrite in the trace: its two sides, and what each name in them stands for."""

from collections.abc import Callable, Iterator
from typing import Any

import sympy

from workbench.compiler.calculus import marks
from workbench.compiler.calculus.formula import Formula, Name
from workbench.compiler.calculus.reading import FormulaReader
from workbench.compiler.calculus.render import Printer, Shown, is_helper, names_in
from workbench.compiler.calculus.sides import Side
from workbench.compiler.calculus.swell import measure_side
from workbench.compiler.ir.names import at_line, is_users, spoken
from workbench.compiler.ir.nodes import Loop, Value
from workbench.compiler.passes import order
from workbench.compiler.passes.autodiff.blocked_sums import BLOCKED_SUMS
from workbench.compiler.passes.autodiff.fences import FENCES
from workbench.compiler.passes.canonicalize.products import FORMS
from workbench.compiler.rewrite.records import Rewrite
from workbench.diagnostics.trace.sources import Sources

#: Further names are explained in words.
_MOST_DEFINITIONS = 16


def rewrite_of(
    rewrite: Rewrite, sources: Sources, helpers: dict[Any, int], is_detailed: bool
) -> dict[str, Any]:
    """`helpers` numbers what has no name of the user's, so that no two rewrites differ on one."""
    sides = rewrite.before, rewrite.after
    formulas = [x.with_reader() if isinstance(x, Side) else None for x in sides]
    known = set[Any]()
    meanings = [
        list(definitions(*own, known, _MOST_DEFINITIONS * is_detailed, x.original))
        if own and isinstance(x, Side)
        else []
        for own, x in zip(formulas, sides, strict=True)
    ]
    wholes = [
        Formula("tuple", (own[0], *defined) if own else ())
        for own, defined in zip(formulas, meanings, strict=True)
    ]
    for whole, given in zip(wholes, sides, strict=True):
        for name in _helpers(whole):
            own = given.original(name.of) if isinstance(given, Side) else name.of
            helpers[name.of] = helpers.setdefault(own, max(helpers.values(), default=0) + 1)
    printers = list(map(Printer, names_in(wholes, helpers)))
    shown = [
        printer.shown(own[0]) if own else _as_given(side)
        for side, own, printer in zip(sides, formulas, printers, strict=True)
    ]

    def side(k: int) -> dict[str, Any]:
        given, own, other, printer = sides[k], shown[k], shown[1 - k], printers[k]
        if isinstance(own, str):
            return {"text": own, "latex": None, "marked": None, "size": None}
        rows = printer.rows(formula[0]) if (formula := formulas[k]) else [own]
        against = "" if isinstance(other, str) else other.latex
        size = measure_side(given)._asdict() if is_detailed and isinstance(given, Side) else None
        where = [*meanings[k], *_renamed(wholes[k], printer, known)]
        return {
            "text": own.text,
            "latex": marks.plain(own.latex),
            "marked": marks.marked(own.latex, against) if against else None,
            "size": size,
            "rows": [marks.marked(row.latex, against) for row in rows],
            "where": [_meaning(x, given, printer) for x in where],
        }

    return {
        "pass": rewrite.stage,
        "rule": rewrite.rule.name,
        "is_for_machine": rewrite.stage in for_machine(),
        "site": str(rewrite.site),
        "source": sources.position(rewrite.source),
        "before": side(0),
        "after": side(1),
    }


def for_machine() -> set[str]:
    """The passes that choose how sums and loops are run, and leave the mathematics as it is."""
    pipeline = order.current()
    late = pipeline.passes((*pipeline.schedule, *pipeline.lowering))
    return {x.name for x in (*late, FORMS, BLOCKED_SUMS, FENCES)}


def definitions(
    formula: Formula,
    reader: FormulaReader,
    known: set[Any],
    most: int,
    original: Callable[[Any], Any] = lambda x: x,
) -> Iterator[Formula]:
    """For each name that is not the user's, nor `known`: an "is", or else the name alone."""
    known.update(_defined(formula))
    pending, count = _helpers(formula), len(reader.definitions)
    for name in pending:
        if name.of in known:
            continue
        known.add(name.of)
        left = Formula("name", data=name._replace(is_tangent=False))
        reader.given.pop(name.of, None)
        is_node = isinstance(name.of, Value | sympy.Expr)
        right = reader.fitted(original(name.of)) if is_node and most > 0 else left
        reader.given[name.of] = left
        if len(reader.definitions) > count or {name.of, original(name.of)} & {
            x.of for x in _helpers(right)
        }:
            del reader.definitions[count:]
            yield left
        else:
            pending += _helpers(right)
            most -= 1
            yield Formula("is", (left, right))


def _renamed(formula: Formula, printer: Printer, known: set[Any]) -> Iterator[Formula]:
    """The later values of a variable that is set more than once."""
    for name in (x.data for x in formula.walk() if x.head == "name"):
        is_value = isinstance(name.of, Value) and not is_helper(name)
        if is_value and name.of not in known and printer.names[name.of] != name.wanted:
            known.add(name.of)
            yield Formula("name", data=name._replace(is_tangent=False))


def _helpers(formula: Formula) -> list[Name]:
    return [x.data for x in formula.walk() if x.head == "name" and is_helper(x.data)]


def _defined(formula: Formula) -> Iterator[Any]:
    """What the formula itself gives a name to."""
    for x in formula.walk():
        if x.head in ("is", "loop", "exit", "stacked"):
            left = x.args[x.head != "is"]
            yield from (name.of for name in _helpers(left) if not name.is_tangent)


def _meaning(formula: Formula, side: Any, printer: Printer) -> dict[str, Any]:
    text, latex, _ = printer.shown(formula)
    words = _in_words(side.original(formula.data.of)) if formula.head == "name" else None
    return {"text": text, "latex": marks.plain(latex), "words": words}


def _in_words(node: Any) -> str:
    if not isinstance(node, Value):
        return "is a further part of the formula"
    kind = f"an array of shape {node.shape}" if node.shape else "a number"
    if node.is_const:
        return f"is constant: {kind}"
    if (op := node.op) is None:
        return f"is {node.name if is_users(node.name) else kind}, as the iteration finds it"
    line = at_line(op.source)
    if is_users(node.name):
        return f"is {node.name}, as it is set{line}"
    what = "the loop" if isinstance(op, Loop) else "the work" if op.regions else spoken(op)
    return f"is {kind} from {what}{line}"


def _as_given(side: Any) -> Shown | str:
    """Words, or the SymPy expression that a pass of the user's reported."""
    return side if isinstance(side, str) else Shown(str(side), sympy.latex(side))
