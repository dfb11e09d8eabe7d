"""The names that a user gave to the arrays which a jaxpr holds as constants."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from workbench.compiler.ir.constants import constant, uniform
from workbench.compiler.ir.nodes import Region, Value

_FEWEST_ELEMENTS = 64


def _variables(f: Callable[..., Any]) -> Iterator[tuple[str, Any]]:
    """What `f` was given by name, or reads from around it."""
    while isinstance(f, partial):
        yield from f.keywords.items()
        f = f.func
    with suppress(TypeError, ValueError):
        found = inspect.getclosurevars(f)
        yield from (*found.nonlocals.items(), *found.globals.items())


def _is_copy(x: Value, array: Any) -> bool:
    is_array = isinstance(array, np.ndarray | jax.Array) and not isinstance(array, jax.core.Tracer)
    if (
        not is_array
        or array.shape != x.shape
        or getattr(array.dtype, "kind", "") != np.dtype(x.dtype).kind
    ):
        return False
    with np.errstate(over="ignore"):
        return np.array_equal(np.asarray(array, x.dtype), x.const, equal_nan=True)


def name_data(region: Region, f: Callable[..., Any], fewest: int = _FEWEST_ELEMENTS) -> None:
    """They are found by their numbers, since JAX copies them. Only formulas show the names."""
    variables = list(_variables(f))

    @cache
    def named(x: Value) -> Value:
        if not x.type.is_plain or x.size < fewest or uniform(x) is not None:
            return x
        name = next((name for name, array in variables if _is_copy(x, array)), None)
        return constant(x.const, name=name) if name else x

    ops = list(region.walk())
    results = [own.results for own in (region, *(inner for op in ops for inner in op.regions))]
    for uses in (*results, *(op.args for op in ops)):
        uses[:] = [named(x) if x.is_const else x for x in uses]
