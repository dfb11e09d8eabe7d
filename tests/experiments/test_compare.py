"""`compare` and `rerun`. Nothing here asserts a time."""

import os
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from support import repeat

import workbench as wb
from workbench import devices
from workbench.api.subject import Subject
from workbench.diagnostics import timing
from workbench.diagnostics.agreement import relative_error
from workbench.diagnostics.timing import interleaved, paired_ratio
from workbench.experiments import compare as comparing
from workbench.formats.trace import unpacked


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(comparing, "interleaved", lambda calls: interleaved(calls, sample_s=1e-4))


def decay(k, x):
    return jnp.sum(repeat(300, lambda x: x - k * x, x) ** 2)


def test_the_rows_say_what_was_measured_and_land_in_the_log():
    config = wb.Config(segment_limit=50, decisions={"close": False, "vector_width": 128})
    table = wb.compare(decay, 0.01, np.ones(3), config=config, tags={"study": 2})
    pd.testing.assert_frame_equal(wb.load_log(), pd.DataFrame(table))
    theirs, ours = table.iloc[0], table.iloc[1]
    assert (theirs.variant, theirs.speedup, ours.baseline) == ("jit(grad)", 1, "jit(grad)")
    assert (ours.program, ours.shapes, ours.tags) == ("decay", "[[], [3]]", ("study=2",))
    assert (ours.coarsening, ours.layout, ours.codegen) == ("close=False", "", "vector_width=128")
    assert (ours.device, ours.jax) == (devices.backend(), jax.__version__)
    assert ours.time_s == np.median(ours.samples)
    assert ours.speedup == np.median(theirs.samples / ours.samples)
    assert ours.speedup_low <= ours.speedup <= ours.speedup_high
    assert ours.compile_s > 0 and ours.error < 1e-12 and ours.derivative_tree > 0
    assert unpacked(ours.trace)["code"] == wb.explain(decay, 0.01, np.ones(3), config=config).code
    assert wb.Config.from_row(ours) == config
    with pytest.raises(ValueError, match="has no config"):
        wb.Config.from_row(theirs)


def test_log_none_writes_nothing():
    wb.compare(jnp.sin, 1.0, log=None)
    assert os.listdir() == []


def test_several_configs_sizes_and_rivals():
    def by_hand(k, x):
        return np.sum(x**2) * (1 - k) ** 600, -600 * np.sum(np.asarray(x) ** 2) * (1 - k) ** 599

    rivals = {
        "closed": lambda k, x: jnp.sum(x**2) * (1 - k) ** 600,
        "numpy": by_hand,
        "off by one": lambda k, x: jnp.sum(x**2) * (1 - k) ** 599,
        "broken": lambda k, x: {}["key"],
        "misshapen": lambda k, x: x,
    }
    configs = {"loop": wb.Config(decisions={"close": False}), "default": wb.Config()}
    sizes = {n: (0.01, np.ones(n)) for n in (2, 5)}
    with pytest.warns(RuntimeWarning) as caught:
        table = wb.compare(decay, sizes=sizes, config=configs, rivals=rivals)
    assert len(caught) == 6
    assert list(table.variant) == ["jit(grad)", *configs, *rivals] * 2
    assert list(table["size"]) == ["2"] * 8 + ["5"] * 8
    assert list(table.status[:8]) == ["ok"] * 5 + ["differs", "error", "error"]
    assert set(table.baseline) == {"jit(grad)"}
    for note in ("runs as it is", "differs from jit(grad) by 1.0e-02", "KeyError", "shapes [(2,)]"):
        assert note in repr(table)


def test_a_time_at_the_cost_of_a_call_is_marked(monkeypatch):
    given = {"jit(grad)": 1e-3, "coarsened": 6e-6, "an empty call": 5e-6}
    monkeypatch.setattr(
        comparing, "interleaved", lambda calls: {x: np.full(9, given[x]) for x in calls}
    )
    table = wb.compare(jnp.sin, 1.0)
    assert list(table.at_call_cost) == [False, True]
    assert "fixed cost of a call, 5 µs" in table._repr_html_()


def test_the_baseline_is_jitted_wherever_jax_can():
    def halving(x):
        while x > 1:
            x = x / 2
        return x

    def chosen(x, dt):
        return x * dt if dt > 0 else -x

    table = wb.compare(halving, 9.0)
    assert (table.baseline[1], table.error[1]) == ("grad, no jit", 0)
    assert "JAX cannot jit it" in repr(table)
    assert wb.compare(chosen, 1.0, 0.5).baseline[1] == "jit(grad)"
    assert wb.compare(jnp.sin, np.ones(3), argnums=None).baseline[1] == "jit"


def test_a_function_that_nothing_can_trace_is_still_compared():
    with pytest.warns(wb.CoarseningWarning):
        table = wb.compare(lambda x: jnp.sum(x[x > 0] ** 2), jnp.array([1.0, -1.0]))
    assert list(table.variant) == ["grad, no jit", "coarsened"]
    assert "left to JAX" in table.message[1]


def test_a_baseline_with_no_jit_keeps_the_functions_own():
    runs = []

    @jax.jit
    def inner(x):
        runs.append(x)
        return x * x

    wb.compare(lambda x: inner(x) if x > 0 else x, 1.0)
    assert all(isinstance(x, jax.core.Tracer) for x in runs) and len(runs) < 6


def test_what_cannot_be_checked_is_said():
    table = wb.compare(lambda x: jnp.log(1 + jnp.exp(x)), 1000.0)
    assert "2 of its numbers are not checked" in table.message[1]
    with pytest.raises(ValueError, match="the baseline gives the shapes"):
        wb.compare(jnp.sin, np.ones(2), argnums=None, baseline=jnp.sum)


def test_a_float_is_traced_as_it_is_in_grad():
    subject = Subject(lambda x, power: jnp.sum(x**power), (np.ones(3), 2.0), 0)
    for executable in (subject.compiled(wb.Config()), subject.jitted(subject.by_jax(subject.f))):
        assert "power(" in executable.compiled.as_text()


def test_a_row_is_run_again_as_it_was():
    def f(x, y):
        return jnp.sum(x * y), {"note": "text", "y": y}

    args, config = (np.ones(3), np.ones(3)), wb.Config(segment_limit=7)
    with jax.enable_x64(False):
        wb.compare(f, *args, argnums=(0, 1), has_aux=True, config=config, tags="first")
    row = wb.load_log().iloc[-1]
    again = wb.rerun(row, f, *args).iloc[-1]
    same = ["fingerprint", "config", "argnums", "dtypes", "tags", "status"]
    assert list(again[same]) == list(row[same])
    with pytest.raises(ValueError, match="at these arguments is program-"):
        wb.rerun(row, f, np.ones(4), np.ones(4))
    with pytest.raises(TypeError, match="not from the gallery"):
        wb.rerun(row)


@pytest.mark.parametrize("call", [wb.compare, wb.tune])
def test_an_absent_device(call):
    if "tpu" in devices.present():
        pytest.skip("this machine has a TPU")
    with pytest.raises(ValueError, match=r'this machine has: cpu.*pip install "jax\[tpu\]"'):
        call(jnp.sin, 1.0, device="tpu")


def test_the_device_that_is_asked_for_is_used():
    script = """
import jax
jax.config.update("jax_num_cpu_devices", 2)
import workbench as wb
from workbench import devices
from workbench.api.subject import Subject

first, second = jax.devices("cpu")
x = jax.device_put(1.0, first)
with devices.using("cpu:1"):
    assert Subject(jax.numpy.sin, (x,), 0).compiled(wb.Config()).call()[1].devices() == {second}

def f(x):
    assert devices.current().id == 1
    return x * x

wb.compare(f, x, device=second)
tuned = wb.tune(f, 1.0, argnums=0, device="cpu:1", max_trials=1, progress=False)
assert tuned.fn(2.0)[1].devices() == {second}
assert set(wb.load_log().device) == {"cpu:1"} and len(tuned.trials) == 2

def g(w, x):
    return (jax.numpy.tanh(w * x) ** 2).sum()

for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
    mesh = jax.make_mesh((2,), ("rows",), axis_types=(kind,))
    x = jax.device_put(jax.numpy.arange(8.0), jax.NamedSharding(mesh, jax.P("rows")))
    assert Subject(g, (0.3, x), 1).compiled(wb.Config()).call()[1].devices() == {first, second}
    with jax.set_mesh(mesh):
        rows = wb.compare(g, 0.3, x)
    assert set(rows.status) == {"ok"} and set(rows.device_kind) == {"2 × cpu"}
"""
    subprocess.run([sys.executable, "-W", "error::RuntimeWarning", "-c", script], check=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": {1: (1.0,)}}, "not both"),
        ({"config": {"close": False}}, "to a Config"),
        ({"rivals": {"jit(grad)": jnp.sin}}, "is taken"),
        ({"rivals": {"mine": 3}}, "mine must be a function"),
        ({"log": True}, "log must be a path"),
        ({"tags": 3}, "tags must be"),
    ],
)
def test_misuse(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wb.compare(jnp.sin, 1.0, **options)


def test_variants_take_turns_and_are_waited_for():
    events = []

    class Result:
        def block_until_ready(self):
            events.append("wait")

    calls = {name: lambda name=name: events.append(name) or Result() for name in "ab"}
    interleaved(calls, rounds=2, sample_s=0)
    assert events[9::2] == ["wait"] * 4
    assert sorted(events[8:12:2]) == sorted(events[12::2]) == ["a", "b"]


@pytest.mark.parametrize("sample_s", [0, 5])
def test_no_variant_pays_for_the_caches_that_the_baseline_evicts(monkeypatch, sample_s):
    clock = SimpleNamespace(now=0, last=None)

    def call(name):
        clock.now += 30 if name == "baseline" else 9 if clock.last == "baseline" else 1
        clock.last = name

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    calls = {name: partial(call, name) for name in ("baseline", "default", "tuned")}
    times = interleaved(calls, rounds=301, sample_s=sample_s, budget_s=1e9)
    assert paired_ratio(times["default"], times["tuned"]) == (1, 1, 1)
    assert sample_s == 0 or max(times["default"]) == 1


def test_the_interval_is_that_of_the_sign_test():
    assert paired_ratio(np.arange(1.0, 16.0), np.ones(15)) == (8, 4, 12)


def test_the_error_is_infinite_for_a_nan_that_jax_does_not_have():
    assert relative_error([np.array([1.0, 2.2])], [np.array([1.0, 2.0])]) == pytest.approx(0.1)
    assert relative_error([np.nan], [1.0]) == np.inf
    assert relative_error([1.0], [np.nan]) == 0
