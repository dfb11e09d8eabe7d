"""Adding a rule or a pass of your own. It then shows in the trace, the controls and the tuner."""

from workbench.calculus.rules import rule
from workbench.driver import Context, Decision, Pass, switch
from workbench.extend.checking import Counterexample, check
from workbench.extend.rules import identity, rewrite
from workbench.ir.builder import Builder, rewritten
from workbench.ir.nodes import Loop, Op, Region, Value
from workbench.ir.sites import fingerprint
from workbench.passes.order import register, unregister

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
