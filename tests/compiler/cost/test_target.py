"""The target's facts are probed and kept, and the defaults follow from them and from its rates."""

import json
import math

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support import assert_close, check, closed, noise, repeat, rules

import workbench as wb
from workbench import runtime
from workbench.compiler.cost import probes, target
from workbench.gallery import EXAMPLES

FUSES_ALL = {
    "kernel_bytes": math.inf,
    "stream_bytes": math.inf,
    "keeps_barriers": True,
}
FUSES_SHORT = FUSES_ALL | {"stream_bytes": 2**15}


@pytest.fixture
def probed(monkeypatch):
    calls = []
    monkeypatch.setitem(probes.PROBES, "kernel_bytes", lambda: calls.append(1) or math.inf)
    return calls


def test_a_fact_is_probed_once_and_kept(tmp_path, probed):
    path = tmp_path / "cache" / "facts.json"
    assert [target.Facts(path)["kernel_bytes"] for _ in range(2)] == [math.inf] * 2
    assert len(probed) == 1


@pytest.mark.parametrize("stored", [b"", b"[1]", b'{"kernel_bytes": "a"}', b"\xff\x00{"])
def test_a_damaged_cache_is_probed_afresh(tmp_path, probed, stored):
    (path := tmp_path / "facts.json").write_bytes(stored)
    assert target.Facts(path)["kernel_bytes"] == math.inf
    assert json.loads(path.read_bytes()) == {"kernel_bytes": math.inf}


def test_a_cache_that_cannot_be_written_costs_only_the_probe(tmp_path, probed):
    (tmp_path / "file").touch()
    assert target.Facts(tmp_path / "file" / "facts.json")["kernel_bytes"] == math.inf


def test_probing_again_gives_the_same_facts_even_while_tracing(tmp_path):
    found = {}
    jax.make_jaxpr(lambda x: found.update(target.Facts(tmp_path / "facts.json")) or x)(1.0)
    assert found == dict(target.current().facts)
    assert found["kernel_bytes"] > 0


def test_a_short_loop_is_closed_only_where_each_iteration_is_launched():
    def is_closed(on):
        with target.assuming(on):
            return closed(wb.explain(lambda k: repeat(100, lambda x: k * x + 1, 1.0), 0.9).trace)

    assert is_closed(target.accelerator("gpu"))
    assert not is_closed(target.cpu(FUSES_ALL))


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
@pytest.mark.parametrize("name", ["hmc", "option", "garch", "epidemic"])
@pytest.mark.sweep
def test_the_defaults_of_an_accelerator_give_the_right_gradient(platform, name):
    f, args = EXAMPLES[name].at(next(iter(EXAMPLES[name].sizes)))
    with target.assuming(target.accelerator(platform)):
        assert check(f, *args)["backend"] == platform


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("block", [2, 3, 4, 9, 12])
def test_a_blocked_scan_is_the_scan(reverse, block):
    def step(state, row):
        return jnp.sin(state * row[0]) + row[1], {"seen": state}

    args = noise(0, 2), (noise(1, 9), noise(2, 9, 2))
    got = runtime.blocked_scan(step, *args, length=9, block=block, reverse=reverse)
    assert_close(got, lax.scan(step, *args, reverse=reverse))


@pytest.mark.parametrize("states", [2, 4, 6, 8, 16])
def test_a_chain_in_log_space_is_scaled_by_default(states):
    """Timed as kernels, the scaled form of each of these is 1.3 to 5 times as quick."""

    def likelihood(logits, means, series):
        def step(belief, y):
            moved = jax.nn.logsumexp(belief[:, None] + jax.nn.log_softmax(logits), axis=0)
            return moved - (y - means) ** 2, None

        return jax.nn.logsumexp(lax.scan(step, jnp.zeros(states), series)[0])

    args = noise(0, states, states), noise(1, states), noise(2, 5000)
    assert "scaled" in rules(wb.explain(likelihood, *args, argnums=(0, 1)).trace)
