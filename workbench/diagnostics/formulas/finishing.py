"""A formula with no symbol of the derivation's own left in it, as plain SymPy."""

from collections.abc import Mapping
from functools import lru_cache, reduce
from typing import Any

import sympy
from sympy import Add, Expr, Mul, S, Symbol
from sympy.core.relational import Relational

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
    for symbol in sorted(found.free_symbols & nexts.keys(), key=str):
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


@lru_cache(2**12)
def finished(x: Any, is_inside: bool = False) -> Any:
    """Its symbols have no assumptions, so that they equal those that a user makes.

    SymPy multiplies out a `Piecewise` that `is_inside` a sum or a test, so there a `Where` stays.
    """
    if isinstance(x, Symbol):
        return Symbol(x.name)
    args = [finished(own, is_inside or isinstance(x, Binder | Relational)) for own in x.args]
    if isinstance(x, terms.Total | terms.Factors):
        kind = sympy.Sum if isinstance(x, terms.Total) else closed.Product
        return kind(args[0], (args[1], args[2], args[3] - 1))
    if isinstance(x, terms.Where) and not is_inside:
        return sympy.Piecewise((args[1], args[0]), (args[2], True), evaluate=False)
    if isinstance(x, terms.Held):
        return args[0]
    return x.func(*args) if args else x
