"""Plots of what a search tried, and of what paid."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from workbench.diagnostics.tables import records
from workbench.experiments.columns import settings_of
from workbench.experiments.labels import named
from workbench.plots.style import cases, colours, finished, logarithmic, ratio, text, what_was_timed
from workbench.tuning.confirm import DEFAULT

_MOST_DECISIONS = 7


def best_so_far(rows: pd.DataFrame) -> go.Figure:
    """A line for each search, coloured by its strategy, with its trials as dots."""
    rows = named(rows).query("kind == 'trial'")
    label = rows.strategy.map(text).astype("string")
    if rows.schedule.nunique() > 1:
        label += ", " + rows.schedule
    if (case := cases(rows)).nunique() > 1:
        label = case + ": " + label
    figure, colour = go.Figure(), colours()
    for (name, _), own in rows.assign(label=label).groupby(["label", "run"], sort=False):
        shared = {"name": name, "legendgroup": name, "x": own.elapsed_s.tolist()}
        figure.add_scatter(
            showlegend=name not in colour,
            y=own.best_speedup.tolist(),
            mode="lines",
            line={"shape": "hv", "color": colour[name]},
            **shared,
        ).add_scatter(
            showlegend=False,
            y=own.speedup.tolist(),
            hovertext=(own.variant + ", " + own.origin).map(text).tolist(),
            mode="markers",
            marker={"color": colour[name], "size": 5, "opacity": 0.5},
            **shared,
        )
    return finished(
        figure,
        f"Best so far, for {what_was_timed(rows)}",
        "a search",
        xaxis={"title_text": "time into the search", "ticksuffix": " s", "rangemode": "tozero"},
        yaxis={"title_text": "speedup over the default", "ticksuffix": "x", "rangemode": "tozero"},
        showlegend=True,
    )


def _factors(run: pd.DataFrame) -> dict[str, float]:
    """Factors whose product is the run's speedup."""
    compared = run[(run.kind == "comparison") & (run.variant != run.baseline)]
    if not (trials := run[run.kind == "trial"]).empty:
        steps = (trials.best_speedup / trials.best_speedup.shift()).groupby(trials.origin).prod()
        first = dict(compared[compared.variant == DEFAULT][["label", "speedup"]].to_numpy())
        return first | dict(steps[steps != 1])
    ours = records(compared.dropna(subset=["config", "speedup"]))
    by_settings = {frozenset(settings_of(row["config"]).items()): row["speedup"] for row in ours}
    for settings, whole in by_settings.items():
        without = by_settings.get(settings ^ {("phi_calculus", False)})
        if without and ("phi_calculus", False) not in settings:
            return {"segments": without, "loops and branches": whole / without}
    return {}


def contributions(rows: pd.DataFrame) -> go.Figure:
    """The factor that each pass added to a speedup.

    In a search, a new best is credited to the pass whose change made it. A comparison with and
    without `phi_calculus` is split into what segments give, and all rewrites of loops and branches.
    """
    rows = named(rows).assign(case=cases)
    bars: list[tuple[str, str, float]] = []
    seen = Counter[str]()
    for (case, _), run in rows.groupby(["case", "run"], sort=False):
        if factors := _factors(run):
            seen[case] += 1
            label = case + f", run {seen[case]}" * (seen[case] > 1)
            bars += [(name, f"{label}: {text(name)}", x) for name, x in factors.items()]
    figure, table = go.Figure(), pd.DataFrame(bars, columns=["name", "label", "factor"])
    # Each bar starts at 1x, so that a loss points the other way.
    for name, own in table.groupby("name", sort=False):
        figure.add_bar(
            name=text(name),
            y=own.label.tolist(),
            base=1,
            x=(own.factor - 1).tolist(),
            text=[f"{factor:.3g}x" for factor in own.factor],
            hovertemplate="%{y}: %{text}",
            textposition="outside",
            cliponaxis=False,
            orientation="h",
        )
    if figure.data:
        figure.add_vline(1, line={"color": "grey", "dash": "dot", "width": 1})
    ends = np.log10([1, *table.factor])
    room = 0.12 * max(np.ptp(ends), 0.1)
    axis = logarithmic("factor", [1, *table.factor], ratio)
    order = {"categoryorder": "array", "categoryarray": table.label.tolist()}
    return finished(
        figure,
        f"Each pass's contribution to {what_was_timed(rows)}",
        "a search, or a comparison with and without phi-calculus",
        xaxis=axis | {"range": [ends.min() - room, ends.max() + room]},
        yaxis={"type": "category", "autorange": "reversed", **order},
        barmode="overlay",
        showlegend=False,
        height=max(220, 110 + 22 * len(table)),
    )


def _dimension(key: str, choices: list[Any]) -> dict[str, Any]:
    made = sorted(set(choices) - {None}, key=lambda x: (isinstance(x, str), x))
    levels = [None, *made]
    return {
        "label": text(key).replace("@", "<br>"),
        "values": list(map(levels.index, choices)),
        "tickvals": list(range(len(levels))),
        "ticktext": ["default", *map(text, made)],
    }


def decisions(rows: pd.DataFrame) -> go.Figure:
    """Parallel coordinates of the decisions that vary most, for the last program that has any."""
    rows = named(rows).dropna(subset=["config", "speedup"])
    rows = rows.assign(case=cases(rows))
    rows = rows[rows.groupby("case").config.transform("nunique") > 1]
    rows = rows.merge(rows[["case"]].tail(1))
    if (rows.kind == "trial").any():
        rows = rows[rows.kind == "trial"]
    rows = rows.merge(rows[["baseline"]].tail(1))
    settings = list(map(settings_of, rows.config))
    columns = {key: [x.get(key) for x in settings] for key in sorted(set().union(*settings))}
    unusual = {key: len(x) - Counter(x).most_common(1)[0][1] for key, x in columns.items()}
    varied = sorted(filter(unusual.get, columns), key=lambda key: -unusual[key])
    figure, title = go.Figure(), "Decisions"
    if varied:
        title += f" for {rows.case.iloc[0]}"
        if len(varied) > _MOST_DECISIONS:
            title += f": the {_MOST_DECISIONS} of {len(varied)} that vary most"
        speedup = rows.speedup.tolist()
        figure.add_parcoords(
            dimensions=[
                *(_dimension(key, columns[key]) for key in varied[:_MOST_DECISIONS]),
                {"label": "speedup", "values": speedup},
            ],
            line={"color": speedup, "colorscale": [[0, "#56B4E9"], [1, "#D55E00"]]},
            labelfont_size=11,
        )
    margin = {"l": 70, "r": 50, "t": 95, "b": 25}
    return finished(figure, title, "several configs of one program", margin=margin, title_y=0.96)
