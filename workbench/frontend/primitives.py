"""A JAX equation as IR: the native operations that the table reads it as, or else an opaque one."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from jax import lax
from jax.extend import core

from workbench import compat, ops  # noqa: F401 - importing the operations fills the table
from workbench.ir.builder import Builder
from workbench.ir.nodes import Opaque, Type, Value
from workbench.ir.table import READERS, TABLE, UNKNOWN

#: Parameters that the IR does not model. An equation that sets one stays opaque.
_UNMODELLED = ("accuracy", "out_dtype", "precision", "sharding", "out_sharding")


def type_of(aval: Any) -> Type:
    if type(aval).__name__ not in ("ShapedArray", "ShapeDtypeStruct"):
        return Type((), None)
    return Type(tuple(aval.shape), aval.dtype)


def translate(b: Builder, eqn: core.JaxprEqn, args: list[Value]) -> list[Value]:
    """Append the operations for an equation that holds no control flow."""
    types = [type_of(var.aval) for var in eqn.outvars]
    ordinary = all(t.is_plain and t.size for t in (*types, *(arg.type for arg in args)))
    if ordinary and not eqn.effects and not any(map(eqn.params.get, _UNMODELLED)):
        params = {key: value for key, value in eqn.params.items() if key not in _UNMODELLED}
        for read in READERS.get(eqn.primitive.name, ()):
            if (results := read(b, *args, **params)) is not None:
                return [results] if isinstance(results, Value) else list(results)
    fill = eqn.params.get("fill_value")
    return b.append(
        Opaque(
            args=args,
            results=[Value(type) for type in types],
            params=eqn.params,
            primitive=_label(eqn),
            apply=_strongly_typed(eqn),
            identity=_identity(eqn),
            effects=bool(eqn.effects),
            pinned=any(_is_pinned(inner.primitive.name) for inner in _within(eqn)),
            is_filled=bool(fill and not math.isnan(fill)),
        )
    )


def _is_pinned(primitive: str) -> bool:
    return primitive.startswith("custom_vjp") or TABLE.get(primitive, UNKNOWN).is_pinned


def _within(eqn: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    yield eqn
    for jaxpr in core.jaxprs_in_params(eqn.params):
        for inner in jaxpr.eqns:
            yield from _within(inner)


def _label(eqn: core.JaxprEqn) -> str:
    if eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
        name = compat.defined_at(compat.open_jaxpr(eqn.params["call_jaxpr"])[0])[0]
        return f"{eqn.primitive.name.removesuffix('_call')}:{name}"
    return str(eqn.primitive.name)


def _strongly_typed(eqn: core.JaxprEqn) -> Callable[..., list[Any]]:
    """Generated code relies on no value being weakly typed."""
    apply = compat.rebind(eqn)
    return lambda *args: list(map(strong, apply(*args)))


def strong(x: Any) -> Any:
    return lax.convert_element_type(x, x.dtype) if getattr(x, "weak_type", False) else x


def _identity(eqn: core.JaxprEqn) -> Any:
    if eqn.primitive.name == "custom_jvp_call":
        return compat.library_function(eqn.params) or object()
    identity = eqn.primitive, tuple(sorted(eqn.params.items()))
    try:
        hash(identity)
    except TypeError:
        return object()
    return identity
