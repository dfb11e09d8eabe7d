"""What the commands print and write."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.cli.targets import UsageError
from workbench.diagnostics.tables import FORMATS, Table
from workbench.experiments.export import as_json
from workbench.experiments.variants import OUT_OF_REACH


def say(progress: str) -> None:
    print(progress, file=sys.stderr, flush=True)


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=1))


def show(options: Namespace, rows: pd.DataFrame, *tables: Table) -> None:
    if options.json:
        print_json(as_json(rows))
    else:
        print("\n\n".join(map(FORMATS[options.format], tables)))


def all_agree(rows: pd.DataFrame) -> bool:
    return bool(rows.status.isin(["ok", *OUT_OF_REACH]).all())


def check_writable(path: Path | None) -> None:
    """Before the work, so that none is lost to a mistyped folder."""
    if path is not None and (path.is_dir() or not path.absolute().parent.is_dir()):
        raise UsageError(f"cannot write {path}: name a file in a folder that exists")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    check_writable(path)
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror or error}") from None
    except ValueError as error:
        raise UsageError(str(error)) from None


def check_report(path: Path) -> None:
    from workbench.reports import check_name  # It needs plotly, which the other commands do not.

    with writing(path):
        check_name(path)


def write_report(rows: pd.DataFrame, path: Path, title: str | None, *, include_data: bool) -> None:
    from workbench.reports import report

    with writing(path):
        report(rows, path, include_data, title=title)
    say(f"wrote {path}")
