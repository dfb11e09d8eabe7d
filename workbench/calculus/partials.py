"""The partial derivatives of elementwise terms. At kinks and ties they are JAX's."""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import NamedTuple

import sympy
from sympy import Expr, Pow, S

from workbench.calculus.elevation import FUNCTIONS
from workbench.calculus.forms import Operation, Phi
from workbench.calculus.terms import Terms, is_inverse
from workbench.ir.nodes import Op
from workbench.ir.ops import SPECS, linear_operands

#: A condition, and the value that it must have.
Test = tuple[Expr, bool]


class Partial(NamedTuple):
    """The slope in `operand`: the product of `factors` where `test` holds, and none elsewhere."""

    operand: Expr
    factors: Sequence[Expr] = ()
    test: Test | None = None


def _share_of_tie(t: Terms, larger: Expr, smaller: Expr) -> Expr:
    tie = t.phi(t.call("eq", larger, smaller), t.number(0.5), S.Zero)
    return t.phi(t.call("gt", larger, smaller), S.One, tie)


#: For each kind of `Operation`: from the terms, the result and the operands, to the partials.
_OPERATIONS: dict[str, Callable[..., list[Partial]]] = {
    "expm1": lambda t, y, x: [Partial(x, [t.make(sympy.exp, x)])],
    "exp_minus_one": lambda t, y, x: [Partial(x, [t.make(sympy.exp, x)])],
    "log1p": lambda t, y, x: [Partial(x, [t.inverse(t.add(S.One, x))])],
    "cbrt": lambda t, y, x: [Partial(x, [t.number(1 / 3), t.make(Pow, y, sympy.Integer(-2))])],
    "lgamma": lambda t, y, x: [Partial(x, [t.call("digamma", x)])],
    "logistic": lambda t, y, x: [Partial(x, [y, t.add(S.One, t.neg(y))])],
    "softplus": lambda t, y, x: [Partial(x, [t.call("sigmoid", x)])],
    "sigmoid": lambda t, y, x: [Partial(x, [t.call("sigmoid_slope", x)])],
    "relu": lambda t, y, x: [Partial(x, test=(t.call("gt", x, S.Zero), True))],
    "gate": lambda t, y, taken, x: [Partial(x, test=(taken, True))],
    "max": lambda t, y, a, b: [
        Partial(a, [_share_of_tie(t, a, b)]),
        Partial(b, [_share_of_tie(t, b, a)]),
    ],
    "min": lambda t, y, a, b: [
        Partial(a, [_share_of_tie(t, b, a)]),
        Partial(b, [_share_of_tie(t, a, b)]),
    ],
}
_ARITHMETIC = ("mul", "div", "pow", "integer_pow", "sqrt", "rsqrt", "dot", "convert")


def is_differentiable(op: Op) -> bool:
    """Whether the calculus can take this operation into a segment."""
    if op.kind not in SPECS:
        return False
    known = op.kind in _OPERATIONS or op.kind in FUNCTIONS or op.kind in _ARITHMETIC
    return known or not op.result.active or bool(linear_operands(op))


def partials(t: Terms, y: Expr) -> list[Partial] | None:
    """The partials of `y` in its active operands; None for a leaf or a tensor operation."""
    found = _all_partials(t, y)
    return None if found is None else [p for p in found if t.facts(p.operand).active]


def _all_partials(t: Terms, y: Expr) -> list[Partial] | None:
    if isinstance(y, Operation):
        return _OPERATIONS[y.kind](t, y, *y.operands) if y.kind in _OPERATIONS else None
    if isinstance(y, Phi):
        condition, a, b = y.args
        return [Partial(a, test=(condition, True)), Partial(b, test=(condition, False))]
    if y.is_Add:
        return [Partial(term) for term in y.args]
    if y.is_Mul:
        a, b = y.args
        if is_inverse(b):
            return [Partial(a, [b]), Partial(b.args[0], [b, y, S.NegativeOne])]
        return [Partial(a, [b]), Partial(b, [a])]
    if y.is_Pow:
        return _power(t, y, *y.args)
    if y.func is sympy.Abs:
        (x,) = y.args
        return [Partial(x, [t.phi(t.call("ge", x, S.Zero), S.One, S.NegativeOne)])]
    if y.is_Function:
        return [Partial(y.args[0], [_instance(t, part, y.args[0]) for part in _slope(y.func)])]
    return None


def _power(t: Terms, y: Expr, x: Expr, n: Expr) -> list[Partial]:
    if n is S.Zero:
        return [Partial(x, [S.Zero])]
    if n is S.NegativeOne:
        return [Partial(x, [y, y, n])]
    if n is S.Half:
        return [Partial(x, [t.number(0.5), t.inverse(y)])]
    if n == -S.Half:
        return [Partial(x, [t.number(-0.5), t.mul(y, t.inverse(x))])]
    lower = t.number(float(n) - 1) if n.is_Number else t.add(n, S.NegativeOne)
    found = [Partial(x, [n, x if lower is S.One else t.make(Pow, x, lower)])]
    if t.facts(n).active:
        base = x if x.is_Number else t.phi(t.call("eq", x, S.Zero), S.One, x)
        found.append(Partial(n, [t.make(sympy.log, S.One if base is S.Zero else base), y]))
    return found


_X = sympy.Dummy("x")


@cache
def _slope(function: type) -> tuple[Expr, ...]:
    """SymPy's derivative of one of its functions, as a list of factors."""
    coefficient, rest = sympy.diff(function(_X), _X).as_independent(_X, as_Add=False)
    return (rest,) if coefficient is S.One else (coefficient, rest)


def _instance(t: Terms, template: Expr, x: Expr) -> Expr:
    if template == _X:
        return x
    if template.is_number:
        return t.number(float(template))
    args = [_instance(t, arg, x) for arg in template.args]
    if template.is_Add or template.is_Mul:
        return reduce(lambda a, b: t.make(template.func, a, b), args)
    return t.make(template.func, *args)
