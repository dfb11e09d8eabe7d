"""Seeded notebooks: a loop of 0 to 300 iterations that reads globals, which later cells change.

Each has a twin in JAX's own terms, which takes the globals as arguments. Some iterations make an
array far larger than the loop's state, so that doing them all at once would show in the memory.
"""

import linecache
import random
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

#: How the program spells a number `c`, and how a later cell sets it to `new`.
PLACES = {
    "rate": "rate = new",
    "settings['rate']": "settings['rate'] = new",
    "model.rate": "model.rate = new",
    "helper()": "rate = new",
    "rates[1]": "rates[1] = new",
    "array[0]": "array[0] = new",
}
#: Of the parameters `p` and the row `x`. Those with no `p` need no tape.
TERMS = [
    "x", "p * x", "jnp.tanh(p + x)", "jnp.cos(x[:, None] - x).mean(0)", "p * jnp.sort(x)",
    "jnp.abs(jnp.fft.fft(x)) / len(x)", "jnp.cos(jnp.outer(x, x)) @ p / len(x)", "weights @ x",
    "jnp.sort(jnp.outer(x, x), 0)[0]", "(jnp.outer(x, x).T @ jnp.outer(x, x)).mean(1)",
]  # fmt: skip
#: Of the state `s`, a term `t` and the number `c`.
UPDATES = [
    "s + 0.01 * {c} * t", "0.9 * s + {c} * t", "jnp.tanh(p) * s + {c} * t", "{c} * t + p",
    "jnp.tanh(weights @ s + {c} * t)", "s + 0.1 * {c} * (jnp.roll(s, 1) - s) * jnp.cos(p[0])",
    "jnp.maximum(s, {c} * t * p)", "jnp.cos(x) * s + {c} * t", "s - 0.01 * {c} * x * (x @ s - t)",
]  # fmt: skip
#: Sums over closed-over `data`, whose addends nearly cancel in each row when `m` is near 2.
DEVIANCES = [
    "jnp.sum(data / m - jnp.log(data / m) - 1)", "jnp.sum(data * jnp.log(data / m) - data + m)",
    "jnp.mean((m / data) ** 40)", "jnp.sum((data - m) ** 2)",
]  # fmt: skip

LOOPS = {
    "python": """
    for i in range({n}):
        x = rows[i]
{body}
        width = jnp.sqrt(i * (1 + p[0] ** 2))
""",
    "while": """
    i = 0 * p.argmax()
    while i < {n}:
        x = rows[i]
{body}
        width = jnp.sqrt(i * (1 + p[0] ** 2))
        i = i + 1
""",
    "scan": """
    def step(s, x):
{body}
        return s, None
    s = lax.scan(step, s, rows[:{n}])[0]
    width = jnp.sqrt(({n} - 1) * (1 + p[0] ** 2)) if {n} > 1 else 0.0
""",
}
PROGRAM = """
def helper():
    return rate

def {name}(p, rows{more}):
    s, m = 0.5 * p, 2 + 1e-4 * p[0]
{loop}
    return jnp.sum(jnp.arcsinh(s)) + {last}
"""


class Notebook:
    def __init__(self, seed):
        pick = (rng := random.Random(seed)).choice
        self.length = pick([0, 1, 2, rng.randrange(3, 16), *rng.choices(range(301), k=4)])
        self.style, self.place = pick([*LOOPS, "scan"]), pick(list(PLACES))
        self.members, self.changes = pick([None, None, 3, 48]), pick([0, 0, 1, 3])
        self.is_wide, self.way = rng.random() < 0.4, pick(["grad", "grad", "coarsen"])
        width, draw = pick([2, 5, 20, 48]), np.random.default_rng(seed).normal
        dtype = np.float64 if self.is_wide else np.float32
        self.names = {
            "jax": jax,
            "jnp": jnp,
            "lax": lax,
            "__name__": "__main__",
            "rate": 0.3,
            "settings": {"rate": 0.3},
            "model": SimpleNamespace(rate=0.3),
            "rates": [0, 0.3],
            "array": np.full(2, 0.3, dtype),
            "weights": (draw(size=(width, width)) / width).astype(dtype),
            "data": (2 + pick([0.002, 0.1]) * draw(size=600)).astype(dtype),
        }
        batch = (self.members,) if self.members else ()
        self.args = 0.5 * draw(size=width), 0.5 * draw(size=(*batch, max(self.length, 1), width))
        self.args = [x.astype(dtype) for x in self.args]
        term, update, is_branched = pick(TERMS), pick(UPDATES), rng.random() < 0.2
        # `width` is unset with no iteration, and has an infinite derivative in the first.
        has_width = rng.random() < 0.3 and (self.length != 1 or self.style == "scan")
        self.raises = has_width and not self.length and self.style != "scan"
        last = " + ".join(["width"] * has_width + [pick([*DEVIANCES, *["0"] * 6])])

        def source(name, style, number, more=""):
            new = update.format(c=number)
            if is_branched:
                chosen = f"jnp.where(x[0] > 0, {new}, s)"
                new = chosen if style == "scan" else f"({new}) if x[0] > 0 else s"
            loop = LOOPS[style].format(n=self.length, body=f"        t = {term}\n        s = {new}")
            return PROGRAM.format(name=name, more=more, loop=loop, last=last)

        self.source = source("program", self.style, self.place)
        self._run(self.source + source("twin", "scan", "c", ", c, weights, data"), f"<cell {seed}>")

    def _run(self, source, file):
        linecache.cache[file] = len(source), None, source.splitlines(True), file
        exec(compile(source, file, "exec"), self.names)

    def change(self, new):
        self.names["new"] = new
        exec(PLACES[self.place], self.names)

    def batched(self, function):
        """With `vmap` outside it, over the rows, if the notebook has a batch."""

        def mapped(p, rows, *more):
            return jax.vmap(lambda own: function(p, own, *more))(rows)

        return mapped if self.members else function

    def twins_args(self):
        return *self.args, eval(self.place, self.names), self.names["weights"], self.names["data"]
