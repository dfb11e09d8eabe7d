"""The commands that read the log. Each returns whether all went well."""

from argparse import Namespace

import pandas as pd

from workbench.cli import output
from workbench.cli.programs import compared
from workbench.cli.targets import UsageError
from workbench.diagnostics.tables import FORMATS, Table, duration, records, times
from workbench.experiments import rerun as reruns
from workbench.experiments import tables
from workbench.experiments.export import export_log
from workbench.experiments.history import regressions, table_of
from workbench.experiments.log import DEFAULT_LOG, load_log, merge_logs
from workbench.experiments.programs import program_named
from workbench.experiments.redaction import for_sharing
from workbench.gallery import EXAMPLES

_SHORT_ID = 8


def _selected(rows: pd.DataFrame, options: Namespace) -> pd.DataFrame:
    if options.only is not None:
        rows = rows[rows.program == options.only]
    rows = rows.loc[[set(tags) >= set(options.tag) for tags in rows.tags]]
    return rows if options.last is None else rows[rows.run.isin(rows.run.unique()[-options.last :])]


def report(options: Namespace) -> bool:
    """Write a report that works offline: of the log, or of a program that is measured now."""
    output.check_report(options.output)
    if options.program is not None:
        rows = compared(options)
    elif options.rival or options.config or options.size != [None]:
        raise UsageError("--size, --config and --rival need a PROGRAM to measure")
    elif (rows := _selected(load_log(options.log or DEFAULT_LOG), options)).empty:
        raise UsageError(f"{options.log} has no such measurements; `workbench log` lists them all")
    output.write_report(rows, options.output, options.title, include_data=options.include_data)
    if options.json:
        output.print_json({"report": str(options.output), "rows": len(rows)})
    return options.program is None or output.all_agree(rows)


def log(options: Namespace) -> bool:
    """List, export or merge logs."""
    paths = options.logs or [DEFAULT_LOG]
    if options.merge_into is not None:
        added = merge_logs(paths, options.merge_into, include_data=options.include_data)
        _done(options, f"added {added} rows to {options.merge_into}", added)
        return True
    rows = _selected(load_log(paths), options)
    if options.export is not None:
        with output.writing(options.export):
            export_log(rows, options.export, include_data=options.include_data)
        _done(options, f"wrote {len(rows)} rows to {options.export}", len(rows))
        return True
    rows = rows if options.trials else rows[rows.kind != "trial"]
    if options.json and not options.include_data:
        rows = for_sharing(rows, include_data=False)
    output.show(options, rows, _listing(rows))
    return True


def history(options: Namespace) -> bool:
    """List the regressions in logs that span edits of a function, or releases of JAX."""
    found = regressions(_selected(load_log(options.logs or [DEFAULT_LOG]), options), options.noise)
    if options.json:
        print(found.to_json(orient="records", date_format="iso", indent=1))
    else:
        print(FORMATS[options.format](table_of(found, options.noise)))
    return True


def _done(options: Namespace, text: str, count: int) -> None:
    output.print_json({"rows": count}) if options.json else print(text)


def _listing(rows: pd.DataFrame) -> Table:
    names = "program size device variant status baseline".split()
    cells = [
        [
            row["id"][:_SHORT_ID],
            f"{row['measured_at']:%Y-%m-%d %H:%M}",
            *(row[name] or "" for name in names),
            ", ".join(row["tags"]),
            duration(row["time_s"]),
            times(row["speedup"]),
        ]
        for row in records(rows)
    ]
    return Table(["id", "measured, UTC", *names, "tags", "time", "speedup"], cells, 9)


def rerun(options: Namespace) -> bool:
    """Measure a row of the log again. Only a file that you name here is run."""
    logged = load_log(options.log)
    found = records(logged[logged.id.str.startswith(options.id)])
    if len(found) != 1:
        raise UsageError(
            f"{len(found)} rows of {options.log} have an id that starts {options.id!r}"
        )
    (row,), logging = found, {"log": options.log, "include_data": options.include_data}
    if options.program in (None, row["target"]) and row["target"] in EXAMPLES:
        rows = reruns.rerun(row, **logging)
    elif options.program is None:
        # A log may come from anyone, so what it names is only quoted.
        origin = "Python" if row["target"] is None else repr(row["target"])
        raise UsageError(
            f"that row was measured from {origin}, and a log does not choose what is run. "
            "If you trust the program, name it: workbench rerun ID FILE.py:NAME"
        )
    else:
        program, seed = program_named(options.program), 0 if row["strategy"] else row["seed"] or 0
        with program.at(None if program.sizes == () else row["size"], seed) as (f, args, _):
            rows = reruns.rerun(row, f, *args, **logging)
    output.show(options, rows, tables.comparison(rows))
    return output.all_agree(rows)
