"""Tracers that stand for Python's floats, which have 64 bits where JAX's have 32.

A product of two loses nothing that matters. A clock that is advanced and compared does: it may make
an iteration more or fewer. The first trace only notes such a need, and a second meets it with
`doubles`.
"""

import operator
from collections.abc import Callable
from enum import Flag, auto
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from workbench import compat
from workbench.compiler.frontend.python.doubles import in_double
from workbench.compiler.frontend.python.session import Need, current

#: A rounding error in an operand of these is no larger in the result, or seldom is.
_BENIGN = (operator.mul, operator.truediv, operator.add, operator.neg, operator.pos, abs)


class Origin(Flag):
    """What a Python number is computed from, besides constants."""

    NONE = 0
    ARGUMENT = auto()
    INTEGER = auto()
    #: Its own value in an earlier iteration.
    RECURRENCE = auto()

    @property
    def is_doubled(self) -> bool:
        """An argument lost its digits on the way in, so a double would not have them either."""
        is_wanted = current().is_exact and not jax.enable_x64.value
        return is_wanted and bool(self) and Origin.ARGUMENT not in self


class _Float(NamedTuple):
    tracer: Any
    origin: Origin
    double: Any


def as_float(tracer: Any, origin: Origin, double: Any = None) -> Any:
    """Note that a tracer stands for a Python float."""
    current().floats[id(tracer)] = _Float(tracer, origin, double)
    return tracer


def is_float(value: Any) -> bool:
    """Whether it is a tracer that stands for one."""
    return id(value) in current().floats


def origin_of(*values: Any) -> Origin | None:
    """None unless all are Python numbers."""
    session, found = current(), Origin.NONE
    for value in values:
        if id(value) in session.floats:
            found |= session.floats[id(value)].origin
        elif id(value) in session.integers:
            found |= Origin.INTEGER
        elif not isinstance(value, float | int | np.integer):
            return None
    return found


def with_all_digits(value: Any) -> Any:
    """The double of `value`, if it has one, or else itself."""
    known = current().floats.get(id(value))
    return value if known is None or known.double is None else known.double


def narrowed(double: Any, origin: Origin, *, is_weak: bool) -> Any:
    """The tracer that stands for a double."""
    value = in_double(jnp.positive, double, dtype=np.float32)
    return as_float(compat.weakly_typed(value) if is_weak else value, origin, double)


def computed(result: Any, operate: Callable[..., Any], *operands: Any) -> Any:
    """`result`, which JAX got from `operate(*operands)`; or, if need be, what Python would get."""
    origin = origin_of(*operands)
    if origin is None or not isinstance(result, jax.core.Tracer):
        return result
    gives_float = result.dtype.kind == "f"
    if not gives_float and not any(map(is_float, operands)):
        return result
    is_delicate = operate not in _BENIGN or Origin.RECURRENCE in origin
    # What comes of arguments alone is checked before each call, by `api.numbers`.
    if is_delicate and origin not in (Origin.NONE, Origin.ARGUMENT) and not jax.enable_x64.value:
        current().needs |= Need.ARGUMENTS if origin & Origin.ARGUMENT else Need.EXACTNESS
    if not origin.is_doubled:
        return as_float(result, origin) if gives_float else result
    exact = list(map(with_all_digits, operands))
    if gives_float:
        return narrowed(in_double(operate, *exact), origin, is_weak=result.weak_type)
    found = in_double(operate, *exact, dtype=result.dtype)
    return compat.weakly_typed(found) if result.weak_type else found
