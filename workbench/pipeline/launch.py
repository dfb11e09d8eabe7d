"""`jax.jit`, with the compiler options and kernel partitions of a config."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from workbench import compat
from workbench.config import Config
from workbench.cost import target
from workbench.driver import Context
from workbench.passes.schedule.fusion import FUSE
from workbench.passes.schedule.layout import DOT_FORM
from workbench.xla.options import FLAGS, Options, compiler_options
from workbench.xla.partitions import PARTITIONS, with_partitions

Function = Callable[..., Any]


def options_for(config: Config, context: Context, *, offers: bool = False) -> Options:
    has_barriers = config.decides(FUSE.name, DOT_FORM.name)
    return compiler_options(context, offers=offers, has_barriers=has_barriers)


def compiled_with(lowered: Any, config: Config, context: Context, options: Options) -> Any:
    if not config.decides(PARTITIONS.name) or context.backend != "cpu":
        return lowered.compile(compiler_options=options)
    with compat.editing_hlo(partial(with_partitions, context)):
        return lowered.compile(compiler_options=options)


class Jitted:
    """XLA takes options only for a whole executable, so inside another they do not apply."""

    def __init__(self, function: Function, config: Config) -> None:
        self.nested = self.whole = jax.jit(function)
        self._config, self._executables = config, dict[Any, Function]()
        self._is_partitioned = config.decides(PARTITIONS.name)
        names = (FUSE.name, DOT_FORM.name, PARTITIONS.name, *(x.decision.name for x in FLAGS))
        if config.decides(*names):
            self._context = Context(config, target.current())
            self._options = options_for(config, self._context)
            self.whole = jax.jit(function, compiler_options=self._options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.whole is self.nested or not compat.is_top_level():
            return self.nested(*args, **kwargs)
        if not self._is_partitioned:
            return self.whole(*args, **kwargs)
        leaves, structure = jax.tree.flatten((args, kwargs))
        if (key := (structure, *map(jax.typeof, leaves))) not in self._executables:
            lowered = self.nested.lower(*args, **kwargs)
            self._executables[key] = compiled_with(
                lowered, self._config, self._context, self._options
            )
        return self._executables[key](*args, **kwargs)
