"""Where Python raises, so do we; and where the unrolled loop has a finite gradient, so has ours."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close

import workbench as wb

TABLE = np.arange(6.0).reshape(2, 3) + 1


def past_the_end(x):
    return [1.0, 2.0, 3.0][int(x)] * x


def before_the_start(x):
    return (1.0, 2.0, 3.0)[-int(x)] * x


def second_axis(x):
    return TABLE[..., int(x)].sum() * x


def by_an_array(x):
    return TABLE[1, jnp.array([0, x.astype(int)])].sum() * x


def stored(x):
    items = [x, x, x]
    items[int(x)] = x * x
    return sum(items)


def searched(x):
    edges, k = [0.5, 2.0, 4.0], 0
    while edges[k] < x:
        k += 1
    return k * x


def one_too_far(x):
    items, total = [float(k) for k in range(200)], 0.0
    for k in range(200):
        if k < 50 * x:
            total += items[k + 1] * x
    return total


def set_by_one_arm(x):
    if x < 5:
        y = x * x
    return y


def constant_set_by_one_arm(x):
    if x < 5:
        rate = 2.0
    return rate * x


def set_in_a_loop(x):
    while x < 5:
        x = 2 * x
        pair = x, x
    return pair[0]


def read_by_a_generator(x):
    if x < 5:
        y = x * x

    def terms():
        yield y

    return sum(terms())


def divided_by_a_count(x):
    count = 0
    while count + x < 5:
        count += 1
    return 1 / count * x


def mean_of_none(x):
    total, count = 0.0, 0
    for k in range(200):
        if x < 5 - k:
            total, count = total + x, count + 1
    return total / count


RAISING = {
    IndexError: [
        past_the_end,
        before_the_start,
        second_axis,
        by_an_array,
        stored,
        searched,
        one_too_far,
    ],
    NameError: [set_by_one_arm, constant_set_by_one_arm, set_in_a_loop, read_by_a_generator],
    ZeroDivisionError: [divided_by_a_count, mean_of_none],
}
CASES = [pytest.param(f, kind, id=f.__name__) for kind, own in RAISING.items() for f in own]


@pytest.mark.parametrize(("f", "kind"), CASES)
def test_we_raise_what_python_raises(f, kind):
    good, bad, gradient = jnp.array(1.5), jnp.array(7.5), wb.grad(f)
    assert_close(gradient(good), jax.grad(f)(good))
    for way in (jax.grad(f), gradient):
        with pytest.raises(kind):
            way(bad)
    assert_close(gradient(good), jax.grad(f)(good))


@pytest.mark.parametrize("f", [past_the_end, searched, set_by_one_arm])
@pytest.mark.parametrize("inside", [False, True])
def test_under_jit_and_vmap_the_error_names_the_line(f, inside):
    batched = wb.grad(lambda xs: jax.vmap(f)(xs).sum()) if inside else jax.vmap(wb.grad(f))
    good, gradient = jnp.array([1.5, 2.5]), jax.jit(batched)
    assert_close(gradient(good), jnp.array([jax.grad(f)(x) for x in good]))
    with pytest.raises(Exception, match=r"(Index|UnboundLocal)Error: .*test_python_errors.py:\d+"):
        jax.block_until_ready(gradient(good.at[1].set(7.5)))


def test_exported_code_gives_nan_in_place_of_an_error():
    exported = jax.export.export(jax.jit(wb.grad(past_the_end)))(1.5).call
    exec(wb.explain(past_the_end, 1.5).to_module(), module := {})
    for gradient in (exported, lambda x: module["value_and_grad"](x)[1]):
        np.testing.assert_equal([float(gradient(x)) for x in (1.5, 7.5)], [2, np.nan])


def test_an_error_that_the_function_catches_is_caught():
    def f(x):
        try:
            return past_the_end(x)
        except IndexError:
            return -x

    assert [wb.grad(f)(x) for x in (1.5, 7.5)] == [2, -1]


def test_a_number_argument_of_zero_raises_as_a_divisor():
    gradient = wb.grad(lambda x, h: x * (1 / h))
    assert gradient(1.0, 0.5) == 2
    with pytest.raises(ZeroDivisionError):
        gradient(1.0, 0.0)


def test_what_cannot_fail_is_not_checked():
    items = [float(k) for k in range(200)]

    def f(x):
        for k in range(1, 199):
            y = jnp.sin(x) * items[k + 1] + items[k - 1] + items[(7 * k) % 200] / k
            x = y * items[min(2 * k, 199)] + TABLE[k % 2, k // 100]
        return y + jnp.arange(3.0)[7]

    assert "callback" not in wb.grad(f).lower(1.0).as_text()


def last_value(rate):
    for day in range(200):
        width = jnp.sqrt(rate * day)
    return width


def last_of_some(rate):
    width, level = 0.0, 0.0
    for day in range(200):
        if day % 7 == 0:
            width = jnp.sqrt(rate * level)
        level = jnp.sin(level) + rate
    return width + level


def last_of_a_while(rate):
    level = 0.0 * rate
    while level < 9:
        root = jnp.sqrt(level)
        first, second = 2 * root, jnp.sin(root)
        level = level + rate
    return first * second


def last_of_a_nest(rate):
    for row in range(130):
        for column in range(130 if row < 0 else 9):
            width = jnp.sqrt(rate * (row + column))
    return width


def for_a_next_iteration(rate):
    speed, slow, total = 1.0, 1.0, 0.0
    for day in range(200):
        total = total + slow
        slow = 0.5 * slow + speed
        speed = jnp.sqrt(rate * (198 - day))
    return total


def last_two(rate):
    new = 0.0
    for day in range(200):
        old, new = new, jnp.sqrt(rate * day)
    return new - old


def drained(rate):
    height, speed, volume = 1.0, 1.0, 0.0
    while height > 0:
        volume = volume + speed
        height = height - 0.1 * rate
        speed = jnp.sqrt(height)
    return volume


@pytest.mark.parametrize(
    "f",
    [
        last_value,
        last_of_some,
        last_of_a_while,
        last_of_a_nest,
        last_two,
        for_a_next_iteration,
        drained,
    ],
)
@pytest.mark.sweep
def test_a_pole_in_an_unused_value_does_no_harm(f):
    expected = jax.value_and_grad(f)(1.7)
    assert np.isfinite(expected).all()
    for mode in ("tape", "tangents", "checkpoints"):
        assert_close(
            wb.value_and_grad(f, config=wb.Config(decisions={"mode": mode}))(1.7), expected
        )


@pytest.mark.parametrize("shape", [(50_000,), (25_000, 2)])
def test_the_steps_of_a_long_series_keep_their_digits(shape):
    stamps = 1.7e9 + 3600.7 * np.arange(50_000).reshape(shape)

    def f(rate, stamps):
        return jnp.sum(jnp.sin(rate * (stamps[1:] - stamps[:-1]))[::999])

    with jax.enable_x64(False):
        assert_close(wb.grad(f)(1e-3, stamps), jax.grad(f)(1e-3, stamps), 1e-5)


def test_a_count_that_would_overflow_is_not_wrapped():
    def f(x):
        count = 2**31 - 5000
        while x < 9:
            count, x = count + 1000, x + 1
        return count / 2**31 * x

    with jax.enable_x64(False):
        assert_close(wb.grad(f)(0.5), jax.grad(f)(0.5), 1e-6)
