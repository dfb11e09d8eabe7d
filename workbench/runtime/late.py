"""A call whose code is rewritten only when it is lowered, after every transformation of JAX's.

Differentiating or batching it gives more such calls. So a rewrite sees the sweeps that really run,
and has only to keep their values; and a batch is taken in chunks if it would not fit otherwise.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from jax.extend.core import jaxpr_as_fun

from workbench import compat
from workbench.runtime import batching
from workbench.runtime.raising import with_nan_for_errors

#: From a closed jaxpr and what it is lowered for, to a function with its values.
Rewrite = Callable[[Any, compat.Destination], Callable[..., Sequence[Any]]]

LATE_CALL = "late_call"


def as_it_is(jaxpr: Any, *_: compat.Destination) -> Callable[..., Sequence[Any]]:
    function: Callable[..., Sequence[Any]] = jaxpr_as_fun(jaxpr)
    return function


def can_call(jaxpr: Any) -> bool:
    return not compat.missing_for_calls() and compat.can_be_called_late(jaxpr)


def late_call(jaxpr: Any, rewrite: Rewrite, *args: Any, allowed: float = math.inf) -> list[Any]:
    """The results of a closed jaxpr that closes over nothing traced, and at most prints.

    Under `vmap`, an array may take `allowed` bytes for each member.
    """
    return list(_primitive.bind(*args, call_jaxpr=jaxpr, rewrite=rewrite, allowed=allowed))


def _batched(
    axis: Any, args: Any, dims: Any, *, call_jaxpr: Any, rewrite: Rewrite, allowed: float
) -> Any:
    jaxpr, axes = batching.batched(call_jaxpr, axis, dims)
    if size := batching.chunk_size(call_jaxpr, jaxpr, axis, allowed * axis.size):
        one = partial(late_call, call_jaxpr, rewrite, allowed=allowed)
        return batching.in_chunks(one, args, dims, size), [0] * len(axes)
    return late_call(jaxpr, rewrite, *args, allowed=allowed * axis.size), axes


def lowered(
    destination: compat.Destination, *, call_jaxpr: Any, rewrite: Rewrite, allowed: float
) -> Callable[..., Sequence[Any]]:
    """The function that runs in place of a call with these parameters."""
    is_exported = destination.is_exported
    return rewrite(with_nan_for_errors(call_jaxpr) if is_exported else call_jaxpr, destination)


_primitive = compat.call_primitive(LATE_CALL, lowered, _batched)
