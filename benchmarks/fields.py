"""Gradients of the twenty programs in `field_programs.py`, beside JAX's."""

import argparse
import statistics

import jax
import jax.numpy as jnp
import numpy as np
from field_programs import ARGUMENTS

import workbench as wb

PROGRAMS = {f.__name__: f for f in ARGUMENTS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", default=list(PROGRAMS))
    jax.config.update("jax_enable_x64", True)
    speedups = []
    for name in parser.parse_args().programs:
        f = PROGRAMS[name]
        args = jax.tree.map(jnp.asarray, ARGUMENTS[f](np.random.default_rng(0)))
        theirs, ours = wb.compare(f, *args, log=None).itertuples()
        speedups.append(ours.speedup)
        print(
            f"{name:21} {theirs.time_s * 1e3:6.2f} ms {ours.speedup:6.2f}x, compiled in "
            f"{theirs.compile_s:.1f} → {ours.compile_s:.1f} s, "
            f"{theirs.temp_bytes / 1e6:.2f} → {ours.temp_bytes / 1e6:.2f} MB, {ours.status}",
            flush=True,
        )
    print(
        f"JAX {jax.__version__}: geometric mean {statistics.geometric_mean(speedups):.2f}x, "
        f"median {statistics.median(speedups):.2f}x, least {min(speedups):.2f}x"
    )


if __name__ == "__main__":
    main()
