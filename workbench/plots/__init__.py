"""Plots of the log. Each is a function from its rows to a plotly figure.

One that finds no rows of the kind it needs gives an empty figure that says what it needs.
"""

from workbench.plots.batch import keep_plots
from workbench.plots.comparisons import ablation, scaling, segment_limit, speedups, tradeoffs
from workbench.plots.searches import best_so_far, contributions, decisions

__all__ = [
    "ablation",
    "best_so_far",
    "contributions",
    "decisions",
    "keep_plots",
    "scaling",
    "segment_limit",
    "speedups",
    "tradeoffs",
]

ALL = (speedups, ablation, scaling, best_so_far, contributions, tradeoffs, segment_limit, decisions)
