"""The time of each program over the life of a log."""

import pandas as pd
import plotly.graph_objects as go

from workbench.diagnostics.tables import duration, records
from workbench.experiments.history import NOISE, changes, regressions, timed
from workbench.plots.style import cases, colours, finished, logarithmic, text, what_was_timed


def history(rows: pd.DataFrame, noise: float = NOISE) -> go.Figure:
    """A line for each variant that was measured more than once. A cross marks a regression."""
    rows = timed(rows)
    rows = rows[rows.groupby("line").run.transform("nunique") > 1]
    is_needy = rows.groupby(["program", "size"], dropna=False).shapes.transform("nunique") > 1
    sized = rows.assign(size=rows["size"].mask(is_needy, rows.shapes), jax="")
    figure, colour, dashes = go.Figure(), colours(), ("dot", "solid", "dash", "dashdot")
    variants, slower = list(rows.variant.unique()), set(regressions(rows, noise).id)
    for _, own in rows.assign(case=cases(sized)).groupby("line"):
        runs = records(own)
        notes = (", ".join(changes(*x)) for x in zip(runs[:1] + runs, runs, strict=False))
        figure.add_scatter(
            name=f"{runs[0]['case']}, {text(runs[0]['variant'])}",
            x=[x["measured_at"].isoformat() for x in runs],
            y=own.time_s.tolist(),
            hovertext=[
                text(f"after {x}" if x else f"JAX {y}") for x, y in zip(notes, own.jax, strict=True)
            ],
            mode="lines+markers",
            marker={
                "symbol": ["x" if x in slower else "circle" for x in own.id],
                "size": [13 if x in slower else 6 for x in own.id],
            },
            line={
                "color": colour[runs[0]["case"]],
                "dash": dashes[variants.index(runs[0]["variant"]) % len(dashes)],
            },
        )
    return finished(
        figure,
        f"History of {what_was_timed(rows)}, with a cross at each regression",
        "a program that was measured more than once",
        xaxis={"title_text": "measured, UTC", "type": "date"},
        yaxis=logarithmic("time of a call", rows.time_s, duration),
        showlegend=True,
    )
