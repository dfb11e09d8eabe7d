"""Primitives of our own, with their rules."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir


def linear_primitive(
    name: str,
    *,
    apply: Callable[..., Any],
    result_types: Callable[..., Any],
    transpose: Callable[..., Any],
    batch: Callable[..., Any],
) -> core.Primitive:
    """A primitive with its own transpose, which gets None for a cotangent known to be zero.

    Its lowering and its derivative are those of `apply`.
    """

    def jvp(primals: Any, tangents: Any, **params: Any) -> Any:
        moved = [k for k, x in enumerate(tangents) if not isinstance(x, ad.Zero)]

        def partly(*some: Any) -> Any:
            given = dict(zip(moved, some, strict=True))
            return apply(*(given.get(k, x) for k, x in enumerate(primals)), **params)

        return jax.jvp(partly, [primals[k] for k in moved], [tangents[k] for k in moved])

    def transposed(cotangents: Any, *args: Any, **params: Any) -> Any:
        known = [None if ad.is_undefined_primal(arg) else arg for arg in args]
        given = [None if isinstance(ct, ad.Zero) else ct for ct in cotangents]
        if all(ct is None for ct in given):
            return [None] * len(args)
        results = transpose(given, *known, **params)
        return [ct if arg is None else None for arg, ct in zip(known, results, strict=True)]

    primitive = core.Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(apply)
    primitive.def_abstract_eval(result_types)
    mlir.register_lowering(primitive, mlir.lower_fun(apply, multiple_results=True))
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transposed
    batching.fancy_primitive_batchers[primitive] = lambda axis, args, dims, **params: batch(
        axis.size, args, dims, **params
    )
    return primitive


def wide_primitive(
    name: str, *, apply: Callable[..., Any], on_tpu: Callable[..., Any]
) -> core.Primitive:
    """A primitive that has 64-bit types inside and no derivative. Leading axes are members."""

    def widely(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **params: Any) -> Any:
            with jax.enable_x64(True):
                return function(*args, **params)

        return call

    def batched(axis: Any, args: Any, dims: Any, **params: Any) -> Any:
        def in_front(x: Any, dim: int | None) -> Any:
            if dim is not None or not axis.explicit_mesh_axis:
                return batching.bdim_at_front(x, dim, axis.size)
            # A constant's type names no mesh, and JAX would leave it whole on each device.
            spec = jax.P(axis.explicit_mesh_axis, *jax.typeof(x).sharding.spec)
            return jax.lax.broadcast(x, (axis.size,), out_sharding=spec)

        rows = map(in_front, args, dims)
        return primitive.bind(*rows, **params), 0

    def result_type(*types: Any, **params: Any) -> Any:
        """Tracing also tells how the result is spread over devices."""
        return jax.make_jaxpr(partial(apply, **params))(*types).out_avals[0]

    primitive = core.Primitive(name)
    primitive.def_impl(widely(apply))
    primitive.def_abstract_eval(widely(result_type))
    for platform, own in {None: apply, "tpu": on_tpu}.items():
        lowering = mlir.lower_fun(own, multiple_results=False)
        mlir.register_lowering(primitive, widely(lowering), platform)
    batching.fancy_primitive_batchers[primitive] = batched
    return primitive


@jax.custom_jvp
def _one_minus_square(x: jax.Array) -> jax.Array:
    return (1 + x) * (1 - x)


_one_minus_square.defjvps(lambda tangent, _, x: -2 * x * tangent)
#: As in the derivative of tanh, for which some releases have a primitive.
one_minus_square: Callable[[jax.Array], jax.Array] = getattr(
    jax.lax, "one_minus_square", _one_minus_square
)
