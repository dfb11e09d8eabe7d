"""Having `checkify` check the user's code, and not what was generated from it.

Generated code clamps indices, runs arms that are not taken, and sets aside NaNs that it made.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from workbench.compat.call_rules import as_jit
from workbench.compat.private import private

CHECKED_ONE = "checked_one"
_ONE = np.float32(1)
_RULES = private("jax._src.checkify.error_checks", {})


def hide_from_checkify(primitive: core.Primitive) -> None:
    def unchecked(*given: Any, call_jaxpr: Any, **params: Any) -> Any:
        first = len(given) - len(call_jaxpr.in_avals)
        # The error so far and the kinds to check for come just before the operands.
        return given[first - 2], primitive.bind(*given[first:], call_jaxpr=call_jaxpr, **params)

    _RULES[primitive] = unchecked


def checked_one(function: Callable[..., Any], *args: Any) -> Any:
    """The number 1. Only `checkify` runs `function(*args)` on the way to it."""
    return _one_p.bind(*args, function=function, count=len(args))


def _checked(*given: Any, function: Callable[..., Any], count: int) -> Any:
    jaxpr = jax.make_jaxpr(function)(*map(jax.typeof, given[len(given) - count :]))
    call = as_jit(jaxpr)
    return _RULES[call.primitive](*given, **call.params)[0], _ONE


def _batched(axis: Any, args: Any, dims: Any, *, function: Callable[..., Any], count: int) -> Any:
    return checked_one(jax.vmap(function, tuple(dims), axis_size=axis.size), *args), None


def _jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    one = _one_p.bind(*primals, **params)
    return one, ad.Zero(jax.typeof(one))


_one_p = core.Primitive(CHECKED_ONE)
_one_p.def_impl(lambda *_, **params: jax.numpy.asarray(_ONE))
_one_p.def_abstract_eval(lambda *_, **params: jax.typeof(_ONE))
mlir.register_lowering(_one_p, lambda ctx, *_, **params: [mlir.ir_constant(_ONE)])
ad.primitive_jvps[_one_p] = _jvp
batching.fancy_primitive_batchers[_one_p] = _batched
_RULES[_one_p] = _checked
