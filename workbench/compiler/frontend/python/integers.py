"""Tracers that stand for Python's integers, which neither overflow nor add up as booleans do.

Each has a bound on its size. A result that might not fit a machine integer is computed in floating
point instead, where it is right to rounding.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from workbench import compat
from workbench.compiler.frontend.python import ranges
from workbench.compiler.frontend.python.checks import fails_if
from workbench.compiler.frontend.python.floats import Origin, computed, origin_of
from workbench.compiler.frontend.python.session import Need, current, refusal

#: A counter of no known bound stays an integer if it takes steps up to this size.
_LARGEST_STEP = 1024
#: With steps up to this size, it would take some hundred million of them to overflow.
_SAFE_STEP = 16
#: A larger integer is never traced as an argument. This one is still exact as a float.
LARGEST_ARGUMENT = 2**24
_ADVICE = "Turn on jax_enable_x64, round with jnp.floor, or use a JAX array of a fixed integer type"


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def bound_of(value: Any) -> float | None:
    """How large a Python integer can be, or None for anything else."""
    if isinstance(value, int | np.integer | np.bool_):
        return abs(int(value))
    known = current().integers.get(id(value)) if is_traced(value) else None
    return known and known[1]


def is_natural(value: Any) -> bool:
    return id(value) in current().naturals if is_traced(value) else bool(value >= 0)


def as_integer(value: Any, bound: float = math.inf, *, natural: bool = False) -> Any:
    """Note that a tracer stands for a Python integer or bool."""
    if is_traced(value):
        current().integers[id(value)] = value, 1 if value.dtype == bool else bound
        current().naturals.update([id(value)] if natural else [])
    return value


def is_static(value: Any) -> bool:
    return id(value) in current().statics if is_traced(value) else not isinstance(value, jax.Array)


def as_static(value: Any, *sources: Any) -> Any:
    """Note that Python would have known a tracer's value, if it would those of its `sources`."""
    if is_traced(value) and all(map(is_static, sources)):
        current().statics[id(value)] = value
    return value


def weak(value: Any, kind: type) -> Any:
    """`value` as JAX holds a Python number of this kind."""
    dtype = jnp.result_type(kind)
    if not is_traced(value):
        return kind(value)
    is_so = value.dtype == dtype and value.weak_type
    return value if is_so else compat.weakly_typed(value.astype(dtype))


def as_index(value: Any) -> Any:
    """An integer that was made a float is an integer again where only one will do."""
    if is_traced(value) and current().has_promoted and _is_python_float(value):
        return as_integer(weak(value, int))
    return value


def _is_python_float(value: Any) -> bool:
    return bool(value.weak_type and not value.shape and jnp.issubdtype(value.dtype, jnp.floating))


def _largest() -> int:
    return int(jnp.iinfo(jnp.result_type(int)).max)


def _result_bound(name: str, a: float, b: float, exponent: Any) -> float | None:
    """None if the result may overflow, or be no integer."""
    if name in ("Add", "Sub"):
        return a + b if a + b <= _largest() or min(a, b) <= _LARGEST_STEP else None
    if name == "Mult":
        return max(a, b) if min(a, b) <= 1 else a * b if a * b <= _largest() else None
    if name == "Pow":
        fits = not is_traced(exponent) and 0 <= exponent < 64 and a <= _largest() ** (1 / max(b, 1))
        return a**b if fits else None
    return {"Div": None, "Mod": b, "FloorDiv": a}.get(name, 2 * max(a, b))


def arithmetic(name: str, operate: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """A binary operator, named as in `ast`, where at least one operand is traced."""
    left, right = ranges.range_of(a), ranges.range_of(b)
    may_be_zero = is_traced(b) and right.is_pythons and right.low <= 0 <= right.high
    is_division = name in ("Div", "FloorDiv", "Mod") and (left.is_pythons or left.may_be_pythons)
    result = as_static(computed(_arithmetic(name, operate, a, b), operate, a, b), a, b)
    if is_division and may_be_zero:
        error = ZeroDivisionError("division by zero")
        result = fails_if(current().checks and b == 0, error, result)
    if is_traced(result) and result.dtype.kind == "i" and not result.shape:
        ranges.within(result, ranges.of_operator(name, left, right))
    if is_traced(result) and is_static(result) and bound_of(result) is None:
        is_promoted = name != "Div" and None not in (bound_of(a), bound_of(b))
        current().roundings += is_promoted or result.dtype != np.float64
    return result


def _arithmetic(name: str, operate: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    bounds = bound_of(a), bound_of(b)
    if bounds[0] is None or bounds[1] is None:
        return _with_promoted(name, operate, a, b)
    if name.startswith("Bit") and all(jnp.result_type(x).kind == "b" for x in (a, b)):
        return as_integer(operate(a, b))
    if name == "LShift":
        power = arithmetic("Pow", pow, 2, b) if is_traced(b) else 2**b
        return arithmetic("Mult", lambda x, y: x * y, a, power)
    fits = all(bound <= _largest() or bound == math.inf for bound in bounds)  # type: ignore[operator]
    bound = _result_bound(name, bounds[0], bounds[1], b) if fits else None
    if bound is not None:
        natural = name != "Sub" and is_natural(a) and is_natural(b)
        result = operate(weak(a, int), weak(b, int))
        if name in ("Add", "Sub") and bound > _largest() and min(bounds[0], bounds[1]) > _SAFE_STEP:
            error = OverflowError(f"an integer has grown too large. {_ADVICE}")
            is_near = current().checks and abs(result) > _largest() - 2 * _LARGEST_STEP
            result = fails_if(is_near, error, result)
        return as_integer(result, bound, natural=natural)
    current().has_promoted |= name != "Div"
    keeps_exponent = name == "Pow" and not is_traced(b)
    return _with_promoted(name, operate, weak(a, float), b if keeps_exponent else weak(b, float))


def _with_promoted(name: str, operate: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    session, on_bits = current(), name.startswith(("Bit", "LShift", "RShift"))
    is_promoted = is_traced(a) and session.has_promoted and _is_python_float(a)
    if is_promoted and (on_bits or name == "Mod") and bound_of(b) is not None:
        if session.is_trial and is_static(a):
            raise refusal("the last digits of a large integer are needed")
        is_exact = abs(a) < 2.0 ** (jnp.finfo(a.dtype).nmant + 1)
        error = OverflowError(f"an integer has grown too large to keep its last digits. {_ADVICE}")
        a = fails_if(~is_exact, error, a, is_always_checked=True)
    return operate(as_index(a), as_index(b)) if on_bits else operate(a, b)


def whole(rounding: Callable[[Any], Any], x: Any) -> Any:
    """The Python integer that a traced scalar rounds to."""
    bound, session = bound_of(x), current()
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return as_integer(weak(x.reshape(()), int), math.inf if bound is None else bound)
    if origin_of(x) is not Origin.ARGUMENT:
        session.needs |= Need.EXACTNESS
        if session.is_exact:
            fits = abs(x.reshape(())) < float(_largest())
            error = OverflowError(f"an integer is made of NaN or of too large a float. {_ADVICE}")
            x = fails_if(~fits, error, x)
    rounded = as_integer(computed(weak(rounding(x).reshape(()), int), rounding, x))
    return ranges.within(rounded, ranges.ANY._replace(is_pythons=True))


def comparison(operate: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """Its result is a Python bool if both operands stand for Python numbers."""
    if any(isinstance(x, int) and abs(x) > _largest() for x in (a, b)):
        a, b = (float(x) if isinstance(x, int) else x for x in (a, b))
    result = as_static(computed(operate(a, b), operate, a, b), a, b)
    numbers = (not is_traced(x) or bound_of(x) is not None or x.weak_type for x in (a, b))
    return as_integer(result) if is_traced(result) and not result.shape and all(numbers) else result
