"""Each decision of layout, fusion, tiling and code generation changes the code, not the result."""

import hashlib
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_close, noise

import workbench as wb
from workbench.api.launch import options_for
from workbench.compiler.cost import target
from workbench.compiler.passes.codegen.options import FLAGS, usable
from workbench.compiler.rewrite import Context
from workbench.tuning.problem import Problem


def clusters(centres, points):
    distances = jnp.sum((points[:, None] - centres) ** 2, -1)
    return jnp.mean(jax.nn.logsumexp(-distances, axis=1))


def pairs(x):
    d = x[:, None] - x
    return jnp.sum(lax.rsqrt(jnp.sum(d * d, -1) + 0.1))


def attention(w, x):
    q, k, v = jnp.split(jnp.tanh(x @ w), 3, -1)
    scores = jax.nn.softmax(jnp.einsum("bte,bse->bts", q, k))
    return jnp.sum(jnp.einsum("bts,bse->bte", scores, v)[:, ::-1, 1:] ** 2 * x[..., :1])


def recurrent(w, xs):
    def cell(h, x):
        return jnp.tanh(h @ w + x) * jnp.exp(-h * h), None

    return jnp.sum(jnp.sin(lax.scan(cell, xs[0], xs)[0] @ w[0]))


def chain(x):
    for k in range(3):
        x = jnp.sin(x) * x / (k + 2) + jnp.exp(-x * x)
    return jnp.sum(x * x)


PROGRAMS = {
    "chain": (chain, noise(0, 3000)),
    "clusters": (clusters, noise(0, 7, 3), noise(1, 1009, 3)),
    "pairs": (pairs, noise(0, 67, 3)),
    "attention": (attention, noise(0, 5, 12), noise(1, 3, 47, 5)),
    "recurrent": (recurrent, noise(0, 16, 16) / 4, noise(1, 9, 200, 16)),
}


def problem_of(name):
    f, *args = PROGRAMS[name]
    args = tuple(map(jnp.asarray, args))
    return Problem(f, args, 0, wb.Config()), jax.jit(jax.value_and_grad(f))(*args)


@pytest.mark.parametrize(
    ("name", "decision", "choice"),
    [
        ("clusters", "coarsen", False),
        ("chain", "cut_segment", True),
        ("chain", "segment_limit", 8),
        ("clusters", "split_axis", True),
        ("clusters", "axis_order", "first"),
        ("clusters", "axis_order", "last"),
        ("clusters", "sum_form", "dot"),
        ("attention", "dot_form", "transposed"),
        ("attention", "dot_form", "reduce"),
        ("clusters", "fuse", "cut"),
        ("clusters", "fuse", "duplicate"),
        ("clusters", "tile", 64),
        ("recurrent", "unroll", 4),
    ],
)
@pytest.mark.sweep
def test_a_decision_changes_the_code_and_keeps_the_result(name, decision, choice):
    problem, want = problem_of(name)
    default = problem.build({})
    sites = [
        k for k, x in default.sites.items() if k.split("@")[0] == decision and choice in x.choices
    ]
    built = problem.build(
        dict.fromkeys(sites if decision in ("fuse", "cut_segment") else sites[:1], choice)
    )
    assert built.settings
    assert built.code != default.code
    assert_close(built.call(), want)


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.sweep
def test_random_schedules_keep_the_result(name, seed):
    problem, want = problem_of(name)
    choose, built = random.Random(seed), problem.build({})
    for _ in range(2):
        free = {k: x for k, x in built.sites.items() if x.group in ("layout", "fusion", "tiling")}
        moves = {k: choose.choice(x.choices) for k, x in free.items() if choose.random() < 0.4}
        built = problem.build(built.settings | moves)
        assert_close(built.call(), want)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="partitions are the CPU back end's")
def test_partitions_change_a_kernel_and_keep_its_large_constants():
    table = jnp.asarray(noise(0, 600, 600))
    problem = Problem(lambda x: jnp.tanh(x * table), (table,), None, wb.Config())
    default = problem.build({})
    if not (keys := [key for key in default.sites if key.startswith("partitions@")]):
        pytest.skip("XLA splits no kernel on one core")
    count = default.sites[keys[0]].choices[-1]
    settings = {keys[0]: count}
    assert f'"outer_dimension_partitions":["{count}"]' in problem.build(settings).hlo
    fn = problem.compiled_function(problem.config(settings))
    np.testing.assert_array_equal(fn(table), default.call())
    assert "outer_dimension_partitions" in default.hlo


@pytest.mark.parametrize(
    "flag", [x for x in FLAGS if x.backend == "cpu"], ids=lambda x: x.decision.name
)
@pytest.mark.sweep
def test_a_compiler_option_changes_the_code_and_keeps_the_result(flag, tmp_path):
    def f(w, x):
        def step(k, state):
            rows, h = state
            return rows.at[k].set(rows[k - 1] + h[0]), jnp.tanh(h @ w) + rows[k]

        rows, h = lax.fori_loop(0, 8, step, (x, x))
        small = x[:8, :32] @ w[:32]
        return (
            jnp.sum(jnp.maximum(h / 3, jnp.sin(x).T @ rows) ** 2, 1) + (x @ w).sum(0) + small.sum(0)
        )

    def compiled(choice):
        config = wb.Config(decisions={flag.decision.name: choice})
        folder = tmp_path / str(choice)
        options = options_for(config, Context(config, target.current())) | {
            "xla_dump_to": str(folder)
        }
        result = jax.jit(lambda *xs: f(*xs)).lower(*args).compile(compiler_options=options)(*args)
        files = [*folder.glob("*.o"), *folder.glob("*after_optimizations-buffer-assignment.txt")]
        return result, {hashlib.blake2b(path.read_bytes()).digest() for path in files}

    if not (choices := usable(flag, jax.default_backend())):
        pytest.skip("this XLA does not have the option")
    args = [np.float32(noise(seed, 128, 128) / 12) for seed in range(2)]
    (want, default), *others = map(compiled, ["default", *choices])
    assert compiled("default")[1] == default
    assert any(code != default for _, code in others)
    for result, _ in others:
        assert_close(result, want, 1e-4)


@pytest.mark.parametrize("decisions", [{"tile": 64}, {"fuse": "duplicate"}], ids=str)
def test_a_maximum_is_found_again_in_the_values_that_it_was_taken_of(decisions):
    def f(x, w):
        return jnp.sum(jnp.sin(jnp.max(x[:, :1] * w[0] + x[:, 1:2] * w[1], 0)))

    args = np.float32(noise(0, 700, 3)), np.float32(noise(1, 3, 40))
    got = wb.value_and_grad(f, (0, 1), config=wb.Config(strict=True, decisions=decisions))(*args)
    assert_close(got, jax.jit(jax.value_and_grad(f, (0, 1)))(*args), 1e-4)


def test_a_maximum_is_found_again_in_a_product_that_is_split():
    def f(x, w):
        return jnp.sum(jnp.sin(jnp.max(x @ w, 2)))

    args, config = (
        (noise(0, 67, 3, 13), noise(1, 13, 13)),
        wb.Config(decisions={"split_axis": True}),
    )
    got = wb.value_and_grad(f, config=config)(*args)
    assert_close(got, jax.jit(jax.value_and_grad(f))(*args))


def test_a_tuned_config_works_inside_other_transformations():
    f, centres, points = PROGRAMS["clusters"]
    decisions = {"tile": 64, "split_axis": True, "library_fusions": "none"}
    g = wb.grad(f, config=(config := wb.Config(strict=True, decisions=decisions)))
    assert_close(g(centres, points), jax.grad(f)(centres, points))
    assert_close(
        wb.jit(jax.jacfwd(g), config=config)(centres, points), jax.hessian(f)(centres, points)
    )
    by_xla = wb.Config(decisions=decisions | {"kernel": False})
    trace = wb.explain(f, centres, points, config=by_xla).trace
    assert {"split-axis", "tile"} <= {rewrite["rule"] for rewrite in trace["rewrites"]}
    assert "lax.scan" in trace["scheduled_code"]
