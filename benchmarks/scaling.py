"""How the time to analyse a program grows with its size: python benchmarks/scaling.py"""

import random
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from workbench import Config
from workbench.compiler.pipeline.compilation import Compilation

Program = Callable[[Any, int], Any]


def irregular(x: Any, operations: int) -> Any:
    """Straight-line code with much reuse and no repetition."""
    choose, values = random.Random(0).choice, [x, jnp.cos(x)]
    kinds = [lax.add, lax.sub, lax.mul, lax.max, lambda a, _: lax.sin(a), lambda a, _: lax.tanh(a)]
    for _ in range(operations):
        values.append(choose(kinds)(values[-1], choose(values[-12:-1])))
    return values[-1].sum()


def repeated(x: Any, operations: int) -> Any:
    """A Python loop."""
    for k in range(operations // 4):
        x = jnp.sin(x) * (1 + 1 / (k + 2)) + jnp.cos(x)
    return x.sum()


def in_a_loop(x: Any, operations: int) -> Any:
    """One long loop body."""
    return lax.fori_loop(0, 100, lambda _, y: y + irregular(y, operations), x).sum()


def many_loops(x: Any, operations: int) -> Any:
    """A short loop for every ten operations, with its outputs summed."""
    for k in range(operations // 10):
        x, ys = lax.scan(lambda y, _, k=k, x=x: (jnp.sin(y * x + k), y), x, length=8)
        x = jnp.tanh(x + jnp.sum(ys * ys))
    return x.sum()


def analysis_seconds(program: Program, operations: int) -> float:
    """From the jaxpr to the generated code."""
    jaxpr = jax.make_jaxpr(lambda x: program(x, operations))(jnp.ones(32))
    start = time.perf_counter()
    compilation = Compilation.start("f", Config())
    compilation.capture(jaxpr, ["x"], [True], alone=True)
    compilation.simplify(compilation.pipeline.value)
    compilation.finish()
    return time.perf_counter() - start


if __name__ == "__main__":
    for program in (irregular, repeated, in_a_loop, many_loops):
        small, large = (analysis_seconds(program, n) for n in (1000, 10_000))
        print(f"{program.__name__:10} 1,000: {small:5.2f} s   10,000: {large:5.2f} s", flush=True)
