"""How often a loop runs, where its own variables decide that."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sympy import And, Eq, Expr, Ge, Gt, Ne, Not, Or, S
from sympy.core.relational import Relational

from workbench.diagnostics.formulas.terms import Index, Where, affine_in, at, rebuilt


def assuming(x: Any, test: Any, *, holds: bool) -> Any:
    parts = (And if holds else Or).make_args(test)
    known = {own: S(holds) for own in (test, *parts)}
    known |= {own.reversed: x for own, x in known.items() if isinstance(own, Relational)}
    known |= {Not(own): Not(value) for own, value in known.items()}
    return rebuilt(x, lambda node: known.get(node, node))


def flag_in(x: Expr) -> Any:
    """The test that a number of 0 or 1 stands for."""
    return x.args[0] if isinstance(x, Where) and x.args[1:] == (1, 0) else Eq(x, 1)


def with_values(x: Any, values: Mapping[Expr, Any]) -> Any:
    return rebuilt(x, lambda node: S(values.get(node, node)))


class Exit(NamedTuple):
    """A loop ends after `count` iterations, or else after the first in which `test` holds."""

    count: Expr
    test: Any = S.false
    #: Unless this holds, it has no iterations.
    starts: Any = S.true


def while_exit(first: Any, again: Any, i: Index) -> Exit:
    """The loop runs if `first` holds, and goes on after iteration i if `again` does."""
    for test in And.make_args(again):
        if (count := _counted(test, i)) is not None:
            # With a count of 0, the loop's formulas give its first values.
            starts = (
                assuming(first, at(test, {i: -1}), holds=True) if count.is_nonnegative else first
            )
            return Exit(count, Not(assuming(again, test, holds=True)), starts)
    return Exit(S.Infinity, Not(again), first)


def _counted(test: Any, i: Index) -> Expr | None:
    """The iterations that it allows, if it compares their number with a fixed whole number."""
    if not isinstance(test, Relational) or isinstance(test, Eq | Ne):
        return None
    room = (test.lhs - test.rhs) * (1 if isinstance(test, Gt | Ge) else -1)
    parts = affine_in(room + int("=" in test.rel_op), i)
    return parts[1] + 1 if parts and parts[0] == -1 and parts[1].is_integer else None
