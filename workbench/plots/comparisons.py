"""Plots of variants beside each other."""

import json
import math

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from workbench.compiler.rewrite import GROUPS
from workbench.diagnostics.tables import duration, memory
from workbench.experiments.ablation import cases_in, passes_in, worths
from workbench.experiments.labels import in_order, named
from workbench.experiments.variants import BASELINE
from workbench.plots.style import (
    PALETTE,
    cases,
    colours,
    count,
    finished,
    logarithmic,
    ratio,
    text,
    what_was_timed,
)
from workbench.tuning.search import ALONE


def _compared(rows: pd.DataFrame) -> pd.DataFrame:
    rows = named(rows)
    return rows[(rows.kind == "comparison") & rows.speedup.notna() & (rows.status != "not finite")]


def speedups(rows: pd.DataFrame) -> go.Figure:
    """Each variant's speedup, with its 95% interval. A cross marks one whose result differs."""
    rows = _compared(rows)
    rows = rows[rows.variant != rows.baseline]
    usual = rows.baseline.iloc[0] if rows.baseline.nunique() == 1 else BASELINE
    other = (" (over " + rows.baseline + ")").where(rows.baseline != usual, "")
    rows = rows.assign(case=cases(rows) + (": " + rows.label + other).map(text).astype("string"))
    figure = go.Figure()
    for variant, own in rows.groupby("series", sort=False):
        figure.add_scatter(
            name=text(variant),
            x=own.speedup.tolist(),
            y=own.case.tolist(),
            mode="markers",
            marker={"size": 9, "symbol": ["circle" if x == "ok" else "x" for x in own.status]},
            error_x={
                "array": (own.speedup_high - own.speedup).fillna(0).tolist(),
                "arrayminus": (own.speedup - own.speedup_low).fillna(0).tolist(),
            },
            hovertemplate="%{y}: %{x:.3r}x",
        )
    if figure.data:
        figure.add_vline(1, line={"color": "grey", "dash": "dot", "width": 1})
    order = {"categoryorder": "array", "categoryarray": list(rows.case.unique())}
    return finished(
        figure,
        f"Speedups of {what_was_timed(rows)}, with 95% intervals",
        "a comparison",
        xaxis=logarithmic(f"speedup over {text(usual)}", [1, *rows.speedup], ratio),
        yaxis={"type": "category", "autorange": "reversed", **order},
        showlegend=False,
        height=max(200, 110 + 22 * rows.case.nunique()),
    )


def ablation(rows: pd.DataFrame) -> go.Figure:
    """What each pass is worth to each program, with its 95% interval."""
    found = worths(rows).dropna(subset="worth")
    names = passes_in(found)
    found = found.assign(case=cases_in(found))[found["pass"].isin(names)]
    figure, programs = go.Figure(), found.case.nunique()
    for k, (case, own) in enumerate(found.groupby("case", sort=False)):
        figure.add_scatter(
            name=text(case),
            x=own.worth.tolist(),
            y=own["pass"].map(text).tolist(),
            mode="markers",
            orientation="h",
            offsetgroup=str(k),
            marker={"size": 8, "symbol": k // len(PALETTE) % 20},
            error_x={
                "array": (own.high - own.worth).tolist(),
                "arrayminus": (own.worth - own.low).tolist(),
                "width": 0,
            },
            hovertemplate="%{y}: %{x:.3r}x",
        )
    if figure.data:
        figure.add_vline(1, line={"color": "grey", "dash": "dot", "width": 1})
    order = {"categoryorder": "array", "categoryarray": list(map(text, names))}
    return finished(
        figure,
        f"What each pass is worth to {what_was_timed(in_order(rows))}, with 95% intervals",
        "an ablation",
        xaxis=logarithmic("time without the pass, over the time with it", [1, *found.worth], ratio),
        yaxis={"type": "category", "autorange": "reversed", "tickson": "boundaries", **order},
        scattermode="group",
        showlegend=True,
        height=max(240, 110 + min(16 + 6 * programs, 50) * len(names)),
    )


def scaling(rows: pd.DataFrame) -> go.Figure:
    """Time against the problem's size, for each variant that was measured at several sizes."""
    has_no_name = in_order(rows)["size"].isna()
    rows = _compared(rows)
    extents = rows["size"].fillna("") + rows.shapes
    rows = rows[extents.groupby(rows.name).transform("nunique") > 1]
    title, numbers = "size", pd.to_numeric(rows["size"], errors="coerce")
    if has_no_name[rows.index].any():
        title = "numbers in the arguments"
        numbers = rows.shapes.map(lambda x: max(sum(map(math.prod, json.loads(x))), 1))
    is_numeric = bool(numbers.notna().all() and (numbers > 0).all())
    rows = rows.assign(case=cases(rows, has_size=False), x=numbers if is_numeric else rows["size"])
    figure, colour, dashes = go.Figure(), colours(), ("dot", "solid", "dash", "dashdot")
    variants, has_several = list(rows.label.unique()), rows.case.nunique() > 1
    for (case, variant), own in rows.groupby(["case", "label"], sort=False):
        line = own.groupby("x", sort=is_numeric).time_s.median()
        figure.add_scatter(
            name=f"{case}, {text(variant)}" if has_several else text(variant),
            x=[float(x) if is_numeric else text(x) for x in line.index],
            y=line.tolist(),
            mode="lines+markers",
            line={
                "color": colour[case if has_several else variant],
                "dash": dashes[variants.index(variant) % len(dashes)],
            },
        )
    return finished(
        figure,
        f"Time of {what_was_timed(rows)} against size",
        "a program at several sizes",
        xaxis=logarithmic(title, numbers, count)
        if is_numeric
        else {"title_text": "size", "type": "category"},
        yaxis=logarithmic("time of a call", rows.time_s, duration),
    )


def tradeoffs(rows: pd.DataFrame) -> go.Figure:
    """Run time against compile time, and against temporary memory."""
    rows = named(rows).dropna(subset=["time_s", "compile_s"])
    rows = rows[~rows.origin.isin([ALONE])]
    rows = rows.assign(case=cases(rows), series=rows.series.where(rows.kind != "trial", "trials"))
    figure, colour = make_subplots(1, 2, shared_yaxes=True, horizontal_spacing=0.04), colours()
    for k, (series, own) in enumerate(rows.groupby("series", sort=False)):
        size, symbol = 5 if series == "trials" else 9, k // len(PALETTE) % 20
        # A logarithmic axis has no place for a program that needs no temporary memory.
        for column, x in enumerate((own.compile_s, own.temp_bytes.astype(float).clip(1)), 1):
            figure.add_scatter(
                name=text(series),
                legendgroup=text(series),
                showlegend=column == 1,
                x=x.tolist(),
                y=own.time_s.tolist(),
                hovertext=(own.case + ", " + own.label.map(text)).tolist(),
                mode="markers",
                marker={"color": colour[series], "size": size, "symbol": symbol},
                row=1,
                col=column,
            )
    return finished(
        figure,
        f"Time of {what_was_timed(rows)} against compile time and memory",
        "a measurement",
        xaxis={"title_text": "compile time", "ticksuffix": " s", "rangemode": "tozero"},
        xaxis2=logarithmic("temporary memory", rows.temp_bytes.clip(1), memory),
        yaxis=logarithmic("time of a call", rows.time_s, duration),
        yaxis2=logarithmic("", rows.time_s, duration),
    )


def segment_limit(rows: pd.DataFrame) -> go.Figure:
    """Swell and run time, among rows that differ in nothing but the segment limit."""
    rows = named(rows).dropna(subset=["segment_limit", "derivative_tree"])
    groups = rows.assign(case=cases(rows)).groupby(["case", "phi_calculus", *GROUPS], sort=False)
    figure, colour = make_subplots(1, 2, horizontal_spacing=0.14), colours()
    measures = ("derivative_tree", "tree", 1), ("derivative_dag", "DAG", 1), ("time_s", "time", 2)
    for (case, *others), own in groups:
        if own.segment_limit.nunique() < 2:
            continue
        for name, label, column in measures:
            line = own.groupby("segment_limit")[name].median().dropna()
            figure.add_scatter(
                name=f"{case}, {label}",
                x=line.index.tolist(),
                y=line.tolist(),
                hovertext=text(", ".join(filter(None, others[1:]))),
                mode="lines+markers",
                line={
                    "color": colour[str([case, others])],
                    "dash": "dot" if label == "DAG" else None,
                },
                showlegend=column == 1,
                row=1,
                col=column,
            )
    return finished(
        figure,
        f"Swell, and the time of {what_was_timed(rows)}, against the segment limit",
        "a program at several segment limits",
        xaxis=logarithmic("segment limit", rows.segment_limit, count),
        xaxis2=logarithmic("segment limit", rows.segment_limit, count),
        yaxis=logarithmic(
            "nodes of the derivatives", [*rows.derivative_tree, *rows.derivative_dag], count
        ),
        yaxis2={
            "title_text": "time of a call",
            "tickformat": "~s",
            "ticksuffix": "s",
            "rangemode": "tozero",
        },
    )
