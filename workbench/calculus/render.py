"""Formulas for people, as text and as LaTeX.

SymPy's printers reorder and regroup, which would hide what a rule changed. These show a term as
it is built, cut short where it is long.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import sympy
from sympy import Expr

from workbench.calculus.elevation import machine_operands
from workbench.calculus.forms import Element, Form, Operation, Phi, SumOver, Variable
from workbench.calculus.marks import bracketed
from workbench.calculus.terms import is_inverse, is_negation
from workbench.ir.constants import uniform
from workbench.ir.names import is_users
from workbench.ir.nodes import Value
from workbench.ir.ops import SPECS

_MOST_NODES = 48
_UNSHOWN = ("reshape", "broadcast", "convert", "gate", "stop_gradient")
_LOOSEST, _SUM, _PRODUCT, _POWER, _ATOM = 0, 3, 4, 5, 6

#: Text, LaTeX and precedence.
_INFIX = {
    "or": ("or", r"\lor", 1),
    "and": ("and", r"\land", 1),
    "lt": ("<", "<", 2),
    "le": ("<=", r"\le", 2),
    "gt": (">", ">", 2),
    "ge": (">=", r"\ge", 2),
    "eq": ("==", "=", 2),
    "ne": ("!=", r"\ne", 2),
    "add": ("+", "+", _SUM),
    "sub": ("-", "-", _SUM),
    "mul": ("*", r"\cdot", _PRODUCT),
    "dot": ("@", r"\mathbin{@}", _PRODUCT),
}


class Formula(NamedTuple):
    text: str
    latex: str
    precedence: int = _ATOM

    def at_least(self, precedence: int) -> "Formula":
        if self.precedence >= precedence:
            return self
        return Formula(f"({self.text})", rf"\left({self.latex}\right)")


class Spelled(sympy.Dummy):
    """Stands for the operations behind an IR value. They are read only if the formula is."""

    value: Value
    given: Mapping[Value, Expr]

    @classmethod
    def out(cls, value: Value, given: Mapping[Value, Expr] | None = None) -> "Spelled":
        """`value`, down to the values that the user named, and those `given` as expressions."""
        spelled: Spelled = cls("s")
        spelled.value, spelled.given = value, given or {}
        return spelled


def symbol(value: Value) -> Expr:
    """`value` by its name, or as the number that it is."""
    return Variable.of(value)


def render(expr: Expr, origins: Mapping[Expr, Value] | None = None) -> Formula:
    """What does not fit is replaced by its name in the IR, taken from `origins`, or by dots.

    Each subterm of its LaTeX is in the brackets that `marks` reads.
    """
    for depth in (12, 8, 6, 4, 3, 2):
        printer = _Printer(origins or {})
        formula = printer.term(expr, depth, top=True)
        if printer.nodes <= _MOST_NODES:
            break
    return formula


def _number(x: float) -> Formula:
    text = f"{x:.6g}"
    digits, _, exponent = text.partition("e")
    latex = (
        rf"{digits} \times 10^{{{int(exponent)}}}" if exponent else text.replace("inf", r"\infty")
    )
    return Formula(text, latex, _SUM if x < 0 else _PRODUCT if exponent else _ATOM)


def _name(name: str | None) -> Formula:
    if name is None:
        return Formula("…", r"\ldots")
    plain = "".join(c for c in name if f"_{c}".isidentifier()).strip("_") or "v"
    stem, _, rest = sympy.latex(sympy.Symbol(plain)).partition("_")
    stem = rf"\mathit{{{stem}}}" if len(stem) > 1 and stem.isalpha() else stem
    return Formula(plain, f"{stem}_{rest}" if rest else stem)


def _leaf(value: Value) -> Formula:
    number = uniform(value)
    if number is None:
        return _name("const" if value.is_const else value.name)
    return _name(str(number).lower()) if value.dtype == bool else _number(float(number))


def _filled(form: type[Form], parts: Sequence[Formula]) -> Formula:
    texts, latex, _ = zip(*parts, strict=True)
    return Formula(form.text.format(*texts), form.tex.format(*latex))


def _listed(parts: Sequence[Formula]) -> Formula:
    texts, latex, _ = zip(*parts, strict=True) if parts else ((), (), ())
    return Formula(", ".join(texts), ", ".join(latex), _LOOSEST).at_least(_ATOM)


def _applied(kind: str, parts: Sequence[Formula]) -> Formula:
    if kind in _INFIX:
        text, latex, level = _INFIX[kind]
        rest = [part.at_least(level + 1) for part in parts[1:]]
        texts, latexes, _ = zip(parts[0].at_least(level), *rest, strict=True)
        joint = text if kind == "mul" else f" {text} "
        return Formula(joint.join(texts), f" {latex} ".join(latexes), level)
    if kind == "neg":
        x = parts[0].at_least(_PRODUCT)
        return Formula(f"-{x.text}", f"-{x.latex}", _SUM)
    if kind == "div":
        text = f"{parts[0].at_least(_PRODUCT).text}/{parts[1].at_least(_POWER).text}"
        return Formula(text, rf"\frac{{{parts[0].latex}}}{{{parts[1].latex}}}", _PRODUCT)
    if kind == "pow":
        base, exponent = parts[0].at_least(_ATOM), parts[1]
        text = f"{base.text}^{exponent.at_least(_ATOM).text}"
        return Formula(text, f"{{{base.latex}}}^{{{exponent.latex}}}", _POWER)
    if kind == "select":
        return _filled(Phi, parts)
    if kind == "sum":
        return _filled(SumOver, [Formula("j", "j"), *parts])
    inside = _listed(parts)
    special = {"sqrt": r"\sqrt{{{}}}", "abs": r"\left|{}\right|"}
    head = kind.replace("_", r"\_")
    latex = (
        special[kind].format(parts[0].latex)
        if kind in special
        else rf"\operatorname{{{head}}}{inside.latex}"
    )
    return Formula(kind + inside.text, latex)


def _subterm(formula: Formula) -> Formula:
    return formula._replace(latex=bracketed(formula.latex))


class _Printer:
    def __init__(self, origins: Mapping[Expr, Value]) -> None:
        self.origins = origins
        self.nodes = 0

    def term(self, expr: Expr, depth: int, top: bool = False) -> Formula:
        return _subterm(self._term(expr, depth, top))

    def value(
        self, value: Value, given: Mapping[Value, Expr], depth: int, top: bool = False
    ) -> Formula:
        return _subterm(self._value(value, given, depth, top))

    def _term(self, expr: Expr, depth: int, top: bool) -> Formula:
        if isinstance(expr, Spelled):
            return self.value(expr.value, expr.given, depth, top=True)
        if isinstance(expr, Variable):
            return _leaf(expr.value if is_users(expr.value.name) else _shown(expr.value))
        if expr.is_Atom:
            return _number(float(expr)) if expr.is_Number else _name(expr.name)
        origin = self.origins.get(expr)
        named = origin is not None and is_users(origin.name) and not top
        if named or depth == 0 or self.nodes > _MOST_NODES:
            return _name(origin.name if origin else None)
        if isinstance(expr, Operation) and expr.kind in _UNSHOWN:
            return self.term(expr.operands[-1], depth)
        self.nodes += 1
        is_notation = isinstance(expr, Form | sympy.Tuple) and not isinstance(expr, Phi | Operation)
        operands = expr.args if len(expr.args) > 2 and expr.is_Add else machine_operands(expr)
        parts = [
            self.term(x, depth if is_notation else depth - 1, top and is_notation) for x in operands
        ]
        return self._node(expr, parts)

    def _node(self, expr: Expr, parts: list[Formula]) -> Formula:
        if isinstance(expr, Operation):
            return _applied(expr.kind, parts)
        if isinstance(expr, Form):
            return _filled(type(expr), parts)
        if isinstance(expr, sympy.Tuple):
            return _listed(parts)
        if expr.is_Add:
            return _applied(
                "sub" if len(expr.args) == 2 and is_negation(expr.args[1]) else "add", parts
            )
        if expr.is_Mul and is_inverse(expr.args[1]):
            return _applied("div", parts)
        if is_negation(expr):
            return _applied("neg", parts[1:])
        if is_inverse(expr):
            return _applied("div", [_number(1), parts[0]])
        if expr.is_Pow and expr.args[1] is sympy.S.Half:
            return _applied("sqrt", parts[:1])
        return _applied(type(expr).__name__.lower(), parts)

    def _value(self, value: Value, given: Mapping[Value, Expr], depth: int, top: bool) -> Formula:
        op = value.op
        if value in given:
            return self.term(given[value], 2)
        named = is_users(value.name) and not top and not _uses_any(value, given, depth)
        if op is None or op.kind not in SPECS or named or depth == 0 or self.nodes > _MOST_NODES:
            return _leaf(value)
        if op.kind in _UNSHOWN:
            return self.value(op.args[-1], given, depth, top)
        self.nodes += 1
        kind, args = op.kind, op.args
        if kind == "add" and given.get(args[0]) is sympy.S.Zero:
            return self.value(args[1], given, depth)
        if kind == "add" and (negation := _shown(args[1]).made_by("neg")):
            kind, args = "sub", [args[0], *negation.args]
        parts = [self.value(arg, given, depth - 1) for arg in args]
        if op.kind == "slice":
            spans = zip(op.params["starts"], op.params["limits"], op.args[0].shape, strict=True)
            index = ", ".join(
                str(a) if z - a == 1 else ":" if z - a == n else f"{a}:{z}" for a, z, n in spans
            )
            return _filled(Element, [parts[0].at_least(_ATOM), Formula(index, index)])
        if op.kind == "integer_pow":
            return _applied("pow", [*parts, _number(op.params["y"])])
        return _applied(kind, parts)


def _shown(value: Value) -> Value:
    while op := value.made_by(*_UNSHOWN):
        value = op.args[-1]
    return value


def _uses_any(value: Value, given: Mapping[Value, Expr], depth: int) -> bool:
    level = {value}
    for _ in range(depth if given else 0):
        level = {arg for v in level if v.op is not None and v.op.kind in SPECS for arg in v.op.args}
        if not level.isdisjoint(given):
            return True
    return False
