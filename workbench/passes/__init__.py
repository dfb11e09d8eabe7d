"""What every pass has in common: how it declares its decisions, and where it reports."""

from workbench.passes.context import Context, Settings
from workbench.passes.declare import DECISIONS, GROUPS, Decision, Pass

__all__ = ["DECISIONS", "GROUPS", "Context", "Decision", "Pass", "Settings"]
