"""The kinds of operation that the calculus knows: how each is typed, folded and written."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.ir.nodes import BOOL, Op, Opaque, Shape, Type, Value

ALL = -1


@dataclass(frozen=True)
class Spec:
    """`code` is a format string over operands and parameters; `fold` computes it in NumPy."""

    code: str
    fold: Callable[..., Any] | None
    infer: Callable[..., Type]
    elementwise: bool = False
    differentiable: bool = True
    #: The operands in which it is jointly linear: their positions, or `ALL`.
    linear: tuple[int, ...] | int = ()
    #: Each element of its result is a copy of an element of an operand.
    moves: bool = False


def _joint_shape(types: Sequence[Type]) -> Shape:
    shapes = {t.shape for t in types if t.shape}
    if len({len(shape) for shape in shapes}) > 1:
        raise TypeError(f"operands of different ranks: {', '.join(map(str, types))}")
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)


def _joint(*types: Type, **_: Any) -> Type:
    return Type(_joint_shape(types), types[-1].dtype)


def _flag(*types: Type) -> Type:
    return Type(_joint_shape(types), BOOL)


def _math(code: str, fold: Callable[..., Any] | None, **traits: Any) -> Spec:
    return Spec(code, fold, _joint, elementwise=True, **traits)


def _named(name: str) -> Spec:
    return _math(f"jnp.{name}({{0}})", getattr(np, name))


def _test(code: str, fold: Callable[..., Any]) -> Spec:
    return Spec(code, fold, _flag, elementwise=True, differentiable=False)


def _reduction(code: str, fold: Callable[..., Any], **traits: Any) -> Spec:
    def infer(x: Type, axes: Shape) -> Type:
        return x.with_shape([n for axis, n in enumerate(x.shape) if axis not in axes])

    return Spec(code, lambda x, axes: fold(x, axis=axes), infer, **traits)


def _move(
    code: str, fold: Callable[..., Any], shape: Callable[..., Any], linear: Any = (0,)
) -> Spec:
    def infer(*types: Type, **params: Any) -> Type:
        return types[0].with_shape(shape(*(t.shape for t in types), **params))

    return Spec(code, fold, infer, linear=linear, moves=True)


def _quotient(a: Any, b: Any) -> Any:
    """In XLA, a quotient by zero has every bit set, and the remainder is the dividend."""
    return np.where(b == 0, ~np.zeros_like(a), (a - np.fmod(a, b)) // b)


def _remainder(a: Any, b: Any) -> Any:
    return np.fmod(a, b) if a.dtype.kind == "f" else np.where(b == 0, a, np.fmod(a, b))


def _window(starts: Sequence[Any], sizes: Shape, shape: Shape) -> tuple[slice, ...]:
    """XLA moves a window that would stick out back inside the array."""
    firsts = [
        min(max(int(s), 0), n - size) for s, size, n in zip(starts, sizes, shape, strict=True)
    ]
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def _updated(x: Any, update: Any, *starts: Any) -> Any:
    result = np.array(x)
    result[_window(starts, update.shape, x.shape)] = update
    return result


def _concatenated(*shapes: Shape, axis: int) -> Shape:
    return (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])


def _subscripts(left: int, right: int, dims: Any) -> tuple[list[int], list[int], list[int]]:
    """A contraction of operands of these ranks, as the index lists of an einsum."""
    (left_sum, right_sum), (left_batch, right_batch) = dims
    shared = dict(zip((*right_sum, *right_batch), (*left_sum, *left_batch), strict=True))
    a, b = list(range(left)), [shared.get(axis, left + axis) for axis in range(right)]
    free = [i for i in a if i not in shared.values()] + [i for i in b if i >= left]
    return a, b, [*left_batch, *free]


def _dot_type(a: Type, b: Type, dims: Any, exact: bool) -> Type:
    left, right, out = _subscripts(len(a.shape), len(b.shape), dims)
    sizes = dict(zip((*left, *right), (*a.shape, *b.shape), strict=True))
    return a.with_shape([sizes[index] for index in out])


def _dot(a: Any, b: Any, dims: Any, exact: bool) -> Any:
    left, right, out = _subscripts(a.ndim, b.ndim, dims)
    return np.einsum(a, left, b, right, out)


SPECS: dict[str, Spec] = {
    "add": _math("{0} + {1}", np.add, linear=ALL),
    "sub": _math("{0} - {1}", np.subtract, linear=ALL),
    "neg": _math("-{0}", np.negative, linear=ALL),
    "mul": _math("{0} * {1}", np.multiply),
    "div": _math("{0} / {1}", np.divide),
    "quotient": _math("lax.div({0}, {1})", _quotient),
    "rem": _math("lax.rem({0}, {1})", _remainder),
    "pow": _math("{0} ** {1}", np.power),
    "integer_pow": _math("{0} ** {y}", lambda x, y: x**y),
    "max": _math("jnp.maximum({0}, {1})", np.maximum),
    "min": _math("jnp.minimum({0}, {1})", np.minimum),
    **{
        name: _named(name)
        for name in "exp expm1 log log1p sqrt cbrt sin cos tan sinh cosh tanh atan abs".split()
    },
    **{
        name: _math(f"jnp.{name}({{0}})", getattr(np, name), differentiable=False)
        for name in ("sign", "floor", "ceil")
    },
    "rsqrt": _math("lax.rsqrt({0})", lambda x: 1 / np.sqrt(x)),
    "logistic": _math("lax.logistic({0})", None),
    "erf": _math("lax.erf({0})", None),
    "erfc": _math("lax.erfc({0})", None),
    "lgamma": _math("lax.lgamma({0})", None),
    "digamma": _math("lax.digamma({0})", None),
    "relu": _math("jax.nn.relu({0})", lambda x: np.maximum(x, 0)),
    "softplus": _math("rt.softplus({0})", lambda x: np.logaddexp(x, 0)),
    "sigmoid": _math("rt.sigmoid({0})", None),
    "sigmoid_slope": _math("rt.sigmoid_slope({0})", None),
    "exp_minus_one": _math("rt.exp_minus_one({0})", np.expm1),
    "times_exp": _math("rt.times_exp({0}, {1})", None),
    "and": _math("{0} & {1}", np.bitwise_and),
    "or": _math("{0} | {1}", np.bitwise_or),
    "xor": _math("{0} ^ {1}", np.bitwise_xor),
    "not": _math("~{0}", np.invert),
    "eq": _test("{0} == {1}", np.equal),
    "ne": _test("{0} != {1}", np.not_equal),
    "lt": _test("{0} < {1}", np.less),
    "le": _test("{0} <= {1}", np.less_equal),
    "gt": _test("{0} > {1}", np.greater),
    "ge": _test("{0} >= {1}", np.greater_equal),
    "is_finite": _test("jnp.isfinite({0})", np.isfinite),
    "is_sound": Spec("rt.is_sound({all})", None, _flag, elementwise=True, differentiable=False),
    "select": _math("jnp.where({0}, {1}, {2})", np.where, linear=(1, 2)),
    # Passes make a gate only where its result counts for nothing unless the flag holds.
    "gate": _math("rt.gate({0}, {1})", None, linear=(1,)),
    "barrier": _math("lax.optimization_barrier({0})", np.asarray),
    "stop_gradient": _math("lax.stop_gradient({0})", np.asarray, differentiable=False),
    "convert": Spec(
        "lax.convert_element_type({0}, '{dtype}')",
        lambda x, dtype: x.astype(dtype),
        lambda x, dtype: Type(x.shape, dtype),
        elementwise=True,
    ),
    "reshape": _move(
        "jnp.reshape({0}, {shape})", lambda x, shape: x.reshape(shape), lambda _, shape: shape
    ),
    "broadcast": _move("jnp.broadcast_to({0}, {shape})", np.broadcast_to, lambda _, shape: shape),
    "transpose": _move(
        "jnp.transpose({0}, {axes})", np.transpose, lambda x, axes: [x[axis] for axis in axes]
    ),
    "reverse": _move("jnp.flip({0}, {axes})", lambda x, axes: np.flip(x, axes), lambda x, axes: x),
    "slice": _move(
        "lax.slice({0}, {starts}, {limits}, {strides})",
        lambda x, starts, limits, strides: x[tuple(map(slice, starts, limits, strides))],
        lambda _, starts, limits, strides: [len(r) for r in map(range, starts, limits, strides)],
    ),
    "concat": _move(
        "jnp.concatenate([{all}], {axis})",
        lambda *parts, axis: np.concatenate(parts, axis),
        _concatenated,
        linear=ALL,
    ),
    "take": _move(
        "jnp.take({0}, {1}, {axis}, mode='clip')",
        lambda x, indices, axis: np.take(x, indices, axis, mode="clip"),
        lambda x, indices, axis: (*x[:axis], *indices, *x[axis + 1 :]),
    ),
    "window": _move(
        "lax.dynamic_slice({0}, [{after_1}], {sizes}, allow_negative_indices=False)",
        lambda x, *starts, sizes: x[_window(starts, sizes, x.shape)],
        lambda *_, sizes: sizes,
    ),
    "update": _move(
        "lax.dynamic_update_slice({0}, {1}, [{after_2}], allow_negative_indices=False)",
        _updated,
        lambda x, *_: x,
        linear=(0, 1),
    ),
    "iota": Spec(
        "lax.iota('{dtype}', {size})",
        lambda size, dtype: np.arange(size, dtype=dtype),
        lambda size, dtype: Type((size,), dtype),
    ),
    "sum": _reduction("lax.reduce_sum({0}, {axes})", np.sum, linear=ALL),
    "prod": _reduction("lax.reduce_prod({0}, {axes})", np.prod),
    "amax": _reduction("jnp.max({0}, {axes})", np.max),
    "amin": _reduction("jnp.min({0}, {axes})", np.min),
    "any": _reduction("jnp.any({0}, {axes})", np.any),
    "all": _reduction("jnp.all({0}, {axes})", np.all),
    "everywhere": Spec("rt.everywhere({0})", np.all, lambda _: Type((), BOOL)),
    "dot": Spec("lax.dot_general({0}, {1}, {dims})", _dot, _dot_type),
}


def is_elementwise(op: Op) -> bool:
    return op.kind in SPECS and SPECS[op.kind].elementwise


def subscripts_of(dot: Op) -> tuple[list[int], list[int], list[int]]:
    """The indices of a product's two operands and of its result, as in an einsum."""
    return _subscripts(len(dot.args[0].shape), len(dot.args[1].shape), dot.params["dims"])


def linear_operands(op: Op) -> tuple[int, ...]:
    """The positions of the operands in which `op` is jointly linear."""
    if isinstance(op, Opaque):
        return op.linear
    linear = SPECS[op.kind].linear if op.kind in SPECS else ()
    return tuple(range(len(op.args))) if isinstance(linear, int) else linear


def carries_derivative(kind: str, args: Sequence[Value], result: Type) -> bool:
    """Whether the result of such an operation is active."""
    differentiable = kind not in SPECS or SPECS[kind].differentiable
    return differentiable and any(arg.active for arg in args) and result.has_tangent


def identity_of(kind: str, dtype: np.dtype[Any]) -> Any:
    """The number that leaves the other operand of add, max, min, and or or as it is."""
    if kind not in ("max", "min") or dtype.kind == "b":
        return kind in ("and", "min")
    if dtype.kind == "f":
        return -np.inf if kind == "max" else np.inf
    return np.iinfo(dtype).min if kind == "max" else np.iinfo(dtype).max
