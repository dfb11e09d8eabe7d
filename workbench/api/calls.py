"""Tracing a call whose arguments and results are pytrees with any leaves, not only arrays."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from workbench import compat
from workbench.frontend.jaxprs import capture
from workbench.frontend.primitives import strong
from workbench.frontend.python import with_control_flow
from workbench.ir.fingerprint import program_fingerprints
from workbench.runtime.tangents import is_real

_NUMBERS = (float, complex, np.generic)


@jax.tree_util.register_static
class Static:
    """A leaf that is part of a call's signature: `jit` sees a pytree with nothing in it."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key = _key_of(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and other._key == self._key

    def __hash__(self) -> int:
        return hash(self._key)


def _key_of(value: Any) -> Any:
    """An object that may have changed since the last call equals nothing."""
    if isinstance(value, _NUMBERS):
        return type(value), repr(value)
    by_identity = not any("__hash__" in vars(base) for base in type(value).__mro__[:-1])
    if by_identity and not (
        inspect.isroutine(value) or isinstance(value, type | partial) or _is_jax_function(value)
    ):
        return object()
    try:
        hash(value)
    except TypeError:
        return object()
    return type(value), value


def _is_jax_function(value: Any) -> bool:
    return callable(value) and type(value).__module__.partition(".")[0] in ("jax", "jaxlib")


def wrapped(tree: Any, *, numbers_too: bool = False) -> Any:
    """`tree` with each leaf that is no array made `Static`. So are floats, with `numbers_too`."""

    def wrap(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            return leaf
        numeric = (
            isinstance(leaf, (np.ndarray, *_NUMBERS)) and np.asarray(leaf).dtype.kind not in "OSUMm"
        )
        traced = numeric and not (numbers_too and isinstance(leaf, _NUMBERS))
        return leaf if traced or isinstance(leaf, jax.Ref | jax.ShapeDtypeStruct) else Static(leaf)

    return jax.tree.map(wrap, tree)


def unwrapped(tree: Any) -> Any:
    def is_static(node: Any) -> bool:
        return isinstance(node, Static)

    return jax.tree.map(lambda x: x.value if is_static(x) else x, tree, is_leaf=is_static)


def unbound(f: Any) -> Any:
    while isinstance(f, partial):
        f = f.func
    return f


def name_of(f: Any) -> str:
    name = getattr(f := unbound(f), "__name__", type(f).__name__)
    return name if name.isidentifier() else "f"


@dataclass(frozen=True)
class Traced:
    """A function at one signature, as a jaxpr of the `closure` and then the arguments' leaves."""

    jaxpr: Any
    closure: list[Any]
    names: list[str]
    #: For each input of the jaxpr, the positional argument that it is part of, if any.
    positions: list[int | None]
    results: Any

    def inputs(self, args: Any, kwargs: Any) -> list[Any]:
        return [*self.closure, *jax.tree.leaves((args, kwargs))]

    def active(self, positions: Collection[int]) -> list[bool]:
        """For each input, whether it is differentiated."""
        inputs = zip(self.positions, self.jaxpr.in_avals, strict=True)
        return [k in positions and is_real(x) for k, x in inputs]

    @cached_property
    def fingerprints(self) -> tuple[str, ...]:
        """The same for the same operations on the same shapes, in any process. Today's is first."""
        count = len(self.names)
        return program_fingerprints(capture("f", self.jaxpr, [None] * count, [False] * count).body)

    @property
    def fingerprint(self) -> str:
        return self.fingerprints[0]

    def outputs(self, flat: Sequence[Any]) -> Any:
        """The function's results, still wrapped, with the weak types that JAX gives them."""
        return jax.tree.unflatten(self.results, typed_like(self.jaxpr, flat))


def typed_like(jaxpr: Any, results: Sequence[Any]) -> list[Any]:
    """`results`, each weakly typed if that result of `jaxpr` is."""
    avals = [var.aval for var in compat.open_jaxpr(jaxpr)[0].outvars]
    return [
        compat.weakly_typed(x) if getattr(aval, "weak_type", False) else strong(x)
        for x, aval in zip(map(jax.numpy.asarray, results), avals, strict=True)
    ]


def trace(f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Traced:
    """`args` and `kwargs` are wrapped."""

    def jaxpr_of(function: Callable[..., Any]) -> Any:
        def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return wrapped(function(*unwrapped(args), **unwrapped(kwargs)))

        call.__name__ = call.__qualname__ = name_of(f)
        return jax.make_jaxpr(call, return_shape=True)(args, kwargs)

    closed, shapes = with_control_flow(jaxpr_of, f, unwrapped((args, kwargs)))
    jaxpr, closure = compat.split_tracers(closed)
    names, positions = ["closed_over"] * len(closure), [None] * len(closure)
    labelled: list[tuple[str, int | None, Any]] = [
        *zip(_argument_names(f, len(args)), range(len(args)), args, strict=True),
        *((key, None, kwargs[key]) for key in sorted(kwargs)),
    ]
    leaves = [
        ("_".join([name, *(jax.tree_util.keystr((key,), simple=True) for key in path)]), position)
        for name, position, tree in labelled
        for path, _ in jax.tree.leaves_with_path(tree)
    ]
    return Traced(
        jaxpr,
        closure,
        [*names, *(name for name, _ in leaves)],
        [*positions, *(k for _, k in leaves)],
        jax.tree.structure(shapes),
    )


def _argument_names(f: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = inspect.signature(f).parameters.values()
    except (TypeError, ValueError):
        return [f"arg{k}" for k in range(count)]
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[k] if k < len(names) else f"arg{k}" for k in range(count)]
