"""The names that a user gave to the arrays which a jaxpr holds as constants."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np

from workbench.compiler.ir.constants import uniform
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
    used = {x for op in region.walk() for x in op.args if x.is_const and x.type.is_plain}
    for x in (x for x in used if x.size >= fewest and uniform(x) is None):
        x.name = next((name for name, array in _variables(f) if _is_copy(x, array)), None)
