"""The Python functions behind a custom derivative, which JAX wraps anew at each transformation."""

import os
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

import jax
from jax.extend import core, linear_util

_JAX = os.path.dirname(jax.__file__) + os.sep


def rules_of(eqn: core.JaxprEqn) -> list[FunctionType]:
    """The functions from outside JAX in the rule of a `custom_jvp` or a `custom_vjp`."""
    key = {"custom_jvp_call": "jvp_jaxpr_fun", "custom_vjp_call": "bwd"}.get(eqn.primitive.name)
    found, seen, work = [], set[int](), [eqn.params.get(key)] if key else []
    while work:
        if id(x := work.pop()) in seen:
            continue
        seen.add(id(x))
        if isinstance(x, linear_util.WrappedFun):
            work.append(x.f)
        elif isinstance(x, partial):
            work += [x.func, *x.args]
        elif isinstance(x, FunctionType) and not x.__code__.co_filename.startswith(_JAX):
            found.append(x)
        elif isinstance(x, FunctionType):
            work += closed_over(x)
    return found


def closed_over(function: Any) -> list[Any]:
    found = []
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):
            found.append(cell.cell_contents)
    return found
