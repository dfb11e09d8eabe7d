"""What the plots have in common."""

import html
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from workbench.plots.batch import keep_plots

#: Okabe and Ito's colours, which most colour-blind readers can tell apart, and a grey.
PALETTE = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#999999")
_GRID = "rgba(128, 128, 128, 0.25)"


def colours() -> defaultdict[str, str]:
    """Gives each new name the next colour."""
    return defaultdict(cycle(PALETTE).__next__)


def text(name: Any) -> str:
    """plotly reads a label as HTML, and as LaTeX between dollar signs."""
    return html.escape(str(name), quote=False).replace("$", "&#36;")


def cases(rows: pd.DataFrame, *, has_size: bool = True) -> pd.Series:
    """A label for each row: its program, and whatever else of it is not the same throughout."""
    label = rows.program
    for name in ("size", "device", "device_kind", "machine", "jax")[not has_size :]:
        # A later one is needed only if it tells apart what the earlier do not.
        among = rows[name] if name in ("size", "device") else rows[name].groupby(label)
        if np.any(among.nunique(dropna=False) > 1):
            label = label + (" JAX " * (name == "jax") or " ") + rows[name].fillna("")
    return label.str.replace("  ", " ").str.strip().map(text).astype("string")


def what_was_timed(rows: pd.DataFrame) -> str:
    """Where there are both, the names of the programs tell them apart."""
    is_value = rows.argnums == "null"
    return (
        "a call"
        if is_value.nunique() > 1
        else "the value"
        if is_value.any()
        else "the value and gradient"
    )


def finished(figure: go.Figure, title: str, needs: str, **layout: Any) -> go.Figure:
    """It has no background and grey text, so that it suits a light page and a dark one."""
    keep_plots()
    axes = {"gridcolor": _GRID, "linecolor": _GRID, "zeroline": False, "automargin": True}
    figure.update_xaxes(**axes).update_yaxes(**axes).update_layout(
        template="none",
        title={"text": title, "x": 0.01, "font_size": 14},
        font_color="#767676",
        colorway=PALETTE,
        paper_bgcolor="rgba(0, 0, 0, 0)",
        plot_bgcolor="rgba(0, 0, 0, 0)",
        margin={"l": 60, "r": 20, "t": 45, "b": 45},
        height=340,
    )
    if figure.data:
        return figure.update_layout(**layout)
    figure.update_xaxes(visible=False).update_yaxes(visible=False)
    middle = {"xref": "paper", "yref": "paper", "x": 0.5, "y": 0.5}
    return figure.add_annotation(text=f"This plot needs {needs}.", showarrow=False, **middle)


def logarithmic(title: str, values: Iterable[Any], label: Callable[[float], str]) -> dict[str, Any]:
    """An axis with ticks at round numbers near `values`. plotly's own are crowded."""
    logs = [math.log10(x) for x in values if not pd.isna(x) and x > 0] or [0]
    low, high = min(logs), max(logs)
    span = high - low
    steps = (1,) if span > 3 else (1, 2, 5) if span > 0.8 else (1, 1.2, 1.5, 2, 3, 4, 5, 6, 8)
    ticks = [x * 10.0**k for k in range(math.floor(low) - 1, math.ceil(high) + 1) for x in steps]
    return {
        "title_text": title and f"{title} (log scale)",
        "type": "log",
        "tickvals": ticks,
        "ticktext": list(map(label, ticks)),
    }


def ratio(x: float) -> str:
    return f"{x:g}x"


def count(x: float) -> str:
    return f"{x:,g}" if x < 1e6 else f"{x:g}"
