"""Appending measurements to an SQLite file."""

import os
import sqlite3
import warnings
from contextlib import closing
from datetime import UTC, datetime

import jax
import pandas as pd

FORMAT_VERSION = 1

LogPath = str | os.PathLike[str]

#: What SQLite's `application_id` says of each kind of file.
_KINDS = {"log": 0x7068694C, "store": 0x70686953}


def opened(path: LogPath, kind: str, version: int) -> sqlite3.Connection:
    """A new file, or one of ours of this kind and version. Any other is left untouched."""
    connection = sqlite3.connect(path, timeout=30)
    try:
        found = [
            connection.execute(f"PRAGMA {x}").fetchone()[0]
            for x in ("application_id", "user_version")
        ]
        if found != [_KINDS[kind], version]:
            if found[0] == _KINDS[kind]:
                raise sqlite3.DatabaseError(
                    f"it has format version {found[1]}, and this release reads {version}"
                )
            if any(found) or connection.execute("SELECT 1 FROM sqlite_master").fetchone():
                raise sqlite3.DatabaseError(f"it is not a workbench {kind}")
            connection.executescript(
                f"BEGIN; PRAGMA application_id = {_KINDS[kind]}; "
                f"PRAGMA user_version = {version}; COMMIT"
            )
    except sqlite3.Error:
        connection.close()
        raise
    return connection


def append(path: LogPath, table: str, rows: pd.DataFrame, program: str) -> bool:
    """Whether it worked. A log that cannot be written is no reason to lose the measurement."""
    rows = rows.assign(
        program=program,
        device=jax.devices()[0].device_kind,
        jax=jax.__version__,
        measured_at=datetime.now(UTC).isoformat(),
    )
    try:
        with closing(opened(path, "log", FORMAT_VERSION)) as connection:
            rows.to_sql(table, connection, if_exists="append", index=False)
    except (sqlite3.Error, pd.errors.DatabaseError) as error:
        warnings.warn(f"nothing was logged to {path}: {error}", RuntimeWarning, stacklevel=3)
        return False
    return True
