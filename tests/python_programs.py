"""Programs in plain Python, one for each kind of control flow. Each takes a single number."""

import dataclasses
import functools
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from support import noise

PROGRAMS = {}


def program(f):
    PROGRAMS[f.__name__] = f
    return f


@program
def chain(x):
    if x < -1:
        y = -x
    elif -1 <= x < 0.5 and x != 0:
        y = x**2
    elif not x > 1 or x > 5:
        y = 3
    else:
        y = jnp.log(x)
    return y * x


@program
def values_of_and_or(x):
    return (x or 2.0) * (x > 0 and x**3) + (x if x > 1 else 1 if x > 0 else x * x)


@program
def guarded_singularity(x):
    length = jnp.linalg.norm(jnp.stack([x, 2 * x]))
    return x + (1 / length if length > 0 else 0.0)


@program
def guarded_singularity_before_a_loop(x):
    root, y = jnp.sqrt(x), x
    if x > 0:
        while y < 4:
            y = y + root
    return y * x


@program
def extremes(x):
    ranked = max([x, 1.0, -x], key=abs)
    ties = max(x, 0.0) + 2 * max(0.0, x) + 4 * min(x, 0.0, -x)
    return ties + ranked + max(jnp.stack([x, x * x, 0.9])) + abs(x - 1)


@program
def sums(x):
    data = noise(0, 100)
    filtered = sum(d * x for d in data if d > x)
    return filtered + sum([x**k for k in range(4)], 1.0) + sum(jnp.sin(x * data))


@program
def any_and_all(x):
    if any(x > k for k in (1, 2)) or all(jnp.array([x < 0, x < 1])):
        return x * x
    return x


@program
def first_set_in_the_loop(x):
    k = 0
    while True:
        last = jnp.cos(x + k)
        k += 1
        if last < 0:
            break
    return last * k


@program
def integer_becomes_float(x):
    total, k = 0, 0
    while k < 3 * abs(x):
        total, k = total + jnp.sin(x * k), k + 1
    return total * x


@program
def none_until_the_first_iteration(x):
    previous, y = None, x
    for k in range(400):
        if previous is not None:
            y = y + 0.01 * (y - previous) / (k + 1)
        previous = jnp.sin(y)
    return y


@program
def loop_else(x):
    for k in range(12):
        if k * x > 5:
            y = x * k
            break
    else:
        y = x**2
    while y < 3:
        y = y * y + 0.5
        if y > 2.5:
            break
    else:
        y = y * x
    return y


@program
def return_from_nested_loops(x):
    total = x
    for i in range(10):
        for j in range(i):
            if j % 3 == 2:
                continue
            total = total + 0.1 * x * j
            if total > 4:
                return total * i
        if total < -6:
            break
    return total**2


@program
def endless_loop_that_returns(x):
    y = x * x + 0.1
    while True:
        if y > 3:
            return y
        y = y * 1.5


@program
def views(x):
    total, weights = 0.0, [0.5**k for k in range(150)]
    for k, (w, row) in enumerate(zip(weights, reversed(noise(1, 150, 2)), strict=True), start=1):
        total += w * jnp.sin(row @ jnp.stack([x, 1.0])) / k
    for k in itertools.count(2, 3):
        total = total + x * x + 1
        if total > k / 9 + 3:
            break
    return total


@program
def traced_ranges(x):
    n, total = int(3 * abs(x)), 0.0
    for k in range(n, -2, -2):
        total += x * k
    for i, k in enumerate(reversed(range(1, n))):
        total += x**k * i
    return total


@program
def tables(x):
    edges, places, total = [(k, (3 * k + 1) % 140) for k in range(140)], noise(2, 140), 0.0
    for i, j in edges:
        total += (x * places[i] - places[j]) ** 2
    return total + [x, 2.0, x * x][round(x) % 3] + (1.0, 2.0)[int(x > 0)] * x


@program
def factorial_outgrows_an_integer(x):
    k, factorial, term, total = 0, 1, 1.0, 1.0
    while abs(term) > 1e-19:
        k += 1
        factorial *= k
        term = (3 * x) ** k / float(factorial)
        total += term
    return total


@program
def powers_of_the_index(x):
    total = 0.0
    for k in range(1, 200):
        neighbours = (k > 1) + (k < 199)
        total += neighbours * x * (-1) ** k * (k**12 / 2**k) / 1e12 + x * 10**-k
    return total


@program
def a_product_as_an_index(x):
    table, k, y = jnp.arange(40.0) * x, 0, x
    while y < 3 and k < 10:
        y, k = y + abs(table[2 * k + 1]) + (3 * k) % 2, k + 1
    return y


@program
def a_count_that_python_needs(x):
    n, y = 0, x
    for k in range(200):
        n += k % 2
        y = jnp.sin(y) + 0.1
    return jnp.sum(jnp.ones(n)) * y


@program
def loops_that_need_python(x):
    parts, named = [], {f"w{k}": k / 100 for k in range(0, 130, 2)}
    for k in range(130):
        parts.append(x * math.sin(k))
    y = sum(parts)
    for k in range(130):
        y = y + named.get(f"w{k}", 0.0) * x
    rng = np.random.default_rng(0)
    for _ in range(130):
        y = y + rng.normal() * x
    numbers = iter(range(1000))
    for _ in range(130):
        y = y + next(numbers) * x
    return y


@program
def containers(x):
    state, parts = {"x": x, "v": [1.0, x]}, []
    while state["x"] < 3:
        state["v"][0] += 0.1 * state["v"][1] ** 2
        state["x"] += state["v"][0]
    if x > 0:
        parts.append(x)
    else:
        parts.append(x * x)
    return state["x"] * parts[0]


class Point(NamedTuple):
    x: float
    y: float


@dataclasses.dataclass
class Ball:
    place: Point
    bounces: int = 0

    def move(self, step):
        self.place = Point(self.place.x + step, self.place.y - 0.4)
        if self.place.y < 0:
            self.place, self.bounces = self.place._replace(y=abs(step)), self.bounces + 1


class Spinning(Ball):
    __spin = 0.5

    def move(self, step):
        for _ in range(2):
            super().move(step * self.__spin)

    def __call__(self, x):
        return self.place.x if x > 0 else self.place.y * x


@program
def methods(x):
    ball = Spinning(Point(x, 1.0))
    while ball.bounces < 3:
        ball.move(x)
    return ball(x)


@program
def closures(x):
    total = 0.0

    def add(term, *, twice=False):
        nonlocal total
        if twice or term > 0:
            total += term

    scaled = functools.partial(add, twice=True)
    k = 0
    while k < x + 2:
        add(jnp.sin(x + k))
        scaled(x)
        k += 1
    return total * x


def huber(miss):
    if abs(miss) < 1:
        return miss**2 / 2
    return abs(miss) - 0.5


def halved(y):
    if y > 0:
        while not 0 < y < 1:
            y = y / 2
    return y


@program
def other_statements(x):
    y: float = x
    try:
        y = {"a": x}["b"]
    except KeyError:
        y = 2 * y
    try:
        with jax.named_scope("inner"):
            if x > 2:
                return x**3
    except KeyError:
        y = 0.0
    else:
        y = y / 3
    finally:
        y = y + 1
    match "twice":
        case "twice" if (n := 2) > 1:
            while (gap := 3 - y) > 0.5:
                y += gap / n
    return y * x


@program
def an_unused_variable_may_differ(x):
    if x > 0:
        label, scratch = "up", jnp.ones(3) * x
        y = scratch.sum()
    else:
        label, scratch = None, x  # noqa: F841
        y = scratch**2
    return y


@program
def step_doubling(x):
    n, y = 1, x
    while n * (1 + x * x) < 20:
        n *= 2
    for _ in range(n):
        y = y + jnp.sin(y) / n
    return y


@program
def insertion_sort(x):
    def ordered(a, b):
        if a < b:
            return [a, b]
        return [b, a]

    items = ordered(x, 0.5)
    items += [x * x, 1 - x]
    for i in range(2, 4):
        item, k = items[i], i
        while k > 0 and items[k - 1] > item:
            items[k] = items[k - 1]
            k -= 1
        items[k] = item
    return sum(k * item for k, item in enumerate(items))


@program
def keys(x):
    key, y = jax.random.key(0), x
    while y < 3:
        key, own = jax.random.split(key)
        y = y + jax.random.uniform(own) * (1 + x * x)
    return y
