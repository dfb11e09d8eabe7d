"""Gradients of densities whose data are bound, beside JAX's on all the rows.

    PYTHONPATH=tests python benchmarks/bound_data.py [DENSITY ...] [--rows 50000]

JAX gets the data as arguments or as constants, whichever is quicker. The first call counts binding,
summarising and compiling.
"""

import argparse
import statistics
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from densities import DENSITIES, SIZE, data_for

import workbench as wb
from workbench.diagnostics.timing import interleaved, paired_ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("densities", nargs="*", default=list(DENSITIES))
    parser.add_argument("--rows", type=int, default=50_000)
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    p, bind = jnp.asarray(np.random.default_rng(0).normal(size=SIZE) / 3), wb.bind
    speedups, firsts = [], []
    for name in options.densities:
        f = DENSITIES[name]
        data = jax.tree.map(jnp.asarray, data_for(f, options.rows))
        start = time.perf_counter()
        calls = {"ours": partial(jax.jit(wb.value_and_grad(bind(f, **data))), p)}
        _, ours = jax.block_until_ready(calls["ours"]())
        firsts.append(time.perf_counter() - start)
        calls["arguments"] = partial(jax.jit(jax.value_and_grad(f)), p, **data)
        calls["constants"] = partial(jax.jit(jax.value_and_grad(partial(f, **data))), p)
        theirs = calls["arguments"]()[1]
        times = interleaved(calls, budget_s=1)
        baseline = min(times["arguments"], times["constants"], key=np.median)
        speedups.append(paired_ratio(baseline, times["ours"]).median)
        print(
            f"{name:24} {np.median(baseline) * 1e3:7.2f} ms {speedups[-1]:8.1f}x, first call "
            f"{firsts[-1]:.1f} s, error {abs(ours - theirs).max() / abs(theirs).max():.0e}",
            flush=True,
        )
    print(
        f"JAX {jax.__version__}: geometric mean {statistics.geometric_mean(speedups):.1f}x, from "
        f"{min(speedups):.1f}x to {max(speedups):.0f}x; first call {np.median(firsts):.1f} s in "
        f"the median, and {max(firsts):.1f} s at most"
    )


if __name__ == "__main__":
    main()
