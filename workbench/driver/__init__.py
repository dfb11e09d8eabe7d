"""What runs the passes, and what they have in common: their decisions, and where they report."""

from workbench.driver.context import Context, Settings
from workbench.driver.decisions import GROUPS, Choice, Decision, switch
from workbench.driver.passes import Pass, Phase, drive

__all__ = [
    "GROUPS",
    "Choice",
    "Context",
    "Decision",
    "Pass",
    "Phase",
    "Settings",
    "drive",
    "switch",
]
