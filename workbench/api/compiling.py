"""A call that `jit` is tracing, compiled: its gradient, or the function with a derivative rule."""

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from workbench import compat
from workbench.api import carrying
from workbench.api.calls import Argnums, Function, name_of, unwrapped, wrapped
from workbench.api.staging import CoarseningWarning, Untraceable, fall_back
from workbench.api.traced import Traced, trace, typed_like
from workbench.compiler.analysis.dense import LARGE
from workbench.compiler.cost import target
from workbench.compiler.frontend.primitives import is_dense, only_result_of_solves, strong, type_of
from workbench.compiler.passes import order
from workbench.compiler.pipeline import lowering
from workbench.compiler.pipeline.compilation import Compilation, unobserved
from workbench.compiler.rewrite import Context
from workbench.config import Config, ConfigWarning, listed
from workbench.runtime import late
from workbench.runtime.tangents import Perturbed, is_real
from workbench.warning import warn


def differentiated_positions(argnums: Argnums, args: Sequence[Any]) -> set[int]:
    """Those that are out of range are left out, for JAX to complain of."""
    numbers = argnums if isinstance(argnums, Sequence) else [argnums]
    return {k % len(args) for k in map(operator.index, numbers) if -len(args) <= k < len(args)}


def _traced(
    f: Function, args: Any, kwargs: Any, varied: Collection[int], offer: carrying.Offer | None
) -> Traced:
    try:
        # `f` may call `grad` itself, and that compilation is not the one being watched.
        with unobserved(), carrying.offering(offer):
            return trace(f, args, kwargs, varied)
    except Exception as error:
        raise Untraceable from error


def _config_for(traced: Traced, own: Config, name: str) -> Config:
    """Its `own`, or that of the `wb.jit` that it is in."""
    carrying.check_program(own, traced, name)
    return offer.taken_by(own, traced) if (offer := carrying.current_offer()) else own


def _started(name: str, config: Config, traced: Traced) -> Compilation:
    compilation = Compilation.start(name, config)
    compilation.context.is_carried = not carrying.is_exact(config, traced)
    return compilation


def _scheduled(compilation: Compilation, run: Callable[[], Any]) -> Any:
    """`run()`, laid out, fused and tiled as the config says."""
    if not compilation.schedules or compilation.obstacle:
        return run()
    closed, shapes = jax.make_jaxpr(run, return_shape=True)()
    jaxpr, tracers = compat.split_tracers(closed)
    if (module := compilation.schedule(jaxpr)) is None:
        flat = jaxpr_as_fun(jaxpr)(*tracers)
    else:
        flat = typed_like(jaxpr, module.load()(*map(strong, tracers)))
    return jax.tree.unflatten(jax.tree.structure(shapes), flat)


def _lowered(
    compilation: Compilation, traced: Traced, run: Callable[[], Any], *, is_final: bool
) -> Any:
    """`run()`, with its loops rewritten when it is lowered. That is likely now if it `is_final`."""
    if not traced.has_control_flow and not lowering.has_work(compilation):
        return run()
    closed, shapes = jax.make_jaxpr(lambda: wrapped(run()), return_shape=True)()
    jaxpr, tracers = compat.split_tracers(closed)
    if missing := compat.missing_for_calls():
        message = f"{compilation.name} runs its loops in XLA: this release of JAX has no {missing}"
        warn(message, CoarseningWarning)
    if not late.can_call(jaxpr):
        flat = jaxpr_as_fun(jaxpr)(*tracers)
    else:
        rewrite: late.Rewrite = late.as_it_is
        if lowering.has_work(compilation):
            rewrite = own = lowering.Lowering(compilation, fall_back)
            if is_final:
                own.first(jaxpr)
        flat = late.late_call(jaxpr, rewrite, *tracers, allowed=compilation.context.allowed_bytes)
    return unwrapped(jax.tree.unflatten(jax.tree.structure(shapes), flat))


def _loaded(
    compilation: Compilation,
    traced: Traced,
    active: Sequence[bool],
    *,
    alone: bool,
    derivative: bool,
) -> Function:
    if not compilation.coarsens(traced.jaxpr):
        return _as_traced(traced)
    traced.simplify(compilation, active, alone=alone)
    compilation.context.is_whole = alone
    run = compilation.finish(derivative=derivative).load()
    compilation.context.stage = "running the generated code"
    return lambda *inputs: list(run(*map(strong, inputs)))


def _as_traced(traced: Traced) -> Function:
    return late.as_it_is(traced.jaxpr)


def differentiate(
    transform: Function, f: Function, args: Any, kwargs: Any, argnums: Argnums, config: Config
) -> tuple[Any, Traced]:
    """`transform(f)` at traced, wrapped arguments, by way of the coarsened `f` if possible."""
    traced = _traced(f, args, kwargs, differentiated_positions(argnums, args), None)
    return derivative_of(transform, name_of(f), argnums, config, traced, args, kwargs), traced


def derivative_of(
    transform: Function,
    name: str,
    argnums: Argnums,
    config: Config,
    traced: Traced,
    args: Any,
    kwargs: Any,
) -> Any:
    """The same for a function that has been traced."""
    positions = differentiated_positions(argnums, args)
    active = traced.active(positions)
    compilation = _started(name, _config_for(traced, config, name), traced)

    def applied(function: Function) -> Any:
        return wrapped(transform(function)(*unwrapped(args), **unwrapped(kwargs)))

    def standing_in(flat: Function) -> Function:
        def function(*given: Any, **_: Any) -> Any:
            own = tuple(wrapped(given[k]) if k in positions else arg for k, arg in enumerate(args))
            return unwrapped(traced.outputs(flat(*traced.inputs(own, kwargs))))

        return function

    def ours() -> Any:
        function = standing_in(_loaded(compilation, traced, active, alone=True, derivative=True))
        run = functools.partial(_scheduled, compilation, lambda: applied(function))
        # Code that bound functions share may be transformed further, and is shown to nobody.
        results = _lowered(compilation, traced, run, is_final=traced.function is not None)
        return traced.checked(traced.inputs(args, kwargs), results)

    def theirs() -> Any:
        # Only the conversion can trace Python's control flow, or keep the meaning of its numbers.
        if traced.function is not None and not traced.arithmetic.dtypes:
            with suppress(jax.errors.JAXTypeError):
                return applied(traced.function)
        return applied(standing_in(_as_traced(traced)))

    results = wrapped(_or_jax(compilation, ours, theirs))
    if compilation.context.is_carried:
        carrying.warn_of_unmatched(compilation)
    return results


def _or_jax(compilation: Compilation, ours: Callable[[], Any], theirs: Callable[[], Any]) -> Any:
    """If JAX fails too, the fault is in the user's code, and JAX's error is the one to raise."""
    try:
        # A trace of its own, so that a failure leaves no stray effect in the enclosing one.
        # Inlining it would give every operation this line in place of the user's.
        with compat.classic_primitives():
            return unwrapped(jax.jit(lambda: wrapped(ours()))())
    except FloatingPointError:
        raise
    except Exception as error:
        failure = error
    results = theirs()
    fall_back(compilation, failure)
    return results


def coarsened(
    f: Function, config: Config, is_whole: bool, args: Any, kwargs: Any
) -> tuple[Any, Traced]:
    """`f` at traced, wrapped arguments. If it `is_whole`, a call inside may take the config."""
    offer = carrying.Offer(config) if is_whole else None
    traced, name = _traced(f, args, kwargs, (), offer), name_of(f)
    inputs = traced.inputs(args, kwargs)
    if offer and offer.is_taken:
        results = _as_traced(traced)(*inputs)
    else:
        config = config if is_whole else _config_for(traced, config, name)
        results = _Coarsened(name, config, traced, is_whole)(inputs)
    return traced.outputs(results), traced


def value_of(name: str, config: Config, traced: Traced, args: Any, kwargs: Any) -> Any:
    """The same for a function that has been traced, and is not all of an executable."""
    # The derivative rule outlives this call, so it may not hold the tracers.
    kept = replace(traced, closure=[None] * len(traced.closure))
    return traced.outputs(_Coarsened(name, config, kept, False)(traced.inputs(args, kwargs)))


class _Coarsened:
    """A traced function. Its value is compiled, and its derivative when JAX asks for that."""

    def __init__(self, name: str, config: Config, traced: Traced, is_whole: bool) -> None:
        self._name, self._config, self._traced, self._is_whole = name, config, traced, is_whole
        self._schedule = order.current().scheduling_keys(config.decisions)
        self._failed = False

    def __call__(self, inputs: Sequence[Any]) -> Any:
        real = [hasattr(x, "dtype") and is_real(x) for x in inputs]
        if self._traced.jaxpr.effects:
            # A custom derivative may not have effects, so this one is derived for every argument.
            # That would hide the operations from a schedule, so with one it is left to JAX.
            if self._schedule:
                self._config = self._config.with_decision(order.COARSEN.name, False)
            found = self._run(lambda flat: flat(*inputs), real, derivative=not self._schedule)
            return self._traced.checked(inputs, found)

        @jax.custom_jvp
        def function(*inputs: Any) -> Any:
            found = self._run(lambda flat: list(map(strong, flat(*inputs))), real, derivative=False)
            return self._traced.checked(inputs, found)

        function.defjvp(self._jvp, symbolic_zeros=True)
        return function(*inputs)

    def _jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        tangents = self._traced.checked(primals, tangents)
        moved, results = Perturbed.among(tangents), list(map(type_of, self._traced.jaxpr.out_avals))
        scalars = [k for k, x in enumerate(results) if x.is_float and not x.shape]
        if self._schedule and len(results) == 1 and scalars:
            return self._by_gradient(primals, tangents, moved, 0)
        if self._schedule:
            warn(
                f"{listed(self._config, self._schedule)} cannot apply to JAX's derivative of "
                f"{self._name}, whose result is not one number. Use wb.value_and_grad, with "
                "has_aux if need be, or compile the outermost function with wb.jit",
                ConfigWarning,
            )
        elif (solved := only_result_of_solves(self._traced.jaxpr)) in scalars:
            return self._by_gradient(primals, tangents, moved, solved)
        elif len(results) == 1 and scalars and self._is_fusible(primals, moved):
            return self._by_gradient(primals, tangents, moved, 0)
        return self._run(
            lambda flat: moved.jvp(flat, primals, tangents), moved.flags, derivative=True
        )

    def _is_fusible(self, primals: Sequence[Any], moved: Perturbed) -> bool:
        """Whether it is straight-line code on large arrays, and has a reverse mode."""
        traced = self._traced
        fuses_arrays = Context(self._config, target.current()).fuses_arrays
        if not fuses_arrays or traced.has_control_flow or not is_dense(traced.jaxpr, LARGE):
            return False
        with suppress(TypeError, ValueError, NotImplementedError):
            gradient = jax.grad(lambda some: _as_traced(traced)(*moved.put(some, primals))[0])
            jax.eval_shape(gradient, moved.take(primals))
            return True
        return False

    def _by_gradient(
        self, primals: Sequence[Any], tangents: Sequence[Any], moved: Perturbed, position: int
    ) -> Any:
        """Both sweeps for one scalar result are made here, and not by JAX's transposing.

        A schedule spans the two, and a solver's states or large arrays stay inside one kernel.
        """

        def both(flat: Function) -> Any:
            def value(some: Sequence[Any]) -> Any:
                return strong(flat(*moved.put(some, primals))[position])

            def others(*inputs: Any) -> Any:
                return [x for k, x in enumerate(flat(*inputs)) if k != position]

            has_others = len(self._traced.jaxpr.out_avals) > 1
            rest: Any = moved.jvp(others, primals, tangents) if has_others else ([], [])
            return jax.value_and_grad(value)(moved.take(primals)), rest

        (value, gradient), rest = self._run(both, moved.flags, derivative=True, is_complete=True)
        terms = (jnp.sum(x * t) for x, t in zip(gradient, moved.take(tangents), strict=True))
        own = value, sum(jnp.real(x).astype(value.dtype) for x in terms)
        return tuple([*xs[:position], x, *xs[position:]] for x, xs in zip(own, rest, strict=True))

    def _run(
        self,
        use: Callable[[Function], Any],
        active: Sequence[bool],
        *,
        derivative: bool,
        is_complete: bool = False,
    ) -> Any:
        """`use` of the compiled code. A derivative `is_complete` if no transposing is to come."""
        traced = self._traced
        if self._failed:
            return use(_as_traced(traced))
        compilation = _started(self._name, self._config, traced)
        is_final, is_alone = self._is_whole and not derivative, is_complete and not self._schedule

        def ours() -> Any:
            flat = _loaded(compilation, traced, active, alone=is_alone, derivative=derivative)
            run: Callable[[], Any] = functools.partial(use, flat)
            if is_complete or not derivative:
                run = functools.partial(_scheduled, compilation, run)
            # A tool runs the function as it is, and wants the decisions on its kernels too.
            is_watched = compilation.context.listener.is_recording and not derivative
            return _lowered(compilation, traced, run, is_final=is_final or is_watched)

        results = _or_jax(compilation, ours, lambda: use(_as_traced(traced)))
        self._failed = compilation.failure is not None
        is_meant = carrying.is_for_gradient(self._config) is derivative
        if is_final or (compilation.context.is_carried and is_meant):
            carrying.warn_of_unmatched(compilation, has_lowered=is_final)
        return results
