"""What each operation of the IR makes of one element, in index notation."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import sympy
from sympy import And, Expr, Not, Or, S

from workbench.compiler.calculus.ordinary import MEANINGS
from workbench.compiler.ir.names import at_line, spoken
from workbench.compiler.ir.nodes import BOOL, Op, Shape, kind_of
from workbench.compiler.ir.ops.kept import library_function
from workbench.compiler.ir.ops.reductions import subscripts_of
from workbench.compiler.ir.table import TABLE, definition, is_native
from workbench.diagnostics.formulas.indexing import PRIMITIVES, Elements, clamped
from workbench.diagnostics.formulas.terms import (
    Factors,
    Held,
    Larger,
    Largest,
    NoFormula,
    Smaller,
    Total,
    Where,
    at,
    bound,
    indices_for,
)

#: An array of up to this many elements is written an element at a time.
SMALL = 6


def places(shape: Shape, taken: Collection[str] = ()) -> list[tuple[Any, ...]]:
    """Each element's index, if there are few; or else one index that stands for them all."""
    if math.prod(shape) <= SMALL:
        return [tuple(map(S, x)) for x in np.ndindex(shape)]
    return [tuple(x if x.extent != 1 else S.Zero for x in indices_for(shape, taken))]


def tabulated(table: dict[tuple[Any, ...], Any]) -> Elements:
    """`table` has an element for each of the `places`."""

    def found(*index: Any) -> Any:
        index = tuple(map(S, index))
        if index in table:
            return table[index]
        *others, (place, last) = table.items()
        if not others:
            return at(last, {x: k for x, k in zip(place, index, strict=True) if not x.is_number})
        for place, x in others[::-1]:
            last = chosen(And(*map(sympy.Eq, index, place)), x, last)
        return last

    return found


def chosen(test: Any, a: Any, b: Any) -> Any:
    return Where(test, a, b) if isinstance(a, Expr) else Or(And(test, a), And(Not(test), b))


def as_number(x: Any) -> Expr:
    return x if isinstance(x, Expr) else Where(x, 1, 0)


def _truncated(x: Expr) -> Expr:
    return x if x.is_integer else Where(x < 0, sympy.ceiling(x), sympy.floor(x))


_SCALARS: dict[str, Callable[..., Any]] = MEANINGS | {
    "max": Larger,
    "min": Smaller,
    "and": And,
    "or": Or,
    "not": Not,
    "select": chosen,
    "is_finite": lambda x: S.true,
    "stop_gradient": lambda x: Held(x) if isinstance(x, Expr) else x,
    "gate": lambda taken, x: Where(taken, x, Held(x)),
    "barrier": lambda x: x,
    "clamp": lambda low, x, high: Where(x <= low, low, Where(x >= high, high, x)),
    "quotient": lambda a, b: _truncated(a / b),
    "rem": lambda a, b: a - b * _truncated(a / b),
    "cbrt": lambda x: sympy.sign(x) * abs(x) ** sympy.Rational(1, 3),
    "relu": lambda x: Where(x > 0, x, 0),
    "logaddexp": lambda a, b: sympy.log(sympy.exp(a) + sympy.exp(b)),
}
_ON_FLAGS = "and", "or", "not"


def _scalar(op: Op, kind: str, values: Sequence[Any]) -> Any:
    if kind == "convert":
        (x,) = values
        if op.result.dtype == BOOL:
            return sympy.Ne(x, 0) if isinstance(x, Expr) else x
        is_cut = op.args[0].type.is_float and not op.result.type.is_float
        return _truncated(x) if is_cut else as_number(x)
    if kind in ("eq", "ne"):
        values = list(map(as_number, values))
    return _SCALARS[kind](*values, **op.params if is_native(op) else {})


def _reduced(kind: str, term: Elements, shape: Shape) -> Any:
    """Over every index of this shape."""
    if not shape:
        return term()

    def inner(k: Any) -> Any:
        return _reduced(kind, partial(term, k), shape[1:])

    if shape[0] <= SMALL:
        join = _SCALARS[TABLE[kind].combines or ""]
        return reduce(join, (inner(S(k)) for k in range(shape[0])))
    (index,) = indices_for(shape[:1])
    each = inner(index)
    if kind in ("any", "all"):
        hits = bound(Total, as_number(each if kind == "any" else Not(each)), index, 0, shape[0])
        return sympy.Ne(hits, 0) if kind == "any" else sympy.Eq(hits, 0)
    if kind == "amin":
        return -bound(Largest, -each, index, 0, shape[0])
    return bound({"sum": Total, "prod": Factors, "amax": Largest}[kind], each, index, 0, shape[0])


def _reshaped(index: Sequence[Any], new: Shape, old: Shape) -> list[Any]:
    if [n for n in old if n != 1] == [n for n in new if n != 1]:
        kept = iter(k for k, n in zip(index, new, strict=True) if n != 1)
        return [S.Zero if n == 1 else next(kept) for n in old]
    flat = sum(k * math.prod(new[axis + 1 :]) for axis, k in enumerate(index))
    above = [sympy.floor(S(flat) / math.prod(old[axis + 1 :])) for axis in range(len(old))]
    return [k - n * x for k, n, x in zip(above, old, [0, *above], strict=False)]


def _broadcast(x: Elements, shape: Shape, index: Sequence[Any]) -> Any:
    pairs = zip(shape, index[len(index) - len(shape) :], strict=True)
    return x(*(S.Zero if n == 1 else k for n, k in pairs))


def _concatenated(op: Op, args: Sequence[Elements], index: list[Any]) -> Any:
    axis, k = op.params["axis"], index[op.params["axis"]]
    length = op.args[-len(args)].shape[axis]
    if len(args) == 1 or (k < length) is S.true:
        return args[0](*index)
    rest = _concatenated(op, args[1:], [*index[:axis], k - length, *index[axis + 1 :]])
    return rest if (k < length) is S.false else chosen(k < length, args[0](*index), rest)


def _product(op: Op, args: Sequence[Elements], index: Sequence[Any]) -> Any:
    *sides, out = subscripts_of(op)
    summed = {x: n for x, n in zip(sides[0], op.args[0].shape, strict=True) if x not in out}

    def term(*inner: Any) -> Any:
        known = dict(zip([*out, *summed], [*index, *inner], strict=True))
        return math.prod(x(*map(known.get, own)) for x, own in zip(args, sides, strict=True))

    return _reduced("sum", term, tuple(summed.values()))


def _updated(op: Op, args: Sequence[Elements], index: Sequence[Any]) -> Any:
    (whole, part, *starts), sizes = args, op.args[1].shape
    spans = zip(index, starts, op.result.shape, sizes, strict=True)
    inner = [k - clamped(start(), n - own) for k, start, n, own in spans]
    pairs = list(zip(inner, sizes, strict=True))
    is_inside = And(*(sympy.Eq(k, 0) if n == 1 else (k >= 0) & (k < n) for k, n in pairs))
    if is_inside is S.false:
        return whole(*index)
    return chosen(is_inside, part(*(S.Zero if n == 1 else k for k, n in pairs)), whole(*index))


def element_of(op: Op, args: Sequence[Elements], index: Sequence[Any]) -> Any:
    """That of the result of an operation that has no regions."""
    kind, params = library_function(op) or kind_of(op), op.params
    is_bitwise = kind in _ON_FLAGS and op.result.dtype != BOOL
    if (kind in _SCALARS and not is_bitwise) or kind == "convert":
        pairs = zip(args, op.args, strict=True)
        return _scalar(op, kind, [_broadcast(x, own.shape, index) for x, own in pairs])
    if op.kind == "iota":
        return index[0]
    x, shape = (args[0], op.args[0].shape) if args else (S, ())
    if is_native(op) and definition(op).combines:
        axes = params["axes"]

        def term(*inner: Any) -> Any:
            summed, kept = dict(zip(axes, inner, strict=True)), iter(index)
            return x(*(summed[k] if k in summed else next(kept) for k in range(len(shape))))

        return _reduced(kind, term, tuple(shape[k] for k in axes))
    match kind if is_native(op) else None:
        case "broadcast":
            return _broadcast(x, shape, index)
        case "reshape":
            return x(*_reshaped(index, op.result.shape, shape))
        case "transpose":
            return x(*(index[params["axes"].index(k)] for k in range(len(shape))))
        case "reverse":
            return x(*(shape[a] - 1 - k if a in params["axes"] else k for a, k in enumerate(index)))
        case "slice":
            spans = zip(index, params["starts"], params["strides"], strict=True)
            return x(*(start + stride * k for k, start, stride in spans))
        case "window":
            spans = zip(index, args[1:], np.subtract(shape, op.result.shape), strict=True)
            return x(*(k + clamped(start(), int(last)) for k, start, last in spans))
        case "take":
            first, last = params["axis"], params["axis"] + len(op.args[1].shape)
            picked = clamped(args[1](*index[first:last]), shape[first] - 1)
            return x(*index[:first], picked, *index[last:])
        case "concat":
            return _concatenated(op, args, list(index))
        case "update":
            return _updated(op, args, index)
        case "dot":
            return _product(op, args, index)
    if kind in PRIMITIVES and op.result.dtype != BOOL:
        found = PRIMITIVES[kind](op, args, index, partial(_reduced, "sum"))
        if found is not None:
            return found
    raise NoFormula(f"there is no notation here for {spoken(op)}{at_line(op.source)}")
