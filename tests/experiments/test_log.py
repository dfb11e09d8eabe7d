"""The log under stress, and the files that earlier releases stored."""

import csv
import json
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from support import FIXTURES

import workbench as wb
from workbench.diagnostics.tables import records
from workbench.diagnostics.trace import views
from workbench.experiments.columns import ADDED, COLUMNS, frame
from workbench.experiments.log import Writer
from workbench.formats.trace import unpacked
from workbench.tuning.space import Trial
from workbench.tuning.store import Store, StoreError

STORED = FIXTURES / "1" / "log.sqlite"

# One process pays for the imports, and forks the writers.
WRITERS = """
import os, signal, sqlite3, sys
from workbench.experiments.log import Writer
from workbench.experiments.runs import new_row

def write(name, count):
    writer = Writer("log.sqlite")
    for k in range(count):
        writer.append([new_row() | {"run": name, "trial": k, "tags": ()}])

def together():
    gate, opener = os.pipe()
    for number in range(8):
        if os.fork() == 0:
            os.close(opener)
            os.read(gate, 1)
            write(str(number), 25)
            os._exit(0)
    os.close(opener)
    sys.exit(any(os.wait()[1] for _ in range(8)))

def killed():
    write("whole", 5)
    def rows():
        # More than SQLite's cache holds, so that the file itself is half written.
        for _ in range(9):
            yield new_row() | {"run": "lost", "tags": (), "message": "x" * 2**20}
    class Dying(list):
        passes = 0
        def __iter__(self):
            self.passes += 1
            yield from rows()
            if self.passes == 2:
                os.kill(os.getpid(), signal.SIGKILL)
    Writer("log.sqlite").append(Dying())

globals()[sys.argv[1]]()
"""


def run_writers(name):
    return subprocess.run([sys.executable, "-W", "error::RuntimeWarning", "-c", WRITERS, name])


def test_eight_writers_at_once_lose_nothing():
    assert run_writers("together").returncode == 0
    trials = wb.load_log("log.sqlite").groupby("run").trial.agg(list)
    assert list(trials) == [list(range(25))] * 8


def test_a_killed_writer_loses_only_what_was_in_flight():
    assert run_writers("killed").returncode == -signal.SIGKILL
    assert Path("log.sqlite-journal").exists()
    assert list(wb.load_log("log.sqlite").run) == ["whole"] * 5


def altered(path, statement):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(statement)


def overwritten(path, start):
    data = path.read_bytes()
    path.write_bytes(data[:start] + b"\xff" * (len(data) - start))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_text("not a database, but precious" * 9), "not an SQLite file"),
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "corrupt"),
        (lambda path: overwritten(path, 16384), "corrupt"),
        (lambda path: altered(path, "PRAGMA user_version = 99"), "version 99.*newer release"),
        (lambda path: altered(path, "PRAGMA application_id = 0"), "of another kind"),
        (lambda path: shutil.copy(FIXTURES / "1" / "store.sqlite", path), "of another kind"),
    ],
)
def test_a_file_that_is_no_sound_log_is_named_and_left_untouched(spoil, cause):
    spoil(path := Path(shutil.copy(STORED, "odd ?#% name.sqlite")))
    before = path.read_bytes()
    for use in (wb.load_log, wb.merge_logs, lambda path: wb.merge_logs(STORED, path)):
        with pytest.raises(wb.LogError, match=cause):
            use(path)
    with pytest.warns(RuntimeWarning, match=cause):
        Writer(path).append(records(wb.load_log(STORED)))
    assert path.read_bytes() == before


def test_a_log_that_lacks_any_of_its_end_is_refused_and_left_untouched():
    rows = [row | {"trace": None} for row in records(wb.load_log(STORED))[:2]]
    Writer(path := Path("cut.sqlite")).append(rows)
    whole = path.read_bytes()
    for length in lengths_below(len(whole)):
        path.write_bytes(whole[:length])
        for use in (wb.load_log, wb.merge_logs, lambda path: wb.merge_logs([], path)):
            with pytest.raises(wb.LogError, match="corrupt"):
                use(path)
        with pytest.warns(RuntimeWarning, match="corrupt"):
            Writer(path).append(rows)
        assert path.read_bytes() == whole[:length]
    assert list(Path().iterdir()) == [path]


def test_a_store_that_lacks_any_of_its_end_is_refused_and_left_untouched():
    store = Store(path := Path(shutil.copy(FIXTURES / "1" / "store.sqlite", "cut.sqlite")))
    whole = path.read_bytes()
    for length in lengths_below(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(StoreError, match="corrupt"):
            Store(path)
        with pytest.warns(RuntimeWarning, match="corrupt"):
            store.save(Trial({"close": False}))
        assert path.read_bytes() == whole[:length]


def lengths_below(size):
    """Each within the header, each near the end of a page, and a sample of the others."""
    return [n for n in range(1, size) if n <= 110 or (n + 8) % 4096 <= 16 or n % 97 == 0]


def test_a_log_that_cannot_be_written_warns_and_the_result_is_returned():
    with pytest.warns(RuntimeWarning, match="is its folder there"):
        assert len(wb.compare(jnp.sin, 1.0, log="missing/log.sqlite")) == 2


def test_no_log_yet():
    assert wb.load_log().empty
    assert dict(wb.load_log().dtypes) == dict(wb.load_log(STORED).dtypes)
    with pytest.raises(wb.LogError, match="there is no log"):
        wb.load_log("other.sqlite")
    assert list(Path().iterdir()) == []


def test_logs_from_several_machines_merge_without_duplicates():
    rows = records(wb.load_log(STORED))
    Writer("a.sqlite").append(rows[:5])
    Writer("b.sqlite").append(rows[3:])
    assert wb.merge_logs(["a.sqlite", "b.sqlite"], include_data=True) == len(rows)
    assert wb.merge_logs("a.sqlite") == 0
    for merged in (wb.load_log(), wb.load_log(["b.sqlite", "a.sqlite"])):
        pd.testing.assert_frame_equal(merged, frame(rows))


def test_parquet_keeps_the_rows_whole():
    wb.export_log(rows := wb.load_log(STORED), "log.parquet", include_data=True)
    back = pd.read_parquet("log.parquet")
    pd.testing.assert_frame_equal(back.assign(tags=back.tags.map(tuple)), rows)


def test_in_csv_what_a_user_wrote_stays_text():
    names = ["=1+1", "-2", " @x", 'a,"b"\nc']
    rows = wb.load_log(STORED).head(4).assign(variant=pd.array(names), error=-1.0)
    wb.export_log(rows, "log.csv")
    with open("log.csv", newline="", encoding="utf-8") as file:
        back = list(csv.DictReader(file))
    assert [row["variant"] for row in back] == ["'=1+1", "'-2", "' @x", 'a,"b"\nc']
    assert back[0]["error"] == "-1.0"
    assert np.array_equal(json.loads(back[0]["samples"]), rows.samples[0])


@pytest.mark.parametrize("release", [x.parent.name for x in sorted(FIXTURES.glob("*/log.sqlite"))])
def test_what_a_release_stored_opens_whole(release):
    folder = FIXTURES / release
    log = wb.load_log(shutil.copy(folder / "log.sqlite", "log.sqlite"))
    assert list(log.columns) == list(COLUMNS)
    assert log.drop(columns=list(ADDED)).notna().any().all()
    assert all(wb.Config.from_row(row) for row in records(log.dropna(subset="config")))
    traces = [json.loads((folder / "bgd.phitrace").read_text()), *map(unpacked, log.trace.dropna())]
    assert all("IR\n==" in views.as_text(trace) for trace in traces)
    config = (folder / "config.json").read_text()
    assert json.loads(wb.Config.from_json(config).to_json()).items() >= json.loads(config).items()
    assert Store(shutil.copy(folder / "store.sqlite", "store.sqlite")).choices
    assert (wb.rerun(log[log.target == "garch"].iloc[1]).status == "ok").all()
