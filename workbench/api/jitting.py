"""`jit`: any function under a config, with the options of `jax.jit`."""

import functools
from typing import Any

from workbench.api import launch, modules
from workbench.api.calls import Function, name_of
from workbench.api.data import config_for
from workbench.api.guarded import Guarded
from workbench.api.staging import CoarseningError, Listener
from workbench.api.transforms import as_callable, coarsening, counted_from_first
from workbench.api.wrapping import JIT_METHODS, in_place_of
from workbench.config import Config, checked


def jit(f: Function | None = None, /, *, config: Config | None = None, **options: Any) -> Any:
    """`jax.jit(f, **options)`, compiled under `config`, with its XLA options too.

    `f` may be any function, such as a whole training step. A `grad`, `value_and_grad` or `coarsen`
    inside it takes the config if that was tuned for its function. If none does, all of `f` takes
    it. A `ConfigWarning` names the decisions that match nothing. With no `f`, it is a decorator.

    Unlike `jax.jit`, it follows a change to what `f` reads, and updates the state of NNX's modules.
    """
    settings = checked(config_for(f, config))
    if f is None:
        return functools.partial(jit, config=config, **options)
    build = functools.partial(_Jitted, config=settings, options=options)
    # An added argument would not match the options, and `jax.jit` would round a number in it.
    guarded = Guarded(as_callable(f), build=build, plain=lambda g: g, lifts=False)

    def function(*args: Any, **kwargs: Any) -> Any:
        return guarded(*args, **kwargs)

    def method(name: str) -> Function:
        return lambda *args, **kwargs: guarded.current().method(name)(*args, **kwargs)

    return in_place_of(guarded.func, function, **{name: method(name) for name in JIT_METHODS})


class _Jitted:
    def __init__(
        self, f: Function, guarded: Listener, *, config: Config, options: dict[str, Any]
    ) -> None:
        def jitted(g: Function, **own: Any) -> launch.Jitted:
            function = coarsening(g, guarded, config=config, is_whole=True)
            return launch.Jitted(function, config, **options | own)

        @functools.cache
        def pure(count: int) -> launch.Jitted:
            if any(options.get(name) is not None for name in ("in_shardings", "out_shardings")):
                raise CoarseningError(
                    f"wb.jit cannot both shard {name_of(f)} and keep the state of its NNX modules. "
                    "Use nnx.jit, with wb.grad or wb.coarsen inside it"
                )
            given = (x for x in ("static_argnums", "donate_argnums") if options.get(x) is not None)
            own = {name: counted_from_first(options[name], count) for name in given}
            return jitted(modules.Pure(f, has_aux=None), **own)

        self._plain, self._pure = jitted(f), pure

    def method(self, name: str) -> Any:
        return getattr(self._plain.whole, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (call := modules.opened(args, kwargs, (), False)) is None:
            return self._plain(*args, **kwargs)
        results, changes = self._pure(len(args))(*call.args, **call.kwargs)
        call.update(changes)
        return results
