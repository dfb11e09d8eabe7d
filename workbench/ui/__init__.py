"""The widget: ipywidgets for the controls, beside the extension's views."""

from workbench.ui.workbench import Workbench

__all__ = ["Workbench"]
