"""`compare`: the coarsened gradient beside JAX's, timed and checked."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from workbench.experiments.log import LogPath, append
from workbench.experiments.timing import Call, interleaved, paired_ratio, relative_error
from workbench.passes import Context
from workbench.pipeline import launch
from workbench.pipeline.calls import name_of, unwrapped
from workbench.pipeline.config import Config, checked
from workbench.pipeline.transforms import (
    Argnums,
    Function,
    differentiated_positions,
    value_and_grad,
    wrapped_call,
)

BASELINE = "jit(grad)"
UNJITTED = "grad, no jit"
COARSENED = "coarsened"


class Executable(NamedTuple):
    call: Call
    compile_s: float
    temp_bytes: int | None


def compiled(
    fn: Function, args: Sequence[Any], argnums: Argnums, config: Config | None = None
) -> Executable:
    """`fn` under `jit`, at these arguments. Compile time runs from tracing to the executable."""
    positions = differentiated_positions(argnums, args)
    own = jax.device_put(wrapped_call(args, {}, positions, numbers_too=True)[0])
    leaves, tree = jax.tree.flatten(own)
    jitted = jax.jit(lambda *leaves: fn(*unwrapped(jax.tree.unflatten(tree, leaves))))
    start = time.perf_counter()
    context = Context(config := checked(config), jax.default_backend())
    options = launch.options_for(config, context)
    executable = launch.compiled_with(jitted.lower(*leaves), config, context, options)
    took = time.perf_counter() - start
    memory = executable.memory_analysis()
    return Executable(
        partial(executable, *leaves), took, memory.temp_size_in_bytes if memory else None
    )


def _baseline(f: Function, args: Sequence[Any], argnums: Argnums) -> dict[str, Executable]:
    plain = jax.value_and_grad(f, argnums)

    def unjitted() -> Any:
        with jax.disable_jit():
            return plain(*args)

    try:
        return {BASELINE: compiled(plain, args, argnums)}
    except (TypeError, ValueError):
        # JAX refuses Python's control flow with the one, and reversing a while loop with the other.
        return {UNJITTED: Executable(unjitted, 0.0, None)}


def measure(variants: Mapping[str, Executable]) -> pd.DataFrame:
    """A row for each variant. Speedups and errors are against the first."""
    results = {name: variant.call() for name, variant in variants.items()}
    samples = interleaved({name: variant.call for name, variant in variants.items()})
    first = next(iter(variants))
    rows = []
    for name, variant in variants.items():
        speedup, low, high = paired_ratio(samples[first], samples[name])
        rows.append(
            {
                "variant": name,
                "time_s": float(np.median(samples[name])),
                "speedup": speedup,
                "speedup_low": low,
                "speedup_high": high,
                "compile_s": variant.compile_s,
                "temp_bytes": variant.temp_bytes,
                "error": relative_error(results[name], results[first]),
            }
        )
    return pd.DataFrame(rows)


def compare(
    f: Function,
    *args: Any,
    argnums: Argnums = 0,
    config: Config | None = None,
    baseline: Function | None = None,
    log: LogPath | None = None,
) -> pd.DataFrame:
    """Time `value_and_grad(f)` beside `jax.jit(jax.value_and_grad(f))`, and check that they agree.

    Returns a row for each, with the columns `variant`, `time_s`, `speedup` and its 95% interval
    (`speedup_low`, `speedup_high`), `compile_s`, `temp_bytes`, and the relative `error`. With a
    path for `log`, the rows are also appended to the table `measurements` of that SQLite file.

    JAX differentiates `baseline` in place of `f`, if one is given. Where JAX cannot `jit` the
    gradient, it runs it an operation at a time, and the first variant's name says so.
    """
    settings = checked(config)
    ours = compiled(value_and_grad(f, argnums, config=settings), args, argnums, settings)
    table = measure({**_baseline(baseline or f, args, argnums), COARSENED: ours})
    if log is not None:
        append(log, "measurements", table.assign(config=settings.to_json()), name_of(f))
    return table
