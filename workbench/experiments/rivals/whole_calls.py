"""Calls of JAX's own functions that another system also has, and should not get in pieces."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun
from scipy import special

from workbench.diagnostics.agreement import relative_error

#: What a call may mean: its parameters, and a function of its operands.
Meanings = Iterator[tuple[dict[str, Any], Callable[..., Any]]]


def _only(function: Callable[..., Any]) -> Callable[[int], Meanings]:
    return lambda rank: iter([({}, function)])


def _along_axes(function: Callable[..., Any]) -> Callable[[int], Meanings]:
    def meanings(rank: int) -> Meanings:
        for axes in dict.fromkeys([*((k,) for k in range(rank)), tuple(range(rank))]):
            yield {"axes": axes}, partial(function, axis=axes)

    return meanings


def _solves(rank: int) -> Meanings:
    yield {"is_vector": True}, lambda a, b: np.linalg.solve(a, b[..., None])[..., 0]
    yield {"is_vector": False}, lambda a, b: np.linalg.solve(a, np.atleast_2d(b))


#: From the rank of the first operand, to the meanings.
KNOWN: dict[str, Callable[[int], Meanings]] = {
    "solve": _solves,
    "slogdet": _only(np.linalg.slogdet),
    "det": _only(np.linalg.det),
    "logaddexp": _only(lambda a, b: np.logaddexp(a, b)),
    "logsumexp": _along_axes(special.logsumexp),
    "softmax": _along_axes(special.softmax),
    "log_softmax": _along_axes(special.log_softmax),
    "norm": _along_axes(np.linalg.vector_norm),
}


def parameters_of(name: str, jaxpr: Any) -> dict[str, Any] | None:
    """A jaxpr keeps no `axis` or other option, and `vmap` moves its axes. So it is tried out."""
    rng = np.random.default_rng(0)
    args = [rng.normal(size=x.shape).astype(x.dtype) for x in jaxpr.in_avals]
    if name in ("solve", "slogdet", "det"):
        order = args[0].shape[-1]
        args[0] = args[0] / (2 * order) + np.eye(order, dtype=args[0].dtype)
    got = jax.jit(jaxpr_as_fun(jaxpr))(*args)
    for params, meaning in KNOWN[name](args[0].ndim):
        with suppress(ValueError, TypeError):
            pairs = list(zip(jax.tree.leaves(meaning(*args)), got, strict=True))
            is_alike = all(np.squeeze(x).shape == np.squeeze(y).shape for x, y in pairs)
            if is_alike and relative_error(got, [np.reshape(x, y.shape) for x, y in pairs]) < 1e-4:
                return params
    return None
