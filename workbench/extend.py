"""Adding a rule or a pass of your own. It then shows in the trace, the controls and the tuner."""

from collections.abc import Callable, Sequence

from workbench.calculus.rules import rule
from workbench.calculus.sides import spelled
from workbench.driver import Context, Decision, Pass, switch
from workbench.ir.builder import Builder, if_rewritten, rewritten
from workbench.ir.nodes import Loop, Op, Region, Value
from workbench.ir.sites import fingerprint
from workbench.passes.order import register, unregister

__all__ = [
    "Builder",
    "Context",
    "Decision",
    "Loop",
    "Op",
    "Pass",
    "Region",
    "Value",
    "fingerprint",
    "register",
    "rewrite",
    "rewritten",
    "rule",
    "switch",
    "unregister",
]

Match = Callable[[Builder, Op], Value | None]


def rewrite(statement: str, *, default: bool = True) -> Callable[[Match], Match]:
    """A decorator that adds a rule: a function from an operation to its replacement, or to None.

    The rule, its pass and its switch all take the function's name. The switch is a decision at each
    place where the rule applies, and `default` is its choice there.
    """

    def add(match: Match) -> Match:
        name = match.__name__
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

        register(Pass(name, match.__doc__ or statement, run, (decision,), is_phi_calculus=False))
        return match

    return add
