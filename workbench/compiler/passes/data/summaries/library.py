"""JAX's own primitives and functions that the table does not know, at other shapes."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
from jax.extend import core

from workbench import compat
from workbench.compiler.frontend.jaxprs import trace_into
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.nodes import Op, Opaque, Value
from workbench.compiler.ir.ops.kept import library_function

Function = Callable[..., Any]

_MODULES = (jax.scipy.special, jnp, jax.nn)
#: By an operation's `apply` and types. A bound function's are asked about for each set of data.
_probed = WeakKeyDictionary[Function, dict[Any, Callable[[Opaque], Function | None]]]()


def is_smooth(op: Op) -> bool:
    """Whether it calls a function that is known to have no kink."""
    name = library_function(op)
    return name in ("logaddexp", "logaddexp2") or hasattr(jax.scipy.special, name)


def function_of(op: Op) -> Function | None:
    """If `op` works on each element alone, a function that does the same at any shape."""
    if not isinstance(op, Opaque) or op.is_pinned or len(op.results) != 1:
        return None
    if not all(x.type.is_plain for x in (*op.args, op.result)):
        return None
    found, types = _probed.setdefault(op.apply, {}), tuple(x.type for x in op.args)
    if types not in found:
        found[types] = _probe(op)
    return found[types](op)


def _probe(op: Opaque) -> Callable[[Opaque], Function | None]:
    """It gives the function for a copy of `op`, and itself does not keep that alive."""
    # A probe fails in whatever way the function's own checks of shapes do.
    with suppress(Exception):
        if library_function(op):
            function = _public(op)
            return lambda _: function
        if _is_elementwise(op):
            return lambda own: partial(_on_broadcast, own.apply)
    return lambda _: None


def _on_broadcast(apply: Function, *args: Any) -> Any:
    return apply(*jnp.broadcast_arrays(*args))[0]


def _is_elementwise(op: Opaque) -> bool:
    """It is if it takes numbers, and JAX's `vmap` of that is the same primitive."""
    apply = op.apply
    if any(map(compat.equations, op.params.values())):
        return False
    jaxpr = jax.make_jaxpr(jax.vmap(apply))(*(jax.ShapeDtypeStruct((2,), x.dtype) for x in op.args))
    steps = [(name, params) for name, params, _ in compat.equations(jaxpr) or ()][:-1]
    return steps == [(op.primitive, op.params)] and jaxpr.out_avals[0].shape == (2,)


def _public(op: Opaque) -> Function | None:
    """The code of a call is for one shape alone, so the function is found again by its name.

    One name may stand for several functions, as `rel_entr` does for `kl_div`, so all their code is
    compared.
    """
    name = library_function(op)
    function: Function = next(getattr(x, name) for x in _MODULES if hasattr(x, name))
    again = called(Builder(), function, [Value(x.type) for x in op.args]).op
    of_numbers = called(Builder(), function, [Value(x.type.with_shape(())) for x in op.args])
    is_same = (
        isinstance(again, Opaque)
        and library_function(again) == name
        and _steps(again.body) == _steps(op.body)
    )
    keeps_shape = op.result.shape == jnp.broadcast_shapes(*(x.shape for x in op.args))
    return function if is_same and keeps_shape and not of_numbers.shape else None


def _steps(code: Any) -> list[Any]:
    """Its primitives and literals at every depth, but for those that only fit shapes and types."""
    found = list[Any]()
    for eqn in compat.open_jaxpr(code)[0].eqns:
        found += [repr(np.asarray(x.val).item()) for x in eqn.invars if isinstance(x, core.Literal)]
        if eqn.primitive.name not in ("convert_element_type", "broadcast_in_dim"):
            found += [eqn.primitive.name, *map(_steps, core.jaxprs_in_params(eqn.params))]
    return found


def called(b: Builder, function: Function, args: list[Value]) -> Value:
    with jax.enable_x64(jax.enable_x64.value or any(x.dtype == jnp.float64 for x in args)):
        return trace_into(b, lambda *xs: [function(*xs)], args)[0]
