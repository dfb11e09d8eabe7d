"""A site is unique in its program, is the same at any size, and is shown by its source line."""

import json
import subprocess
import sys

import jax.numpy as jnp
import pytest
from jax import lax
from support import check, config, noise, repeat

import workbench as wb
from workbench.api.subject import Subject
from workbench.diagnostics.explanation import explained
from workbench.gallery import EXAMPLES


def twins(a):
    x = lax.fori_loop(0, 50, lambda _, s: a[0] * s + 1, a[1])
    y = lax.fori_loop(0, 50, lambda _, s: a[2] * s + 1, a[3])
    return x * y


def sites(f, *args, settings=None):
    trace = explained(Subject(f, args, 0), settings or config(), every_site=True).trace
    return {(decision["name"], decision["site"]) for decision in trace["decisions"]}


def test_two_loops_of_one_shape_are_decided_apart():
    a = noise(0, 4) / 3
    trace = wb.explain(twins, a).trace
    first, second = (loop["site"] for loop in trace["loops"])
    lines = [trace["sources"][loop["source"]]["text"].split()[0] for loop in trace["loops"]]
    assert lines == ["x", "y"]
    settings = config(**{f"close@{first}": False, f"close@{second}": True})
    assert [loop["closed"] for loop in check(twins, a, settings=settings)["loops"]] == [False, True]


def test_sites_outlast_a_change_elsewhere():
    def changed(a):
        return jnp.tanh(twins(a) + repeat(9, jnp.sin, a[0]))

    before, after = (wb.explain(f, jnp.ones(4)).trace["loops"] for f in (twins, changed))
    assert [loop["site"] for loop in before] == [loop["site"] for loop in after[:2]]


def network(w, batch):
    def layer(h):
        return jnp.tanh(h @ w) + jnp.log(1 + jnp.exp(h))

    return jnp.mean(jnp.sum(repeat(20, layer, batch) ** 2, axis=1))


def test_a_new_batch_size_keeps_every_site():
    plain = config(mode="tape", store="all", symbolic=True, sum_in_lanes=False)
    small, large = (
        sites(network, noise(0, 70, 70), noise(1, n, 70), settings=plain) for n in (256, 384)
    )
    assert {name for name, _ in small} >= {"mode", "symbolic", "stable_form", "fuse", "tile"}
    assert small == large


@pytest.mark.parametrize("name", ["bgd", "hmc", "ridge", "kalman", "epidemic"])
def test_loops_keep_their_sites_at_any_size(name):
    found = (EXAMPLES[name].at(size) for size in (next(iter(EXAMPLES[name].sizes)), "large"))
    small, large = (wb.explain(f, *args).trace["loops"] for f, args in found)
    assert small[0]["site"] == large[0]["site"]


def test_another_process_gives_the_same_sites():
    command = [sys.executable, "-m", "workbench", "explain", "garch", "--size", "small", "--json"]
    theirs = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    f, args = EXAMPLES["garch"].at("small")
    ours = wb.explain(f, *args).trace
    assert {x["site"] for x in ours["decisions"]} <= {x["site"] for x in theirs["decisions"]}


@pytest.mark.parametrize(
    "f",
    [
        lambda x, k: jnp.cumsum(x, k),
        lambda x, k: jnp.sort(x, k),
        lambda x, k: jnp.pad(x, [(k, 1 - k), (0, 0)]),
        lambda x, k: jnp.argmax(x, k) * x,
    ],
)
def test_a_parameter_of_a_primitive_is_part_of_the_program(f):
    def fingerprint(k):
        return Subject(lambda x: jnp.sum(jnp.sin(f(x, k))), (noise(0, 3, 3),), 0).fingerprint()

    assert fingerprint(0) == fingerprint(0) != fingerprint(1)
