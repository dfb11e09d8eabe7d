"""Regressions in a log, from times that the tests make up."""

import json

import numpy as np
import pandas as pd
import pytest
from support import FIXTURES

import workbench as wb
from workbench.cli import main
from workbench.diagnostics.tables import records
from workbench.experiments import compare as comparing
from workbench.experiments.history import against
from workbench.experiments.log import Writer

STORED = wb.load_log(FIXTURES / "1" / "log.sqlite")
ROW = STORED[STORED.variant == "coarsened"][:1]


def log_of(*runs):
    """Each run is a time in milliseconds, and the columns that differ."""
    rows = []
    for k, (ms, own) in enumerate(runs):
        own = {"run": str(k), "id": str(k), "time_s": ms / 1e3, "call_cost_s": 1e-5, **own}
        row = ROW.assign(measured_at=ROW.measured_at + pd.Timedelta(days=k), **own)
        rows.append(row.assign(samples=[np.linspace(0.97, 1.03, 15) * ms / 1e3]).astype(ROW.dtypes))
    return pd.concat(rows)


EDITED, NEWER = {"fingerprint": "program-2", "digest": "2"}, {"jax": "9.0", "fingerprint": "other"}


def test_an_edit_and_a_release_are_told_apart_and_marked_in_the_plot():
    found = wb.history(log_of((1, {}), (1.05, {}), (3, EDITED), (1, {}), (2, NEWER)))
    assert list(found.regressions.id) == ["2", "4"]
    assert list(found.regressions.slowdown) == pytest.approx([3 / 1.025, 2])
    assert list(found.regressions.changed) == [
        "an edit of the function",
        f"JAX {ROW.jax.item()} to 9.0",
    ]
    (line,) = found.figure.data
    assert line.marker.symbol == ("circle", "circle", "x", "circle", "x") and "2.00x" in repr(found)


@pytest.mark.parametrize(
    "runs",
    [
        [(1, {}), (1.2, EDITED)],
        [(1, {}), (3, {})],
        [(1, {}), (2, {}), (2, {}), (2.2, EDITED)],
        [(1, {}), (3, EDITED), (1.1, EDITED)],
        [(0.004, {}), (0.01, EDITED)],
        [(1, {}), (9, EDITED | {"machine": "another"})],
        [(1, {}), (9, EDITED | {"shapes": "[[99]]"})],
        [(1, {}), (9, EDITED | {"status": "differs"})],
    ],
)
def test_noise_and_what_cannot_be_compared_are_no_regression(runs):
    found = wb.history(log_of(*runs))
    assert found.regressions.empty and "There is no regression" in repr(found)


def test_against_a_log_from_another_machine_it_is_the_speedups_that_count():
    rows = log_of((1, {"speedup": 10}), *((5, {"speedup": x, "machine": "slow"}) for x in (10, 4)))
    assert against(rows[:1], rows[1:2]).empty
    assert list(against(rows[:1], rows[2:]).slowdown) == pytest.approx([2.5])


def test_a_regression_that_was_logged_does_not_become_the_standard():
    rows = log_of((1, {}), (3, EDITED), (3, EDITED))
    assert len(against(rows[:2], rows[2:])) == 1


def test_the_commands(monkeypatch, capsys):
    def status(*times, size="small"):
        given = iter(times)

        def interleaved(calls):
            took = next(given)
            return {x: np.full(9, 1e-5 if "empty" in x else took) for x in calls}

        monkeypatch.setattr(comparing, "interleaved", interleaved)
        options = (
            "--log old.sqlite" if len(times) == 1 and not times[0] % 2 else "--against old.sqlite"
        )
        return main(f"compare gompertz --size {size} {options}".split())

    assert [status(2), status(2.1), status(5, 2.1), status(5, 5, 5)] == [0, 0, 0, 1]
    assert "2.50x" in capsys.readouterr().out
    assert status(1, size="large") == 2 and "has no measurement" in capsys.readouterr().err
    Writer("made.sqlite").append(records(log_of((1, {}), (3, NEWER))))
    assert main("history made.sqlite --json".split()) == 0
    assert [x["slowdown"] for x in json.loads(capsys.readouterr().out)] == pytest.approx([3])
