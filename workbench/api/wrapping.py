"""A function of ours that stands in for the user's."""

import functools
from collections.abc import Iterator
from typing import Any

from workbench.api.calls import Function

#: What a jitted function offers beside being called.
JIT_METHODS = ("lower", "trace", "eval_shape", "clear_cache")


class _Attributes(dict[str, Any]):
    """`jax.grad`, `jax.jit` and every other decorator copy a function's attributes to their own.

    They do not see the methods here, or `jax.jit(jax.grad(g)).lower` would be that of `g`.
    """

    def __iter__(self) -> Iterator[str]:
        return (name for name in super().__iter__() if name not in JIT_METHODS)

    def keys(self) -> Any:
        return list(self)


def in_place_of(f: Function, function: Function, **methods: Function) -> Function:
    """`function`, with the name and help of `f`, and with some of the `JIT_METHODS`."""
    function.__dict__ = _Attributes(methods)
    return functools.update_wrapper(function, f, updated=())
