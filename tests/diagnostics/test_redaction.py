"""Nothing that is made to be stored or sent holds the user's data, unless they ask for that."""

import html
import json
import re
import runpy
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from IPython.core.formatters import DisplayFormatter
from jax import lax
from support import FIXTURES, assert_close

import workbench as wb
from workbench.cli import main
from workbench.diagnostics.explanation import MIME_TYPE
from workbench.diagnostics.tables import records
from workbench.diagnostics.trace.redaction import error_without_data
from workbench.experiments import redaction, runs
from workbench.formats.trace import packed, unpacked

#: Every planted number starts with these digits, wherever its point is.
PLANTED = re.compile(r"(?<![\w.])(?:0\.0*)?7\.?3\.?1\.?9")
NUMBER = re.compile(r"\[[^][]*\]|(?<![a-z\d])\d[\d.]*")


def planted(*shape):
    return 7319.0 + np.arange(np.prod(shape)).reshape(shape) / np.prod(shape)


def text_of(rows):
    """All that they say, but for what is random: times and ids."""
    words = rows.select_dtypes("string").drop(columns=["id", "run", "trace"])
    traces = [json.dumps(unpacked(x), ensure_ascii=False) for x in rows.trace.dropna()]
    return "\n".join([words.to_csv(), *traces])


def words_in(data):
    if isinstance(data, dict | list):
        return "\n".join(map(words_in, data.values() if isinstance(data, dict) else data))
    return data if isinstance(data, str) else ""


def reported(rows, suffix, **options):
    page = wb.report(rows, f"report.{suffix}", **options).read_text("utf-8")
    page = re.sub(r"<script>.*?</script>", "", page, flags=re.S)
    return html.unescape(page)


def arguments(data):
    def f(p, small, large, scalar, count, nested):
        return jnp.sum((p - small) ** 2) * scalar + jnp.mean(p * large) * count + p * nested["a"][1]

    nested = {"a": (np.float32(data[0]), np.float64(data[1])), "b": [int(data[0])] * 2}
    return f, (0.25, jnp.asarray(data[:3]), data, float(data[5]), int(data[7]), nested)


def closed_over(data):
    few, some, scale, whole = data[:3], jnp.asarray(data[:40]), float(data[9]), int(data[1])

    def f(p, xs, offset=scale):
        last = lax.scan(lambda s, x: (jnp.tanh(s * p + x * few[1]), None), 0.0, xs)[0]
        return last / scale + jnp.sum(jnp.exp(p / few)) + jnp.sum(p * some) * whole + offset * p

    return f, (0.25, jnp.ones(50))


def bound(data):
    def f(p, x, y, noise):
        return jnp.sum((x @ p - y) ** 2) / noise**2

    x = np.stack([np.sin(data * 1e3), np.cos(data * 1e3)], 1) * data[0]
    return wb.bind(f, x=x, y=data, noise=float(data[3])), (jnp.ones(2),)


def closed_form(data):
    rate, start = float(data[0]) / 1e4, float(data[1])
    return (lambda p: lax.fori_loop(0, 900, lambda _, s: rate * s + p, start)), (0.25,)


def labels(data):
    flags, classes = np.sin(data[:5] * 1e3) > 0, np.argsort(np.sin(data[:6] * 1e3))

    def f(p):
        return jnp.sum(jnp.where(flags, p[:5] ** 2, 0)) + jnp.sum(jnp.sin(p) * classes)

    return f, (jnp.ones(6),)


def inside_a_rule(data):
    weights = jnp.asarray(data[:4])
    g = jax.custom_jvp(jnp.sin)
    g.defjvps(lambda t, _, x: t * weights)
    return (lambda p: jnp.sum(jnp.sort(g(p)))), (jnp.ones(4),)


def other_types(data):
    halves, waves = jnp.asarray(data[:3], jnp.float16), data[:3] * (1 + 1j)
    return (lambda p: jnp.sum(jnp.abs(p * waves)) + jnp.sum(p * halves)), (jnp.ones(3),)


def an_index(data):
    return (lambda p, k: jnp.sin(p[k]) * p[k + 1]), (jnp.ones(9000), int(data[0]))


PROGRAMS = [
    *(arguments, closed_over, bound, closed_form),
    *(labels, inside_a_rule, other_types, an_index),
]


@pytest.mark.parametrize("make", PROGRAMS)
def test_a_trace_has_the_same_numbers_for_other_data(make):
    """This also finds what is computed from the data, whose digits no search could know."""

    def saved(data):
        jax.clear_caches()
        f, args = make(data)
        explanation = wb.explain(f, *args, config=wb.Config(decisions={"kernel": False}))
        explanation.save("saved.phitrace")
        shown = DisplayFormatter().format(explanation)[0]
        assert len(shown) == 3
        traces = Path("saved.phitrace").read_text(), shown.pop(MIME_TYPE)
        return [*map(words_in, (*map(json.loads, traces), explanation.trace)), *shown.values()]

    for first, second in zip(saved(planted(2000)), saved(planted(2000) * 1.0371), strict=True):
        # Where a line of code is broken depends on how long its constants are.
        assert set(NUMBER.findall(first)) == set(NUMBER.findall(second))


@pytest.mark.parametrize("make", PROGRAMS)
@pytest.mark.sweep
def test_no_row_report_or_export_has_a_planted_number(make):
    f, args = make(planted(2000))
    rows = wb.compare(f, *args)
    wb.export_log(rows, "log.parquet")
    texts = [text_of(x) for x in (rows, wb.load_log(), pd.read_parquet("log.parquet"))]
    for text in (*texts, *(reported(rows, suffix) for suffix in ("html", "md", "tex", "py"))):
        assert not PLANTED.search(text)
    if make not in (labels, inside_a_rule):
        assert PLANTED.search(reported(rows, "html", include_data=True))


@pytest.mark.parametrize("make", [x for x in PROGRAMS if x is not inside_a_rule])
def test_the_script_runs_on_stand_ins_and_says_so(make):
    f, args = make(planted(2000))
    first = wb.compare(f, *args, log=None)
    assert "It runs on stand-in data" in reported(first, "py")
    runpy.run_path("report.py")
    second = wb.load_log()
    assert all("stand-in data" in tags for tags in second.tags)
    assert list(second.status) == ["ok", "ok"]
    pd.testing.assert_frame_equal(second[["shapes", "dtypes"]], first[["shapes", "dtypes"]])


def test_the_script_keeps_sizes_and_options_but_no_other_text():
    def f(p, steps, mode, kind, record):
        p = jnp.pad(p, 1, mode) if kind == "padded" else p
        return jnp.sum(lax.fori_loop(0, steps, lambda _, x: jnp.sin(x) * record["rate"], p))

    record = {"rate": 0.7319, "who": "Ada Lovelace", "grades": [3, 5, 11]}
    rows = wb.compare(f, jnp.ones(3), 731, "edge", "padded", record)
    script = reported(rows, "py")
    assert "731, 'edge', 'padded'" in script
    assert "Lovelace" not in text_of(rows) + script and "11]" not in script


def test_numbers_typed_in_the_function_stay_and_those_around_it_do_not():
    salaries = jnp.array([73190.0, 73191.5])

    def f(p, y):
        return jnp.sum(jnp.sin(p * 0.4242) * salaries * jnp.array([1.25, 3.75])) * y

    text = text_of(wb.compare(f, 1.0, 7319.25))
    assert not PLANTED.search(text)
    code = wb.explain(f, 1.0, 7319.25).trace["code"]
    assert "0.4242" in code and "[1.25, 3.75]" in code
    text = text_of(wb.compare(lambda p, y: p * y * 0.4242, 1.0, 7319.25))
    assert "p * y * 0.4242, …, …)" in text and not PLANTED.search(text)


def test_a_function_with_no_data_hides_nothing():
    def f(p):
        return jnp.sin(3.5 * (p**7 * 1.5))

    ours, whole = wb.explain(f, 1.0).trace, wb.explain(f, 1.0, include_data=True).trace
    assert all(ours[key] == whole[key] for key in ("stages", "rewrites", "code", "notes"))


def test_the_user_who_has_the_data_keeps_the_code():
    f, args = closed_over(planted(2000))
    explanation = wb.explain(f, *args)
    assert "…" in explanation.trace["code"] and "include_data" in explanation.trace["notes"][-1]
    for code, scope in ((explanation.code, explanation.namespace), (explanation.to_module(), {})):
        exec(code, scope := dict(scope))
        assert_close(scope["value_and_grad"](*args), jax.value_and_grad(f)(*args))
    opted = wb.explain(f, *args, include_data=True)
    for text in (str(explanation), explanation.ir, explanation.to_json(include_data=True)):
        assert PLANTED.search(text)
    assert PLANTED.search(opted.to_json()) and not PLANTED.search(opted.to_json(include_data=False))


def test_an_error_is_shown_whole_and_logged_without_its_numbers():
    data = planted(3)

    def rival(p, y):
        raise ValueError(f"{data} is over {data[0]:.3e}")

    with pytest.warns(RuntimeWarning, match=PLANTED):
        rows = wb.compare(jnp.multiply, 1.0, 2.0, rivals={"theirs": rival})
    assert rows.message.iloc[-1] == "ValueError: … is over …"
    assert not PLANTED.search(text_of(wb.load_log()))
    assert error_without_data("shape (5, 73), not [[1, 0],\n [0", [5]) == "shape (5, …), not …"


def test_a_failure_to_trace_is_stored_without_its_numbers():
    def f(p, y):
        if isinstance(y, jax.core.Tracer):
            raise KeyError(planted(1)[0])
        return p * y

    with pytest.warns(wb.CoarseningWarning, match=PLANTED):
        explanation = wb.explain(f, 1.0, jnp.ones(()))
    assert "KeyError" in explanation.to_json() and not PLANTED.search(explanation.to_json())


@pytest.fixture
def earlier(monkeypatch):
    """A log as earlier releases wrote it: with data, and with nothing that says so."""

    data = planted(2)

    def rival(*_):
        raise ValueError(data)

    f, args = arguments(planted(2000))
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning):
        patch.setattr(runs, "packed", lambda x: packed({k: x[k] for k in x if k != "has_data"}))
        wb.compare(f, *args, rivals={"theirs": rival}, log="old.sqlite", include_data=True)
    return wb.load_log("old.sqlite")


def test_what_is_made_from_an_earlier_log_has_no_data(earlier, capsys):
    assert PLANTED.search(text_of(earlier))
    assert main(["log", "old.sqlite", "--json"]) == 0
    assert not PLANTED.search(str([x["message"] for x in json.loads(capsys.readouterr().out)]))
    for include_data in (False, True):
        options = {"include_data": include_data}
        wb.export_log(earlier, "log.parquet", **options)
        wb.export_log(earlier[["message"]], "log.csv", **options)
        wb.merge_logs("old.sqlite", merged := f"{include_data}.sqlite", **options)
        texts = [text_of(pd.read_parquet("log.parquet")), text_of(wb.load_log(merged))]
        texts += [Path("log.csv").read_text("utf-8")]
        texts += [reported(earlier, x, **options) for x in ("html", "md", "tex", "py")]
        assert [bool(PLANTED.search(text)) for text in texts] == [include_data] * len(texts)


def test_the_first_releases_rows_are_reported_with_their_programs():
    rows = wb.load_log(FIXTURES / "1" / "log.sqlite")
    for row in records(redaction.for_sharing(rows, include_data=False).dropna(subset="trace")):
        assert unpacked(row["trace"])["has_data"] is False
    assert "value_and_grad" in reported(rows, "html")


def test_a_report_says_when_there_are_no_data_to_include(monkeypatch):
    rows = wb.compare(jnp.multiply, 1.0, 7319.5)
    monkeypatch.setattr(redaction, "_withheld", {})
    with pytest.warns(RuntimeWarning, match="logged without their data"):
        assert not PLANTED.search(reported(rows, "py", include_data=True))


@pytest.mark.parametrize("include_data", [False, True])
@pytest.mark.sweep
def test_a_search_an_ablation_and_the_widget(include_data):
    f, args = closed_form(planted(2))
    options = {"include_data": include_data}
    tuned = wb.tune(f, *args, argnums=0, max_trials=1, progress=False, **options)
    ablated = wb.ablate([(f, args)], passes=["close"], **options)
    bench = wb.Workbench(f, *args, log="widget.sqlite", **options)
    bench.measure()
    bench.wait()
    state = bench._page.get_state(["trace", "python", "failure"])
    bench.close()
    texts = [*map(text_of, (tuned.rows, ablated, wb.load_log("widget.sqlite"))), json.dumps(state)]
    assert [bool(PLANTED.search(text)) for text in texts] == [include_data] * len(texts)


@pytest.fixture
def file(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("model.py").write_text(
        "open('was-run', 'w').close()\n"
        "SCALE = 7319.5\n\n\n"
        "def f(p, y):\n    return p * y * SCALE\n\n\n"
        "f_args = 1.0, 7319.25\n"
    )


@pytest.mark.parametrize("flags", [[], ["--include-data"]])
def test_the_commands(file, flags, capsys):
    assert main(["explain", "model.py:f", "--output", "f.phitrace", "--json", *flags]) == 0
    texts = [capsys.readouterr().out, Path("f.phitrace").read_text()]
    assert main(["report", "model.py:f", "--output", "now.py", *flags]) == 0
    assert main(["rerun", wb.load_log().id.iloc[-1], "model.py:f", *flags]) == 0
    assert main(["log", "--export", "log.parquet", *flags]) == 0
    texts += [Path("now.py").read_text("utf-8"), text_of(pd.read_parquet("log.parquet")[-1:])]
    assert [bool(PLANTED.search(text)) for text in texts] == [bool(flags)] * len(texts)


def altered(**columns):
    with closing(sqlite3.connect("workbench-log.sqlite")) as log, log:
        for name, value in columns.items():
            log.execute(f"UPDATE runs SET {name} = ?", [value])
    return wb.load_log()


def test_a_file_that_only_the_log_names_is_not_run(file, capsys):
    wb.compare(jnp.multiply, 1.0, 2.0)
    row = altered(target="model.py:f", command="workbench compare model.py:f").iloc[-1]
    assert main(["rerun", row.id]) == 2
    assert "'model.py:f'" in capsys.readouterr().err
    with pytest.raises(TypeError, match="not from the gallery"):
        wb.rerun(row)
    assert main(["report"]) == main(["log"]) == 0
    assert not Path("was-run").exists()


@pytest.mark.parametrize(
    "column", "program size options command device strategy schedule target argnums".split()
)
def test_text_from_a_log_stays_text_in_the_script(column, monkeypatch):
    wb.compare(jnp.multiply, 1.0, 2.0)
    rows = altered(strategy="random", schedule="joint", seed=0)
    for name in ("tune", "compare"):
        monkeypatch.setattr(wb, name, lambda *_, **__: rows)
    call = "open('was-run', 'w').close()"
    forms = ("{}", "budget_s={}", "config=wb.Config(strict={})", "a=1); {}; f(", "'\n{}\n#", "\r{}")
    for text in (form.format(call) for form in forms):
        reported(altered(**{column: json.dumps(text) if column == "argnums" else text}), "py")
        runpy.run_path("report.py")
        assert not Path("was-run").exists()


def test_a_searchs_options_are_in_the_script():
    wb.compare(jnp.multiply, 1.0, 2.0)
    options = "budget_s=5, enqueue=[{'close': False}], config=wb.Config(segment_limit=9)"
    assert f", {options})" in reported(altered(strategy="random", options=options), "py")
