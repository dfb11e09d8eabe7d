"""Raising from compiled code, by a call to the host that is made only if a check has failed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from workbench import compat


class CheckFailed(Exception):
    """XLA hands it on only as text, inside an error of its own."""


@dataclass(frozen=True)
class _Raise:
    message: str

    def __call__(self, is_set: Any) -> Any:
        if is_set:
            raise CheckFailed(self.message)
        return np.float32(1)


def raising_if(flag: Any, errors: Sequence[Exception], tree: Any) -> Any:
    """`tree`, whose computation raises if `flag` is set. It then names all these errors."""
    fail = _Raise(", or ".join(f"{type(x).__name__}: {x}" for x in errors))
    one = jnp.float32(1)
    call = partial(jax.pure_callback, fail, one, flag, vmap_method="sequential")
    return _after(lax.cond(flag, call, lambda: one), tree)


def after_check(failures: Sequence[Callable[[Any], Any]], *operands: Any) -> list[Any]:
    """The last operands. The others are a flag and a number for each function that raises.

    The first function whose flag is set is called on its number.
    """
    one, count = jnp.float32(1), 2 * len(failures)
    flags, numbers = operands[:count:2], operands[1:count:2]

    def fail(flags: Any, numbers: Any) -> Any:
        return next(own(x) for own, flag, x in zip(failures, flags, numbers, strict=True) if flag)

    call = partial(jax.pure_callback, fail, one, flags, numbers)
    return list(_after(lax.cond(reduce(or_, flags), call, lambda: one), operands[count:]))


def _after(factor: Any, tree: Any) -> Any:
    """`tree`, made to wait for a `factor` of one."""

    def dependent(x: Any) -> Any:
        if not isinstance(x, jax.core.Tracer) or jnp.issubdtype(x.dtype, jax.dtypes.extended):
            return x
        own = factor.astype(x.dtype)
        return x & own if x.dtype == bool else x * own

    return jax.tree.map(dependent, tree)


def _raises(eqn: core.JaxprEqn) -> bool:
    return isinstance(getattr(eqn.params.get("callback"), "callback_func", None), _Raise)


def with_nan_for_errors(jaxpr: Any) -> Any:
    """Exported code cannot call this process, so its results are NaN where it would raise."""

    def changed(eqn: core.JaxprEqn) -> Any:
        if not _raises(eqn):
            return compat.with_jaxprs(eqn, with_nan_for_errors)
        (nan,) = compat.open_jaxpr(jax.make_jaxpr(lambda: lax.neg(np.float32("nan")))())[0].eqns
        return nan.replace(outvars=eqn.outvars)

    has_any = any(map(_raises, compat.equations_in(jaxpr)))
    return compat.with_equations(jaxpr, changed) if has_any else jaxpr
