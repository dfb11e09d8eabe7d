"""Stand-ins for Python's built-in functions, and for indexing, that also take traced values."""

import builtins
import math
import operator
from collections.abc import Callable, Iterable
from functools import partial
from types import CellType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from workbench.compiler.frontend.python import ranges
from workbench.compiler.frontend.python.branches import both, choose, either, truth
from workbench.compiler.frontend.python.checks import fails_if
from workbench.compiler.frontend.python.floats import computed, is_float
from workbench.compiler.frontend.python.holders import holder_kind
from workbench.compiler.frontend.python.integers import (
    as_index,
    as_integer,
    as_static,
    bound_of,
    is_natural,
    is_traced,
    weak,
    whole,
)
from workbench.compiler.frontend.python.loops import for_loop
from workbench.compiler.frontend.python.operators import binary, compare, formatted
from workbench.compiler.frontend.python.rows import as_table, picked, range_of, rows_of
from workbench.compiler.frontend.python.session import Need, current, refusal


class _Indexed:
    """`indexed(x)[i]` is `x[i]`, where `i` may be traced though `x` is a list or a NumPy array."""

    def __init__(self, container: Any) -> None:
        self.container = container

    def __getitem__(self, key: Any) -> Any:
        container, parts = self.container, key if type(key) is tuple else (key,)
        if not any(map(is_traced, parts)):
            return container[key]
        key = tuple(map(as_index, key)) if type(key) is tuple else as_index(key)
        is_counted = is_traced(key) and is_natural(key)
        key = _in_range(container, key)
        if is_counted and (rows := rows_of(container)) and rows.length:
            return rows.item(key)
        is_table = isinstance(container, np.ndarray) and container.ndim == 1
        if (is_table or isinstance(container, list | tuple)) and is_traced(key) and not key.shape:
            position = weak(key, int)
            return picked(container, jnp.where(position < 0, position + len(container), position))
        return (as_table(container) if isinstance(container, np.ndarray) else container)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        items = self.container
        if not is_traced(key) or key.shape or current().is_trial:
            items[key] = value
            return
        position = _in_range(items, as_index(key)) % len(items)
        for k, old in enumerate(items):
            items[k] = choose(position == k, partial(_same, value), partial(_same, old))

    def __delitem__(self, key: Any) -> None:
        del self.container[key]


def _in_range(container: Any, key: Any) -> Any:
    """`key`, checked if Python would raise at an index that is out of range. JAX clamps one."""
    if isinstance(container, np.ndarray):
        shape = container.shape
    elif isinstance(container, list | tuple | range):
        shape = (len(container),)
    else:
        return key
    parts, axis = list(key) if type(key) is tuple else [key], 0
    widths = [np.ndim(x) if _is_mask(x) else x is not None and x is not ... for x in parts]
    for k, part in enumerate(parts):
        if is_traced(part) and part.dtype.kind in "iu" and axis < len(shape):
            n = shape[axis]
            if not ranges.range_of(part).is_within(-n, n - 1):
                error = IndexError(f"an index is out of range for a length of {n}")
                is_outside = current().checks and jnp.any((part < -n) | (part >= n))
                parts[k] = fails_if(is_outside, error, part)
        axis += len(shape) - sum(widths) if part is ... else widths[k]
    return tuple(parts) if type(key) is tuple else parts[0]


def _is_mask(part: Any) -> bool:
    return bool(getattr(part, "dtype", None) == np.bool_)


def _same(value: Any) -> Any:
    return value


def target(holder: Any) -> Any:
    """An object that is about to be assigned into. A change to a library's would go unseen."""
    is_followed = isinstance(holder, np.ndarray | jax.Array | jax.Ref)
    if current().levels and not is_followed and holder_kind(holder) is None:
        raise refusal(
            f"a {type(holder).__name__} is changed under a traced test, which is a side effect. "
            "Choose the value under the test, and store it afterwards"
        )
    return _Indexed(holder) if type(holder) is list else holder


def _extreme(name: str, builtin: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """As in Python, the first of equals wins, and alone gets the derivative."""
    key = options.get("key") or (lambda item: item)
    if len(args) == 1 and is_traced(args[0]) and args[0].ndim == 1 and args[0].size and not options:
        return _extreme_element(name, args[0])
    items = list(args[0]) if len(args) == 1 else args
    if not items or options.keys() - {"key", "default"}:
        return builtin(items, **options) if args else builtin()
    best = key(items[0]), items[0]
    for item in items[1:]:
        rival = key(item), item
        wins = truth(compare([name], rival[0], best[0]))
        best = choose(wins, partial(tuple, rival), partial(tuple, best))
    if not options and is_traced(best[1]) and best[1].dtype.kind == "i":
        lows, highs, are_pythons, _ = zip(*map(ranges.range_of, items), strict=True)
        ranges.within(best[1], ranges.Range(builtin(lows), builtin(highs), all(are_pythons)))
    return best[1]


def _extreme_element(name: str, row: Any) -> Any:
    """No comparison with NaN holds, so it wins only if it comes first."""
    position = jnp.argmax if name == "Gt" else jnp.argmin
    if not jnp.issubdtype(row.dtype, jnp.floating):
        return row[position(row)]
    current().needs |= Need.EXACTNESS
    return row[position(jnp.where(jnp.isnan(row), row[0], row) if current().is_exact else row)]


def summed(
    function: Any, iterable: Any, keeps: Callable[[Any], Any], term: Callable[[Any], Any]
) -> Any:
    """`function(term(item) for item in iterable if keeps(item))`, as a loop if it is `sum`."""
    if function is not builtins.sum:
        return function([term(item) for item in iterable if keeps(item)])
    total = CellType(0)

    def add(item: Any) -> None:
        old = total.cell_contents
        test = keeps(item)
        new = choose(test, lambda: binary("Add", old, term(item)), lambda: old, term)
        total.cell_contents = new

    for_loop(iterable, add, lambda: False, total, keeps, term)
    return total.cell_contents


def _sum(iterable: Iterable[Any], /, start: Any = 0) -> Any:
    if is_traced(iterable):
        return start + jnp.sum(jnp.asarray(iterable), 0)
    items = list(iterable)
    if not any(map(is_traced, (start, *items))):
        return sum(items, start)
    for item in items:
        start = binary("Add", start, item)
    return start


def _gathered(combine: Callable[..., Any], empty: bool, iterable: Iterable[Any]) -> Any:
    """`any` or `all`."""
    if is_traced(iterable) and jnp.ndim(jnp.asarray(iterable)) == 1:
        return as_integer((jnp.all if empty else jnp.any)(jnp.asarray(iterable)))
    found: Any = empty
    for item in iterable:
        if (found := combine(found, partial(truth, item))) is (not empty):
            break
    return as_integer(found)


def _of_traced(builtin: Callable[..., Any], traced: Callable[[Any], Any]) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        applies = len(args) == 1 and not kwargs and is_traced(args[0])
        return as_static(traced(args[0]), args[0]) if applies else builtin(*args, **kwargs)

    return function


def _abs(x: Any) -> Any:
    bound = bound_of(x)
    return computed(abs(x), abs, x) if bound is None else as_integer(abs(weak(x, int)), bound)


def _python_type(value: Any) -> type | None:
    """That of the Python number that a tracer stands for."""
    if is_traced(value) and bound_of(value) is not None:
        return bool if value.dtype == bool else int
    if is_traced(value) and value.weak_type and current().is_trial:
        raise refusal("the type of a Python number is asked for")
    return float if is_float(value) else None


def _isinstance(value: Any, kinds: Any) -> bool:
    kind = _python_type(value)
    return isinstance(kind() if kind else value, kinds)


def _as_text(builtin: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    return builtin(*map(formatted, args), **kwargs)


STANDINS: dict[Any, Callable[..., Any]] = {
    abs: _of_traced(abs, _abs),
    all: partial(_gathered, both, True),
    any: partial(_gathered, either, False),
    bool: _of_traced(bool, lambda x: as_integer(truth(x))),
    float: _of_traced(float, lambda x: computed(weak(x.reshape(()), float), operator.pos, x)),
    int: _of_traced(int, partial(whole, jnp.trunc)),
    isinstance: _isinstance,
    math.ceil: _of_traced(math.ceil, partial(whole, jnp.ceil)),
    math.floor: _of_traced(math.floor, partial(whole, jnp.floor)),
    max: partial(_extreme, "Gt", max),
    min: partial(_extreme, "Lt", min),
    pow: lambda *args: binary("Pow", *args) if len(args) == 2 else pow(*args),
    range: range_of,
    round: _of_traced(round, partial(whole, jnp.round)),
    sum: _sum,
    type: lambda *args, **kwargs: (len(args) == 1 and _python_type(*args)) or type(*args, **kwargs),
    **{builtin: partial(_as_text, builtin) for builtin in (format, repr, str)},
}


def indexed(container: Any) -> Any:
    return container if type(container) is dict else _Indexed(container)
