"""JAX's own functions that have derivative rules. Their code is traced for one shape alone."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special

from workbench import compat
from workbench.frontend.jaxprs import trace_into
from workbench.ir.builder import Builder
from workbench.ir.nodes import Op, Opaque, Value

_MODULES = (jax.scipy.special, jnp, jax.nn)


def name_of(op: Op) -> str:
    """That of the function, if `op` calls one of JAX's own on each element."""
    is_call = isinstance(op, Opaque) and op.is_pointwise and op.body is not None
    return op.primitive.partition(":")[2].strip("_") if isinstance(op, Opaque) and is_call else ""


def _steps(op: Opaque) -> list[str]:
    steps = (name for name, _, _ in compat.equations(op.body) or ())
    return [x for x in steps if x not in ("convert_element_type", "broadcast_in_dim")]


def function_of(op: Op) -> Callable[..., Any] | None:
    """The public function that gives `op` again, at any shape."""
    if not isinstance(op, Opaque) or not (name := name_of(op)):
        return None
    for function in filter(None, (getattr(module, name, None) for module in _MODULES)):
        with suppress(TypeError):
            again = called(Builder(), function, [x.fresh() for x in op.args]).op
            if isinstance(again, Opaque) and name_of(again) == name and _steps(again) == _steps(op):
                found: Callable[..., Any] = function
                return found
    return None


def called(b: Builder, function: Callable[..., Any], args: list[Value]) -> Value:
    return trace_into(b, lambda *xs: [function(*xs)], args)[0]
