"""The kernel's side of the widget. The page's side is in `extensions/src`."""

from workbench.ui.workbench import Workbench

__all__ = ["Workbench"]
