"""The log: every measurement, in one SQLite file."""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.diagnostics.tables import Row
from workbench.experiments import columns
from workbench.experiments.columns import ADDED, COLUMNS, MEASUREMENT, RUN
from workbench.experiments.redaction import row_without_data
from workbench.formats import LOG_VERSION
from workbench.formats.database import FilePath, cause_of, check_sound, opened
from workbench.warning import warn

DEFAULT_LOG = Path("workbench-log.sqlite")

_TABLES = {"runs": RUN, "measurements": MEASUREMENT}
_KEYS = {"runs": "run", "measurements": "id"}
_AFFINITIES = {
    columns.TEXT: "TEXT",
    columns.REAL: "REAL",
    columns.WHOLE: "INTEGER",
    columns.FLAG: "INTEGER",
    columns.TIME: "INTEGER",
    columns.SEQUENCE: "BLOB",
}
_SCHEMA = [
    f"CREATE TABLE {table} ({', '.join(f'{x} {_AFFINITIES[t]}' for x, t in own.items())}, "
    f"UNIQUE ({_KEYS[table]}))"
    for table, own in _TABLES.items()
]
_SAMPLE = np.dtype("<f8")


class LogError(ValueError):
    """The file is missing, corrupt, no log, or from a newer release. It has not been changed."""


class Writer:
    """Each `append` is one transaction, so a process that is killed loses no more than that."""

    def __init__(self, path: FilePath | None) -> None:
        if not isinstance(path, str | os.PathLike | None):
            raise TypeError(f"log must be a path or None, not {path!r}")
        self._path = None if path is None else Path(path).absolute()
        self._is_checked = False

    def append(self, rows: Sequence[Row]) -> None:
        """A log that cannot be written is no reason to lose the measurement, so it only warns."""
        if self._path is None:
            return
        try:
            with _log(self._path, "write to", _SCHEMA) as connection:
                if not self._is_checked:
                    check_sound(connection)
                _add_columns(connection)
                for table, own in _TABLES.items():
                    _insert(connection, table, ([_stored(x, row) for x in own] for row in rows))
            self._is_checked = True
        except LogError as error:
            self._path = None
            warn(f"nothing more is logged: {error}", RuntimeWarning)


def load_log(path: FilePath | Iterable[FilePath] | None = None) -> pd.DataFrame:
    """Every measurement in a log, or in several, in the order that they were made.

    By default it is the log of the working folder, which has no rows until something is measured.
    """
    if path is None:
        return _loaded(DEFAULT_LOG) if DEFAULT_LOG.exists() else columns.frame([])
    tables = list(map(_loaded, _paths(path)))
    if len(tables) == 1:
        return tables[0]
    together = pd.concat([columns.frame([]), *tables]).drop_duplicates("id")
    return together.sort_values("measured_at", kind="stable", ignore_index=True)


def merge_logs(
    paths: FilePath | Iterable[FilePath],
    into: FilePath = DEFAULT_LOG,
    *,
    include_data: bool = False,
) -> int:
    """Add to the log `into` the rows of other logs that it lacks, and return their number.

    The copies leave out any data of yours that the rows hold, unless `include_data` is set.
    """
    found = [_read(path) if include_data else _read_without_data(path) for path in _paths(paths)]
    with _log(into, "write to", _SCHEMA) as connection:
        check_sound(connection)
        _add_columns(connection)
        for tables in found:
            _insert(connection, "runs", tables["runs"])
        return sum(_insert(connection, "measurements", x["measurements"]) for x in found)


@contextmanager
def _log(path: FilePath, verb: str, schema: Sequence[str] = ()) -> Iterator[sqlite3.Connection]:
    try:
        with closing(opened(path, "log", LOG_VERSION, schema)) as connection, connection:
            yield connection
    except sqlite3.Error as error:
        raise LogError(f"cannot {verb} the log {path}: {cause_of(error)}") from None


def _paths(given: FilePath | Iterable[FilePath]) -> list[FilePath]:
    return [given] if isinstance(given, str | os.PathLike) else list(given)


def _absent(connection: sqlite3.Connection) -> list[str]:
    """The columns that were added after the release that made this log."""
    present = {name for _, name, *_ in connection.execute("PRAGMA table_info(measurements)")}
    return [name for name in ADDED if name not in present]


def _add_columns(connection: sqlite3.Connection) -> None:
    """Every release names the columns that it reads and writes, so none minds further ones."""
    # The lock comes first, since another process may be adding them at this moment.
    connection.execute("BEGIN IMMEDIATE")
    for name in _absent(connection):
        connection.execute(f"ALTER TABLE measurements ADD {name} {_AFFINITIES[ADDED[name]]}")


def _insert(connection: sqlite3.Connection, table: str, rows: Iterable[Sequence[Any]]) -> int:
    names = _TABLES[table]
    statement = (
        f"INSERT OR IGNORE INTO {table} ({', '.join(names)}) VALUES ({', '.join('?' * len(names))})"
    )
    return connection.executemany(statement, rows).rowcount


def _stored(name: str, row: Mapping[str, Any]) -> Any:
    value: Any = row.get(name)
    if name == "samples":
        return np.asarray(value, _SAMPLE).tobytes()
    if name == "tags":
        return json.dumps(value)
    if name == "measured_at":
        return value.value // 1000
    # A file name or an error's text can hold bytes that are not UTF-8.
    return value.encode(errors="replace").decode() if isinstance(value, str) else value


def _read(path: FilePath) -> dict[str, list[tuple[Any, ...]]]:
    if not Path(path).is_file():
        raise LogError(f"there is no log {path}")
    with _log(path, "read") as connection:
        connection.execute("BEGIN")
        check_sound(connection)
        absent = _absent(connection)
        lists = {
            table: ", ".join("NULL" if name in absent else name for name in own)
            for table, own in _TABLES.items()
        }
        return {x: connection.execute(f"SELECT {lists[x]} FROM {x}").fetchall() for x in lists}


def _read_without_data(path: FilePath) -> dict[str, list[tuple[Any, ...]]]:
    found = _read(path)
    shared = (dict(zip(RUN, run, strict=True)) for run in found["runs"])
    runs = {run["run"]: run for run in shared}
    rows = (dict(zip(MEASUREMENT, row, strict=True)) for row in found["measurements"])
    try:
        bare = [row_without_data(runs.get(row["run"], {}) | row) for row in rows]
    except ValueError as error:
        raise LogError(f"cannot read the log {path}: {error}") from None
    return found | {"measurements": [tuple(row[name] for name in MEASUREMENT) for row in bare]}


def _loaded(path: FilePath) -> pd.DataFrame:
    found = _read(path)
    try:
        runs, rows = (_typed(found[table], own) for table, own in _TABLES.items())
    except (TypeError, ValueError) as error:
        raise LogError(f"cannot read the log {path}: it is corrupt: {error}") from None
    table = rows.merge(runs, on="run", how="left")[list(COLUMNS)]
    return table.sort_values("measured_at", kind="stable", ignore_index=True)


def _typed(rows: list[tuple[Any, ...]], types: Mapping[str, str]) -> pd.DataFrame:
    cells = np.array(rows, object).reshape(len(rows), len(types))

    def column(name: str, values: np.ndarray) -> pd.Series:
        if name == "samples":
            return pd.Series([np.frombuffer(x, _SAMPLE) for x in values], dtype=object)
        if name == "tags":
            return pd.Series([tuple(json.loads(x)) for x in values], dtype=object)
        if name == "measured_at":
            return pd.Series(values.astype("datetime64[us]")).dt.tz_localize("UTC")
        is_number = types[name] != columns.TEXT and name != "seed"
        return pd.Series(values.astype(float) if is_number else values, dtype=types[name])

    return pd.DataFrame({name: column(name, cells[:, k]) for k, name in enumerate(types)})
