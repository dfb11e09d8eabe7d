"""A rule of the user's as a pass: from a function, or from two SymPy expressions."""

from collections.abc import Callable, Sequence
from typing import Any

from sympy import Expr

from workbench.calculus.rules import rule
from workbench.calculus.sides import spelled
from workbench.driver import Context, Pass, switch
from workbench.extend.patterns import Identity
from workbench.ir.builder import Builder, if_rewritten
from workbench.ir.nodes import Op, Region, Value
from workbench.ir.sites import fingerprint
from workbench.passes.order import register

Match = Callable[[Builder, Op], Value | None]


def rewrite(statement: str, *, default: bool = True) -> Callable[[Match], Match]:
    """A decorator that adds a rule: a function from an operation to its replacement, or to None.

    The rule, its pass and its switch all take the function's name. The switch is a decision at each
    place where the rule applies, and `default` is its choice there.
    """

    def add(match: Match) -> Match:
        register(pass_of(match, match.__name__, statement, default, match.__doc__))
        return match

    return add


def identity(name: str, before: Expr, after: Expr, *, default: bool = True) -> Pass:
    """Add the rule that `before` is replaced by `after`. Each symbol stands for any value."""
    match = Identity(before, after, default)
    return register(pass_of(match, name, f"{match.before} = {match.after}", default, None))


def pass_of(match: Any, name: str, statement: str, default: bool, help: str | None) -> Pass:
    entry = rule(name, name.replace("_", " "), statement)
    decision = switch(name, "value", f"Apply {statement}.")

    def run(region: Region, context: Context) -> Region | None:
        def replace(b: Builder, op: Op) -> Sequence[Value] | None:
            if len(op.results) != 1 or (new := match(b, op)) is None:
                return None
            if new.type != op.result.type:
                raise TypeError(f"{name} replaces a value of {op.result.type} by {new.type}")
            site = fingerprint(op.kind, [op])
            if not context.decide(decision, site, default, at=op):
                return None
            context.rewrote(entry, op, spelled(op.result), spelled(new), site=site)
            return [new]

        return if_rewritten(region, replace)

    return Pass(name, help or statement, run, (decision,), is_phi_calculus=False, origin=match)
