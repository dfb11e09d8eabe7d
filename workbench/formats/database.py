"""Opening the workbench's SQLite files, and telling them from any other."""

import os
import sqlite3
from collections.abc import Sequence
from pathlib import Path, PurePath
from urllib.parse import quote

FilePath = str | os.PathLike[str]

#: What SQLite's `application_id` says of each kind of file.
_KINDS = {"log": 0x7068694C, "store": 0x70686953}
_WAIT_SECONDS = 60
_TRUNCATED = "it is corrupt: its end is missing, as when a copy is cut short"


def address_of(path: PurePath) -> str:
    """SQLite takes no host in a URI, so the server of a UNC path stays part of the path."""
    return f"file:///{quote(os.fsencode(path.as_posix().removeprefix('/')), '/:')}"


def opened(
    path: FilePath, kind: str, version: int, schema: Sequence[str] = ()
) -> sqlite3.Connection:
    """A file of ours of this kind and version. Any other is left untouched.

    With a `schema`, a missing or empty file is made into one.
    """
    # SQLite takes a file of one byte for an empty one, and would write over it.
    if _size_of(path) == 1:
        raise sqlite3.DatabaseError(_TRUNCATED)
    address = f"{address_of(Path(path).absolute())}?mode={'rwc' if schema else 'rw'}"
    connection = sqlite3.connect(address, timeout=_WAIT_SECONDS, uri=True)
    try:
        # One transaction, since another process may be making the file at this moment.
        with connection:
            connection.execute("BEGIN IMMEDIATE" if schema else "BEGIN")
            _check_whole(connection, path)
            if _is_empty(connection) and schema:
                marks = (
                    f"PRAGMA application_id = {_KINDS[kind]}",
                    f"PRAGMA user_version = {version}",
                )
                for statement in (*marks, *schema):
                    connection.execute(statement)
            _check(connection, kind, version)
    except sqlite3.Error as error:
        connection.close()
        raise sqlite3.DatabaseError(cause_of(error)) from None
    return connection


def cause_of(error: sqlite3.Error) -> str:
    causes = {
        "SQLITE_NOTADB": "it is not an SQLite file, or its start is corrupt",
        "SQLITE_CORRUPT": "it is corrupt",
        "SQLITE_CANTOPEN": "it cannot be opened: is its folder there, and may you write in it?",
    }
    return causes.get(getattr(error, "sqlite_errorname", ""), str(error))


def check_sound(connection: sqlite3.Connection) -> None:
    """SQLite would otherwise write to a damaged file, as long as it does not meet the damage."""
    if connection.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
        raise sqlite3.DatabaseError("it is corrupt")


def _size_of(path: FilePath) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0


def _check_whole(connection: sqlite3.Connection, path: FilePath) -> None:
    """SQLite misses a whole page, but fills the end of the last one with zeros and reads on."""
    # The first read takes the lock, and rolls back what a killed writer left.
    _pragma(connection, "page_count")
    if (size := _size_of(path)) > 1 and size % _pragma(connection, "page_size"):
        raise sqlite3.DatabaseError(_TRUNCATED)


def _pragma(connection: sqlite3.Connection, name: str) -> int:
    return int(connection.execute(f"PRAGMA {name}").fetchone()[0])


def _is_empty(connection: sqlite3.Connection) -> bool:
    is_marked = _pragma(connection, "application_id") or _pragma(connection, "user_version")
    return not is_marked and not connection.execute("SELECT 1 FROM sqlite_master").fetchone()


def _check(connection: sqlite3.Connection, kind: str, version: int) -> None:
    if _pragma(connection, "application_id") != _KINDS[kind]:
        what = "empty" if _is_empty(connection) else "an SQLite file of another kind"
        raise sqlite3.DatabaseError(f"it is not a workbench {kind}, but {what}")
    if (found := _pragma(connection, "user_version")) != version:
        raise sqlite3.DatabaseError(
            f"it has format version {found}, and this release reads {version}"
            + ". It is from a newer release: upgrade phi-workbench" * (found > version)
        )
