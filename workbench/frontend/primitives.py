"""JAX primitives as IR operations: a table of those the calculus knows, and the opaque rest."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from jax import lax
from jax.extend import core

from workbench import compat
from workbench.ir.builder import Builder
from workbench.ir.constants import uniform
from workbench.ir.nodes import BOOL, Opaque, Type, Value

#: Takes the builder, the operands and the primitive's parameters. It declines by returning None.
Translation = Callable[..., Value | Sequence[Value] | None]

#: Parameters that the IR does not model. An equation that sets one stays opaque.
_UNMODELLED = ("accuracy", "out_dtype", "precision", "sharding", "out_sharding")

_SAME_NAME = """add sub mul neg pow rem max min exp expm1 log log1p sqrt rsqrt cbrt sin cos tan sinh
    cosh tanh atan abs sign floor ceil logistic erf erfc lgamma digamma and or xor not eq ne lt le
    gt ge is_finite stop_gradient""".split()
_REDUCTIONS = {
    "sum": "sum",
    "prod": "prod",
    "max": "amax",
    "min": "amin",
    "or": "any",
    "and": "all",
}

_LINEAR = {
    **dict.fromkeys(("cumsum", "tile", "reduce_window_sum", "gather"), (0,)),
    **dict.fromkeys(("scatter", "scatter-add", "scatter-sub"), (0, 2)),
    "pad": (0, 1),
}


def _same(kind: str, b: Builder, *args: Value, **_: Any) -> Value | None:
    return b.emit(kind, *args) if len({arg.dtype for arg in args}) == 1 else None


def _reduce(kind: str, b: Builder, x: Value, axes: Sequence[int]) -> Value | None:
    if kind in ("any", "all") and x.dtype != BOOL:
        return None
    return b.emit(kind, x, axes=_ints(sorted(axes)))


def _ints(numbers: Sequence[Any]) -> tuple[int, ...]:
    return tuple(map(int, numbers))


def _select(b: Builder, which: Value, *cases: Value) -> Value:
    if which.dtype == BOOL:
        return b.emit("select", which, cases[-1], cases[0])
    chosen = cases[0]
    for k, case in enumerate(cases[1:], 1):
        chosen = b.emit("select", b.emit("ge", which, k), case, chosen)
    return chosen


def _broadcast(b: Builder, x: Value, shape: Any, broadcast_dimensions: Any) -> Value:
    if x.shape:
        sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
        x = b.reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))])
    return b.broadcast(x, _ints(shape))


def _reshape(b: Builder, x: Value, new_sizes: Any, dimensions: Any) -> Value:
    x = x if dimensions is None else b.emit("transpose", x, axes=_ints(dimensions))
    return b.reshape(x, _ints(new_sizes))


def _slice(b: Builder, x: Value, start_indices: Any, limit_indices: Any, strides: Any) -> Value:
    steps = _ints(strides or [1] * len(x.shape))
    return b.emit(
        "slice", x, starts=_ints(start_indices), limits=_ints(limit_indices), strides=steps
    )


def _iota(b: Builder, dtype: Any, shape: Any, dimension: int) -> Value:
    return _broadcast(
        b, b.emit("iota", size=int(shape[dimension]), dtype=dtype), shape, [dimension]
    )


def _dot(
    b: Builder, x: Value, y: Value, dimension_numbers: Any, preferred_element_type: Any
) -> Value | None:
    if x.dtype != y.dtype or preferred_element_type not in (None, x.dtype) or x.dtype == BOOL:
        return None
    dims = tuple(tuple(map(_ints, pair)) for pair in dimension_numbers)
    return b.emit("dot", x, y, dims=dims, exact=False)


def _clamp(b: Builder, low: Value, x: Value, high: Value) -> Value | None:
    """Only for integers: at a bound, the slope of clamp is not that of min and max."""
    return None if x.type.is_float else b.emit("min", b.emit("max", x, low), high)


def _library_call(b: Builder, *args: Value, **params: Any) -> Value | None:
    name = _library_function(params)
    if name == "relu" and args[0].type.is_float:
        return b.emit("relu", *args)
    if name == "logaddexp":
        for x, other in (args, args[::-1]):
            if uniform(other) == 0 and other.size <= x.size:
                return b.emit("softplus", x)
    return None


TRANSLATIONS: dict[str, Translation] = {
    **{name: partial(_same, name) for name in _SAME_NAME},
    **{f"reduce_{name}": partial(_reduce, kind) for name, kind in _REDUCTIONS.items()},
    "add_any": partial(_same, "add"),
    "div": lambda b, x, y: b.emit("div" if x.type.is_float else "quotient", x, y),
    "square": lambda b, x: b.emit("integer_pow", x, y=2),
    "integer_pow": lambda b, x, y: b.emit("integer_pow", x, y=int(y)),
    "copy": lambda b, x: x,
    "convert_element_type": lambda b, x, new_dtype, weak_type: (
        x if x.dtype == new_dtype else b.convert(x, new_dtype)
    ),
    "select_n": _select,
    "clamp": _clamp,
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": lambda b, x, dimensions: b.reshape(
        x, [n for axis, n in enumerate(x.shape) if axis not in dimensions]
    ),
    "transpose": lambda b, x, permutation: b.emit("transpose", x, axes=_ints(permutation)),
    "rev": lambda b, x, dimensions: b.emit("reverse", x, axes=_ints(dimensions)),
    "slice": _slice,
    "concatenate": lambda b, *parts, dimension: b.emit("concat", *parts, axis=int(dimension)),
    "stack": lambda b, *parts, axis: b.stack(parts, axis),
    "unstack": lambda b, x, axis: [b.row(x, k, axis) for k in range(x.shape[axis])],
    "split": lambda b, x, sizes, axis: [
        b.rows(x, start, limit, axis=axis)
        for start, limit in pairwise([0, *accumulate(_ints(sizes))])
    ],
    "dynamic_slice": lambda b, *args, slice_sizes: b.emit(
        "window", *args, sizes=_ints(slice_sizes)
    ),
    "dynamic_update_slice": lambda b, *args: b.emit("update", *args),
    "iota": _iota,
    "dot_general": _dot,
    "custom_jvp_call": _library_call,
}


def type_of(aval: Any) -> Type:
    if type(aval).__name__ not in ("ShapedArray", "ShapeDtypeStruct"):
        return Type((), None)
    return Type(tuple(aval.shape), aval.dtype)


def translate(b: Builder, eqn: core.JaxprEqn, args: list[Value]) -> list[Value]:
    """Append the operations for an equation that holds no control flow."""
    types = [type_of(var.aval) for var in eqn.outvars]
    translation = TRANSLATIONS.get(eqn.primitive.name)
    ordinary = all(t.is_plain and t.size for t in (*types, *(arg.type for arg in args)))
    if translation and ordinary and not eqn.effects and not any(map(eqn.params.get, _UNMODELLED)):
        params = {key: value for key, value in eqn.params.items() if key not in _UNMODELLED}
        results = translation(b, *args, **params)
        if results is not None:
            return [results] if isinstance(results, Value) else list(results)
    return b.append(
        Opaque(
            args=args,
            results=[Value(type) for type in types],
            params={**_single_window(eqn, args), "untouched": _untouched_axes(eqn, args)},
            primitive=_label(eqn),
            apply=_strongly_typed(eqn),
            identity=_identity(eqn),
            linear=_linear_operands(eqn),
            effects=bool(eqn.effects),
            custom_backward=any(e.primitive.name.startswith("custom_vjp") for e in _within(eqn)),
        )
    )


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


def _library_function(params: dict[str, Any]) -> str | None:
    """The name of a `custom_jvp` function, if both it and its rule are JAX's own."""
    jaxpr, _ = compat.open_jaxpr(params["call_jaxpr"])
    name = compat.defined_at(jaxpr)[0]
    own = compat.is_jax_own(jaxpr) and compat.is_jax_own(params["jvp_jaxpr_fun"])
    rewrapped = any(eqn.primitive.name == "custom_jvp_call" for eqn in jaxpr.eqns)
    return (
        name if own and not rewrapped and name in ("relu", "logaddexp", "relu6", "logit") else None
    )


def _identity(eqn: core.JaxprEqn) -> Any:
    if eqn.primitive.name == "custom_jvp_call":
        return _library_function(eqn.params) or object()
    identity = eqn.primitive, tuple(sorted(eqn.params.items()))
    try:
        hash(identity)
    except TypeError:
        return object()
    return identity


def _linear_operands(eqn: core.JaxprEqn) -> tuple[int, ...]:
    fill = eqn.params.get("fill_value")
    return () if fill and not math.isnan(fill) else _LINEAR.get(eqn.primitive.name, ())


def _single_window(eqn: core.JaxprEqn, args: list[Value]) -> dict[str, Any]:
    """For `x.at[i].set(row)` or `.add(row)` along the first axis, which of the two it is."""
    if eqn.primitive.name not in ("scatter", "scatter-add"):
        return {}
    array, index, update = args
    first_axis = tuple(eqn.params["dimension_numbers"].scatter_dims_to_operand_dims) == (0,)
    whole_row = index.shape == (1,) and update.shape == array.shape[1:]
    dropped = tuple(eqn.params["dimension_numbers"].inserted_window_dims) == (0,)
    if first_axis and whole_row and dropped and eqn.params["mode"] != lax.GatherScatterMode.CLIP:
        return {"row_update": "set" if eqn.primitive.name == "scatter" else "add"}
    return {}


def _untouched_axes(eqn: core.JaxprEqn, args: list[Value]) -> dict[tuple[int, int], int]:
    """From (operand, axis) to the result's axis, for the axes along which nothing is mixed."""
    name, params = eqn.primitive.name, eqn.params
    if name == "pad":
        return {(0, k): k for k, padding in enumerate(params["padding_config"]) if not any(padding)}
    if name == "cumsum":
        return {(0, k): k for k in range(len(args[0].shape)) if k != params["axis"]}
    if name in ("scatter", "scatter-add", "scatter-sub"):
        dims, (array, _, update) = params["dimension_numbers"], args
        hidden = (*dims.inserted_window_dims, *dims.operand_batching_dims)
        windows = zip(
            (k for k in range(len(array.shape)) if k not in hidden),
            dims.update_window_dims,
            strict=True,
        )
        whole = [
            (k, own)
            for k, own in windows
            if array.shape[k] == update.shape[own] and k not in dims.scatter_dims_to_operand_dims
        ]
        return {(0, k): k for k, _ in whole} | {(2, own): k for k, own in whole}
    return {}
