"""`tune`, with real workers. Nothing here asserts a time."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import psutil
import pytest
from distributed import Client, LocalCluster
from IPython.core.interactiveshell import InteractiveShell
from support import assert_close, noise

import workbench as wb
from workbench.cli import main
from workbench.cli.targets import target
from workbench.compiler.backends.xla.hlo import summary
from workbench.diagnostics.agreement import excess_error
from workbench.diagnostics.timing import Ratio
from workbench.experiments.columns import settings_of
from workbench.gallery import EXAMPLES
from workbench.tuning import confirm
from workbench.tuning.kernels import kernel_times, profile_of
from workbench.tuning.problem import Problem
from workbench.tuning.space import Trial
from workbench.tuning.worker import Worker

QUIET = {"budget_s": 80, "progress": False}


def pairs(x):
    d = x[:, None] - x
    return jnp.sum(jax.lax.rsqrt(jnp.sum(d * d, -1) + 0.1))


POINTS = noise(0, 64, 3)


def workers():
    children = psutil.Process().children(recursive=True)
    return [
        x for x in children if x.status() != "zombie" and "workbench.tuning.serve" in x.cmdline()
    ]


def test_a_search_end_to_end(tmp_path):
    log, rows = tmp_path / "log.sqlite", []
    tuned = wb.tune(
        pairs,
        POINTS,
        argnums=0,
        budget_s=80,
        max_trials=6,
        config=wb.Config(decisions={"stable_form": False}),
        enqueue=[{"split_axis": True}, {"close": False}],
        log=log,
        progress=rows.append,
    )
    fresh = noise(1, 64, 3)
    assert_close(tuned.fn(fresh), jax.value_and_grad(pairs)(fresh))
    assert_close(jax.jit(tuned.fn)(fresh[:9]), jax.value_and_grad(pairs)(fresh[:9]))
    assert tuned.interval[0] <= tuned.speedup <= tuned.interval[1]
    assert tuned.baseline == "jit(grad)"
    assert list(tuned.trials.origin[:3]) == ["default", "manual", "manual"]
    assert list(tuned.trials.status[:3]) == ["ok", "ok", "same code"]
    assert "split_axis@" in tuned.trials.layout[1]
    assert len(rows) == len(tuned.trials) == 7
    configs = list(map(wb.Config.from_json, tuned.trials.config))
    assert all(each.decisions["stable_form"] is False for each in (*configs, tuned.config))
    assert not any(each.decides("fast_math") for each in configs)
    logged = wb.load_log(log)
    pd.testing.assert_frame_equal(logged, tuned.rows)
    assert list(logged.variant[logged.origin == "confirmation"][:2]) == ["jit(grad)", "default"]
    assert logged.speedup_low[1] <= logged.speedup[1] <= logged.speedup_high[1]
    assert (logged.strategy[0], logged.seed[0], logged.segments[0]) == ("model", 0, 1)
    assert workers() == []


@pytest.mark.long
def test_a_crash_a_hang_and_a_wrong_result_are_failed_trials():
    faults = {1: "crash", 2: "timeout", 3: "wrong", 4: "memory", 5: "error", 6: "same code"}
    # A fault on a card comes as an exception, and spoils the process.
    faults[7] = "crash"

    def f(x):
        # A candidate's number comes in through the frame that is building it.
        frame = sys._getframe()
        while frame and "settings" not in frame.f_locals:
            frame = frame.f_back
        settings = frame.f_locals["settings"] if frame else {}
        fault = faults.get(settings.get("segment_limit") if isinstance(settings, dict) else 0)
        if fault == "crash" and settings["segment_limit"] == 7:
            raise RuntimeError("INTERNAL: CUDA_ERROR_ILLEGAL_ADDRESS")
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        hog = np.ones(2**26) if fault == "memory" else None
        time.sleep(600 if fault in ("timeout", "memory") else 0)
        if fault == "error":
            raise KeyError(hog)
        return jnp.sin(x) * (2 if fault == "wrong" else 1)

    manual = [{"segment_limit": k} for k in faults]
    limits = {"trial_timeout_s": 4, "trial_memory": 2**28, "max_trials": len(faults)}
    tuned = wb.tune(f, np.ones(3), enqueue=manual, **limits, **QUIET)
    assert list(tuned.trials.status[1:]) == list(faults.values())
    assert_close(tuned.fn(np.ones(3)), np.sin(np.ones(3)))
    assert tuned.tuning_speedup == 1


def test_a_function_from_a_notebook_with_python_control_flow():
    shell = InteractiveShell()
    cell = "def f(x, n):\n    while x < n:\n        x = 1.5 * x\n    return x"
    shell.run_cell(cell, store_history=True).raise_error()
    tuned = wb.tune(
        shell.user_ns["f"],
        1.0,
        3,
        argnums=0,
        max_trials=1,
        enqueue=[{"close": False, "mode": "checkpoints"}],
        **QUIET,
    )
    assert tuned.baseline == "default"
    assert list(tuned.trials.status) == ["ok", "ok"]
    assert tuned.fn(1.0, 3) == (1.5**3, 1.5**3)


def test_what_cannot_be_sent_to_a_worker_is_tuned_here():
    lock = threading.Lock()
    with pytest.warns(RuntimeWarning, match="trials run here"):
        tuned = wb.tune(
            lambda x: jnp.sin(x) * (lock is not None), np.ones(3), max_trials=2, **QUIET
        )
    assert len(tuned.trials) == 3


def test_what_is_timed_is_what_is_returned():
    def f(x, power, mode="all"):
        return jnp.sum(x**power if mode == "all" else x), {"mode": mode, "root": jnp.sqrt(-x)}

    x = np.ones(3)
    assert "power(" in Problem(f, (x, 2.0), 0, wb.Config(), has_aux=True).build({}).hlo
    tuned = wb.tune(f, x, 2.0, argnums=0, has_aux=True, budget_s=0.01, progress=False)
    assert_close(tuned.fn(x, 3.0)[1], 3 * x)
    assert tuned.fn(x, 3.0, mode="none")[0][1]["mode"] == "none"


def test_a_nan_must_stay_a_nan():
    want = [np.array([1, np.nan, np.inf])]
    assert excess_error(want, want) == (0, 0)
    assert excess_error([np.array([1, 7, np.inf])], want)[1] == np.inf


def test_a_function_that_cannot_be_traced_is_refused():
    with pytest.raises((TypeError, ValueError), match=r"cannot be traced|traced mask"):
        wb.tune(eval("lambda x: x[x > 0].sum()"), jnp.ones(3))


def test_a_function_that_changes_a_ref_is_refused():
    count = jax.new_ref(0.0)

    def f(x):
        count[...] += 1
        return x

    with pytest.raises(ValueError, match="Refs"):
        wb.tune(f, 1.0)
    assert count[...] == 0


def test_an_interrupt_returns_the_best_so_far():
    def interrupt(row):
        if row["trial"] == 1:
            signal.raise_signal(signal.SIGINT)

    tuned = wb.tune(pairs, POINTS, budget_s=80, progress=interrupt)
    assert len(tuned.trials) == 2
    assert_close(tuned.fn(POINTS), pairs(POINTS))
    assert workers() == []


def test_two_threads_may_close_a_worker_at_once():
    class Stream:
        """A buffered file raises if it is closed while another thread is closing it."""

        busy = threading.Lock()

        def close(self):
            if not self.busy.acquire(blocking=False):
                raise ValueError("I/O operation on closed file")
            time.sleep(0.2)
            self.busy.release()

    worker = Worker()
    with worker._process.log, ThreadPoolExecutor(2) as pool:
        worker._process.log = Stream()
        assert list(pool.map(Worker.close, [worker] * 2)) == [None, None]
    assert workers() == []


def test_on_windows_a_worker_has_a_process_group_that_ignores_ctrl_c(monkeypatch):
    monkeypatch.setattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0x200, raising=False)
    with mock.patch.object(subprocess, "Popen") as popen, mock.patch("threading.Thread"):
        Worker().close()
    assert popen.call_args.kwargs["creationflags"] == 0x200


def test_one_step_of_the_pipeline_is_searched_until_it_is_stopped():
    stop = threading.Event()

    def count(row):
        if row["trial"] == 3:
            stop.set()

    options = {"passes": ["segments"], "budget_s": 80, "stop": stop, "progress": count}
    tuned = wb.tune(pairs, POINTS, argnums=0, **options)
    assert len(tuned.trials) == 4
    made = {key.partition("@")[0] for x in tuned.trials.config for key in settings_of(x)}
    assert made and made <= {"symbolic", "cut_segment", "merge_segment", "segment_limit"}


@pytest.mark.parametrize(("low", "is_kept"), [(0.99, False), (1.02, False), (1.2, True)])
def test_a_winner_is_kept_only_if_it_is_surely_better(low, is_kept, monkeypatch):
    monkeypatch.setattr(confirm, "paired_ratio", lambda *_: Ratio(1.3, low, 1.4))
    start = confirm.started(Problem(pairs, (POINTS,), None, wb.Config()))
    outcome = confirm.confirmed(start, Trial({"split_axis": True}), 0.01)
    assert (outcome.is_new, outcome.speedup) == (is_kept, 1.3 if is_kept else 1)


def test_a_saved_config_gives_the_same_code_in_a_new_process(tmp_path):
    with jax.enable_x64(True):
        f, args = EXAMPLES["hmc"].at("1000x2")
        problem = Problem(f, args, 0, wb.Config())
        built = problem.build({"stable_form": False, "library_fusions": "none"})
    assert len(built.settings) >= 2
    config = wb.Config(decisions=built.settings, program=problem.fingerprint())
    script = f"""
import jax, workbench as wb
from workbench.gallery import EXAMPLES
from workbench.tuning.problem import Problem
jax.config.update("jax_enable_x64", True)
config = wb.Config.from_json({config.to_json()!r})
f, args = EXAMPLES["hmc"].at("1000x2")
wb.value_and_grad(f, config=config)(*args)
print(Problem(f, args, 0, config).build({{}}).code)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert done.stdout.strip() == built.code
    with pytest.raises(ValueError, match=f"was tuned for {config.program}"):
        wb.value_and_grad(pairs, config=config)(POINTS)


def test_keyword_arguments_and_a_log_to_learn_from():
    def f(x, *, scale, seed, mode="sine"):
        return jnp.sum((jnp.sin if mode == "sine" else jnp.cos)(scale * x + seed)), 2 * scale

    options = {"argnums": 0, "has_aux": True, "budget_s": 0.01, "progress": False}
    tuned = wb.tune(f, POINTS, scale=POINTS[0], mode="cosine", kwargs={"seed": 3}, **options)
    for given in ({"scale": POINTS[1], "seed": 4, "mode": "cosine"}, {"scale": 2.0, "seed": 3}):
        want = jax.value_and_grad(f, has_aux=True)(POINTS, **given)
        assert_close(tuned.fn(POINTS, **given), jax.tree.map(jnp.asarray, want))
    again = wb.grad(f, has_aux=True, config=tuned.config)
    again(POINTS[:7], scale=POINTS[0], seed=3, mode="cosine")
    hurried = wb.tune(pairs, POINTS, learn_from="workbench-log.sqlite", budget_s=0.01)
    assert hurried.tuning_speedup == 1


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU's products are library calls")
def test_the_products_of_compiled_code_are_counted_and_the_result_has_its_limit():
    def f(w, xs, image):
        state = jax.lax.scan(lambda h, x: (jnp.tanh(h @ w + x), None), xs[0], xs)[0]
        return state, jax.lax.conv(image, image[:, :, :3, :3], (1, 1), "SAME")

    args = noise(0, 300, 300), noise(1, 7, 200, 300), noise(2, 2, 5, 9, 9)
    tuned = wb.tune(f, *args, budget_s=0.01, progress=False)
    (row,) = tuned.rows[tuned.rows.variant == "default"].dropna(subset="limit_s").itertuples()
    assert tuned.share_of_peak == pytest.approx(tuned.limit.seconds / row.time_s)
    assert tuned.limit.limited_by == "arithmetic" and "of this machine's limit" in repr(tuned)
    problem = Problem(f, args, None, wb.Config())
    work = summary(problem.build({"coarsen": False}).hlo)
    assert work["products f64"] == 7 * 200 * 300**2 + 2 * 2 * 81 * 5 * 9


def test_kernels_are_timed_by_their_names():
    built = Problem(jnp.tanh, (jnp.ones((600, 600)),), None, wb.Config()).build({})
    times = kernel_times(built)
    assert any(f"%{name} = " in built.hlo and took > 0 for name, took in times.items())
    assert profile_of(built) == {("elementwise", 600 * 600): 1}


@pytest.mark.long
def test_a_cluster_gets_the_data_once_and_may_lose_a_worker():
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        victim = next(iter(client.run(os.getpid).values()))

        def kill_one(row):
            if row["trial"] == 2:
                os.kill(victim, signal.SIGKILL)

        def f(x):
            return jnp.sum(jnp.sin(x[:, None] - x) ** 2)

        with mock.patch.object(client, "submit", wraps=client.submit) as submit:
            tuned = wb.tune(
                f, POINTS, executor=client, max_trials=7, budget_s=80, progress=kill_one
            )
        sent = [any(isinstance(x, bytes) for x in call.args) for call in submit.call_args_list]
        assert sent == [True] + [False] * (len(sent) - 1) and len(sent) > 7
        assert victim not in client.run(os.getpid).values()
    assert len(tuned.trials) == 8
    assert tuned.trials.status.isin(["ok", "same code"]).sum() >= 7
    assert_close(tuned.fn(POINTS), f(POINTS))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "anealing"}, "did you mean 'annealing'"),
        ({"schedule": "both"}, "there is no schedule 'both'"),
        ({"passes": ["tilng"]}, "did you mean 'tiling'"),
        ({"budget_s": 0}, "positive number of seconds"),
        ({"max_trials": -1}, "max_trials must be"),
        ({"enqueue": [{"tile": 3}]}, "takes one of"),
        ({"enqueue": {"tile": 3}}, "takes one of"),
        ({"enqueue": [{"tile@a": 4}], "config": wb.Config(decisions={"tile": 16})}, "pins it"),
        ({"config": wb.Config(program="program-0")}, "was tuned for"),
        ({"executor": "dask"}, "Dask client"),
        ({"stop": True}, "stop must be a threading.Event"),
        ({"strategy": ["model"]}, "did you mean 'model'"),
        ({"schedule": ["joint"]}, "did you mean 'joint'"),
        ({"learn_from": True}, "learn_from must be a log's path"),
        ({"store": True}, "store must be a path"),
        ({"passes": None}, "passes must be a pass's name"),
        ({"enqueue": "tile"}, "enqueue takes dicts of decisions and Configs, not 'tile'"),
        ({"seed": "a"}, "seed must be a whole number"),
        ({"argnums": 2}, "argnums"),
        ({"budget": 2}, "neither tune nor pairs takes 'budget'.*did you mean 'budget_s'"),
        ({"kwargs": [1]}, "must map names"),
        ({"learn_from": "none.sqlite"}, "there is no log"),
        ({"learn_from": "none.sqlite", "strategy": "random"}, "only the strategy 'model'"),
    ],
)
def test_misuse(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wb.tune(pairs, POINTS, **options)
    assert workers() == []


def test_the_command_writes_a_config_that_the_others_take(tmp_path, capsys):
    output = tmp_path / "tuned.json"
    assert (
        main(
            ["tune", "garch", "--size", "small", "--budget", "1", "--json", "--output", str(output)]
        )
        == 0
    )
    assert json.loads(capsys.readouterr().out)["config"] == json.loads(output.read_text())
    assert main(["compare", "garch", "--size", "small", "--config", str(output)]) == 0
    assert main(["explain", "kalman", "--config", str(output)]) == 2
    assert "was tuned for" in capsys.readouterr().err


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_file_that_the_command_loads_reaches_the_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (path := tmp_path / "model.py").write_text("def f(x):\n    return x**2\nf_args = (1.0,)\n")
    with target(f"{path}:f", None) as (f, args, _):
        assert len(wb.tune(f, *args, argnums=0, max_trials=1, **QUIET).trials) == 2


@pytest.mark.parametrize("passes", ["coarsening", "layout"])
@pytest.mark.sweep
def test_a_default_that_is_slower_than_jax_has_jaxs_code_tried_first(passes, monkeypatch):
    monkeypatch.setattr(confirm.Start, "is_behind", lambda _: True)
    tuned = wb.tune(pairs, POINTS, argnums=0, passes=passes, max_trials=1, **QUIET)
    first = settings_of(tuned.trials.config.iloc[1])
    assert (first.get("coarsen") is False) == (passes == "coarsening")
