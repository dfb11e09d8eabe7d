"""Tracing a bound function with only the types of its data, so that other data need no trace."""

import dis
from collections import Counter
from collections.abc import Callable, Collection, Hashable
from dataclasses import replace
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

import jax
import numpy as np

from workbench import compat
from workbench.api.calls import is_numeric
from workbench.api.data import WithData
from workbench.api.guards.checks import Guards
from workbench.api.guards.lifting import DEFERRED
from workbench.api.guards.reads import Reads
from workbench.api.statics import Static
from workbench.api.traced import Traced, trace
from workbench.compiler.frontend.python.source import codes_in
from workbench.compiler.frontend.python.tracing import as_users

_ATOMS = (type(None), bool, int, float, complex, str, np.generic, FunctionType)
#: A longer list is likely to be the rows themselves.
_MOST_ITEMS = 256
_FEWEST_ROWS = 5
_MOVES = frozenset(
    """broadcast_in_dim concatenate convert_element_type copy dynamic_slice jit reshape rev slice
    split squeeze stack transpose unstack""".split()
)
#: These are as accurate on data that JAX has narrowed as on NumPy's own; and these, if it has not.
_SCALING = frozenset(
    [*((x, "f") for x in ("abs", "div", "mul", "neg")), *((x, "b") for x in ("and", "not", "or"))]
)
_ARITHMETIC = frozenset(
    "abs add div eq ge gt integer_pow le lt mul ne neg reduce_max reduce_min reduce_sum sub".split()
)
#: With these, code can tell a tracer from an array.
_INSPECTING = frozenset(
    "__class__ getattr hasattr is_concrete isinstance issubclass suppress type".split()
)


class _NotPlain(Exception):
    """The data hold more than arrays, numbers and functions, in dicts, lists and tuples."""


def _mapped(change: Callable[[Any], Any], x: Any) -> Any:
    """With each array changed. Unlike `jax.tree.map`, it keeps the order of a dict."""
    if type(x) is np.ndarray or isinstance(x, jax.Array):
        if not (is_numeric(x) or (isinstance(x, jax.Array) and compat.is_readable(x))):
            raise _NotPlain
        return change(x)
    if isinstance(x, _ATOMS):
        return x
    if not isinstance(x, dict | list | tuple) or len(x) > _MOST_ITEMS:
        raise _NotPlain
    if type(x) is dict:
        return {key: _mapped(change, own) for key, own in x.items()}
    items = [_mapped(change, own) for own in x]
    if type(x) in (list, tuple):
        return type(x)(items)
    if (make := getattr(x, "_make", None)) is None:
        raise _NotPlain
    return make(items)


def _frozen(x: Any) -> Hashable:
    if isinstance(x, dict | list | tuple):
        return type(x), *map(_frozen, x.items() if isinstance(x, dict) else x)
    return x if x is None or isinstance(x, jax.core.ShapedArray) else Static(x)


class Data:
    """The `arrays` that are bound to a function, and a `key` for the function and all the rest.

    The key is None if the data are of a kind that cannot be traced.
    """

    def __init__(self, f: WithData) -> None:
        self._f, self.arrays = f, list[Any]()
        self.key: Hashable | None = None
        try:
            types = _mapped(lambda x: self.arrays.append(x) or jax.typeof(x), f.keywords)  # type: ignore[func-returns-value]
            own = tuple((isinstance(x, np.ndarray), x.dtype) for x in self.arrays)
            hash(key := (f.func, _frozen(types), own))
        except (_NotPlain, TypeError):
            return
        # Another object may equal one that has other attributes.
        self.key = id(getattr(f.func, "__self__", f.func)), key

    @property
    def lengths(self) -> set[int]:
        """Those of its arrays and tables, which what is computed from them is likely to share."""
        shapes = (getattr(x, "shape", None) for x in jax.tree.leaves(self._f.keywords))
        return {x[0] for x in shapes if isinstance(x, tuple) and x and x[0] >= _FEWEST_ROWS}

    @property
    def has_numpy(self) -> bool:
        return any(isinstance(x, np.ndarray) for x in self.arrays)

    def traced(
        self, args: Any, kwargs: Any, varied: Collection[int]
    ) -> tuple[Traced, list[int]] | None:
        """The trace, and which of the `arrays` its closure is. None if it needs their values."""
        found: list[tuple[Traced, list[int]]] = []

        def run(arrays: list[Any], args: Any, kwargs: Any) -> None:
            rest, positions = iter(arrays), {id(x): k for k, x in enumerate(arrays)}
            f = WithData(self._f.func, **_mapped(lambda _: next(rest), self._f.keywords))
            traced = trace(f, args, kwargs, varied)
            picks = [positions[id(x)] for x in traced.closure]
            guards = Guards(traced.guards.by_key, (f.func, *traced.guards.roots[1:]))
            found.append((without_tracers(traced, guards), picks))

        try:
            if _may_notice_tracers(self._f):
                return None
            jax.eval_shape(run, self.arrays, args, kwargs)
        except Exception:
            return None
        return found.pop()

    def is_faithful(self, abstract: Traced, concrete: Traced) -> bool:
        """Whether JAX would do just as well all that NumPy did with the data in the `concrete`."""
        (ours, types), (theirs, known) = _work(abstract.jaxpr), _work(concrete.jaxpr)
        if theirs - ours or types - known or abstract.results != concrete.results:
            return False
        if [*abstract.jaxpr.out_avals] != [*concrete.jaxpr.out_avals]:
            return False
        dtypes = {x.dtype.char for x in self.arrays if isinstance(x, np.ndarray)}
        is_wide = jax.enable_x64.value and dtypes <= {*"?lqd"}
        return all(x in _SCALING or (is_wide and x[0] in _ARITHMETIC) for x in ours - theirs)


def _may_notice_tracers(f: WithData) -> bool:
    """Whether the user's code may do something else for them, or read them after the trace."""
    with as_users(f):
        reads = Reads(f)
    names = reads.usage.attributes | reads.usage.globals
    codes = (code for x in reads.functions for code in codes_in(x.thing.__code__))
    return not names.isdisjoint(DEFERRED | _INSPECTING) or any(map(_catches_or_matches, codes))


def _catches_or_matches(code: CodeType) -> bool:
    steps = pairwise(x.opname for x in dis.get_instructions(code))
    return any(
        x in ("CHECK_EXC_MATCH", "MATCH_CLASS") or (x, y) == ("PUSH_EXC_INFO", "POP_TOP")
        for x, y in steps
    )


def without_tracers(traced: Traced, guards: Guards) -> Traced:
    closure = [None] * len(traced.closure)
    return replace(traced, closure=closure, identifying=lambda: None, function=None, guards=guards)


def _work(jaxpr: Any) -> tuple[Counter[tuple[str, str]], set[Any]]:
    """How often it applies each primitive to each kind of number; and the floats that it makes."""
    counts, floats = Counter[tuple[str, str]](), set[Any]()
    for eqn in compat.equations_in(jaxpr):
        given, made = (
            [getattr(x.aval, "dtype", None) for x in own[:1]] for own in (eqn.invars, eqn.outvars)
        )
        kinds = "".join(getattr(x, "kind", "") for x in (*given, *made))
        name = eqn.primitive.name
        if name not in _MOVES or (name == "convert_element_type" and kinds in ("fi", "fu", "fb")):
            counts[name, kinds[-1:]] += 1
        floats.update(x for x in made if getattr(x, "kind", "") == "f")
    return counts, floats
