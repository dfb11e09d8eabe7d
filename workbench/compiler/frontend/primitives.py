"""A JAX equation as IR: the native operations that the table reads it as, or else an opaque one."""

import inspect
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from workbench import compat
from workbench.compiler.frontend import equinox
from workbench.compiler.ir.builder import Builder
from workbench.compiler.ir.nodes import Opaque, Type, Value
from workbench.compiler.ir.ops.kept import CHECKPOINTS, CONVOLUTION
from workbench.compiler.ir.ops.small import LARGEST_ORDER
from workbench.compiler.ir.table import READERS, TABLE, UNKNOWN, Cost

#: These hold code, and mean no more than running it. Any other might hold a `custom_vjp`.
_PLAIN_CALLS = frozenset(
    """checkpoint closed_call cond custom_jvp_call custom_linear_solve custom_vmap_call jit
    linear_map reduce reduce_window remat2 scan while""".split()
)
#: The real operations that one on complex numbers is worth. A function takes several, unvectorised.
_PER_COMPLEX, _PER_COMPLEX_FUNCTION = 4, 16
#: A round of a search or of a hash takes as long as this many additions in a row.
_STEPS_PER_ROUND = 10


def type_of(aval: Any) -> Type:
    if type(aval).__name__ not in ("ShapedArray", "ShapeDtypeStruct"):
        return Type((), None)
    return Type(tuple(aval.shape), aval.dtype)


def translate(b: Builder, eqn: core.JaxprEqn, args: list[Value]) -> list[Value]:
    """Append the operations for an equation that holds no control flow."""
    types = [type_of(var.aval) for var in eqn.outvars]
    ordinary = all(t.is_plain and t.size for t in (*types, *(arg.type for arg in args)))
    if ordinary and not eqn.effects and compat.own_context(eqn) is None:
        for read in READERS.get(eqn.primitive.name, ()):
            params = _modelled(read, eqn.params)
            if params is not None and (results := read(b, *args, **params)) is not None:
                return [results] if isinstance(results, Value) else list(results)
    return b.append(
        Opaque(
            args=args,
            results=[Value(type) for type in types],
            params=eqn.params,
            primitive=_label(eqn),
            apply=_strongly_typed(eqn),
            identity=_identity(eqn),
            effects=bool(eqn.effects),
            pinned=any(map(_is_pinned, _within(eqn))),
            inside=frozenset(x.primitive.name for x in _within(eqn)),
            largest=largest_in(eqn),
            body=_body(eqn),
            is_pointwise=_is_pointwise(eqn),
            steps=_STEPS_PER_ROUND * _rounds(eqn),
            inner_work=_inner_work(eqn),
            holds_small_code=compat.holds_code(eqn) and not any(map(_is_large, _within(eqn))),
        )
    )


@cache
def _keywords(read: Callable[..., Any]) -> frozenset[str] | None:
    parameters = inspect.signature(read).parameters.values()
    takes_all = any(x.kind is x.VAR_KEYWORD for x in parameters)
    return None if takes_all else frozenset(x.name for x in parameters)


def _modelled(read: Callable[..., Any], params: dict[str, Any]) -> dict[str, Any] | None:
    """The parameters that a reader names; or None if one is set that it knows nothing of."""
    if (known := _keywords(read)) is None:
        return params
    if not all(compat.is_unset(value) for key, value in params.items() if key not in known):
        return None
    return {key: value for key, value in params.items() if key in known}


def _is_pinned(eqn: core.JaxprEqn) -> bool:
    name = eqn.primitive.name
    if name in TABLE:
        return TABLE[name].is_pinned or compat.is_unbatchable_draw(eqn)
    is_plain = name in _PLAIN_CALLS or compat.is_numpy_function(eqn) or equinox.implementation(eqn)
    return compat.is_unbatchable_draw(eqn) or (not is_plain and compat.holds_code(eqn))


def only_result_of_solves(jaxpr: Any) -> int | None:
    """The position of the one result that depends on a library's loop, if there is just one.

    It is None too if a backward function of the user's might not be linear in its cotangent.
    """
    inner, solved = compat.open_jaxpr(jaxpr)[0], set[Any]()
    for eqn in inner.eqns:
        reads = (x for x in eqn.invars if not isinstance(x, core.Literal))
        if not solved.isdisjoint(reads) or any(map(equinox.is_loop, _within(eqn))):
            solved.update(eqn.outvars)
    found = [k for k, x in enumerate(inner.outvars) if isinstance(x, core.Var) and x in solved]
    pinned = (x for x in compat.equations_in(inner) if _is_pinned(x) and not equinox.is_loop(x))
    return found[0] if len(found) == 1 and not any(pinned) else None


def is_dense(jaxpr: Any, nbytes: int) -> bool:
    """Whether it has an array so large or a convolution, and no backward function of the user's."""
    eqns = list(compat.equations_in(jaxpr))
    avals = (x.aval for eqn in eqns for x in (*eqn.invars, *eqn.outvars))
    is_large = any(type_of(x).nbytes >= nbytes for x in avals)
    convolves = any(eqn.primitive.name == CONVOLUTION for eqn in eqns)
    return (is_large or convolves) and not any(map(_is_pinned, eqns))


def largest_in(eqn: core.JaxprEqn) -> int:
    """The bytes of the largest array that it makes, at any depth."""
    return max((type_of(x.aval).nbytes for own in _within(eqn) for x in own.outvars), default=0)


def _cost_of(eqn: core.JaxprEqn) -> Cost | None:
    """If the table would read it, but for its dtypes, as arithmetic or as moving elements."""
    name = eqn.primitive.name
    entries = (x for x in TABLE.values() if name in x.primitives and (x.elementwise or x.moves))
    is_foreign = not all(type_of(x.aval).is_plain for x in (*eqn.invars, *eqn.outvars))
    return next((x.cost for x in entries), None) if is_foreign else None


def _rounds(eqn: core.JaxprEqn) -> int:
    """The iterations of the loop that JAX makes of a draw or of a binary search."""
    if compat.is_numpy_function(eqn) and compat.name_of_class(eqn.params) == "searchsorted":
        return max(type_of(eqn.invars[0].aval).shape).bit_length()
    return TABLE.get(eqn.primitive.name, UNKNOWN).rounds


def _inner_work(eqn: core.JaxprEqn) -> dict[Cost, float]:
    if rounds := _rounds(eqn):
        return {Cost.DIVISION: rounds * type_of(eqn.outvars[0].aval).size}
    if (cost := _cost_of(eqn)) is not None:
        times = _PER_COMPLEX_FUNCTION if cost is Cost.TRANSCENDENTAL else _PER_COMPLEX
        is_complex = any(jnp.iscomplexobj(x.aval) for x in eqn.outvars)
        return {cost: (times if is_complex else 1) * sum(type_of(x.aval).size for x in eqn.outvars)}
    if eqn.primitive.name != "custom_jvp_call":
        return {}
    found = dict[Cost, float]()
    for inner in _within(eqn):
        cost = TABLE.get(inner.primitive.name, TABLE["add"]).cost
        size = max((type_of(x.aval).size for x in (*inner.invars, *inner.outvars)), default=1)
        found[cost] = found.get(cost, 0) + size
    return found


def _is_large(eqn: core.JaxprEqn) -> bool:
    entry = TABLE.get(eqn.primitive.name.removesuffix("_general"))
    if (
        entry is None
        or entry.cost < Cost.MULTIPLY_ADD
        or entry.calls_host
        or compat.holds_code(eqn)
    ):
        return False
    stacked = eqn.params["dimension_numbers"][1] if entry.kind == "dot" else [()] * len(eqn.invars)
    shapes = (
        [n for k, n in enumerate(type_of(var.aval).shape) if k not in own]
        for var, own in zip(eqn.invars, stacked, strict=True)
    )
    lengths = (n for shape in shapes for n in shape[-2:])
    return entry.decomposition is None or max(lengths, default=0) > LARGEST_ORDER


def _body(eqn: core.JaxprEqn) -> Any:
    """JAX's own rules change how a derivative is rounded, and not what it depends on."""
    name, params = eqn.primitive.name, eqn.params
    if name == "custom_jvp_call" and compat.has_jax_own_rule(params):
        return params["call_jaxpr"]
    return params["jaxpr"] if name in (*CHECKPOINTS, "jit") else None


def _is_pointwise(eqn: core.JaxprEqn) -> bool:
    name = eqn.primitive.name
    if len(eqn.outvars) != 1:
        return False
    known = {x for entry in TABLE.values() if entry.elementwise for x in entry.primitives}
    known |= {"fmuladd", "polynomial"}
    if name == "custom_jvp_call" and _body(eqn) is None:
        return False
    inside = (x.primitive.name for x in _within(eqn) if x is not eqn)
    return name in known and all(x in known or x in ("jit", "broadcast_in_dim") for x in inside)


def _within(eqn: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    yield eqn
    for jaxpr in core.jaxprs_in_params(eqn.params):
        yield from compat.equations_in(jaxpr)


def _label(eqn: core.JaxprEqn) -> str:
    if eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
        name = compat.defined_at(compat.open_jaxpr(eqn.params["call_jaxpr"])[0])[0]
        return f"{eqn.primitive.name.removesuffix('_call')}:{name}"
    return str(eqn.primitive.name)


def _strongly_typed(eqn: core.JaxprEqn) -> Callable[..., list[Any]]:
    """Generated code relies on no value being weakly typed. A user's rule takes no NumPy arrays."""
    apply = compat.rebind(eqn)
    if compat.holds_code(eqn):
        return lambda *args: list(map(strong, apply(*map(_on_device, args))))
    return lambda *args: list(map(strong, apply(*args)))


def _on_device(x: Any) -> Any:
    return x if isinstance(x, jax.Ref) else jnp.asarray(x)


def strong(x: Any) -> Any:
    return lax.convert_element_type(x, x.dtype) if getattr(x, "weak_type", False) else x


def _identity(eqn: core.JaxprEqn) -> Any:
    if eqn.primitive.name == "custom_jvp_call":
        return compat.library_function(eqn.params) or object(), eqn.ctx
    identity = eqn.primitive, eqn.ctx, tuple(sorted(eqn.params.items()))
    try:
        hash(identity)
    except TypeError:
        return object()
    return identity
