"""Calls whose derivatives of every order are calls of the same kind, computed from their operands.

So a call can have 64-bit types inside a program that JAX holds to 32 bits, and reverse mode stores
nothing of what is inside it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from workbench import compat

Function = Callable[..., Sequence[Any]]

SEALED_CALL = "sealed_call"
_call = compat.sealed_call(SEALED_CALL)


def in_64_bits(function: Function) -> Callable[..., list[Array]]:
    """`function` with JAX's 64-bit types on. It closes over nothing traced."""
    return lambda *args: _call(function, args, True)


def recomputed(function: Function) -> Callable[..., list[Array]]:
    """`function`, which reverse mode runs again. It closes over nothing traced.

    Under `jax.checkpoint`, a `cond` around it would still copy its constants at every call.
    """
    return lambda *args: _call(function, args, jax.enable_x64.value)
