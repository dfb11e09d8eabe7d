"""Programs that the IR cannot describe, which are left to JAX whole."""

from collections.abc import Iterator
from typing import Any

import jax
from jax.extend import core

from workbench import compat
from workbench.runtime.late import LATE_CALL


def _types(jaxpr: Any) -> Iterator[Any]:
    """Those of the values that the IR would have. What is inside a `shard_map` stays there."""
    yield from (var.aval for var in (*jaxpr.constvars, *jaxpr.invars))
    for eqn in jaxpr.eqns:
        yield from (var.aval for var in eqn.outvars)
        if eqn.primitive.name in ("jit", "scan", "while", "cond", LATE_CALL):
            for inner in core.jaxprs_in_params(eqn.params):
                yield from _types(inner)


def obstacle_in(jaxpr: Any) -> str | None:
    """Why the program is such a one, or None."""
    # JAX alone has no reverse mode for a while loop.
    has_while = any(eqn.primitive.name == "while" for eqn in compat.equations_in(jaxpr))
    for aval in set(_types(compat.open_jaxpr(jaxpr)[0])):
        if not isinstance(aval, jax.core.ShapedArray):
            continue
        if compat.is_spread(aval):
            return "the types of its arrays say how they are spread over devices"
        if aval.sharding.mesh.explicit_axes and not has_while:
            return "its mesh has explicit axes, along which a vmap may spread its arrays"
        if jax.dtypes.canonicalize_dtype(aval.dtype, allow_extended_dtype=True) != aval.dtype:
            return f"it computes in {aval.dtype} where JAX's 64-bit types are off"
    return None
