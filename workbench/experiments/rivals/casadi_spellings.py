"""Each operation in CasADi. An array is a column of its elements, in NumPy's order.

The same spellings serve its graphs of scalars, `SX`, and of matrices, `MX`. What does not depend on
the arguments is a `DM`.
"""

import math
import operator
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import casadi as ca
import numpy as np

from workbench.compiler.ir.nodes import Op, Shape
from workbench.compiler.ir.ops.reductions import subscripts_of
from workbench.compiler.ir.table import TABLE, definition
from workbench.experiments.rivals.portable import Unsupported

#: A determinant is expanded by minors.
_LARGEST_DETERMINANT = 6
_SAME = """exp expm1 log log1p sqrt sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh
    atan2 erf sign floor ceil"""


def _truncated(x: Any) -> Any:
    return ca.sign(x) * ca.floor(ca.fabs(x))


def _logaddexp(a: Any, b: Any) -> Any:
    return ca.fmax(a, b) + ca.log1p(ca.exp(-ca.fabs(a - b)))


def held(x: Any) -> Any:
    """With no derivative. CasADi's `stop_diff` would compute all that `x` is made from again."""
    own = ca.MX.sym("x", x.sparsity())
    options = {"is_diff_in": [False], "is_diff_out": [False], "never_inline": True}
    return ca.Function("held", [own], [own], options)(x)


def _converted(x: Any, dtype: np.dtype[Any]) -> Any:
    return x if dtype.kind == "f" else x != 0 if dtype.kind == "b" else _truncated(x)


ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{kind: getattr(ca, kind) for kind in _SAME.split()},
    **{kind: getattr(operator, kind) for kind in "add sub mul neg pow eq ne lt le gt ge".split()},
    "div": operator.truediv,
    "quotient": lambda a, b: _truncated(a / b),
    "rem": ca.fmod,
    "integer_pow": lambda x, y: x**y,
    "one_minus_square": lambda x: 1 - x * x,
    "rsqrt": lambda x: 1 / ca.sqrt(x),
    "cbrt": lambda x: ca.sign(x) * ca.fabs(x) ** (1 / 3),
    "exp2": lambda x: 2**x,
    "log2": lambda x: ca.log(x) / math.log(2),
    "erfc": lambda x: 1 - ca.erf(x),
    "erf_inv": ca.erfinv,
    "logistic": lambda x: (1 + ca.tanh(x / 2)) / 2,
    "softplus": lambda x: _logaddexp(x, 0),
    "logaddexp": _logaddexp,
    "relu": lambda x: (x > 0) * x,
    "abs": ca.fabs,
    "max": ca.fmax,
    "min": ca.fmin,
    "clamp": lambda low, x, high: ca.fmin(ca.fmax(x, low), high),
    "and": ca.logic_and,
    "or": ca.logic_or,
    "xor": operator.ne,
    "not": ca.logic_not,
    "is_finite": lambda x: ca.fabs(x) < math.inf,
    "select": ca.if_else,
    "convert": _converted,
    # An `SX` cannot stop a derivative. The shift in a softmax does not need to.
    "stop_gradient": lambda x: held(x) if isinstance(x, ca.MX) else x,
    "unspecified": lambda x: x,
    "barrier": lambda x: x,
}


def column(x: Any) -> Any:
    return ca.DM(np.ravel(x).astype(float)) if isinstance(x, np.ndarray | np.generic) else x


def _numbers(shape: Shape) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape)


def _picked(x: Any, numbers: np.ndarray) -> Any:
    if x.numel() == 1:
        return ca.repmat(x, numbers.size, 1)
    is_all = numbers.size == x.numel() and (numbers.ravel() == np.arange(numbers.size)).all()
    return x if is_all else x[numbers.ravel().tolist()]


def _matrix(x: Any, shape: Shape, rows: list[int], columns: list[int]) -> Any:
    """With these axes along its rows, and those along its columns."""
    count = math.prod(shape[k] for k in rows)
    return ca.reshape(_picked(x, _numbers(shape).transpose(*columns, *rows)), count, -1)


def _spread(x: Any, own: Shape, shape: Shape) -> Any:
    is_ready = own == shape or x.numel() == 1
    return x if is_ready else _picked(x, np.broadcast_to(_numbers(own), shape))


def _joined(terms: Any, kind: str) -> Any:
    """A matrix's columns. Halves are joined, so that there are few operations."""
    if kind == "add":
        return ca.sum2(terms)
    while (count := terms.size2()) > 1:
        first, second, *rest = ca.horzsplit(terms, sorted({0, count // 2, count // 2 * 2, count}))
        terms = ca.horzcat(ELEMENTWISE[kind](first, second), *rest)
    return terms


def _reduction(op: Op, x: Any) -> Any:
    shape, axes = op.args[0].shape, list(op.params["axes"])
    terms = _matrix(x, shape, [k for k in range(len(shape)) if k not in axes], axes)
    if op.kind != "logsumexp":
        return _joined(terms, definition(op).combines or "")
    shift = ELEMENTWISE["stop_gradient"](_joined(terms, "max"))
    return shift + ca.log(ca.sum2(ca.exp(terms - ca.repmat(shift, 1, terms.size2()))))


def _cumulative(op: Op, x: Any) -> Any:
    shape, axis, step = op.result.shape, op.params["axis"], -1 if op.params["reverse"] else 1
    numbers = np.moveaxis(_numbers(shape), axis, 0)[::step]
    terms = ca.reshape(_picked(x, numbers), -1, shape[axis])
    kind = {"cumprod": "mul", "cumlogsumexp": "logaddexp"}.get(op.kind, op.kind[3:])
    if kind == "sum":
        return _picked(ca.vec(ca.cumsum(terms, 1)), np.argsort(numbers, None))
    whole = ca.vertcat(*accumulate(ca.horzsplit(terms), ELEMENTWISE[kind]))
    return _picked(whole, np.argsort(numbers, None))


def _dot(op: Op, a: Any, b: Any) -> Any:
    left, right, out = subscripts_of(op)
    summed, batch = ([k for k in left if k in right and (k in out) == x] for x in (False, True))

    def stack(x: Any, shape: Shape, own: list[int], rows: list[int], columns: list[int]) -> Any:
        whole = _matrix(x, shape, *([own.index(k) for k in x] for x in (rows, batch + columns)))
        return ca.horzsplit(whole, math.prod(shape[own.index(k)] for k in columns))

    # A column runs along NumPy's last axis, so this is the product of the transposes.
    firsts = stack(b, op.args[1].shape, right, [k for k in right if k not in left], summed)
    seconds = stack(a, op.args[0].shape, left, summed, [k for k in left if k not in right])
    return ca.vertcat(*(ca.vec(x @ y) for x, y in zip(firsts, seconds, strict=True)))


def _elements(op: Op, index: Any) -> Any:
    """Those in the rows that a `take` or a `put` numbers."""
    width = math.prod(op.args[0].shape[1:])
    if isinstance(index, ca.DM):
        return (index.full().astype(int) * width + np.arange(width)).ravel()
    if isinstance(index, ca.SX):
        raise Unsupported("an index depends on the data")
    return ca.vec(
        ca.repmat(width * index.T, width, 1) + ca.repmat(ca.DM(range(width)), 1, index.numel())
    )


def _take(op: Op, x: Any, index: Any) -> Any:
    places = _elements(op, index)
    return ca.MX(x).nz[places] if isinstance(places, ca.MX) else _picked(x, places)


def _put(op: Op, x: Any, index: Any, update: Any) -> Any:
    places = _elements(op, index)
    kind = next((type(y) for y in (x, index, update) if not isinstance(y, ca.DM)), ca.DM)
    if op.params["how"] == "set":
        x = kind(x)
        x.nz[places if isinstance(places, ca.MX) else places.tolist()] = update
        return x
    if isinstance(places, ca.MX):
        # It is the transpose of a `take`, which adds up those at one index.
        whole = ca.MX.sym("whole", x.numel())
        return x + ca.jtimes(whole.nz[places], whole, ca.MX(update), True)
    count = len(places)
    return (
        x
        + ca.DM.triplet(places.tolist(), range(count), ca.DM.ones(count), x.numel(), count) @ update
    )


def _matrices(op: Op, position: int, x: Any, rank: int = 2) -> list[Any]:
    """One for each member of the result's stack."""
    shape = op.args[position].shape
    own = shape[len(shape) - rank :]
    is_vector = op.params.get("is_vector")
    stack = op.results[0].shape[: None if is_vector is None else -2 + is_vector]
    parts = ca.vertsplit(
        _picked(x, np.broadcast_to(_numbers(shape), (*stack, *own))), math.prod(own)
    )
    return [ca.reshape(part, -1, own[0]).T for part in parts]


def _solve(op: Op, a: Any, b: Any) -> Any:
    pairs = zip(_matrices(op, 0, a), _matrices(op, 1, b, 2 - op.params["is_vector"]), strict=True)
    solver = ["qr"] * (isinstance(a, ca.MX) or isinstance(b, ca.MX))
    return ca.vertcat(*(ca.vec(ca.solve(x, y, *solver).T) for x, y in pairs))


def _det(op: Op, a: Any) -> Any:
    if (order := op.args[0].shape[-1]) > _LARGEST_DETERMINANT:
        raise Unsupported(f"it has a determinant of an order above {_LARGEST_DETERMINANT}")
    matrix = ca.SX.sym("matrix", order, order)
    found = ca.vertcat(*map(ca.Function("det", [matrix], [ca.det(matrix)]), _matrices(op, 0, a)))
    return found if op.kind == "det" else (ca.sign(found), ca.log(ca.fabs(found)))


_OTHERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys("sum prod amax amin any all logsumexp".split(), _reduction),
    **dict.fromkeys("cumsum cumprod cummax cummin cumlogsumexp".split(), _cumulative),
    "iota": lambda op: ca.DM(range(op.params["size"])),
    "reshape": lambda op, x: x,
    "dot": _dot,
    "take": _take,
    "put": _put,
    "solve": _solve,
    "det": _det,
    "slogdet": _det,
}


def spelled(op: Op, args: list[Any]) -> list[Any]:
    shape, entry = op.results[0].shape, TABLE.get(op.kind)
    is_bitwise = op.kind in ("and", "or", "xor", "not") and op.result.dtype != bool
    if op.kind in ELEMENTWISE and not is_bitwise:
        spread = (_spread(x, own.shape, shape) for x, own in zip(args, op.args, strict=True))
        params = op.params if op.kind in ("integer_pow", "convert") else {}
        return [ELEMENTWISE[op.kind](*spread, **params)]
    if op.kind in _OTHERS:
        found = _OTHERS[op.kind](op, *args)
        return list(found) if isinstance(found, tuple) else [found]
    if entry is None or not (entry.moves and entry.fold):
        raise Unsupported(f"the translation has no spelling for {op.kind}")
    # The operation is run on the numbers of the elements, to see where they go.
    ends = pairwise([0, *accumulate(x.size for x in op.args)])
    numbers = (np.arange(*k).reshape(x.shape) for k, x in zip(ends, op.args, strict=True))
    return [_picked(ca.vertcat(*args), entry.fold(*numbers, **op.params))]
