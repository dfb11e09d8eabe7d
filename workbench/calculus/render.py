"""Formulas for people, as text and as LaTeX. They are cut short; the expressions behind them are not."""

from collections.abc import Mapping
from typing import NamedTuple

import sympy
from sympy import Add, Expr, Mul, Pow

from workbench.calculus.elevation import elevated, leaf
from workbench.calculus.forms import Form, Operation, Variable, children
from workbench.calculus.terms import Terms
from workbench.ir.constants import foldable
from workbench.ir.names import is_users
from workbench.ir.nodes import Value
from workbench.ir.ops import SPECS

_MOST_NODES = 48
_UNSHOWN = ("reshape", "broadcast", "convert", "gate", "stop_gradient")


class Spelled(sympy.Dummy):
    """Stands for the operations behind an IR value. They are elevated only if the formula is read."""

    value: Value
    given: Mapping[Value, Expr]

    @classmethod
    def out(cls, value: Value, given: Mapping[Value, Expr] | None = None) -> "Spelled":
        """`value`, down to the values that the user named, and those `given` as expressions."""
        spelled: Spelled = cls("s")
        spelled.value, spelled.given = value, given or {}
        return spelled


class Formula(NamedTuple):
    text: str
    latex: str


def render(expr: Expr, origins: Mapping[Expr, Value] | None = None) -> Formula:
    """What does not fit is replaced by its name in the IR, taken from `origins`, or by dots."""
    for depth in (12, 8, 6, 4, 3, 2):
        abridger = _Abridger(origins or {})
        short = abridger.shortened(expr, depth, top=True)
        if abridger.nodes <= _MOST_NODES:
            break
    return Formula(
        sympy.sstr(short, order="none", full_prec=False), sympy.latex(short, order="none")
    )


def symbol(value: Value) -> Expr:
    if foldable(value) and value.size == 1:
        number = value.const.item()
        return sympy.Symbol(str(number)) if isinstance(number, bool) else sympy.sympify(number)
    name = value.name or ("const" if value.is_const else "…")
    return sympy.Symbol("".join(c for c in name if f"_{c}".isidentifier() or c == "…") or "v")


class _Abridger:
    def __init__(self, origins: Mapping[Expr, Value]) -> None:
        self.origins = origins
        self.terms = Terms()
        self.nodes = 0

    def shortened(self, expr: Expr, depth: int, top: bool = False) -> Expr:
        if isinstance(expr, Spelled):
            return self.spelled(expr.value, expr.given, depth, top=True)
        if isinstance(expr, Variable):
            return symbol(expr.value)
        if not children(expr):
            return expr
        origin = self.origins.get(expr)
        named = origin is not None and is_users(origin.name) and not top
        if named or depth == 0 or self.nodes > _MOST_NODES:
            return symbol(origin) if origin else sympy.Symbol("…")
        if isinstance(expr, Operation) and expr.kind in _UNSHOWN:
            return self.shortened(expr.operands[-1], depth)
        self.nodes += 1
        return _rebuilt(expr, [self.shortened(child, depth - 1) for child in children(expr)])

    def spelled(
        self, value: Value, given: Mapping[Value, Expr], depth: int, top: bool = False
    ) -> Expr:
        op = value.op
        if value in given:
            return self.shortened(given[value], depth)
        named = is_users(value.name) and not top and not _uses_any(value, given, depth)
        if op is None or op.kind not in SPECS or named or depth == 0 or self.nodes > _MOST_NODES:
            return self.shortened(leaf(self.terms, value), 1)
        if op.kind in _UNSHOWN:
            return self.spelled(op.args[-1], given, depth, top)
        self.nodes += 1
        holes = [
            self.terms.variable(Value(arg.type)) if not foldable(arg) else leaf(self.terms, arg)
            for arg in op.args
        ]
        filled = {
            hole: self.spelled(arg, given, depth - 1)
            for hole, arg in zip(holes, op.args, strict=True)
        }
        if op.kind in ("add", "sub", "mul") and not op.result.type.is_float:
            a, b = (filled[hole] for hole in holes)
            return (
                Mul(a, b, evaluate=False)
                if op.kind == "mul"
                else Add(a, b if op.kind == "add" else -b, evaluate=False)
            )
        return _filled(elevated(self.terms, op, holes), filled)


def _uses_any(value: Value, given: Mapping[Value, Expr], depth: int) -> bool:
    level = {value}
    for _ in range(depth if given else 0):
        level = {arg for v in level if v.op is not None and v.op.kind in SPECS for arg in v.op.args}
        if not level.isdisjoint(given):
            return True
    return False


def _filled(expr: Expr, holes: Mapping[Expr, Expr]) -> Expr:
    if expr in holes or not children(expr):
        return holes.get(expr, expr)
    return _rebuilt(expr, [_filled(child, holes) for child in children(expr)])


def _rebuilt(expr: Expr, operands: list[Expr]) -> Expr:
    """The same node, with nested sums and products flattened for SymPy's printers."""
    if isinstance(expr, Operation):
        return Operation(expr.args[0], *operands)
    if isinstance(expr, Form | sympy.Tuple):
        return expr.func(*operands)
    if expr.is_Mul:
        factors = [part for x in operands for part in (x.args if x.is_Mul else [x])]
        if factors[0] is sympy.S.NegativeOne and factors[1].is_Number:
            factors[:2] = [-factors[1]]
        return Mul(*factors, evaluate=False)
    if expr.is_Add and operands[0].is_Add:
        return Add(*operands[0].args, *operands[1:], evaluate=False)
    if expr.is_Pow:
        return Pow(*operands, evaluate=False)
    return expr.func(*operands, evaluate=False)
