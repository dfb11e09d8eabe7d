"""`grad`, `value_and_grad` and `coarsen`.

Each returns a function that is jitted inside, and the analysis happens while `jit` traces. So it is
done once for each signature, and composes with JAX's other transformations.
"""

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxpr_as_fun

from workbench import compat
from workbench.api import modules, state
from workbench.api.calls import Call, Traced, name_of, trace, typed_like, unwrapped, wrapped
from workbench.api.data import unstaged
from workbench.api.numbers import Arithmetic
from workbench.api.staging import Staged, Untraceable, fall_back
from workbench.api.statics import Static
from workbench.config import Config, ConfigMismatch, checked
from workbench.frontend.primitives import strong
from workbench.pipeline import launch, lowering
from workbench.pipeline.compilation import Compilation, unobserved
from workbench.runtime.late import late_call
from workbench.runtime.tangents import Perturbed, is_real

Function = Callable[..., Any]
Argnums = int | Sequence[int]


class _Options(NamedTuple):
    """Those of `jax.grad`."""

    argnums: Argnums
    has_aux: bool
    holomorphic: bool
    allow_int: bool


def grad(
    f: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    config: Config | None = None,
) -> Function:
    """The gradient of `f`, as `jax.grad` gives it, from a coarsened derivative.

    Like a jitted function, `f` is traced once for each signature, so what it reads from globals is
    fixed at the first call. Arguments that are no arrays mean what they do under plain `jax.grad`.
    """
    return _differentiated(jax.grad, f, _Options(argnums, has_aux, holomorphic, allow_int), config)


def value_and_grad(
    f: Function,
    argnums: Argnums = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    *,
    config: Config | None = None,
) -> Function:
    """The value and gradient of `f`, as `jax.value_and_grad` gives them. See `grad`."""
    options = _Options(argnums, has_aux, holomorphic, allow_int)
    return _differentiated(jax.value_and_grad, f, options, config)


def coarsen(f: Function, *, config: Config | None = None) -> Function:
    """`f` itself, coarsened, for `jax.grad`, optax or NumPyro to differentiate.

    Its derivative is worked out when JAX first asks for it, for just the arguments that vary.
    """
    if not callable(f):
        raise TypeError(f"Expected a callable value, got {f}")
    settings, f = checked(config), unstaged(f)
    plain, pure = (
        Staged(g, g, functools.partial(_coarsened, g, settings), settings)
        for g in (f, modules.Pure(f, has_aux=None))
    )

    def function(*args: Any, **kwargs: Any) -> Any:
        setting = Static(state.handlers_in_use())
        if (call := modules.opened(args, kwargs, (), False)) is None:
            return plain(Call(args, kwargs), setting)
        results, changes = pure(Call(call.args, call.kwargs), setting)
        call.update(changes)
        return results

    return _in_place_of(f, function, settings)


def counted_from_first(argnums: Argnums, count: int) -> Argnums:
    """For a call with `count` arguments, to which one more is added."""
    if isinstance(argnums, Sequence):
        return tuple(k + count if -count <= k < 0 else k for k in argnums)
    return argnums + count if -count <= argnums < 0 else argnums


def differentiated_positions(argnums: Argnums, args: Sequence[Any]) -> set[int]:
    """Those that are out of range are left out, for JAX to complain of."""
    numbers = argnums if isinstance(argnums, Sequence) else [argnums]
    return {k % len(args) for k in map(operator.index, numbers) if -len(args) <= k < len(args)}


def _staged(way: Function, f: Function, options: _Options, config: Config) -> Staged:
    def transform(g: Function) -> Any:
        return way(g, *options)

    def traced(args: Any, kwargs: Any) -> Any:
        return differentiate(transform, f, args, kwargs, options.argnums, config)

    return Staged(f, transform(f), traced, config)


def _differentiated(way: Function, f: Function, options: _Options, config: Any) -> Function:
    config, f = checked(config), unstaged(f)
    plain = _staged(way, f, options, config)

    @functools.cache
    def pure(count: int) -> Staged:
        own = options._replace(argnums=counted_from_first(options.argnums, count), has_aux=True)
        return _staged(way, modules.Pure(f, has_aux=options.has_aux), own, config)

    def function(*args: Any, **kwargs: Any) -> Any:
        positions = differentiated_positions(options.argnums, args)
        if (call := modules.opened(args, kwargs, positions, options.allow_int)) is None:
            return plain(Call(args, kwargs, positions))
        first, second = pure(len(args))(Call(call.args, call.kwargs, positions))
        (value, (aux, changes)), gradient = (
            ((None, second), first) if way is jax.grad else (first, second)
        )
        gradient = call.gradient(gradient, changes)
        call.update(changes)
        if way is jax.grad:
            return (gradient, aux) if options.has_aux else gradient
        return (value, aux) if options.has_aux else value, gradient

    return _in_place_of(f, function, config)


def _in_place_of(f: Function, function: Any, config: Config) -> Function:
    """`function`, with the name and help of `f`, and with `lower` as a jitted function has it."""

    def lower(*args: Any, **kwargs: Any) -> Any:
        # `jit` would take over the attributes of `function`, and with them this very one.
        jitted = launch.Jitted(functools.partial(function), config)
        return jitted.whole.lower(*args, **kwargs)

    function.lower = lower
    return functools.update_wrapper(function, f, updated=())


def _traced(f: Function, args: Any, kwargs: Any, varied: Collection[int], config: Config) -> Traced:
    try:
        # `f` may call `grad` itself, and that compilation is not the one being watched.
        with unobserved():
            traced = trace(f, args, kwargs, varied)
    except Exception as error:
        raise Untraceable from error
    check_program(config, traced, f)
    return traced


def check_program(config: Config, traced: Traced, f: Function) -> None:
    if config.program is not None and config.program not in traced.fingerprints:
        raise ConfigMismatch(
            f"the config was tuned for {config.program}, and {name_of(f)} at these shapes and "
            f"dtypes is {traced.fingerprint}. Tune it, or apply what still fits with "
            "dataclasses.replace(config, program=None)"
        )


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


def _lowered(compilation: Compilation, run: Callable[[], Any], *, is_final: bool) -> Any:
    """`run()`, with its loops rewritten when it is lowered. That is likely now if it `is_final`."""
    if not lowering.has_work(compilation):
        return run()
    closed, shapes = jax.make_jaxpr(lambda: wrapped(run()), return_shape=True)()
    jaxpr, tracers = compat.split_tracers(closed)
    if compat.is_lowered_as_it_is(jaxpr):
        rewrite = lowering.Lowering(compilation, fall_back)
        if is_final:
            rewrite.first(jaxpr)
        flat = late_call(jaxpr, rewrite, *tracers)
    else:
        flat = jaxpr_as_fun(jaxpr)(*tracers)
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
    run = compilation.finish(derivative=derivative).load()
    compilation.context.stage = "running the generated code"
    return lambda *inputs: list(run(*map(strong, inputs)))


def _as_traced(traced: Traced) -> Function:
    function: Function = jaxpr_as_fun(traced.jaxpr)
    return function


def differentiate(
    transform: Function, f: Function, args: Any, kwargs: Any, argnums: Argnums, config: Config
) -> tuple[Any, Arithmetic]:
    """`transform(f)` at traced, wrapped arguments, by way of the coarsened `f` if possible."""
    positions = differentiated_positions(argnums, args)
    traced = _traced(f, args, kwargs, positions, config)
    active = traced.active(positions)
    compilation = Compilation.start(name_of(f), config)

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
        return _lowered(compilation, run, is_final=True)

    def theirs() -> Any:
        # Only the conversion can trace Python's control flow, or keep the meaning of its numbers.
        if not traced.arithmetic.dtypes:
            with suppress(jax.errors.JAXTypeError):
                return applied(f)
        return applied(standing_in(_as_traced(traced)))

    return wrapped(_or_jax(compilation, ours, theirs)), traced.arithmetic


def _or_jax(compilation: Compilation, ours: Callable[[], Any], theirs: Callable[[], Any]) -> Any:
    """If JAX fails too, the fault is in the user's code, and JAX's error is the one to raise."""
    try:
        # A trace of its own, so that a failure leaves no stray effect in the enclosing one.
        return unwrapped(jax.jit(lambda: wrapped(ours()), inline=True)())
    except Exception as error:
        failure = error
    results = theirs()
    fall_back(compilation, failure)
    return results


def _coarsened(f: Function, config: Config, args: Any, kwargs: Any) -> tuple[Any, Arithmetic]:
    traced = _traced(f, args, kwargs, (), config)
    inputs = traced.inputs(args, kwargs)
    failed = False

    def run(use: Callable[[Function], Any], active: Sequence[bool], derivative: bool) -> Any:
        nonlocal failed
        if failed:
            return use(_as_traced(traced))
        compilation = Compilation.start(name_of(f), config)

        def ours() -> Any:
            flat = _loaded(compilation, traced, active, alone=False, derivative=derivative)
            if derivative:
                return _lowered(compilation, lambda: use(flat), is_final=False)
            scheduled = functools.partial(_scheduled, compilation, lambda: use(flat))
            return _lowered(compilation, scheduled, is_final=False)

        results = _or_jax(compilation, ours, lambda: use(_as_traced(traced)))
        failed = compilation.failure is not None
        return results

    real = [hasattr(x, "dtype") and is_real(x) for x in inputs]
    if traced.jaxpr.effects:
        # A custom derivative may not have effects, so this one is derived for every argument.
        return traced.outputs(run(lambda flat: flat(*inputs), real, True)), traced.arithmetic

    @jax.custom_jvp
    def function(*inputs: Any) -> Any:
        return run(lambda flat: list(map(strong, flat(*inputs))), real, False)

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        moved = Perturbed.among(tangents)
        return run(lambda flat: moved.jvp(flat, primals, tangents), moved.flags, True)

    function.defjvp(jvp, symbolic_zeros=True)
    return traced.outputs(function(*inputs)), traced.arithmetic
