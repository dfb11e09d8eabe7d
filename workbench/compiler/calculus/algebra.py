"""Simplification of derivatives.

These rules only cancel, merge and share. None expands a product or reorders a sum, so none can
lose digits, and a factor that cancels takes its singularity with it.
"""

from functools import reduce

from sympy import Add, Expr, Mul, Pow, S

from workbench.compiler.calculus.rewriter import Rewriter, RuleSet
from workbench.compiler.calculus.rules import rule
from workbench.compiler.calculus.terms import Terms, is_inverse

UNIT = rule("unit", "units and zeros", "1·a = a, 0·a = 0, a + 0 = a, a¹ = a")
CONSTANTS = rule("constants", "merged constants", "(c·a)·(k·b) = (c·k)·(a·b)")
CANCEL = rule("cancel", "cancelled factor", "a·b / a = b")
COLLECT = rule("collect", "like terms", "c·a + k·a = (c + k)·a")

ALGEBRA = RuleSet()

#: Constants outside this range stay where they are: they may be what keeps a product in range.
_MODERATE = (1e-6, 1e6)
_MOST_FACTORS = 8


def _is_moderate(x: Expr) -> bool:
    return bool(x.is_Number) and _MODERATE[0] <= abs(float(x)) <= _MODERATE[1]


def _coefficient(x: Expr) -> tuple[float, Expr]:
    if _is_moderate(x):
        return float(x), S.One
    if x.is_Mul and _is_moderate(x.args[0]):
        return float(x.args[0]), x.args[1]
    return 1.0, x


def _times(terms: Terms, a: Expr, b: Expr) -> Expr:
    return b if a is S.One else a if b is S.One else terms.mul(a, b)


@ALGEBRA.on(Mul, UNIT)
def _unit_factor(r: Rewriter, product: Expr) -> Expr | None:
    a, b = product.args
    if a is S.Zero or b is S.Zero:
        return S.Zero
    return b if a is S.One else a if b is S.One else None


@ALGEBRA.on(Add, UNIT)
def _zero_term(r: Rewriter, total: Expr) -> Expr | None:
    a, b = total.args
    return b if a is S.Zero else a if b is S.Zero else None


@ALGEBRA.on(Pow, UNIT)
def _unit_power(r: Rewriter, power: Expr) -> Expr | None:
    base, exponent = power.args
    return base if exponent is S.One else S.One if exponent is S.Zero else None


@ALGEBRA.on(Mul, CONSTANTS)
def _constants_first(r: Rewriter, product: Expr) -> Expr | None:
    left, right = product.args
    (c, a), (k, b) = _coefficient(left), _coefficient(right)
    # Taking a constant out of a product that is computed anyway would add a multiplication.
    if k != 1 and r.is_shared(right) and b is not S.One and c == 1:
        return None
    if k == 1 and (c == 1 or a is S.One):
        return None
    return _times(r.terms, r.terms.number(c * k), _times(r.terms, a, b))


def _factors(product: Expr) -> list[tuple[Expr, int]] | None:
    """A product as factors with exponents of 1 or -1, or None if it has too many."""
    found, stack = [], [(product, 1)]
    while stack:
        x, sign = stack.pop()
        if x.is_Mul:
            stack += [(factor, sign) for factor in reversed(x.args)]
        elif is_inverse(x):
            stack.append((x.args[0], -sign))
        else:
            found.append((x, sign))
        if len(found) + len(stack) > _MOST_FACTORS:
            return None
    return found


@ALGEBRA.on(Mul, CANCEL)
def _cancelled(r: Rewriter, product: Expr) -> Expr | None:
    factors = _factors(product) or []
    # Equal terms are one object. Comparing two others could walk the whole of both.
    below = {id(x): k for k, (x, sign) in reversed(list(enumerate(factors))) if sign == -1}
    for k, (x, sign) in enumerate(factors):
        if sign == 1 and id(x) in below and not x.is_Number:
            factors = [each for j, each in enumerate(factors) if j not in (k, below[id(x)])]
            # Many factors would be multiplied afresh, in an order that might overflow.
            if sum(not factor.is_Number for factor, _ in factors) > 2:
                return None
            rest = [f if sign == 1 else r.terms.inverse(f) for f, sign in factors]
            return reduce(lambda a, b: _times(r.terms, a, b), rest, S.One)
    return None


@ALGEBRA.on(Add, COLLECT)
def _like_terms(r: Rewriter, total: Expr) -> Expr | None:
    (c, a), (k, b) = map(_coefficient, total.args)
    return _times(r.terms, r.terms.number(c + k), a) if a is b else None
