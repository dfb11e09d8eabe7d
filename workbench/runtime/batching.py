"""Batching code that branches, and code that holds more in memory than the user's own would.

Under `vmap`, JAX's `cond` gives each member a copy of all that its arms read, and puts in a
`stop_gradient` that cannot be transposed, as the code of a derivative rule has to be.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.extend.core.primitives import cond_p, stop_gradient_p
from jax.interpreters import ad, batching, mlir

from workbench import compat

Dims = Sequence[int | None]

#: An array of more elements that the members of a batch share is not copied for each.
LARGEST_COPIED = 256
#: A batch is taken in chunks only if an array would be larger than this, and then within it.
_CHUNK_BYTES = 2**24


def _bytes(aval: Any) -> int:
    return int(getattr(aval, "size", 0) * getattr(getattr(aval, "dtype", None), "itemsize", 0))


def _largest(jaxpr: Any) -> int:
    """The bytes of the largest array that it makes, at any depth."""
    eqns = compat.equations_in(jaxpr)
    return max((_bytes(x.aval) for eqn in eqns for x in eqn.outvars), default=0)


def _has_any(jaxpr: Any, primitives: Container[Any]) -> bool:
    return any(eqn.primitive in primitives for eqn in compat.equations_in(jaxpr))


def _is_spread(axis: Any) -> bool:
    return bool(axis.spmd_name or axis.explicit_mesh_axis)


def batched(jaxpr: Any, axis: Any, dims: Dims) -> tuple[Any, list[Any]]:
    """A closed jaxpr for a batch, and the batch axis of each of its results."""
    if not _has_any(jaxpr, [cond_p]):
        return compat.batched_jaxpr(jaxpr, axis, dims)
    found, axes = compat.batched_jaxpr(_swapped(jaxpr, {cond_p: _sharing_p}), axis, dims)
    return _swapped(found, {_sharing_p: cond_p, stop_gradient_p: _detached_p}), axes


def chunk_size(one: Any, batch: Any, axis: Any, allowed: float) -> int | None:
    """The members to take at a time, if all at once would need an array of over `allowed` bytes."""
    largest, ends = _largest(batch), map(_bytes, (*batch.in_avals, *batch.out_avals))
    if largest <= max(_CHUNK_BYTES, allowed, _largest(one), *(2 * x for x in ends)):
        return None
    can_split = axis.size > 1 and not one.effects and not _is_spread(axis)
    return max(1, axis.size * _CHUNK_BYTES // largest) if can_split else None


def in_chunks(function: Callable[..., Any], args: Sequence[Any], dims: Dims, size: int) -> Any:
    """`function` for each member, with the results' batch axes first."""
    pairs = list(zip(args, dims, strict=True))

    def member(own: list[Any]) -> Any:
        return function(*(x if y is None else y for x, y in zip(args, own, strict=True)))

    rows = [None if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in pairs]
    return lax.map(member, rows, batch_size=size)


def _swapped(jaxpr: Any, primitives: Mapping[Any, Any]) -> Any:
    def changed(eqn: core.JaxprEqn) -> Any:
        inner = compat.with_jaxprs(eqn, lambda x: _swapped(x, primitives))
        return inner.replace(primitive=primitives.get(eqn.primitive, eqn.primitive))

    return compat.with_equations(jaxpr, changed) if _has_any(jaxpr, primitives) else jaxpr


def _shared(axis: Any, args: Sequence[Any], dims: Dims, *, branches: Any, **params: Any) -> Any:
    """A member that does not take an arm runs it on the operands of one that does.

    Its results are dropped, so its cotangent is zero, and it adds no NaN to a shared operand's.
    """
    shared = (x for x, dim in zip(args, dims, strict=True) if dim is None)
    is_dear = any(jnp.size(x) > LARGEST_COPIED for x in shared) and dims[0] is not None
    if not is_dear or params or _is_spread(axis) or any(arm.effects for arm in branches):
        return batching.fancy_primitive_batchers[cond_p](
            axis, args, dims, branches=branches, **params
        )
    index, *operands = (
        x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(args, dims, strict=True)
    )
    axes = tuple(None if dim is None else 0 for dim in dims[1:])

    def results_of(number: int, arm: Any) -> Any:
        taken = index == number

        def borrowed(x: Any) -> Any:
            other = lax.dynamic_index_in_dim(x, jnp.argmax(taken), allow_negative_indices=False)
            return lax.select(_spread(taken, x), x, jnp.broadcast_to(other, x.shape))

        def run() -> Any:
            own = [x if dim is None else borrowed(x) for x, dim in zip(operands, axes, strict=True)]
            members = jnp.zeros(axis.size)
            return jax.vmap(lambda _, *xs: core.jaxpr_as_fun(arm)(*xs), (0, *axes))(members, *own)

        def unused() -> Any:
            return [jnp.zeros((axis.size, *x.shape), x.dtype) for x in arm.out_avals]

        return lax.cond(jnp.any(taken), run, unused)

    columns = zip(*(results_of(k, arm) for k, arm in enumerate(branches)), strict=True)
    results = [lax.select_n(_spread(index, own[0]), *own) for own in columns]
    return results, [0] * len(results)


def _spread(flags: Any, like: Any) -> Any:
    return lax.broadcast_in_dim(flags, like.shape, (0,))


#: It stands for `cond` while a jaxpr is being batched.
_sharing_p = core.Primitive("sharing_cond")
_sharing_p.multiple_results = True
_sharing_p.def_effectful_abstract_eval(cond_p.abstract_eval)
_sharing_p.is_high = cond_p.is_high  # type: ignore[method-assign]
batching.fancy_primitive_batchers[_sharing_p] = _shared

#: A `stop_gradient` that may be applied to a tangent.
_detached_p = core.Primitive(stop_gradient_p.name)
_detached_p.def_impl(lambda x: x)
_detached_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_detached_p, lambda _, x: [x])
ad.defjvp(_detached_p, None)
ad.primitive_transposes[_detached_p] = lambda cotangent, x: [None]
batching.defvectorized(_detached_p)
