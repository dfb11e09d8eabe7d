"""The `workbench` command."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import pandas as pd
import pytest
from support import FIXTURES

import workbench as wb
from workbench.cli import main
from workbench.diagnostics.tables import times
from workbench.experiments.paper import SPEEDUPS
from workbench.gallery import EXAMPLES

STORED = FIXTURES / "1" / "log.sqlite"

USERS_FILE = """
import jax.numpy as jnp
from jax import lax

def decay(k, x, steps):
    return jnp.sum(lax.fori_loop(0, steps, lambda _, x: x - k * x, x))

def bare(x):
    return x

def decay_args(size=3):
    return 0.01, jnp.ones(size), 5000

def closed(k, x, steps):
    return jnp.sum(x) * (1 - k) ** steps

def mistaken(k, x, steps):
    return jnp.sum(x) * (1 - k) ** (steps - 1)

closed_args = (0.01, jnp.ones(3), 5)

if __name__ == "__main__":
    raise SystemExit("not to be run")
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    path = tmp_path / "model.py"
    path.write_text(USERS_FILE)
    return path


def test_the_installed_command_explains_a_gallery_program():
    command = [sys.executable, "-m", "workbench", "explain", "bgd"]
    assert (
        "w closed by C6"
        in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    )


def test_compare_a_gallery_program(capsys):
    assert main(["compare", "bgd", "--size", "200"]) == 0
    out, progress = capsys.readouterr()
    header, baseline, coarsened = out.splitlines()[:3]
    assert "compiling coarsened" in progress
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


def test_a_row_of_a_file_is_found_in_the_log_and_run_again(file, capsys):
    rivals = ["--rival", f"{file}:closed", "--rival", f"{file}:mistaken"]
    with pytest.warns(RuntimeWarning, match="mistaken: it differs"):
        assert main(["compare", f"{file}:decay", "--size", "2", "4", "--tag", "v1", *rivals]) == 1
    assert main(["compare", f"{file}:closed", "--no-log"]) == 0
    capsys.readouterr()
    assert main(["log", "--tag", "v1", "--last", "1", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [row["status"] for row in rows] == ["ok", "ok", "ok", "differs"]
    assert (rows[1]["size"], rows[1]["shapes"]) == ("4", "[[], [4]]")
    assert main(["rerun", rows[1]["id"][:8], f"{file}:decay", "--format", "markdown"]) == 0
    assert "| coarsened |" in capsys.readouterr().out
    log = wb.load_log()
    assert len(log) == 10
    assert (log.origin[9], log.fingerprint[9]) == ("rerun", rows[1]["fingerprint"])


def test_logs_are_listed_merged_exported_and_reported(capsys):
    assert main(["log", "--merge-into", "all.sqlite", str(STORED), str(STORED)]) == 0
    count = len(wb.load_log(STORED))
    assert f"added {count} rows" in capsys.readouterr().out
    assert main(["log", "all.sqlite", "--only", "garch"]) == 0
    assert "jit(grad)" in capsys.readouterr().out
    assert main(["log", "all.sqlite", "--export", "all.csv"]) == 0
    assert len(pd.read_csv("all.csv")) == count
    assert main(["report", "--log", "all.sqlite", "--title", "Ours"]) == 0
    assert main(["report", "--log", "all.sqlite", "--only", "none"]) == 2
    assert "<h1>Ours</h1>" in Path("report.html").read_text("utf-8")


def test_bench_puts_the_papers_figures_beside_ours(capsys):
    assert main(["bench", "springs", "--size", "10", "--paper", "--report", "paper.html"]) == 0
    out, progress = capsys.readouterr()
    assert "1 of 1: springs 10" in progress
    assert "geometric mean of 1" in out
    rows = wb.load_log()
    assert list(rows.variant) == ["jit(grad)", "without phi", "coarsened", "grad, no jit"]
    assert (rows.time_s > 0).all() and rows.error.max() < 1e-12
    for text in (out, Path("paper.html").read_text("utf-8")):
        assert "6.62x" in text and times(rows.speedup[2]) in text
        assert "The baselines differ" in text


def test_the_paper_has_18_configurations_and_the_gallery_has_each():
    assert sum(size in EXAMPLES[name].sizes for name, size in SPEEDUPS) == 18


def test_lab_copies_the_notebooks_and_keeps_the_users_edits():
    assert main(["lab", "mine", "--copy-only"]) == 0
    Path("mine/notebooks/tour.ipynb").write_text("edited")
    Path("mine/data/co2.csv").unlink()
    assert main(["lab", "mine", "--copy-only"]) == 0
    assert Path("mine/notebooks/tour.ipynb").read_text() == "edited"
    assert Path("mine/data/co2.csv").read_text().startswith("date,co2")


def test_a_fault_in_the_users_program_shows_its_own_lines(capsys):
    Path("bad.py").write_text("def f(x):\n    return x.nothing\nf_args = (1.0,)\n")
    assert main(["compare", "bad.py:f"]) == 1
    shown = capsys.readouterr().err
    assert "return x.nothing" in shown and "transforms.py" not in shown


def test_doctor(capsys):
    assert main(["doctor", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["versions"]["jax"] == jax.__version__
    assert "cpu" in found["devices"]
    assert found["target"]["launch"] > 0
    assert found["target"]["keeps_barriers"] in (True, False)
    assert any(found["xla_options"].values())
    assert found["extension"]["state"] == "enabled"


@pytest.mark.parametrize("name", "explain compare tune bench report log rerun doctor lab".split())
def test_every_command_has_help_and_json(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert "--json" in capsys.readouterr().out


def test_a_config_from_another_editor(file, capsys):
    text = '\ufeff{\r\n "version": 1,\r\n "segment_limt": 8\r\n}\r\n'
    Path("c.json").write_bytes(text.encode())
    assert main(["explain", f"{file}:closed", "--config", "c.json"]) == 2
    assert "did you mean 'segment_limit'" in capsys.readouterr().err
    Path("c.json").write_bytes(text.replace("limt", "limit").encode())
    assert main(["explain", f"{file}:closed", "--config", "c.json", "--output", "t.phitrace"]) == 0
    assert json.loads(Path("t.phitrace").read_text())["config"]["segment_limit"] == 8


def test_the_commands_run_on_a_host_with_no_notebook_or_plotting_package():
    script = """
import runpy, sys
absent = "IPython anywidget ipywidgets jinja2 jupyterlab latex2mathml plotly"
sys.modules.update(dict.fromkeys(absent.split()))
from workbench.cli import main
for command in ("bench --no-eager", "explain", "profile", "find-nan"):
    assert main(f"{command} hmc --size 100x1".split()) == 0
sys.argv[1:] = ["log"]
runpy.run_module("workbench", run_name="__main__")
"""
    subprocess.run([sys.executable, "-c", script], check=True)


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
        ("compare {file}:closed --size 3", "make it a function of the size"),
        ("compare bgd --device tpu:7", "this machine has: cpu"),
        ("report", "there is no log"),
        ("report bgd --output report.pdf", "must end in .html"),
        ("bench --report missing/report.html", "a folder that exists"),
        ("report --size 3", "need a PROGRAM"),
        ("log", "there is no log"),
        ("log {file}", "not an SQLite file"),
        ("bench --size huge", "none of these programs"),
    ],
)
def test_misuse_gets_a_message(arguments, message, file, capsys):
    assert main([word.format(file=file) for word in arguments.split()]) == 2
    assert message in capsys.readouterr().err
