"""A function traced at one signature, with all that was found out about it on the way."""

import inspect
import re
import zlib
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax import lax

from workbench import compat
from workbench.api.calls import Number, is_numeric, is_wrapper, name_of, unwrapped, wrapped
from workbench.api.guards import state
from workbench.api.guards.checks import Guards
from workbench.api.guards.reads import code_in
from workbench.api.numbers import Arithmetic
from workbench.api.statics import Static
from workbench.compiler.frontend.data_names import name_data
from workbench.compiler.frontend.iterations import python_loops
from workbench.compiler.frontend.jaxprs import capture, capture_identity
from workbench.compiler.frontend.primitives import strong
from workbench.compiler.frontend.python import as_argument, with_control_flow
from workbench.compiler.frontend.python.session import NeedsValue, current
from workbench.compiler.ir.fingerprint import program_fingerprints
from workbench.compiler.ir.nodes import Region
from workbench.compiler.ir.sites import outline_digest
from workbench.compiler.pipeline.compilation import Compilation
from workbench.formats.sites import has_former_loops, take_subjects
from workbench.runtime import late
from workbench.runtime.tangents import is_real

_NEEDS_VALUES = (NeedsValue, jax.errors.JAXTypeError, jax.errors.JAXIndexError)


@dataclass(frozen=True)
class Traced:
    """A function at one signature, as a jaxpr of the `closure` and then the arguments' leaves."""

    jaxpr: Any
    closure: list[Any]
    names: list[str]
    #: For each input of the jaxpr, the positional argument that it is part of, if any.
    positions: list[int | None]
    results: Any
    arithmetic: Arithmetic
    #: The jaxpr before Python's numbers were made exact in it, whose sites stored configs name.
    outline: Any
    #: Gives the jaxpr that identifies the program, whatever the values of its floats.
    identifying: Callable[[], Any]
    #: None in a trace that outlives the function and its data.
    function: Callable[..., Any] | None
    #: While these hold, the function would give the same jaxpr again.
    guards: Guards
    #: It checks at run time for something that Python would raise at.
    may_raise: bool

    def inputs(self, args: Any, kwargs: Any) -> list[Any]:
        return [*self.closure, *jax.tree.leaves((args, kwargs))]

    def simplify(self, compilation: Compilation, active: Sequence[bool], *, alone: bool) -> None:
        def annotate(captured: Region) -> None:
            # The tuner asks for every site, since its store may be from the first release.
            is_asked = compilation.every_site or has_former_loops(compilation.config.decisions)
            if is_asked and self.outline is not self.jaxpr:
                take_subjects(captured, capture("", self.outline, self.names, active).body)
            if self.function is not None and compilation.context.listener.is_recording:
                name_data(captured, self.function)
            if compilation.context.listener.is_recording:
                compilation.record.python_loops = python_loops(self.jaxpr)

        compilation.capture(self.jaxpr, self.names, active, alone=alone, annotate=annotate)
        compilation.simplify(compilation.pipeline.value)

    @cached_property
    def has_control_flow(self) -> bool:
        names = {eqn.primitive.name for eqn in compat.equations_in(self.jaxpr)}
        return not names.isdisjoint(("cond", "scan", "while"))

    def checked(self, inputs: Sequence[Any], tree: Any) -> Any:
        """`tree`, for whose sake `checkify` checks the function at `inputs`, and `tree` for NaN."""
        if not (self.has_control_flow and compat.can_run_twice(self.jaxpr)):
            return tree
        one = compat.checked_one(late.as_it_is(self.jaxpr), *inputs)

        def times_one(x: Any) -> Any:
            is_traced = isinstance(x, jax.core.Tracer) and is_real(x)
            return lax.mul(x, lax.full_like(x, one, shape=())) if is_traced else x

        return jax.tree.map(times_one, tree)

    def active(self, positions: Collection[int]) -> list[bool]:
        """For each input, whether it is differentiated."""
        inputs = zip(self.positions, self.jaxpr.in_avals, strict=True)
        return [k in positions and is_real(x) for k, x in inputs]

    @cached_property
    def fingerprints(self) -> tuple[str, ...]:
        """The same for the same operations on the same shapes, in any process. Today's is first."""
        return program_fingerprints(self._identity)

    @cached_property
    def outline_digest(self) -> str:
        """The same for the same arithmetic at any size."""
        return outline_digest(self._identity)

    @cached_property
    def _identity(self) -> Region:
        return capture_identity(self.identifying())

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


def trace(
    f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], varied: Collection[int]
) -> Traced:
    """`args` and `kwargs` are wrapped. The arguments at the positions `varied` are JAX's copies."""
    labelled: list[tuple[str, int | None, Any]] = [
        *zip(_argument_names(f, len(args)), range(len(args)), args, strict=True),
        *((key, None, kwargs[key]) for key in sorted(kwargs)),
    ]

    computing: Callable[[], AbstractContextManager[Any]] = nullcontext
    code, errors = code_in((args, kwargs)), dict[str, Exception]()

    def jaxpr_of(function: Callable[..., Any], arguments: Any) -> Any:
        def call(args: Any, kwargs: Any) -> Any:
            for number in filter(_is_number, jax.tree.leaves((args, kwargs), is_leaf=_is_number)):
                as_argument(number.value, number.kind)
            args, kwargs = unwrapped((args, kwargs))
            own = {name: args[k] for name, k, _ in labelled if k is not None and k not in varied}
            with state.watching_arguments(own | kwargs), state.watching_handlers(), computing():
                results = wrapped(function(*args, **kwargs))
            errors.update(current().errors)
            return results

        call.__name__ = call.__qualname__ = name_of(f)
        # The conversion keeps each block's tracers on purpose, and the watcher finds real leaks.
        watching = state.watching_objects(f, unwrapped(arguments))
        with watching, compat.classic_primitives(), jax.check_tracer_leaks(False):
            return jax.make_jaxpr(call, return_shape=True)(*arguments)

    def traces(arguments: Any = (args, kwargs)) -> Any:
        given = unwrapped(arguments)
        run = partial(with_control_flow, partial(jaxpr_of, arguments=arguments), f, given)
        held = [x.value for x in jax.tree.leaves(arguments, is_leaf=_is_static) if _is_static(x)]
        return state.without_state(run, lambda found: contents_of(found[0][0]), f, *held, *code)

    try:
        (closed, shapes), (first, _) = traces()
    except _NEEDS_VALUES as error:
        # The data may decide a shape, as in `y[y > 0]`. Then their work is done while tracing.
        computing, again = jax.ensure_compile_time_eval, None
        with suppress(Exception):
            again = None if isinstance(error, state.KeepsState) else traces()
        if again is None:
            raise
        (closed, shapes), (first, _) = again
    guards = Guards.on(f, *code)
    jaxpr, closure = compat.split_tracers(compat.with_current_values(closed, guards.arrays))
    outline = jaxpr if first is closed else compat.split_tracers(first)[0]

    def identifying() -> Any:
        with suppress(Exception):
            floats = jax.tree.map(_unmarked, (args, kwargs), is_leaf=is_wrapper)
            return compat.split_tracers(traces(floats)[1][0])[0]
        return outline

    # That closure holds the arguments' tracers, which JAX's leak checker would report.
    has_floats = any(map(_is_static_float, jax.tree.leaves((args, kwargs), is_leaf=is_wrapper)))

    leaves = [("closed_over", None, x) for x in closure] + [
        (_leaf_name(name, path), k, leaf)
        for name, k, tree in labelled
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=_is_number)
    ]
    kinds = {k: leaf.kind for k, (_, _, leaf) in enumerate(leaves) if _is_number(leaf)}
    return Traced(
        jaxpr,
        closure,
        [name for name, _, _ in leaves],
        [position for _, position, _ in leaves],
        jax.tree.structure(shapes),
        Arithmetic.of(jaxpr, kinds, [k for k, x in enumerate(leaves) if x[1] in varied]),
        outline,
        identifying if has_floats else lambda: outline,
        f,
        guards,
        bool(errors),
    )


def contents_of(closed: Any) -> list[Any]:
    """All that a jaxpr computes, with the values of its constants."""
    arrays = (x for x in compat.open_jaxpr(closed)[1] if not isinstance(x, jax.core.Tracer))
    with compat.outside_any_trace():
        plain = [jax.random.key_data(x) if _is_key(x) else x for x in arrays]
    digests = (zlib.crc32(np.asarray(x).tobytes()) for x in plain if not isinstance(x, jax.Ref))
    return [re.sub("0x[0-9a-f]+", "", str(closed)), *digests]


def _is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and jax.numpy.issubdtype(x.dtype, jax.dtypes.prng_key)


def _is_static(node: Any) -> bool:
    return isinstance(node, Static)


def _leaf_name(argument: str, path: Sequence[Any]) -> str:
    keys = (jax.tree_util.keystr((key,), simple=True) for key in path)
    return "_".join([argument, *filter(None, keys)])


def _is_number(node: Any) -> bool:
    return isinstance(node, Number)


def traced_numbers(tree: Any) -> list[Any]:
    return [x.value for x in jax.tree.leaves(tree, is_leaf=_is_number) if _is_number(x)]


def _is_static_float(node: Any) -> bool:
    return isinstance(node, Static) and is_numeric(node.value)


def _unmarked(node: Any) -> Any:
    """A float as an array like any other."""
    return node.value if _is_number(node) or _is_static_float(node) else node


def _argument_names(f: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = inspect.signature(f).parameters.values()
    except (TypeError, ValueError):
        return [f"arg{k}" for k in range(count)]
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[k] if k < len(names) else f"arg{k}" for k in range(count)]
