"""A formula with no symbol of the derivation's own left in it, as plain SymPy."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import sympy
from sympy import Add, Basic, Expr, Mul, S, Symbol
from sympy.core.relational import Relational
from sympy.functions.elementary.piecewise import ExprCondPair

from workbench.diagnostics.derivations import closed
from workbench.diagnostics.formulas import terms
from workbench.diagnostics.formulas.steps import Step, Steps, TooLarge, instance, substituted
from workbench.diagnostics.formulas.terms import (
    Binder,
    Element,
    NoFormula,
    at,
    parts_of,
)

#: No loop is unrolled past this many iterations.
MOST_ITERATIONS = 100


def unrolled(steps: Steps, x: Expr, counts: Mapping[Symbol, int]) -> Expr:
    """`x`, with every step put in. A recurrence is unrolled, and so is a sum of its terms."""
    explicit = steps.explicit
    starts = {x.symbol: x for x in steps if x.role == "start" and x.symbol not in explicit}
    nexts = {x.symbol: x for x in steps if x.role == "next" and x.symbol in starts}

    def whole(k: Expr, step: Step) -> int:
        number = S(steps.expanded(k)).xreplace({x: S(n) for x, n in counts.items()})
        if not number.is_Integer or number > MOST_ITERATIONS:
            raise NoFormula(
                f"the recurrence for {step.symbol} has no closed form, and only a loop of up to "
                f"{MOST_ITERATIONS} iterations, known in advance, is written out"
            )
        return max(int(number), 0)

    def meaning(leaf: Expr) -> Expr | None:
        if isinstance(leaf, Binder):
            own = steps.behind(leaf.args[0].free_symbols, is_closed=True) & nexts.keys()
            if not own or not any(leaf.args[1] in k.free_symbols for k in _counters(leaf, nexts)):
                return None
            ends = [whole(k, nexts[min(own, key=str)]) for k in leaf.args[2:]]
            join = {terms.Total: Add, terms.Factors: Mul, terms.Largest: _largest}.get(type(leaf))
            return join and join(*(at(leaf.args[0], {leaf.args[1]: k}) for k in range(*ends)))
        symbol, indices = parts_of(leaf)
        if symbol not in nexts:
            return instance(explicit.get(symbol), leaf)
        position = _position(step := nexts[symbol])
        if any(isinstance(k, terms.Index) for k in indices[position].free_symbols):
            return None
        if not (k := whole(indices[position], step)):
            return instance(starts[symbol], leaf)
        known = dict(zip(step.indices, indices, strict=True))
        del known[step.indices[position]]
        return at(step.right, known | {step.indices[position] - 1: k - 1})

    try:
        found = substituted(x, meaning)
    except RecursionError:
        raise TooLarge from None
    for symbol in found.free_symbols & nexts.keys():
        whole(S.Infinity, nexts[symbol])
    return found


def _largest(*args: Expr) -> Expr:
    return reduce(terms.Larger, args)


def _position(step: Step) -> int:
    """Which of a recurrence's indices counts the iterations."""
    return next(k for k, x in enumerate(step.indices) if not x.is_Symbol)


def _counters(x: Expr, nexts: Mapping[Symbol, Step]) -> list[Expr]:
    """The iterations at which it reads the recurrences."""
    read = (parts_of(own) for own in x.atoms(Element))
    return [indices[_position(nexts[symbol])] for symbol, indices in read if symbol in nexts]


def finished(x: Any, memo: dict[Any, Any] | None = None) -> Any:
    """Its symbols have no assumptions, so that they equal those that a user makes.

    SymPy's constructors of sums and cases are not called, since they multiply out nested cases.
    """
    memo = {} if memo is None else memo
    if x not in memo:
        args = [finished(own, memo) for own in x.args]
        if isinstance(x, Symbol):
            memo[x] = Symbol(x.name)
        elif isinstance(x, terms.Total | terms.Factors):
            kind = sympy.Sum if isinstance(x, terms.Total) else closed.Product
            memo[x] = Expr.__new__(kind, args[0], sympy.Tuple(args[1], args[2], args[3] - 1))
            memo[x].is_commutative = True
        elif isinstance(x, terms.Where):
            pairs = (Basic.__new__(ExprCondPair, *own) for own in (args[1::-1], (args[2], S.true)))
            memo[x] = Basic.__new__(sympy.Piecewise, *pairs)
        elif isinstance(x, Relational):
            memo[x] = x.func(*args, evaluate=False)
        elif isinstance(x, terms.Larger):
            memo[x] = x.picks(*args, evaluate=False)
        else:
            memo[x] = args[0] if isinstance(x, terms.Held) else x.func(*args) if args else x
    return memo[x]
