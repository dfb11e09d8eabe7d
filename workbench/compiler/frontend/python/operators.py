"""Python's operators, by their names in `ast`. They differ from JAX's only on traced integers."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from workbench.compiler.frontend.python.branches import both, either, negation
from workbench.compiler.frontend.python.floats import Origin, computed, origin_of
from workbench.compiler.frontend.python.integers import (
    arithmetic,
    as_integer,
    as_static,
    bound_of,
    comparison,
    is_traced,
    weak,
)
from workbench.compiler.frontend.python.session import NeedsValue, current, here, refusal

_BINARY = {
    "Add": "add",
    "Sub": "sub",
    "Mult": "mul",
    "MatMult": "matmul",
    "Div": "truediv",
    "FloorDiv": "floordiv",
    "Mod": "mod",
    "Pow": "pow",
    "LShift": "lshift",
    "RShift": "rshift",
    "BitAnd": "and",
    "BitOr": "or",
    "BitXor": "xor",
}
_PLAIN = {name: getattr(operator, f"__{stem}__") for name, stem in _BINARY.items()}
_IN_PLACE = {name: getattr(operator, f"__i{stem}__") for name, stem in _BINARY.items()}
_UNARY: dict[str, Any] = {"USub": operator.neg, "UAdd": operator.pos, "Invert": operator.invert}
_ORDER = {
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
}


def formatted(value: Any) -> Any:
    """A value on its way into a string. Its text must not be that of a tracer made here."""
    values = value if isinstance(value, tuple) else (value,)
    if current().is_trial and any(map(is_traced, values)):
        raise refusal("a traced value is turned into text")
    origins = (origin_of(x) or Origin.NONE for x in values)
    asked = Origin.ARGUMENT | (Origin.INTEGER if current().has_integer_arguments else Origin.NONE)
    if any(origin & asked for origin in origins):
        raise NeedsValue("a number among the arguments is turned into text", here())
    return value


def binary(name: str, a: Any, b: Any) -> Any:
    if isinstance(a, str):
        return _PLAIN[name](a, formatted(b))
    if is_traced(a) or is_traced(b):
        return arithmetic(name, _PLAIN[name], a, b)
    return _PLAIN[name](a, b)


def in_place(name: str, a: Any, b: Any) -> Any:
    if is_traced(a) and id(a) in current().numpy_arrays:
        raise refusal(
            "a traced test chose this NumPy array, and it is changed in place. Write x = x + y"
        )
    is_number = is_traced(a) or isinstance(a, int | float | np.generic | str)
    return binary(name, a, b) if is_number else _IN_PLACE[name](a, b)


def unary(name: str, a: Any) -> Any:
    if name == "Not":
        return negation(a)
    bound = bound_of(a) if is_traced(a) else None
    result = _UNARY[name](a) if bound is None else as_integer(_UNARY[name](weak(a, int)), bound + 1)
    return as_static(computed(result, _UNARY[name], a), a)


def compare(names: Sequence[str], a: Any, b: Any, *rest: Callable[[], Any]) -> Any:
    """A chain of comparisons. Its later operands are evaluated only if they are needed."""
    first = _compared(names[0], a, b)
    if not rest:
        return first
    return both(first, lambda: compare(names[1:], b, rest[0](), *rest[1:]), rest)


def _compared(name: str, a: Any, b: Any) -> Any:
    if name in ("NotIn", "IsNot"):
        return negation(_compared(name.replace("Not", ""), a, b))
    if name == "In":
        return _is_among(a, b)
    if name == "Is":
        flags = all(bound_of(x) == 1 and x.dtype == bool for x in (a, b) if is_traced(x))
        is_flag_test = flags and any(map(is_traced, (a, b))) and bool in (type(a), type(b))
        return as_integer(a == b) if is_flag_test else _is_same(a, b)
    if is_traced(a) or is_traced(b):
        return comparison(_ORDER[name], a, b)
    return _ORDER[name](a, b)


def _is_same(a: Any, b: Any) -> bool:
    """Two tracers, or a copy and its like, may stand for one and the same object."""
    is_array = [isinstance(x, jax.Array | np.ndarray | np.generic | float | int) for x in (a, b)]
    may_be = any(map(is_traced, (a, b))) and all(is_array) and np.shape(a) == np.shape(b)
    may_be &= bool not in (type(a), type(b))
    is_copy = type(a) is type(b) and not current().joined.keys().isdisjoint((id(a), id(b)))
    if a is not b and (may_be or is_copy):
        raise NeedsValue(
            "`is` cannot tell which object a traced value stands for. Keep the test that chose it "
            "in a variable, and ask that",
            here(),
        )
    return a is b


def _is_among(item: Any, container: Any) -> Any:
    if not is_traced(item) or not isinstance(container, list | tuple | set | frozenset | range):
        return item in container
    found: Any = False
    for other in container:
        found = either(found, partial(_compared, "Eq", item, other))
    return as_integer(found)
