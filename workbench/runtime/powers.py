"""Closed forms of affine recurrences (rules C6, C7 and C8).

None divides, so none has a singularity that the loop lacks. Each returns the final state and
whether it can be trusted. It cannot when a power overflows, or when the state is what is left
after large terms cancel: both happen if a mode grows that the loop never excites. Nor can it when a
power underflows beside a large state. The caller then runs the loop.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from workbench.runtime.maps import DenseMap, ScalarMap, ceiling, clamped, product
from workbench.runtime.predicates import everywhere

LARGEST_SCALAR_MAP = 3


def tolerated_cancellation(dtype: Any) -> float:
    """How much larger than the state its terms may be: a quarter of the digits."""
    return math.pow(jnp.finfo(dtype).eps, -0.25)


def _keeps_its_range(old: Array, new: Array) -> Array:
    """Whether `new` is not what a factor that has underflowed leaves of a large `old`."""
    info = jnp.finfo(new.dtype)
    return (jnp.abs(old) <= 1) | (jnp.abs(new) >= float(info.tiny / info.eps) * jnp.abs(old))


def _outlasts(terms: Array, left: Array) -> Array:
    """Whether what is `left` stands out from the rounding of its `terms`.

    It does not if the state is all in a mode that decays, and the powers are ruled by another.
    """
    return terms <= math.pow(tolerated_cancellation(left.dtype), 1.5) * left


def _squared(step: Any, size: int, dtype: Any) -> tuple[Any, Array]:
    """The square of a map, and whether it is sound.

    What cancels here is raised to a power afterwards, so little more is tolerated than the
    sqrt(size) that sums of mixed signs have anyway.
    """
    square, rows = step.squared(), step.row_sizes()
    scale = jnp.maximum(step.norm(rows), step.norm(square.row_sizes()))
    sound = step.reach(rows) <= 8 * math.sqrt(size) * scale
    whole = jnp.maximum(scale, jnp.maximum(step.norm(step.offset), step.norm(square.offset)))
    return square, jnp.all(sound & (whole < ceiling(dtype)))


def _in_range(*arrays: Array) -> Array:
    return jnp.all(jnp.stack([jnp.all(jnp.abs(x) < ceiling(x.dtype)) for x in arrays]))


def squarings(size: int, most: int) -> int:
    """How often to square a map that is applied up to `most` times.

    The last squarings of a large map cost more than applying it repeatedly, so they are left out.
    """
    if size <= LARGEST_SCALAR_MAP:
        return most.bit_length()
    return max(0, most.bit_length() - (size // 2).bit_length())


def affine_power(
    moved: Array, scaled: Array, offset: Array, start: Array, iterations: Any, *, most: int
) -> tuple[Array, Array]:
    """The state after `iterations` <= `most` steps of x -> (moved + scaled) @ x + offset (rule C6).

    Leading axes are independent members, and may each have their own `iterations`.
    """
    size, dtype = start.shape[-1], start.dtype
    kind: Any = ScalarMap if size <= LARGEST_SCALAR_MAP else DenseMap
    rounds = squarings(size, most)
    offset = jnp.broadcast_to(offset, np.broadcast_shapes(offset.shape, scaled.shape[:-1]))

    def applied(step: Any, x: Any, taken: Array) -> tuple[Any, Array]:
        new = step.apply(x)
        scale = jnp.maximum(step.norm(x), step.norm(new))
        reach, left = step.reach(x), jnp.maximum(step.norm(new), step.norm(step.offset))
        sound = (reach <= tolerated_cancellation(dtype) * scale) & (scale < ceiling(dtype))
        sound &= _outlasts(reach, left) if size > 1 else True
        sound &= _keeps_its_range(step.norm(x), step.norm(new))
        return step.chosen(taken, new, x), jnp.all(sound | ~taken)

    def square(state: Any, _: None) -> Any:
        step, x, left, trusted = state
        x, sound = applied(step, x, left % 2 == 1)
        step, whole = _squared(step, size, dtype)
        return (step, x, left // 2, trusted & sound & (whole | jnp.all(left < 2))), None

    def repeat(state: Any, count: Array) -> Any:
        x, sound = applied(step, state[0], count < left)
        return (x, state[1] & sound), None

    trusted = _in_range(moved + scaled, offset, start)
    state = (
        kind.of(moved, scaled, offset),
        kind.split(clamped(start)),
        jnp.asarray(iterations),
        trusted,
    )
    (step, x, left, trusted), _ = lax.scan(square, state, length=rounds)
    if most >> rounds:
        (x, trusted), _ = lax.scan(
            repeat, (x, trusted), jnp.arange(most >> rounds, dtype=left.dtype)
        )
    return kind.joined(x), everywhere(trusted)


def scalar_power(
    moved: Array, scaled: Array, offset: Array, start: Array, iterations: Any, *, most: int
) -> tuple[Array, Array]:
    """`affine_power` of x -> (moved + scaled) * x + offset, element by element."""
    moved, scaled = (jnp.expand_dims(part, (-1, -2)) for part in (moved, scaled))
    offset, start = (jnp.expand_dims(part, -1) for part in (offset, start))
    x, trusted = affine_power(moved, scaled, offset, start, iterations, most=most)
    return x[..., 0], trusted


def is_sound(growth: Array, start: Array, first: Array, final: Array) -> Array:
    """Whether `final` is more than what is left when the terms that grow most have cancelled."""
    fed = jnp.maximum(jnp.abs(start), jnp.abs(first))
    scale = jnp.maximum(fed, jnp.abs(final))
    kept = jnp.abs(growth) * fed <= tolerated_cancellation(final.dtype) * scale
    return kept & (scale < ceiling(final.dtype)) & _keeps_its_range(fed, final)


def _tables(moved: Array, scaled: Array, count: int) -> tuple[Array, Array, Array]:
    """About sqrt(count) falling powers each of A**width and of A; and whether they are sound."""
    size, dtype, doublings = scaled.shape[-1], scaled.dtype, count.bit_length() // 2
    short = DenseMap.of(moved, scaled, jnp.zeros(scaled.shape[:-1], dtype))
    long, whole = lax.scan(lambda step, _: _squared(step, size, dtype), short, length=doublings)
    far = _falling_powers(long, -(-count // 2**doublings))
    near = _falling_powers(short, 2**doublings)
    growth = jnp.max(jnp.abs(far)) * jnp.max(jnp.abs(near))
    return far, near, jnp.all(whole) & _in_range(moved + scaled, growth)


def falling_powers(moved: Array, scaled: Array, *, count: int) -> tuple[Array, Array]:
    """a**(count - 1), ..., a, 1 for each element of a = moved + scaled."""
    far, near, sound = _tables(moved[..., None, None], scaled[..., None, None], count)
    powers = clamped(far[:, None, ..., 0, 0] * near[None, ..., 0, 0])
    return powers.reshape(-1, *scaled.shape)[-count:], everywhere(sound)


def forced_power(moved: Array, scaled: Array, forcing: Array, start: Array) -> tuple[Array, Array]:
    """The state after x -> (moved + scaled) @ x + b, for each row b of `forcing` (rule C7).

    Row k * width + j from the end is weighted by A**(k * width) @ A**j, so two short tables of
    powers stand for all n.
    """
    far, near, sound = _tables(moved, scaled, len(forcing) + 1)
    spare = jnp.zeros((len(far) * len(near) - len(forcing) - 1, *start.shape), start.dtype)
    grid = jnp.concatenate([spare, start[None], forcing]).reshape(len(far), len(near), *start.shape)
    parts = clamped(product("w...ij,kw...j->k...i", near, grid))
    x = product("k...ij,k...j->...i", far, parts)

    growth = jnp.max(jnp.abs(far)) * jnp.max(jnp.abs(near))
    first = jnp.max(jnp.abs(forcing[: len(near)]), axis=0)
    sound &= is_sound(growth, *map(DenseMap.norm, (start, first, x)))
    terms = growth * DenseMap.norm(start)
    fed = len(near) * DenseMap.norm(jnp.max(jnp.abs(parts[1:]), axis=0, initial=0))
    is_forced = fed >= jnp.finfo(x.dtype).eps * terms
    return x, everywhere(sound & (is_forced | _outlasts(terms, DenseMap.norm(x))))


def _falling_powers(step: DenseMap, count: int) -> Array:
    """A**(count - 1), ..., A, I."""

    def next_power(power: Array, _: None) -> tuple[Array, Array]:
        more = product("...ij,...jk->...ik", step.deviation, power)
        return clamped(step.shift[..., None] * power + more), power

    eye = jnp.eye(step.shift.shape[-1], dtype=step.shift.dtype)
    first = jnp.broadcast_to(eye, step.deviation.shape)
    return lax.scan(next_power, first, length=count, reverse=True)[1]


def varying_power(ratios: Array, forcing: Array, start: Array) -> tuple[Array, Array]:
    """The state after x -> a * x + b, for each pair of rows a and b (rule C8).

    About sqrt(n) blocks of steps are composed side by side, and then applied in turn.
    """
    width = math.isqrt(len(ratios) - 1) + 1
    blocks = -(-len(ratios) // width)
    padding = [(0, width * blocks - len(ratios))] + [(0, 0)] * start.ndim
    limit = ceiling(start.dtype)

    def grid(rows: Array, identity: int) -> Array:
        rows = jnp.pad(clamped(rows), padding, constant_values=identity)
        return rows.reshape(blocks, width, *start.shape).swapaxes(0, 1)

    def compose(block: Any, row: Any) -> Any:
        (ratio, offset, largest), (a, b) = block, row
        ratio, offset = clamped(a * ratio), clamped(a * offset + b)
        sizes = jnp.abs(jnp.stack([largest, a, b, ratio, offset]))
        return (ratio, offset, lax.stop_gradient(jnp.max(sizes, axis=0))), None

    def apply(state: Any, block: Any) -> Any:
        (x, sound), (ratio, offset, largest) = state, block
        new = ratio * x + offset
        scale = jnp.maximum(jnp.abs(x), jnp.abs(new))
        sound &= jnp.abs(offset) <= tolerated_cancellation(x.dtype) * scale
        sound &= _keeps_its_range(x, new)
        return (clamped(new), sound & (jnp.maximum(scale, largest) < limit)), None

    ones = jnp.ones((blocks, *start.shape), start.dtype)
    maps, _ = lax.scan(compose, (ones, 0 * ones, ones), (grid(ratios, 1), grid(forcing, 0)))
    (x, sound), _ = lax.scan(apply, (clamped(start), jnp.ones(start.shape, bool)), maps)
    return x, everywhere(sound)
