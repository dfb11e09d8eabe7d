"""`report`: rows of the log as one HTML file that needs no network, or as a table."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from workbench import plots
from workbench.diagnostics.tables import (
    Row,
    Table,
    as_html,
    as_latex,
    as_markdown,
    duration,
    records,
    times,
)
from workbench.diagnostics.trace import views
from workbench.experiments import ablation, bench, tables
from workbench.experiments import history as histories
from workbench.experiments.labels import in_order, named
from workbench.experiments.paper import beside_the_paper
from workbench.experiments.redaction import for_sharing
from workbench.experiments.variants import COARSENED
from workbench.formats.database import FilePath
from workbench.formats.trace import unpacked
from workbench.reports import setting
from workbench.reports.histories import history
from workbench.reports.mathml import typeset
from workbench.reports.script import script_of
from workbench.reports.setting import case_of
from workbench.tuning import Tuned
from workbench.tuning.confirm import REJECTED

__all__ = ["history", "report"]

#: How a table is written, and its heading.
_TABLE_FORMATS = {".md": (as_markdown, "## {}"), ".tex": (as_latex, r"\subsubsection*{{{}}}")}
#: Past this many programs and sizes, the table says it better than a sentence for each.
_MOST_HEADLINES = 4


def report(
    rows: pd.DataFrame | Tuned,
    path: FilePath,
    include_data: bool = False,
    *,
    title: str | None = None,
) -> Path:
    """Write a report of what `compare`, `tune` or `load_log` returned.

    A `path` that ends in `.html` gets the whole report. `.md` and `.tex` get its tables, and
    `.py` the script that measures it all again. It holds your data only with `include_data`.
    """
    rows, path = in_order(rows), Path(path)
    check_name(path)
    if rows.empty:
        raise ValueError("there are no measurements to report")
    rows = for_sharing(rows, include_data=include_data)
    if path.suffix.lower() in _TABLE_FORMATS:
        write, heading = _TABLE_FORMATS[path.suffix.lower()]
        text = "\n".join(f"{heading.format(x)}\n\n{write(y)}\n" for x, y in _tables(rows).items())
    elif path.suffix.lower() == ".py":
        text = script_of(rows)
    else:
        text = _page(rows, title or f"Speedups of {_listed(rows.program.unique())}")
    path.write_text(text, "utf-8", errors="replace")
    return path


def check_name(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".py", *_TABLE_FORMATS):
        raise ValueError(
            f"cannot write a report to {path}: its name must end in .html, .md, .tex or .py"
        )


def _listed(names: Any) -> str:
    return ", ".join(names) if len(names) <= 3 else f"{len(names)} programs"


def _page(rows: pd.DataFrame, title: str) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {
        "html": lambda table: Markup(as_html(table)),
        "markdown": as_markdown,
        "latex": as_latex,
    }
    figures, labelled = (plot(rows) for plot in plots.ALL), named(rows)
    return environment.get_template("report.html").render(
        title=title,
        written=f"{datetime.now(UTC):%Y-%m-%d}",
        tags=list(dict.fromkeys(tag for tags in rows.tags for tag in tags)),
        headlines=list(_headlines(labelled)),
        tables=_tables(rows),
        figures=[json.loads(figure.to_json()) for figure in figures if figure.data],
        programs=list(_programs(labelled)),
        has_rivals=bool(tables.beside_rivals(rows).rows),
        has_search=bool((rows.kind == "trial").any()),
        script=script_of(rows),
        plotly=Markup(get_plotlyjs()),
    )


def _ours(rows: pd.DataFrame, by: list[str]) -> list[Row]:
    """For each group, the quickest of the workbench's variants.

    Of one that was measured several times, it is the middle run, and `speedups` has them all.
    """
    rows = rows[(rows.kind == "comparison") & rows.config.notna() & (rows.variant != REJECTED)]
    found = []
    for _, group in rows.groupby(by, sort=False, dropna=False):
        variants = []
        for _, own in group.groupby(["size", "label"], sort=False, dropna=False):
            runs = sorted(records(own), key=_merit)
            middle = runs[(len(runs) - 1) // 2 * (runs[0]["status"] == "ok")]
            variants.append(middle | {"speedups": [row["speedup"] for row in runs]})
        found.append(max(variants, key=_merit) | {"variants": len(variants)})
    return found


def _merit(row: Row) -> tuple[bool, float]:
    return row["status"] == "ok", row["speedup"]


def _headlines(rows: pd.DataFrame) -> Iterator[str]:
    by = ["program", "size", "device", "device_kind", "machine", "jax", "baseline"]
    # An ablation's program is the one with every pass.
    is_ablated = (rows.origin == "ablate") & (rows.variant != COARSENED)
    found = _ours(rows[(rows.variant != rows.baseline) & ~is_ablated], by)
    for row in found if len(found) <= _MOST_HEADLINES else ():
        start = f"{case_of(row)} on {row['device']}, with JAX {row['jax']}: {row['label']}"
        start += f", the quickest of {row['variants']} configs," * (row["variants"] > 1)
        figures = f"{times(row['speedup'])}, 95% interval {tables.interval(row)}"
        if len(runs := row["speedups"]) > 1:
            ends = " to ".join(map(times, (min(runs), max(runs))))
            figures += f", in the middle one of {len(runs)} runs, which gave {ends}"
        if row["status"] == "not finite":
            yield f"{start} gives a NaN or an infinity, so no speedup is claimed."
        elif row["status"] != "ok":
            yield f"{start} does not agree with {row['baseline']}, so no speedup is claimed."
        elif row["speedup_low"] <= 1 <= row["speedup_high"] or min(runs) < 1 < max(runs):
            yield f"{start} cannot be told apart from {row['baseline']} ({figures})."
        else:
            verdict = "quicker" if row["speedup"] > 1 else "slower"
            yield f"{start} is {verdict} than {row['baseline']}: {figures}."


def _tables(rows: pd.DataFrame) -> dict[str, Table]:
    found = {
        "Beside the paper": beside_the_paper(rows),
        "The benchmark": bench.summary(rows),
        "Beside other systems": tables.beside_rivals(rows),
        "What each pass is worth": ablation.table_of(rows),
        "Measurements": tables.comparison(rows[rows.kind == "comparison"]),
        "Searches": _searches(named(rows[rows.kind == "trial"])),
        "When compiling pays off": setting.paying_off(rows),
        "Regressions": histories.table_of(histories.regressions(rows)),
        "What was measured": setting.subjects(rows),
        "The variants": setting.variants(rows),
        "The machine": setting.machines(rows),
    }
    return {name: table for name, table in found.items() if table.rows}


def _searches(trials: pd.DataFrame) -> Table:
    cells = []
    for _, own in trials.groupby("run", sort=False):
        (last,), failed = records(own.tail(1)), ~own.status.isin(["ok", "same code", "pinned"])
        counts = (
            last["seed"],
            int(((own.trial > 0) & (own.origin != "strip")).sum()),
            int(failed.sum()),
        )
        cells.append(
            [
                *(case_of(last), last["strategy"], last["schedule"]),
                *map(str, counts),
                duration(last["elapsed_s"]),
                times(last["best_speedup"]),
            ]
        )
    header = "program strategy schedule seed trials failed time best".split()
    note = (
        "The best is over the default config, as the search saw it. Its fresh measurement counts."
    )
    return Table(header, cells, 3, [note])


def _programs(rows: pd.DataFrame) -> Iterator[dict[str, Any]]:
    for row in _ours(rows[rows.trace.notna()], ["program"]):
        trace = unpacked(row["trace"])
        sections = [x for x in views.sections(trace) if x.title != "Generated code"]
        yield {
            "heading": f"{case_of(row)}: {row['label']}",
            "summary": views.summary(trace),
            "source": "\n".join(f"{x['line']:>4}  {x['text']}" for x in trace["sources"]),
            "code": trace["code"] or trace["scheduled_code"] or "It is left to JAX as it is.",
            "derivation": Markup(views.html_of(sections, typeset)),
        }
