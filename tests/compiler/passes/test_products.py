"""Other forms of convolutions and products give the same numbers."""

import random
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support import assert_close, check, config, noise, rules

import workbench as wb
from workbench.tuning.problem import Problem


def random_convolution(seed):
    pick = random.Random(seed).choice
    rank, (groups, batches) = pick([1, 2]), pick([(1, 1), (1, 1), (2, 1), (3, 1), (1, 2)])
    spatial = "HW"[:rank]
    names = [
        "".join(random.Random(seed + k).sample(x + spatial, rank + 2))
        for k, x in enumerate(("NC", "OI", "NC"))
    ]
    channels = pick([1, 2])
    image = {"N": 2 * batches, "C": channels * groups, "H": 7, "W": 6}
    kernel = {"O": pick([1, 2]) * groups * batches, "I": channels, "H": pick([1, 2, 3]), "W": 2}
    convolve = partial(
        lax.conv_general_dilated,
        window_strides=[pick([1, 2]) for _ in spatial],
        padding=[(pick([-1, 0, 2]), pick([0, 1])) for _ in spatial],
        lhs_dilation=[pick([1, 1, 2]) for _ in spatial],
        rhs_dilation=[pick([1, 2]) for _ in spatial],
        dimension_numbers=tuple(names),
        feature_group_count=groups,
        batch_group_count=batches,
    )
    shapes = [image[k] for k in names[0]], [kernel[k] for k in names[1]]
    return lambda x, k: jnp.sum(jnp.sin(convolve(x, k))), noise(0, *shapes[0]), noise(1, *shapes[1])


@pytest.mark.parametrize("seed", range(10))
def test_each_form_of_a_convolution_and_of_its_gradients(seed):
    f, *args = random_convolution(seed)
    for form in ("patches", "written out"):
        assert "convolution" in rules(check(f, *args, argnums=(0, 1), conv_form=form))


def gated(weights, xs, reverse=False):
    a, b, c = weights

    def cell(h, x):
        both = jnp.concatenate([h, jnp.sin(x)], -1)
        keep, reset = jax.nn.sigmoid(both @ a), jax.nn.sigmoid(both @ b)
        h = keep * h + (1 - keep) * jnp.tanh(jnp.concatenate([x, reset * h], -1) @ c)
        return h, h * x

    return jnp.sum(jnp.sin(lax.scan(cell, xs[0], xs, reverse=reverse)[1]))


def forced(weights, inputs):
    """A plant with its state in columns, and a control that enters through a matrix."""
    a, b, c = (w[:6] for w in weights)

    def step(x, u):
        return jnp.tanh(a @ x + b @ u.T) * jnp.cos(c @ x), None

    return jnp.sum(lax.scan(step, inputs[0].T, inputs)[0] ** 2)


@pytest.mark.parametrize(
    ("f", "rtol"),
    [(gated, False), (partial(gated, reverse=True), True), (forced, True)],
    indirect=["rtol"],
)
def test_products_move_out_of_a_loop_and_merge(f, rtol):
    args = jax.tree.map(jnp.asarray, (list(noise(0, 3, 12, 6) / 3), noise(1, 9, 64, 6)))
    moved = {"products_before": True, "write_out_algebra": False}
    how = {"argnums": (0, 1), "rtol": rtol, "mode": "tape", "store": "all", **moved}
    assert "early-product" in rules(check(f, *args, **how))
    trace = check(f, *args, **how, kernel=False)
    assert "early-product" in rules(trace)
    derived = jax.value_and_grad(f, (0, 1))
    assert_close(
        wb.jit(derived, config=config(merge_products=True, **moved))(*args), derived(*args), rtol
    )


def test_products_merge_unless_one_needs_another():
    def f(weights, x):
        a, b, c, d = weights
        first = x @ a
        return jnp.sum(jnp.sin(first * (x @ b)) * (x @ (c + first.T @ x)) + jnp.cos(x @ d))

    trace = check(f, list(noise(0, 4, 5, 5)), noise(1, 7, 5), merge_products=True)
    merged = [x["before"]["text"] for x in trace["rewrites"] if x["rule"] == "merge-products"]
    assert merged[0] == "3 products"


def test_repeated_layers_are_twins_unless_one_is_pinned():
    def f(kernels, x):
        for k in kernels:
            x = jnp.tanh(lax.conv(x, k, (1,), "SAME"))
        return x

    args = list(noise(0, 3, 2, 2, 3)), noise(1, 2, 2, 50)

    def twins(**pinned):
        problem = Problem(f, args, None, wb.Config(decisions=pinned))
        sites = problem.build({}).sites
        return {key: site.twins for key, site in sites.items() if key.startswith("conv_form")}

    first, *others = keys = tuple(twins())
    assert len(keys) == 3 and set(twins().values()) == {keys}
    assert twins(**{first: "patches"})[others[0]] == tuple(others)


@pytest.mark.parametrize(("out", "axes"), [("abik", (0,)), ("kaib", (1, 3)), ("ibka", (1,))])
def test_a_sum_over_a_stack_of_products_is_one_product(out, axes):
    def f(x, y):
        return jnp.sum(jnp.sin(jnp.sum(jnp.einsum(f"iajb,bkja->{out}", x, y), axes)))

    trace = check(f, noise(0, 12, 11, 5, 10), noise(1, 10, 13, 5, 11), argnums=(0, 1))
    assert "sum-as-dot" in rules(trace) and "np.full" not in trace["code"]
