"""The benchmark: every gallery program, with and without phi-calculus, beside JAX."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax

from workbench.experiments.compare import BASELINE, COARSENED, compiled, measure
from workbench.experiments.timing import seconds
from workbench.frontend.jaxprs import capture
from workbench.gallery import Example
from workbench.ir.nodes import Loop, Region
from workbench.pipeline.config import Config
from workbench.pipeline.transforms import Function, value_and_grad

WITHOUT_PHI = "without phi"

#: Operation by operation, a gradient takes up to a millisecond for each operation of the value.
_MOST_EAGER_OPERATIONS = 12_000


def benchmark(example: Example, size: str, config: Config, *, eager: bool = True) -> dict[str, Any]:
    """One row of the benchmark, in float64. Times are in seconds; speedups are over `jit(grad)`."""
    with jax.enable_x64(True):
        (f, args), twin = example.at(size), example.baseline(size)
        variants = {
            BASELINE: jax.value_and_grad(twin),
            WITHOUT_PHI: value_and_grad(f, config=replace(config, phi_calculus=False)),
            COARSENED: value_and_grad(f, config=config),
        }
        executables = {}
        for name, variant in variants.items():
            # JAX caches the trace of a function, which would flatter all but the first variant.
            jax.clear_caches()
            executables[name] = compiled(variant, args, 0, None if name == BASELINE else config)
        table = measure(executables).set_index("variant")
        return {
            "program": example.name,
            "size": size,
            "eager_s": _eager_seconds(twin, args) if eager else None,
            "jit_s": table.time_s[BASELINE],
            "without_phi": table.speedup[WITHOUT_PHI],
            "with_phi": table.speedup[COARSENED],
            "jit_compile_s": table.compile_s[BASELINE],
            "compile_s": table.compile_s[COARSENED],
            "jit_temp_bytes": float(table.temp_bytes[BASELINE] or 0),
            "temp_bytes": float(table.temp_bytes[COARSENED] or 0),
            "error": table.error.max(),
        }


def _eager_seconds(f: Function, args: Sequence[Any]) -> float | None:
    """The paper's kind of baseline: each operation is dispatched from Python, in loops too."""
    jaxpr = jax.make_jaxpr(f)(*args)
    inputs = len(jaxpr.in_avals)
    if (
        _operations_run(capture("f", jaxpr, [None] * inputs, [False] * inputs).body)
        > _MOST_EAGER_OPERATIONS
    ):
        return None
    with jax.disable_jit():
        return min(seconds(lambda: jax.value_and_grad(f)(*args)) for _ in range(2))


def _operations_run(region: Region) -> int:
    inner = ((op, max(map(_operations_run, op.regions), default=1)) for op in region.ops)
    return sum(count * (op.length or 1) if isinstance(op, Loop) else count for op, count in inner)
