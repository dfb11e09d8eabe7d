"""Adding a rule or a pass of your own. It then shows in the trace, the controls and the tuner."""

from workbench.compiler.calculus.rules import rule
from workbench.compiler.ir.builder import Builder, rewritten
from workbench.compiler.ir.nodes import Loop, Op, Region, Value
from workbench.compiler.ir.sites import fingerprint
from workbench.compiler.passes.order import register, unregister
from workbench.compiler.rewrite import Context, Decision, Pass, switch
from workbench.extend.checking import Counterexample, check
from workbench.extend.rules import identity, rewrite

__all__ = [
    "Builder",
    "Context",
    "Counterexample",
    "Decision",
    "Loop",
    "Op",
    "Pass",
    "Region",
    "Value",
    "check",
    "fingerprint",
    "identity",
    "register",
    "rewrite",
    "rewritten",
    "rule",
    "switch",
    "unregister",
]
