"""Applying rules to a DAG of terms, and reporting each application."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sympy import Expr

from workbench.compiler.calculus.forms import children
from workbench.compiler.calculus.rules import Rule
from workbench.compiler.calculus.terms import Terms, postorder

#: Rule applications allowed for each node of the input. It stops rules that undo each other.
STEPS_PER_NODE = 8


class TermRule(NamedTuple):
    """`apply` is tried on nodes of class `head`, and declines by returning None."""

    rule: Rule
    head: type
    apply: Callable[["Rewriter", Expr], Expr | None]


class RuleSet(list[TermRule]):
    """Rules in the order they are tried. Sets add together, as lists do."""

    def on(
        self, head: type, rule: Rule
    ) -> Callable[[Callable[..., Expr | None]], Callable[..., Expr | None]]:
        """A decorator that adds a function to this set."""

        def add(apply: Callable[..., Expr | None]) -> Callable[..., Expr | None]:
            self.append(TermRule(rule, head, apply))
            return apply

        return add


Report = Callable[[Rule, Expr, Expr], None]


class Rewriter:
    """Rewrites bottom-up until no rule applies. What is in `fixed` is left as it is."""

    def __init__(
        self, terms: Terms, rules: Sequence[TermRule], report: Report, fixed: Sequence[Expr] = ()
    ) -> None:
        self.terms = terms
        self._rules, self._report = rules, report
        self._done = {expr: expr for expr in fixed}
        self._uses: Counter[Expr] = Counter(dict.fromkeys(fixed, 2))
        self._steps = 0

    def __call__(self, roots: Sequence[Expr]) -> list[Expr]:
        nodes = list(postorder(roots, self._pending))
        self._uses.update([*roots, *(child for node in nodes for child in children(node))])
        self._steps += STEPS_PER_NODE * len(nodes)
        for node in nodes:
            self._rewrite(node)
        return [self._done[root] for root in roots]

    def is_shared(self, expr: Expr) -> bool:
        """Whether `expr` would still be computed if one of its uses went away."""
        return self._uses[expr] > 1

    def _pending(self, expr: Expr) -> Sequence[Expr]:
        return () if expr in self._done else children(expr)

    def _rewrite(self, expr: Expr) -> Expr:
        if expr in self._done:
            return self._done[expr]
        new = expr
        if operands := children(expr):
            rewritten = [self._rewrite(x) for x in operands]
            self.terms.work_on(expr)
            new = self._applied(self.terms.rebuilt(expr, rewritten))
        self._done[expr] = self._done[new] = new
        if new is not expr:
            self._uses[new] += self._uses[expr]
            if expr in self.terms.origins:
                self.terms.origins.setdefault(new, self.terms.origins[expr])
        return new

    def _applied(self, expr: Expr) -> Expr:
        if expr in self._done:
            return self._done[expr]
        for rule, head, apply in self._rules:
            if (
                self._steps > 0
                and isinstance(expr, head)
                and (new := apply(self, expr)) is not None
            ):
                self._steps -= 1
                self._report(rule, expr, new)
                return self._rewrite(new)
        return expr
