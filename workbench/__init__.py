"""Faster JAX gradients by coarsening and phi-calculus, with the derivation shown."""

import importlib
from typing import TYPE_CHECKING, Any

from workbench import extend
from workbench.api.binding import bind
from workbench.api.jitting import jit
from workbench.api.staging import CoarseningError, CoarseningWarning
from workbench.api.transforms import coarsen, grad, value_and_grad
from workbench.compiler.frontend.python import ConversionError
from workbench.config import Config, ConfigWarning
from workbench.diagnostics.explanation import Explanation, explain
from workbench.diagnostics.nans.finding import find_nan
from workbench.diagnostics.profile.profiling import profile
from workbench.experiments.ablate import ablate
from workbench.experiments.compare import compare
from workbench.experiments.export import export_log
from workbench.experiments.log import LogError, load_log, merge_logs
from workbench.experiments.rerun import rerun
from workbench.tuning import Tuned, tune

if TYPE_CHECKING:
    from workbench import plots
    from workbench.reports import history, report
    from workbench.ui import Workbench

__all__ = [
    "CoarseningError",
    "CoarseningWarning",
    "Config",
    "ConfigWarning",
    "ConversionError",
    "Explanation",
    "LogError",
    "Tuned",
    "Workbench",
    "ablate",
    "bind",
    "coarsen",
    "compare",
    "explain",
    "export_log",
    "extend",
    "find_nan",
    "grad",
    "history",
    "jit",
    "load_log",
    "merge_logs",
    "plots",
    "profile",
    "report",
    "rerun",
    "tune",
    "value_and_grad",
]

#: These import plotly or ipywidgets, which a bare host need not have, so they load on first use.
_LAZY = {"Workbench": "ui", "history": "reports", "plots": "plots", "report": "reports"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    module = importlib.import_module(f"workbench.{_LAZY[name]}")
    return module if name == _LAZY[name] else getattr(module, name)


def __dir__() -> list[str]:
    return __all__
