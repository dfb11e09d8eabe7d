"""What runs the passes, and what they have in common: their decisions, and where they report."""

from workbench.compiler.rewrite.context import Context, Settings
from workbench.compiler.rewrite.decisions import GROUPS, Choice, Decision, switch
from workbench.compiler.rewrite.driver import Pass, Phase, drive
from workbench.compiler.rewrite.transformation import Transformation

__all__ = [
    "GROUPS",
    "Choice",
    "Context",
    "Decision",
    "Pass",
    "Phase",
    "Settings",
    "Transformation",
    "drive",
    "switch",
]
