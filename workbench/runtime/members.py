"""A loop whose members, under `vmap`, run in step until the last has finished.

Its test is `any_member`, which is never batched, and each member that has finished keeps its state
through `masked`. Without `vmap` neither costs anything.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir


def any_member(flags: Array, *, is_scalar: bool = True) -> Array:
    """Whether a flag holds anywhere, in any member of any enclosing `vmap`.

    If it `is_scalar` in each member, every axis of `flags` is one that a `vmap` has added.
    """
    found: Array = any_member_p.bind(flags, is_scalar=is_scalar)
    return found


def masked(running: Array, new: Array, old: Array) -> Array:
    """`new` where `running` holds, which it is known to do unless it is batched."""
    found: Array = masked_p.bind(running, new, old)
    return found


def _primitive(name: str, apply: Any, result_type: Any) -> core.Primitive:
    primitive = core.Primitive(name)
    primitive.def_impl(apply)
    primitive.def_abstract_eval(result_type)
    mlir.register_lowering(primitive, mlir.lower_fun(apply, multiple_results=False))
    return primitive


def _batched_mask(axis: Any, args: Any, dims: Any) -> Any:
    if all(dim is None for dim in dims):
        return masked(*args), None
    new, old = (batching.bdim_at_front(args[k], dims[k], axis.size) for k in (1, 2))
    if dims[0] is None:
        return masked(args[0], new, old), 0
    return lax.select(lax.broadcast_in_dim(args[0], new.shape, (0,)), new, old), 0


def _mask_jvp(args: Any, tangents: Any) -> Any:
    return masked(*args), masked(args[0], *map(ad.instantiate_zeros, tangents[1:]))


def _mask_transpose(cotangent: Any, running: Array, new: Any, old: Any) -> Any:
    if isinstance(cotangent, ad.Zero):
        return None, None, None
    zeros = jnp.zeros_like(cotangent)
    return (
        None,
        masked(running, cotangent, zeros) if ad.is_undefined_primal(new) else None,
        masked(running, zeros, cotangent) if ad.is_undefined_primal(old) else None,
    )


any_member_p = _primitive(
    "any_member",
    lambda flags, **_: jnp.any(flags),
    lambda flags, **_: flags.update(shape=(), sharding=None),
)
batching.fancy_primitive_batchers[any_member_p] = lambda axis, args, dims, **params: (
    any_member(*args, **params),
    None,
)

masked_p = _primitive("masked", lambda _, new, old: new, lambda _, new, old: new)
batching.fancy_primitive_batchers[masked_p] = _batched_mask
ad.primitive_jvps[masked_p] = _mask_jvp
ad.primitive_transposes[masked_p] = _mask_transpose
