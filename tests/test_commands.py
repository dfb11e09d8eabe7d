"""`compare`, and the `workbench` command."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing

import jax.numpy as jnp
import numpy as np
import pytest

import workbench as wb
from workbench.cli import main
from workbench.experiments.timing import paired_ratio, relative_error

USERS_FILE = """
import jax.numpy as jnp
from jax import lax

def decay(k, x, steps):
    return jnp.sum(lax.fori_loop(0, steps, lambda _, x: x - k * x, x))

def bare(x):
    return x

def decay_args():
    return 0.01, jnp.ones(3), 5000

if __name__ == "__main__":
    raise SystemExit("not to be run")
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    path = tmp_path / "model.py"
    path.write_text(USERS_FILE)
    return path


def test_compare_gives_a_row_for_each_variant_and_logs_them(tmp_path):
    log = tmp_path / "log.sqlite"
    table = wb.compare(lambda x, n: jnp.sum(jnp.sin(x) ** n), np.ones(9), 3, log=log)
    assert list(table.variant) == ["jit(grad)", "coarsened"]
    assert table.speedup[0] == 1
    assert ((table.speedup_low <= table.speedup) & (table.speedup <= table.speedup_high)).all()
    assert table.error.max() < 1e-14
    with closing(sqlite3.connect(log)) as connection:
        assert connection.execute("PRAGMA user_version").fetchall() == [(1,)]
        logged = connection.execute("SELECT variant, time_s FROM measurements").fetchall()
    assert logged == list(zip(table.variant, table.time_s, strict=True))


def test_a_file_that_is_no_log_is_left_alone(tmp_path):
    other = tmp_path / "notes.txt"
    other.write_text("not a database, but precious")
    with pytest.warns(RuntimeWarning, match="nothing was logged"):
        assert len(wb.compare(jnp.sin, 1.0, log=other)) == 2
    assert other.read_text() == "not a database, but precious"


def test_the_interval_is_that_of_the_sign_test():
    assert paired_ratio(np.arange(1.0, 16.0), np.ones(15)) == (8, 4, 12)


def test_the_error_is_infinite_for_a_nan_that_jax_does_not_have():
    assert relative_error([np.array([1.0, 2.2])], [np.array([1.0, 2.0])]) == pytest.approx(0.1)
    assert relative_error([np.nan], [1.0]) == np.inf
    assert relative_error([1.0], [np.nan]) == 0


def test_the_installed_command_explains_a_gallery_program():
    command = [sys.executable, "-m", "workbench", "explain", "bgd"]
    assert (
        "w closed by C6"
        in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    )


def test_compare_a_gallery_program(capsys):
    assert main(["compare", "bgd", "--size", "200"]) == 0
    header, baseline, coarsened = capsys.readouterr().out.splitlines()
    assert "speedup" in header
    assert (baseline.split()[0], coarsened.split()[0]) == ("jit(grad)", "coarsened")


def test_a_users_file_with_a_config(file, tmp_path, capsys):
    assert main(["compare", f"{file}:decay", "--argnums", "0", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[1]["error"] < 1e-10
    settings = tmp_path / "config.json"
    for close in (True, False):
        settings.write_text(wb.Config(decisions={"close": close}).to_json())
        assert main(["explain", f"{file}:decay", "--json", "--config", str(settings)]) == 0
        assert json.loads(capsys.readouterr().out)["loops"][0]["closed"] is close


def test_bench_measures_every_variant(capsys):
    assert main(["bench", "springs", "--size", "10", "--json"]) == 0
    out, progress = capsys.readouterr()
    (row,) = json.loads(out)
    assert (row["program"], row["size"]) == ("springs", "10")
    assert all(row[key] > 0 for key in ("eager_s", "jit_s", "without_phi", "with_phi", "compile_s"))
    assert row["error"] < 1e-12
    assert "geometric mean of 1" in progress


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("compare bdg", "Did you mean bgd?"),
        ("compare bgd --size huge", "it has: 200, 1000, 2000, large"),
        ("explain bgd --size 200 --argnums 7", "there is no argument 7"),
        ("explain bgd --config missing.json", "cannot read missing.json"),
        ("explain bgd --config {file}", "not valid JSON"),
        ("compare missing.py:f", "there is no file missing.py"),
        ("compare {file}", "name a function in the file"),
        ("compare {file}:loss", "defines no function 'loss'"),
        ("compare {file}:bare", "define bare_args or example_args"),
        ("bench --size huge", "none of these programs"),
    ],
)
def test_misuse_gets_a_message(arguments, message, file, capsys):
    assert main([word.format(file=file) for word in arguments.split()]) == 2
    assert message in capsys.readouterr().err
