"""`workbench doctor --self-test`, here on the CPU."""

import os
from pathlib import Path

import jax
import pytest

import workbench as wb
from workbench.cli import main

CRASHING = """
import os, sys
if "workbench.experiments.self_test" in sys.orig_argv:
    from workbench.compiler.backends.llvm.kernel import Generated
    real = Generated.__call__
    def faulty(kernel, *args):
        os.abort() if any(7 in x.shape for x in args) else None
        return [x + 1 for x in real(kernel, *args)]
    Generated.__call__ = faulty
"""


def test_it_writes_a_log_that_can_be_merged_and_reported(capsys):
    command = "doctor --self-test gompertz --members 9 --log own.sqlite --tag lab"
    assert main(command.split()) == 0
    assert f"2 of 2 agree with JAX on {jax.devices()[0].device_kind}" in capsys.readouterr().out
    assert main(["log", "own.sqlite", "--merge-into", "all.sqlite"]) == 0
    rows = wb.load_log("all.sqlite")
    assert list(rows.variant) == ["jit(grad)", "without kernels", "with kernels"] * 2
    assert list(rows.program.unique()) == ["gompertz", "gompertz_batch"]
    assert {*zip(rows.status, rows.origin, rows.tags, strict=True)} == {
        ("ok", "self-test", ("lab",))
    }
    assert main(["report", "--log", "all.sqlite", "--output", "report.md"]) == 0
    assert "in a batch of 9" in Path("report.md").read_text("utf-8")


def test_a_wrong_result_and_a_crash_are_logged_and_the_rest_still_runs(capsys, monkeypatch):
    Path("sitecustomize.py").write_text(CRASHING)
    monkeypatch.setenv(
        "PYTHONPATH", os.pathsep.join([os.getcwd(), os.environ.get("PYTHONPATH", "")])
    )
    assert main("doctor --self-test learner branches --members 7".split()) == 1
    rows = wb.load_log()
    assert list(rows.status[:4]) == ["ok", "ok", "differs", "crash"] and rows.device.notna().all()
    assert set(rows.status[rows.program == "branches"]) == {"ok"}
    assert "learner, with kernels: " in capsys.readouterr().out
    for name in ("report.md", "report.html", "report.py"):
        assert main(["report", "--output", name]) == 0
    assert "crash" in Path("report.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("garch_", "Did you mean garch?"),
        ("--members -1", "must not be negative"),
        ("--log no/such.sqlite", "cannot write"),
        ("--device tpu:9", "there is no device"),
    ],
)
def test_a_wrong_request_is_refused_before_any_work(capsys, words, cause):
    assert main(["doctor", "--self-test", *words.split()]) == 2
    assert cause in capsys.readouterr().err
