"""A rule of the user's as a pass: from a function, or from two SymPy expressions."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from sympy import Expr

from workbench.compiler.calculus.rules import rule
from workbench.compiler.calculus.sides import side_of
from workbench.compiler.ir.builder import Builder, if_rewritten
from workbench.compiler.ir.nodes import Op, Region, Value
from workbench.compiler.ir.sites import fingerprint
from workbench.compiler.passes.order import register
from workbench.compiler.rewrite import Context, Pass, switch
from workbench.extend.patterns import Identity

Match = Callable[[Builder, Op], Value | None]


class Written(NamedTuple):
    """A rule that is a function, with what `rewrite` was given."""

    match: Match
    statement: str
    default: bool


def rewrite(statement: str, *, default: bool = True) -> Callable[[Match], Match]:
    """A decorator that adds a rule: a function from an operation to its replacement, or to None.

    The rule, its pass and its switch all take the function's name. The switch is a decision at each
    place where the rule applies, and `default` is its choice there.
    """

    if not isinstance(statement, str):
        raise TypeError('rewrite takes what the rule says, as in @rewrite("log(exp(a)) = a")')

    def add(match: Match) -> Match:
        register(pass_of(match.__name__, Written(match, statement, default)))
        return match

    return add


def identity(name: str, before: Expr, after: Expr, *, default: bool = True) -> Pass:
    """Add the rule that `before` is replaced by `after`. Each symbol stands for any value."""
    return register(pass_of(name, Identity(before, after, default)))


def pass_of(name: str, origin: Written | Identity) -> Pass:
    match, statement, default = origin.match, origin.statement, origin.default
    entry = rule(name, name.replace("_", " "), statement)
    decision = switch(name, "value", f"Apply {statement}.")

    def run(region: Region, context: Context) -> Region | None:
        def replace(b: Builder, op: Op) -> Sequence[Value] | None:
            if len(op.results) != 1 or (new := match(b, op)) is None:
                return None
            if not isinstance(new, Value):
                kind = type(new).__name__
                raise TypeError(f"{name} must return a value, such as op.result, and not {kind}")
            if new.type != op.result.type:
                raise TypeError(f"{name} replaces a value of {op.result.type} by {new.type}")
            site = fingerprint(op.kind, [op])
            if not context.decide(decision, site, default, at=op):
                return None
            context.rewrote(entry, op, side_of(op.result), side_of(new), site=site)
            return [new]

        return if_rewritten(region, replace)

    help = match.__doc__ or statement
    return Pass(name, help, run, (decision,), is_phi_calculus=False, origin=origin)
