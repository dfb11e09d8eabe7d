"""Plots of the log. Each is a function from its rows to a plotly figure.

One that finds no rows of the kind it needs gives an empty figure that says what it needs.
"""

from collections.abc import Callable
from typing import Any

from workbench.plots.batch import keep_plots
from workbench.plots.comparisons import ablation, scaling, segment_limit, speedups, tradeoffs
from workbench.plots.searches import best_so_far, contributions, decisions
from workbench.plots.timeline import history

__all__ = [
    "ablation",
    "best_so_far",
    "contributions",
    "decisions",
    "history",
    "keep_plots",
    "scaling",
    "segment_limit",
    "speedups",
    "tradeoffs",
]

ALL: tuple[Callable[..., Any], ...] = (
    speedups,
    ablation,
    scaling,
    history,
    best_so_far,
    contributions,
    tradeoffs,
    segment_limit,
    decisions,
)
