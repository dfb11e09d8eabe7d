"""A rule that is stated as two SymPy expressions, as the compiler's patterns.

SymPy keeps one form of an expression, and a program may have any other. So its pattern has a form
for each way to compute it with one last operation.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import sympy
from sympy import Add, Expr, Mul, S

from workbench.compiler.calculus.ordinary import MEANINGS
from workbench.compiler.ir.table import TABLE
from workbench.compiler.rewrite.patterns import Form, Pattern

#: A sum or product of more has too many bracketings.
_MOST_TERMS = 8
#: What programs call, or stable forms put in, in place of several operations.
_COMPOUND = ("log1p", "expm1", "exp_minus_one", "softplus", "logistic", "sigmoid", "exp2", "relu")


class Application(NamedTuple):
    kind: str
    operands: tuple[Expr, ...]
    params: Mapping[str, Any] = {}


@dataclass(frozen=True)
class Identity:
    before: Expr
    after: Expr
    default: bool = True

    def __post_init__(self) -> None:
        for side in ("before", "after"):
            if not isinstance(given := getattr(self, side), Expr | int | float):
                raise TypeError(f"{side} must be a SymPy expression, not {type(given).__name__}")
            object.__setattr__(self, side, sympy.S(given))
        if self.before.is_Symbol or self.before.is_number or self.before == self.after:
            raise ValueError(
                f"the rule reads {self.before} = {self.after}, and so has nothing to replace. If "
                "SymPy has simplified it, use symbols with no assumptions, or evaluate=False"
            )
        if extra := self.after.free_symbols - self.before.free_symbols:
            raise ValueError(f"{min(map(str, extra))} is not in {self.before}, so it has no value")
        for node in (x for side in (self.before, self.after) for x in _nodes(side)):
            if len(node.args) > _MOST_TERMS:
                raise ValueError(f"a sum or product in a rule may have up to {_MOST_TERMS} terms")
            if not (
                node.is_Symbol or (node.is_number and node.is_extended_real) or operations_for(node)
            ):
                raise ValueError(f"a rule in SymPy cannot hold {node}: use wb.extend.rewrite")

    @property
    def statement(self) -> str:
        return f"{self.before} = {self.after}"


def _nodes(expr: Expr) -> Iterator[Expr]:
    yield expr
    for arg in () if expr.is_number else expr.args:
        yield from _nodes(arg)


def pattern_of(expr: Expr) -> Pattern:
    if expr.is_Symbol:
        return str(sympy.srepr(expr))
    return float(expr) if expr.is_number else _Forms(expr)


@dataclass(frozen=True)
class _Forms:
    """They are made when they are needed, since `a * b` is also `a / (1 / b)`, and so on."""

    expr: Expr

    def __iter__(self) -> Iterator[Form]:
        for kind, operands, params in operations_for(self.expr):
            yield Form(kind, tuple(map(pattern_of, operands)), params)


@cache
def operations_for(expr: Expr) -> list[Application]:
    """The operations that could give it. The first is the one to build it with."""
    if expr.is_Add:
        found = _sums(expr)
    elif expr.is_Mul:
        found = _products(expr)
    else:
        found = _powers(*expr.args) if expr.is_Pow else _calls(expr)
    return [*_compounds(expr), *found]


def _compounds(expr: Expr) -> Iterator[Application]:
    x = sympy.Wild("x")
    for kind in _COMPOUND:
        form = MEANINGS[kind]
        found = expr.match(form(x)) if expr.func == form(x).func else None
        if (part := (found or {}).get(x)) is None:
            continue
        # SymPy would also find that `a` is `1 + (a - 1)`.
        is_inside = sympy.count_ops(part) < sympy.count_ops(expr) and expr.has(part, -part)
        if is_inside and form(part) == expr:
            yield Application(kind, (part,))


def _halves(parts: tuple[Expr, ...]) -> Iterator[tuple[list[Expr], list[Expr]]]:
    """Each way to put them on two sides. The last one alone on the right comes first."""
    for sides in product((0, 1), repeat=len(parts)):
        left, right = (
            [x for x, k in zip(parts, sides, strict=True) if k == side] for side in (0, 1)
        )
        if left and right:
            yield left, right


def _sums(expr: Expr) -> Iterator[Application]:
    for left, right in _halves(tuple(expr.as_ordered_terms())):
        a, b = Add(*left), Add(*right)
        both = [Application("add", (a, b)), Application("sub", (a, -b))]
        yield from both[:: -1 if b.could_extract_minus_sign() else 1]


def _products(expr: Expr) -> Iterator[Application]:
    negated = [Application("neg", (-expr,))] * expr.could_extract_minus_sign()
    above, below = sympy.fraction(expr, exact=True)
    yield from negated * (expr.args[0] is S.NegativeOne)
    yield from [Application("div", (above, below))] * (below != 1)
    for left, right in _halves(expr.args):
        a, b = Mul(*left), Mul(*right)
        yield from (Application("mul", (a, b)), Application("div", (a, 1 / b)))
    yield from negated
    yield from [Application("add", (expr / 2, expr / 2))] * (expr.args[0] == 2)


def _powers(base: Expr, exponent: Expr) -> Iterator[Application]:
    for kind, root in {"sqrt": S.Half, "rsqrt": -S.Half}.items():
        yield from [Application(kind, (base,))] * (exponent == root)
    if exponent.is_Integer:
        yield Application("integer_pow", (base,), {"y": int(exponent)})
        for k in range(1, min(int(exponent), _MOST_TERMS)):
            yield Application("mul", (base**k, base ** (exponent - k)))
    yield Application("pow", (base, exponent))
    if exponent.could_extract_minus_sign():
        yield Application("div", (S.One, base**-exponent))


def _calls(expr: Expr) -> Iterator[Application]:
    for kind, meaning in MEANINGS.items():
        is_it = meaning is expr.func and isinstance(expr, Expr)
        if is_it and len(expr.args) == len(TABLE[kind].operands):
            yield Application(kind, expr.args)
            yield from [Application(kind, expr.args[::-1])] * (kind in ("max", "min"))
