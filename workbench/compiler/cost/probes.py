"""Finding out what the installed XLA does, by compiling tiny programs. Nothing is timed."""

import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from workbench import compat

#: No code is run, so LLVM need not work on it.
_QUICKLY: dict[str, Any] = {"xla_backend_optimization_level": 0}


def _floats(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _compiled(function: Callable[..., Any], *args: Any, **options: Any) -> str:
    # What is found is kept, so it must not depend on how this process is being debugged.
    with compat.outside_any_trace(), compat.compiling_afresh(), jax.disable_jit(False):
        lowered = jax.jit(function).lower(*args)
        return lowered.compile(compiler_options=_QUICKLY | options).as_text() or ""


def _is_one_kernel(step: Callable[..., Any], state: Any, rows: Any = None) -> bool:
    """The HLO tags a loop that may be one kernel. Only the object files show that it is."""

    def loop(state: Any, rows: Any) -> Any:
        return lax.scan(step, state, rows, length=None if rows else 100)

    with tempfile.TemporaryDirectory() as folder:
        hlo = _compiled(loop, state, rows, xla_dump_to=folder)
        return "xla_cpu_small_call" in hlo and any(Path(folder).glob("*call*.o"))


def kernel_bytes() -> float:
    """The most that an iteration may read and write, in a loop that is one kernel."""
    for limit in (math.inf, 2**14, 2**10):
        # An iteration reads and writes its state, and this leaves a little for its counter.
        state = _floats(int(min(limit, 2**17) * 0.75) // 8)
        if _is_one_kernel(lambda x, _: (x * x + 1, None), state):
            return limit
    return 0


def stream_bytes() -> float:
    """The arrays that such a loop scans must be smaller than this, if it does several things."""

    def step(state: list[Array], rows: list[Array]) -> Any:
        return [x * rows[k % 2] for k, x in enumerate(state)], None

    for limit in (math.inf, 2**18, 2**15):
        rows = [_floats(int(min(limit, 2**22) * 0.75) // 4)] * 2
        if _is_one_kernel(step, [_floats()] * 9, rows):
            return limit
    return 0


def keeps_barriers() -> bool:
    """Whether an `optimization_barrier` lasts until fusion without being asked to."""
    hlo = _compiled(lambda x: lax.optimization_barrier(x * x) + 1, _floats(64))
    return hlo.count(" fusion(") > 1


PROBES: dict[str, Callable[[], Any]] = {
    probe.__name__: probe for probe in (kernel_bytes, stream_bytes, keeps_barriers)
}
