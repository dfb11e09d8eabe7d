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
from workbench.experiments import bench, tables
from workbench.experiments.columns import Row, records, unpacked
from workbench.experiments.database import FilePath
from workbench.experiments.labels import in_order, named
from workbench.experiments.paper import beside_the_paper
from workbench.experiments.tables import Table
from workbench.reports.mathml import typeset
from workbench.trace import views
from workbench.tuning import Tuned
from workbench.tuning.confirm import DEFAULT, REJECTED

_TABLE_FORMATS = {".md": tables.as_markdown, ".tex": tables.as_latex}
#: Past this many programs and sizes, the table says it better than a sentence for each.
_MOST_HEADLINES = 4


def report(rows: pd.DataFrame | Tuned, path: FilePath, *, title: str | None = None) -> Path:
    """Write a report of what `compare`, `tune` or `load_log` returned.

    A `path` that ends in `.html` gets the whole report. `.md` and `.tex` get its tables.
    """
    rows, path = in_order(rows.rows if isinstance(rows, Tuned) else rows), Path(path)
    check_name(path)
    if rows.empty:
        raise ValueError("there are no measurements to report")
    if write := _TABLE_FORMATS.get(path.suffix.lower()):
        text = "\n\n".join(map(write, _tables(rows).values())) + "\n"
    else:
        text = _page(rows, title or f"Speedups of {_listed(rows.program.unique())}")
    path.write_text(text, "utf-8", errors="replace")
    return path


def check_name(path: Path) -> None:
    if path.suffix.lower() not in (".html", *_TABLE_FORMATS):
        raise ValueError(
            f"cannot write a report to {path}: its name must end in .html, .md or .tex"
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
        "html": lambda table: Markup(tables.as_html(table)),
        "markdown": tables.as_markdown,
        "latex": tables.as_latex,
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
        machines=_machines(rows),
        has_search=bool((rows.kind == "trial").any()),
        commands=list(dict.fromkeys(_commands(rows))),
        plotly=Markup(get_plotlyjs()),
    )


def _ours(rows: pd.DataFrame, by: list[str]) -> list[Row]:
    """For each group, the quickest of the workbench's variants in its last comparison."""
    rows = rows[(rows.kind == "comparison") & rows.config.notna() & (rows.variant != REJECTED)]
    last = rows.groupby(by, sort=False, dropna=False).run.transform("last")
    ranked = records(rows[rows.run == last])
    best: dict[str, Row] = {}
    for row in ranked:
        best[row["run"]] = max(best.get(row["run"], row), row, key=_merit)
    return list(best.values())


def _merit(row: Row) -> tuple[bool, float]:
    return row["status"] == "ok", row["speedup"]


def _case(row: Row) -> str:
    return f"{row['program']} {row['size'] or ''}".strip()


def _headlines(rows: pd.DataFrame) -> Iterator[str]:
    found = _ours(rows[rows.variant != rows.baseline], ["program", "size", "device"])
    for row in found if len(found) <= _MOST_HEADLINES else ():
        label = "the default config" if row["label"] == DEFAULT else row["label"]
        start = f"{_case(row)} on {row['device']}: {label}"
        figures = f"{tables.times(row['speedup'])}, 95% interval {tables.interval(row)}"
        if row["status"] != "ok":
            yield f"{start} does not agree with {row['baseline']}, so no speedup is claimed."
        elif row["speedup_low"] <= 1 <= row["speedup_high"]:
            yield f"{start} cannot be told apart from {row['baseline']} ({figures})."
        else:
            verdict = "quicker" if row["speedup"] > 1 else "slower"
            yield f"{start} is {verdict} than {row['baseline']}: {figures}."


def _tables(rows: pd.DataFrame) -> dict[str, Table]:
    found = {
        "Beside the paper": beside_the_paper(rows),
        "The benchmark": bench.summary(rows),
        "Measurements": tables.comparison(rows[rows.kind == "comparison"]),
        "Searches": _searches(named(rows[rows.kind == "trial"])),
    }
    return {name: table for name, table in found.items() if table.rows}


def _searches(trials: pd.DataFrame) -> Table:
    cells = []
    for _, own in trials.groupby("run", sort=False):
        (last,), failed = records(own.tail(1)), ~own.status.isin(["ok", "same code"])
        counts = (
            last["seed"],
            int(((own.trial > 0) & (own.origin != "strip")).sum()),
            int(failed.sum()),
        )
        cells.append(
            [
                *(_case(last), last["strategy"], last["schedule"]),
                *map(str, counts),
                tables.duration(last["elapsed_s"]),
                tables.times(last["best_speedup"]),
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
            "heading": f"{_case(row)}: {row['label']}",
            "summary": views.summary(trace),
            "source": "\n".join(f"{x['line']:>4}  {x['text']}" for x in trace["sources"]),
            "code": trace["code"] or trace["scheduled_code"] or "It is left to JAX as it is.",
            "derivation": Markup(views.html_of(sections, typeset)),
        }


def _machines(rows: pd.DataFrame) -> Table:
    names = ["machine", "device", "device_kind", "jax", "jaxlib", "python", "workbench"]
    days = rows.measured_at.dt.strftime("%Y-%m-%d")
    cells = [
        [*own, " to ".join(dict.fromkeys([dates.min(), dates.max()]))]
        for own, dates in days.groupby([rows[name] for name in names], sort=False)
    ]
    return Table([*(x.replace("_", " ") for x in names), "measured"], cells, len(names) + 1)


def _commands(rows: pd.DataFrame) -> Iterator[str]:
    for _, own in rows.groupby("run", sort=False):
        run = records(own)
        yield run[0]["command"] or _python(run)


def _python(run: list[Row]) -> str:
    first = run[0]
    types = zip(json.loads(first["dtypes"]), json.loads(first["shapes"]), strict=True)
    lines = [f"# args: {', '.join(f'{dtype}{shape}' for dtype, shape in types)}"]
    lines += ["# Bind the function's keywords, if it has any, as they were."]
    lines += ['jax.config.update("jax_enable_x64", True)'] * first["x64"]
    call = f"{first['program']}, *args, argnums={json.loads(first['argnums'])}"
    call += ", has_aux=True" * first["has_aux"] + f", device={first['device']!r}"
    configs = [
        f"    {row['variant']!r}: wb.Config.from_json({row['config']!r}),"
        for row in run
        if row["config"] and row["kind"] == "comparison"
    ]
    own = f", {first['options']}" if first["options"] else ""
    if first["strategy"]:
        search = ", ".join(f"{name}={first[name]!r}" for name in ("strategy", "schedule", "seed"))
        lines.append(f"wb.tune({call}, {search}{own})")
        own = ""
    if configs:
        lines += ["configs = {", *configs, "}", f"wb.compare({call}, config=configs{own})"]
    return "\n".join(lines)
