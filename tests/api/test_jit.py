"""A tuned config in use: under `wb.jit`, through `coarsen`, and at another size."""

import re
import warnings
from dataclasses import replace
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_close, noise, repeat

import workbench as wb
from workbench.api.carrying import family_of
from workbench.tuning.problem import Problem

pytestmark = pytest.mark.filterwarnings("error::workbench.ConfigWarning")
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the options are a CPU's")


def spread(centres, points):
    distances = jnp.sum((points[:, None] - centres) ** 2, -1)
    return jnp.mean(jnp.log(jnp.sum(1 / (1 + distances), 1)))


CENTRES = jnp.asarray(noise(0, 20, 3), "float32")


def points(count):
    return jnp.asarray(noise(1, count, 3), "float32")


@cache
def tuned_for(argnums):
    """What a search at 1,024 points might give: blocks of 64 of them, and the short axis split."""
    f = spread if argnums == 0 else jax.value_and_grad(spread)
    problem = Problem(f, (CENTRES, points(1024)), argnums, wb.Config())
    sites = problem.build({}).sites
    key = {(k.split("@")[0], x.traits.get("length")): k for k, x in sites.items()}
    decisions = {key["tile", 1024]: 64, key["split_axis", 3]: True}
    family = family_of(problem.traced, is_gradient=argnums == 0)
    return wb.Config(strict=True, decisions=decisions, program=problem.fingerprint(), family=family)


def step_with(derive):
    def step(state, batch):
        centres, squares = state
        value, slope = derive(spread)(centres, batch / 2)
        squares = 0.9 * squares + 0.1 * slope**2
        return (centres - 0.1 * slope / jnp.sqrt(squares + 1e-3), squares), value

    return step


def is_scheduled(lowered, rows=64):
    """Whether the points go in blocks, with no array that has the short axis too."""
    text = lowered.as_text()
    return f"tensor<{rows}x20x1xf32>" in text and not re.search(r"tensor<\d+x20x3xf32>", text)


DERIVED = {
    "jax": jax.value_and_grad,
    "workbench": wb.value_and_grad,
    "coarsen": lambda f: jax.value_and_grad(wb.coarsen(f)),
}


@pytest.mark.parametrize(
    ("argnums", "derive"), [(0, "jax"), (0, "workbench"), (0, "coarsen"), (None, "jax")]
)
def test_a_saved_config_applies_to_a_training_step_at_another_size(argnums, derive, tmp_path):
    tuned_for(argnums).save(tmp_path / "tuned.json")
    step = wb.jit(step_with(DERIVED[derive]), config=wb.Config.load(tmp_path / "tuned.json"))
    args = (CENTRES, jnp.ones_like(CENTRES)), points(1600)
    assert is_scheduled(step.lower(*args))
    assert_close(step(*args), jax.jit(step_with(jax.value_and_grad))(*args), 1e-5)


def test_a_gradient_that_was_traced_before_still_takes_the_config_and_does_not_keep_it():
    gradient, args = wb.grad(spread), (CENTRES, points(1024))
    gradient(*args)
    assert is_scheduled(wb.jit(lambda *xs: gradient(*xs), config=tuned_for(0)).lower(*args))
    assert not is_scheduled(gradient.lower(*args))


def test_a_schedule_applies_through_coarsen_in_every_mode():
    f, args = wb.coarsen(spread, config=tuned_for(0)), (CENTRES, points(1024))
    assert is_scheduled(jax.jit(jax.grad(f)).lower(*args))
    for way in (partial(jax.grad, argnums=(0, 1)), jax.jacfwd, jax.hessian):
        assert_close(way(f)(*args), way(spread)(*args), 1e-4)


def test_what_cannot_apply_through_coarsen_is_named():
    config, x = wb.Config(decisions={"tile": 64}), jnp.asarray(noise(0, 4096))
    f = wb.coarsen(jnp.sin, config=config)
    with pytest.warns(wb.ConfigWarning, match=r"tile=64 cannot apply.*wb\.jit") as said:
        assert_close(jax.grad(lambda x: f(x).sum())(x), jnp.cos(x))
    assert {warning.filename for warning in said} == {__file__}


@on_cpu
def test_options_apply_under_our_jit_and_are_named_under_jaxs():
    config = wb.Config(decisions={"library_fusions": "none", "kernel": False})
    x = jnp.ones((128, 128), "float32")
    gradient = wb.grad(lambda x: jnp.sum(jnp.tanh(x @ x)), config=config)
    with pytest.warns(wb.ConfigWarning, match=r"library_fusions='none' cannot apply.*wb\.jit"):
        assert "ynn" in jax.jit(lambda x: gradient(x)).lower(x).compile().as_text()
    assert "ynn" not in wb.jit(gradient, config=config).lower(x).compile().as_text()
    assert_close(wb.jit(gradient, config=config)(x), gradient(x))


def test_blocks_of_one_row_carry_over_to_any_size():
    problem = Problem(spread, (CENTRES, points(1024)), 0, wb.Config())
    sites = problem.build({}).sites.items()
    (key,) = [k for k, x in sites if k.startswith("tile") and x.traits["length"] == len(CENTRES)]
    config = replace(tuned_for(0), decisions={key: 1})
    many = jax.ShapeDtypeStruct((10**6, 3), "float32")
    assert (
        "tensor<1000000x1x3xf32>" in wb.grad(spread, config=config).lower(CENTRES, many).as_text()
    )


@on_cpu
def test_partitions_are_named_if_their_kernel_is_no_longer_split():
    def f(x):
        return jnp.tanh(jnp.exp(x)) * jnp.log(2 + x)

    large = jnp.ones((1024, 1024), "float32")
    sites = Problem(f, (large,), None, wb.Config()).build({}).sites
    keys = [key for key in sites if key.startswith("partitions")]
    if not keys:
        pytest.skip("XLA splits no kernel on one core")
    jitted = wb.jit(f, config=wb.Config(decisions={keys[0]: 1}))
    assert_close(jitted(large), f(large), 1e-5)
    with pytest.warns(wb.ConfigWarning, match="splits no kernel here that matches partitions@"):
        assert_close(jitted(large[:2, :2]), f(large[:2, :2]), 1e-5)


def test_a_decision_may_be_set_to_its_default():
    config = wb.Config(decisions={"partitions": 0, "library_fusions": "default"})
    assert_close(wb.jit(jnp.sin, config=config)(1.0), np.sin(1.0))


def test_what_no_longer_matches_is_said():
    gradient = wb.grad(spread, config=tuned_for(0))
    with pytest.warns(wb.ConfigWarning, match="an axis of 112 takes blocks of 16 in place of 64"):
        assert is_scheduled(gradient.lower(CENTRES, points(112)), rows=16)
    with pytest.warns(wb.ConfigWarning, match=r"spread has no site for .*tile@axis-\S+=64"):
        assert_close(gradient(CENTRES, points(2)), jax.grad(spread)(CENTRES, points(2)), 1e-5)
    with pytest.warns(wb.ConfigWarning, match="sin has no site for"):
        assert wb.jit(jnp.sin, config=tuned_for(0))(0.0) == 0
    with pytest.raises(ValueError, match=r"was tuned for.*wb\.jit"):
        wb.grad(jnp.sin, config=tuned_for(0))(1.0)
    assert replace(tuned_for(0), program=None).family is None


@pytest.mark.parametrize(
    "decisions", [{}, {"vector_width": 128}, {"partitions": 1}], ids=["plain", "option", "edited"]
)
def test_the_options_of_jax_jit(decisions):
    traces = []

    @wb.jit(config=wb.Config(decisions=decisions), static_argnames="count", donate_argnums=0)
    def advance(x, count, *, rate):
        """Its help."""
        traces.append(count)
        return repeat(count, lambda x: rate * x, x)[:count]

    for count, rate in ((4, 2.0), (4, 3.0), (4, 0.5), (2, 2.0)):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Some donated")
            got = advance(x := jnp.ones(4), count, rate=rate)
        assert_close(got, np.full(count, rate**count))
        assert x.is_deleted() or count != 4
    assert (traces, advance.__name__, advance.__doc__) == ([4, 2], "advance", "Its help.")
    assert advance.eval_shape(jnp.ones(4), 3, rate=1.0).shape == (3,)


def test_a_method_a_derivative_and_pythons_control_flow():
    class Model:
        @partial(wb.jit, static_argnums=0)
        def grow(self, x):
            while x < 10:
                x = 1.5 * x
            return x

    assert jax.value_and_grad(Model().grow)(1.0) == (1.5**6, 1.5**6)


def test_a_step_that_prints_is_scheduled_and_prints_in_order(capsys):
    def step(centres, batch):
        value, slope = jax.value_and_grad(spread)(centres, batch)
        jax.debug.print("loss {}", value, ordered=True)
        jax.debug.print("done", ordered=True)
        return centres - slope

    args = CENTRES, points(1024)
    jitted = wb.jit(step, config=tuned_for(None))
    assert is_scheduled(jitted.lower(*args))
    got = jax.block_until_ready(jitted(*args))
    jax.effects_barrier()
    assert re.findall("loss|done", capsys.readouterr().out) == ["loss", "done"]
    assert_close(got, step(*args), 1e-5)


def test_misuse():
    with pytest.raises(TypeError, match="callable"):
        wb.jit(3)
    with pytest.raises(TypeError, match=r"must be a workbench\.Config"):
        wb.jit(lax.sin, config="tuned.json")
    with pytest.raises(TypeError, match="static_argnum'"):
        wb.jit(lax.sin, static_argnum=0)


@pytest.mark.parametrize(
    "ours",
    [
        wb.coarsen,
        wb.grad,
        lambda f: wb.jit(f, config=wb.Config(decisions={"vector_width": 128})),
        lambda f: wb.bind(lambda x, k: f(k * x), k=1.0),
    ],
)
@pytest.mark.parametrize("outer", [jax.grad, jax.vmap, jax.jacfwd])
def test_a_transformation_of_ours_is_lowered_whole(ours, outer):
    """JAX's transformations copy attributes, and ours has one named `lower`."""
    warnings.simplefilter("ignore", wb.ConfigWarning)
    x, inner = jnp.arange(3.0) if outer is jax.vmap else 2.0, ours(lambda x: x**4)
    plain = (lambda x: 4 * x**3) if ours is wb.grad else (lambda x: x**4)
    jitted = jax.jit(outer(inner))
    assert_close(jitted.lower(x).compile()(x), outer(plain)(x))
    assert_close(jitted.trace(x).lower().compile()(x), outer(plain)(x))
    assert not hasattr(outer(inner), "lower")
