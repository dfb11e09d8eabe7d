"""Phi-calculus on branches. Each rule is exact, and is used in the direction that saves work."""

from sympy import Add, Expr, Mul, Pow

from workbench.compiler.calculus.forms import Operation, Phi, children, is_operation
from workbench.compiler.calculus.rewriter import Rewriter, RuleSet
from workbench.compiler.calculus.rules import C1, C3, C4, F1, F2, F3
from workbench.compiler.ir.table import TABLE

BRANCH_RULES = RuleSet()


@BRANCH_RULES.on(Phi, F1)
def _same_arms(r: Rewriter, phi: Phi) -> Expr | None:
    _, a, b = phi.args
    return a if a is b else None


@BRANCH_RULES.on(Phi, F3)
def _negated_condition(r: Rewriter, phi: Phi) -> Expr | None:
    condition, a, b = phi.args
    return r.terms.phi(condition.operands[0], b, a) if is_operation(condition, "not") else None


@BRANCH_RULES.on(Phi, C4)
def _repeated_condition(r: Rewriter, phi: Phi) -> Expr | None:
    condition, a, b = phi.args
    if isinstance(a, Phi) and a.args[0] is condition:
        return r.terms.phi(condition, a.args[1], b)
    if isinstance(b, Phi) and b.args[0] is condition:
        return r.terms.phi(condition, a, b.args[2])
    return None


@BRANCH_RULES.on(Phi, C4)
def _common_inner_arm(r: Rewriter, phi: Phi) -> Expr | None:
    outer, a, b = phi.args
    if not (isinstance(a, Phi) and isinstance(b, Phi) and a.args[0] is b.args[0]):
        return None
    if a.args[1] is not b.args[1] and a.args[2] is not b.args[2]:
        return None
    arms = (r.terms.phi(outer, x, y) for x, y in zip(a.args[1:], b.args[1:], strict=True))
    return r.terms.phi(a.args[0], *arms)


@BRANCH_RULES.on(Phi, C3)
def _wide_condition_outermost(r: Rewriter, phi: Phi) -> Expr | None:
    """Two selections over a whole array become one, if all but the inner condition is small."""
    terms, (outer, inner, other) = r.terms, phi.args
    if not isinstance(inner, Phi) or r.is_shared(inner):
        return None
    wide, a, b = inner.args
    if terms.size(wide) == 1 or any(terms.size(x) > 1 for x in (outer, a, b, other)):
        return None
    return terms.phi(wide, terms.phi(outer, a, other), terms.phi(outer, b, other))


def _same_function(r: Rewriter, a: Expr, b: Expr) -> bool:
    if a.func is not b.func or r.is_shared(a) or r.is_shared(b):
        return False
    if isinstance(a, Operation):
        entry = TABLE[a.kind]
        return a.signature == b.signature and entry.elementwise and not entry.is_transparent
    return isinstance(a, Add | Mul | Pow)


def _factored(r: Rewriter, phi: Phi, arity: int) -> Expr | None:
    condition, a, b = phi.args
    if not _same_function(r, a, b) or len(children(a)) != arity:
        return None
    pairs = list(zip(children(a), children(b), strict=True))
    # A chosen exponent would turn cheap powers into a general one, which is NaN for negative bases.
    if sum(x is not y for x, y in pairs) != 1 or (a.is_Pow and a.args[1] is not b.args[1]):
        return None
    return r.terms.rebuilt(a, [x if x is y else r.terms.phi(condition, x, y) for x, y in pairs])


@BRANCH_RULES.on(Phi, F2)
def _function_of_both_arms(r: Rewriter, phi: Phi) -> Expr | None:
    return _factored(r, phi, 1)


@BRANCH_RULES.on(Phi, C1)
def _operand_of_both_arms(r: Rewriter, phi: Phi) -> Expr | None:
    return _factored(r, phi, 2)
