"""Schedules tried on a kernel alone. Nothing here asserts a time."""

import os
import signal
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, noise

import workbench as wb
from workbench.compiler.backends.call import KernelCall
from workbench.compiler.backends.cpu.harness import Harness, recorded
from workbench.compiler.backends.cpu.machine import host
from workbench.tuning import confirm
from workbench.tuning.problem import Problem
from workbench.tuning.racing import Request, Within
from workbench.tuning.search import ALONE
from workbench.tuning.subgraphs import subgraphs_of

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu" or bool(host().obstacle), reason="there are no kernels here"
)

X = noise(0, 2048)


def chains(x):
    return jnp.sum(jax.lax.scan(lambda y, _: (jnp.sin(y) + x, None), x, length=200)[0])


def alone(evaluate, settings, known=None):
    (fingerprint,) = subgraphs_of(evaluate.problem, evaluate.default)
    within = Within(fingerprint, {}, 1.0)
    return evaluate(Request(settings, {}, 1.0, known or {}, 2**30, 10, subgraph=within))


@pytest.fixture(scope="module")
def evaluate():
    with jax.enable_x64(True):
        return confirm.started(Problem(chains, (X,), 0, wb.Config())).evaluator


def test_the_kernels_of_a_function_that_is_tuned_as_it_is_are_found_too():
    problem = Problem(chains, (X,), None, wb.Config())
    built = problem.build({})
    assert len(subgraphs_of(problem, built)) == 1
    assert any(key.startswith("kernel_vectors@") for key in built.sites)


def test_a_kernel_gives_the_same_bits_alone_on_the_operands_that_were_recorded(evaluate):
    (subgraph,) = subgraphs_of(evaluate.problem, evaluate.default).values()
    (kernel,) = (call.kernel for call in subgraph.calls)
    (recording,) = recorded(evaluate.default.call, [kernel]).values()
    want = jax.tree.leaves(evaluate.default.call())
    assert recording.runs == 1
    np.testing.assert_array_equal(recording.operands, [X])
    got = Harness(kernel, recording.operands)()
    assert {x.tobytes() for x in got} == {np.asarray(x).tobytes() for x in want}
    thrice = Harness(kernel, recording.operands, repeats=3)
    assert recorded(thrice, [kernel])[kernel.load()].runs == 3
    with pytest.raises(TypeError, match="the kernel takes"):
        Harness(kernel, [np.zeros(3)])


def test_a_schedule_is_tried_with_no_work_for_xla_and_code_that_was_seen_is_skipped(evaluate):
    default, events = alone(evaluate, {}), []
    assert default.seconds and all(key.startswith("kernel_") for key in default.sites)
    known = {default.code: 1.0}
    jax.monitoring.register_event_duration_secs_listener(
        listener := lambda event, *_, **__: events.append(event)
    )
    try:
        whole = alone(evaluate, {"kernel_lanes": "whole"}, known)
        assert not [x for x in events if "backend_compile" in x]
        jax.jit(lambda x: x + 1)(X)
        assert [x for x in events if "backend_compile" in x]
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert whole.status == "ok" and whole.speedup > 0 and whole.error < 1e-12
    assert whole.sites.keys() < default.sites.keys()
    with mock.patch.object(type(host()), "object_code") as compile:
        again = alone(evaluate, {"kernel_lanes": "whole", "kernel_chunk": 64}, {whole.code: 2.0})
    assert (again.status, again.speedup, compile.call_count) == ("same code", 2.0, 0)


def test_a_schedule_with_other_results_is_wrong(evaluate, monkeypatch):
    known, generated = {alone(evaluate, {}).code: 1.0}, KernelCall.generated

    def miscompiled(call, plan):
        kernel = generated(call, plan)
        kernel.source = kernel.source.replace("fadd", "fsub")
        return kernel

    monkeypatch.setattr(KernelCall, "generated", miscompiled)
    assert alone(evaluate, {"kernel_vectors": 1}, known).status == "wrong"


def test_a_fingerprint_outlasts_schedules_and_changes_outside_the_kernel():
    def f(x, y):
        return chains(x), jnp.sum(jax.scipy.special.i0e(y[:, None] * y))

    problem = Problem(f, (X, noise(1, 256)), 0, wb.Config(), has_aux=True)
    sites = problem.build({}).sites
    tile = next(k for k, x in sites.items() if k.startswith("tile@") and x.traits["length"] == 256)

    def schedules(settings):
        found = subgraphs_of(problem, built := problem.build(settings))
        assert len(built.settings) >= len(settings)
        return {name: x.schedule for name, x in found.items()}

    ((fingerprint, schedule),) = schedules({"kernel_threads": False}).items()
    assert list(schedule.values()) == [False]
    assert schedules({tile: 16, **schedule}) == {fingerprint: schedule}
    assert schedules({"mode": "checkpoints"}).keys().isdisjoint([fingerprint])


def test_the_two_sweeps_of_a_loop_are_one_subgraph_since_they_share_their_sites():
    problem = Problem(lambda x: jax.scipy.special.i0e(chains(x)), (X,), 0, wb.Config())
    (subgraph,) = subgraphs_of(problem, problem.build({"mode": "tape"})).values()
    assert len(subgraph.calls) == 2


def test_a_search_logs_each_schedule_and_a_crash_loses_only_its_own_trial(tmp_path):
    parent, marker = os.getpid(), tmp_path / "crashed"

    def f(x):
        from workbench.tuning.subgraphs import SubgraphEvaluator

        def crashing(self, request, real=SubgraphEvaluator.__call__):
            if request.settings:
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return real(self, request)

        if os.getpid() != parent and not marker.exists():
            SubgraphEvaluator.__call__ = crashing
        return jnp.sum(jax.lax.scan(lambda y, _: (jnp.sin(y) + x, None), x, length=200)[0])

    config = wb.Config(decisions={"kernel": True})
    options = {"passes": "kernels", "max_trials": 7, "budget_s": 200, "progress": False}
    tuned = wb.tune(f, X, argnums=0, config=config, **options)
    rows = wb.load_log().query("origin == @ALONE", local_dict={"ALONE": ALONE})
    assert list(rows.status[:2]) == ["ok", "crash"]
    # How the later trials are shared with the whole program depends on their times.
    assert len(rows) > 2 and rows.status[2:].isin(["ok", "same code"]).all()
    assert all(len(wb.Config.from_json(x).decisions) > 1 for x in rows.config[1:3])
    assert_close(tuned.fn(X), jax.value_and_grad(chains)(X))
