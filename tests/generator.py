"""Seeded random programs with loops and branches, as source text.

A program takes a scalar `s`, a vector `v`, a matrix `m` and rows of `data`, and returns a scalar.
Its values stay moderate, so that any disagreement with JAX is a fault and not rounding.
"""

import random
from itertools import count

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import workbench as wb
from workbench.compiler.passes.order import BUILT_IN

WIDTH, ROWS = 3, 12

UNFORCED = ("coarsen", "partitions")

UNARY = [
    "jnp.sin({})", "jnp.tanh({})", "jnp.exp(-({})**2)", "jnp.sqrt(1 + ({})**2)", "jnp.abs({})",
    "jnp.log(1 + jnp.exp({}))", "1 / (1 + jnp.exp({}))", "jax.nn.relu({})", "-({})", "0.7 * ({})",
    "jnp.clip({}, -0.5, 0.8)", "jnp.atan({})", "lax.stop_gradient({})", "jax.nn.gelu({})",
    "(1.5 + jnp.cos({}))**1.7", "jnp.exp(jnp.sin({})) - 1", "lax.rsqrt(2 + jnp.sin({}))",
    "jnp.arcsinh({})", "jax.scipy.special.erf({})", "jnp.cbrt(2 + jnp.cos({}))",
]  # fmt: skip
BINARY = [
    "({} + {})", "({} - {})", "({} * jnp.tanh({}))", "({} / (2 + jnp.sin({})))",
    "jnp.maximum({}, {})", "jnp.minimum({}, {})", "jnp.logaddexp({}, {})",
    "(1.5 + jnp.sin({}))**jnp.tanh({})",
]  # fmt: skip
OF_VECTOR = [
    "jnp.sum({})", "jnp.mean({})", "({})[1]", "({})[-1]", "jnp.max({})", "(({}) @ m[0])",
    "jnp.prod(jnp.tanh({}))", "jnp.log(jnp.sum(jnp.exp({})))",
]  # fmt: skip
LINEAR = [
    "jnp.roll({}, 1)", "({})[::-1]", "(m @ ({}))", "(({}) @ m)", "({}).at[1].set(0.3)",
    "({}).at[0].add(s)", "(jnp.cumsum({}) / 3)", "jnp.pad(({})[1:], (0, 1))", "(0.9 * ({}))",
    "({})[jnp.array([2, 0, 0])]", "jnp.where(jnp.arange(3) > 0, {}, 0.1)",
    "(data.T @ (data @ ({}) - data[:, 0]) / 40)",
]  # fmt: skip


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = count()
        self.lines = []
        self.has_while = False

    def pick(self, *choices):
        return self.random.choice(choices)

    def write(self, level, line):
        self.lines.append("    " * level + line)

    def fresh(self, stem):
        return f"{stem}{next(self.numbers)}"

    def leaf(self, scope, kind):
        names = scope[kind]
        return self.random.choice(names[-2:] if self.random.random() < 0.6 else names)

    def expression(self, scope, kind, depth=2):
        def inner(own=kind):
            return self.expression(scope, own, depth - 1)

        roll = self.random.random()
        if depth <= 0 or roll < 0.15:
            return self.leaf(scope, kind)
        if roll < 0.4:
            return self.pick(*UNARY).format(inner())
        if roll < 0.7:
            return self.pick(*BINARY).format(inner(), inner(self.pick(kind, "s")))
        if roll < 0.85:
            return f"jnp.where({self.test(scope, self.pick(kind, 's'))}, {inner()}, {inner()})"
        if kind == "s":
            return self.pick(*OF_VECTOR).format(inner("v"))
        stacked = f"jnp.array([{inner('s')}, 1.0, {inner('s')}])"
        return self.pick(*LINEAR, stacked).format(inner())

    def test(self, scope, kind="s"):
        return f"({self.leaf(scope, kind)} {self.pick('<', '>')} {self.pick(-0.31, 0.13, 0.47)})"

    def update(self, name, kind, scope, outer, state):
        """The next value of a carry: of every class that the loop rules tell apart."""
        source = self.pick(outer, outer, scope)
        term, other = self.expression(source, kind, 1), self.leaf(state, kind)
        ratio = f"jnp.tanh({self.leaf(source, self.pick(kind, 's'))})"
        mixed = self.pick(*LINEAR).format(other) if kind == "v" else other
        anything = self.expression(scope, kind)
        test = self.test(scope, self.pick(kind, "s"))
        return self.pick(
            f"{name} + 0.1 * jnp.tanh({anything})",
            f"{name} - 0.1 * {term}",
            f"jnp.where({test}, {name} + 0.1 * {term}, {name})",
            f"{ratio} * {name} + 0.2 * {term}",
            f"{ratio} * {name} + 0.2 * {term}",
            f"{name} + 0.1 * ({mixed} - {name}) * {ratio}",
            f"0.5 * {mixed} + 0.1 * {term}",
            f"{name} * jnp.exp(0.05 * jnp.sin({term}))",
            f"jnp.maximum({name}, {term})",
            f"jnp.tanh({anything})",
            term,
            other,
        )

    def loop(self, level, scope, depth):
        style = self.pick("scan", "scan", "fori", "python", "masked", "while", "vmap")
        kinds = [self.pick("s", "v") for _ in range(self.pick(1, 1, 2, 3))]
        names = [self.fresh("c") for _ in kinds]
        carry, step = ", ".join(names) + ",", self.fresh("step")
        inits = "(" + ", ".join(self.leaf(scope, kind) for kind in kinds) + ",)"
        state = {k: [n for n, own in zip(names, kinds, strict=True) if own == k] for k in "sv"}
        outer = {kind: list(scope[kind]) for kind in "sv"}
        row = self.fresh("row")
        if style not in ("masked", "while") and self.random.random() < 0.6:
            outer["v"].append(row)
            outer["s"].append(f"{row}[0]")
        inner = {kind: outer[kind] + state[kind] for kind in "sv"}
        self.write(level, f"def {step}(state, {row}):")
        self.write(level + 1, f"{carry} = state")
        for _ in range(self.pick(0, 0, 1, 2)):
            self.statement(level + 1, inner, depth - 1)
        nexts = [self.update(n, k, inner, outer, state) for n, k in zip(names, kinds, strict=True)]
        stacked = self.expression(inner, self.pick("s", "v"), 1)
        self.write(level + 1, f"return ({', '.join(nexts)},), {stacked}")

        iterations, ys = self.pick(1, 2, 5, 9, ROWS), self.fresh("ys")
        if style in ("scan", "vmap"):
            call = f"lax.scan({step}, init, data[:{iterations}], reverse={self.pick(True, False)})"
            if style == "vmap":
                call = f"over_lanes(lambda init: {call}, {inits})"
            self.write(level, f"({carry}), {ys} = (lambda init: {call})({inits})")
            if self.random.random() < 0.4:
                scope["s"].append(f"jnp.mean({self.pick('', 'jnp.cos')}({ys})**2)")
        elif style == "fori":
            index = self.pick("i", "i + 1", "-i", "2 * i % 7", f"{iterations} - i")
            body = f"lambda i, state: {step}(state, data[{index}])[0]"
            self.write(level, f"{carry} = lax.fori_loop(0, {iterations}, {body}, {inits})")
        elif style == "python":
            self.write(level, f"({carry}), {ys} = unrolled({step}, {inits}, data[:{iterations}])")
            if self.random.random() < 0.4:
                scope["s"].append(f"jnp.mean({ys})")
        else:
            self.has_while |= style == "while"
            self.write(level, f"{carry} = run_{style}({step}, {inits}, {self.pick(0.137, 0.61)})")
        for kind in "sv":
            scope[kind] += state[kind]

    def branch(self, level, scope, depth):
        kind, name = self.pick("s", "v"), self.fresh("b")
        arms = [self.fresh("arm") for _ in range(self.pick(2, 2, 3))]
        for arm in arms:
            inner = {own: list(scope[own]) for own in "sv"}
            self.write(level, f"def {arm}():")
            if self.random.random() < 0.4:
                self.statement(level + 1, inner, depth - 1)
            self.write(level + 1, f"return {self.expression(inner, kind)}")
        if len(arms) == 2:
            self.write(level, f"{name} = lax.cond({self.test(scope)}, {', '.join(arms)})")
        else:
            index = f"jnp.floor(2.3 * {self.leaf(scope, 's')} + 1.01).astype(int)"
            self.write(level, f"{name} = lax.switch({index}, [{', '.join(arms)}])")
        scope[kind].append(name)

    def statement(self, level, scope, depth):
        roll = self.random.random()
        if depth > 0 and roll < 0.5:
            self.loop(level, scope, depth)
        elif depth >= 0 and roll < 0.7:
            self.branch(level, scope, depth)
        else:
            kind, name = self.pick("s", "v"), self.fresh("x")
            self.write(level, f"{name} = {self.expression(scope, kind)}")
            scope[kind].append(name)

    def program(self):
        scope = {"s": ["s", "v[2]"], "v": ["v", "m[1]"]}
        self.write(0, "def program(s, v, m, data):")
        self.loop(1, scope, 2)
        for _ in range(self.pick(0, 1, 2)):
            self.statement(1, scope, 2)
        terms = [f"jnp.sum(jnp.sin({k} + {x}))" for k, x in enumerate(scope["s"] + scope["v"])]
        self.write(1, f"return {' + '.join(terms)}")
        return "\n".join(self.lines)

    def config(self):
        """Most decisions are forced, since at these sizes the cost model would decline them."""
        decisions = {}
        for name, decision in sorted(BUILT_IN.decisions.items()):
            roll = self.random.random()
            is_xlas = decision.group == "codegen" and not name.startswith("kernel")
            if roll < 0.75 and name not in UNFORCED and not is_xlas:
                forced = roll < 0.6 and decision.choices == (True, False)
                decisions[name] = True if forced else self.pick(*decision.choices)
        return wb.Config(
            strict=True,
            segment_limit=self.pick(1, 6, 30, 1000, 1000),
            phi_calculus=self.random.random() < 0.93,
            decisions=decisions,
        )


def unrolled(step, state, rows):
    ys = []
    for k in range(len(rows)):
        state, y = step(state, rows[k])
        ys.append(y)
    return state, jnp.stack(ys)


def over_lanes(run, init):
    lanes = jax.vmap(lambda k: run(tuple(k * x for x in init)))(
        jnp.array([1.0, -0.6], init[0].dtype)
    )
    return jax.tree.map(lambda x: x[0] + 0.5 * x[1], lanes)


def run_masked(step, init, limit):
    def masked(state, _):
        old, done = state
        new, _ = step(old, None)
        done = done | (jnp.abs(jnp.sum(old[0] - init[0])) > limit)
        return (tuple(jnp.where(done, a, b) for a, b in zip(old, new, strict=True)), done), None

    return lax.scan(masked, (init, False), length=ROWS)[0][0]


def run_while(step, init, limit):
    return lax.while_loop(
        lambda state: (state[0] < ROWS) & (jnp.abs(jnp.sum(state[1][0] - init[0])) < limit),
        lambda state: (state[0] + 1, step(state[1], None)[0]),
        (0, init),
    )[1]


def generate(seed):
    """The generator that was used, and the source, function, arguments and config that it made."""
    generator = Generator(seed)
    source = generator.program()
    scope = dict(globals())
    exec(source, scope)
    rng = np.random.default_rng(seed)
    shapes = (), (WIDTH,), (WIDTH, WIDTH), (ROWS, WIDTH)
    args = [jnp.asarray(0.6 * rng.standard_normal(shape)) for shape in shapes]
    return generator, source, scope["program"], args, generator.config()
