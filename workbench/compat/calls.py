"""A primitive that calls a jaxpr. Each transformation of JAX's makes it into more of itself."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.interpreters import batching, mlir

from workbench.compat import call_rules
from workbench.compat.checking import hide_from_checkify
from workbench.compat.private import private


class Destination(NamedTuple):
    """What a call is being lowered for."""

    platforms: tuple[str, ...]
    #: The code is to be saved, and perhaps run in another process.
    is_exported: bool = False
    #: XLA will divide its arrays among several devices.
    is_partitioned: bool = False


def _destination(ctx: Any) -> Destination:
    module, axes = ctx.module_context, ctx.module_context.axis_context
    if mesh := getattr(axes, "mesh", None):
        is_partitioned = any(n > 1 and x not in axes.manual_axes for x, n in mesh.shape.items())
    else:
        is_partitioned = getattr(axes, "num_devices", 1) > 1
    platforms = tuple(ctx.platforms or module.platforms)
    return Destination(platforms, module.lowering_parameters.for_export, is_partitioned)


def missing_for_calls() -> str | None:
    """A name without which this release of JAX can have no `call_primitive`."""
    return None if hasattr(core, "register_call_primitive_rules") else call_rules.missing()


def call_primitive(
    name: str, lowered: Callable[..., Callable[..., Any]], batch: Callable[..., Any]
) -> core.Primitive:
    """Its parameter `call_jaxpr` is closed, and `batch` is its batching rule.

    From the destination and the parameters, `lowered` gives the function to lower in its place.
    """
    primitive = core.Primitive(name)
    if missing_for_calls():
        return primitive

    def lowering(ctx: Any, *args: Any, **params: Any) -> Any:
        function = lowered(_destination(ctx), **params)
        return mlir.lower_fun(function, multiple_results=True)(ctx, *args)

    getattr(core, "register_call_primitive_rules", call_rules.register)(primitive)
    mlir.register_lowering(primitive, lowering)
    batching.fancy_primitive_batchers[primitive] = batch
    hide_from_checkify(primitive)
    return primitive


def batched_jaxpr(jaxpr: Any, axis: Any, dims: Sequence[int | None]) -> tuple[Any, list[Any]]:
    """A closed jaxpr for a batch, and the batch axis of each of its results."""
    if batch := private("jax._src.interpreters.batching.batch_jaxpr2"):
        batched, found = batch(jaxpr, axis, tuple(dims))
        return batched, list(found)
    avals = [
        x if dim is None else core.unmapped_aval(axis.size, dim, x)
        for x, dim in zip(jaxpr.in_avals, dims, strict=True)
    ]
    run = jax.vmap(core.jaxpr_as_fun(jaxpr), tuple(dims), axis_size=axis.size)
    return jax.make_jaxpr(run)(*avals), [0] * len(jaxpr.out_avals)
