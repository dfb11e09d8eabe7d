"""Formulas for people, as text and as LaTeX.

SymPy's printers reorder and regroup, which would hide what a rule changed. This shows a formula as
it is built. Each subterm of its LaTeX is in the brackets that `marks` reads.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from string import ascii_lowercase
from typing import Any, NamedTuple

import numpy as np
import sympy

from workbench.compiler.calculus.formula import Formula, Name
from workbench.compiler.calculus.marks import bracketed
from workbench.compiler.calculus.reading import Operands
from workbench.compiler.ir.builder import spans_of
from workbench.compiler.ir.names import is_users
from workbench.compiler.ir.nodes import Value
from workbench.compiler.ir.ops.reductions import subscripts
from workbench.compiler.ir.table import TABLE

_LOOSEST, _TEST, _SUM, _PRODUCT, _POWER, _ATOM = 0, 4, 5, 6, 8, 9
_INDICES, _HELPERS = "ijklm", ("u", "t", "q", "aux", "helper")


class Shown(NamedTuple):
    text: str
    latex: str
    precedence: int = _ATOM

    def at_least(self, precedence: int) -> "Shown":
        if self.precedence >= precedence:
            return self
        return Shown(f"({self.text})", rf"\left({self.latex}\right)")


def is_helper(name: Name) -> bool:
    """Whether it stands for what has no name of the user's, and so is shown as u_1 or so."""
    return name.of is not None and not is_users(name.wanted)


def names_in(
    formulas: Sequence[Formula], helpers: dict[Any, int] | None = None
) -> list[dict[Any, str]]:
    """For each formula, a distinct name for each thing in it. What they share has one name.

    `helpers` has the numbers that earlier formulas gave to what has no name, and gains more.
    """
    names = [[x.data for x in each.walk() if x.head == "name"] for each in formulas]
    taken = {x.wanted for own in names for x in own}
    stem = next(x for x in _HELPERS if not any(y and y.partition("_")[0] == x for y in taken))
    numbers = {} if helpers is None else helpers
    nameless = (x.of for own in names for x in own if is_helper(x))
    numbered = {of: f"{stem}_{numbers.setdefault(of, len(numbers) + 1)}" for of in nameless}
    tangents = {f"d_{x.wanted}" for own in names for x in own if x.is_tangent}
    listed = [
        {
            x.of: numbered.get(x.of) or x.wanted + "_1" * (x.wanted in tangents)
            for x in own
            if x.of is not None
        }
        for own in names
    ]
    shared = {k: x for own in listed[:1] for k, x in own.items() if all(k in y for y in listed)}
    common = _distinct(shared, {})
    return [_distinct(own, common) for own in listed]


def _distinct(wanted: Mapping[Any, str], given: Mapping[Any, str]) -> dict[Any, str]:
    """The program's own names come first, and an index takes the next letter that is free."""
    names = dict(given)
    for of, name in sorted(wanted.items(), key=lambda item: _precedence(item[0])):
        stem = "".join(c for c in name if f"_{c}".isidentifier()).strip("_") or "v"
        letters = _INDICES.partition(stem)[2] * (not hasattr(of, "type"))
        options = [stem, *letters, *(f"{stem}_{k}" for k in range(1, len(wanted) + len(given) + 1))]
        if of not in names:
            names[of] = next(x for x in options if x not in names.values())
    return names


def _precedence(of: Any) -> int:
    """Of the values of one variable, that at the start of an iteration has the plain name."""
    return int(of.op is not None) if isinstance(of, Value) else 2


def render(*formulas: Formula) -> list[Shown]:
    """The sides of one rewrite."""
    pairs = zip(formulas, names_in(formulas), strict=True)
    return [Printer(names).shown(formula) for formula, names in pairs]


def _filled(text: str, latex: str, parts: Sequence[Shown], precedence: int = _ATOM) -> Shown:
    texts, latexes = [x.text for x in parts], [x.latex for x in parts]
    return Shown(text.format(*texts), latex.format(*latexes), precedence)


def _joined(parts: Sequence[Shown]) -> Shown:
    return Shown(", ".join(x.text for x in parts), ", ".join(x.latex for x in parts), _LOOSEST)


def _words(text: str) -> Shown:
    return Shown(text, r"\texttt{" + text.replace("_", r"\_") + "}")


def _number(x: float) -> Shown:
    if isinstance(x, bool):
        return _words(str(x).lower())
    text = f"{x:.6g}" if isinstance(x, float) else str(x)
    digits, _, exponent = text.partition("e")
    latex = (
        rf"{digits} \times 10^{{{int(exponent)}}}" if exponent else text.replace("inf", r"\infty")
    )
    return Shown(text, latex, _SUM if x < 0 else _PRODUCT if exponent else _ATOM)


def _listed(parts: Sequence[Shown]) -> Shown:
    return _filled("[{}]", r"\left[{}\right]", [_joined(parts)])


def _array(x: Any) -> Shown:
    return _listed(list(map(_array, x))) if np.ndim(x) else _number(x.item())


@lru_cache(4096)
def _identifier(name: str) -> Shown:
    stem, _, rest = sympy.latex(sympy.Symbol(name)).partition("_")
    stem = rf"\mathit{{{stem}}}" if len(stem) > 1 and stem.isalpha() else stem
    return Shown(name, f"{stem}_{rest}" if rest else stem)


def _call(name: str, parts: Sequence[Shown]) -> Shown:
    head = r"\operatorname{" + name.replace("_", r"\_") + "}"
    inside = _joined(parts).at_least(_ATOM)
    return Shown(name + inside.text, head + inside.latex)


def _infix(text: str, latex: str, level: int, parts: Sequence[Shown]) -> Shown:
    """Tests and flags go in brackets inside one another, so that no precedence need be known."""
    left, right = parts[0].at_least(max(level, _SUM)), parts[1].at_least(level + 1)
    return Shown(left.text + text + right.text, left.latex + latex + right.latex, level)


def _indexed(array: Shown, index: Sequence[str]) -> Shown:
    inside = ", ".join(index)
    own = Shown(inside, inside.replace("None", r"\mathrm{None}").replace(":", "{:}"))
    return _filled("{}[{}]", r"{{{}}}\left[{}\right]", [array.at_least(_ATOM), own])


def _span(span: range, length: int) -> str:
    step = f":{span.step}" * (span.step != 1)
    return f"{span.start or ''}:{span.stop if span.stop < length else ''}{step}"


#: The notation of what is no operation, over its arguments.
_NOTATION = {
    "is": ("{0} = {1}", "{0} = {1}", _LOOSEST),
    "element": ("{0}[{1}]", r"{{{0}}}\left[{1}\right]", _ATOM),
    "entry": ("φL({0}, {1})", r"\phi_L\left({0}, {1}\right)", _ATOM),
    "exit": ("{1} = φL'({3}, {2})", r"{1} = \phi_{{L'}}\left({3}, {2}\right)", _LOOSEST),
    "select": ("φ[{0}]({1}, {2})", r"\phi_{{{0}}}\left({1}, {2}\right)", _ATOM),
    "derivative": ("∂[{1}]({0})", r"\partial_{{{1}}}\left({0}\right)", _ATOM),
    "sqrt": ("sqrt({0})", r"\sqrt{{{0}}}", _ATOM),
    "abs": ("abs({0})", r"\left|{0}\right|", _ATOM),
    "sum_over": ("Σ[{0}]({1})", r"\sum_{{{0}}}\left({1}\right)", _ATOM),
    "prod_over": ("Π[{0}]({1})", r"\prod_{{{0}}}\left({1}\right)", _ATOM),
    "list_over": ("[{1} for {0}]", r"\left[{1}\right]_{{{0}}}", _ATOM),
}


class Printer:
    def __init__(self, names: Mapping[Any, str]) -> None:
        self.names = names

    def shown(self, formula: Formula) -> Shown:
        if formula.head == "unshown":
            return self.shown(formula.args[0])
        found = self._shown(formula)
        return found._replace(latex=bracketed(found.latex))

    def rows(self, formula: Formula) -> list[Shown]:
        """The same with an equation to a line."""
        head, args, _ = formula
        if head == "where":
            first, *rest = map(self.rows, args)
            where = (_filled("where {}", r"\text{{where }} {}", [x]) for own in rest for x in own)
            return [*first, *where]
        left, right = args[head == "loop" :][:2] if head in ("is", "loop") else (formula, formula)
        if left is right or not left.head == right.head == "tuple":
            return list(map(self.shown, args if head == "tuple" else [formula]))
        pairs = zip(left.args, right.args, strict=True)
        rows = [
            self.shown(x if x.data == (None, None, False) else Formula("is", (x, y)))
            for x, y in pairs
        ]
        if head == "is":
            return rows
        blank = Shown("", "")
        count = self._loop(
            formula, [self.shown(args[0]), blank, blank, blank, *map(self.shown, args[4:])]
        )
        heading = Shown(count.text.rstrip(" ="), count.latex.rstrip(" ="))
        return [heading, *(_filled("  {}", r"\quad {}", [x]) for x in rows)]

    def _name(self, name: Name) -> Shown:
        if name.of is None:
            return Shown("…", r"\ldots")
        own = _identifier(self.names[name.of])
        return Shown(f"d_{own.text}", rf"\mathrm{{d}}{own.latex}") if name.is_tangent else own

    def _shown(self, formula: Formula) -> Shown:
        head, args, data = formula
        if head == "reshape" and (element := self._element(formula)):
            return element
        if head == "add" and args[1].head == "neg":
            head, args = "sub", (args[0], *args[1].args)
        parts = list(map(self.shown, args))
        if head.endswith("_over"):
            is_from_zero = args[1].head == "number" and args[1].data == 0
            over = (
                ("{0} < {2}",) * 2 if is_from_zero else ("{1} <= {0} < {2}", r"{1} \le {0} < {2}")
            )
            parts = [_filled(over[0], over[1], parts), parts[3]]
        if head == "derivative" and parts[2:]:
            held = [parts[1], _joined(parts[2:])]
            parts[1] = _filled("{}, with {} fixed", r"{}, \text{{ with }} {} \text{{ fixed}}", held)
        if head in _NOTATION:
            text, latex, precedence = _NOTATION[head]
            return _filled(text, latex, parts, precedence)
        match head:
            case "number" | "array":
                return _number(data) if head == "number" else _array(data)
            case "name":
                return self._name(data)
            case "tuple":
                return _joined(parts).at_least(_ATOM)
            case "where":
                both = [parts[0], _joined(parts[1:])]
                return _filled("{}, where {}", r"{}, \quad \text{{where }} {}", both, _LOOSEST)
            case "loop" | "stacked" | "iterated":
                return self._loop(formula, parts)
        return _operation(head, parts, data)

    def _loop(self, formula: Formula, parts: list[Shown]) -> Shown:
        loop = formula.data
        count = Shown("n", "n") if loop.length is None else _number(loop.length)
        if formula.head == "iterated":
            start = parts[0] if formula.args[0].head == "tuple" else _joined(parts).at_least(_ATOM)
            return _filled("step^[{}]{}", r"\mathrm{{step}}^{{[{}]}}{}", [count, start])
        text, latex = "{0} times", r"\mathfrak{{L}}^{{{0}}}"
        if formula.head == "loop" and parts[4:]:
            count = parts[4]
        elif loop.length is None:
            count = _identifier(self.names.get(loop.body.params[0], "again"))
            text, latex = "while {0}", r"\mathfrak{{L}}^{{\text{{while }} {0}}}"
        elif loop.reverse and loop.reads:
            text, latex = "{0} times, {1} falling", r"\mathfrak{{L}}^{{{0}}}_{{{1}\downarrow}}"
        if formula.head == "stacked":
            parts[1] = _filled(*_NOTATION["element"][:2], [parts[1], parts[0]])
        return _filled(text + ": {2} = {3}", latex + r"\; {2} = {3}", [count, *parts], _LOOSEST)

    def _element(self, reshape: Formula) -> Shown | None:
        """A reshape that only drops a slice's axes of length 1, or only adds such axes."""
        (inner,), (old,), new = reshape.args, reshape.data.shapes, reshape.data.result.shape
        if inner.head == "slice" and tuple(n for n in old if n != 1) == new:
            return _slice(self.shown(inner.args[0]), inner.data, drops=True)
        if tuple(n for n in new if n != 1) == old:
            return _indexed(self.shown(inner), ["None" if n == 1 else ":" for n in new])
        return None


def _slice(array: Shown, own: Operands, *, drops: bool) -> Shown:
    pairs = zip(spans_of(own.params), own.shapes[0], strict=True)
    index = [str(x.start) if drops and len(x) == 1 else _span(x, n) for x, n in pairs]
    while len(index) > 1 and index[-1] == ":":
        index.pop()
    return _indexed(array, index)


def _operation(kind: str, parts: list[Shown], own: Any) -> Shown:
    if kind in TABLE and (symbol := (entry := TABLE[kind]).symbol):
        return _infix(*symbol, max(entry.precedence or 0, _TEST), parts)
    params = dict(own.params) if isinstance(own, Operands) else {}
    match kind:
        case "neg":
            return _filled("-{}", "-{}", [parts[0].at_least(_PRODUCT)], _SUM)
        case "div":
            text = f"{parts[0].at_least(_PRODUCT).text}/{parts[1].at_least(_POWER).text}"
            return Shown(text, rf"\frac{{{parts[0].latex}}}{{{parts[1].latex}}}", _PRODUCT)
        case "pow" | "power" | "integer_pow":
            base, exponent = (
                parts[0].at_least(_ATOM),
                parts[1] if parts[1:] else _number(params["y"]),
            )
            text = f"{base.text}^{exponent.at_least(_ATOM).text}"
            return Shown(text, f"{{{base.latex}}}^{{{exponent.latex}}}", _POWER)
        case "times":
            return _infix(" @ ", r" \mathbin{@} ", _PRODUCT, parts)
        case "slice":
            return _slice(parts[0], own, drops=own.result.size == 1)
        case "sum":
            axes = f"axis {', '.join(map(str, params['axes']))}"
            over = Shown("j", "j") if own.result.size == 1 else Shown(axes, rf"\text{{{axes}}}")
            return _filled(*_NOTATION["sum_over"][:2], [over, *parts])
        case "concat" if own.result.shape == (len(parts),):
            return _listed(parts)
        case "transpose" if params["axes"] == (1, 0):
            return _filled("{}ᵀ", r"{{{}}}^{{\top}}", [parts[0].at_least(_ATOM)])
        case "dot":
            left, right = map(len, own.shapes)
            if params["dims"] == (((left - 1,), (0,)), ((), ())) and right <= 2:
                return _operation("times", parts, None)
            indices = subscripts(left, right, params["dims"])
            a, b, out = ("".join(ascii_lowercase[k] for k in each) for each in indices)
            return _call("einsum", [_words(f"'{a},{b}->{out}'"), *parts])
    return _call(kind, [*parts, *(_words(f"{key}={x}") for key, x in params.items())])
