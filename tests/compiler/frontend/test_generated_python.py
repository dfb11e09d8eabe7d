"""Random Python programs with nested control flow agree with un-jitted `jax.grad`."""

import random
import runpy
from itertools import count

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, config, seeds

import workbench as wb

SEEDS = seeds(0, 12)
FLOATS = ["a", "b", "c", "s['u']", "v[0]"]


class Generator:
    """Values stay moderate and loops end. Thresholds are odd, so that no test is a near tie."""

    def __init__(self, seed):
        self.random, self.numbers, self.lines = random.Random(seed), count(), []

    def pick(self, *choices):
        return self.random.choice(choices)

    def number(self, scope, depth=2):
        if depth == 0 or self.random.random() < 0.2:
            return self.pick(*FLOATS, "p[0]", "p[1]", "p[2]", "0.3", *scope)
        x, y = (self.number(scope, depth - 1) for _ in "xy")
        return self.pick(
            f"({x} + {y}) / 2", f"jnp.sin({x} - {y})", f"{x} * jnp.tanh({y})", f"abs({x})",
            f"max({x}, {y})", f"min({x}, 0.77)", f"({x} if {self.test(scope, 0)} else {y})",
            f"helper({x}, {y})", f"data[n % 9] * {x}", f"0.9 * {x} + 0.1",
        )  # fmt: skip

    def test(self, scope, depth=1):
        x, limit = self.number(scope, 0), self.pick(-0.3137, 0.1311, 0.4793)
        simple = self.pick(f"{x} > {limit}", f"{x} < {limit}", f"-0.41 < {x} <= {limit}", "n % 2")
        if depth == 0 or self.random.random() < 0.6:
            return simple
        return f"({simple} {self.pick('and', 'or', 'and not')} {self.test(scope, 0)})"

    def block(self, level, scope, depth, in_loop):
        for _ in range(self.pick(1, 2, 2, 3)):
            self.statement(level, scope, depth, in_loop)

    def statement(self, level, scope, depth, in_loop):
        def write(line, deeper=0):
            self.lines.append("    " * (level + deeper) + line)

        roll, name = self.random.random(), f"i{next(self.numbers)}"
        if depth == 0 or roll < 0.3:
            target, value = self.pick(*FLOATS), self.number(scope)
            write(self.pick(f"{target} = {value}", f"{target} += 0.1 * jnp.cos({value})", "n += 1"))
        elif roll < 0.45:
            write(f"if {self.test(scope)}:")
            jumps = ["break", "continue"] * 2 if in_loop else []
            write(self.pick(*jumps, f"return a + {self.number(scope)}"), 1)
        elif roll < 0.7:
            for head in ["if {}:", *self.pick([], ["else:"], ["elif {}:"], ["elif {}:", "else:"])]:
                write(head.format(self.test(scope)))
                self.block(level + 1, scope, depth - 1, in_loop)
        else:
            style = self.pick("range", "range", "rows", "traced", "while", "endless")
            if style in ("while", "endless"):
                write(f"{name} = 0")
                write(f"while {'True' if style == 'endless' else self.test(scope)}:")
                write(f"{name} += 1", 1)
                write(f"if {name} > 4:", 1)
                write("break", 2)
            else:
                over = {"range": f"range({self.pick(2, 9)})", "traced": "range(n % 4)"}
                write(f"for {name} in {over.get(style, 'data')}:")
            self.block(level + 1, [*scope, f"({name} / 7)"], depth - 1, True)
            if self.random.random() < 0.2:
                write("else:")
                self.block(level + 1, scope, 0, in_loop)

    def program(self):
        self.block(1, [], 3, False)
        self.statement(1, [], 2, False)
        return "\n".join([HEAD, *self.lines, f"    return {' + '.join(FLOATS)} + n * p[0]\n"])


HEAD = """import jax.numpy as jnp

def helper(x, y):
    if x * x > 0.213:
        return jnp.log(x * x) / 9
    return y

def program(p, data):
    a, b, c, n = p[0], 0, 0.5, 0
    s, v = {'u': p[1]}, [p[2], 1]"""


@pytest.mark.sweep
@pytest.mark.parametrize("seed", SEEDS)
def test_agrees_with_unjitted_jax(seed, tmp_path):
    source = Generator(seed).program()
    print(source)
    (path := tmp_path / "program.py").write_text(source)
    program = runpy.run_path(str(path))["program"]
    ours = jax.jit(wb.value_and_grad(program, config=config()))
    rng = np.random.default_rng(seed)
    for _ in range(3):
        args = jnp.asarray(rng.uniform(-1, 1, 3)), jnp.asarray(rng.uniform(-1, 1, 9))
        value, slope = jax.value_and_grad(lambda *args: 1.0 * program(*args))(*args)
        got = ours(*args)
        assert_close(np.append(*got), np.append(value, slope))
    jax.clear_caches()
