"""Things to loop over whose items can be had by a traced position."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from workbench.compiler.frontend.python import ranges
from workbench.compiler.frontend.python.floats import Origin
from workbench.compiler.frontend.python.integers import (
    as_index,
    as_integer,
    as_static,
    is_traced,
    weak,
)
from workbench.compiler.frontend.python.operators import binary
from workbench.compiler.frontend.python.session import current, refusal
from workbench.compiler.frontend.python.templates import (
    Mismatch,
    built,
    contents,
    joined,
    slots,
    with_slots,
)


@dataclass(frozen=True)
class Rows:
    #: An integer, a traced one, or infinity.
    length: Any
    item: Callable[[Any], Any]
    #: The same items as Python gives them.
    python: Callable[[], Iterable[Any]]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.python())


def rows_of(iterable: Any) -> Rows | None:
    if isinstance(iterable, Rows):
        return iterable
    if isinstance(iterable, range):
        return Rows(len(iterable), partial(_nth, iterable.start, iterable.step), lambda: iterable)
    if type(iterable) in (list, tuple) or (
        isinstance(iterable, jax.Array | np.ndarray) and iterable.ndim
    ):
        return Rows(len(iterable), partial(picked, iterable), lambda: iterable)
    return None


def _is(value: Any, number: int) -> bool:
    return isinstance(value, int) and value == number


def _nth(start: Any, step: Any, position: Any) -> Any:
    offset = position if _is(step, 1) else binary("Mult", position, step)
    return offset if _is(start, 0) else binary("Add", start, offset)


def as_table(data: np.ndarray) -> jax.Array:
    """A copy for JAX, which may have fewer digits. Time stamps, say, would lose their steps."""
    narrow = data.astype(jax.dtypes.canonicalize_dtype(data.dtype))
    if narrow.dtype != data.dtype and data.size:
        spread = np.ptp(data) if data.dtype.kind == "f" else 0
        is_coarse = np.abs(narrow - data).max() > 1e-5 * spread
        if is_coarse and (data.dtype.kind in "iu" or (current().is_trial and spread > 0)):
            raise refusal(
                f"these {data.dtype} data do not fit {narrow.dtype}. Turn on jax_enable_x64"
            )
    return jnp.asarray(narrow)


def picked(sequence: Sequence[Any] | np.ndarray | jax.Array, position: Any) -> Any:
    """`sequence[position]`, for a traced position that is not negative."""
    if isinstance(sequence, jax.Array):
        return lax.dynamic_index_in_dim(sequence, position, 0, False, allow_negative_indices=False)
    if isinstance(sequence, np.ndarray):
        row = picked(as_table(sequence), position)
        if sequence.dtype == np.int64 and not row.shape:
            row = as_integer(weak(row, int), max(-int(sequence.min()), int(sequence.max())))
        if sequence.dtype.kind in "iu" and sequence.size:
            ranges.within(row, ranges.Range(int(sequence.min()), int(sequence.max())))
        return as_static(row, position)
    try:
        template = joined(sequence)
    except Mismatch as problem:
        raise refusal(f"the item at a traced index {problem}") from None
    # The table has JAX's digits. Of constants, `as_table` checks that those are enough.
    is_given = any(x.origin and x.origin & Origin.ARGUMENT for x in slots(template))
    is_given = is_given and all(x.origin is not None for x in slots(template))
    template = with_slots(template, origin=Origin.ARGUMENT | Origin.INTEGER if is_given else None)
    columns = zip(*(contents(template, item) for item in sequence), strict=True)
    found = []
    for slot, column in zip(slots(template), columns, strict=True):
        is_data = not any(isinstance(x, jax.Array) for x in column)
        is_mixed = is_data and len(set(map(type, column))) > 1
        if current().is_trial and (is_mixed or (slot.shape and not is_data)):
            raise refusal("these items would have to be copied into one array of one type")
        stack = as_table(np.array(column)) if is_data else jnp.stack(list(map(slot.filled, column)))
        found.append(slot.filled(picked(stack, position)))
    return built(template, iter(found))


def range_of(*args: Any) -> range | Rows:
    """`range`, whose bounds may be traced."""
    if not any(map(is_traced, args)):
        return range(*args)
    for arg in (args := tuple(map(as_index, args))):
        if jnp.shape(arg) or not jnp.issubdtype(jnp.result_type(arg), jnp.integer):
            raise refusal("range needs single integers. Convert a float with int(x)")
    start, stop, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]

    def python() -> Iterable[Any]:
        raise refusal(
            "a range with traced bounds has no fixed length. Go over it with a for statement, and "
            "keep a running total"
        )

    def item(position: Any) -> Any:
        known = ranges.union([ranges.range_of(start), ranges.range_of(stop)])
        if _is(step, 1):
            known = ranges.Range(ranges.range_of(start).low, ranges.range_of(stop).high - 1)
        own = as_integer(weak(start + position * step, int))
        return ranges.within(own, known._replace(is_pythons=True))

    return Rows(stop - start if _is(step, 1) else -((start - stop) // step), item, python)


def view(function: Callable[..., Any]) -> Callable[..., Any] | None:
    """`enumerate`, `zip`, `reversed` or `itertools.count` at the head of a loop."""
    make = _VIEWS.get(function) if type(function) is type else None

    def call(*args: Any, **kwargs: Any) -> Any:
        found = make(*args, **kwargs) if make and (args or make is _counting) else None
        return function(*args, **kwargs) if found is None else found

    return call if make else None


def _enumerated(iterable: Any, start: Any = 0) -> Rows | None:
    if (rows := rows_of(iterable)) is None:
        return None
    return Rows(
        rows.length, lambda k: (_nth(start, 1, k), rows.item(k)), lambda: enumerate(rows, start)
    )


def _zipped(*iterables: Any, strict: bool = False) -> Rows | None:
    parts = [rows for each in iterables if (rows := rows_of(each))]
    lengths = [rows.length for rows in parts]
    is_traced_length = any(map(is_traced, lengths))
    if len(parts) < len(iterables) or (strict and (is_traced_length or len(set(lengths)) > 1)):
        return None
    finite = [n for n in lengths if n is not math.inf]
    return Rows(
        jnp.min(jnp.array(finite)) if is_traced_length else min(lengths),
        lambda k: tuple(rows.item(k) for rows in parts),
        lambda: zip(*parts, strict=strict),
    )


def _reversed(sequence: Any) -> Rows | None:
    if (rows := rows_of(sequence)) is None:
        return None
    last = rows.length - 1
    python = rows.python if is_traced(last) else lambda: reversed(sequence)
    bound = math.inf if is_traced(last) else last

    def item(k: Any) -> Any:
        position = ranges.within(as_integer(last - k, bound), ranges.Range(0, bound, True))
        return rows.item(as_static(position, k))

    return Rows(rows.length, item, python)


def _counting(start: Any = 0, step: Any = 1) -> Rows:
    return Rows(math.inf, partial(_nth, start, step), lambda: itertools.count(start, step))


_VIEWS: dict[Any, Callable[..., Rows | None]] = {
    enumerate: _enumerated,
    zip: _zipped,
    reversed: _reversed,
    itertools.count: _counting,
}
