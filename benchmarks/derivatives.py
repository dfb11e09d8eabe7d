"""Jacobians, Hessians and Hessian-vector products of `coarsen(f)`, beside those of `f`.

    python benchmarks/derivatives.py [PROGRAM ...] [--size large]

Each is taken in the first argument. If that has more than `DIRECTIONS` numbers, `jacfwd` and
`hessian` are taken in its first so many.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

import workbench as wb
from workbench.diagnostics.timing import interleaved, paired_ratio
from workbench.gallery import BENCHMARKS, EXAMPLES

Function = Callable[..., Any]
DIRECTIONS = 4


def in_a_few(transform: Function, f: Function) -> Function:
    def derivative(x: Array, *rest: Any) -> Any:
        return transform(lambda few: f(x.at[:DIRECTIONS].set(few), *rest))(x[:DIRECTIONS])

    return derivative


def hessian_times_vector(f: Function) -> Function:
    def product(x: Array, *rest: Any) -> Any:
        vector = np.random.default_rng(0).normal(size=x.shape)
        return jax.jvp(lambda x: jax.grad(f)(x, *rest), (x,), (vector,))[1]

    return product


WAYS: dict[str, Function] = {
    "jacrev": jax.jacrev,
    "jacfwd": partial(in_a_few, jax.jacfwd),
    "product": hessian_times_vector,
    "hessian": partial(in_a_few, jax.hessian),
}


def measured(way: Function, f: Function, first: Any, *rest: Any) -> tuple[float, float, float]:
    """JAX's time, the speedup and the relative error."""
    x, shaped = ravel_pytree(first)
    calls = {
        name: partial(jax.jit(way(lambda x, *rest, g=g: g(shaped(x), *rest))), x, *rest)
        for name, g in (("theirs", f), ("ours", wb.coarsen(f)))
    }
    theirs, ours = (np.asarray(call()) for call in calls.values())
    times = interleaved(calls, rounds=9, budget_s=1)
    error = abs(ours - theirs).max() / abs(theirs).max()
    return float(np.median(times["theirs"])), paired_ratio(*times.values()).median, error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", default=BENCHMARKS)
    parser.add_argument("--size", choices=["small", "large"], default="large")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    speedups: dict[str, list[float]] = {name: [] for name in WAYS}
    for name in options.programs:
        example, cells = EXAMPLES[name], []
        smallest = next(iter(example.sizes))
        f, args = example.at(options.size if options.size in example.sizes else smallest)
        for way in WAYS:
            seconds, speedup, error = measured(WAYS[way], f, *args)
            speedups[way].append(speedup)
            cells.append(f"{way} {seconds * 1e3:6.1f} ms {speedup:6.2f}x, error {error:.0e}")
        print(f"{name:16}", *cells, sep=" | ", flush=True)
        jax.clear_caches()
    means = (f"{way} {statistics.geometric_mean(x):.2f}x" for way, x in speedups.items())
    print(f"JAX {jax.__version__}: geometric means:", ", ".join(means))


if __name__ == "__main__":
    main()
