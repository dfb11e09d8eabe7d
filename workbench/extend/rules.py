"""A rule of the user's as a pass: from a function, or from two SymPy expressions."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from sympy import Expr

from workbench.compiler.calculus.rules import rule
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.nodes import Op, Value
from workbench.compiler.passes.order import register
from workbench.compiler.rewrite import Pass, switch
from workbench.compiler.rewrite.local import (
    LocalRewrite,
    LocalRewrites,
    Match,
    Proposal,
    replacing_by,
)
from workbench.extend.patterns import Identity, pattern_of

Replace = Callable[[Builder, Op], Value | None]


class Written(NamedTuple):
    """A rule that is a function, with what `rewrite` was given."""

    match: Replace
    statement: str
    default: bool


def rewrite(statement: str, *, default: bool = True) -> Callable[[Replace], Replace]:
    """A decorator that adds a rule: a function from an operation to its replacement, or to None.

    The rule, its pass and its switch all take the function's name. The switch is a decision at each
    place where the rule applies, and `default` is its choice there.
    """

    if not isinstance(statement, str):
        raise TypeError('rewrite takes what the rule says, as in @rewrite("log(exp(a)) = a")')

    def add(match: Replace) -> Replace:
        register(pass_of(match.__name__, Written(match, statement, default)))
        return match

    return add


def identity(name: str, before: Expr, after: Expr, *, default: bool = True) -> Pass:
    """Add the rule that `before` is replaced by `after`. Each symbol stands for any value."""
    return register(pass_of(name, Identity(before, after, default)))


def pass_of(name: str, origin: Written | Identity) -> Pass:
    statement = origin.statement
    entry = rule(name, name.replace("_", " "), statement)
    decision = switch(name, "value", f"Apply {statement}.")
    if isinstance(origin, Identity):
        pattern, propose, help = (
            pattern_of(origin.before),
            replacing_by(pattern_of(origin.after)),
            None,
        )
    else:
        pattern, propose, help = (
            "value",
            partial(_proposed, name, origin.match),
            origin.match.__doc__,
        )
    rewrites = LocalRewrites(
        [LocalRewrite(pattern, propose, entry, decision, default=origin.default)]
    )
    return Pass(
        name, help or statement, rewrites.run, (decision,), is_phi_calculus=False, origin=origin
    )


def _proposed(name: str, function: Replace, match: Match, value: Value) -> Proposal | None:
    if (new := function(match.b, match.op)) is None:
        return None
    if not isinstance(new, Value):
        kind = type(new).__name__
        raise TypeError(f"{name} must return a value, such as op.result, and not {kind}")
    if new.type != value.type:
        raise TypeError(f"{name} replaces a value of {value.type} by {new.type}")
    return Proposal(lambda _: new)
