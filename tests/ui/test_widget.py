"""The widget's state, with no browser."""

import json
import re
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import workbench as wb
from workbench.api.subject import Subject
from workbench.compiler.rewrite import GROUPS
from workbench.diagnostics import explanation
from workbench.diagnostics.preview import Previewer
from workbench.experiments.runs import labelled
from workbench.gallery import EXAMPLES
from workbench.tuning.arguments import searched_by
from workbench.ui.choices import Choices
from workbench.ui.controls import controls
from workbench.ui.exporting import clean_html
from workbench.ui.gains import Gains


def test_a_choice_by_hand_overrules_the_tuner():
    tuned = Choices().with_tuned(
        wb.Config(segment_limit=8, decisions={"tile@a": 16}), Choices(), searched_by(GROUPS)
    )
    assert tuned.changed({"tile": 4}).config == wb.Config(segment_limit=8, decisions={"tile": 4})
    assert tuned.changed({"close": False}).changed({"close": None}) == tuned
    assert tuned.kept({"tile"}) == wb.Config(segment_limit=8)
    with pytest.raises(ValueError, match="takes one of"):
        tuned.changed({"tile": 3})


def test_what_is_made_automatic_during_a_search_stays_so():
    started = Choices({"close": False}, {"stable_form": False})
    assert Choices().with_tuned(started.config, started, {"close", "tile"}) == Choices()


def test_any_workbench_stops_a_search_and_what_was_tuned_before_is_kept():
    old = wb.Workbench(jnp.sin, 1.0)
    old._push(Choices(tuned={"segment_limit": 6}))
    old._page.options = old._page.options | {"budget": 900}
    old.tune()
    old.tune()
    new = wb.Workbench(jnp.sin, 1.0)
    with pytest.raises(RuntimeError, match="running already"):
        new.measure()
    new._received({"command": "stop"})
    for each in (old, new):
        each.wait()
    assert old.config.segment_limit == 6 and not new._page.running
    assert new._page.status == "" and new._page.measurements


def test_its_own_rows_are_listed_beside_a_corrupt_log():
    Path("log").write_text("precious" * 99)
    bench = wb.Workbench(jnp.sin, 1.0, log="log")
    with pytest.warns(RuntimeWarning, match="nothing more is logged"):
        bench.measure()
        bench.wait()
    answer = bench._experiments.answer({"about": "rows", "whole": False})
    assert answer["total"] == 2 and "not an SQLite file" in answer["problem"]


@pytest.mark.parametrize("name", ["bgd_python", "hmc", "kalman"])
def test_the_preview_is_the_code_that_runs(name):
    f, args = EXAMPLES[name].at(next(iter(EXAMPLES[name].sizes)))
    preview = Previewer(Subject(f, args, 0))
    late, early = (
        wb.Config(segment_limit=9, decisions={"mode": "tape"}),
        wb.Config(phi_calculus=False),
    )
    for config in (late, wb.Config(), early):
        first, whole = preview(config), wb.explain(f, *args, config=config, include_data=True).trace
        assert all(first[key] == whole[key] for key in ("code", "segments", "segmented"))
        # The whole trace goes on to the sweeps.
        assert first["stages"] == whole["stages"][: len(first["stages"])]
        assert all(x in whole[key] for key in ("rewrites", "decisions") for x in first[key])


def test_a_rewrite_that_has_no_estimate_is_listed_before_what_is_not_done():
    f, args = EXAMPLES["factors"].at("small")
    trace = wb.explain(f, *args).trace
    loop = controls(trace, Choices(), Gains())["groups"][0]
    assert "write_out_algebra" in [row["name"] for row in loop["rows"][:4]]


def test_its_python_makes_the_same_workbench():
    def cube(x):
        return x**3

    bench = wb.Workbench(cube, 2.0, config=wb.Config(segment_limit=9, decisions={"close": False}))
    *setup, last = bench.python.splitlines()
    exec("\n".join(setup), scope := {"wb": wb, "cube": cube, "args": (2.0,)})
    again = eval(last, scope)
    assert again.config == bench.config
    assert scope["value_and_grad"](2.0) == (8, 12)
    for each in (bench, again):
        each.wait()


def test_its_python_keeps_the_function_the_log_and_the_tags_when_names_are_bound_anew():
    cell = "bench = wb.Workbench(models['a'], x, log='own.sqlite', tags=['trial'])"
    Path("cell.py").write_text(cell)
    scope = {"wb": wb, "models": {"a": jnp.sin}, "x": 0.0}
    exec(compile(cell, str(Path("cell.py").absolute()), "exec"), scope)
    bench = scope["bench"]
    assert (
        "(models['a'], x, argnums=0, config=config, log='own.sqlite', tags=['trial'])"
        in bench.python
    )
    scope["models"]["a"], scope["x"] = jnp.cos, 1.0
    *setup, last = bench.python.splitlines()
    exec("\n".join(setup), scope)
    again = eval(last, scope)
    assert scope["value_and_grad"](0.0) == (0, 1) and again.args == (0.0,)
    for each in (bench, again):
        each.wait()


def test_a_config_that_was_tuned_earlier_is_offered_and_named_as_in_the_controls():
    def f(x):
        return jax.lax.fori_loop(0, 900, lambda _, y: 0.5 * y + x, x)

    config = wb.Config(decisions={f"close@{wb.explain(f, 1.0).trace['loops'][0]['site']}": False})
    with labelled(origin="confirmation"):
        wb.compare(f, 1.0, config={"tuned": config})
    bench = wb.Workbench(f, 1.0)
    bench.wait()
    assert bench.config == wb.Config() and "found a config" in bench._page.prompt["text"]
    bench._received({"command": "restore"})
    bench.wait()
    assert bench.config == config and not bench._page.prompt
    shown = bench._experiments.answer({"about": "rows", "whole": False})["rows"][-1]["cells"]
    assert shown["settings"][0] == f"close (loop on line {f.__code__.co_firstlineno + 1}): off"


def test_it_says_that_the_result_is_not_finite_before_it_knows_why():
    bench, seen = wb.Workbench(lambda x: jnp.sqrt(x - 1) * x, 1.0), []
    bench._page.observe(lambda change: seen.append(change.new), "findings")
    bench.wait()
    first = next(x for x in seen if "warning" in x)
    assert first["state"] == "waiting" and seen[-1]["nan"] and "warning" not in seen[-1]


def test_the_sanitised_export_keeps_paragraphs_and_tables_and_no_script():
    given = '<h2 onclick="a()">A</h2><p class="was-script">b<script>c()</script></p>'
    cleaned = clean_html(given + "<table><thead><tr><th>d</th></tr></thead></table>")
    assert re.findall(r"<(\w+)", cleaned) == ["h2", "p", "table", "tr", "td"]
    assert "onclick" not in cleaned


def test_with_no_log_it_keeps_its_own_rows_and_a_file_that_is_no_config_is_safe():
    bench = wb.Workbench(jnp.sin, 1.0, log=None)
    bench.measure()
    bench.wait()
    assert list(bench._experiments.rows().origin) == ["manual", "manual"]
    assert json.loads(bench._page.trace)["stages"][0]["lines"][0]["text"].endswith("f64):")
    (path := Path("config.json")).write_text('{"precious": 1}')
    bench._received({"command": "save"})
    assert "is not overwritten" in bench._page.failure["heading"]
    assert list(Path().iterdir()) == [path] and "precious" in path.read_text()


def test_an_interrupt_of_wait_stops_the_search():
    bench = wb.Workbench(jnp.sin, 1.0, log=None)
    bench._page.options = bench._page.options | {"budget": 900}
    bench.tune()
    with mock.patch("workbench.ui.workbench.wait_for", side_effect=[KeyboardInterrupt, None]):
        bench.wait()
    bench.wait()
    assert bench._page.status.startswith("Stopped.")


def test_a_function_with_effects_is_run_only_when_asked():
    calls = []
    bench = wb.Workbench(lambda x: (jax.debug.callback(calls.append, x), jnp.sin(x))[1], 1.0)
    bench.wait()
    assert not calls and "effects" in bench._page.findings["why"]
    bench._received({"command": "profile"})
    bench.wait()
    assert calls and bench._page.findings["verdict"].startswith("The gradient of f takes")


def test_a_large_program_says_what_its_trace_leaves_out(monkeypatch):
    monkeypatch.setattr(explanation, "_MOST_DETAILED", 1)
    trace = wb.explain(lambda x: jnp.sin(x) ** 3, 1.0).full_trace
    assert (trace["xla"], trace["limits"]) == (None, None)
    assert "leaves out XLA's code" in trace["notes"][-1]
