"""`jit`: any function under a config, with the options of `jax.jit`."""

import functools
from typing import Any

from workbench.api.calls import Function
from workbench.api.transforms import coarsening
from workbench.api.wrapping import JIT_METHODS, in_place_of
from workbench.config import Config, checked
from workbench.pipeline import launch


def jit(f: Function | None = None, /, *, config: Config | None = None, **options: Any) -> Any:
    """`jax.jit(f, **options)`, compiled under `config`, with its XLA options too.

    `f` may be any function, such as a whole training step. A `grad`, `value_and_grad` or `coarsen`
    inside it takes the config if that was tuned for its function. If none does, all of `f` takes
    it. A `ConfigWarning` names the decisions that match nothing. With no `f`, it is a decorator.
    """
    settings = checked(config)
    if f is None:
        return functools.partial(jit, config=config, **options)
    jitted = launch.Jitted(coarsening(f, settings, is_whole=True), settings, **options)
    if jitted.whole is jitted.nested:
        return jitted.whole

    def function(*args: Any, **kwargs: Any) -> Any:
        return jitted(*args, **kwargs)

    return in_place_of(f, function, **{name: getattr(jitted.whole, name) for name in JIT_METHODS})
