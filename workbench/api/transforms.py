"""`grad`, `value_and_grad` and `coarsen`.

Each returns a function that is jitted inside, and the analysis happens while `jit` traces. So it is
done once for each signature, and composes with JAX's other transformations.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from workbench.api import launch, modules
from workbench.api.calls import Argnums, Call, Function, name_of
from workbench.api.carrying import current_offer
from workbench.api.compiling import (
    coarsened,
    derivative_of,
    differentiate,
    differentiated_positions,
    value_of,
)
from workbench.api.data import config_for, unstaged
from workbench.api.guarded import Build, Guarded
from workbench.api.guards import state
from workbench.api.staging import Listener, Staged
from workbench.api.statics import Static
from workbench.api.templates import Way
from workbench.api.wrapping import in_place_of
from workbench.config import Config, checked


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

    `f` is analysed once for each signature, and again if a global or anything else that it reads
    has changed. Arguments that are no arrays mean what they do under plain `jax.grad`.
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
    settings = checked(config_for(f, config))
    build = functools.partial(coarsening, config=settings, is_whole=False)
    return _guarded(f, build, lambda g: g, settings)


def coarsening(f: Function, guarded: Listener, *, config: Config, is_whole: bool) -> Function:
    """If `f` `is_whole`, it is all of an executable, to which the config may not be fitted."""
    name = name_of(f)
    way = Way((name, config), name, config, None, functools.partial(value_of, name, config))
    plain, pure = (
        Staged(
            g,
            g,
            functools.partial(coarsened, g, config, is_whole),
            config,
            guarded,
            None if is_whole else way,
        )
        for g in (f, modules.Pure(f, has_aux=None))
    )

    def function(*args: Any, **kwargs: Any) -> Any:
        setting = _offered() or Static(state.handlers_in_use())
        if (call := modules.opened(args, kwargs, (), False)) is None:
            return plain(Call(args, kwargs), setting)
        results, changes = pure(Call(call.args, call.kwargs), setting)
        call.update(changes)
        return results

    return in_place_of(f, function)


def _offered() -> Static | None:
    """Inside `wb.jit`, something that equals nothing, so that the call is traced again."""
    return Static(offer) if (offer := current_offer()) else None


def counted_from_first(argnums: Argnums, count: int) -> Argnums:
    """For a call with `count` arguments, to which one more is added."""
    if isinstance(argnums, Sequence):
        return tuple(k + count if -count <= k < 0 else k for k in argnums)
    return argnums + count if -count <= argnums < 0 else argnums


def _staged(
    way: Function, f: Function, options: _Options, config: Config, guarded: Listener
) -> Staged:
    def transform(g: Function) -> Any:
        return way(g, *options)

    def traced(args: Any, kwargs: Any) -> Any:
        return differentiate(transform, f, args, kwargs, options.argnums, config)

    name, argnums = name_of(f), options.argnums
    shared = Way(
        (name, config, way, repr(options)),
        name,
        config,
        functools.partial(differentiated_positions, argnums),
        functools.partial(derivative_of, transform, name, argnums, config),
    )
    return Staged(f, transform(f), traced, config, guarded, shared)


def _differentiated(way: Function, f: Function, options: _Options, config: Any) -> Function:
    settings = checked(config_for(f, config))
    build = functools.partial(_differentiating, way, options, settings)
    return _guarded(f, build, lambda g: way(g, *options), settings)


def _differentiating(
    way: Function, options: _Options, config: Config, f: Function, guarded: Listener
) -> Function:
    plain = _staged(way, f, options, config, guarded)

    @functools.cache
    def pure(count: int) -> Staged:
        own = options._replace(argnums=counted_from_first(options.argnums, count), has_aux=True)
        return _staged(way, modules.Pure(f, has_aux=options.has_aux), own, config, guarded)

    def function(*args: Any, **kwargs: Any) -> Any:
        positions = differentiated_positions(options.argnums, args)
        if (call := modules.opened(args, kwargs, positions, options.allow_int)) is None:
            return plain(Call(args, kwargs, positions), _offered())
        first, second = pure(len(args))(Call(call.args, call.kwargs, positions), _offered())
        (value, (aux, changes)), gradient = (
            ((None, second), first) if way is jax.grad else (first, second)
        )
        gradient = call.gradient(gradient, changes)
        call.update(changes)
        if way is jax.grad:
            return (gradient, aux) if options.has_aux else gradient
        return (value, aux) if options.has_aux else value, gradient

    return function


def _guarded(f: Function, build: Build, plain: Function, config: Config) -> Function:
    # A tuned config is for one program, which has no more arguments than it had.
    guarded = Guarded(as_callable(f), build=build, plain=plain, lifts=config.program is None)

    def function(*args: Any, **kwargs: Any) -> Any:
        return guarded(*args, **kwargs)

    def lower(*args: Any, **kwargs: Any) -> Any:
        return launch.Jitted(function, config).whole.lower(*args, **kwargs)

    return in_place_of(guarded.func, function, lower=lower)


def as_callable(f: Any) -> Function:
    if not callable(f):
        raise TypeError(f"Expected a callable value, got {f}")
    function: Function = unstaged(f)
    return function
