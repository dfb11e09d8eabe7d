"""Recognising a jaxpr that has been traced again, and taking its constants as inputs."""

import os
from collections.abc import Collection, Hashable, Iterable
from itertools import count
from typing import Any

import jax
import numpy as np
from jax.dtypes import canonicalize_dtype
from jax.extend import core

from workbench.compat.jaxprs import defined_at, library_function, open_jaxpr, with_equations
from workbench.compat.private import private

#: A larger array inside a jaxpr is known by its identity, and not by its bytes.
_LARGEST_COMPARED = 4096
#: The derivative rules in these are functions of their operands alone.
_PURE_RULES = tuple(
    os.path.join(os.path.dirname(jax.__file__), "_src", *parts)
    for parts in (("scipy", ""), ("nn", ""), ("numpy", ""), ("lax", "other.py"))
)


def trace_settings() -> Hashable | None:
    """All the settings that JAX keeps traces apart by, or None if this release does not say."""
    settings: Hashable | None = private("jax._src.config.trace_context", lambda: None)()
    return settings


class _Same:
    """Equal only for the very same object."""

    def __init__(self, thing: Any) -> None:
        self._thing = thing

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._thing is self._thing

    def __hash__(self) -> int:
        return id(self._thing)


class Structure:
    """Makes keys that are equal only for code with the same values and derivatives."""

    def __init__(self) -> None:
        #: A key has a large array, or a function of the user's that may close over one. A jitted
        #: function's own do not count, since JAX's cache keeps those alive in any case.
        self.may_hold_data = False
        self._depth_in_jit = 0

    def without_constants(self, closed: Any) -> Hashable:
        """That of a jaxpr, with only the types of its `constants_of`."""
        return self._jaxpr(open_jaxpr(closed)[0], has_floats=False)

    def of(self, x: Any) -> Hashable:
        """That of a jaxpr, or of an equation's parameter."""
        if x is None or type(x) in (int, bool, str):
            return type(x).__name__, x
        if isinstance(x, tuple | list):
            return type(x), *map(self.of, x)
        if isinstance(x, dict):
            return self._parameters(x)
        if isinstance((opened := open_jaxpr(x))[0], core.Jaxpr):
            return self._jaxpr(opened[0], has_floats=True), *map(self._array, opened[1])
        if isinstance(x, float | complex | np.generic | np.ndarray | jax.Array):
            return self._array(x)
        is_code = hasattr(x, "call_wrapped") or (callable(x) and not _is_jax_value(x))
        if not is_code and _is_hashable(x):
            return type(x), x
        self.may_hold_data |= not self._depth_in_jit
        return _Same(x)

    def _parameters(self, params: dict[Any, Any]) -> Hashable:
        if "jvp_jaxpr_fun" in params and _has_pure_rule(params):
            params = params | {"jvp_jaxpr_fun": defined_at(params["jvp_jaxpr_fun"])}
        return tuple((name, self.of(x)) for name, x in params.items())

    def _array(self, x: Any) -> Hashable:
        if is_readable(x) and np.size(x) <= _LARGEST_COMPARED:
            array = np.asarray(x)
            return array.dtype, array.shape, array.tobytes()
        self.may_hold_data = True
        return _Same(x)

    def _jaxpr(self, jaxpr: core.Jaxpr, *, has_floats: bool) -> Hashable:
        numbers: dict[Any, int] = {}

        def atom(x: Any, has_floats: bool = True) -> Hashable:
            if isinstance(x, core.Literal):
                return x.aval, self._array(x.val) if has_floats or not _is_float(x) else None
            return numbers[x] if x in numbers else (numbers.setdefault(x, len(numbers)), x.aval)

        found: list[Hashable] = [tuple(map(atom, jaxpr.constvars)), tuple(map(atom, jaxpr.invars))]
        for eqn in jaxpr.eqns:
            self._depth_in_jit += (is_jit := eqn.primitive.name == "jit")
            params = self._parameters(eqn.params)
            self._depth_in_jit -= is_jit
            operands = tuple(atom(x, has_floats) for x in eqn.invars)
            found.append((eqn.primitive, eqn.ctx, params, operands, *map(atom, eqn.outvars)))
        return *found, tuple(map(atom, jaxpr.outvars))


def is_readable(x: Any) -> bool:
    """Whether NumPy can have its numbers, which stay as they are."""
    is_key = isinstance(x, jax.Array) and jax.numpy.issubdtype(x.dtype, jax.dtypes.extended)
    return not (is_key or isinstance(x, jax.core.Tracer | jax.Ref))


def _is_jax_value(x: Any) -> bool:
    """A type, or an object of JAX's that defines when it is equal to another."""
    is_own = type(x).__module__.startswith("jax.") and "__eq__" in _defined_by(x)
    return is_own or isinstance(x, type)


def _defined_by(x: Any) -> set[str]:
    return {name for kind in type(x).__mro__[:-1] for name in vars(kind)}


def _is_hashable(x: Any) -> bool:
    try:
        hash(x)
    except TypeError:
        return False
    return True


def _has_pure_rule(params: dict[str, Any]) -> bool:
    parts = open_jaxpr(params["call_jaxpr"])[0], params["jvp_jaxpr_fun"]
    is_pure = all(defined_at(x)[1].startswith(_PURE_RULES) for x in parts)
    return is_pure or library_function(params) is not None


def _dtype_of(atom: Any) -> Any:
    return atom.aval.dtype


def _is_float(atom: Any) -> bool:
    return isinstance(atom, core.Literal) and getattr(_dtype_of(atom), "kind", "") == "f"


def constants_of(closed: Any) -> list[tuple[Any, Any]]:
    """The type and value of each constant of a jaxpr, and of each float among its own operands."""
    jaxpr, consts = open_jaxpr(closed)
    floats: list[Any] = [x for eqn in jaxpr.eqns for x in eqn.invars if _is_float(x)]
    arrays = zip((x.aval for x in jaxpr.constvars), consts, strict=True)
    return [*arrays, *((x.aval, x.val) for x in floats)]


def taking_constants(closed: Any, chosen: Collection[int]) -> Any:
    """A jaxpr that first takes, in their order, those of its `constants_of` at these positions."""
    if not chosen:
        return closed
    (jaxpr, consts), constants = open_jaxpr(closed), constants_of(closed)

    def run(given: list[Any], args: list[Any]) -> Any:
        values, positions = dict(zip(sorted(chosen), given, strict=True)), count(len(consts))

        def operand(x: Any) -> Any:
            is_given = _is_float(x) and (k := next(positions)) in values
            return core.Literal(values[k], x.aval) if is_given else x

        changed = with_equations(jaxpr, lambda e: e.replace(invars=list(map(operand, e.invars))))
        own = [values.get(k, x) for k, x in enumerate(consts)]
        return jax.core.eval_jaxpr(changed, own, *args)

    types = [constants[k][0] for k in sorted(chosen)]
    return jax.make_jaxpr(run)(types, [x.aval for x in jaxpr.invars])


def with_current_values(closed: Any, arrays: Iterable[Any]) -> Any:
    """A jaxpr whose constants have what these NumPy arrays hold now.

    JAX narrows a 64-bit array once, and reuses that copy for as long as any jaxpr has it.
    """
    narrowed = private("jax._src.dtypes.canonicalize_value", np.asarray)
    wide = (x for x in arrays if x.dtype.kind in "iufc" and canonicalize_dtype(x.dtype) != x.dtype)
    copies = {id(copy := narrowed(x)): (copy, x) for x in wide}
    with np.errstate(over="ignore"):
        own = ((k, x, copies.get(id(x))) for k, (_, x) in enumerate(constants_of(closed)))
        now = {k: (np.asarray(x), pair[1].astype(x.dtype)) for k, x, pair in own if pair}
    fresh = {k: new for k, (old, new) in now.items() if not np.array_equal(old, new, True)}
    if not fresh:
        return closed
    run = core.jaxpr_as_fun(taking_constants(closed, fresh))
    return jax.make_jaxpr(lambda *args: run(*fresh.values(), *args))(*closed.in_avals)
